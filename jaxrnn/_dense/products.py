"""The large matrix products around the time loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxrnn._dense import cpu_matmul, cuda_matmul, half_matmul, wide_matmul
from jaxrnn._dense.matmul import Letters, is_plain


def asks_for_float64(precision: lax.PrecisionLike) -> bool:
    """Whether it is an algorithm that multiplies or sums in float64, whatever the operands are."""
    if not isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return False
    return precision.accumulation_type == jnp.float64


def _with_wide_gradient(
    spec: str, x: Array, w: Array, out_sharding: Any, product: Callable[[Array, Array], Array]
) -> Array:
    """`product(x, w.astype(x.dtype))`, but the gradient of w never passes through x's type.

    That gradient is a sum over all steps and rows. It can overflow float16 where no step's does.
    """

    def along_w(x: Array, dw: Array) -> Array:
        is_half = (x.dtype, dw.dtype) == (jnp.float16, jnp.float32)
        if is_half and is_plain(x, dw):
            return wide_matmul.matmul(spec, x.astype(dw.dtype), dw)
        precision = wide_matmul.PRECISION if is_half else lax.Precision.HIGHEST
        options = {"precision": precision, "out_sharding": out_sharding}
        return Letters.parse(spec).einsum(x.astype(dw.dtype), dw, **options)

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
    options = {"precision": precision, "out_sharding": out_sharding}
    if dtype is not None and dtype != a.dtype:
        return Letters.parse(spec).einsum(a, b, preferred_element_type=dtype, **options)
    if b.dtype != a.dtype:
        narrow = functools.partial(contract, spec, native=native, **options)
        return _with_wide_gradient(spec, a, b, out_sharding, narrow)
    native &= not asks_for_float64(precision)
    if native and cpu_matmul.applies(spec, a, b):
        return cpu_matmul.matmul(spec, a, b, precision)  # type: ignore[no-any-return]
    if native and half_matmul.applies(spec, a, b, precision):
        return half_matmul.matmul(spec, a, b, precision)  # type: ignore[no-any-return]
    if native and cuda_matmul.applies(spec, a, b):
        return cuda_matmul.matmul(spec, a, b, precision)  # type: ignore[no-any-return]
    return Letters.parse(spec).summed_wide(a, b, **options)


def resized(array: Array, blocks: int, units: Any) -> Array:
    """With each block of its last axis cut, or padded with zeros, to `units`. 0 changes nothing."""
    *lead, width = array.shape
    if not units or blocks * units == width:
        return array
    edges = [(0, 0, 0)] * (len(lead) + 1) + [(0, units - width // blocks, 0)]
    parts = array.reshape(*lead, blocks, width // blocks)
    return jax.lax.pad(parts, jnp.zeros((), array.dtype), edges).reshape(*lead, blocks * units)
