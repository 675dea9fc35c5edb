"""Runs a recognised cell on the kernels."""

import functools
from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays, Obstacle, Slower
from jaxrnn._dense.arrays import TF32_CLASS
from jaxrnn._dense.cell import Cell, Product, accumulator
from jaxrnn._dense.general import check_cell, run_cell
from jaxrnn._dense.products import asks_for_float64, contract, resized
from jaxrnn._fuse import terms
from jaxrnn._fuse.domain import Domain
from jaxrnn._fuse.frame import Frame
from jaxrnn._fuse.gates import Gate, find_gates, in_turn
from jaxrnn._fuse.graph import Node, Value
from jaxrnn._fuse.magnitudes import magnifies_small_sums
from jaxrnn._fuse.mapped import mapped_with
from jaxrnn._fuse.recognise import Recognised
from jaxrnn._fuse.terms import REALS, Term
from jaxrnn._fuse.timeline import Timeline
from jaxrnn._fuse.views import View
from jaxrnn._fuse.widths import confine
from jaxrnn._step import step
from jaxrnn._step.rounding import narrows
from jaxrnn._step.step import UnsupportedStep

_MOST_SAVED_SUMS = 12  # each is a sequence, and the backward pass forms any others again


def _precision(products: Iterable[Node]) -> Any:
    """One that is enough for all these nodes."""
    asked = [node.params["precision"] for node in products]
    levels = [p for pair in asked for p in (pair if isinstance(pair, tuple) else [pair]) if p]
    others = {True: lax.Precision.DEFAULT, False: lax.Precision.HIGHEST}
    known = [p if isinstance(p, lax.Precision) else others[p in TF32_CLASS] for p in levels]
    return max(known, key=lambda p: p.value, default=None)


def _gates_precision(gates: list[Gate]) -> Any:
    return _precision(g.sequence.data.value.node for g in gates if g.sequence)


def _real(cell: Recognised, products: Sequence[Term]) -> Any:
    """The type of the products: one in which nothing is less precise than it was.

    A kernel saves their results and passes their cotangents in it, so those count as the operands
    do. 16-bit operands with `preferred_element_type=float32` are rounded, and run in float32.
    """
    nodes = [term.data.node for term in products]
    factors = [value for node in nodes for value in (*node.inputs, *node.outputs)]
    dtypes = {v.dtype for v in factors or cell.reading.nexts if jaxprs.is_float(v.aval)}
    dtypes |= {v.dtype for _, (v, _) in cell.seen if v.carries and v.dtype == jnp.float64}
    if not dtypes or not dtypes <= set(REALS):
        raise Obstacle("it does not compute in float16, bfloat16, float32 or float64")
    with jax.numpy_dtype_promotion("standard"):
        real = jnp.result_type(*dtypes)
    for node in nodes:
        if real != jnp.float64 and asks_for_float64(node.params["precision"]):
            raise Obstacle(f"a product of {real}{node.where} asks to be summed in float64")
    return real


def _arrays_of(leaves: Iterable[Term]) -> set[Value]:
    """The inputs and the weights among the terms."""
    places = (
        t.data.weights if t.op == "product" else t.data
        for t in leaves
        if t.op in ("input", "product")
    )
    return {place.value for place in places}


