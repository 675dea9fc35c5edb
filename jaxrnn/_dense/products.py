"""The large matrix products around the time loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxrnn._core import checks
from jaxrnn._dense.einsum import Einsum, is_plain
from jaxrnn._dense.matmul import MatmulSettings, matmul, method_for


def asks_for_float64(precision: lax.PrecisionLike) -> bool:
    """Whether it is an algorithm that multiplies or sums in float64, whatever the operands are."""
    return bool(getattr(precision, "accumulation_type", None) == jnp.float64)


def _with_wide_gradient(spec: str, x: Array, w: Array, **options: Any) -> Array:
    """`contract` of x and `w.astype(x.dtype)`, but the gradient of w never passes through x's type.

    That gradient is a sum over all steps and rows. It can overflow float16 where no step's does.
    """

    def product(x: Array, w: Array) -> Array:
        return contract(spec, x, w.astype(x.dtype), **options)

    def along_w(x: Array, dw: Array) -> Array:
        einsum, is_half = Einsum.parse(spec), (x.dtype, dw.dtype) == (jnp.float16, jnp.float32)
        precision = lax.Precision.HIGH if is_half else lax.Precision.HIGHEST  # TF32 holds float16
        if is_half and is_plain(x, dw):
            return matmul(MatmulSettings(einsum, "narrowed", precision), x.astype(dw.dtype), dw)
        return einsum(x.astype(dw.dtype), dw, precision=precision, out_sharding=sharding)

    def jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        (x, w), (dx, dw), y = primals, tangents, narrowed(*primals)
        terms = [] if isinstance(dx, SymbolicZero) else [product(dx, w)]
        terms += [] if isinstance(dw, SymbolicZero) else [along_w(x, dw).astype(y.dtype)]
        return y, functools.reduce(lax.add, terms)

    narrowed, sharding = jax.custom_jvp(product), options["out_sharding"]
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
    as_half: bool = True,
    dtype: DTypeLike | None = None,
) -> Array:
    """`jnp.einsum` in the type of `a`, which, like its gradients, sums in at least float32.

    `b` may be wider, and then only its gradient is. `dtype` asks for a wider result. `native`
    allows the methods of `matmul`, and is only for x·W and for the gradient of R. `as_half` allows
    the one among them that multiplies float32 as float16.
    """
    einsum = Einsum.parse(spec)
    options: dict[str, Any] = {"precision": precision, "out_sharding": out_sharding}
    if dtype is not None and dtype != a.dtype:
        return einsum(a, b, preferred_element_type=dtype, **options)
    if b.dtype != a.dtype:
        return _with_wide_gradient(spec, a, b, native=native, **options)
    if native and not asks_for_float64(precision):
        precision = checks.precision("matmul", precision)
        if method := method_for(einsum, a, b, precision, as_half):
            return matmul(MatmulSettings(einsum, method, precision), a, b)
    return einsum.summed_wide(a, b, **options)


def resized(array: Array, blocks: int, units: int) -> Array:
    """With each block of its last axis cut, or padded with zeros, to `units`. 0 changes nothing."""
    *lead, width = array.shape
    if not units or blocks * units == width:
        return array
    edges = [(0, 0, 0)] * (len(lead) + 1) + [(0, units - width // blocks, 0)]
    parts = array.reshape(*lead, blocks, width // blocks)
    return jax.lax.pad(parts, jnp.zeros((), array.dtype), edges).reshape(*lead, blocks * units)
