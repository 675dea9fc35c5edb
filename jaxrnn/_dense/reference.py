"""The recurrence in `lax.scan`: the kernels' specification, and what runs where none applies.

V weight sets, D directions, B rows, T steps, H units, G gates, each one axis. A sequence is
`[V, *, D, w]`: `[V, B, T, D, w]`, or `[V, T, B, D, w]` when time major.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._core import jaxprs, tuning
from jaxrnn._core.types import PyTree
from jaxrnn._dense.arrays import Cotangents, Gradients, Operands, Recurrence, Residuals, Results
from jaxrnn._dense.cell import Kind, Product
from jaxrnn._dense.derivation import WITH_COTANGENTS, derive, silent_results, to_differentiate
from jaxrnn._dense.products import resized
from jaxrnn._step.derivative import PortArrays, vjp
from jaxrnn._step.evaluation import evaluate

_PassOperands = Operands | Cotangents
Multiply = Callable[[Array], Array]


def _flip_second_direction(a: Array) -> Array:
    if a.shape[2] == 1:
        return a
    first, second = jnp.split(a, 2, axis=2)
    return jnp.concatenate([first, jnp.flip(second, 0)], axis=2)


def _scan(
    loop: Recurrence, step: Callable, carry: PyTree, xs: PyTree, undo: bool = False
) -> PyTree:
    """Scans [V, *, D, w] arrays in each direction's own order, or with `undo` in the opposite.

    `step` sees and gives slices [V, D, B, w].
    """
    order = (1, 0, 3, 2, 4) if loop.time_major else (2, 0, 3, 1, 4)
    back = tuple(order.index(axis) for axis in range(5))
    xs = jax.tree.map(lambda a: _flip_second_direction(a.transpose(order)), xs)
    steps = jax.tree.leaves(xs)[0].shape[0]
    if isinstance(steps, int) and steps == 1:
        carry, outputs = step(carry, jax.tree.map(lambda a: a[0], xs))
        outputs = jax.tree.map(lambda a: a[None], outputs)
    else:
        # Unrolling pays on a long loop, and costs compile time on any. With no product between
        # the steps, XLA would turn a clock's (t + dt) + dt into t + 2·dt, which has other bits.
        long = isinstance(steps, int) and steps >= 8 * tuning.SCAN_UNROLL
        unroll = tuning.SCAN_UNROLL if long and loop.cell.products else 1
        unroll = loop.caution.backup_unroll or unroll
        # A Python loop cannot give the shapes when T = 0, and `fuse` passes over this scope.
        with jax.disable_jit(False), jax.named_scope(jaxprs.PASSED_OVER):
            carry, outputs = lax.scan(step, carry, xs, reverse=loop.reverse != undo, unroll=unroll)
    return carry, jax.tree.map(lambda a: _flip_second_direction(a).transpose(back), outputs)


def _running(loop: Recurrence, like: Array, lengths: Array | None) -> Array | None:
    """Which positions run, as [V, *, D, 1]; None if all do."""
    if lengths is None:
        return None
    time = 1 if loop.time_major else 2
    positions = lax.broadcasted_iota(jnp.int32, (*like.shape[:-1], 1), time)
    return positions < jnp.expand_dims(lengths, (time, 3, 4))


def _select(mask: Array | None, chosen: PyTree, otherwise: PyTree = None) -> PyTree:
    """`chosen` where `mask` holds (everywhere if it is None), else `otherwise` or zeros."""
    if mask is None:
        return chosen
    if otherwise is None:
        return jax.tree.map(lambda a: jnp.where(mask, a, jnp.zeros_like(a)), chosen)
    return jax.tree.map(lambda a, b: jnp.where(mask, a, b), chosen, otherwise)


def _multiplier(loop: Recurrence, weights: Array, transposed: bool) -> Multiply:
    """From acc [V, D, B, n] to its product with `weights`, rounded to `real` going in."""
    real, acc = loop.cell.real, loop.cell.acc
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


def _products(
    loop: Recurrence, recurrent: Sequence[Array], hidden: int, transposed: bool = False
) -> list[Multiply]:
    """For each product, a function from its operand to its gates, or else the transpose of that."""

    def product(shape: Product, weights: Array) -> Multiply:
        multiply = _multiplier(loop, weights, transposed)
        if transposed:
            return lambda d: resized(multiply(resized(d, shape.gates, shape.width)), 1, hidden)
        return lambda h: resized(multiply(resized(h, 1, shape.depth)), shape.gates, hidden)

    return list(map(product, loop.cell.products, recurrent))


class _CellInputs:
    """A cell's inputs: those that the loop scans over, and those that it closes over."""

    def __init__(self, loop: Recurrence, gates: PyTree, a: _PassOperands, state: Any) -> None:
        cell, self._ports = loop.cell, loop.cell.step.inputs
        pairs = list(zip(a.inputs, (i.kind for i in cell.inputs), strict=True))
        self.scanned = [
            None if kind is Kind.HELD else x[..., None] if kind is Kind.ROW else x
            for x, kind in pairs
        ]
        like = jax.tree.leaves([gates, self.scanned])[0]
        self.running = _running(loop, like, a.lengths)
        self.zeros = jnp.zeros_like([*a.recurrent, like][0], cell.acc, state.shape)
        self._vectors = [] if a.vectors is None else jnp.split(a.vectors, cell.vectors, axis=2)
        self._held = a.inputs

    def states(self, given: Sequence[Array | None]) -> list[Array]:
        return [self.zeros if state is None else state for state in given]

    def at(self, slices: Sequence[Array | None]) -> PortArrays:
        """One step's vectors and inputs, from the slices of `scanned`."""
        own = [held if x is None else x for x, held in zip(slices, self._held, strict=True)]
        return {
            name: [
                jnp.broadcast_to(x.astype(port.dtype), self.zeros.shape)
                for port, x in zip(self._ports[name], arrays, strict=True)
            ]
            for name, arrays in (("vectors", self._vectors), ("inputs", own))
        }


