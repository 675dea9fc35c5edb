"""JAX's primitives that a row kernel lacks, as functions of those that it has.

Each takes its primitive's operands and parameters, and has the same results. None is ever
differentiated: a gradient is made from the user's own jaxpr. A choice between elements is always a
selection, never a product with a mask, so a NaN that the primitive ignores is ignored here too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

State = TypeVar("State")
_MOST_UNROLLED = 8  # columns of a matrix


def _along(x: Array, axis: int) -> Array:
    """Each element's index along the axis."""
    return lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim)


def _take(x: Array, index: Array | int, axis: int) -> Array:
    """The axis stays, with one element."""
    if isinstance(index, int):
        return lax.index_in_dim(x, index, axis % x.ndim)
    return lax.dynamic_slice_in_dim(x, index, 1, axis % x.ndim, allow_negative_indices=False)


def _sweep(count: int, step: Callable[[Array | int, State], State], state: State) -> State:
    if count <= _MOST_UNROLLED:
        return functools.reduce(lambda state, j: step(j, state), range(count), state)

    def counted(carry: tuple[Array, State], _: None) -> tuple[tuple[Array, State], None]:
        return (carry[0] + 1, step(*carry)), None

    return lax.scan(counted, (jnp.int32(0), state), length=count)[0][1]


# Small matrices, a column at a time.


def _cholesky(a: Array) -> Array:
    def eliminate(j: Array | int, a: Array) -> Array:
        column = _take(a, j, -1)
        column /= jnp.sqrt(_take(column, j, -2).real).astype(a.dtype)
        rest = a - column * jnp.conj(column.mT)
        return jnp.where(_along(a, -1) == j, column, jnp.where(_along(a, -1) > j, rest, a))

    size = a.shape[-1]
    a = _sweep(size, eliminate, a)
    # A pivot that is not positive makes all later ones NaN. JAX then gives only NaN.
    last = _take(_take(a, size - 1, -1), size - 1, -2)
    return jnp.where(last == last, a, jnp.nan)


def _triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    a = jnp.conj(a) if conjugate_a else a
    if transpose_a == left_side:  # x a = b is solved as aᵀ xᵀ = bᵀ
        a, lower = a.mT, not lower
    size = a.shape[-1]

    def substitute(done: Array | int, b: Array) -> Array:
        j = done if lower else size - 1 - done
        column, solved, row = _take(a, j, -1), _take(b, j, -2), _along(b, -2)
        solved = solved if unit_diagonal else solved / _take(column, j, -2)
        rest = jnp.where(row > j if lower else row < j, b - column * solved, b)
        return jnp.where(row == j, solved, rest)

    return _sweep(size, substitute, b) if left_side else _sweep(size, substitute, b.mT).mT


