"""float32 arrays as float16 times powers of two. Each axis has a letter, as in `einsum`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._core.primitive import call_kernel

# The bits of a float32's exponent, and what they are for 1. As in native/gpu/to_half, the largest
# number under a scale comes to lie in [2^14, 2^15), unless the scale would be no normal number.
_EXPONENT, _ONE, _TOP = 255 << 23, 127 << 23, 14 << 23
_SMALLEST = 2.0**-112


class Scales(NamedTuple):
    values: Array
    letters: str

    def against(self, letters: str) -> Array:
        """Ready to multiply an array that has these letters, and all of ours."""
        order = sorted(range(len(self.letters)), key=lambda i: letters.index(self.letters[i]))
        others = [i for i, c in enumerate(letters) if c not in self.letters]
        return jnp.expand_dims(self.values.transpose(order), others)


def to_half(
    array: Array, letters: str, kept: str, by: Scales | None = None
) -> tuple[Array, Scales]:
    """`array` times `by`, with a scale for each index of the `kept` axes, which are in order."""
    sets = "".join(c for c in by.letters if c in kept) if by else ""
    in_rows = letters.startswith(kept) and kept.startswith(sets)
    if in_rows and (by is None or by.letters == sets + letters[len(kept) :]):
        lead = array.shape[: len(kept)]
        count, width = math.prod(lead[: len(sets)]), math.prod(array.shape[len(kept) :])
        factors = by.values.reshape(count, width) if by else None
        half, scales = _rows(array.reshape(count, -1, width), factors)
        return half.reshape(array.shape), Scales(scales.reshape(lead), kept)
    over = tuple(i for i, c in enumerate(letters) if c not in kept)
    half, scales = _in_two_passes(array, over, by.against(letters) if by else jnp.float32(1))
    return half, Scales(scales, kept)


def _rows(array: Array, factors: Array | None) -> list[Array]:
    """From [sets, rows, width] and [sets, width], in one pass."""
    half = jax.ShapeDtypeStruct(array.shape, jnp.float16)
    scales = jax.ShapeDtypeStruct(array.shape[:2], jnp.float32)
    return call_kernel("jaxrnn_to_half", [array, factors], [half, scales])


def _in_two_passes(array: Array, over: tuple[int, ...], factors: Array) -> tuple[Array, Array]:
    # What is not finite stays so under any scale, and must not decide that of the rest.
    largest = (jnp.where(jnp.isfinite(array), jnp.abs(array), 0) * factors).max(over)
    bits = (lax.bitcast_convert_type(jnp.maximum(largest, _SMALLEST), jnp.int32) & _EXPONENT) - _TOP
    # A quotient could be rounded, even this one.
    scales, inverses = (lax.bitcast_convert_type(b, jnp.float32) for b in (bits, 2 * _ONE - bits))
    # If both passes formed `array * factors`, XLA would store it.
    both = jnp.minimum(factors * jnp.expand_dims(inverses, over), 2.0**127)
    return (array * both).astype(jnp.float16), scales
