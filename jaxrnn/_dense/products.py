"""The large matrix products around the time loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxrnn._dense.einsum import Einsum, is_plain
from jaxrnn._dense.matmul import fastest_method, matmul


def asks_for_float64(precision: lax.PrecisionLike) -> bool:
    """Whether it is an algorithm that multiplies or sums in float64, whatever the operands are."""
    if not isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return False
    return precision.accumulation_type == jnp.float64


def _with_wide_gradient(
    einsum: Einsum,
    x: Array,
    w: Array,
    out_sharding: NamedSharding | None,
    product: Callable[[Array, Array], Array],
) -> Array:
    """`product(x, w.astype(x.dtype))`, but the gradient of w never passes through x's type.

    That gradient is a sum over all steps and rows. It can overflow float16 where no step's does.
    """

    def along_w(x: Array, dw: Array) -> Array:
        is_half = (x.dtype, dw.dtype) == (jnp.float16, jnp.float32)
        precision = lax.Precision.HIGH if is_half else lax.Precision.HIGHEST  # TF32 holds float16
        if is_half and is_plain(x, dw):
            return matmul("narrowed", einsum, x.astype(dw.dtype), dw, precision)
        return einsum(x.astype(dw.dtype), dw, precision=precision, out_sharding=out_sharding)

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
    precision: lax.PrecisionLike,
    out_sharding: NamedSharding | None = None,
    *,
    native: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """`jnp.einsum` in the type of `a`, which, like its gradients, sums in at least float32.

    `b` may be wider, and then only its gradient is. `dtype` asks for a wider result. `native`
    allows the methods of `matmul`, and is only for x·W and for the gradient of R.
    """
    einsum = Einsum.parse(spec)
    options: dict[str, Any] = {"precision": precision, "out_sharding": out_sharding}
    if dtype is not None and dtype != a.dtype:
        return einsum(a, b, preferred_element_type=dtype, **options)
    if b.dtype != a.dtype:
        narrow = functools.partial(contract, spec, native=native, **options)
        return _with_wide_gradient(einsum, a, b, out_sharding, narrow)
    ours = native and not asks_for_float64(precision)
    if ours and (method := fastest_method(einsum, a, b, precision)):
        return matmul(method, einsum, a, b, precision)
    return einsum.summed_wide(a, b, **options)


def resized(array: Array, blocks: int, units: int) -> Array:
    """With each block of its last axis cut, or padded with zeros, to `units`. 0 changes nothing."""
    *lead, width = array.shape
    if not units or blocks * units == width:
        return array
    edges = [(0, 0, 0)] * (len(lead) + 1) + [(0, units - width // blocks, 0)]
    parts = array.reshape(*lead, blocks, width // blocks)
    return jax.lax.pad(parts, jnp.zeros((), array.dtype), edges).reshape(*lead, blocks * units)
