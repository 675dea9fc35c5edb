"""The operations on arrays that a row's step may hold, beside the elementwise ones of `_step`.

Each is the one parameter of a `Value`. None of them states the size of an axis that it leaves
alone, so the step of one row has the same operations as that of all rows, on smaller shapes.
"""

import abc
import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxrnn._core import jaxprs
from jaxrnn._step.operations import OPERATIONS
from jaxrnn._step.step import Shape, Step, Value, ordered

RESULT = -1
# Axes that are one and the same, each as (an operand's position or RESULT, its axis). An axis that
# is in no such group is moved along or indexed. A group without the result is summed over.
Group = list[tuple[int, int]]
AxisNumbers = tuple[int, ...]


class ArrayOp(abc.ABC):
    linear: ClassVar[str | None] = "all"  # as in `_step.operations.Op`

    @abc.abstractmethod
    def __call__(self, result: Value, *arrays: Array) -> Array:
        """Computes the result with JAX."""

    def groups(self, result: Value) -> Iterable[Group]:
        return aligned(result, range(len(result.shape)))

    def of(self, args: Sequence[Value], dtype: np.dtype, shape: Sequence[int]) -> Value:
        return Value(type(self).__name__.lower(), tuple(args), (self,), dtype, tuple(shape))


def aligned(result: Value, axes: Iterable[int]) -> list[Group]:
    """Each of these axes of the result is the same axis of the operands, unless they broadcast."""
    shapes = list(enumerate(arg.shape for arg in result.args))
    return [
        [(RESULT, k), *((i, k) for i, shape in shapes if shape[k : k + 1] == (result.shape[k],))]
        for k in axes
    ]


def _unchanged(result: Value, moved: Iterable[int] = ()) -> list[Group]:
    pairs = enumerate(zip(result.shape, result.args[0].shape, strict=True))
    return aligned(result, {k for k, (new, old) in pairs if new == old}.difference(moved))


def others(rank: int, *taken: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)).difference(*taken))


@dataclasses.dataclass(frozen=True)
class LaxFunction(ArrayOp):
    """An elementwise function of `lax` that only row kernels have."""

    name: str
    LINEAR: ClassVar = frozenset({"complex", "conj", "imag", "real"})
    NAMES: ClassVar = LINEAR | {"shift_left", "shift_right_arithmetic", "shift_right_logical"}

    def __call__(self, result: Value, *arrays: Array) -> Array:
        return getattr(lax, self.name)(*arrays)  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)
class Bitcast(ArrayOp):
    linear = None

    def __call__(self, result: Value, *arrays: Array) -> Array:
        return lax.bitcast_convert_type(arrays[0], result.dtype)


@dataclasses.dataclass(frozen=True)
class Iota(ArrayOp):
    axis: int

    def __call__(self, result: Value, *arrays: Array) -> Array:
        return lax.broadcasted_iota(result.dtype, result.shape, self.axis)


@dataclasses.dataclass(frozen=True)
class Broadcast(ArrayOp):
    """Axis k of the operand becomes `axes[k]`. These may be in any order, as in a transpose."""

    axes: AxisNumbers

    def __call__(self, result: Value, *arrays: Array) -> Array:
        in_order = lax.transpose(arrays[0], np.argsort(self.axes).tolist())
        return lax.broadcast_in_dim(in_order, result.shape, sorted(self.axes))

    def groups(self, result: Value) -> Iterable[Group]:
        kept = ([(RESULT, to), (0, k)] for k, to in enumerate(self.axes))
        return [*kept, *([(RESULT, k)] for k in others(len(result.shape), self.axes))]


@dataclasses.dataclass(frozen=True)
class Reshape(ArrayOp):
    def __call__(self, result: Value, *arrays: Array) -> Array:
        return lax.reshape(arrays[0], result.shape)

    def groups(self, result: Value) -> Iterable[Group]:
        """An axis survives if it keeps its size, and the number of elements before it."""
        new, old = (
            {(math.prod(shape[:k]), n): k for k, n in enumerate(shape)}
            for shape in (result.shape, result.args[0].shape)
        )
        return [[(RESULT, new[key]), (0, old[key])] for key in new if key in old]


