"""Zeros in the padding of x, at no cost to its gradient.

The backward pass gives the gates no gradient past the lengths, so that of x is zero there already.
A plain `where` would take another pass over it.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching

from jaxrnn._core.jaxprs import AxisData, Dims
from jaxrnn._core.primitive import like_operand
from jaxrnn._core.sharding import mixing_freely, vary_alike


@mixing_freely
def cleared(x: Array, taken: Array) -> Array:
    """x [*, I] where `taken` [*], and zeros elsewhere."""
    return jnp.where(taken[..., None], x, 0)


def cleared_for_a_loop(x: Array, running: Array) -> Array:
    """`cleared`, for an x that only reaches time loops with these lengths."""
    return _primitive.bind(*vary_alike([x, running]))


def _batch(axis: AxisData, arrays: Sequence[Array], dims: Dims) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return cleared_for_a_loop(*arrays), None
    pairs = zip(arrays, dims, strict=True)
    mapped = (batching.bdim_at_front(*pair, axis.size, axis.explicit_mesh_axis) for pair in pairs)
    return cleared_for_a_loop(*mapped), 0


_primitive = like_operand("cleared", cleared)
batching.fancy_primitive_batchers[_primitive] = _batch
ad.defjvp(_primitive, lambda dx, _, running: cleared_for_a_loop(dx, running), None)
ad.primitive_transposes[_primitive] = lambda cotangent, *_: (cotangent, None)
