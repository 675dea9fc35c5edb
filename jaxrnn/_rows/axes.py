"""Finds a scan's rows, and gives the step of one of them.

Axes that flow into each other are one *dimension*. In `h' = tanh(h @ w + x)`, the first axes of
`h`, `x` and `h'` are one, and the rest of their axes and both of `w` are another. A dimension can
count rows if nothing moves along it or indexes it, and no array has it twice. So the first can.

A sum over rows need not make them meet. Each row keeps its own *share* of the sum, for as long as
only linear operations read it, and the shares are added after the loop. A term that is added to
such a sum belongs to the first row. That covers the gradient of whatever rows have in common.
Example:

    total' = total + sum(g * h) + 1     becomes, in row r,     total' = total + g * h + (r == 0)
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from jaxrnn._rows import reading
from jaxrnn._rows.arrays import RESULT, ArrayOp, Scan, aligned, linearity, operation_of
from jaxrnn._step.step import Shape, Step, UnsupportedStep, Value, apply, constant, port

TIME = "time"
MOST_STATE = 32_768  # numbers in one row
ROW_NUMBER = np.dtype("int32")
_VIEWS = ("broadcast", "constant", "port", "reshape", "slice")  # which take no work
# For each axis of an array: TIME, the label of a dimension of rows, or the size of any other.
Layout = tuple[str | int, ...]
Axis = tuple[Value, int]  # any axis of a dimension can stand for it


@dataclasses.dataclass(frozen=True)
class RowScan:
    """The scan of one row, and how the arrays of all rows hold its operands and its results.

    Within the scan, an axis that counts rows has one element. A result that is None is not needed.
    """

    scan: Scan
    operands: tuple[Layout, ...]
    results: tuple[Layout | None, ...]

    @property
    def arrays(self) -> list[tuple[Value, Layout]]:
        pairs = zip(
            [*self.scan.ports, *self.scan.outputs], self.operands + self.results, strict=True
        )
        return [(value, layout) for value, layout in pairs if layout is not None]

    @functools.cached_property
    def work(self) -> list[int]:
        """How many numbers each operation works on."""
        inner = (_work(value) for value, _ in _walk(self.scan) if value.op not in _VIEWS)
        return [1, *inner, *(math.prod(value.shape) for value in self.scan.outputs)]

    def sizes(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """How many rows there are along each label, given the shapes of the operands."""
        pairs = (zip(*pair, strict=True) for pair in zip(self.operands, shapes, strict=True))
        sizes = {label: n for axes in pairs for label, n in axes if isinstance(label, str)}
        return {label: sizes[label] for label in sorted(sizes) if label != TIME}

    def shape(self, layout: Layout, sizes: Mapping[str, int]) -> Shape:
        known = {**sizes, TIME: self.scan.length}
        return tuple(known[axis] if isinstance(axis, str) else axis for axis in layout)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A scan as a `RowScan`.

    That has more constants: first, for each label, the rows' numbers. Each of its results has, in
    front or after time, an axis for each label of its `shares`, and so has a carry's first value.
    """

    row: RowScan
    sizes: dict[str, int]
    shares: list[list[str]]


def _walk(scan: Scan, repeats: int = 1) -> Iterator[tuple[Value, int]]:
    """Every value at any depth, and how often one step computes it."""
    for value in dict.fromkeys([*scan.ports, *scan.body.values]):
        yield value, repeats
        if isinstance(inner := operation_of(value), Scan):
            yield from _walk(inner, repeats * inner.length)


def _axes_of_work(value: Value) -> list[Axis]:
    """Those over which the operation loops."""
    own = value.args[0] if value.op == "reduce" else value
    summed = value.params[0].summed[0] if value.op == "dot" else ()
    return [*((own, k) for k in range(len(own.shape))), *((value.args[0], k) for k in summed)]


def _work(value: Value) -> int:
    return math.prod(array.shape[k] for array, k in _axes_of_work(value))


