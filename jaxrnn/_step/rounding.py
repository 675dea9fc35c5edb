"""Rounding to a narrower float type, without leaving the wider one.

A kernel holds every number in one type, so `x.astype(bfloat16)` must become arithmetic there. The
same arithmetic serves outside the kernels, where XLA would drop a pair of casts as needless.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching
from jax.typing import DTypeLike

from jaxrnn._core.primitive import like_operand

# Those that round to the nearest even number, and overflow to infinity or, lacking that, to NaN.
_NAMES = """
    float32 bfloat16 float16 float8_e3m4 float8_e4m3 float8_e4m3fn float8_e4m3fnuz
    float8_e4m3b11fnuz float8_e5m2 float8_e5m2fnuz
"""
ROUNDABLE = frozenset(map(jnp.dtype, _NAMES.split()))


def narrows(source: DTypeLike, target: DTypeLike) -> bool:
    """Whether both are float types, and a cast from the first to the second can change a number."""
    if not (jnp.issubdtype(source, jnp.floating) and jnp.issubdtype(target, jnp.floating)):
        return False
    return jnp.finfo(target).nmant < jnp.finfo(source).nmant or loses_range(source, target)


def loses_range(source: DTypeLike, target: DTypeLike) -> bool:
    """Whether numbers of the first float type can overflow the second: not so for bfloat16."""
    return bool(jnp.finfo(target).maxexp < jnp.finfo(source).maxexp)


def rounded(x: Array, dtype: DTypeLike, *, gradient_too: bool = False) -> Array:
    """`x.astype(dtype).astype(x.dtype)`, for one of the `ROUNDABLE` types.

    Derivatives pass unchanged, or with `gradient_too` are rounded as that pair of casts would.
    """
    if not narrows(x.dtype, dtype):
        return x
    return rounded_p.bind(x, dtype=jnp.dtype(dtype), gradient_too=gradient_too)


def by_arithmetic(x: Array, dtype: np.dtype, gradient_too: bool = False) -> Array:
    """The value of `rounded`."""
    if x.dtype.itemsize < 4:
        return by_arithmetic(x.astype(jnp.float32), dtype).astype(x.dtype)
    own, target = jnp.finfo(x.dtype), jnp.finfo(dtype)
    if x.dtype.itemsize == 8 and dtype.itemsize == 2:  # by way of float32, as XLA on most CPUs
        x = lax.reduce_precision(x, own.nexp, jnp.finfo(jnp.float32).nmant)
    y = lax.reduce_precision(x, own.nexp, target.nmant)
    if not loses_range(x.dtype, dtype):
        return y
    # Below the smallest normal number, the spacing stays that of the smallest subnormal one.
    spacing = float(target.smallest_subnormal)
    steps = lax.round(x * (1 / spacing), lax.RoundingMethod.TO_NEAREST_EVEN)
    y = jnp.where(jnp.abs(x) < float(target.smallest_normal), steps * spacing, y)
    overflow = float(np.array(np.inf).astype(dtype))
    return jnp.where(jnp.abs(y) > float(target.max), y * overflow, y)


def _jvp(tangent: Array, x: Array, *, dtype: np.dtype, gradient_too: bool) -> Array:
    return rounded(tangent, dtype, gradient_too=True) if gradient_too else tangent


def _transpose(cotangent: Array, x: object, *, dtype: np.dtype, gradient_too: bool) -> list[Array]:
    if type(cotangent) is ad.Zero:
        return [cotangent]
    return [rounded(cotangent, dtype, gradient_too=gradient_too)]


rounded_p = like_operand("rounded", by_arithmetic)
batching.defvectorized(rounded_p)
ad.defjvp(rounded_p, _jvp)
ad.primitive_transposes[rounded_p] = _transpose