@dataclasses.dataclass(frozen=True)
class Slice(ArrayOp):
    """Element i of an axis is element `start + i * stride` of the operand. A stride may be -1."""

    starts: AxisNumbers
    strides: AxisNumbers

    def __call__(self, result: Value, *arrays: Array) -> Array:
        spans = zip(self.starts, self.strides, result.shape, strict=True)
        return arrays[0][tuple(slice(a, a + n * by if by > 0 else None, by) for a, by, n in spans)]

    def groups(self, result: Value) -> Iterable[Group]:
        return _unchanged(result, (k for k, stride in enumerate(self.strides) if stride != 1))


@dataclasses.dataclass(frozen=True)
class Pad(ArrayOp):
    widths: tuple[tuple[int, int, int], ...]  # before, after and between the elements

    def __call__(self, result: Value, *arrays: Array) -> Array:
        return lax.pad(arrays[0], arrays[1], self.widths)

    def groups(self, result: Value) -> Iterable[Group]:
        return _unchanged(result, (k for k, widths in enumerate(self.widths) if any(widths)))


@dataclasses.dataclass(frozen=True)
class Concatenate(ArrayOp):
    axis: int

    def __call__(self, result: Value, *arrays: Array) -> Array:
        return lax.concatenate(arrays, self.axis)

    def groups(self, result: Value) -> Iterable[Group]:
        return _unchanged(result, [self.axis])


@dataclasses.dataclass(frozen=True)
class Reduce(ArrayOp):
    join: str  # an elementwise operation
    axes: AxisNumbers
    JOINS: ClassVar = {"sum": "add", "prod": "mul"} | {
        name: name for name in ("max", "min", "and", "or", "xor")
    }

    def __call__(self, result: Value, *arrays: Array) -> Array:
        name = next(name for name, join in self.JOINS.items() if join == self.join)
        return getattr(lax, f"reduce_{name}")(arrays[0], self.axes)  # type: ignore[no-any-return]

    def groups(self, result: Value) -> Iterable[Group]:
        kept = others(len(result.args[0].shape), self.axes)
        summed = [[(0, k)] for k in self.axes if self.join == "add"]
        return [*([(RESULT, to), (0, k)] for to, k in enumerate(kept)), *summed]


@dataclasses.dataclass(frozen=True)
class Dot(ArrayOp):
    summed: tuple[AxisNumbers, AxisNumbers]
    batch: tuple[AxisNumbers, AxisNumbers]
    precision: Hashable = None  # for XLA. A kernel multiplies exactly.
    linear = "each"

    def __call__(self, result: Value, *arrays: Array) -> Array:
        numbers = self.summed, self.batch
        return lax.dot_general(arrays[0], arrays[1], numbers, self.precision, result.dtype)  # type: ignore[arg-type]

    def groups(self, result: Value) -> Iterable[Group]:
        """Those of the result's axes come first, in their order."""
        kept = [[(0, a), (1, b)] for a, b in zip(*self.batch, strict=True)]
        for side, arg in enumerate(result.args):
            free = others(len(arg.shape), self.summed[side], self.batch[side])
            kept += [[(side, k)] for k in free]
        summed = ([(0, a), (1, b)] for a, b in zip(*self.summed, strict=True))
        return [*([(RESULT, k), *group] for k, group in enumerate(kept)), *summed]


