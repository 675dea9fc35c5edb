"""Runs a recognised cell: brings its arrays into the kernels' layout, and its results back."""

import functools
import itertools
import math
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._cells.cell import Cell, accumulator
from jaxrnn._fuse import jaxprs, terms, views
from jaxrnn._fuse.gates import find_gates
from jaxrnn._fuse.graph import Node, Value
from jaxrnn._fuse.jaxprs import Arrays, Obstacle
from jaxrnn._fuse.layouts import Place
from jaxrnn._fuse.recognise import Recognised, check_rules, depth_of, earliest, factors
from jaxrnn._fuse.terms import Term
from jaxrnn._fuse.timeline import Timeline
from jaxrnn._fuse.views import Misfit, Shape, View
from jaxrnn._recurrence.general import check_cell, run_cell
from jaxrnn._recurrence.products import contract

MOST_OPERANDS = 4
_REALS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))


def _precision(nodes: Sequence[Node]) -> Any:
    """One that is enough for every product."""
    asked = [node.params["precision"] for node in nodes]
    levels = [p for pair in asked for p in (pair if isinstance(pair, tuple) else [pair]) if p]
    known = [p if isinstance(p, lax.Precision) else lax.Precision.HIGHEST for p in levels]
    return max(known, key=lambda p: p.value, default=None)


