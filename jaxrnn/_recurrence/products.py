"""The large matrix products around the time loop."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn._recurrence import cpu_matmul, cuda_matmul, half_matmul
from jaxrnn._recurrence.matmul import Letters


def contract(
    spec: str, a: Array, b: Array, precision: Any, out_sharding: Any = None, *, native: bool = False
) -> Array:
    """`jnp.einsum` in the operands' type, which, like its gradients, sums in at least float32.

    `native` allows our own ways, for x·W and for the gradient of R.
    """
    if native and cpu_matmul.applies(spec, a, b):
        return cpu_matmul.matmul(spec, a, b, precision)  # type: ignore[no-any-return]
    if native and half_matmul.applies(spec, a, b, precision):
        return half_matmul.matmul(spec, a, b, precision)  # type: ignore[no-any-return]
    if native and cuda_matmul.applies(spec, a, b):
        return cuda_matmul.matmul(spec, a, b, precision)  # type: ignore[no-any-return]
    return Letters.parse(spec).summed_wide(a, b, precision=precision, out_sharding=out_sharding)


def resized(array: Array, blocks: int, units: Any) -> Array:
    """With each block of its last axis cut, or padded with zeros, to `units`. 0 changes nothing."""
    *lead, width = array.shape
    if not units or blocks * units == width:
        return array
    edges = [(0, 0, 0)] * (len(lead) + 1) + [(0, units - width // blocks, 0)]
    parts = array.reshape(*lead, blocks, width // blocks)
    return jax.lax.pad(parts, jnp.zeros((), array.dtype), edges).reshape(*lead, blocks * units)
