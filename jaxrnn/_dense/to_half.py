"""Converts float32 arrays to float16 and exponents, and their product back.

native/gpu/to_half/call.h describes the kernels and their arrays. The copies of x, h and W have
their features padded with zeros, as `cuda_matmul` wants them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxrnn._core.primitive import call_kernel
from jaxrnn._dense.cuda_matmul import padded_length
from jaxrnn._dense.einsum import Matrices

_STRETCHES = 64  # kMostStretches


class Halves(NamedTuple):
    values: Array  # float16
    exponents: Array  # int32, one for each row or one for each column


def weights(w: Array, of_gates: Array | None = None) -> tuple[Halves, Array]:
    """W [sets, features, gates] with an exponent for each row, and those rows' floors.

    For the gradient of x, it takes the exponents that the gates' gradient has for its columns.
    """
    return _rows(w, _copy(w, padded_axis=1), of_gates, None)


def inputs(x: Array, of_weights: Array, floors: Array) -> tuple[Halves, Array]:
    """x [sets, positions, features] for x·W, and each position's scale.

    Only the rows that `finish` must then look at have an exponent, and their scale is 1.
    """
    return _rows(x, _copy(x, padded_axis=2), of_weights, floors)


def gradient(d: Array) -> tuple[Halves, Array]:
    """dG [sets, positions, gates] with an exponent for each row, and one for each column."""
    shapes = ShapeDtypeStruct(d.shape, jnp.float16), _integers(*d.shape[:2])
    *halves, of_columns, _ = call_kernel(
        "jaxrnn_to_half", [d, None, None], [*shapes, _integers(*d.shape[::2]), None]
    )
    return Halves(*halves), of_columns


def columns(x: Array, of_rows: Array) -> tuple[Halves, Array]:
    """x or h [sets, positions, directions, features], for the gradient of its weights.

    It takes the exponents of dG's rows, and has one for each column. The second result counts each
    column's terms.
    """
    each = _integers(x.shape[0], *x.shape[2:])
    shapes = _copy(x, padded_axis=3), each, each, _integers(2 * _STRETCHES, *each.shape)
    *halves, terms, _ = call_kernel("jaxrnn_columns_to_half", [x, of_rows], shapes)
    return Halves(*halves), terms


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


def _rows(a: Array, copy: ShapeDtypeStruct, *of_columns: Array | None) -> tuple[Halves, Array]:
    shapes = copy, _integers(*a.shape[:2]), None, ShapeDtypeStruct(a.shape[:2], jnp.float32)
    *halves, _, summary = call_kernel("jaxrnn_to_half", [a, *of_columns], shapes)
    return Halves(*halves), summary


def _copy(a: Array, padded_axis: int) -> ShapeDtypeStruct:
    shape = [padded_length(n, 2) if i == padded_axis else n for i, n in enumerate(a.shape)]
    return ShapeDtypeStruct(shape, jnp.float16)


def _integers(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.int32)
