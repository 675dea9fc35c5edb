"""Runs a recognised cell on the kernels.

A cell with several operands runs as that many copies side by side. Each copy computes every state,
and sends another of the operands.
"""

import functools
from collections.abc import Container, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._cells.cell import Cell, accumulator
from jaxrnn._fuse import jaxprs, terms
from jaxrnn._fuse.frame import Frame
from jaxrnn._fuse.gates import find_gates
from jaxrnn._fuse.graph import Value
from jaxrnn._fuse.jaxprs import Arrays, Obstacle
from jaxrnn._fuse.recognise import Recognised, check_rules
from jaxrnn._fuse.terms import REALS, Term
from jaxrnn._fuse.timeline import Timeline
from jaxrnn._fuse.views import View
from jaxrnn._recurrence.general import check_cell, run_cell
from jaxrnn._recurrence.products import contract
from jaxrnn._runtime.native import default_device

MOST_OPERANDS = 4
# The copies' multiplications over the loop's own, times H, up to which a CPU gains by them. With
# an operand for each of four gates (16 times), they won at H = 32 and lost at H = 128.
_MOST_COPIED_ON_A_CPU = 512


def _precision(products: Iterable[Any]) -> Any:
    """One that is enough for all these nodes."""
    asked = [node.params["precision"] for node in products]
    levels = [p for pair in asked for p in (pair if isinstance(pair, tuple) else [pair]) if p]
    known = [p if isinstance(p, lax.Precision) else lax.Precision.HIGHEST for p in levels]
    return max(known, key=lambda p: p.value, default=None)


def _real(cell: Recognised, products: Iterable[Term]) -> Any:
    """The type of the product's operands: one in which nothing is less precise than it was."""
    factors = [value for term in products for value in term.data.node.inputs]
    dtypes = {value.dtype for value in factors if jaxprs.is_float(value.aval)}
    dtypes |= {v.dtype for v, _ in cell.reader.seen if v.carries and v.dtype == jnp.float64}
    if not dtypes or not dtypes <= set(REALS):
        raise Obstacle("a product is not in float16, bfloat16, float32 or float64")
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


