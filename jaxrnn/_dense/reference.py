"""The recurrence in `lax.scan`: the kernels' specification, and what runs where none applies.

V weight sets, D directions, B rows, T steps, H units, G gates, each one axis. A sequence is
`[V, *, D, w]`: `[V, B, T, D, w]`, or `[V, T, B, D, w]` when time major.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._cells.cell import Kind, Product, Stepped
from jaxrnn._cells.derivation import derive, silent_results
from jaxrnn._core import jaxprs
from jaxrnn._dense.arrays import (
    Cotangents,
    Gradients,
    Loop,
    Operands,
    Residuals,
    Results,
)
from jaxrnn._dense.products import resized

_UNROLL = 4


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
    steps = jax.tree.leaves(inputs)[0].shape[0]
    if isinstance(steps, int) and steps == 1:
        carry, outputs = step(carry, jax.tree.map(lambda a: a[0], inputs))
        outputs = jax.tree.map(lambda a: a[None], outputs)
    else:
        # Unrolling pays on a long loop, and costs compile time on any. With no product between
        # the steps, XLA would turn a clock's (t + dt) + dt into t + 2·dt, which has other bits.
        long = isinstance(steps, int) and steps >= 8 * _UNROLL
        unroll = _UNROLL if long and loop.form.cell.products else 1
        # A Python loop cannot give the shapes when T = 0, and `fuse` passes over this scope.
        with jax.disable_jit(False), jax.named_scope(jaxprs.PASSED_OVER):
            carry, outputs = lax.scan(
                step, carry, inputs, reverse=loop.reverse != undo, unroll=unroll
            )
    return carry, jax.tree.map(lambda a: _flip_second_direction(a).transpose(back), outputs)


def _running(loop: Loop, like: Any, lengths: Any) -> Any:
    """Which positions run, as [V, *, D, 1]; None if all do."""
    if lengths is None:
        return None
    time = 1 if loop.time_major else 2
    positions = lax.broadcasted_iota(jnp.int32, (*like.shape[:-1], 1), time)
    return positions < jnp.expand_dims(lengths, (time, 3, 4))


def _select(mask: Any, chosen: Any, otherwise: Any = None) -> Any:
    """`chosen` where `mask` holds (everywhere if it is None), else `otherwise` or zeros."""
    if mask is None:
        return chosen
    if otherwise is None:
        return jax.tree.map(lambda a: jnp.where(mask, a, jnp.zeros_like(a)), chosen)
    return jax.tree.map(lambda a, b: jnp.where(mask, a, b), chosen, otherwise)


def _multiplier(
    loop: Loop, weights: Array, *, transposed: bool = False
) -> Callable[[Array], Array]:
    """acc [V, D, B, n] -> its product with `weights`, rounded to `real` going in."""
    real, acc = loop.form.real, loop.form.acc
    *groups, down, across = range(weights.ndim)
    dimensions = (((across,), (across if transposed else down,)), (groups, groups))

    def dot(a: Array, b: Array) -> Array:
        return lax.dot_general(a, b, dimensions, loop.precision, acc)

    if real == acc:
        return lambda a: dot(a, weights.astype(real))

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
    narrow, wide = weights.astype(real), weights.astype(acc)
    return lambda a: multiply(a, narrow, wide)


def _product(loop: Loop, shape: Product, weights: Array, hidden: int) -> Callable[[Array], Array]:
    multiply = _multiplier(loop, weights)
    return lambda operand: resized(multiply(resized(operand, 1, shape.depth)), shape.gates, hidden)


def _transposed(
    loop: Loop, shape: Product, weights: Array, hidden: int
) -> Callable[[Array], Array]:
    multiply = _multiplier(loop, weights, transposed=True)
    return lambda d: resized(multiply(resized(d, shape.gates, shape.width)), 1, hidden)


class _Inputs:
    """A cell's inputs: those that the loop scans over, and those that it closes over."""

    def __init__(
        self, loop: Loop, gates: Sequence[Any], a: Operands | Cotangents, state: Any
    ) -> None:
        self._form = form = loop.form
        pairs = list(zip(a.inputs, (i.kind for i in form.inputs), strict=True))
        self.scanned = [
            None if kind is Kind.HELD else x[..., None] if kind is Kind.ROW else x
            for x, kind in pairs
        ]
        like = jax.tree.leaves([gates, self.scanned])[0]
        self.running = _running(loop, like, a.lengths)
        self.zeros = jnp.zeros_like([*a.recurrent, like][0], form.acc, state.shape)
        self._vectors = [] if a.vectors is None else jnp.split(a.vectors, form.vectors, axis=2)
        self._held = a.inputs

    def states(self, given: Sequence[Any]) -> list[Array]:
        return [self.zeros if state is None else state for state in given]

    def at(self, slices: Sequence[Any]) -> list[Array]:
        """All of one step's, from the slices of `scanned`."""
        own = (held if x is None else x for x, held in zip(slices, self._held, strict=True))
        return [
            jnp.broadcast_to(x.astype(self._form.seen_as(x.dtype)), self.zeros.shape)
            for x in (*self._vectors, *own)
        ]