def _rounded(arrays: Sequence[Any], shapes: Sequence[Any]) -> list[Array | None]:
    """Each array in its shape's type, or None where there is no shape."""
    return [None if s is None else x.astype(s.dtype) for x, s in zip(arrays, shapes, strict=True)]


def _blocks(loop: Recurrence, arrays: Sequence[Any]) -> list[Array]:
    """Splits an array for each product into an array for each gate, in acc."""
    pairs = zip(arrays, loop.cell.products, strict=True)
    return [b for a, shape in pairs for b in jnp.split(a.astype(loop.cell.acc), shape.gates, -1)]


def _side_by_side(loop: Recurrence, blocks: Sequence[Array]) -> list[Array]:
    return [jnp.concatenate(some, -1) for some in loop.cell.by_product(blocks)]


def forward(loop: Recurrence, a: Operands, shapes: Results, scan: Callable = _scan) -> Results:
    """The forward pass as a scan.

    With several products, the step runs once for each operand. XLA drops what is not used.
    """
    cell, given = loop.cell, _CellInputs(loop, a.gates, a, shapes.states[0])
    multiply = _products(loop, a.recurrent, given.zeros.shape[-1])

    def residuals(old: PortArrays, new: PortArrays) -> Residuals:
        if loop.needs_gradient is None:
            return shapes.residuals
        is_joined = derive(cell, loop.needs_gradient).joined
        joined = zip(old["products"], old["gates"], is_joined, strict=True)
        found = Residuals(
            gates=_side_by_side(loop, [x + p if j else x for p, x, j in joined]),
            products=old["products"],
            states=old["states"],
            operands=new["operands"][1:],
            sums=[total[..., :1] for total in new["sums"]],
        )
        return Residuals(*map(_rounded, found, shapes.residuals))

    def step(states: list[Array], slices: PyTree) -> PyTree:
        gates, inputs, running = slices
        if loop.caution.backup_unroll:  # like the kernel, it needs no sequence of zeros
            gates = [
                jnp.zeros_like(x) if k in cell.without_gates else x for k, x in enumerate(gates)
            ]
        old = {"gates": _blocks(loop, gates), "states": states, **given.at(inputs)}
        products: list[Array] = []
        for k, shape in enumerate(cell.products):
            old["products"] = products + [given.zeros] * (cell.gates - len(products))
            operand = evaluate(cell.step, old, states[0])["operands"][k] if k else states[0]
            products += jnp.split(multiply[k](operand), shape.gates, -1)
        old["products"] = products
        new = evaluate(cell.step, old, states[0])
        written = _rounded(new["outputs"], shapes.outputs), residuals(old, new)
        return _select(running, new["states"], states), _select(running, written)

    scanned = (a.gates, given.scanned, given.running)
    states, (outputs, saved) = scan(loop, step, given.states(a.states), scanned)
    if loop.needs_gradient is not None:
        saved = saved._replace(sums=jax.tree.map(lambda total: total[..., 0], saved.sums))
    return Results(outputs, states, saved)


