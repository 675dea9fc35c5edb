"""The large matrix products around the time loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxrnn._recurrence import cpu_matmul, cuda_matmul, half_matmul
from jaxrnn._recurrence.matmul import Letters


def asks_for_float64(precision: lax.PrecisionLike) -> bool:
    """Whether it is an algorithm that multiplies or sums in float64, whatever the operands are."""
    if not isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return False
    return precision.accumulation_type == jnp.float64


def with_wide_gradient(
    product: Callable[[Array, Array], Array], wide_product: Callable[..., Array], x: Array, w: Array
) -> Array:
    """`product(x, w.astype(x.dtype))`, but the gradient of w never passes through x's type.

    That gradient is a sum over all steps and rows. It can overflow float16 where no step's own
    does. `wide_product(x, w, precision=...)` is the same product in the type of w.
    """

    def along_w(x: Array, dw: Array) -> Array:
        def in_wide(precision: lax.PrecisionLike, x: Array, dw: Array) -> Array:
            return wide_product(x.astype(dw.dtype), dw, precision=precision)

        exact = functools.partial(in_wide, lax.Precision.HIGHEST)
        if (x.dtype, dw.dtype) != (jnp.float16, jnp.float32):
            return exact(x, dw)
        # Transposed, this multiplies float16 by float16, at the full rate of the tensor cores.
        fast = functools.partial(in_wide, lax.DotAlgorithmPreset.F16_F16_F32)
        return lax.platform_dependent(x, dw, cuda=fast, default=exact)

    def jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        (x, w), (dx, dw), y = primals, tangents, narrowed(*primals)
        terms = [] if isinstance(dx, SymbolicZero) else [product(dx, w.astype(x.dtype))]
        terms += [] if isinstance(dw, SymbolicZero) else [along_w(x, dw).astype(y.dtype)]
        return y, functools.reduce(lax.add, terms)

    narrowed = jax.custom_jvp(lambda x, w: product(x, w.astype(x.dtype)))
    narrowed.defjvp(jvp, symbolic_zeros=True)
    result: Array = narrowed(x, w)
    return result


def contract(
    spec: str,
    a: Array,
    b: Array,
    precision: Any,
    out_sharding: Any = None,
    *,
    native: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """`jnp.einsum` in the type of `a`, which, like its gradients, sums in at least float32.

    `b` may be wider, and then only its gradient is. `dtype` asks for a wider result. `native`
    allows our own ways, for x·W and for the gradient of R.
    """
    einsum = functools.partial(Letters.parse(spec).einsum, out_sharding=out_sharding)
    if dtype is not None and dtype != a.dtype:
        return einsum(a, b, precision=precision, preferred_element_type=dtype)
    if b.dtype != a.dtype:
        options = {"precision": precision, "out_sharding": out_sharding, "native": native}
        return with_wide_gradient(functools.partial(contract, spec, **options), einsum, a, b)
    native &= not asks_for_float64(precision)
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
