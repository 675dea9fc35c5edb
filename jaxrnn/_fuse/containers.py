"""Runs an equation that holds jaxprs, with each of them run by a function of our choice."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import ad

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays

Runner = Callable[[Any, Arrays], list[Any]]  # (jaxpr, operands) -> results

# The parameters that hold the jaxprs of equations which take any with the same types.
BODIES = {
    "checkpoint": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "cond": ("branches",),
    "eval_jaxpr": ("jaxpr", "call_jaxpr"),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}


def retraced(body: Any, run: Runner) -> Any:
    """A jaxpr of the same form and types, and with no constants, which a body cannot have."""
    jaxpr, _ = jaxprs.opened(body)
    avals = [variable.aval for variable in jaxpr.invars]

    def function(*operands: Any) -> list[Any]:
        return run(body, operands)

    closed = jax.make_jaxpr(function)(*avals)
    if closed.consts:
        closed = jax.make_jaxpr(jax.jit(function))(*avals)
    return closed if type(closed) is type(body) else closed.jaxpr


def replace_bodies(eqn: JaxprEqn, replace: Callable[[ClosedJaxpr], ClosedJaxpr]) -> JaxprEqn:
    """The equation with other jaxprs of the same types. All its other parameters stay."""
    params = dict(eqn.params)
    for name in params.keys() & BODIES[eqn.primitive.name]:
        old = params[name]
        params[name] = tuple(map(replace, old)) if isinstance(old, tuple) else replace(old)
    return eqn.replace(params=params)


def shard_map(eqn: JaxprEqn, operands: Arrays, run: Runner) -> Arrays:
    params = eqn.params
    mapped = jax.shard_map(
        lambda *shards: tuple(run(params["jaxpr"], shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return mapped(*operands)  # type: ignore[no-any-return]


def derivative(eqn: JaxprEqn) -> ClosedJaxpr:
    """The equation's results and the cotangents of its floats, with custom rules written out."""

    def both(operands: list[Array], cotangents: list[Array]) -> object:
        def floats(some: dict[int, Array]) -> list[Array]:
            results = jaxprs.bind(eqn, jaxprs.replaced(operands, some))
            return list(filter(jaxprs.is_inexact, results))

        first = eqn.params.get("num_consts", 0)  # what a custom function closes over
        moving = {i: x for i, x in enumerate(operands) if i >= first and jaxprs.is_inexact(x)}
        results, pullback = jax.vjp(floats, moving)
        return results, pullback(cotangents)

    outputs = [v.aval for v in eqn.outvars if jaxprs.is_inexact(v.aval)]
    return jax.make_jaxpr(both)([v.aval for v in eqn.invars], outputs)


def _through(run: Runner, function: Callable[..., Any], *arguments: Any) -> Any:
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return jax.tree.unflatten(jax.tree.structure(shapes), run(closed, jax.tree.leaves(arguments)))


def custom(eqn: JaxprEqn, operands: Arrays, run: Runner, run_rule: Runner) -> Arrays:
    """A custom function. Its rules hold loops of their own, and those are what `grad` runs."""

    def primal(*args: Any) -> list[Any]:
        return run(eqn.params["call_jaxpr"], args)

    def original(args: Arrays, moved: dict[int, Any]) -> list[Any]:
        return list(jaxprs.bind(eqn, jaxprs.replaced(args, moved)))

    def push(args: Arrays, tangents: dict[int, Any]) -> Any:
        moved = {i: args[i] for i in tangents}
        return jax.jvp(functools.partial(original, args), (moved,), (tangents,))

    def jvp(args: Arrays, tangents: Arrays) -> Any:
        return _through(run_rule, push, args, _nonzero(tangents))

    def linearize(args: Arrays, moving: dict[int, None]) -> Any:
        return jax.vjp(functools.partial(original, args), {i: args[i] for i in moving})

    def forward(*args: Any) -> Any:
        moving = dict.fromkeys(i for i, arg in enumerate(args) if arg.perturbed)
        return _through(run_rule, linearize, [arg.value for arg in args], moving)

    def backward(pullback: Any, cotangents: Arrays) -> tuple[Any, ...]:
        def pull(pullback: Any, given: dict[int, Any]) -> Any:
            return pullback(list(map(_instantiated, jaxprs.replaced(cotangents, given))))

        (found,) = _through(run_rule, pull, pullback, _nonzero(cotangents))
        return tuple(map(found.get, range(len(eqn.invars))))

    function: Any
    if eqn.primitive.name == "custom_jvp_call":
        (function := jax.custom_jvp(primal)).defjvp(jvp, symbolic_zeros=True)
    else:
        (function := jax.custom_vjp(primal)).defvjp(forward, backward, symbolic_zeros=True)
    return function(*operands)  # type: ignore[no-any-return]


def _nonzero(tangents: Arrays) -> dict[int, Any]:
    return {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}


def _instantiated(tangent: Any) -> Any:
    return ad.zeros_like_aval(tangent.aval) if isinstance(tangent, SymbolicZero) else tangent
