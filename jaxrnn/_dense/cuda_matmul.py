"""The products around the time loop on CUDA, in the forms that XLA runs fastest.

Left alone, it joins the gradients of W and R into one product, by copying x and h together, and it
reads rows that are no multiple of 16 bytes at under half the rate.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._core.explain import DESCRIBERS
from jaxrnn._core.primitive import Arrays, Plan
from jaxrnn._dense.matmul import Matmul, Settings, is_plain
from jaxrnn._runtime import native

_ROW_BYTES = 16
_LONG_ROW, _LONG_ROW_BYTES = 256, 64  # a long row that is copied anyway gains by a rounder size
_MANY_POSITIONS = 2048  # with fewer, one product beats two, and cuBLAS's workspace sets the peak
_MANY_MULTIPLICATIONS = 10**9  # with fewer, padding gains only on rows that end within a word
_WIDE = 256  # features, from which a 16-bit gradient of the gates is worth a padded copy
_DEEP = 512  # features, below which a 16-bit layer gains by one product


def _is_cuda(platform: str) -> bool:
    return platform == "cuda" and not native.why_unavailable(platform)


def _padding(settings: Settings, a: Any, b: Any) -> dict[str, int]:
    """How many zeros to add to the features, and to the columns of the gates' gradient."""
    sizes, column, item = settings.letters.sizes(a, b), settings.gates[-1], a.dtype.itemsize
    features, out = sizes[settings.features], settings.letters.out
    large = math.prod(sizes.values()) >= _MANY_MULTIPLICATIONS
    wanted = {
        settings.features: large or features * item % 4,
        column: large and item == 2 and features >= _WIDE and settings.features in out,
    }
    odd = {c: sizes[c] for c in wanted if wanted[c] and sizes[c] * item % _ROW_BYTES}
    return {
        c: -size % ((_LONG_ROW_BYTES if size >= _LONG_ROW else _ROW_BYTES) // item)
        for c, size in odd.items()
    }


def _is_apart(settings: Settings, a: Any, b: Any) -> bool:
    """Whether a gradient of these weights should be a product of its own."""
    deep = settings.letters.sizes(a, b)[settings.features] >= _DEEP
    return settings.positions(a, b) >= _MANY_POSITIONS and (deep or a.dtype.itemsize > 2)


def product(settings: Settings, a: Array, b: Array, **options: Any) -> Array:
    """`einsum`, of padded operands if need be."""
    letters, sizes = settings.letters, settings.letters.sizes(a, b)
    padding = _padding(settings, a, b)

    def padded(array: Array, own: str, has_features: bool) -> Any:
        if (settings.features in own) != has_features or not padding.keys() & set(own):
            return array
        return lax.optimization_barrier(jnp.pad(array, [(0, padding.get(c, 0)) for c in own]))

    # The three gradients share one copy of the gates' gradient. Past the barrier they share nothing
    # with each other, or with the forward pass, whose copies would live through the peak of memory.
    a, b = padded(a, letters.a, False), padded(b, letters.b, False)
    apart = settings.gates[-1] in letters.out and _is_apart(settings, a, b)
    if settings.features in letters.out and (padding or apart):
        a, b = lax.optimization_barrier((a, b))
    result = letters.einsum(padded(a, letters.a, True), padded(b, letters.b, True), **options)
    return result[tuple(slice(sizes[c]) for c in letters.out)]


def applies(spec: str, a: Array, b: Array) -> bool:
    """Whether to use `matmul`, for x·W or for the gradient of R."""
    platform = native.platform_of(native.default_device())
    if not _is_cuda(platform) or a.dtype != b.dtype or not is_plain(a, b):
        return False
    return Settings.of_layer(spec, None).positions(a, b) >= _MANY_POSITIONS


def matmul(spec: str, a: Array, b: Array, precision: Any) -> Any:
    return _matmul.multiply(Settings.of_layer(spec, precision), a, b)


class _CudaMatmul(Matmul):
    def plan(self, settings: Settings, platform: str, /, *operands: Any) -> Plan:
        return Plan("arranged" if _is_cuda(platform) else None, "")

    def kernel(self, settings: Settings, platform: str, /, *operands: Any) -> Arrays:
        return [product(settings, *operands, precision=settings.precision)]


_matmul = _CudaMatmul("cuda_matmul")
del DESCRIBERS[_matmul.primitive]  # XLA runs it either way
