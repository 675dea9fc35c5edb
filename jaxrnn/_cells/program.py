"""A cell's two passes as programs, in the words that native/program/program.cc reads.

The order of a program's sequences is that of `_dense.calls`, which passes the arrays.
"""

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrnn._cells.bounds import operand_bound
from jaxrnn._cells.cell import Form, Kind
from jaxrnn._cells.derivation import Silent, Step, derive, silent_results
from jaxrnn._cells.graph import Graph, Node, UnsupportedCell, ordered
from jaxrnn._core.jaxprs import is_float
from jaxrnn._runtime import native

Words = tuple[int, ...]
Flags = tuple[bool, ...]


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


class _Builder:
    """Collects one pass's sequences and states, and says what each leaf of the step stands for."""

    def __init__(self, form: Form, step: Step) -> None:
        self.form, self.step, self.graph = form, step, Graph(form.acc)
        self.inputs: list[tuple[int, int]] = []  # storage and blocks
        self.outputs: list[tuple[int, int]] = []
        self.stored: list[Node] = []
        self.meaning: dict[Node, Node] = {}
        self.flags: list[Node] = []  # the inputs that are 0 or 1
        self.rows: list[Node] = []  # those that a whole row shares
        self.held: list[Node] = []  # states after the cell's own, which never change

    def _storage(self, dtype: Any) -> int:
        return 0 if dtype == self.form.real else 2 if dtype == np.bool_ else 1

    def read(self, leaves: Sequence[Node], dtype: Any, *, shared: bool = False) -> None:
        for block, leaf in enumerate(leaves):
            self.meaning[leaf] = self.graph.leaf("input", (len(self.inputs), block))
        self.inputs.append((self._storage(dtype), 0 if shared else len(leaves)))

    def read_inputs(self) -> None:
        leaves = self.step.arguments.inputs[self.form.vectors :]
        for leaf, (kind, dtype) in zip(leaves, self.form.inputs, strict=True):
            if kind is Kind.HELD:
                self.meaning[leaf] = self.graph.leaf("state", self.form.states + len(self.held))
                self.held.append(self.meaning[leaf])
            else:
                self.read([leaf], dtype, shared=kind is Kind.ROW)
                self.flags += [self.meaning[leaf]] * (dtype == np.bool_)
                self.rows += [self.meaning[leaf]] * (kind is Kind.ROW)

    def values(self, nodes: Sequence[Node]) -> list[Node]:
        return self.graph.rewritten(nodes, self.meaning)

    def write(self, nodes: Sequence[Node], dtype: Any, *, shared: bool = False) -> None:
        self.outputs.append((self._storage(dtype), 0 if shared else len(nodes)))
        self.stored += self.values(nodes)

    def words(self, states: list[Node], tail: Sequence[Node | int], totals: int | None) -> Words:
        """`tail` is what follows the outputs' values. `totals` is None in the forward pass."""
        planner = native.modules["plan"]
        results = [*states, *self.held, *self.stored, *tail]
        nodes = ordered(node for node in results if isinstance(node, Node))
        counts = {
            "products": len(self.form.cell.products),
            "gates": self.form.cell.gates,
            "states": len(states) + len(self.held),
            "vectors": self.form.vectors,
            "sequences": max(len(self.inputs), len(self.outputs)),
            "operations": len(nodes),
        }
        for what, most in planner.limits.items():
            if counts[what] > most:
                raise UnsupportedCell(
                    f"a kernel for it would hold more {what} than the limit, {most}"
                )
        words = [planner.format, totals is not None, counts["products"]]
        words += [size for product in self.form.cell.products for size in product]
        words += [counts["states"], counts["vectors"], totals or 0]
        for sequences in (self.inputs, self.outputs):
            words += [len(sequences), *(word for pair in sequences for word in pair)]
        slots = {node: slot for slot, node in enumerate(nodes)}
        words.append(len(nodes))
        for node in nodes:
            words += [planner.operations[node.op], *(slots[a] for a in node.args)]
            if not node.args:
                words += [_bits(node.data)] if node.op == "constant" else list(np.ravel(node.data))
        words += [slots[result] if isinstance(result, Node) else result for result in results]
        return tuple(map(int, words))


