"""The two passes as custom calls: their programs, and their arrays in the programs' order."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn._core.jaxprs import Arrays
from jaxrnn._core.loop_calls import call_loop
from jaxrnn._core.sharding import vary_alike
from jaxrnn._core.types import PyTree
from jaxrnn._dense import half_matmul, program
from jaxrnn._dense.arrays import Cotangents, Gradients, Operands, Recurrence, Results, Size, T
from jaxrnn._dense.cell import Kind, TypedCell
from jaxrnn._runtime import native

_DTYPES = ("float16", "bfloat16", "float32", "float64")  # as in native/program/sizes.h


class Problem(NamedTuple):
    """As the planner takes it. A symbolic size is -1."""

    program: program.Words
    dtype: str
    exact: bool  # whether the products need true float32
    inference: bool
    ragged: bool  # whether there are lengths
    groups: int
    batch: int
    steps: int
    hidden: int
    features: int = 0  # of x, if the kernel forms x·W: on a GPU, a multiple of 8
    scaled: bool = False  # whether the program takes x·W as `half_matmul.gates` gives it

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.groups, self.batch, self.steps, self.hidden

    def microseconds(self, device: dict[str, Any] | None) -> float:
        """The planner's estimate for a GPU's fastest kernel; infinite if it has none."""
        planner = native.modules["plan"]
        times = planner.estimates(self._asdict(), device, planner.costs)
        return float(min(times.values(), default=math.inf))


def _padded(array: Any, axis: int, size: int) -> Array:
    return jnp.pad(array, [(0, (size - n) * (i == axis)) for i, n in enumerate(array.shape)])


def _cast_inputs(cell: TypedCell, inputs: Sequence[Array]) -> list[Array]:
    """The inputs in the kernel's types: integers and held inputs become the accumulator's."""
    return [
        x if kind is not Kind.HELD and dtype in (cell.real, np.bool_) else x.astype(cell.acc)
        for x, (kind, dtype) in zip(inputs, cell.inputs, strict=True)
    ]


def _split_inputs(cell: TypedCell, inputs: Sequence[T]) -> tuple[list[T], list[T]]:
    """The sequences, and the held inputs."""
    sequences: list[T] = []
    held: list[T] = []
    for value, (kind, _) in zip(inputs, cell.inputs, strict=True):
        (held if kind is Kind.HELD else sequences).append(value)
    return sequences, held


def written_in_place(loop: Recurrence, problem: Problem, backward: bool) -> int:
    """For how many products x·W, the saved gates and their gradient take turns in one buffer.

    Forward, only for the first. Two products may be given the same array, such as zeros. Where XLA
    on a GPU fuses a slice into the call, it would then give both their results that one buffer.
    A tangent cell's backward pass is given no saved gates.
    """
    if loop.needs_gradient is None or problem.features or (backward and loop.cell.is_tangent):
        return 0
    products = len(loop.cell.products)
    return products if backward else min(products, 1)


def _call(
    loop: Recurrence,
    problem: Problem,
    workspace: Size,
    operands: Arrays,
    shapes: PyTree,
    window: tuple[int, int] | None = None,
    aliases: dict[int, int] | None = None,
) -> tuple[PyTree, list[Array], list[Array]]:
    """Calls the pass whose `Results` or `Gradients` have these shapes.

    Returns the sequences that it writes step by step, the final states, and the last two results:
    any totals or else a window's unfinished rows, and the workspace. `aliases` says which result
    takes the place of which operand, with -1 for the workspace.
    """
    backward = isinstance(shapes, Gradients)
    written, states = shapes.written_by_step(), shapes.states
    totals = shapes.totals if backward else None
    held = sum(i.kind is Kind.HELD for i in loop.cell.inputs)
    results = [*jax.tree.leaves(written), *states, *[states[0]] * held, totals]
    if window:
        results.append(jax.ShapeDtypeStruct((1 + problem.groups * problem.batch,), jnp.int32))
    results.append(jax.ShapeDtypeStruct((workspace,), jnp.uint8))
    in_place = {i: i for i in range(written_in_place(loop, problem, backward))}
    fields = (_DTYPES.index(problem.dtype), problem.exact, *problem.sizes)
    values = call_loop(
        "jaxrnn_backward" if backward else "jaxrnn_forward",
        operands,
        results,
        aliases=in_place | {i: k % len(results) for i, k in (aliases or {}).items()},
        program=np.array(problem.program, np.int64),
        problem=np.array([*fields, loop.time_major, loop.reverse], np.int64),
        **({"ragged": True} if problem.ragged else {}),
        **({"features": np.int64(problem.features)} if problem.features else {}),
        **({"window": np.array(window, np.int64)} if window else {}),
    )
    return jax.tree.map(lambda _: values.pop(0), written), values[: len(states)], values[-2:]


class Window(NamedTuple):
    """What the forward pass leaves after one window of its times."""

    outputs: Sequence[Array | None]  # for all times, of which only those so far are written
    states: Sequence[Array]
    # Its first number says whether this window or an earlier one has left any row's steps undone.
    # Then the states are of no use, nor are that window's outputs.
    unfinished: Array
    workspace: Array


class Forward:
    """The forward pass, with its arrays made ready for the kernel. It runs whole or by windows."""

    def __init__(
        self, loop: Recurrence, problem: Problem, workspace: Size, a: Operands, shapes: Results
    ) -> None:
        self.loop, self.problem, self.shapes = loop, problem, shapes
        self._call = functools.partial(_call, loop, problem, workspace)
        self.scales = None  # by which the first of the operands' gates must be multiplied
        sequences, held = _split_inputs(loop.cell, _cast_inputs(loop.cell, a.inputs))
        if problem.scaled and a.x is not None and a.w is not None:
            product, self.scales = half_matmul.gates(a.x, a.w)
            a, sequences = a._replace(gates=[product]), [*sequences, self.scales]
        self.operands = a
        unread = program.unread_gates(loop.cell, loop.needs_gradient)
        gates = [jnp.zeros_like(x[..., :0]) if k in unread else x for k, x in enumerate(a.gates)]
        self._before_states = [*gates, *sequences]
        self._after_states = [*held, *a.recurrent, a.vectors, a.lengths]
        if problem.features:
            self._before_states[0] = _padded(a.x, 3, problem.features)
            self._after_states.append(_padded(a.w, 1, problem.features))

    def whole(self) -> Results:
        operands = [*self._before_states, *self.operands.states, *self._after_states]
        (residuals, outputs), states, _ = self._call(operands, self.shapes)
        return Results(outputs, states, residuals)

    def window(self, times: tuple[int, int], before: Window | None) -> Window:
        """Runs the times [begin, end). It goes on from the window `before`, in its arrays."""
        states = (before or self.operands).states
        operands = [*self._before_states, *states, *self._after_states]
        # Where XLA fuses a slice of an operand into the call, it drops the aliases.
        operands = [*lax.optimization_barrier(operands), before and before.unfinished]
        reused = jax.tree.leaves(before and (before.outputs, before.workspace))
        aliases = dict(enumerate([*range(len(reused) - 1), -1], len(operands))) if before else {}
        written, finals, last = self._call([*operands, *reused], self.shapes, times, aliases)
        # Inside `shard_map`, a loop can carry the results only if their types say that they vary.
        like, window = self.operands.recurrent[0], Window(written[1], finals, *last)
        window = jax.tree.map(lambda x: vary_alike([x, like])[0], window)
        return window


def forward(
    loop: Recurrence, problem: Problem, workspace: Size, a: Operands, shapes: Results
) -> Results:
    return Forward(loop, problem, workspace, a, shapes).whole()


def backward_sequences(
    loop: Recurrence, problem: Problem, a: Cotangents[T]
) -> list[tuple[T, bool]]:
    """The sequences among the backward kernel's operands, each with whether it is passed empty.

    A tangent cell's forward pass never runs, so zeros stand for its residuals and drives. Those
    that the program does not read are passed empty, or XLA would write them out.
    """
    inputs, _ = _split_inputs(loop.cell, a.inputs)
    sequences = jax.tree.leaves([a.residuals.read_by_loop(), inputs, a.outputs])
    reads = functools.partial(native.modules["plan"].reads, problem.program)
    return [(x, loop.cell.is_tangent and not reads(i)) for i, x in enumerate(sequences)]


def backward(
    loop: Recurrence, problem: Problem, workspace: Size, a: Cotangents, shapes: Gradients
) -> Gradients:
    a = a._replace(inputs=_cast_inputs(loop.cell, a.inputs))
    _, held = _split_inputs(loop.cell, a.inputs)
    sequences = backward_sequences(loop, problem, a)
    read = [jnp.zeros_like(x[..., :0]) if is_empty else x for x, is_empty in sequences]
    operands = [*read, *a.states, *held, *a.recurrent, a.vectors, a.lengths]
    (gates, products, inputs), states, (totals, _) = _call(
        loop, problem, workspace, operands, shapes
    )
    return Gradients(gates, products, totals, inputs, states)
