"""Gives an array that has left a scan the axes that `vmap` would have given it there.

A scan maps a carry as soon as anything that it depends on is mapped. A cell's first operand is
computed before the kernel, from arrays that `vmap` may have left shared. In
`h = tanh(clip_gradient(h) @ R + x)` with only x mapped, the rule would then clip the sum of all the
copies' cotangents, where the scan clips each. The same goes for the x of a rounded
`concatenate([x, h])`, if only h is mapped.
"""

from collections.abc import Sequence

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxrnn._core.jaxprs import AxisData, Dims


def mapped_with(others: Sequence[Array], x: Array) -> Array:
    """`x`, broadcast by each `vmap` that maps one of the `others`. It compiles to nothing."""
    result: Array = _primitive.bind(*others, x)
    return result


def _batch(axis: AxisData, arrays: Sequence[Array], dims: Dims) -> tuple[Array, int | None]:
    *others, x = arrays
    if all(dim is None for dim in dims):
        return mapped_with(others, x), None
    x = batching.bdim_at_front(x, dims[-1], axis.size, axis.explicit_mesh_axis)
    return mapped_with(others, x), 0


_primitive = Primitive("mapped_with")
_primitive.def_impl(lambda *arrays: arrays[-1])
_primitive.def_abstract_eval(lambda *avals: avals[-1])
mlir.register_lowering(_primitive, lambda _, *arrays: arrays[-1:])
batching.fancy_primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = lambda arrays, tangents: (_primitive.bind(*arrays), tangents[-1])