class Launch:
    def __init__(self, cell: Recognised, cyclic: Container[Value], **options: Any) -> None:
        self.cell, self.cyclic, self.is_checked = cell, cyclic, False
        self.hidden = max(domain.hidden for domain in cell.domains)
        exported = [(t, v) for v, (_, tiles) in cell.exports.items() for t in tiles.values()]
        self.outputs = list(dict.fromkeys(term for term, _ in exported))
        roots = [*cell.states.values(), *self.outputs]
        self.unit = confine(roots, self.hidden)
        products = [term for term in terms.in_order(roots) if term.op == "product"]
        self.real = _real(cell, products)
        self.acc = accumulator(self.real)
        for product in products:  # which rounds its operand to `real` anyway
            if product.args[0].op == "rounded" and product.args[0].data == (self.real, False):
                product.args = product.args[0].args
        wide = {term for term, value in exported if value.dtype not in (self.real, bool)}
        self.options = options | {
            "real": self.real,
            "output_dtypes": [self.acc if term in wide else self.real for term in self.outputs],
            "precision": _precision(term.data.node for term in products),
        }
        self.stopped = _arrays_of(terms.in_order(roots)) - _arrays_of(terms.with_a_slope(roots))
        strides = [term.data.weights.view.strides for term in products]
        lead = cell.reading.first.lead
        self.group_axes = [a for a in range(lead) if any(s[a] for s in strides)]

        products_in_turn = in_turn(find_gates(roots, self._can_be_a_gate))
        self.gates = {term: gate for some in products_in_turn for term, gate in some.items()}
        self.products = [list(some.values()) for some in products_in_turn]
        self.operands = [gates[0].source[0] for gates in self.products]
        self.roots = [*roots, *self.operands[1:]]
        bare = {term for term, gate in self.gates.items() if not (gate.sequence and gate.added)}
        results = [*self.roots, *self.operands[:1]]
        if self.real == jnp.float32 and magnifies_small_sums(cell.states, results, bare):
            self.options["precision"] = lax.Precision.HIGHEST
        ahead = {t for t in terms.in_order(self.operands[:1]) if t.use}
        self.stored = {g.sequence: k for k, g in enumerate(self.gates.values()) if g.sequence}
        in_step = [t for t in terms.in_order(self.roots, ahead) if t not in self.stored]
        if products and self._is_too_wide_to_save(first := self.operands[0]) and first in in_step:
            self.operands[0] = Term("copy", (first,))
        self.sums = [term for term in in_step if term.op == "sum"][:_MOST_SAVED_SUMS]
        needed = dict.fromkeys([*in_step, *terms.in_order(self.operands[:1])])
        self.inputs = [term for term in needed if term.op == "input"]

    def __call__(self, timeline: Timeline, starts: dict[Value, Any]) -> dict[Value, Any]:
        """Adds the cell's exports to the timeline, and returns the final carries."""
        frames = {
            d: Frame(d, self.group_axes, self.real, timeline, self.stopped)
            for d in self.cell.domains
        }
        arrays = (
            [self._recurrent(frames, gates) for gates in self.products],
            [self._sequences(frames, gates) for gates in self.products],
            [self._state(frames[state.layer], state, starts) for state in self.cell.states],
            [self._input(frames[term.layer], term) for term in self.inputs],
        )
        ruled = set(terms.in_order(t for t in terms.in_order(self.operands[:1]) if t.use))
        others = jax.tree.leaves(arrays)
        for leaves, some in zip((self.cell.states, self.inputs), arrays[2:], strict=True):
            pairs = zip(leaves, some, strict=True)
            some[:] = [mapped_with(others, a) if leaf in ruled else a for leaf, a in pairs]
        shared = jax.tree.map(lambda a: a[0] if len(a) == 1 else a, arrays)
        run: Any = functools.partial(self._one_group, timeline.length)
        if self.group_axes:
            axes = jax.tree.map(lambda a: None if len(a) == 1 else 0, arrays)
            run = jax.vmap(run, axes, (0, 1))
        finals, outputs = run(*shared)
        of_term = dict(zip(self.outputs, outputs, strict=True))
        for value, (domain, tiles) in self.cell.exports.items():
            own = {
                v: resized(of_term[t], 1, domain.hidden).astype(value.dtype)
                for v, t in tiles.items()
            }
            timeline.write(value, frames[domain].restore(own, value, 1))
        carries: dict[tuple[Value, Domain], dict[View, Any]] = {}
        for state, final in zip(self.cell.states, finals, strict=True):
            pieces = carries.setdefault((state.data.value, state.layer), {})
            pieces[state.data.view] = resized(final, 1, state.layer.hidden)
        return {c: frames[domain].restore(pieces, c, 0) for (c, domain), pieces in carries.items()}

    def _is_too_wide_to_save(self, operand: Term) -> bool:
        """Whether it is a carry that the kernels, which save operands in `real`, would round."""
        return operand.op == "state" and narrows(operand.data.value.dtype, self.real)

    def _can_be_a_gate(self, term: Term) -> bool:
        if term.op != "input" or not (term.data.value.varying and all(term.data.view.strides)):
            return False
        dtype = term.data.value.dtype
        return dtype == self.real or (dtype in REALS and dtype.itemsize < self.real.itemsize)

    def _state(self, frame: Frame, state: Term, starts: dict[Value, Any]) -> Any:
        carry, view = state.data
        return resized(frame.state(starts[carry], view).astype(self.acc), 1, self.hidden)

    def _input(self, frame: Frame, term: Term) -> Any:
        x = frame.input(term.data)
        x = x.astype(self.acc) if jnp.issubdtype(x.dtype, jnp.integer) else x
        return x if frame.domain.is_shared(term.data.view) else resized(x, 1, self.hidden)

    def _recurrent(self, frames: dict[Domain, Frame], gates: list[Gate]) -> Any:
        """[groups, depth, gates × width]"""
        _, depth, width = gates[0].source
        blocks = [[term.data.weights for term in gate.products] for gate in gates]
        matrix = frames[width].matrix(blocks, depth.shape[depth.lead :])
        return jnp.broadcast_to(matrix, (frames[width].sizes[0], *matrix.shape[1:]))

    def _sequences(self, frames: dict[Domain, Frame], gates: list[Gate]) -> list[Any]:
        """The gates' sequences, or the x and W whose product they are."""
        frame = frames[gates[0].source[2]]
        blocks = [[gate.sequence.data] if gate.sequence else [] for gate in gates]
        factored = all(blocks) and frame.as_product([place for (place,) in blocks], self.cyclic)
        return factored or [frame.sequences(blocks)]

    def _gates(self, gates: list[Gate], *arrays: Any) -> Any:
        """[T, B, gates × H], from what `_sequences` gave."""
        if len(arrays) == 2:
            precision = _gates_precision(gates)
            # With the kernels' axis of directions, or XLA on a CPU would copy it to add that.
            x, w = arrays
            arrays = (contract("tbi,idh->tbdh", x, w[:, None], precision, native=True)[:, :, 0],)
        return resized(arrays[0], len(gates), self.hidden)

    def _one_group(
        self, steps: int, recurrent: Arrays, sequences: Arrays, states: Arrays, inputs: Arrays
    ) -> Any:
        gates = [self._gates(g, *s) for g, s in zip(self.products, sequences, strict=True)]
        units = [lax.broadcasted_iota(self.acc, (1, 1, self.hidden), 2)] if self.unit else []
        shapes = tuple(
            Product(len(some), *(d.hidden % self.hidden for d in some[0].source[1:]))
            for some in self.products
        )
        apart = (
            k for k, g in enumerate(self.gates.values()) if not g.added and self.real != self.acc
        )
        cell = Cell("scan", self._step([*inputs, *units]), shapes, frozenset(apart))
        arrays, options = (recurrent, gates, states, [*inputs, *units]), self.options
        if not self.is_checked:  # once, for the whole loop: a short chunk must not overturn it
            try:
                slower = check_cell(cell, *arrays, steps=steps, **options)
            except UnsupportedStep as error:
                raise self.cell.cut_by or error from None
            if slower and options["implementation"] is None:
                raise Slower(slower)
            self.is_checked = True
        factored = sequences and len(sequences[0]) == 2
        alike = factored and _gates_precision(self.products[0]) == options["precision"]
        return run_cell(
            cell, *arrays, steps=steps, gate_factors=sequences[0] if alike else (), **options
        )

    def _step(self, arrays: Arrays) -> step.Step:
        acc, real = self.acc, jaxprs.is_float
        counts: Any = {"products": self.gates, "gates": self.gates, "states": self.cell.states}
        ports = {name: [step.port(acc) for _ in some] for name, some in counts.items()}
        ports["inputs"] = [step.port(acc if real(x) else x.dtype) for x in arrays]
        leaves = [*self.cell.states, *self.inputs, self.unit]
        new: dict[Any, Any] = dict(zip(leaves, ports["states"] + ports["inputs"], strict=False))
        new |= {term: ports["gates"][k] for term, k in self.stored.items() if term not in new}
        for k, (term, gate) in enumerate(self.gates.items()):
            product = ports["products"][k]
            new[term] = product + ports["gates"][k] if gate.added else product
        for t in terms.in_order([*self.roots, *self.operands], set(new)):
            args = [new.get(a) for a in t.args]
            if t in new:
                continue
            new[t] = _value(t, args, acc)
        groups: Any = self.cell.states.values(), self.outputs, self.operands, self.sums
        names = "states", "outputs", "operands", "sums"
        return step.Step(
            ports, {n: [new[t] for t in g] for n, g in zip(names, groups, strict=True)}
        )


def _value(t: Term, args: list[Any], acc: Any) -> Any:
    if t.op == "number":
        return step.constant(t.data, bool if isinstance(t.data, bool) else acc)
    if t.op == "float":
        return step.cast(args[0], acc)
    if t.op == "call":
        node = t.data.node

        def run(args: Arrays, like: Any) -> Any:
            return t.data(args, jnp.zeros((), acc) if like is None else like)

        types = [(bool if v.dtype == bool else acc, ()) for v in node.outputs]
        return step.call(node.name, run, args, types * (len(args) // len(node.inputs)), bool(t.use))
    if t.op == "result":
        return args[0][t.data]
    if t.op == "sum":
        return step.apply("unit_sum", functools.reduce(step.Value.__add__, args))
    op = {"largest": "unit_max", "fmuladd": "fma"}.get(t.op, t.op)
    return step.apply(op, *args, params=t.data or (), once=bool(t.use))
