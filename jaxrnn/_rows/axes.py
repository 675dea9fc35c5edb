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
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxrnn._rows import reading
from jaxrnn._rows.arrays import RESULT, ArrayOp, Scan, aligned, linearity, operation_of
from jaxrnn._step.step import Shape, Step, UnsupportedStep, Value, apply, constant, port

TIME = "time"
MOST_STATE = 32_768  # numbers in one row
ROW_NUMBER = np.dtype("int32")
VIEWS = ("broadcast", "constant", "port", "reshape", "slice")  # which take no work
# For each axis of an array: TIME, the label of a dimension of rows, or the size of any other.
# A dimension of which each row holds a part is two axes: a label, and the size of that part.
Layout = tuple[str | int, ...]
Axis = tuple[Value, int]  # any axis of a dimension can stand for it


@dataclasses.dataclass(frozen=True)
class Matrix:
    """The two axes of a carry along which a block's threads hold it in tiles."""

    carry: int
    axes: tuple[int, ...]

    def sides(self, dimensions: "Dimensions") -> list[Axis]:
        own = dimensions.of(dimensions.scan.body.inputs["carries"][self.carry])
        return [own[k] for k in self.axes]


@dataclasses.dataclass(frozen=True)
class RowScan:
    """The scan of one row, and how the arrays of all rows hold its operands and its results.

    Within the scan, an axis that counts rows has one element. A result that is None is not needed.
    """

    scan: Scan
    operands: tuple[Layout, ...]
    results: tuple[Layout | None, ...]
    matrix: Matrix | None = None

    @property
    def arrays(self) -> list[tuple[Value, Layout]]:
        pairs = zip(
            [*self.scan.ports, *self.scan.outputs], self.operands + self.results, strict=True
        )
        return [(value, layout) for value, layout in pairs if layout is not None]

    @functools.cached_property
    def work(self) -> list[int]:
        """How many numbers each operation works on."""
        inner = (work_of(value) for value, _ in _walk(self.scan) if value.op not in VIEWS)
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


def axes_of_work(value: Value) -> list[Axis]:
    """Those over which the operation loops."""
    own = value.args[0] if value.op == "reduce" else value
    summed = value.params[0].summed[0] if value.op == "dot" else ()
    return [*((own, k) for k in range(len(own.shape))), *((value.args[0], k) for k in summed)]


def work_of(value: Value) -> int:
    return math.prod(array.shape[k] for array, k in axes_of_work(value))


class Dimensions:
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
        self.blocked = {self.root(axis) for axis, _ in self._blocked}  # from counting rows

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

    def is_moved(self, dimension: Axis) -> bool:
        """Whether anything but a reduction joins its elements."""
        return any(
            self.root(axis) == dimension and (value.op != "reduce" or value.params[0].join == "mul")
            for axis, value in self._blocked
        )

    def separable(self) -> dict[Axis, set[Value]]:
        """The dimensions that can count rows, each with the values of which rows have shares."""
        ends = [*self.scan.ports, *self.scan.outputs]
        found = {}
        for d in dict.fromkeys(d for value in ends for d in self.of(value) if size_of(d) > 1):
            sums = [value for value in self._summed if self.sums(value, d)]
            if d not in self.blocked and (shared := self.shared(d, sums)) is not None:
                found[d] = shared
        return found

    def shared(self, dimension: Axis, sums: Iterable[Value]) -> set[Value] | None:
        """The values of which each row has a share if it has of these sums; None if rows meet."""
        found = set(sums)
        count = -1
        while count < len(found):
            count = len(found)
            self._spread(self.scan, found)
        for value, _ in self.values:
            places = [i for i, arg in enumerate(value.args) if arg in found]
            is_linear = not places or value.op in ("result", "scan") or _is_linear(value, places)
            if not is_linear or (value in found and dimension in self.of(value)):
                return None
        return found

    def _spread(self, scan: Scan, found: set[Value]) -> None:
        for value in scan.body.values:
            if isinstance(inner := operation_of(value), Scan):
                found.update(
                    p for p, arg in zip(inner.ports, value.args, strict=True) if arg in found
                )
                self._spread(inner, found)
            elif value.op == "result":
                if _holders(value.args[0].params[0])[value.params[0]] in found:
                    found.add(value)
            elif not found.isdisjoint(value.args):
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


def size_of(dimension: Axis) -> int:
    return dimension[0].shape[dimension[1]]


def _state(dimensions: Dimensions, chosen: Collection[Axis]) -> int:
    carries = dimensions.scan.body.inputs["carries"]
    return sum(math.prod(size_of(d) for d in dimensions.of(v) if d not in chosen) for v in carries)