def backward(loop: Recurrence, a: Cotangents, shapes: Gradients) -> Gradients:
    """The backward pass as a scan in the opposite order, over the `vjp` of the step.

    Unlike a kernel, it forms the sums over units again, and does not read the saved ones.
    """
    cell, given = loop.cell, _CellInputs(loop, a.residuals.gates, a, shapes.states[0])
    multiply = _products(loop, a.recurrent, given.zeros.shape[-1], transposed=True)
    needs_gradient = loop.needs_gradient or ()
    silent = silent_results(cell, needs_gradient, a.absent())
    stopped, wanted = to_differentiate(cell, needs_gradient, silent)

    def widened(arrays: Sequence[Array | None]) -> list[Array]:
        return [x.astype(cell.acc) for x in given.states(arrays)]  # zeros stand for the unneeded

    def step(carry: PyTree, slices: PyTree) -> PyTree:
        (d_states, totals), (saved, inputs, d_outputs, running) = carry, slices
        old = {"gates": _blocks(loop, saved.gates), **given.at(inputs)}
        old |= {"products": widened(saved.products), "states": widened(saved.states)}
        _, pull_back = vjp(stopped, old, wanted, WITH_COTANGENTS, old["states"][0])
        d_operands = [given.zeros] * len(multiply[1:])
        d_new = {"states": d_states, "outputs": widened(d_outputs), "operands": d_operands}
        for k in reversed(range(1, len(multiply))):
            d_operands[k - 1] = multiply[k](_side_by_side(loop, pull_back(d_new)["products"])[k])
        d = pull_back(d_new)
        d_products, d_gates = _side_by_side(loop, d["products"]), _side_by_side(loop, d["gates"])
        if multiply:
            d["states"][0] += multiply[0](d_products[0])
        d_inputs = [d["inputs"].pop(0) if needs else None for needs in needs_gradient]
        held = [x for x, i in zip(d_inputs, cell.inputs, strict=True) if i.kind is Kind.HELD]
        totals = list(map(jnp.add, totals, jax.tree.leaves([d["vectors"], held])))
        found: Any = d_gates, d_products, d_inputs
        written = list(map(_rounded, found, shapes.written_by_step()))
        return _select(running, (d["states"], totals), carry), _select(running, written)

    start = (given.states(a.states), [given.zeros] * loop.totals)
    saved = a.residuals.read_by_loop()._replace(sums=[])
    scanned = saved, given.scanned, a.outputs, given.running
    (states, totals), (gates, products, inputs) = _scan(loop, step, start, scanned, undo=True)
    return Gradients(gates, products, jnp.stack(totals, 3) if totals else None, inputs, states)
