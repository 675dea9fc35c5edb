"""Runs a finished step on the time loops of `_dense`."""

import functools
import math
from collections.abc import Container, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._core.jaxprs import Obstacle, Slower
from jaxrnn._dense.arrays import TF32_CLASS, Caution
from jaxrnn._dense.cell import Cell, Product, accumulator
from jaxrnn._dense.general import check_cell, run_cell
from jaxrnn._dense.products import contract, resized
from jaxrnn._fuse.domain import Domain, Place
from jaxrnn._fuse.frame import Frame
from jaxrnn._fuse.graph import Node, Tensor
from jaxrnn._fuse.magnitudes import magnifies_small_sums
from jaxrnn._fuse.mapped import mapped_with
from jaxrnn._fuse.recognise import Reading
from jaxrnn._fuse.scalars import as_floats
from jaxrnn._fuse.timeline import Timeline
from jaxrnn._step.operations import OPERATIONS
from jaxrnn._step.step import Step, UnsupportedStep, Value, depth_first


def _precision(products: Iterable[Node]) -> lax.Precision | None:
    """One that is enough for all these nodes."""
    asked = [node.params["precision"] for node in products]
    levels = [p for pair in asked for p in (pair if isinstance(pair, tuple) else [pair]) if p]
    others = {True: lax.Precision.DEFAULT, False: lax.Precision.HIGHEST}
    known = [p if isinstance(p, lax.Precision) else others[p in TF32_CLASS] for p in levels]
    return max(known, key=lambda p: p.value, default=None)


def _without_gradient(step: Step) -> set[Tensor]:
    """The inputs and the weights that no cotangent of the step's results can reach."""
    ends = {v for v in step.values if v.op in OPERATIONS and OPERATIONS[v.op].derivative == "zero"}
    reached = set(depth_first([*step.outputs["states"], *step.outputs["outputs"]], ends))
    for gate in reversed(step.inputs["products"]):  # the last product first
        if gate in reached:
            reached.update(depth_first([step.outputs["operands"][gate.label.product]], ends))
    tensors = [(v, w.place.tensor) for v in step.inputs["products"] for w in v.label.weights]
    tensors += [(v, v.label.tensor) for n in ("gates", "inputs") for v in step.inputs[n] if v.label]
    return {t for _, t in tensors} - {t for port, t in tensors if port in reached}


