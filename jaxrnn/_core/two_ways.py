"""A computation that is done one way for its value, and another where it is differentiated.

A `custom_jvp` would do, but `vmap` would batch its rule, and ours hold `custom_vjp`s. Here `vmap`
goes first, and so can also tell the computation how many copies of it there are.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

# (copies, *arrays) -> arrays. `copies` is None where the result will be differentiated.
Ways = Callable[..., Any]


def two_ways(ways: Ways, *arguments: Any) -> Any:
    """`ways(1, *arguments)`, on trees of arrays. It may close over no tracer."""
    leaves, structure = jax.tree.flatten(arguments)
    results: list[Any] = []

    def flat(copies: int | None, *leaves: Any) -> list[Any]:
        values, tree = jax.tree.flatten(ways(copies, *jax.tree.unflatten(structure, leaves)))
        results[:] = [tree]
        return values

    values = _bind(flat, leaves)
    return jax.tree.unflatten(results[0], values)


def zeros(aval: ShapedArray) -> Array:
    """With the type's sharding, and varying along the same mesh axes."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return jnp.zeros(aval.shape, aval.dtype)
    return ad.instantiate_zeros(ad.Zero(aval))


def _bind(ways: Ways, flat: Sequence[Any]) -> Any:
    jaxpr = jax.make_jaxpr(functools.partial(ways, 1))(*flat)
    return _two_ways.bind(*flat, jaxpr=jaxpr, ways=ways)


def _evaluate(*flat: Any, jaxpr: ClosedJaxpr, ways: Ways) -> Any:
    return jaxpr_as_fun(jaxpr)(*flat)


def _jvp(flat: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, ways: Ways) -> Any:
    moving = {
        i: tangent
        for i, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    }

    def of_moving(values: dict[int, Any]) -> Any:
        return ways(None, *(values.get(i, a) for i, a in enumerate(flat)))

    return jax.jvp(of_moving, ({i: flat[i] for i in moving},), (moving,))


def _batch(axis: Any, flat: Any, dims: Any, *, jaxpr: ClosedJaxpr, ways: Ways) -> Any:
    if all(dim is None for dim in dims) and not jaxpr.effects:  # as using the axis's name is
        return _two_ways.bind(*flat, jaxpr=jaxpr, ways=ways), [None] * len(jaxpr.out_avals)
    size = max(axis.size, 1) if isinstance(axis.size, int) else 1

    def mapped(copies: int | None, *flat: Any) -> Any:
        way = functools.partial(ways, copies and copies * size)
        return jax.vmap(way, tuple(dims), 0, axis.name, axis.size, axis.spmd_name)(*flat)

    return _bind(mapped, flat), [0] * len(jaxpr.out_avals)


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation, used = rest[-1], list(map(bool, used))
    if not any(used) and not equation.effects:
        return [False] * len(equation.invars), None
    closed, ways = equation.params["jaxpr"], equation.params["ways"]
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, used, instantiate=True)

    def kept(values: Sequence[Any]) -> list[Any]:
        return [value for value, is_used in zip(values, used, strict=True) if is_used]

    params = {"jaxpr": ClosedJaxpr(jaxpr, closed.consts), "ways": lambda *a: kept(ways(*a))}
    equation = equation.replace(params=params, outvars=kept(equation.outvars))
    return [True] * len(equation.invars), equation


_two_ways = Primitive("two_ways")
_two_ways.multiple_results = True
_two_ways.def_impl(_evaluate)
_two_ways.def_effectful_abstract_eval(lambda *_, jaxpr, ways: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_jvps[_two_ways] = _jvp
batching.fancy_primitive_batchers[_two_ways] = _batch
partial_eval.dce_rules[_two_ways] = _drop_unused
mlir.register_lowering(_two_ways, mlir.lower_fun(_evaluate, multiple_results=True))
