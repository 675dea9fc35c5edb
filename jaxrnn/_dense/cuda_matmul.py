"""The products around the time loop on CUDA, in the forms that XLA runs fastest.

Left alone, XLA joins the gradients of W and R into one product, by copying x and h together. It
also reads rows that are no multiple of 16 bytes at under half the rate.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._core import tuning
from jaxrnn._dense.einsum import Einsum
from jaxrnn._runtime import native


def is_usable(platform: str) -> bool:
    return platform == "cuda" and not native.why_unavailable(platform)


def padded_length(length: int, item: int) -> int:
    """A row that is no multiple of 16 bytes grows to one, and a long one to a multiple of 64."""
    unit = 64 if length >= tuning.PADDED_LONG_ROW and length * item % 16 else 16
    return length + -length % (unit // item)


def _padding(einsum: Einsum, a: Array, b: Array) -> dict[str, int]:
    """How many zeros to add, by letter, to the features and to the gates' gradient."""
    sizes, column, item = einsum.sizes(a, b), einsum.gates[-1], a.dtype.itemsize
    features = sizes[einsum.features]
    large = math.prod(sizes.values()) >= tuning.PADDED_MULTIPLICATIONS
    wide = item == 2 and features >= tuning.PADDED_GRADIENT_FEATURES
    wanted = {
        einsum.features: large or features * item % 4,
        column: large and wide and einsum.features in einsum.out,
    }
    zeros = {c: padded_length(sizes[c], item) - sizes[c] for c in wanted if wanted[c]}
    return {c: count for c, count in zeros.items() if count}


def product(einsum: Einsum, a: Array, b: Array, **options: Any) -> Array:
    """The product, of padded operands if that gains."""
    sizes, padding = einsum.sizes(a, b), _padding(einsum, a, b)

    def padded(array: Array, letters: str, has_features: bool) -> Array:
        if (einsum.features in letters) == has_features and padding.keys() & set(letters):
            zeros = [(0, padding.get(c, 0)) for c in letters]
            array = lax.optimization_barrier(jnp.pad(array, zeros))
        return array

    deep = sizes[einsum.features] >= tuning.APART_FEATURES or a.dtype.itemsize > 2
    apart = deep and einsum.positions(a, b) >= tuning.ARRANGED_POSITIONS
    # The gradients share one copy of the gates' gradient. Past the barrier they share nothing with
    # each other, or with the forward pass, whose copies would live through the peak of memory.
    a, b = padded(a, einsum.a, False), padded(b, einsum.b, False)
    if einsum.features in einsum.out and (padding or (apart and einsum.gates[-1] in einsum.out)):
        a, b = lax.optimization_barrier((a, b))
    result = einsum(padded(a, einsum.a, True), padded(b, einsum.b, True), **options)
    return result[tuple(slice(sizes[c]) for c in einsum.out)]
