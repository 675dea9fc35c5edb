"""float32's products around the time loop on CUDA, as float16 under powers of two.

float16 has TF32's 11 bits at two to three times its rate, but only over 30 binades. So each product
goes in three steps:

1. The operands' rows and columns are divided by powers of two, and rounded to float16.
2. XLA multiplies them, with sums in float32.
3. A kernel multiplies the powers back in, and computes again in TF32 each element whose digits
   may have been lost. native/gpu/to_half/call.h has the test for that.

Step 3 makes the result right whatever step 1 chooses, so step 1 decides only how often it has work.
For example, in `[1, 1e-12] @ [[1, 0], [0, 1]]` the second feature is too small for float16 beside
the first. The first result is large, and stands. The second is not, and is computed again.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._core import tuning
from jaxrnn._dense import cuda_matmul, to_half
from jaxrnn._dense.einsum import Einsum, Matrices, Shaped
from jaxrnn._runtime import native

IN_FLOAT32: dict[str, Any] = {"precision": "default", "preferred_element_type": jnp.float32}
_TF32 = (lax.Precision.DEFAULT, lax.Precision.HIGH, lax.DotAlgorithmPreset.TF32_TF32_F32)


def has_tensor_cores(platform: str) -> bool:
    device = cuda_matmul.is_usable(platform) and native.device(platform)
    return bool(device and device["tensor_cores"])


def _pays(positions: int, features: int, columns: int, fewest_columns: int) -> bool:
    large = positions * features * columns >= tuning.HALF_MULTIPLICATIONS
    deep = positions >= tuning.HALF_POSITIONS and features >= tuning.HALF_FEATURES
    return large and deep and columns >= fewest_columns


def gains_in_gates(platform: str, positions: int, w: Shaped) -> bool:
    """Whether `gates` is faster than TF32, for a w that ends in [I, D, G*H]."""
    features, directions, width = w.shape[-3:]
    pays = _pays(positions, features, directions * width, tuning.HALF_COLUMNS)
    return pays and w.dtype == jnp.float32 and has_tensor_cores(platform)


def _product(einsum: Einsum, a: Array, b: Array, *copies: to_half.Halves) -> Array:
    """That of the operands' float16 copies, whose features are padded."""
    sizes = einsum.sizes(a, b) | {einsum.features: -1}
    left, right = (
        copy.values.reshape([sizes[c] for c in letters])
        for copy, letters in zip(copies, (einsum.a, einsum.b), strict=True)
    )
    return cuda_matmul.product(einsum, left, right, **IN_FLOAT32)


def gates(x: Array, w: Array) -> tuple[Array, Array]:
    """x [V, *, I] · w [V, I, D, G*H], as an array [V, *, D, G*H] times scales [V, *, D].

    Each feature of x takes the exponent of its row of W, and then each position has one of its own.
    The time loop multiplies by that scale as it reads the gates, so step 3 need not touch them.
    """
    sets, features = w.shape[:2]
    weights, floors = to_half.weights(w.reshape(sets, features, -1))
    inputs, scales = to_half.inputs(x.reshape(sets, -1, features), weights.exponents, floors)
    product = _product(Einsum.parse("vabi,vidw->vabdw"), x, w, inputs, weights)
    m = Matrices(sets, 1, scales.shape[1], weights.values.shape[2], features, False, False)
    result = to_half.finish(m, product.reshape(m[:4]), x, w, inputs.exponents, None, None)
    scales = jnp.broadcast_to(scales.reshape(*x.shape[:-1], 1), product.shape[:-1])
    return result.reshape(product.shape), scales


def gains(einsum: Einsum, a: Array, b: Array, precision: lax.PrecisionLike) -> bool:
    """Whether `gradient` is faster than TF32, for the two gradients of x·W or for that of R."""
    sizes, positions = einsum.sizes(a, b), einsum.positions(a, b)
    features, (directions, width) = a.shape[-1], (sizes[c] for c in einsum.gates[-2:])
    wide = features >= tuning.HALF_LARGE_COPY_FEATURES and width >= tuning.HALF_GRADIENT_COLUMNS
    return (
        a.dtype == jnp.float32
        and _pays(positions, features, directions * width, tuning.HALF_GRADIENT_COLUMNS)
        and (wide or 2 * positions * directions * width <= tuning.HALF_COPY_BYTES)
        and all(p in _TF32 for p in (precision if isinstance(precision, tuple) else [precision]))
    )


def fits(platform: str, einsum: Einsum, a: Shaped, b: Shaped) -> bool:
    """Whether it is a gradient, dG·Wᵀ or xᵀ·dG, whose axes lie as `gradient` needs them."""
    if not (has_tensor_cores(platform) and a.size and b.size and (m := einsum.as_matrices(a, b))):
        return False
    features, gates = einsum.sizes(a, b)[einsum.features], set(einsum.gates)
    if m.transposed_a:
        return gates <= set(einsum.b) and not m.transposed_b and m.rows == features
    return gates <= set(einsum.a) and m.transposed_b and (m.directions, m.columns) == (1, features)


def gradient(einsum: Einsum, a: Array, b: Array) -> Array:
    """The gradient of x, W or R from that of the gates, dG, for a product that `fits`.

    XLA shares one float16 copy of dG among the three. It has an exponent for each position, since
    the gradient may have vanished there, and one for each column, since its gate may be saturated.
    The other operand takes the exponents along which the product sums.
    """
    m = einsum.as_matrices(a, b)
    assert m is not None
    if m.transposed_a:
        right, of_columns = to_half.gradient(b.reshape(m.sets, m.depth, -1))
        left, terms = to_half.columns(a.reshape(m.sets, m.depth, -1, m.rows), right.exponents)
    else:
        left, of_gates = to_half.gradient(a.reshape(m.sets, m.rows, m.depth))
        right, _ = to_half.weights(b.reshape(m.sets, m.columns, m.depth), of_gates)
        of_columns, terms = right.exponents, None
    product = _product(einsum, a, b, left, right)
    product = product.reshape(*m[:2], *((-1, m.columns) if m.transposed_a else (m.rows, -1)))
    result = to_half.finish(m, product, a, b, left.exponents, of_columns, terms)
    return result.reshape([einsum.sizes(a, b)[c] for c in einsum.out])
