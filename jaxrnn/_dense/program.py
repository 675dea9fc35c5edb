"""A cell's two passes as programs, in the words that native/program/program.cc reads.

The order of a program's sequences is that of `calls`, which passes the arrays.
"""

import functools
import itertools
import struct
from collections.abc import Iterable, Sequence

import numpy as np

from jaxrnn._dense.arrays import Flags, Positions, flat
from jaxrnn._dense.bounds import operand_bound
from jaxrnn._dense.cell import Kind, Silent, TypedCell
from jaxrnn._dense.derivation import Stream, derive, silent_results
from jaxrnn._runtime import native
from jaxrnn._step.lowering import Simplifier
from jaxrnn._step.operations import OPERATIONS
from jaxrnn._step.step import Step, UnsupportedStep, Value, ordered

Words = tuple[int, ...]
_OF_PARTS = "; a product of a concatenation counts once for each part that the carry reaches"


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


class _Writer:
    """Collects one pass's sequences and states, and says what each port of the step stands for.

    A program's own ports have the labels ("inputs", sequence, block), ("vectors", i), ("states", i)
    and ("products", i). A port of the step with no entry in `meaning` is the one with its label.
    """

    def __init__(self, cell: TypedCell, step: Step) -> None:
        self.cell, self.step, self.s = cell, step, Simplifier(cell.acc)
        self.inputs: list[Stream] = []
        self.outputs: list[Stream] = []
        self.stored: list[Value] = []
        self.meaning: dict[Value, Value] = {}
        self.flags: list[Value] = []  # the inputs that are 0 or 1
        self.rows: list[Value] = []  # those that a whole row shares
        self.held: list[Value] = []  # states after the cell's own, which never change

    def read(self, streams: Iterable[Stream | None]) -> None:
        for stream in filter(None, streams):
            for block, value in enumerate(stream.values):
                self.meaning[value] = self.s.port("inputs", len(self.inputs), block)
            self.inputs.append(stream)

    def read_inputs(self) -> None:
        for value, (kind, dtype) in zip(self.step.inputs["inputs"], self.cell.inputs, strict=True):
            if kind is Kind.HELD:
                self.meaning[value] = self.s.port("states", self.cell.states + len(self.held))
                self.held.append(self.meaning[value])
            else:
                self.read([Stream([value], dtype, shared=kind is Kind.ROW)])
                self.flags += [self.meaning[value]] * (dtype == np.bool_)
                self.rows += [self.meaning[value]] * (kind is Kind.ROW)

    def values(self, of_step: Sequence[Value]) -> list[Value]:
        return self.s.lowered(of_step, self.meaning)

    def write(self, streams: Iterable[Stream | None]) -> None:
        for stream in filter(None, streams):
            self.outputs.append(stream)
            self.stored += self.values(stream.values)

    def words(self, states: list[Value], tail: Sequence[Value | int], totals: int | None) -> Words:
        """`tail` is what follows the outputs' values. `totals` is None in the forward pass."""
        planner, cell = native.modules["plan"], self.cell
        results = [*states, *self.held, *self.stored, *tail]
        values = ordered(result for result in results if isinstance(result, Value))
        counts = {
            "products": len(cell.products),
            "gates": cell.gates,
            "gates in one product": max((product.gates for product in cell.products), default=0),
            "states": len(states) + len(self.held),
            "vectors": cell.vectors,
            "sequences": max(len(self.inputs), len(self.outputs)),
            "operations": len(values),
        }
        for what, most in planner.limits.items():
            if counts[what] > most:
                why = f"a kernel for it would hold more {what} than the limit, {most}"
                raise UnsupportedStep(why + _OF_PARTS * (what in ("products", "gates")))
        words = [planner.format, totals is not None, counts["products"]]
        words += [*itertools.chain(*cell.products), counts["states"], cell.vectors, totals or 0]
        for streams in (self.inputs, self.outputs):
            words.append(len(streams))
            for stream in streams:
                storage = 0 if stream.dtype == cell.real else 2 if stream.dtype == np.bool_ else 1
                words += [storage, 0 if stream.shared else len(stream.values)]
        slots = {value: slot for slot, value in enumerate(values)}
        words.append(len(values))
        for value in values:
            if value.op == "port":
                name, fields = value.label[0].removesuffix("s"), value.label[1:]
            elif value.op == "constant":
                name, fields = "constant", [_bits(value.number)]
            else:
                name, fields = OPERATIONS[value.op].spelling, [slots[a] for a in value.args]
            words += [planner.operations[name], *fields]
        words += [slots[result] if isinstance(result, Value) else result for result in results]
        return tuple(map(int, words))