class _Dimensions:
    def __init__(self, scan: Scan) -> None:
        self.scan, self.values = scan, list(_walk(scan))
        self._parents: dict[Axis, Axis] = {}
        self._blocked: list[tuple[Axis, Value]] = []
        self._summed: dict[Value, list[Axis]] = collections.defaultdict(list)
        self._carry(scan)
        for value, _ in self.values:
            self._follow(value)
        for value, _ in self.values:
            counts = collections.Counter(self.of(value))
            self._blocked += [(axis, value) for axis, n in counts.items() if n > 1]
        # For each dimension that cannot count rows, the first operation that prevents it.
        self.blocked = {self.root(axis): value for axis, value in reversed(self._blocked)}

    def root(self, axis: Axis) -> Axis:
        while (parent := self._parents.get(axis)) is not None:
            self._parents[axis] = self._parents.get(parent, parent)
            axis = parent
        return axis

    def of(self, value: Value) -> list[Axis]:
        return [self.root((value, k)) for k in range(len(value.shape))]

    def _join(self, *axes: Axis) -> None:
        roots = list(dict.fromkeys(self.root((v, k)) for v, k in axes if v.shape[k] > 1))
        self._parents.update(dict.fromkeys(roots[1:], roots[0]) if roots else {})

    def _join_all(self, part: Value, whole: Value, by: Value) -> None:
        """`whole` may have a time axis in front."""
        first = len(whole.shape) - len(part.shape)
        self._blocked += [((whole, 0), by)] * first
        for k in range(len(part.shape)):
            self._join((part, k), (whole, first + k))

    def _carry(self, scan: Scan) -> None:
        for old, new in zip(scan.body.inputs["carries"], scan.outputs, strict=False):
            self._join_all(old, new, new)

    def _follow(self, value: Value) -> None:
        op = operation_of(value)
        if isinstance(op, Scan):
            self._carry(op)
            for inner, outer in zip(op.ports, value.args, strict=True):
                self._join_all(inner, outer, value)
        elif value.op == "result":
            self._join_all(value.args[0].params[0].outputs[value.params[0]], value, value.args[0])
        else:
            arrays, every = [*value.args, value], range(len(value.shape))
            groups = list(op.groups(value) if isinstance(op, ArrayOp) else aligned(value, every))
            for group in groups:
                self._join(*((arrays[i], k) for i, k in group))
                if all(i != RESULT for i, _ in group):
                    self._summed[value].append((arrays[group[0][0]], group[0][1]))
            grouped = {member for group in groups for member in group}
            for i in range(RESULT, len(value.args)):
                loose = (k for k in range(len(arrays[i].shape)) if (i, k) not in grouped)
                self._blocked += [((arrays[i], k), value) for k in loose]

    def sums(self, value: Value, dimension: Axis) -> bool:
        return dimension in map(self.root, self._summed.get(value, ()))

    def shared(self, dimension: Axis) -> set[Value] | None:
        """The values of which each row has a share; None if the rows would meet."""
        found: set[Value] = set()
        count = -1
        while count < len(found):
            count = len(found)
            self._spread(self.scan, dimension, found)
        for value, _ in self.values:
            places = [i for i, arg in enumerate(value.args) if arg in found]
            is_linear = not places or value.op in ("result", "scan") or _is_linear(value, places)
            if not is_linear or (value in found and dimension in self.of(value)):
                self.blocked[dimension] = value
                return None
        return found

    def _spread(self, scan: Scan, dimension: Axis, found: set[Value]) -> None:
        for value in scan.body.values:
            if isinstance(inner := operation_of(value), Scan):
                found.update(
                    p for p, arg in zip(inner.ports, value.args, strict=True) if arg in found
                )
                self._spread(inner, dimension, found)
            elif value.op == "result":
                if _holders(value.args[0].params[0])[value.params[0]] in found:
                    found.add(value)
            elif self.sums(value, dimension) or not found.isdisjoint(value.args):
                found.add(value)
        pairs = zip(scan.body.inputs["carries"], scan.outputs, strict=False)
        found.update(old for old, new in pairs if new in found)


def _holders(scan: Scan) -> list[Value]:
    """For each result, the value that says whether it comes in shares."""
    return [*scan.body.inputs["carries"], *scan.body.outputs["ys"]]


def _is_linear(value: Value, places: Sequence[int]) -> bool:
    """In these operands together."""
    rules = {"all": True, "each": len(places) == 1, "first": places == [0], "cases": places[0] > 0}
    return rules.get(linearity(value) or "", False)


def _size(dimension: Axis) -> int:
    return dimension[0].shape[dimension[1]]


def _state(dimensions: _Dimensions, chosen: Collection[Axis]) -> int:
    carries = dimensions.scan.body.inputs["carries"]
    return sum(math.prod(_size(d) for d in dimensions.of(v) if d not in chosen) for v in carries)