@dataclasses.dataclass(frozen=True)
class Windows:
    """Where XLA's gather reads a table, or its scatter writes one.

    Three arrays take part: the table, the indices, whose last axis holds the start of a window, and
    the contents of all the windows.
    """

    inner: AxisNumbers  # the axes of the contents that run within a window
    dropped: AxisNumbers  # the axes of the table along which a window has one element, and no axis
    indexed: AxisNumbers  # the axis of the table for each entry of a start
    table_batch: AxisNumbers
    index_batch: AxisNumbers
    clips: bool  # a window that would reach outside is moved inside, or else it is skipped

    @property
    def numbers(self) -> tuple[AxisNumbers, AxisNumbers, AxisNumbers, AxisNumbers, AxisNumbers]:
        return self.inner, self.dropped, self.indexed, self.table_batch, self.index_batch

    @property
    def mode(self) -> str:
        return "clip" if self.clips else "fill"

    def counted(self, indices: Shape) -> Shape:
        """The shape in which the windows of one table of the batch are arranged."""
        return tuple(1 if k in self.index_batch else n for k, n in enumerate(indices[:-1]))

    def count(self, indices: Shape) -> int:
        return math.prod(self.counted(indices))

    def inner_axes(self, table: Shape) -> dict[int, int]:
        """For each axis of the table that a window spans, the axis of the contents."""
        spanned = others(len(table), self.dropped, self.table_batch)
        return dict(zip(spanned, self.inner, strict=True))

    def sizes(self, table: Shape, contents: Shape) -> list[int]:
        """Of a window, along each axis of the table."""
        inner = self.inner_axes(table)
        return [contents[inner[k]] if k in inner else 1 for k in range(len(table))]

    def groups(self, table: Shape, contents: Shape, at: int) -> tuple[list[Group], list[Group]]:
        """Those with an axis of the table, which is operand 1, and those that count windows.

        The indices are operand 0, and the contents are `at`.
        """
        batch = dict(zip(self.index_batch, self.table_batch, strict=True))
        shared = [
            [(1, k), (at, inner)]
            for k, inner in self.inner_axes(table).items()
            if k not in self.indexed and table[k] == contents[inner]
        ]
        counting = []
        for k, outer in enumerate(others(len(contents), self.inner)):
            if k in batch:
                shared.append([(1, batch[k]), (at, outer), (0, k)])
            else:
                counting.append([(at, outer), (0, k)])
        return shared, counting


@dataclasses.dataclass(frozen=True)
class Gather(ArrayOp):
    """Of the indices, the table, and a scalar that fills a window that is skipped."""

    windows: Windows
    linear = "cases"

    def __call__(self, result: Value, *arrays: Array) -> Array:
        indices, table, _ = arrays
        numbers = lax.GatherDimensionNumbers(*self.windows.numbers)
        sizes = self.windows.sizes(table.shape, result.shape)
        read = lax.gather(table, indices, numbers, sizes, mode="clip")
        if self.windows.clips:
            return read
        everywhere = jnp.ones(table.shape, bool)
        found = lax.gather(everywhere, indices, numbers, sizes, mode="fill", fill_value=False)
        return jnp.where(found, read, arrays[2])

    def groups(self, result: Value) -> Iterable[Group]:
        shared, counting = self.windows.groups(result.args[1].shape, result.shape, RESULT)
        return shared + counting


@dataclasses.dataclass(frozen=True)
class Scatter(ArrayOp):
    """Of the indices, the table and the contents."""

    windows: Windows
    join: str | None  # an elementwise operation; None overwrites
    linear = "cases"

    def __call__(self, result: Value, *arrays: Array) -> Array:
        indices, table, contents = arrays
        scatter = getattr(lax, f"scatter_{self.join}" if self.join else "scatter")
        numbers = lax.ScatterDimensionNumbers(*self.windows.numbers)
        return scatter(table, indices, contents, numbers, mode=self.windows.mode)  # type: ignore[no-any-return]

    def groups(self, result: Value) -> Iterable[Group]:
        shared, counting = self.windows.groups(result.shape, result.args[2].shape, 2)
        summed = counting if self.join == "add" else []
        return [*([(RESULT, group[0][1]), *group] for group in shared), *summed]


