"""What a step calls where the table of operations has no entry.

Such a function compares by value, and is run as `function(arguments, like)`, with `like` as in
`evaluate`. It gives a list of arrays. `step.call` puts one into a step.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxrnn._core import jaxprs
from jaxrnn._core.fingerprint import Fingerprint, NoFingerprint
from jaxrnn._step.evaluation import evaluate
from jaxrnn._step.step import Step

CUSTOM = frozenset({"custom_jvp_call", "custom_vjp_call"})
# A custom function's parts, as flat functions. Tangents and cotangents are of floats alone.
#   primal, forward   arguments -> results, where "forward" is the rule of a custom_vjp
#   jvp               arguments, tangents of the differentiated ones -> results, their tangents
#   backward          arguments, cotangents of the results -> cotangents of the differentiated ones
Part = Literal["primal", "jvp", "forward", "backward"]


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """A Python function from one array of any shape to another, which no step could hold."""

    function: Callable[[Array], Array]

    def __call__(self, arguments: Sequence[Array], like: Array | None) -> list[Array]:
        return [jnp.asarray(self.function(*arguments)).astype(arguments[0].dtype)]

    def __str__(self) -> str:
        return ""  # and not an address in memory


class Equation:
    """Any of JAX's primitives with its parameters, such as a slice or an inner loop."""

    def __init__(self, eqn: JaxprEqn) -> None:
        self.eqn = eqn

    def __call__(self, arguments: Sequence[Array], like: Array | None) -> list[Array]:
        function = functools.partial(jaxprs.bind, self.eqn)
        for size in reversed(() if like is None else like.shape):
            function = jax.vmap(function, axis_size=size)
        return list(function(list(arguments)))

    @functools.cached_property
    def key(self) -> Hashable:
        try:
            return Fingerprint(self.eqn, may_be_differentiated=True).key
        except NoFingerprint:
            return object()

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Equation) and self.key == other.key

    def __str__(self) -> str:
        plain = {k: v for k, v in self.eqn.params.items() if isinstance(v, int | tuple)}
        return ", ".join(f"{name}={value}" for name, value in plain.items())


class Custom(Equation):
    """An elementwise function with a `custom_jvp` or a `custom_vjp`, for arrays of any shape.

    The equation holds the function for one shape only. So its value and its rules are each read as
    a step, from "arguments" to "results", and those are put together as a new custom function.

    Args:
      differentiated: The positions of the arguments that can have a gradient.
      read: Gives the step of a `Part`, from `part_of`. A rule is read only when it is needed,
        since it may call its own function, whose rule is then read in turn.
    """

    def __init__(
        self, eqn: JaxprEqn, differentiated: Sequence[int], read: Callable[[Part], Step]
    ) -> None:
        super().__init__(eqn)
        self.differentiated, self.part = tuple(differentiated), functools.cache(read)

    @functools.cached_property
    def key(self) -> Hashable:
        return super().key, self.differentiated, self.part("primal")

    def __str__(self) -> str:
        return str(jaxprs.opened(self.eqn.params["call_jaxpr"])[0].debug_info.func_name)

    def __call__(self, arguments: Sequence[Array], like: Array | None) -> list[Array]:
        # A custom function may close over no tracer, so `like` is its last argument.
        def run(part: Part, args: Sequence[Any], more: Sequence[Array] = ()) -> list[Array]:
            *own, like = args
            return evaluate(self.part(part), {"arguments": [*own, *more]}, like)["results"]

        def jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
            both = run("jvp", args, [tangents[i] for i in self.differentiated])
            results, found = both[: len(self.eqn.outvars)], iter(both[len(self.eqn.outvars) :])
            zeros = functools.partial(np.zeros, dtype=jax.dtypes.float0)
            return results, [next(found) if jaxprs.is_float(r) else zeros(r.shape) for r in results]

        def backward(args: Sequence[Any], cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
            found = run("backward", args, [c for c in cotangents if c.dtype != jax.dtypes.float0])
            by_position = dict(zip(self.differentiated, found, strict=True))
            return tuple(map(by_position.get, range(len(args))))

        function: Any
        if self.eqn.primitive.name == "custom_jvp_call":
            function = jax.custom_jvp(lambda *args: run("primal", args))
            function.defjvp(jvp)
        else:
            function = jax.custom_vjp(lambda *args: run("primal", args))
            function.defvjp(lambda *args: (run("forward", args), args), backward)
        return list(function(*arguments, like))


def part_of(eqn: JaxprEqn, differentiated: Sequence[int], part: Part) -> ClosedJaxpr:
    """The jaxpr of a part of a custom function. This runs the user's rule, which may raise."""
    if part == "primal":
        return eqn.params["call_jaxpr"]

    def rule(args: Sequence[Array], more: list[Array]) -> Any:
        def function(*some: Array) -> tuple[list[Array], Sequence[Array]]:
            given = dict(zip(differentiated, some, strict=True))
            results = jaxprs.bind(eqn, jaxprs.replaced(args, given))
            return [r for r in results if jaxprs.is_float(jax.typeof(r))], results

        some = [args[i] for i in differentiated]
        if part == "jvp":
            _, tangents, results = jax.jvp(function, some, more, has_aux=True)
            return results, tangents
        _, pull_back, results = jax.vjp(function, *some, has_aux=True)
        return results if part == "forward" else pull_back(more)

    tangents, cotangents = [eqn.invars[i] for i in differentiated], eqn.outvars
    more: Sequence[Any] = tangents if part == "jvp" else cotangents if part == "backward" else []
    with eqn.ctx.manager:
        types = [v.aval for v in eqn.invars], [v.aval for v in more if jaxprs.is_float(v.aval)]
        return jax.make_jaxpr(rule)(*types)
