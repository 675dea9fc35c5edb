"""The recurrence in `lax.scan`: the kernels' specification, and what runs where none applies.

V weight sets, D directions, B rows, T steps, H units, G gates. `[V, *, D, w]` is `[V, B, T, D, w]`,
or `[V, T, B, D, w]` when time major. `real` is the type of `gates`; `acc` is at least float32.
Any operand but the gates, the residuals and the weights may be None, which means zeros (for
`lengths`: all T).
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._cells.named import Cell

_UNROLL = 4


@dataclasses.dataclass(frozen=True)
class Loop:
    """What a recurrence needs to know beside its arrays."""

    cell: Cell
    time_major: bool
    reverse: bool  # direction d runs backwards in time if d == 1 or `reverse`
    clip: float
    precision: Any


def accumulator(dtype: Any) -> Any:
    """The type of the sums and of the carried state, for a computation in `dtype`."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def _flip_second_direction(a: Array) -> Array:
    if a.shape[2] == 1:
        return a
    first, second = jnp.split(a, 2, axis=2)
    return jnp.concatenate([first, jnp.flip(second, 0)], axis=2)


def _scan(loop: Loop, step: Callable[..., Any], carry: Any, inputs: Any, *, undo: bool) -> Any:
    """Scans [V, *, D, w] arrays in each direction's own order, or with `undo` in the opposite.

    `step` sees and gives slices [V, D, B, w].
    """
    order = (1, 0, 3, 2, 4) if loop.time_major else (2, 0, 3, 1, 4)
    back = tuple(order.index(axis) for axis in range(5))
    inputs = jax.tree.map(lambda a: _flip_second_direction(a.transpose(order)), inputs)
    steps = inputs[0].shape[0]
    if isinstance(steps, int) and steps == 1:
        carry, outputs = step(carry, jax.tree.map(lambda a: a[0], inputs))
        outputs = jax.tree.map(lambda a: a[None], outputs)
    else:
        # Unrolling pays on a long loop, and costs compile time on any.
        unroll = _UNROLL if isinstance(steps, int) and steps >= 8 * _UNROLL else 1
        with jax.disable_jit(False):  # a Python loop cannot give the shapes when T = 0
            carry, outputs = lax.scan(
                step, carry, inputs, reverse=loop.reverse != undo, unroll=unroll
            )
    return carry, jax.tree.map(lambda a: _flip_second_direction(a).transpose(back), outputs)


def _masks(loop: Loop, like: Array, lengths: Any, resets: Any) -> tuple[Any, Any]:
    """Which positions run, and which of those start from zero, as [V, *, D, 1]."""
    running = None
    if lengths is not None:
        time = 1 if loop.time_major else 2
        positions = lax.broadcasted_iota(jnp.int32, (*like.shape[:-1], 1), time)
        running = positions < jnp.expand_dims(lengths, (time, 3, 4))
    if resets is not None:
        resets = resets[..., None] if running is None else resets[..., None] & running
    return running, resets


def _select(mask: Any, chosen: Any, otherwise: Any = None) -> Any:
    """`chosen` where `mask` holds (everywhere if it is None), else `otherwise` or zeros."""
    if mask is None:
        return chosen
    if otherwise is None:
        return jax.tree.map(lambda a: jnp.where(mask, a, jnp.zeros_like(a)), chosen)
    return jax.tree.map(lambda a, b: jnp.where(mask, a, b), chosen, otherwise)


def _state(loop: Loop, like: Array, vectors: Array, h: Any, c: Any) -> tuple[Array, Any]:
    sets, directions, _, hidden = vectors.shape
    rows = like.shape[2 if loop.time_major else 1]
    zeros = jnp.zeros_like(vectors, shape=(sets, directions, rows, hidden))
    return zeros if h is None else h, zeros if c is None and loop.cell.has_c else c


def _multiplier(
    loop: Loop, weights: Array, *, transposed: bool = False
) -> Callable[[Array], Array]:
    """acc [V, D, B, n] -> its product with `weights`, rounded to `real` going in."""
    real, acc = weights.dtype, accumulator(weights.dtype)
    dimensions = (((3,), (3 if transposed else 2,)), ((0, 1), (0, 1)))

    def dot(a: Array, b: Array) -> Array:
        return lax.dot_general(a, b, dimensions, loop.precision, acc)

    if real == acc:
        return lambda a: dot(a, weights)

    # Derivatives go by way of a wide copy of the weights. So the loop sums their gradient in
    # float32, and never rounds that of h, which can be far too small for float16.
    @jax.custom_jvp
    def multiply(a: Array, narrow: Array, wide: Array) -> Array:
        return dot(a.astype(real), narrow)

    multiply.defjvps(
        lambda da, _, a, narrow, wide: dot(da, wide),
        None,
        lambda d_wide, _, a, narrow, wide: dot(a, d_wide),
    )
    wide = weights.astype(acc)
    return lambda a: multiply(a, weights, wide)