class Launch:
    """Arrays here have a leading axis of *groups*: rows that have weights of their own.

    A cell with several operands runs as that many copies side by side. Each copy computes every
    state, and sends another of the operands.
    """

    def __init__(self, cell: Recognised, cyclic: Container[Value], **options: Any) -> None:
        self.cell, self.cyclic, self.options = cell, cyclic, options
        self.domain, self.hidden = cell.domain.shape, cell.domain.hidden
        exported = [(t, v) for v, tiles in cell.exports.items() for t in tiles.values()]
        self.outputs = list(dict.fromkeys(term for term, _ in exported))
        self.roots = [*cell.states.values(), *self.outputs]
        products = [term for term in terms.in_order(self.roots) if term.op == "product"]
        nodes = list(dict.fromkeys(term.data.node for term in products))
        self.precision = _precision(nodes)
        dtypes = [v.dtype for node in nodes for v in node.inputs if jaxprs.is_float(v.aval)]
        dtypes += [
            p.value.dtype
            for p in cell.reader.seen
            if p.value.dtype == jnp.float64 and p.value.carries
        ]
        if not dtypes or any(dtype not in _REALS for dtype in dtypes):
            raise Obstacle("a product is not in float16, bfloat16, float32 or float64")
        with jax.numpy_dtype_promotion("standard"):
            self.real = jnp.result_type(*dtypes)
        self.acc = accumulator(self.real)
        wide = {term for term, value in exported if value.dtype not in (self.real, bool)}
        self.output_dtypes = [self.acc if term in wide else self.real for term in self.outputs]
        self.operands = list(dict.fromkeys(term.args[0] for term in products))
        if len(self.operands) > MOST_OPERANDS:
            raise Obstacle(
                f"its products have {len(self.operands)} different operands, "
                f"and the limit is {MOST_OPERANDS}"
            )
        lead = range(cell.domain.lead)
        groups = [a for a in lead if any(t.data.weights.view.strides[a] for t in products)]
        self.parts = [
            groups,
            [a for a in lead if a not in groups],
            [*range(len(lead), len(self.domain))],
        ]
        self.groups, self.rows, _ = (math.prod(self.domain[a] for a in part) for part in self.parts)
        self.gates = find_gates(self.roots, self._can_be_a_gate)
        check_rules(cell, self.operands)
        self.stored = {g.sequence: k for k, g in enumerate(self.gates.values()) if g.sequence}
        in_step = [t for t in terms.in_order(self.roots) if t not in self.stored]
        needed = dict.fromkeys([*in_step, *terms.in_order(self.operands)])
        self.inputs = [term for term in needed if term.op == "input"]

    def _can_be_a_gate(self, term: Term) -> bool:
        if term.op != "input" or not (term.data.value.varying and all(term.data.view.strides)):
            return False
        dtype = term.data.value.dtype
        return dtype == self.real or (dtype in _REALS and dtype.itemsize < self.real.itemsize)

    # The cell.

    def _leaves(self, states: Arrays, inputs: Arrays) -> dict[Term, Any]:
        return dict(zip([*self.cell.states, *self.inputs], [*states, *inputs], strict=False))

    def _operand(self, states: Arrays, inputs: Arrays) -> Any:
        chosen, *others = terms.evaluate(self.operands, self._leaves(states, inputs), states[0])
        for is_its_copy, operand in zip(inputs[len(self.inputs) :], others, strict=True):
            chosen = lax.select(is_its_copy, operand, chosen)
        return chosen

    def _step(self, products: Arrays, sequences: Arrays, states: Arrays, inputs: Arrays) -> Any:
        leaves = self._leaves(states, inputs) | {t: sequences[k] for t, k in self.stored.items()}
        for (term, gate), product, beside in zip(
            self.gates.items(), products, sequences, strict=True
        ):
            leaves[term] = product + beside if gate.added else product
        results = terms.evaluate(self.roots, leaves, states[0])
        return results[: len(states)], results[len(states) :]

    # Its arrays.

    def _take(self, timeline: Timeline, place: Place, more: Shape, parts: Arrays) -> Any:
        """[groups, steps, *parts], or 1 for any of them. `more` are axes after the domain's."""
        lead = int(place.value.varying)
        array = views.take(
            timeline[place.value], place.view, self.domain + more, [self.parts[0], *parts], lead
        )
        return jnp.swapaxes(array, 0, 1) if lead else array[:, None]

    def _blocks(self, timeline: Timeline, blocks: Arrays, depth: Shape, shape: Shape) -> Any:
        """Sums of places, side by side in the last axis: [groups or 1, *shape[:-1], blocks × H].

        With a `depth` they are weights, and that is their second last axis; else the rows are.
        """
        rank, units = len(self.domain), self.parts[2]
        middle = [*range(rank, rank + len(depth))] if depth else self.parts[1]
        (value, view), count = (blocks[0] or [(None, None)])[0], len(blocks)
        if count > 1 and all(len(block) == 1 for block in blocks):
            step = blocks[1][0].view.offset - view.offset
            joint, axis = View(view.offset, (*view.strides, step)), rank + len(depth)
            regular = all(b[0] == (value, view.moved(k * step)) for k, b in enumerate(blocks))
            wide = (*self.domain, *depth, count)
            if regular and step > 0 and views.can_take(joint, wide, value.shape):
                array = self._take(
                    timeline, Place(value, joint), (*depth, count), [middle, [axis, *units]]
                )
                return _fill(array.astype(self.real), (*shape[:-1], count * shape[-1]))
        arrays = []
        for block in blocks:
            summed = [
                self._take(timeline, p, depth, [middle, units]).astype(self.real) for p in block
            ]
            arrays.append(functools.reduce(jnp.add, summed or [jnp.zeros((1, 1, 1, 1), self.real)]))
        groups = max(len(array) for array in arrays)
        return jnp.concatenate([jnp.broadcast_to(a, (groups, *shape)) for a in arrays], -1)

    def _recurrent(self, timeline: Timeline) -> Any:
        """[groups, operands × H, gates × H]"""
        depth, shape = self.domain[self.cell.domain.lead :], (1, self.hidden, self.hidden)
        stacked = []
        for operand in self.operands:
            gates = self.gates.values()
            blocks = [[t.data.weights for t in g.products if t.args[0] is operand] for g in gates]
            if depth:
                stacked.append(self._blocks(timeline, blocks, depth, shape))
            else:  # one unit
                padded = [
                    [Place(p.value, View(p.view.offset, (*p.view.strides, 0))) for p in b]
                    for b in blocks
                ]
                stacked.append(self._blocks(timeline, padded, (1,), shape))
        return jnp.concatenate(
            [jnp.broadcast_to(a, (self.groups, *a.shape[1:])) for a in stacked], 2
        )[:, 0]

    def _input_product(self) -> tuple[Place, list[Place], Node] | None:
        """x and the blocks of W, if every gate's sequence is a product of one x."""
        found = []
        for gate in self.gates.values():
            value, view = gate.sequence.data if gate.sequence else (None, None)
            if value is None or value.maker != "dot_general" or value in self.cyclic:
                return None
            node, rank, lead = value.node, len(self.domain), self.cell.domain.lead
            varying, depth = [v.varying for v in node.inputs], (depth_of(node),)
            if (
                all(varying)
                or depth < (2,)
                or any(v.dtype != self.real for v in (value, *node.inputs))
            ):
                return None
            try:
                ((x, w),) = factors(node, varying.index(True), view, self.domain, depth)
            except Misfit:
                return None
            x, w = (earliest(place, self.domain + depth, self.cyclic) for place in (x, w))
            if any(x.view.strides[lead:rank]) or any(w.view.strides[a] for a in self.parts[1]):
                return None
            if not all(views.can_take(p.view, self.domain + depth, p.value.shape) for p in (x, w)):
                return None
            found.append((x, w, node))
        same = all((x, depth_of(n)) == (found[0][0], depth_of(found[0][2])) for x, _, n in found)
        return (found[0][0], [w for _, w, _ in found], found[0][2]) if same else None

    def _sequences(self, timeline: Timeline) -> list[Any]:
        """The gates' sequences [groups, T, B, gates × H], or the x and W whose product they are."""
        steps = timeline.length
        if found := self._input_product():
            x, weights, node = found
            depth = (depth_of(node),)
            taken = self._take(timeline, x, depth, [self.parts[1], [len(self.domain)]])
            matrix = self._blocks(timeline, [[w] for w in weights], depth, (1, *depth, self.hidden))
            return [_fill(taken.astype(self.real), (steps, self.rows, *depth)), matrix[:, 0]]
        blocks = [[g.sequence.data] if g.sequence else [] for g in self.gates.values()]
        return [self._blocks(timeline, blocks, (), (steps, self.rows, self.hidden))]

    def _one_group(self, recurrent: Any, sequences: Arrays, states: Arrays, inputs: Arrays) -> Any:
        copies, hidden = len(self.operands), self.hidden

        def copied(array: Any) -> Any:
            if copies == 1 or (array.shape[-1] == 1 and hidden != 1):
                return array
            blocks = array.reshape(*array.shape[:-1], -1, 1, hidden)
            wide = jnp.broadcast_to(blocks, (*blocks.shape[:-2], copies, hidden))
            return wide.reshape(*array.shape[:-1], -1)

        gates = copied(sequences[-1])
        if len(sequences) == 2:
            precision = _precision(
                [g.sequence.data.value.node for g in self.gates.values() if g.sequence]
            )
            gates = contract("tbi,ih->tbh", sequences[0], gates, precision, native=True)
        unit = functools.partial(lax.broadcasted_iota, jnp.int32, (1, 1, copies * hidden), 2)
        flags = [unit() >= copy * hidden for copy in range(1, copies)]
        arguments = (
            Cell("scan", len(self.gates), self._step, self._operand),
            copied(recurrent),
            gates,
            list(map(copied, states)),
            [*map(copied, inputs), *flags],
        )
        options = {"output_dtypes": self.output_dtypes, "precision": self.precision, **self.options}
        slower = check_cell(*arguments, **options)
        if slower and options["implementation"] is None:
            raise Obstacle(slower)
        results = run_cell(*arguments, **options)
        return jax.tree.map(lambda array: array[..., :hidden], results) if copies > 1 else results

    def __call__(self, timeline: Timeline, starts: dict[Value, Any]) -> dict[Value, Any]:
        """Adds the cell's exports to the timeline, and returns the final carries."""
        states = [
            views.take(starts[t.data.value], t.data.view, self.domain, self.parts, 0).astype(
                self.acc
            )
            for t in self.cell.states
        ]
        inputs = [self._take(timeline, t.data, (), self.parts[1:]) for t in self.inputs]
        inputs = [x.astype(self.acc) if jnp.issubdtype(x.dtype, jnp.integer) else x for x in inputs]
        arrays = (self._recurrent(timeline), self._sequences(timeline), states, inputs)
        shared = jax.tree.map(lambda a: a[0] if len(a) == 1 else a, arrays)
        if self.groups == 1:
            finals, outputs = self._one_group(*shared)
        else:
            axes = jax.tree.map(lambda a: None if len(a) == 1 else 0, arrays)
            finals, outputs = jax.vmap(self._one_group, axes, (0, 1))(*shared)
        order = list(itertools.chain(*self.parts))
        for value, tiles in self.cell.exports.items():
            pieces = {view: outputs[self.outputs.index(term)] for view, term in tiles.items()}
            pieces = {view: piece.astype(value.dtype) for view, piece in pieces.items()}
            timeline.write(value, views.put(pieces, self.domain, order, value.shape, 1))
        carries: dict[Value, dict[View, Any]] = {}
        for state, final in zip(self.cell.states, finals, strict=True):
            carries.setdefault(state.data.value, {})[state.data.view] = final
        return {
            c: views.put(pieces, self.domain, order, c.shape, 0) for c, pieces in carries.items()
        }


def _fill(array: Any, shape: Shape) -> Any:
    return jnp.broadcast_to(array, (len(array), *shape))
