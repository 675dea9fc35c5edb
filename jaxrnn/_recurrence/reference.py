"""The recurrence in `lax.scan`: the kernels' specification, and what runs where none applies.

V weight sets, D directions, B rows, T steps, H units, G gates, each one axis. A sequence is
`[V, *, D, w]`: `[V, B, T, D, w]`, or `[V, T, B, D, w]` when time major.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxrnn._cells.cell import Kind, accumulator
from jaxrnn._cells.derivation import derive
from jaxrnn._recurrence.arrays import (
    Cotangents,
    Gradients,
    Loop,
    Operands,
    Projected,
    Residuals,
    Results,
)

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
        # Unrolling pays on a long loop, and costs compile time on any.
        unroll = _UNROLL if isinstance(steps, int) and steps >= 8 * _UNROLL else 1
        # A Python loop cannot give the shapes when T = 0, and `fuse` passes over this scope.
        with jax.disable_jit(False), jax.named_scope("jaxrnn.reference"):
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
    real, acc = weights.dtype, accumulator(weights.dtype)
    *groups, down, across = range(weights.ndim)
    dimensions = (((across,), (across if transposed else down,)), (groups, groups))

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


class _Inputs:
    """A cell's inputs: those that the loop scans over, and those that it closes over."""

    def __init__(self, loop: Loop, like: Any, a: Operands | Cotangents) -> None:
        sets, directions, hidden, _ = a.recurrent.shape
        shape = (sets, directions, like.shape[2 if loop.time_major else 1], hidden)
        self.zeros = jnp.zeros_like(a.recurrent, loop.form.acc, shape)
        self._form = form = loop.form
        pairs = list(zip(a.inputs, (i.kind for i in form.inputs), strict=True))
        self.scanned = [
            None if kind is Kind.HELD else x[..., None] if kind is Kind.ROW else x
            for x, kind in pairs
        ]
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