def _choose(dimensions: Dimensions) -> dict[Axis, set[Value]]:
    """The dimensions that will count rows, each with the values of which the rows have shares.

    More rows are smaller rows. But each row computes again all that lacks its dimension, and writes
    its own shares. So a short dimension that a read-out sums over is best kept within the row.
    """
    scan, chosen = dimensions.scan, dimensions.separable()
    work: dict[tuple[Axis, ...], int] = collections.Counter()
    for value, repeats in dimensions.values:
        if value.op not in VIEWS:
            work[tuple(map(dimensions.root, axes_of_work(value)))] += repeats

    def cycles(rows: Collection[Axis]) -> tuple[int, float]:
        """Roughly, of one step on a large card."""
        own = sum(
            n * math.prod(size_of(d) for d in axes if d not in rows) for axes, n in work.items()
        )
        written = sum(
            math.prod(value.shape)
            * math.prod(size_of(d) for d in rows if value in chosen[d])
            / (scan.length if value.op == "port" else 1)
            for value in _holders(scan)
        )
        excess = max(_state(dimensions, rows) - MOST_STATE, 0)
        return excess, own / 64 + own * math.prod(map(size_of, rows)) / 8192 + written / 100

    rows = list(chosen)
    while rows:
        fewer = min(([d for d in rows if d != dropped] for dropped in rows), key=cycles)
        if cycles(fewer) >= cycles(rows):
            break
        rows = fewer
    return {d: chosen[d] for d in rows}


class OnePart:
    """Rewrites a scan for one row, or for one thread of a row.

    That holds one element of each `chosen` dimension, or as many as `within` says. Those lie in
    `runs` of neighbours. Example: if two parts each hold 4 in runs of 2, the first has 0, 1, 4, 5.
    """

    def __init__(
        self,
        dimensions: Dimensions,
        chosen: Mapping[Axis, set[Value]],
        within: Mapping[Axis, int],
        runs: Mapping[Axis, int],
    ) -> None:
        self.dimensions, self.chosen, self.within, self.runs = dimensions, chosen, within, runs
        self.labels = {dimension: f"row{k}" for k, dimension in enumerate(chosen)}

    def layout(self, value: Value) -> Layout:
        layout: list[str | int] = []
        for dimension in self.dimensions.of(value):
            layout.append(self.labels.get(dimension, size_of(dimension)))
            layout += [self.within[dimension]] if dimension in self.within else []
        return tuple(layout)

    def shape(self, value: Value) -> Shape:
        own = self.dimensions.of(value)
        return tuple(self.within.get(d, 1) if d in self.chosen else size_of(d) for d in own)

    def count(self, dimension: Axis) -> int:
        """Of the parts along it."""
        return size_of(dimension) // self.within.get(dimension, 1)

    def dtype(self, value: Value) -> np.dtype:
        return value.dtype

    def finished(self, value: Value, own: Value) -> Value:
        """What the readers of a value get, from what this part computed of it."""
        return own

    def _position(self, iota: Value, dimension: Axis, number: Value) -> Value:
        """Along the whole dimension, of each element that the part of that number holds."""
        shape = self.shape(iota)
        if dimension in self.within:
            run, own = self.runs[dimension], iota.params[0].of([], ROW_NUMBER, shape)
            skipped = apply("mul", apply("div", own, run), run * (self.count(dimension) - 1))
            return reading.converted(own + skipped + apply("mul", number, run), iota.dtype)
        return reading.broadcast(reading.converted(number, iota.dtype), (), shape)

    def shares(self, value: Value) -> list[Axis]:
        return [dimension for dimension, shared in self.chosen.items() if value in shared]

    def scan(self, scan: Scan) -> Scan:
        numbers = {dimension: port(ROW_NUMBER) for dimension in self.chosen}
        new = {old: port(self.dtype(old), self.shape(old)) for old in scan.ports}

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
                new[value] = self._position(value, along, numbers[along])
            else:
                own = Value(value.op, tuple(args), params, self.dtype(value), shape)
                new[value] = self.finished(value, own)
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
    dimensions = Dimensions(scan)
    chosen = _choose(dimensions)
    if (state := _state(dimensions, chosen)) > MOST_STATE:
        raise UnsupportedStep(
            f"{state:,} numbers of its state depend on each other, and a row kernel holds at most "
            f"{MOST_STATE:,}"
        )
    return rows_of(dimensions, chosen, {}, None)


def rows_of(
    dimensions: Dimensions,
    chosen: Mapping[Axis, set[Value]],
    within: Mapping[Axis, int],
    matrix: Matrix | None,
) -> Rows:
    scan, one = dimensions.scan, OnePart(dimensions, chosen, within, within)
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
    sizes = {label: one.count(dimension) for dimension, label in one.labels.items()}
    return Rows(RowScan(one.scan(scan), operands, results, matrix), sizes, shares)
