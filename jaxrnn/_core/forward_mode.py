"""Forward mode for a `custom_vjp`, which JAX refuses by itself.

The tangents come from one linear primitive. Reverse mode transposes it, which calls the
`custom_vjp`'s own backward rule. Forward mode evaluates it, as the transpose of that rule.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxrnn._core import jaxprs
from jaxrnn._core.explain import DESCRIBERS, Record
from jaxrnn._core.jaxprs import Arrays

# From which results have a cotangent, to which arguments then get one.
Reach = Callable[[Sequence[bool]], Sequence[bool]]
# Runs the jaxpr of a `push` on its operands, by kernels that cannot be transposed.
Kernels = Callable[[ClosedJaxpr, Arrays], Arrays]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _LinearMap:
    """A linear map, whose operands are `count` residuals and then the tangents."""

    push: Callable[..., Arrays]  # (*operands) -> the results' tangents
    pull: Callable[[Arrays, Arrays], Arrays]  # (residuals, cotangents or None) -> the tangents'
    count: int
    types: Sequence[Any]  # of the results
    record: Record  # of a `push` that has no `kernels`
    reach: Reach
    kernels: Kernels | None

    def __repr__(self) -> str:
        return self.record.op


def jvp(
    function: Callable[..., Arrays], primals: Arrays, tangents: Arrays, record: Record, reach: Reach
) -> tuple[Arrays, Arrays]:
    """`jax.jvp`, of a function whose backward rule JAX can differentiate.

    `explain` gives `record` where the tangents are evaluated, not transposed. An argument that
    is out of `reach` gets no cotangent at all: zeros would become NaN at an infinite slope.
    """
    results, linear = jax.linearize(function, *primals)
    residuals, structure = jax.tree.flatten(linear)
    # The closures hold types alone: an array there would outlive its trace.
    given, types = ([jax.typeof(a).to_tangent_aval() for a in side] for side in (primals, results))

    def pull(residuals: Arrays, cotangents: Arrays) -> Arrays:
        live = {i: c for i, c in enumerate(cotangents) if c is not None}

        def of_live(*tangents: Any) -> dict[int, Any]:  # the rule sees the rest as symbolic zeros
            every = jax.tree.unflatten(structure, residuals)(*tangents)
            return {i: every[i] for i in live}

        return list(jax.linear_transpose(of_live, *given)(live))

    push = functools.partial(transposed, pull, types, len(residuals))
    return results, linear_map(residuals, tangents, push, pull, types, record, reach)


def transposed(
    pull: Callable[[Arrays, Arrays], Arrays], types: Sequence[Any], count: int, *operands: Any
) -> Arrays:
    """The `push` that belongs to a `pull`. `_LinearMap` describes the arguments."""
    zeros = [ad.instantiate_zeros(ad.Zero(t)) for t in types]
    _, push = jax.vjp(lambda *c: pull(operands[:count], c), *zeros)
    return list(push(list(operands[count:])))


def linear_map(
    residuals: Arrays,
    tangents: Arrays,
    push: Callable[..., Arrays],
    pull: Callable[[Arrays, Arrays], Arrays],
    types: Sequence[Any],
    record: Record,
    reach: Reach,
    kernels: Kernels | None = None,
) -> Arrays:
    """`push(*residuals, *tangents)`, whose transpose is `pull`. `_LinearMap` describes the rest."""
    by = _LinearMap(push, pull, len(residuals), types, record, reach, kernels)
    return _tangent.bind(*residuals, *tangents, by=by)  # type: ignore[no-any-return]


def _evaluate(*operands: Any, by: _LinearMap) -> Arrays:
    if by.kernels is None:
        return by.push(*operands)
    return by.kernels(jax.make_jaxpr(by.push)(*map(jax.typeof, operands)), operands)


def _describe(equation: JaxprEqn, platform: str) -> Record | Jaxpr:
    by: _LinearMap = equation.params["by"]
    if by.kernels is None:
        return by.record
    closed = jax.make_jaxpr(functools.partial(_evaluate, by=by))(*jaxprs.types_of(equation.invars))
    return partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(by.types))[0]


def _transpose(cotangents: Arrays, *operands: Any, by: _LinearMap) -> Arrays:
    given = [None if type(c) is ad.Zero else c for c in cotangents]
    if all(c is None for c in given):
        return [None] * len(operands)
    pairs = zip(
        by.pull(operands[: by.count], given), by.reach([c is not None for c in given]), strict=True
    )
    found = [*[None] * by.count, *(c if reached else None for c, reached in pairs)]
    return [c if ad.is_undefined_primal(a) else None for a, c in zip(operands, found, strict=True)]


def _drop_unused(used: list[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn]:
    """Drops the tangents that no used result needs, so that a scan around it drops them too."""
    by: _LinearMap = equation.params["by"]
    reached = by.reach(used)
    kept, avals = [True] * by.count + list(reached), [v.aval for v in equation.invars]
    if all(kept):
        return kept, equation

    def push(*operands: Any) -> Arrays:
        given = iter(operands)
        pairs = zip(kept, avals, strict=True)
        return by.push(*(next(given) if k else ad.instantiate_zeros(ad.Zero(a)) for k, a in pairs))

    fewer = dataclasses.replace(
        by,
        push=push,
        pull=lambda *arguments: list(itertools.compress(by.pull(*arguments), reached)),
        reach=lambda used: list(itertools.compress(by.reach(used), reached)),
    )
    invars = list(itertools.compress(equation.invars, kept))
    return kept, equation.replace(invars=invars, params={"by": fewer})


def _jvp(operands: Arrays, tangents: Arrays, *, by: _LinearMap) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}
    if all(i >= by.count for i in moving):
        again = *operands[: by.count], *map(ad.instantiate_zeros, tangents[by.count :])
        return _tangent.bind(*operands, by=by), _tangent.bind(*again, by=by)

    def of_moving(values: dict[int, Any]) -> Arrays:
        return by.push(*jaxprs.replaced(operands, values))

    return jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))


def _batch(operands: Arrays, dims: Arrays, *, by: _LinearMap) -> Any:
    def pull(residuals: Arrays, cotangents: Arrays) -> Arrays:
        axes = list(dims[: by.count]), 0
        found = jax.vmap(by.pull, axes)(list(residuals), cotangents)
        pairs = zip(found, dims[by.count :], strict=True)
        return [c.sum(0) if dim is None else jnp.moveaxis(c, 0, dim) for c, dim in pairs]

    push = jax.vmap(by.push, tuple(dims))
    mapped = dataclasses.replace(
        by, push=push, pull=pull, types=jax.make_jaxpr(push)(*operands).out_avals
    )
    return _tangent.bind(*operands, by=mapped), [0] * len(by.types)


_tangent = Primitive("tangent")
_tangent.multiple_results = True
_tangent.def_impl(_evaluate)
_tangent.def_abstract_eval(lambda *_, by: by.types)
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_transposes[_tangent] = _transpose
ad.primitive_jvps[_tangent] = _jvp
batching.primitive_batchers[_tangent] = _batch
jaxprs.on_unused_results(_tangent, _drop_unused)
DESCRIBERS[_tangent] = _describe