class Launch:
    """A step with all that a call of the kernels needs. The labels of its ports name the arrays.

    `options` are `reverse`, `implementation`, `source` and `is_tangent`, as `run_cell` takes them.
    """

    def __init__(self, reading: Reading, caution: Caution, **options: object) -> None:
        step, real = reading.step, reading.real
        self.reading, self.step, self.acc = reading, step, accumulator(real)
        gates = [port.label for port in step.inputs["products"]]
        weights = [w for gate in gates for w in gate.weights]
        # For each product, the places of each gate's weights, and of its sequence if it has one.
        self.weights: list[list[list[Place]]] = [[] for _ in step.outputs["operands"]]
        self.sequences: list[list[list[Place]]] = [[] for _ in step.outputs["operands"]]
        for gate, beside in zip(gates, step.inputs["gates"], strict=True):
            self.weights[gate.product].append([w.place for w in gate.weights])
            self.sequences[gate.product].append([beside.label] if beside.label else [])
        self.domains: list[Domain] = [blocks[0][0].domain for blocks in self.weights]

        sizes = step.inputs["states"][0].label.domain.rows
        axes = range(len(sizes))
        self.rows = [a for a in axes if not any(w.place.varies_along([a]) for w in weights)]
        self.groups = [axis for axis in axes if axis not in self.rows]
        self.copies, self.batch = (math.prod(sizes[a] for a in s) for s in (self.groups, self.rows))

        products = tuple(
            Product(len(blocks), math.prod(d.depth) % reading.hidden, d.hidden % reading.hidden)
            for blocks, d in zip(self.weights, self.domains, strict=True)
        )
        apart = (k for k, gate in enumerate(gates) if not gate.added and real != self.acc)
        without_gates = (k for k, blocks in enumerate(self.sequences) if not any(blocks))
        self.cell = Cell("scan", step, products, frozenset(apart), frozenset(without_gates))
        wide = {k for p, k in reading.exports.items() if p.tensor.dtype not in (real, bool)}
        dtypes = [self.acc if k in wide else real for k in range(len(step.outputs["outputs"]))]
        exact = real == jnp.float32 and magnifies_small_sums(step)
        precision = lax.Precision.HIGHEST if exact else _precision(w.node for w in weights)
        self.options = options | {"real": real, "output_dtypes": dtypes, "precision": precision}
        self.options["caution"], self._as_half = caution, not caution.tf32_products

    def obstacle(self, steps: int) -> Obstacle | None:
        """Why the kernels cannot run so many steps of it, or by default should not."""
        real, hidden, typed = self.reading.real, self.reading.hidden, jax.ShapeDtypeStruct

        def of_input(place: Place | None) -> jax.ShapeDtypeStruct:
            if place is None:
                return typed((1, 1, hidden), self.acc)
            by_row, dtype = place.varies_along(self.rows), place.tensor.dtype
            shape = steps**place.tensor.varying, self.batch**by_row, hidden ** (not place.is_shared)
            return typed(shape, self.acc if jnp.issubdtype(dtype, jnp.integer) else dtype)

        products = self.cell.products
        arrays = (
            [typed((p.depth or hidden, p.gates * (p.width or hidden)), real) for p in products],
            [typed((steps, self.batch, p.gates * hidden), real) for p in products],
            [typed((self.batch, hidden), self.acc) for _ in self.step.inputs["states"]],
            [of_input(port.label) for port in self.step.inputs["inputs"]],
        )
        try:
            slower = check_cell(self.cell, *arrays, steps=steps, **self.options)
        except UnsupportedStep as error:
            return Obstacle(self.reading.cut_by or str(error))
        return Slower(slower) if slower and self.options["implementation"] is None else None

    def __call__(
        self, timeline: Timeline, starts: Mapping[Tensor, Array], cyclic: Container[Tensor]
    ) -> dict[Tensor, Array]:
        """Adds what the cell exports to the timeline, and returns the final carries."""
        step, real = self.step, self.reading.real
        frame = Frame(self.groups, self.rows, self.batch, real, timeline, _without_gradient(step))
        matrices = list(map(frame.matrix, self.weights))
        matrices = [jnp.broadcast_to(m, (self.copies, *m.shape[1:])) for m in matrices]
        sequences = [
            (all(blocks) and frame.as_product([place for (place,) in blocks], cyclic))
            or [frame.sequences(blocks, domain._replace(depth=()))]
            for blocks, domain in zip(self.sequences, self.domains, strict=True)
        ]
        names = "states", "inputs"
        ports = {v: self._array(frame, v, starts) for name in names for v in step.inputs[name]}
        # A rule in the first operand must see every axis that `vmap` gives it in a scan.
        ruled = depth_first(v for v in depth_first(step.outputs["operands"][:1]) if v.once)
        others = jax.tree.leaves((matrices, sequences, *ports.values()))
        ports |= {v: mapped_with(others, array) for v, array in ports.items() if v in ruled}
        arrays = matrices, sequences, *([ports[v] for v in step.inputs[name]] for name in names)
        run = functools.partial(self._run, timeline.length)
        axes = jax.tree.map(lambda a: None if len(a) == 1 else 0, arrays)
        shared = jax.tree.map(lambda a: a[0] if len(a) == 1 else a, arrays)
        finals, outputs = (jax.vmap(run, axes, (0, 1)) if self.groups else run)(*shared)
        exports = {
            place: resized(outputs[k], 1, place.domain.hidden).astype(place.tensor.dtype)
            for place, k in self.reading.exports.items()
        }
        for tensor, array in frame.restore(exports, 1).items():
            timeline.write(tensor, array)
        pairs = zip((port.label for port in step.inputs["states"]), finals, strict=True)
        return frame.restore({place: resized(x, 1, place.domain.hidden) for place, x in pairs}, 0)

    def _array(self, frame: Frame, port: Value, starts: Mapping[Tensor, Array]) -> Array:
        """That of a state or of an input, with the units of the widest layer."""
        place, hidden = port.label, self.reading.hidden
        if place is None:
            return lax.broadcasted_iota(self.acc, (1, 1, 1, hidden), 3)
        if port in self.step.inputs["states"]:
            return resized(as_floats(frame.state(starts[place.tensor], place), self.acc), 1, hidden)
        x = frame.input(place)
        x = as_floats(x, self.acc) if jnp.issubdtype(x.dtype, jnp.integer) else x
        return x if place.is_shared else resized(x, 1, hidden)

    def _run(
        self, steps: int, matrices: list[Array], sequences: list[list[Array]], *others: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """One group. Each product has its sequences, or the x and the W whose product they are."""
        gates: list[Array] = []
        offered: Sequence[Array] = ()
        for blocks, (x, *w) in zip(self.sequences, sequences, strict=True):
            if w:
                precision = _precision(p.tensor.node for (p,) in blocks if p.tensor.node)
                if not gates and precision == self.options["precision"]:
                    offered = [x, *w]
                # With the kernels' axis of directions, or XLA on a CPU would copy it to add that.
                x = contract(
                    "tbi,idh->tbdh", x, w[0][:, None], precision, native=True, as_half=self._as_half
                )[:, :, 0]
            gates.append(resized(x, len(blocks), self.reading.hidden))
        arrays = matrices, gates, *others
        return run_cell(self.cell, *arrays, steps=steps, gate_factors=offered, **self.options)