class Launch:
    def __init__(self, cell: Recognised, cyclic: Container[Value], **options: Any) -> None:
        self.cell, self.cyclic, self.is_checked = cell, cyclic, False
        exported = [(t, v) for v, tiles in cell.exports.items() for t in tiles.values()]
        self.outputs = list(dict.fromkeys(term for term, _ in exported))
        self.roots = [*cell.states.values(), *self.outputs]
        products = [term for term in terms.in_order(self.roots) if term.op == "product"]
        self.operands = list(dict.fromkeys(term.args[0] for term in products))
        if (count := len(self.operands)) > MOST_OPERANDS:
            raise Obstacle(f"its products have {count} operands, and the limit is {MOST_OPERANDS}")
        self.real = _real(cell, products)
        self.acc = accumulator(self.real)
        wide = {term for term, value in exported if value.dtype not in (self.real, bool)}
        self.options = options | {
            "output_dtypes": [self.acc if term in wide else self.real for term in self.outputs],
            "precision": _precision(term.data.node for term in products),
        }
        strides = [term.data.weights.view.strides for term in products]
        self.group_axes = [a for a in range(cell.domain.lead) if any(s[a] for s in strides)]
        self.gates = find_gates(self.roots, self._can_be_a_gate)
        check_rules(cell, self.operands)
        excess = count**2 * len(self.gates) / len(products)
        costly = count > 1 and excess * cell.domain.hidden > _MOST_COPIED_ON_A_CPU
        if costly and options["implementation"] is None and default_device().platform == "cpu":
            raise Obstacle(f"its products have {count} operands, which a CPU runs faster apart")
        self.stored = {g.sequence: k for k, g in enumerate(self.gates.values()) if g.sequence}
        in_step = [t for t in terms.in_order(self.roots) if t not in self.stored]
        needed = dict.fromkeys([*in_step, *terms.in_order(self.operands)])
        self.inputs = [term for term in needed if term.op == "input"]

    def __call__(self, timeline: Timeline, starts: dict[Value, Any]) -> dict[Value, Any]:
        """Adds the cell's exports to the timeline, and returns the final carries."""
        frame = Frame(self.cell.domain, self.group_axes, self.real, timeline)
        places = [state.data for state in self.cell.states]
        states = [frame.state(starts[carry], view).astype(self.acc) for carry, view in places]
        inputs = [frame.input(term.data) for term in self.inputs]
        inputs = [x.astype(self.acc) if jnp.issubdtype(x.dtype, jnp.integer) else x for x in inputs]
        arrays = (self._recurrent(frame), self._sequences(frame), states, inputs)
        shared = jax.tree.map(lambda a: a[0] if len(a) == 1 else a, arrays)
        if self.group_axes:
            axes = jax.tree.map(lambda a: None if len(a) == 1 else 0, arrays)
            finals, outputs = jax.vmap(self._one_group, axes, (0, 1))(*shared)
        else:
            finals, outputs = self._one_group(*shared)
        of_term = dict(zip(self.outputs, outputs, strict=True))
        for value, tiles in self.cell.exports.items():
            pieces = {view: of_term[term].astype(value.dtype) for view, term in tiles.items()}
            timeline.write(value, frame.restore(pieces, value, 1))
        carries: dict[Value, dict[View, Any]] = {}
        for (carry, view), final in zip(places, finals, strict=True):
            carries.setdefault(carry, {})[view] = final
        return {carry: frame.restore(pieces, carry, 0) for carry, pieces in carries.items()}

    def _can_be_a_gate(self, term: Term) -> bool:
        if term.op != "input" or not (term.data.value.varying and all(term.data.view.strides)):
            return False
        dtype = term.data.value.dtype
        return dtype == self.real or (dtype in REALS and dtype.itemsize < self.real.itemsize)

    def _recurrent(self, frame: Frame) -> Any:
        """[groups, operands × H, gates × H]"""
        domain, gates, stacked = self.cell.domain, self.gates.values(), []
        for operand in self.operands:
            blocks = [[t.data.weights for t in g.products if t.args[0] is operand] for g in gates]
            matrix = frame.matrix(blocks, domain.shape[domain.lead :])
            stacked.append(jnp.broadcast_to(matrix, (frame.sizes[0], *matrix.shape[1:])))
        return jnp.concatenate(stacked, 1)

    def _sequences(self, frame: Frame) -> list[Any]:
        """The gates' sequences, or the x and W whose product they are."""
        blocks = [[gate.sequence.data] if gate.sequence else [] for gate in self.gates.values()]
        factored = all(blocks) and frame.as_product([place for (place,) in blocks], self.cyclic)
        return factored or [frame.sequences(blocks)]

    def _one_group(self, recurrent: Any, sequences: Arrays, states: Arrays, inputs: Arrays) -> Any:
        copies, hidden = len(self.operands), self.cell.domain.hidden
        copied = functools.partial(_copied, copies, hidden)
        gates = copied(sequences[-1])
        if len(sequences) == 2:
            precision = _precision(term.data.value.node for term in self.stored)
            # With the kernels' axis of directions, or XLA on a CPU would copy it to add that.
            gates = contract("tbi,idh->tbdh", sequences[0], gates[:, None], precision, native=True)
            gates = gates[:, :, 0]
        unit = functools.partial(lax.broadcasted_iota, jnp.int32, (1, 1, copies * hidden), 2)
        flags = [unit() >= copy * hidden for copy in range(1, copies)]
        cell = Cell("scan", len(self.gates), self._step, self._operand)
        arrays = copied(recurrent), gates, [*map(copied, states)], [*map(copied, inputs), *flags]
        if not self.is_checked:  # once, for the whole loop: a short chunk must not overturn it
            slower = check_cell(cell, *arrays, **self.options)
            if slower and self.options["implementation"] is None:
                raise Obstacle(slower)
            self.is_checked = True
        results = run_cell(cell, *arrays, **self.options)
        return jax.tree.map(lambda array: array[..., :hidden], results) if copies > 1 else results

    def _leaves(self, states: Arrays, inputs: Arrays) -> dict[Term, Any]:
        return dict(zip([*self.cell.states, *self.inputs], [*states, *inputs], strict=False))

    def _operand(self, states: Arrays, inputs: Arrays) -> Any:
        chosen, *others = terms.evaluate(self.operands, self._leaves(states, inputs), states[0])
        for from_its_copy_on, operand in zip(inputs[len(self.inputs) :], others, strict=True):
            chosen = lax.select(from_its_copy_on, operand, chosen)
        return chosen

    def _step(self, products: Arrays, beside: Arrays, states: Arrays, inputs: Arrays) -> Any:
        leaves = self._leaves(states, inputs) | {term: beside[k] for term, k in self.stored.items()}
        for k, (term, gate) in enumerate(self.gates.items()):
            leaves[term] = products[k] + beside[k] if gate.added else products[k]
        results = terms.evaluate(self.roots, leaves, states[0])
        return results[: len(states)], results[len(states) :]


def _copied(copies: int, hidden: int, array: Any) -> Any:
    """With each block of units repeated."""
    if copies == 1 or array.shape[-1] < hidden:
        return array
    blocks = array.reshape(*array.shape[:-1], -1, 1, hidden)
    wide = jnp.broadcast_to(blocks, (*blocks.shape[:-2], copies, hidden))
    return wide.reshape(*array.shape[:-1], -1)
