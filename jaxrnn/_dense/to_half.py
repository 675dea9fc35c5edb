"""Converts float32 arrays [sets, rows, width] to float16 and exponents, and their product back.

native/gpu/to_half/call.h describes the kernels and their arrays. What runs down the columns is
left to XLA, and follows the same rules.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxrnn._core.primitive import call_kernel
from jaxrnn._dense.einsum import Matrices

NO_EXPONENT = -4096  # of a row or a column that has only zeros, infinities and NaN
_TOP = 14  # the exponent of the largest float16 among those that share a power of two
_LEAST_HALF = 2.0**-24


class Halves(NamedTuple):
    values: Array  # float16
    exponents: Array  # int32, one for each row or one for each column


def rows(a: Array, *of_weights: Array) -> tuple[Halves, Array]:
    """W with an exponent for each row, and those rows' floors.

    Given these exponents and floors too, it converts x for x·W, and gives each row's scale. Only
    the rows that `finish` must then look at have an exponent, and their scale is 1.
    """
    halves, _, summary = _convert_rows(a, *(of_weights or (None, None)))
    return halves, summary


def gradient(d: Array) -> tuple[Halves, Halves, Array]:
    """Two copies with exponents for their rows, and those of the second copy's columns."""
    # Multiplying by at least 1 is exact. This evens out the columns between 2^-107 and 2^20.
    largest = _exponents(d).max(1)
    shifts = jnp.clip(20 - largest, 0, 127)
    plain, balanced, _ = _convert_rows(d, shifts, None)
    return plain, balanced, jnp.where(_is_exponent(largest), -shifts, NO_EXPONENT)


def columns(x: Array, of_rows: Array) -> tuple[Halves, Array]:
    """x times 2 to `of_rows`, with an exponent for each column; and each column's nonzero count."""
    sums = _exponents(x) + of_rows[..., None]
    largest, terms = lax.reduce(
        (sums, _is_exponent(sums).astype(jnp.int32)),
        (jnp.int32(NO_EXPONENT), jnp.int32(0)),
        lambda a, b: (lax.max(a[0], b[0]), a[1] + b[1]),
        (1,),
    )
    known = _is_exponent(largest)
    own = jnp.where(known, largest - _TOP, 0)
    # Neither half of the shift leaves float32's range, and so both products are exact.
    shift, scaled = jnp.clip(of_rows[..., None] - own[:, None], -252, 252), x
    for part in (shift >> 1, shift - (shift >> 1)):
        scaled *= lax.bitcast_convert_type((part + 127) << 23, jnp.float32)
    scaled = jnp.where(jnp.abs(scaled) < _LEAST_HALF, jnp.sign(x) * _LEAST_HALF, scaled)
    return Halves(scaled.astype(jnp.float16), jnp.where(known, own, NO_EXPONENT)), terms


def finish(m: Matrices, product: Array, a: Array, b: Array, *of_lines: Array | None) -> Array:
    """a·b, from the `product` of their float16 copies, which may have more rows or columns.

    `of_lines` are the exponents of the result's rows, those of its columns, and how many terms of
    each row are not zero. The last two may be None.
    """
    result: Array = call_kernel(
        "jaxrnn_finish_product",
        [product, a, b, *of_lines],
        [ShapeDtypeStruct(m[:4], jnp.float32)],
        aliases={0: 0} if product.shape == m[:4] else None,
        transposed_a=m.transposed_a,
        transposed_b=m.transposed_b,
    )[0]
    return result


def _convert_rows(a: Array, shifts: Array | None, floors: Array | None) -> tuple[Any, ...]:
    """The kernel's `output`, its `balanced` copy and its `summary`. One of the last two is None."""
    copy = [ShapeDtypeStruct(a.shape, jnp.float16), ShapeDtypeStruct(a.shape[:2], jnp.int32)]
    summary = ShapeDtypeStruct(a.shape[:2], jnp.float32)
    more = [*copy, None] if shifts is not None and floors is None else [None, None, summary]
    results = call_kernel("jaxrnn_to_half", [a, shifts, floors], [*copy, *more])
    return Halves(*results[:2]), Halves(*results[2:4]), results[4]


def _exponents(array: Array) -> Array:
    """An e with |x| < 2^(e + 1) for each x. Zeros, infinities and NaN have none."""
    bits = lax.bitcast_convert_type(array, jnp.int32) & 0x7FFFFFFF
    return jnp.where((bits > 0) & (bits < 255 << 23), (bits >> 23) - 127, 4 * NO_EXPONENT)


def _is_exponent(sums: Array) -> Array:
    return sums > NO_EXPONENT // 2
