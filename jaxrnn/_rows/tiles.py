"""Divides a matrix state among blocks and threads, by an estimate of the time.

Example: a state of 64 × 64, whose columns never meet. Two blocks may each take 32 columns, as rows
of their own. The 128 threads of such a block may form a grid of 16 × 8, in which each holds a tile
of 4 × 4. A thread then reads only 4 elements of each vector, and a sum along an axis joins 16 or 8
threads.

The scan is one over chunks, whose body holds the scans over their steps: see `matrices`.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxrnn._rows import axes, spelling
from jaxrnn._rows.arrays import Scan, operation_of
from jaxrnn._rows.axes import Axis, Dimensions, Matrix, Rows
from jaxrnn._rows.frame import (
    MOST_REGISTERS,
    MOST_SHARED_BYTES,
    SCHEDULERS,
    blocks_at_once,
    registers_of_thread,
)
from jaxrnn._rows.reductions import WARP
from jaxrnn._step.step import UnsupportedStep, Value

Pair = tuple[int, int]  # a number for each axis of the matrix
_LEAST_MATRIX = 64  # numbers
_MOST_WORK = 4  # of an operation, for each number of the state
_MOST_THREADS, _MOST_OWN = 512, 64  # of a block; and the numbers of the matrix in each
_LEAST_THREADS = 16  # that hold a tile. The rest of their warp only helps to load and store.
_SPARE_REGISTERS = 48
_BYTES_PER_CYCLE = 16  # between memory and each multiprocessor
_CHUNK_CYCLES, _BARRIER_CYCLES, _SHUFFLE_CYCLES = 300, 80, 28  # that a block waits


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How the threads of a block hold its matrix."""

    threads: Pair
    near: int  # the axis along which neighbouring threads lie, so that its sums stay in a warp
    flushed: int  # the most steps whose outputs wait together in shared memory
    is_unrolled: bool  # so that the states of a chunk stay in registers
    at_once: int  # blocks on a multiprocessor
    cycles: float  # of a chunk

    @property
    def team(self) -> int:
        return max(math.prod(self.threads), WARP)


def lane_bits(threads: Pair, near: int, along: Sequence[int]) -> tuple[list[int], list[int]]:
    """The bits of a thread's number that count along these axes: within a warp, and beyond it."""
    low, high = (threads[axis].bit_length() - 1 for axis in (near, 1 - near))
    bits = [k for k in range(low + high) if (near if k < low else 1 - near) in along]
    return [k for k in bits if 1 << k < WARP], [k for k in bits if 1 << k >= WARP]


def is_stacked(value: Value) -> bool:
    """Whether it is what an inner scan writes at each of its steps."""
    if value.op != "result":
        return False
    return bool(value.params[0] >= len(value.args[0].params[0].body.inputs["carries"]))


def thread_shares(dimensions: Dimensions, dimension: Axis) -> set[Value]:
    """The values of which each thread along the dimension keeps a share, as rows do in `axes`.

    Any other sum along it is joined across the threads at once.
    """
    sums: list[Value] = []
    found: set[Value] = set()
    for value, _ in dimensions.values:
        is_sum = dimensions.sums(value, dimension)
        if is_sum and (more := dimensions.shared(dimension, [*sums, value])):
            sums, found = [*sums, value], more
    return found


class _Extent(NamedTuple):
    """The size of an array, as the axes of the matrix that it has, and a number for all others."""

    sides: tuple[int, ...]
    others: int

    def of(self, sizes: Sequence[int]) -> int:
        return self.others * math.prod(sizes[side] for side in self.sides)