def _lu(a: Array) -> tuple[Array, Array, Array]:
    """With partial pivoting, as in LAPACK."""

    def swapped(x: Array, j: Array | int, best: Array) -> Array:
        row, pivot = _along(x, -2), jnp.take_along_axis(x, best, -2, mode="clip")
        return jnp.where(row == j, pivot, jnp.where(row == best, _take(x, j, -2), x))

    def eliminate(j: Array | int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, pivots, order = state
        column = _take(a, j, -1)
        size = abs(column.real) + abs(column.imag) if jnp.iscomplexobj(a) else abs(column)
        best = lax.argmax(jnp.where(_along(size, -2) >= j, size, -1), a.ndim - 2, jnp.int32)
        pivots = jnp.where(_along(pivots, -1) == j, best, pivots)
        a, order = swapped(a, j, best[..., None]), swapped(order, j, best[..., None])
        column = _take(a, j, -1)
        pivot = _take(column, j, -2)
        column /= jnp.where(pivot == 0, 1, pivot)
        rest = jnp.where(_along(a, -1) > j, a - column * _take(a, j, -2), a)
        below = jnp.where(_along(a, -1) == j, column, rest)
        return jnp.where(_along(a, -2) > j, below, a), pivots, order

    count = min(a.shape[-2:])
    start = a, jnp.zeros((*a.shape[:-2], count), jnp.int32), _along(a[..., :1], -2)
    a, pivots, order = _sweep(count, eliminate, start)
    return a, pivots, order[..., 0]


def _permutation(pivots: Array, *, permutation_size: int) -> Array:
    def exchange(j: Array | int, order: Array) -> Array:
        place, other = _along(order, -1), _take(pivots, j, -1)
        moved = jnp.take_along_axis(order, other, -1, mode="clip")
        return jnp.where(place == j, moved, jnp.where(place == other, _take(order, j, -1), order))

    shape = (*pivots.shape[:-1], permutation_size)
    return _sweep(pivots.shape[-1], exchange, lax.broadcasted_iota("int32", shape, len(shape) - 1))


# Along one axis.


def _first_extreme(
    extreme: Callable[..., Array], x: Array, *, axes: Sequence[int], index_dtype: np.dtype
) -> Array:
    """A NaN counts as the most extreme."""
    (axis,) = axes
    is_best = (x == extreme(x, axis, keepdims=True)) | (x != x)
    return jnp.where(is_best, _along(x, axis), x.shape[axis]).min(axis).astype(index_dtype)


def _cumulative(join: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    """In log₂ n rounds, each of which joins an element with the one twice as far back."""
    size, distance = x.shape[axis], 1
    while distance < size:
        early, late = (lax.slice_in_dim(x, a, a + size - distance, 1, axis) for a in (0, distance))
        done = lax.slice_in_dim(
            x, *((size - distance, size) if reverse else (0, distance)), 1, axis
        )
        x = lax.concatenate([done, join(early, late)][:: -1 if reverse else 1], axis)
        distance *= 2
    return x


def _sort(*arrays: Array, dimension: int, num_keys: int, is_stable: bool) -> list[Array]:
    """Counts the elements that come before each. NaN is last, and equal keys keep their order."""
    moved = [jnp.moveaxis(a, dimension, -1) for a in arrays]
    index = _along(moved[0], -1)
    before = index[..., None, :] < index[..., None]
    for key in reversed(moved[:num_keys]):
        for part in (key.imag, key.real) if jnp.iscomplexobj(key) else (key,):
            other, own = part[..., None, :], part[..., None]
            less, more = ((a < b) | ((a == a) & (b != b)) for a, b in ((other, own), (own, other)))
            before = less | (~more & before)
    rank = before.sum(-1, dtype=jnp.int32)
    source = jnp.where(rank[..., None, :] == index[..., None], index[..., None, :], 0).max(-1)
    taken = (jnp.take_along_axis(a, source, -1, mode="clip") for a in moved)
    return [jnp.moveaxis(a, -1, dimension) for a in taken]


def _top_k(x: Array, *, k: int, axis: int = -1, **_: object) -> list[Array]:
    axis %= x.ndim
    every = _sort(~_ranked(x), x, _along(x, axis), dimension=axis, num_keys=1, is_stable=True)[1:]
    return [lax.slice_in_dim(a, 0, k, 1, axis) for a in every]


# Elementwise.


def _ranked(x: Array) -> Array:
    """Integers in the total order of IEEE 754, in which -0 is less than 0, and NaN is outermost."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _integer_pow(x: Array, *, y: int) -> Array:
    power = x if y else jnp.ones_like(x)
    for bit in f"{abs(y):b}"[1:]:
        power = power * power * x if bit == "1" else power * power
    return power if y >= 0 else 1 / power


def _reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """As XLA does it: the mantissa is rounded to even first, and there are no subnormal numbers."""
    own = jnp.finfo(x.dtype)
    if mantissa_bits >= own.nmant and exponent_bits >= own.nexp:
        return x
    wide = x if own.bits >= 32 else x.astype(jnp.float32)
    unsigned = np.dtype(f"uint{8 * wide.dtype.itemsize}").type
    if (cut := jnp.finfo(wide.dtype).nmant - mantissa_bits) > 0:
        bits = lax.bitcast_convert_type(wide, unsigned)
        bits += unsigned(2 ** (cut - 1) - 1) + (bits >> unsigned(cut) & unsigned(1))
        rounded = lax.bitcast_convert_type(bits & ~unsigned(2**cut - 1), wide.dtype)
        wide = jnp.where(wide == wide, rounded, wide)
    if exponent_bits < own.nexp:
        bias = 2 ** (exponent_bits - 1) - 1
        inside = jnp.where(abs(wide) < 2.0 ** (1 - bias), wide * 0, wide)
        wide = jnp.where(abs(wide) < 2.0 ** (bias + 1), inside, wide * jnp.inf)
    return wide.astype(x.dtype)


def _tile(x: Array, *, reps: Sequence[int]) -> Array:
    spread = [n for pair in zip(reps, x.shape, strict=True) for n in pair]
    copies = lax.broadcast_in_dim(x, spread, range(1, 2 * x.ndim, 2))
    return copies.reshape([a * b for a, b in zip(reps, x.shape, strict=True)])


def _split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    ends = np.cumsum(sizes).tolist()
    return [lax.slice_in_dim(x, end - n, end, 1, axis) for n, end in zip(sizes, ends, strict=True)]


# Random keys.


def _threefry(key0: Array, key1: Array, a: Array, b: Array) -> list[Array]:
    """Threefry-2x32 with 20 rounds, of Salmon and others, 2011."""
    keys = key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)
    a, b = a + key0, b + key1
    for group in range(1, 6):
        for by in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a += b
            b = a ^ (b << np.uint32(by) | b >> np.uint32(32 - by))
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + np.uint32(group)
    return [a, b]


def _counters(*, shape: Sequence[int], **_: object) -> list[Array]:
    """The high and the low word of each element's flat index."""
    return [jnp.zeros(shape, jnp.uint32), lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)]


# XLA has a better way for these, so one that is the same at every step is left to it.
LONG: dict[str, Callable[..., Any]] = {
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "lu": _lu,
    "lu_pivots_to_permutation": _permutation,
    "sort": _sort,
    "top_k": _top_k,
    "cumsum": functools.partial(_cumulative, lax.add),
    "cumprod": functools.partial(_cumulative, lax.mul),
    "cummax": functools.partial(_cumulative, lax.max),
    "cummin": functools.partial(_cumulative, lax.min),
    "cumlogsumexp": functools.partial(_cumulative, jnp.logaddexp),
}
EXPANSIONS: dict[str, Callable[..., Any]] = LONG | {
    "argmax": functools.partial(_first_extreme, jnp.max),
    "argmin": functools.partial(_first_extreme, jnp.min),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "eq_to": lambda a, b: _ranked(a) == _ranked(b),
    "fmuladd": lambda a, b, c: a * b + c,
    "integer_pow": _integer_pow,
    "iota_2x32_shape": _counters,
    "le_to": lambda a, b: _ranked(a) <= _ranked(b),
    "lt_to": lambda a, b: _ranked(a) < _ranked(b),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": lambda x, *cs: functools.reduce(lambda rest, c: c + x * rest, cs[::-1]),
    "reduce_precision": _reduce_precision,
    "split": _split,
    "square": lambda x: x * x,
    "stack": lambda *xs, axis: lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis),
    "threefry2x32": _threefry,
    "tile": _tile,
    "unstack": lambda x, axis: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])],
}
