"""float32's products around the time loop on CUDA, as float16 under power-of-two scales.

float16 has TF32's precision at two to three times its rate. The gates and their gradient take a
scale for each position. So the forward loop can undo those of x·W as it reads it, and one copy of
the gradient serves those of x, W and R. The other operand takes one for each feature.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._core.explain import DESCRIBERS
from jaxrnn._core.primitive import Arrays, Plan
from jaxrnn._dense import cuda_matmul
from jaxrnn._dense.matmul import Letters, Matmul, Settings, is_plain
from jaxrnn._dense.to_half import to_half
from jaxrnn._runtime import native

# Below these, the passes that convert cost more than the product gains.
_FEWEST_POSITIONS, _FEWEST_FEATURES, _FEWEST_MULTIPLICATIONS = 512, 256, 10**9
_FEWEST_COLUMNS, _FEWEST_GRADIENT_COLUMNS = 1024, 1536
_HARMLESS_BYTES = 32 * 2**20  # of a float16 copy
_WIDE_FEATURES = 512  # a narrower layer gains too little for a larger copy of the gradient
_TF32 = (lax.Precision.DEFAULT, lax.Precision.HIGH, lax.DotAlgorithmPreset.TF32_TF32_F32)
_IN_FLOAT32: Any = {"precision": lax.Precision.DEFAULT, "preferred_element_type": jnp.float32}


def _has_tensor_cores(platform: str) -> bool:
    usable = platform == "cuda" and not native.why_unavailable(platform)
    return bool(usable and (device := native.device(platform)) and device["tensor_cores"])


def _pays(positions: int, features: int, columns: int, fewest_columns: int) -> bool:
    return (
        positions >= _FEWEST_POSITIONS
        and features >= _FEWEST_FEATURES
        and columns >= fewest_columns
        and positions * features * columns >= _FEWEST_MULTIPLICATIONS
    )


def speeds_gates(platform: str, positions: int, w: Any) -> bool:
    """Whether `unscaled` is faster than TF32, for a w that ends in [I, D, G*H]."""
    features, directions, width = w.shape[-3:]
    pays = _pays(positions, features, directions * width, _FEWEST_COLUMNS)
    return pays and w.dtype == jnp.float32 and _has_tensor_cores(platform)


def unscaled(x: Any, w: Any) -> tuple[Array, Array]:
    """x [V, *, I] · w [V, I, D, G*H], as an array [V, *, D, G*H] times scales [V, *, D]."""
    w, of_features = to_half(w, "vidw", "vi")
    x, (scales, _) = to_half(x, "vabi", "vab", of_features)
    product = cuda_matmul.product(Settings.of_layer("vabi,vidw->vabdw", None), x, w, **_IN_FLOAT32)
    return product, jnp.broadcast_to(scales[..., None], product.shape[:-1])


def applies(spec: str, a: Array, b: Array, precision: Any) -> bool:
    """Whether to use `matmul`, for the gradients of x·W or for that of R."""
    platform = native.platform_of(native.default_device())
    if not _has_tensor_cores(platform) or a.dtype != jnp.float32 or not is_plain(a, b):
        return False
    settings = Settings.of_layer(spec, precision)
    sizes, positions = settings.letters.sizes(a, b), settings.positions(a, b)
    features, (directions, width) = a.shape[-1], (sizes[c] for c in settings.gates[-2:])
    if not _pays(positions, features, directions * width, _FEWEST_GRADIENT_COLUMNS):
        return False
    is_wide = features >= _WIDE_FEATURES and width >= _FEWEST_GRADIENT_COLUMNS
    if not is_wide and 2 * positions * directions * width > _HARMLESS_BYTES:
        return False
    asked = settings.precision
    return all(p in _TF32 for p in (asked if isinstance(asked, tuple) else [asked]))


def matmul(spec: str, a: Array, b: Array, precision: Any) -> Any:
    return _matmul.multiply(Settings.of_layer(spec, precision), a, b)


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
        usable = _has_tensor_cores(platform) and all(a.size for a in operands)
        fits = usable and _gradient_first(settings, *operands)
        return Plan("float16" if fits else None, "")

    def kernel(self, settings: Settings, platform: str, /, *operands: Any) -> Arrays:
        arranged = _gradient_first(settings, *operands)
        assert arranged is not None
        letters, gradient, other = arranged
        positions = "".join(c for c in letters.a if c not in settings.gates[-2:])
        lines = "".join(c for c in letters.b if c in letters.out)
        kept = set(positions) <= set(letters.out)
        gradient, of_positions = to_half(gradient, letters.a, positions)
        if kept and 2 * other.size >= _HARMLESS_BYTES:
            # Converts W again: XLA would hold the forward pass's copy through the peak of memory.
            gradient, other = lax.optimization_barrier((gradient, other))
        other, of_lines = to_half(other, letters.b, lines, None if kept else of_positions)
        # The order of the operands in which `einsum` need not transpose its result.
        turned = Letters(letters.b, letters.a, letters.out)
        order, a, b = (letters, gradient, other) if kept else (turned, other, gradient)
        product = cuda_matmul.product(settings._replace(letters=order), a, b, **_IN_FLOAT32)
        product *= of_lines.against(letters.out)
        return [product * of_positions.against(letters.out) if kept else product]


_matmul = _HalfMatmul("half_matmul")
del DESCRIBERS[_matmul.primitive]  # XLA runs it either way