def _step(loop: Loop, *arguments: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    states, outputs = loop.form.cell.step(*arguments)
    return [s.astype(loop.form.acc) for s in states], [y.astype(loop.form.acc) for y in outputs]


def forward(loop: Loop, a: Operands, shapes: Results) -> Results:
    form, cell, given = loop.form, loop.form.cell, _Inputs(loop, a.gates, a)
    early = cell.gates - (cell.last_operand is not None)
    blocks = [a.recurrent]
    if cell.last_operand is not None:
        blocks = jnp.split(a.recurrent, [early * a.recurrent.shape[2]], axis=3)
    multiply = [_multiplier(loop, block) for block in blocks]

    def residuals(products: list[Array], gates: list[Array], states: list[Array]) -> Residuals:
        if loop.moving is None:
            return shapes.residuals
        joined = zip(products, gates, derive(form, loop.moving).joined, strict=True)
        return Residuals(
            jnp.concatenate([x + p if j else x for p, x, j in joined], -1).astype(form.real),
            _rounded(products, _dtypes(shapes.residuals.products)),
            _rounded(states, _dtypes(shapes.residuals.states)),
        )

    def step(states: list[Array], slices: Any) -> Any:
        gates, inputs, running = slices
        gates, inputs = jnp.split(gates.astype(form.acc), cell.gates, -1), given.at(inputs)
        products = list(jnp.split(multiply[0](states[0]), early, -1))
        if cell.last_operand is not None:
            products.append(multiply[1](cell.last_operand(products, gates, states, inputs)))
        new, outputs = _step(loop, products, gates, states, inputs)
        written = (_rounded(outputs, _dtypes(shapes.outputs)), residuals(products, gates, states))
        return _select(running, new, states), _select(running, written)

    scanned = (a.gates, given.scanned, _running(loop, a.gates, a.lengths))
    states, (outputs, saved) = _scan(loop, step, given.states(a.states), scanned, undo=False)
    return Results(outputs, states, saved)


def _plain_multiplier(loop: Loop, weights: Array) -> Callable[[Array], Array]:
    """As `_multiplier`, but a product for each direction, without axes of size 1.

    XLA would transpose the weights' gradient at every step of a product that has batch axes.
    """
    if not isinstance(weights.shape[0], int) or weights.shape[0] != 1:
        return _multiplier(loop, weights)
    each = [_multiplier(loop, matrix) for matrix in weights[0]]
    return lambda a: jnp.stack([f(rows) for f, rows in zip(each, a[0], strict=True)])[None]


def _projected_loop(loop: Loop, shapes: Any, operands: Projected, added: Any) -> Any:
    """The results, and the operands of the two products. `added` joins the second product."""
    (a, projection, mask, restarts, reset_h), form = operands, loop.form
    given = _Inputs(loop, a.gates, a._replace(recurrent=projection))
    multiply, project = (_plain_multiplier(loop, w) for w in (a.recurrent, projection))

    def step(states: list[Array], slices: Any) -> Any:
        gates, inputs, added, (taken, restart), running = slices
        h, c = _select(running, states)  # a state that no step reads must reach no gradient
        read = _select(taken, h)
        sums = (jnp.split(x, form.cell.gates, -1) for x in (multiply(read), gates.astype(form.acc)))
        (_, c), (output, *every) = _step(loop, *sums, [given.zeros, c], given.at(inputs))
        y = _select(taken, project(output) if added is None else project(output) + added)
        h = _select(taken, y, h)
        outputs = [y.astype(form.real), *([h, every[1]] if every else [])]
        if restart is not None:
            h = _select(~restart, h, reset_h)
        return _select(running, [h, c], states), _select(running, (outputs, (read, output)))

    pairs = zip(a.states, shapes[1], strict=True)
    start = [jnp.zeros_like(projection, s.dtype, s.shape) if x is None else x for x, s in pairs]
    flags = jax.tree.map(lambda x: x[..., None], (mask, restarts))
    scanned = (a.gates, given.scanned, added, flags, _running(loop, a.gates, a.lengths))
    states, (outputs, multiplied) = _scan(loop, step, start, scanned, undo=False)
    return (outputs, states), multiplied


def projected(loop: Loop, operands: Projected, shapes: Any) -> Any:
    """An LSTM whose h is its output times `projection`.

    The weights' tangents enter as two products over all the steps, beside the loop. So their
    gradients are two such products too, and not sums that each step reads and writes whole.
    """
    run, acc = functools.partial(_projected_loop, loop, shapes), loop.form.acc
    each = functools.partial(jax.tree.map, is_leaf=lambda x: x is None)

    @jax.custom_jvp
    def recur(operands: Projected) -> Any:
        return run(operands, None)[0]

    def product(x: Array, weights: Array) -> Array:
        return jnp.einsum("vijdn,vdnm->vijdm", x, weights.astype(acc), precision=loop.precision)

    def derivative(primals: Any, tangents: Any) -> Any:
        (p,), (d,) = (
            primals,
            jax.tree.map(lambda t: None if type(t) is SymbolicZero else t, tangents),
        )
        d_recurrent, d_projection = d.cell.recurrent, d.projection
        p = p._replace(cell=p.cell._replace(gates=p.cell.gates.astype(acc)))
        added = None
        if d_projection is not None:
            added = jnp.zeros_like(p.cell.gates, shape=shapes[0][0].shape)

        def moving(d_gates: Any) -> Projected:
            return d._replace(cell=d.cell._replace(gates=d_gates, recurrent=None), projection=None)

        through_gates = d.cell.gates is not None or d_recurrent is not None
        chosen = each(lambda t, x: None if t is None else x, moving(through_gates or None), p)

        def of_chosen(chosen: Projected, added: Any) -> Any:
            return run(each(lambda c, x: x if c is None else c, chosen, p), added)

        results, linear, (h, output) = jax.linearize(of_chosen, chosen, added, has_aux=True)
        d_gates = None if d.cell.gates is None else d.cell.gates.astype(acc)
        if d_recurrent is not None:
            moved = product(h, d_recurrent)
            d_gates = moved if d_gates is None else d_gates + moved
        d_added = None if d_projection is None else product(output, d_projection)
        return results, linear(moving(d_gates), d_added)

    recur.defjvp(derivative, symbolic_zeros=True)
    return recur(operands)


def backward(loop: Loop, a: Cotangents, shapes: Gradients) -> Gradients:
    form, like = loop.form, a.residuals.gates
    given, multiply = _Inputs(loop, like, a), _multiplier(loop, a.recurrent, transposed=True)
    wanted = (True,) * form.vectors + (loop.moving or ())
    summed = [True] * form.vectors + [i.kind is Kind.HELD for i in form.inputs]

    def widened(arrays: Sequence[Any]) -> list[Array]:
        return [x.astype(form.acc) for x in given.states(arrays)]  # zeros stand for the unneeded

    def step(carry: Any, slices: Any) -> Any:
        (d_states, totals), (saved, inputs, d_outputs, running) = carry, slices
        inputs = given.at(inputs)

        def of_wanted(products: Any, gates: Any, states: Any, chosen: Any) -> Any:
            merged = [x if c is None else c for x, c in zip(inputs, chosen, strict=True)]
            return _step(loop, products, gates, states, merged)

        gates = list(jnp.split(saved.gates.astype(form.acc), form.cell.gates, -1))
        chosen = [x if w else None for x, w in zip(inputs, wanted, strict=True)]
        _, pull = jax.vjp(of_wanted, widened(saved.products), gates, widened(saved.states), chosen)
        d_products, d_gates, d_states, d_inputs = pull((d_states, widened(d_outputs)))
        d_products, d_gates = (jnp.concatenate(d, -1) for d in (d_products, d_gates))
        d_states[0] += multiply(d_products)
        added = [d for d, is_summed in zip(d_inputs, summed, strict=True) if is_summed]
        totals = [total + d for total, d in zip(totals, jax.tree.leaves(added), strict=True)]
        written = _rounded(
            [d_gates, d_products, *d_inputs[form.vectors :]],
            _dtypes([shapes.gates, shapes.products, *shapes.inputs]),
        )
        return _select(running, (d_states, totals), carry), _select(running, written)

    start = (given.states(a.states), [given.zeros] * loop.totals)
    scanned = (a.residuals, given.scanned, a.outputs, _running(loop, like, a.lengths))
    (states, totals), (gates, products, *inputs) = _scan(loop, step, start, scanned, undo=True)
    return Gradients(gates, products, jnp.stack(totals, 3) if totals else None, inputs, states)