def _residuals(form: Form, step: Step, operands: Sequence[Node]) -> list[tuple[Node, Any, bool]]:
    """What is saved beside the gates, in which type, and whether a row shares it."""
    (products, _, states, _), kept = step.arguments, step.kept
    types = [form.real if products else form.acc] + [form.acc] * (form.states - 1)
    return [
        *((node, form.acc, False) for node in itertools.compress(products, kept.products)),
        *itertools.compress(zip(states, types, itertools.repeat(False)), kept.states),
        *((node, form.real, False) for node in operands),
        *((node, form.acc, True) for node in itertools.compress(step.sums, kept.sums)),
    ]


@functools.lru_cache(maxsize=256)
def forward(form: Form, moving: Flags | None, used: Flags, scaled: bool = False) -> Words:
    """The pass that gives the `used` outputs and, unless `moving` is None, the residuals.

    If `scaled`, x·W is the gates times one more input, which a row shares.
    """
    step = derive(form, moving)
    b, (products, gates, *_) = _Builder(form, step), step.arguments
    for some in form.cell.by_product(gates):
        b.read(some, form.real)
    b.read_inputs()
    if scaled:
        b.read([scale := b.graph.leaf("scale", 0)], form.acc, shared=True)
        b.meaning |= {gate: b.graph("multiply", *b.values([gate, scale])) for gate in gates}
    for product, gate, joined in zip(products, gates, step.joined, strict=True):
        if joined:
            b.meaning[gate] = b.graph("add", *b.values([gate, product]))
    if moving is not None:
        for some in form.cell.by_product(gates):
            b.write(some, form.real)
        for node, dtype, shared in _residuals(form, step, step.results.operands):
            b.write([node], dtype, shared=shared)
    for output, dtype, wanted in zip(step.results.outputs, form.outputs, used, strict=True):
        if wanted:
            b.write([output], dtype)
    states = b.values(step.results.states)
    bound = operand_bound(b.graph, states + b.held, b.flags, b.rows)
    tail: list[Node | int] = [sum(1 << s for s in bound.states), _bits(bound.limit), bound.restart]
    return b.words(states, [*b.values(step.results.operands), *tail], None)


@functools.lru_cache(maxsize=256)
def backward(form: Form, moving: Flags, given: Flags, no_cotangent: tuple[int, ...] = ()) -> Words:
    """The pass that takes the cotangents of the `given` outputs.

    `no_cotangent` lists the states whose final values have none.
    """
    absent = Silent(no_cotangent, tuple(i for i, present in enumerate(given) if not present))
    silent = silent_results(form, moving, absent)
    step = derive(form, moving, silent) if silent else derive(form, moving)
    b, gradients = _Builder(form, step), step.gradients
    assert gradients is not None
    for some in form.cell.by_product(step.arguments.gates):
        b.read(some, form.real)
    for node, dtype, shared in _residuals(form, step, ()):  # only the weights' gradient needs those
        b.read([node], dtype, shared=shared)
    b.read_inputs()
    for leaf, dtype, present in zip(step.cotangents.outputs, form.outputs, given, strict=True):
        if present:
            b.read([leaf], dtype)
    b.meaning |= {d: b.graph.leaf("state", s) for s, d in enumerate(step.cotangents.states)}
    b.meaning |= {d: b.graph.leaf("product", d.data) for d in step.cotangents.operands}

    by_product = form.cell.by_product
    for some in by_product(gradients.gates):
        b.write(some, form.real)
    for some, joined in zip(by_product(gradients.products), by_product(step.joined), strict=True):
        if not all(joined):
            b.write(some, form.real)
    totals = gradients.inputs[: form.vectors]
    for gradient, (kind, dtype) in zip(gradients.inputs[form.vectors :], form.inputs, strict=True):
        if gradient is not None and kind is Kind.HELD:
            totals.append(gradient)
        elif gradient is not None:
            b.write([gradient], dtype if kind is Kind.SEQUENCE else form.acc)
    return b.words(b.values(gradients.states), b.values(gradients.products + totals), len(totals))


def fullest(form: Form) -> tuple[Words, Words]:
    """Both passes, with every output and every gradient that the cell can have."""
    moving = tuple(map(is_float, form.inputs))
    every = (True,) * len(form.outputs)
    return forward(form, moving, every), backward(form, moving, every)
