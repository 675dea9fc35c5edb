"""The large matrix products around the time loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn._recurrence import cpu_matmul, half_matmul
from jaxrnn._recurrence.matmul import is_plain

_DEEP, _MANY_POSITIONS = 512, 2048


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
    product = functools.partial(jnp.einsum, spec, precision=precision, out_sharding=out_sharding)
    if a.dtype.itemsize >= 4:
        return product(a, b)

    def widened(a: Array, b: Array) -> Array:
        return product(a, b, preferred_element_type=jnp.float32).astype(a.dtype)

    # XLA on a CPU sums in the result's type. Accelerators always sum in float32, and would pay for
    # a wide result with memory traffic, and with float32 operands in the gradients.
    return jax.lax.platform_dependent(a, b, cpu=widened, default=product)


def unmerged(gradient: Array, operand: Array) -> Array:
    """The gates' gradient, hidden so that XLA does not join the products for W's and for R's.

    It would copy x and the operand into one array, which costs a large layer more than it gains.
    """
    if gradient.dtype.itemsize > 2 or not is_plain(operand):
        return gradient
    *_, directions, depth = operand.shape
    large = depth >= _DEEP and operand.size >= _MANY_POSITIONS * directions * depth
    return jax.lax.optimization_barrier(gradient) if large else gradient  # type: ignore[no-any-return]


def resized(array: Array, blocks: int, units: Any) -> Array:
    """With each block of its last axis cut, or padded with zeros, to `units`. 0 changes nothing."""
    *lead, width = array.shape
    if not units or blocks * units == width:
        return array
    edges = [(0, 0, 0)] * (len(lead) + 1) + [(0, units - width // blocks, 0)]
    parts = array.reshape(*lead, blocks, width // blocks)
    return jax.lax.pad(parts, jnp.zeros((), array.dtype), edges).reshape(*lead, blocks * units)
