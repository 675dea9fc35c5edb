"""Converts float32 arrays [sets, rows, width] to float16 and exponents, and their product back.

native/gpu/to_half/call.h describes the kernels and their arrays. What runs down the columns is
left to XLA, and follows the same rules.
"""

from typing import NamedTuple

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


def weights(w: Array) -> tuple[Halves, Array]:
    """W with an exponent for each row, and the rows' floors, which `inputs` takes."""
    rows, _, floors = _convert_rows(w, None, None)
    return rows, floors


def inputs(x: Array, exponents: Array, floors: Array) -> tuple[Halves, Array]:
    """x times 2 to W's `exponents`, and the scale of each row of x·W.

    Only the rows that `finish` must look at get an exponent, and their scale is 1.
    """
    rows, _, scales = _convert_rows(x, exponents, floors)
    return rows, scales


def gradient(d: Array) -> tuple[Halves, Halves, Array]:
    """Two copies with exponents for their rows, and those of the second copy's columns."""
    # Multiplying by at least 1 is exact. This evens out the columns between 2^-107 and 2^20.
    largest = _exponents(d).max(1)
    shifts = jnp.clip(20 - largest, 0, 127)
    rows, balanced, _ = _convert_rows(d, shifts, None)
    return rows, balanced, jnp.where(_is_exponent(largest), -shifts, NO_EXPONENT)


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


def finish(
    m: Matrices,
    product: Array,
    a: Array,
    b: Array,
    of_rows: Array,
    of_columns: Array | None = None,
    terms: Array | None = None,
) -> Array:
    """a·b, from the `product` of their float16 copies, which may have more rows or columns."""
    result: Array = call_kernel(
        "jaxrnn_finish_product",
        [product, a, b, of_rows, of_columns, terms],
        [ShapeDtypeStruct(m[:4], jnp.float32)],
        aliases={0: 0} if product.shape == m[:4] else None,
        transposed_a=m.transposed_a,
        transposed_b=m.transposed_b,
    )[0]
    return result


def _convert_rows(
    array: Array, exponents: Array | None, floors: Array | None
) -> tuple[Halves, Halves, Array]:
    """The kernel's `output`, its `balanced` copy and its `summary`. One of the last two is None."""
    rows = array.shape[:2]
    copy = [ShapeDtypeStruct(array.shape, jnp.float16), ShapeDtypeStruct(rows, jnp.int32)]
    is_gradient = exponents is not None and floors is None
    more = [*copy, None] if is_gradient else [None, None, ShapeDtypeStruct(rows, jnp.float32)]
    results = call_kernel("jaxrnn_to_half", [array, exponents, floors], [*copy, *more])
    return Halves(*results[:2]), Halves(*results[2:4]), results[4]


def _exponents(array: Array) -> Array:
    """An e with |x| < 2^(e + 1) for each x. Zeros, infinities and NaN have none."""
    bits = lax.bitcast_convert_type(array, jnp.int32) & 0x7FFFFFFF
    return jnp.where((bits > 0) & (bits < 255 << 23), (bits >> 23) - 127, 4 * NO_EXPONENT)


def _is_exponent(sums: Array) -> Array:
    return sums > NO_EXPONENT // 2