def forward(
    loop: Loop,
    save: bool,
    gates: Array,  # real [V, *, D, G*H]: x·W, with no bias
    recurrent: Array,  # real [V, D, H, G*H]
    vectors: Array,  # acc [V, D, K, H]
    h0: Any,  # acc [V, D, B, H]
    c0: Any,
    lengths: Any,  # int32 [V, B]
    resets: Any,  # bool [V, *, D]: zero the state before this direction takes this position
) -> tuple[Any, ...]:
    """Returns y, the final h and c, and with `save` the residuals `saved`, `extra` and `h_seen`.

    Past a row's length, y and the residuals are zeros.
    """
    cell, real, acc = loop.cell, gates.dtype, vectors.dtype
    rows = jnp.split(vectors, vectors.shape[2], axis=2)
    blocks = [recurrent]
    if cell.last_operand is not None:
        blocks = jnp.split(recurrent, [(cell.gates - 1) * vectors.shape[3]], axis=3)
    multiply = [_multiplier(loop, block) for block in blocks]

    def step(state: Any, inputs: Any) -> Any:
        gate, running, reset = inputs
        gate = gate.astype(acc)
        h, c = state if reset is None else _select(~reset, state)
        product = multiply[0](h)
        if cell.last_operand is not None:
            last = multiply[1](cell.last_operand(gate, product, h, rows))
            product = jnp.concatenate([product, last], axis=-1)
        saved, extra = cell.mix(gate, product, c)
        new = cell.update(saved, extra, h, rows, loop.clip)
        residuals = (saved.astype(real), extra, h.astype(real)) if save else (None,) * 3
        return _select(running, new, state), _select(running, (new[0].astype(real), residuals))

    start = _state(loop, gates, vectors, h0, c0)
    inputs = (gates, *_masks(loop, gates, lengths, resets))
    (h, c), (y, residuals) = _scan(loop, step, start, inputs, undo=False)
    return y, h, c, *residuals


def backward(
    loop: Loop,
    saved: Array,  # real [V, *, D, G*H]
    extra: Any,  # acc [V, *, D, H]
    h_seen: Array,  # real [V, *, D, H]: h as each step saw it
    recurrent: Array,
    vectors: Array,
    lengths: Any,
    resets: Any,
    dy: Any,  # real [V, *, D, H]
    dh: Any,  # acc [V, D, B, H]
    dc: Any,
) -> tuple[Any, ...]:
    """Returns the gradients of `gates`, of h·R (None if the same), of `vectors`, h0 and c0.

    That of `vectors` is per row, [V, D, B, K, H]. That of `recurrent` is h_seenᵀ · d(h·R): one
    large product, which is the caller's.
    """
    cell, real, acc = loop.cell, saved.dtype, vectors.dtype
    multiply = _multiplier(loop, recurrent, transposed=True)
    d_final = _state(loop, saved, vectors, dh, dc)
    rows = [
        jnp.broadcast_to(row, d_final[0].shape)
        for row in jnp.split(vectors, vectors.shape[2], axis=2)
    ]

    def update(saved: Array, extra: Any, h: Array, rows: list[Array]) -> Any:
        return cell.update(saved, extra, h, rows, loop.clip)

    def step(carry: Any, inputs: Any) -> Any:
        (dh, dc), d_rows = carry
        saved, extra, h, dy, running, reset = inputs
        saved, h = saved.astype(acc), h.astype(acc)
        _, undo_update = jax.vjp(update, saved, extra, h, rows)
        d_saved, d_extra, d_h, d_step = undo_update((dh if dy is None else dh + dy.astype(acc), dc))
        _, undo_mix = jax.vjp(cell.mix, saved, saved, dc)  # linear, so any point will do
        d_gate, d_product, d_c = undo_mix((d_saved, d_extra))
        d_state = (d_h + multiply(d_product), d_c)
        if reset is not None:
            d_state = _select(~reset, d_state)
        new = (d_state, [total + d for total, d in zip(d_rows, d_step, strict=True)])
        outputs = (d_gate.astype(real), d_product.astype(real) if cell.separate_product else None)
        return _select(running, new, carry), _select(running, outputs)

    start = (d_final, [jnp.zeros_like(row) for row in rows])
    inputs = (saved, extra, h_seen, dy, *_masks(loop, saved, lengths, resets))
    (d_start, d_rows), d_products = _scan(loop, step, start, inputs, undo=True)
    return *d_products, jnp.stack(d_rows, axis=3), *d_start
