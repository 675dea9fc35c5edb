"""The products around the time loop on CUDA, in the forms that XLA runs fastest.

Left alone, it joins the gradients of W and R into one product, by copying x and h together, and it
reads rows that are no multiple of 16 bytes at half the rate.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._core.explain import DESCRIBERS
from jaxrnn._core.primitive import Arrays, Plan
from jaxrnn._recurrence.matmul import Matmul, Settings, is_plain
from jaxrnn._runtime import native

_ROW_BYTES = 16
_MANY_POSITIONS = 2048  # with fewer, one product beats two, and cuBLAS's workspace sets the peak
_DEEP = 512  # features, below which a 16-bit layer gains by one product


def _is_cuda(platform: str) -> bool:
    return platform == "cuda" and not native.why_unavailable(platform)


def _missing(features: int, dtype: Any) -> int:
    return int(-features % (_ROW_BYTES // dtype.itemsize))


def _is_apart(settings: Settings, a: Any, b: Any) -> bool:
    """Whether a gradient of these weights should be a product of its own."""
    deep = settings.letters.sizes(a, b)[settings.features] >= _DEEP
    return settings.positions(a, b) >= _MANY_POSITIONS and (deep or a.dtype.itemsize > 2)


def product(settings: Settings, a: Array, b: Array, **options: Any) -> Array:
    """`einsum`, with the features padded if need be."""
    letters, letter = settings.letters, settings.features
    features = letters.sizes(a, b)[letter]
    missing = _missing(features, a.dtype)
    of_weights = {letter, settings.gates[-1]} <= set(letters.out)
    # This also keeps the forward pass's padded copies from serving the gradients, and so from
    # living through the peak of memory.
    if (missing and letter in letters.out) or (of_weights and _is_apart(settings, a, b)):
        a, b = lax.optimization_barrier((a, b))
    if not missing:
        return letters.einsum(a, b, **options)

    def padded(array: Array, own: str) -> Any:
        if letter not in own:
            return array
        return lax.optimization_barrier(jnp.pad(array, [(0, missing * (c == letter)) for c in own]))

    result = letters.einsum(padded(a, letters.a), padded(b, letters.b), **options)
    return result[tuple(slice(features if c == letter else None) for c in letters.out)]


def applies(spec: str, a: Array, b: Array) -> bool:
    """Whether to use `matmul`, for x·W or for the gradient of R."""
    platform = native.platform_of(native.default_device())
    if not _is_cuda(platform) or a.dtype != b.dtype or not is_plain(a, b):
        return False
    settings = Settings.of_layer(spec, None)
    many = settings.positions(a, b) >= _MANY_POSITIONS
    return many and (_missing(a.shape[-1], a.dtype) > 0 or _is_apart(settings, a, b))


def matmul(spec: str, a: Array, b: Array, precision: Any) -> Any:
    return _matmul.multiply(Settings.of_layer(spec, precision), a, b)


class _CudaMatmul(Matmul):
    def plan(self, settings: Settings, platform: str, /, *operands: Any) -> Plan:
        return Plan("arranged" if _is_cuda(platform) else None, "")

    def kernel(self, settings: Settings, platform: str, /, *operands: Any) -> Arrays:
        return [product(settings, *operands, precision=settings.precision)]


_matmul = _CudaMatmul("cuda_matmul")
del DESCRIBERS[_matmul.primitive]  # XLA runs it either way