def _choose(dimensions: _Dimensions) -> dict[Axis, set[Value]]:
    """The dimensions that will count rows, each with the values of which the rows have shares.

    More rows are smaller rows. But each row computes again all that lacks its dimension, and writes
    its own shares. So a short dimension that a read-out sums over is best kept within the row.
    """
    scan = dimensions.scan
    ends = [*scan.ports, *scan.outputs]
    every = dict.fromkeys(d for value in ends for d in dimensions.of(value) if _size(d) > 1)
    candidates = {d: dimensions.shared(d) for d in every if d not in dimensions.blocked}
    chosen = {d: shared for d, shared in candidates.items() if shared is not None}
    work: dict[tuple[Axis, ...], int] = collections.Counter()
    for value, repeats in dimensions.values:
        if value.op not in _VIEWS:
            work[tuple(map(dimensions.root, _axes_of_work(value)))] += repeats

    def cycles(rows: Collection[Axis]) -> tuple[int, float]:
        """Roughly, of one step on a large card."""
        own = sum(
            n * math.prod(_size(d) for d in axes if d not in rows) for axes, n in work.items()
        )
        written = sum(
            math.prod(value.shape)
            * math.prod(_size(d) for d in rows if value in chosen[d])
            / (scan.length if value.op == "port" else 1)
            for value in _holders(scan)
        )
        excess = max(_state(dimensions, rows) - MOST_STATE, 0)
        return excess, own / 64 + own * math.prod(map(_size, rows)) / 8192 + written / 100

    rows = list(chosen)
    while rows:
        fewer = min(([d for d in rows if d != dropped] for dropped in rows), key=cycles)
        if cycles(fewer) >= cycles(rows):
            break
        rows = fewer
    return {d: chosen[d] for d in rows}


class _OneRow:
    """Rewrites a scan for one row."""

    def __init__(self, dimensions: _Dimensions, chosen: Mapping[Axis, set[Value]]) -> None:
        self.dimensions, self.chosen = dimensions, chosen
        self.labels = {dimension: f"row{k}" for k, dimension in enumerate(chosen)}

    def layout(self, value: Value) -> Layout:
        pairs = zip(self.dimensions.of(value), value.shape, strict=True)
        return tuple(self.labels.get(dimension, n) for dimension, n in pairs)

    def shape(self, value: Value) -> Shape:
        return tuple(n if isinstance(n, int) else 1 for n in self.layout(value))

    def shares(self, value: Value) -> list[Axis]:
        return [dimension for dimension, shared in self.chosen.items() if value in shared]

    def scan(self, scan: Scan) -> Scan:
        numbers = {dimension: port(ROW_NUMBER) for dimension in self.chosen}
        new = {old: port(old.dtype, self.shape(old)) for old in scan.ports}

        def as_share(old: Value, of: Value) -> Value:
            """`old`, as a term of the value `of`."""
            term = new[old]
            for dimension in self.shares(of):
                is_share = old in self.chosen[dimension] or dimension in self.dimensions.of(old)
                if not is_share and term.number != 0:
                    is_first = apply("eq", numbers[dimension], 0)
                    term = apply("select_n", is_first, constant(0, term.dtype), term)
            return term

        for value in scan.body.values:
            if value.op == "port":
                continue
            args, params, shape = [new[arg] for arg in value.args], value.params, self.shape(value)
            if isinstance(inner := operation_of(value), Scan):
                args = [*numbers.values(), *map(as_share, value.args, inner.ports)]
                params = (self.scan(inner),)
            elif value.op != "result" and self.shares(value):
                first = {"all": 0, "cases": 1}.get(linearity(value) or "", len(args))
                args[first:] = (as_share(arg, value) for arg in value.args[first:])
            if (
                value.op == "iota"
                and (along := self.dimensions.of(value)[params[0].axis]) in numbers
            ):
                number = reading.converted(numbers[along], value.dtype)
                new[value] = reading.broadcast(number, (), shape)
            else:
                new[value] = dataclasses.replace(
                    value, args=tuple(args), params=params, shape=shape
                )
        inputs = {name: [new[v] for v in some] for name, some in scan.body.inputs.items()}
        inputs["consts"][:0] = numbers.values()
        outputs = {
            "carries": list(
                map(as_share, scan.body.outputs["carries"], scan.body.inputs["carries"])
            ),
            "ys": [new[y] for y in scan.body.outputs["ys"]],
        }
        return dataclasses.replace(scan, body=Step(inputs, outputs))


def find_rows(scan: Scan) -> Rows:
    dimensions = _Dimensions(scan)
    chosen = _choose(dimensions)
    if (state := _state(dimensions, chosen)) > MOST_STATE:
        raise UnsupportedStep(
            f"{state:,} numbers of its state depend on each other, and a row kernel holds at most "
            f"{MOST_STATE:,}"
        )
    one = _OneRow(dimensions, chosen)
    shares = [[one.labels[d] for d in one.shares(value)] for value in _holders(scan)]
    inputs, count = scan.body.inputs, len(scan.body.inputs["carries"])
    held = [(*own, *one.layout(value)) for own, value in zip(shares, _holders(scan), strict=True)]
    operands = (
        *((label,) for label in one.labels.values()),
        *map(one.layout, inputs["consts"]),
        *held[:count],
        *((TIME, *one.layout(x)) for x in inputs["xs"]),
    )
    results = (*held[:count], *((TIME, *layout) for layout in held[count:]))
    sizes = {label: _size(dimension) for dimension, label in one.labels.items()}
    return Rows(RowScan(one.scan(scan), operands, results), sizes, shares)