@dataclasses.dataclass(frozen=True)
class Scan:
    """A call whose arguments are the "consts", "carries" and "xs" of its body, in that order.

    The body's outputs, and the call's results, are the "carries" and then the "ys".
    """

    body: Step
    length: int
    reverse: bool

    @property
    def ports(self) -> list[Value]:
        return [port for name in ("consts", "carries", "xs") for port in self.body.inputs[name]]

    @property
    def outputs(self) -> list[Value]:
        return [*self.body.outputs["carries"], *self.body.outputs["ys"]]

    def apart(self, arguments: Sequence[object]) -> tuple[slice, slice, slice]:
        """Where the constants, the carries and the sequences are among the arguments."""
        first = len(self.body.inputs["consts"])
        end = first + len(self.body.inputs["carries"])
        return slice(first), slice(first, end), slice(end, len(arguments))

    def __call__(self, *arrays: Array) -> list[Array]:
        consts, carries, xs = (list(arrays[part]) for part in self.apart(arrays))

        def step(carries: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            known = dict(zip(self.ports, [*consts, *carries, *xs], strict=True))
            results = evaluate(self.outputs, known)
            return results[: len(carries)], results[len(carries) :]

        finals, ys = lax.scan(step, carries, xs, self.length, self.reverse)
        return [*finals, *ys]

    def __str__(self) -> str:
        return f"{self.length} steps of " + str(self.body).replace("\n", "\n    ")


@dataclasses.dataclass(frozen=True, eq=False)
class Foreign:
    """A call of an equation that only XLA can run, for the reason `why`."""

    eqn: JaxprEqn
    why: str
    around: tuple[JaxprEqn, ...]  # the calls that it is in, innermost first

    def __str__(self) -> str:
        line = next(filter(None, map(jaxprs.source, (self.eqn, *self.around))), None)
        return self.why + (f" (at {line})" if line else "")

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return jaxprs.bind(self.eqn, arrays)


def operation_of(value: Value) -> object:
    """Its `ArrayOp`, `Scan` or `Foreign`; None for any other value."""
    is_plain = value.op in OPERATIONS or value.op in ("constant", "port", "result")
    return None if is_plain else value.params[0]


def linearity(value: Value) -> str | None:
    """In which of its operands the value is linear, in the words of `_step.operations.Op`."""
    op, is_exact = operation_of(value), not jnp.issubdtype(value.dtype, jnp.inexact)
    if value.op == "convert_element_type":
        source = value.args[0].dtype
        part = jnp.finfo(source).dtype if jnp.issubdtype(source, jnp.inexact) else None
        return (
            "all" if part is not None and np.can_cast(part, value.dtype) else None
        )  # if it does not round
    if value.op == "div" and is_exact:
        return None
    if isinstance(op, LaxFunction):
        return "all" if op.name in op.LINEAR else None
    if isinstance(op, Reduce | Scatter) and op.join not in (None, "add", "sub"):
        return None
    return op.linear if isinstance(op, ArrayOp) else OPERATIONS[value.op].linear


def evaluate(roots: Sequence[Value], given: Mapping[Value, Array]) -> list[Array]:
    """The roots, by plain JAX operations."""
    known = dict(given)
    for value in ordered(roots, given):
        if value in known:
            continue
        arrays, op = [known[arg] for arg in value.args], operation_of(value)
        if value.op == "constant":
            known[value] = jnp.full(value.shape, value.number, value.dtype)
        elif value.op == "result":
            known[value] = arrays[0][value.params[0]]
        elif isinstance(op, ArrayOp):
            known[value] = op(value, *arrays)
        elif callable(op):
            known[value] = op(*arrays)
        else:
            alike = [jnp.broadcast_to(a, value.shape) for a in arrays]
            known[value] = OPERATIONS[value.op].evaluate(*alike, *value.params)
    return [known[root] for root in roots]
