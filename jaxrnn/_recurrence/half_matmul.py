"""The float32 products of the gates' gradient on CUDA, as float16 under power-of-two scales.

float16 has TF32's precision at two to three times its rate. The gradient takes a scale for each
position, so that XLA converts it once for the gradients of x, W and R. The other operand takes one
for each line of the result.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._core import checks
from jaxrnn._core.explain import DESCRIBERS
from jaxrnn._core.primitive import Arrays, Plan
from jaxrnn._recurrence.matmul import Letters, Matmul, Settings, is_plain
from jaxrnn._runtime import native

# Below these, the passes that convert cost more than the product gains.
_FEWEST_POSITIONS, _FEWEST_COLUMNS, _FEWEST_FEATURES = 4096, 1536, 512
_TOP = 2.0**14  # the largest number under a scale becomes this, or up to twice as much
_TF32 = (lax.Precision.DEFAULT, lax.Precision.HIGH, lax.DotAlgorithmPreset.TF32_TF32_F32)


def _gates(letters: Letters) -> str:
    """x·W gives them, and the gradient of R takes them. Their last two axes are the columns."""
    return max(letters.b, letters.out, key=len)


def _pays(letters: Letters, a: Any, b: Any) -> bool:
    sizes, gates = letters.sizes(a, b), _gates(letters)
    positions = math.prod(sizes[c] for c in gates if c not in min(letters.b, letters.out, key=len))
    return bool(
        positions >= _FEWEST_POSITIONS
        and sizes[gates[-1]] >= _FEWEST_COLUMNS
        and a.shape[-1] >= _FEWEST_FEATURES
    )


def applies(spec: str, a: Array, b: Array, precision: Any) -> bool:
    """Whether to use `matmul`, for x·W or for the gradient of R."""
    if a.dtype != jnp.float32 or not is_plain(a, b) or not _pays(Letters.parse(spec), a, b):
        return False
    asked = checks.precision("matmul", precision)
    on_cuda = native.platform_of(native.default_device()) == "cuda"
    return on_cuda and all(p in _TF32 for p in (asked if isinstance(asked, tuple) else [asked]))


def matmul(spec: str, a: Array, b: Array, precision: Any) -> Any:
    letters = Letters.parse(spec)
    return _matmul.multiply(Settings(letters, precision, _gates(letters)), a, b)


def _narrowed(array: Array, letters: str, over: set[str]) -> tuple[Array, Array, str]:
    """It in float16, and the powers of two that stand for `_TOP` there, with their letters."""
    axes = tuple(i for i, c in enumerate(letters) if c in over)
    # What is not finite stays so under any scale, and must not decide that of the rest.
    largest = jnp.where(jnp.isfinite(array), jnp.abs(array), 0).max(axes)
    bits = lax.bitcast_convert_type(jnp.maximum(largest, 2.0**-110), jnp.int32)
    scales = lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32)
    # A quotient could be rounded, even this one.
    factors = lax.bitcast_convert_type((254 + 14 - (bits >> 23)) << 23, jnp.float32)
    narrow = (array * jnp.expand_dims(factors, axes)).astype(jnp.float16)
    return narrow, scales, "".join(c for c in letters if c not in over)


def _scaled(array: Array, letters: str, scales: Array, own: str) -> Array:
    order = sorted(range(len(own)), key=lambda i: letters.index(own[i]))
    others = [i for i, c in enumerate(letters) if c not in own]
    return array * jnp.expand_dims(scales.transpose(order), others)


def _gradient_first(settings: Settings, a: Any, b: Any) -> tuple[Letters, Any, Any] | None:
    """The same product with the gates' gradient first; None if its scales cannot be undone."""
    (of_a, of_b, out), gates = settings.letters, set(settings.gates)
    if gates <= set(of_b):
        of_a, of_b, a, b = of_b, of_a, b, a
    positions = set(of_a) - set(settings.gates[-2:])
    fits = gates <= set(of_a) and (positions <= set(out) or positions <= set(of_b))
    return (Letters(of_a, of_b, out), a, b) if fits else None


class _HalfMatmul(Matmul):
    def plan(self, settings: Settings, platform: str, /, *operands: Any) -> Plan:
        device = native.device(platform) if platform == "cuda" else None
        fits = device and device["tensor_cores"] and _gradient_first(settings, *operands)
        return Plan("float16" if fits else None, "")

    def kernel(self, settings: Settings, platform: str, /, *operands: Any) -> Arrays:
        arranged = _gradient_first(settings, *operands)
        assert arranged is not None
        letters, gradient, other = arranged
        gradient, scales, positions = _narrowed(gradient, letters.a, set(settings.gates[-2:]))
        kept = set(positions) <= set(letters.out)
        if not kept:
            other = _scaled(other, letters.b, scales, positions)
        other, of_lines, lines = _narrowed(other, letters.b, set(letters.b) - set(letters.out))
        # The order of the operands in which `einsum` need not transpose its result.
        turned = Letters(letters.b, letters.a, letters.out)
        order = (letters, gradient, other) if kept else (turned, other, gradient)
        product = Letters.einsum(
            *order, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32
        )
        product = _scaled(product * _TOP**-2, letters.out, of_lines, lines)
        return [_scaled(product, letters.out, scales, positions) if kept else product]


_matmul = _HalfMatmul("half_matmul")
del DESCRIBERS[_matmul.primitive]  # XLA runs it either way