class Workload:
    """What a chunk does, counted so that any tiling is quickly estimated."""

    def __init__(self, dimensions: Dimensions, sides: Sequence[Axis], rows: Sequence[Axis]) -> None:
        self.dimensions, self.sides, self.rows = dimensions, sides, rows
        scan = dimensions.scan
        self.shares = [thread_shares(dimensions, side) for side in sides]
        inner = [(v, op) for v in scan.body.values if isinstance(op := operation_of(v), Scan)]
        self.steps = max((op.length for _, op in inner), default=1)
        self.instructions: dict[tuple[int, ...], int] = collections.Counter()
        self.totals: list[tuple[_Extent, list[int], int]] = []  # with the axes summed, and repeats
        for value, repeats in dimensions.values:
            if value.op not in (*axes.VIEWS, "result", "scan"):
                extent = self._extent(axes.axes_of_work(value))
                cost = 3 if value.op == "exp" else spelling.cost(value.op, value.dtype)[1]
                self.instructions[extent.sides] += extent.others * repeats * cost
                if along := self.totalled(value):
                    self.totals.append((self.extent(value), along, repeats))
        xs, ys = scan.body.inputs["xs"], scan.body.outputs["ys"]
        self.staged = [
            (self.extent(x), sum(x in v.args for v, _ in inner), spelling.words(x.dtype))
            for x in xs
            if not self.is_matrix(x)
        ]
        self.written = [
            (self.extent(y), self.shared_along(y), spelling.words(y.dtype))
            for y in ys
            if not self.is_matrix(y)
        ]
        self.saved = [self._words(v) for v in (*xs, *ys) if self.is_matrix(v)]
        kept = [*scan.body.inputs["consts"], *scan.body.inputs["carries"]]
        self.kept = [self._words(v) for v in (*kept, *filter(self.is_matrix, xs), *kept[-1:])]
        self.stacks = [self._words(v) for v in scan.body.values if is_stacked(v) and v not in ys]

    def _extent(self, own: Sequence[Axis]) -> _Extent:
        roots = [d for d in map(self.dimensions.root, own) if d not in self.rows]
        others = math.prod(axes.size_of(d) for d in roots if d not in self.sides)
        return _Extent(tuple(k for k, side in enumerate(self.sides) if side in roots), others)

    def extent(self, value: Value) -> _Extent:
        return self._extent(self.dimensions.of(value))

    def _words(self, value: Value) -> _Extent:
        extent = self.extent(value)
        return extent._replace(others=extent.others * spelling.words(value.dtype))

    def is_matrix(self, value: Value) -> bool:
        return len(self.extent(value).sides) == 2

    def shared_along(self, value: Value) -> list[int]:
        return [k for k, shares in enumerate(self.shares) if value in shares]

    def totalled(self, value: Value) -> list[int]:
        """The axes along which threads must join their parts of the value as soon as it is made."""
        reduced = set()
        if value.op in ("dot", "reduce"):
            reduced = {*map(self.dimensions.root, axes.axes_of_work(value))}
            reduced -= {*self.dimensions.of(value)}
        return [k for k, d in enumerate(self.sides) if d in reduced and value not in self.shares[k]]

    def tilings(self, block: Pair, blocks: int, multiprocessors: int) -> Iterator[Tiling]:
        """All that fit, of a matrix of which each of so many blocks holds `block`."""
        powers = ([1 << k for k in range(10) if n % (1 << k) == 0] for n in block)
        for threads in itertools.product(*powers):
            team = math.prod(threads)
            if _LEAST_THREADS <= team <= _MOST_THREADS and math.prod(block) <= team * _MOST_OWN:
                for near in (0, 1)[: 1 + (min(threads) > 1 and team > WARP)]:
                    queue = -(-blocks // multiprocessors)
                    if tiling := self._estimate(block, threads, near, queue):  # type: ignore[arg-type]
                        yield tiling

    def _estimate(self, block: Pair, threads: Pair, near: int, queue: int) -> Tiling | None:
        """Counts a warp's instructions, its turns at shared memory, and the cycles it waits."""
        own = [n // k for n, k in zip(block, threads, strict=True)]
        team = max(math.prod(threads), WARP)
        work: float = sum(_Extent(*item).of(own) for item in self.instructions.items())
        turns, waits, fixed, waiting = 0.0, _CHUNK_CYCLES, 0, 0
        for extent, readers, words in self.staged:
            run = math.gcd(own[extent.sides[0]], 4) if extent.sides else 4
            turns += readers * extent.of(own) / min(run, 2) + 2 * extent.of(block) / team
            work += readers * extent.of(own) / run + 3 * extent.of(block) / team
            fixed += 4 * words * extent.of(block)
        for extent, along, repeats in self.totals:
            within, beyond = map(len, lane_bits(threads, near, along))
            exchanged = extent.of(own) * repeats * (within + (2**beyond + 1) * (beyond > 0))
            work, turns = work + 2 * exchanged, turns + exchanged
            waits += repeats * (within * _SHUFFLE_CYCLES + _BARRIER_CYCLES * (beyond > 0))
            fixed += 8 * team * extent.of(own) * (beyond > 0)
        for extent, along, words in self.written:
            within, beyond = map(len, lane_bits(threads, near, along))
            left = max(extent.of(own) // self.steps, 1)
            for _ in range(within):
                left, cost = (left // 2, 4) if left % 2 == 0 else (left, 2)
                work, turns = work + cost * left * self.steps, turns + left * self.steps
            flushing = left * self.steps + (2**beyond + 1) * extent.of(block) / team
            work, turns = work + 2 * flushing, turns + flushing
            waiting += 4 * words * 2**beyond * -(-extent.of(block) // self.steps)
        room = MOST_SHARED_BYTES - 256 - fixed
        fitting = (n for n in range(self.steps, 0, -1) if self.steps % n == 0)
        if not (flushed := next((n for n in fitting if n * waiting <= room), 0)):
            return None
        waits += 2 * _BARRIER_CYCLES * (self.steps // flushed)

        registers = _SPARE_REGISTERS + sum(extent.of(own) for extent in self.kept)
        stacked, most = sum(extent.of(own) for extent in self.stacks), registers_of_thread(team)
        if is_unrolled := registers + stacked <= most:
            registers += stacked
        else:
            work, turns, waits = work + stacked / 2, turns + 3 * stacked, waits + 200 * self.steps
        work *= max(registers / most, 1) ** 2
        at_once = blocks_at_once(team, min(registers, MOST_REGISTERS), fixed + flushed * waiting)
        warps, waves = queue * team // WARP, -(-queue // at_once)
        busy = max(-(-warps // SCHEDULERS) * work, warps * turns)
        moved = 4 * sum(extent.of(block) for extent in self.saved)
        moved += sum(4 * words * extent.of(block) for extent, _, words in self.written)
        cycles = max(busy, queue * moved / _BYTES_PER_CYCLE) + waves * (waits + work / 2)
        return Tiling(threads, near, flushed, is_unrolled, min(at_once, queue), cycles)


def _matrix(dimensions: Dimensions, separable: Container[Axis]) -> Matrix:
    """The largest carry, and the two of its axes along which the most of the sequences is reused.

    Example: Mamba-2's state is [batch, heads, values, keys]. One input lacks the keys, and two lack
    the heads and the values. If keys and values are the matrix, only the heads read them again.
    """
    scan, values = dimensions.scan, [value for value, _ in dimensions.values]
    carries = scan.body.inputs["carries"]
    if not carries or any(value.op in ("gather", "scatter") for value in values):
        raise UnsupportedStep("its step is more than arithmetic on a matrix")
    state = max(carries, key=lambda carry: math.prod(carry.shape))
    own, sequences = dimensions.of(state), [*scan.body.inputs["xs"], *scan.body.outputs["ys"]]
    lacks = {v: {k for k, d in enumerate(own) if d not in dimensions.of(v)} for v in sequences}

    def size(some: Iterable[int]) -> int:
        return math.prod(state.shape[k] for k in some)

    def cost(pair: Sequence[int]) -> tuple[int, int]:
        """The numbers that a thread holds for each one of the matrix; and those that rows read."""
        whole = size(k for k, d in enumerate(own) if k not in pair and d not in separable)
        read = sum(
            math.prod(v.shape) * size(lacked.difference(pair)) for v, lacked in lacks.items()
        )
        return max(whole, _MOST_WORK), read

    free = (k for k in set().union(*lacks.values()) if size([k]) > 1)
    free = (k for k in free if not dimensions.is_moved(own[k]))
    pairs = [p for p in itertools.combinations(sorted(free), 2) if size(p) >= _LEAST_MATRIX]
    work = (axes.work_of(value) for value in values if value.op in ("dot", "reduce"))
    if not pairs or max(work, default=0) > _MOST_WORK * math.prod(state.shape):
        raise UnsupportedStep("its state is not a matrix that vectors change")
    return Matrix(carries.index(state), min(pairs, key=cost))


class _Splitting:
    """The ways to divide the matrix among blocks."""

    def __init__(self, scan: Scan) -> None:
        self.dimensions = dimensions = Dimensions(scan)
        self.separable = dimensions.separable()
        self.matrix = _matrix(dimensions, self.separable)
        self.sides = self.matrix.sides(dimensions)
        state = dimensions.of(scan.body.inputs["carries"][self.matrix.carry])
        self.rows = [d for d in self.separable if d in state and d not in self.sides]

    def estimates(self, multiprocessors: int) -> list[tuple[float, Pair]]:
        """Each part that a block could take, after the cycles of a chunk. The best comes first."""
        workload, found = Workload(self.dimensions, self.sides, self.rows), []
        sizes = list(map(axes.size_of, self.sides))
        parts = (
            [k for k in range(2, n + 1) if n % k == 0] if side in self.separable else [n]
            for side, n in zip(self.sides, sizes, strict=True)
        )
        for block in itertools.product(*parts):
            counts = [n // k for n, k in zip(sizes, block, strict=True)]
            blocks = math.prod([*counts, *map(axes.size_of, self.rows)])
            cycles = [t.cycles for t in workload.tilings(block, blocks, multiprocessors)]  # type: ignore[arg-type]
            # Each block writes its share of such an output, which XLA reads again to add them up.
            split = [d for d, n in zip(self.sides, counts, strict=True) if n > 1]
            shares = sum(
                workload.extent(y).of(block) * y.dtype.itemsize
                for y in self.dimensions.scan.body.outputs["ys"]
                if any(y in self.separable[d] for d in split)
            )
            adding = 2 * blocks * shares / (_BYTES_PER_CYCLE * multiprocessors)
            found += [(min(cycles) + adding, block)] if cycles else []
        return sorted(found)  # type: ignore[arg-type]


def find_rows(scan: Scan, multiprocessors: int) -> Rows:
    """As `axes.find_rows`, but a row may hold a part of an axis of the matrix."""
    splitting = _Splitting(scan)
    if not (estimates := splitting.estimates(multiprocessors)):
        raise UnsupportedStep("its matrix cannot be divided evenly among the threads of a block")
    parts = zip(splitting.sides, estimates[0][1], strict=True)
    within = {side: n for side, n in parts if n < axes.size_of(side)}
    chosen = {d: splitting.separable[d] for d in (*splitting.rows, *within)}
    return axes.rows_of(splitting.dimensions, chosen, within, splitting.matrix)