def _each(cell: TypedCell, outputs: Sequence[Value], absent: Sequence[int]) -> list[Stream]:
    """The streams of the cell's outputs, or of their cotangents."""
    return [Stream([v], cell.outputs[i]) for i, v in enumerate(outputs) if i not in absent]


def unread_gates(cell: TypedCell, needs_gradient: Flags | None) -> frozenset[int]:
    """The products whose x·W the forward pass does not read.

    It needs the first's if it saves its gates in that buffer, or would have no sequence at all.
    """
    no_inputs = all(kind is Kind.HELD for kind, _ in cell.inputs)
    is_alone = no_inputs and len(cell.without_gates) == len(cell.products)
    return (
        cell.without_gates - {0} if is_alone or needs_gradient is not None else cell.without_gates
    )


@functools.lru_cache(maxsize=256)
def forward(
    cell: TypedCell, needs_gradient: Flags | None, unused: Positions = (), scaled: bool = False
) -> Words:
    """The pass that gives the outputs that are used, and any residuals. See `derive`.

    If `scaled`, x·W is the gates times one more input, which a row shares.
    """
    step, joined, residuals, _ = derive(cell, needs_gradient)
    w, gates = _Writer(cell, step), step.inputs["gates"]
    w.read(residuals.gates)
    for k in unread_gates(cell, needs_gradient):
        w.meaning |= dict.fromkeys(cell.by_product(gates)[k], w.s.nothing)
    w.read_inputs()
    if scaled:
        w.read([Stream([scale := w.s.port("scale")], cell.acc, shared=True)])
        w.meaning |= {gate: w.s("mul", *w.values([gate, scale])) for gate in gates}
    for k in itertools.compress(range(cell.gates), joined):
        w.meaning[gates[k]] = w.s("add", *w.values([gates[k], step.inputs["products"][k]]))
    if needs_gradient is not None:
        w.write(flat(residuals))
    w.write(_each(cell, step.outputs["outputs"], unused))
    states = w.values(step.outputs["states"])
    bound = operand_bound(w.s, states + w.held, w.flags, w.rows)
    tail: list[Value | int] = [sum(1 << s for s in bound.states), _bits(bound.limit), bound.restart]
    return w.words(states, [*w.values(step.outputs["operands"]), *tail], None)


@functools.lru_cache(maxsize=256)
def backward(cell: TypedCell, needs_gradient: Flags, absent: Silent) -> Words:
    """The pass that takes the cotangents of all the results but the `absent` ones."""
    silent = silent_results(cell, needs_gradient, absent)
    step, _, residuals, gradients = derive(cell, needs_gradient, silent)
    assert gradients
    w = _Writer(cell, step)
    w.read(flat(residuals.read_by_loop()))
    w.read_inputs()
    w.read(_each(cell, step.inputs["d_outputs"], absent.outputs))
    w.meaning |= {v: w.s.port("states", i) for i, v in enumerate(step.inputs["d_states"])}
    w.meaning |= {v: w.s.port("products", k) for k, v in enumerate(step.inputs["d_operands"], 1)}
    w.write(flat(gradients.written_by_step()))
    totals = gradients.totals.values if gradients.totals else []
    states, tail = step.outputs["d_states"], [*step.outputs["d_products"], *totals]
    return w.words(w.values(states), w.values(tail), len(totals))