def _rounded(values: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
    pairs = zip(values, dtypes, strict=True)
    return [None if v is None or dtype is None else v.astype(dtype) for v, dtype in pairs]


def _dtypes(shapes: Sequence[Any]) -> list[Any]:
    return [None if shape is None else shape.dtype for shape in shapes]


def _step(loop: Loop, *arguments: Sequence[Array]) -> Stepped:
    results = loop.form.cell.run(*arguments)
    return Stepped(*([x.astype(loop.form.acc) for x in values] for values in results))


def _blocks(loop: Loop, arrays: Sequence[Any]) -> list[Array]:
    """One for each gate, in acc, from one array for each product."""
    pairs = zip(arrays, loop.form.cell.products, strict=True)
    return [b for a, shape in pairs for b in jnp.split(a.astype(loop.form.acc), shape.gates, -1)]


def _side_by_side(loop: Loop, blocks: Sequence[Array]) -> list[Array]:
    return [jnp.concatenate(some, -1) for some in loop.form.cell.by_product(blocks)]


def forward(loop: Loop, a: Operands, shapes: Results) -> Results:
    form, cell, given = loop.form, loop.form.cell, _Inputs(loop, a.gates, a, shapes.states[0])
    hidden = given.zeros.shape[-1]
    multiply = [
        _product(loop, *pair, hidden) for pair in zip(cell.products, a.recurrent, strict=True)
    ]

    def residuals(products: Any, gates: Any, states: Any, new: Stepped) -> Residuals:
        if loop.moving is None:
            return shapes.residuals
        joined = zip(products, gates, derive(form, loop.moving).joined, strict=True)
        gates = _side_by_side(loop, [x + p if j else x for p, x, j in joined])
        found = gates, products, states, new.operands, [total[..., :1] for total in new.sums]
        return Residuals(*map(_rounded, found, map(_dtypes, shapes.residuals)))

    def step(states: list[Array], slices: Any) -> Any:
        gates, inputs, running = slices
        gates, inputs = _blocks(loop, gates), given.at(inputs)
        products: list[Array] = []
        for k, shape in enumerate(cell.products):
            so_far = products + [given.zeros] * (cell.gates - len(products))
            operand = _step(loop, so_far, gates, states, inputs).operands[k - 1] if k else states[0]
            products += jnp.split(multiply[k](operand), shape.gates, -1)
        new = _step(loop, products, gates, states, inputs)
        outputs = _rounded(new.outputs, _dtypes(shapes.outputs))
        written = outputs, residuals(products, gates, states, new)
        return _select(running, new.states, states), _select(running, written)

    scanned = (a.gates, given.scanned, given.running)
    states, (outputs, saved) = _scan(loop, step, given.states(a.states), scanned, undo=False)
    if loop.moving is not None:
        saved = saved._replace(sums=jax.tree.map(lambda total: total[..., 0], saved.sums))
    return Results(outputs, states, saved)


def backward(loop: Loop, a: Cotangents, shapes: Gradients) -> Gradients:
    """It forms the sums over units again, and has no use for the saved ones."""
    form, given = loop.form, _Inputs(loop, a.residuals.gates, a, shapes.states[0])
    pairs = zip(form.cell.products, a.recurrent, strict=True)
    multiply = [_transposed(loop, *pair, given.zeros.shape[-1]) for pair in pairs]
    wanted = (True,) * form.vectors + (loop.moving or ())
    silent = silent_results(form, loop.moving, a.absent())
    summed = [True] * form.vectors + [i.kind is Kind.HELD for i in form.inputs]

    def widened(arrays: Sequence[Any]) -> list[Array]:
        return [x.astype(form.acc) for x in given.states(arrays)]  # zeros stand for the unneeded

    def step(carry: Any, slices: Any) -> Any:
        (d_states, totals), (saved, inputs, d_outputs, running) = carry, slices
        inputs = given.at(inputs)

        def of_wanted(products: Any, gates: Any, states: Any, chosen: Any) -> Any:
            merged = [x if c is None else c for x, c in zip(inputs, chosen, strict=True)]
            new = _step(loop, products, gates, states, merged)
            return (silent.applied(new) if silent else new)[:3]

        gates = _blocks(loop, saved.gates)
        chosen = [x if w else None for x, w in zip(inputs, wanted, strict=True)]
        _, pull = jax.vjp(of_wanted, widened(saved.products), gates, widened(saved.states), chosen)
        d_results = d_states, widened(d_outputs), [given.zeros] * len(multiply[1:])
        for k in reversed(range(1, len(multiply))):
            d_results[2][k - 1] = multiply[k](_side_by_side(loop, pull(d_results)[0])[k])
        d_products, d_gates, d_states, d_inputs = pull(d_results)
        d_products, d_gates = _side_by_side(loop, d_products), _side_by_side(loop, d_gates)
        if multiply:
            d_states[0] += multiply[0](d_products[0])
        added = [d for d, is_summed in zip(d_inputs, summed, strict=True) if is_summed]
        totals = [total + d for total, d in zip(totals, jax.tree.leaves(added), strict=True)]
        found = d_gates, d_products, d_inputs[form.vectors :]
        written = list(map(_rounded, found, map(_dtypes, (*shapes[:2], shapes.inputs))))
        return _select(running, (d_states, totals), carry), _select(running, written)

    start = (given.states(a.states), [given.zeros] * loop.totals)
    scanned = (a.residuals._replace(operands=[], sums=[]), given.scanned, a.outputs, given.running)
    (states, totals), (gates, products, inputs) = _scan(loop, step, start, scanned, undo=True)
    return Gradients(gates, products, jnp.stack(totals, 3) if totals else None, inputs, states)
