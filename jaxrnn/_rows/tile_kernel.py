"""Prints the kernel of a scan over chunks, whose threads each hold a tile of a matrix state.

`axes` rewrites the scan for one thread, just as it does for one row, and `printer` prints that as
for a team of one. This module adds all that the threads of a block do together. For each chunk:

1. They put the chunk's vectors, which they loaded during the last chunk, in shared memory.
2. Each runs the steps on its own tile. A sum that a step reads is joined by shuffles at once.
3. A sum that is only written is joined within each warp, and waits in shared memory. After some
   steps, the warps' parts are added in a fixed order, and written.
"""

import dataclasses
import functools
import heapq
import math
import operator
from collections.abc import Mapping, Sequence

import numpy as np
from jax import Array

from jaxrnn._rows import axes, indices, printer, spelling, tiles
from jaxrnn._rows.arrays import ArrayOp, LaxFunction, Scan
from jaxrnn._rows.axes import Dimensions
from jaxrnn._rows.carries import CarryStorage
from jaxrnn._rows.code import Code, Indices, LazyArray, Line, TooLarge, guarded
from jaxrnn._rows.frame import MOST_SHARED_BYTES, Frame, Kernel, Pointer
from jaxrnn._rows.indices import Index
from jaxrnn._rows.tiles import Tiling, Workload
from jaxrnn._step.step import UnsupportedStep, Value, cast

_RUN, _RUN_BYTES = 4, 16  # the most neighbouring numbers that a thread holds, and loads at once
_MOST_TRIED = 4  # tilings
_BARRIER = "__syncthreads();"


@dataclasses.dataclass(frozen=True)
class Across(ArrayOp):
    """Joins the numbers of the threads that lie along these axes of the matrix."""

    join: str
    along: tuple[int, ...]

    def __call__(self, result: Value, *arrays: Array) -> Array:
        raise NotImplementedError("only a kernel has threads")


class _OneThread(axes.OnePart):
    """Rewrites a block's scan for one thread. Its parts of sums are in float32 at the least."""

    def __init__(self, workload: Workload, tiling: Tiling) -> None:
        sides, self.workload = workload.sides, workload
        within = {d: axes.size_of(d) // n for d, n in zip(sides, tiling.threads, strict=True)}
        runs = {d: math.gcd(n, _RUN) for d, n in within.items()}
        super().__init__(
            workload.dimensions, dict(zip(sides, workload.shares, strict=True)), within, runs
        )

    def dtype(self, value: Value) -> np.dtype:
        is_part = self.shares(value) or self.workload.totalled(value)
        return spelling.held(value.dtype) if is_part else value.dtype

    def finished(self, value: Value, own: Value) -> Value:
        if own.op == "exp" and spelling.held(own.dtype) == np.float32:
            return LaxFunction("quick_exp").of(own.args, own.dtype, own.shape)
        if not (along := self.workload.totalled(value)):
            return own
        join = value.params[0].join if value.op == "reduce" else "add"
        total = Across(join, tuple(along)).of([own], own.dtype, own.shape)
        return total if self.shares(value) else cast(total, value.dtype)


class _TilePrinting:
    def __init__(self, frame: Frame, workload: Workload, tiling: Tiling) -> None:
        self.frame, self.workload, self.tiling, self.code = frame, workload, tiling, Code(1)
        self.one = _OneThread(workload, tiling)
        self.scan = self.one.scan(frame.row.scan)
        self.code.rules = {"across": self._across, "scan": self._inner_scan}
        self.lane = indices.variable("lane", 0, tiling.team - 1, None)
        self.places = [self._number(operator.add(*self._bits([side]))) for side in (0, 1)]
        self.shared_bytes = 0
        self.before: list[str] = []  # the loop over chunks
        self.loads: list[str] = []  # of the next chunk
        self.arrivals: list[str] = []  # of what those loaded
        # The outputs of inner scans that go straight to a result.
        self.outlets: dict[Value, dict[int, tuple[Pointer, Value]]] = {}

    # Threads, and the elements that they hold.

    def _bits(self, along: Sequence[int]) -> tuple[list[int], list[int]]:
        return tiles.lane_bits(self.tiling.threads, self.tiling.near, along)

    def _number(self, bits: Sequence[int]) -> Index:
        """What these neighbouring bits of the thread's number count."""
        most = 2 ** len(bits) - 1
        return indices.variable(f"(lane >> {min(bits, default=0)} & {most})", 0, most, None)

    def _in_block(self, like: Value, index: Indices) -> Indices:
        """Where the thread's element lies in the block's array `like`."""
        found = list(index)
        for k, dimension in enumerate(self.workload.dimensions.of(like)):
            if dimension in self.workload.sides:
                side, run = self.workload.sides.index(dimension), self.one.runs[dimension]
                skipped = index[k] // run * (run * (self.tiling.threads[side] - 1))
                found[k] = index[k] + skipped + self.places[side] * run
        return tuple(found)

    def _is_first_copy(self, like: Value, but: Sequence[int] = ()) -> list[str]:
        """Threads along an axis that an array lacks all hold the same elements. One writes them."""
        own = (*self.workload.extent(like).sides, *but)
        first = [f"{p} == 0" for side, p in enumerate(self.places) if side not in own and p != 0]
        return first + (indices.inside(self.lane, math.prod(self.tiling.threads)) or [])

    def _run(self, pointer: Pointer, like: Value) -> int:
        """How many numbers of a saved state a thread moves at once. XLA aligns its own arrays."""
        states = self.frame.row.scan.body.inputs["carries"]
        if not self.workload.is_matrix(like) or all(s.shape != like.shape for s in states):
            return 1
        last = self.workload.dimensions.of(like)[-1]
        is_last = isinstance(pointer.layout[-1], int) and last in self.workload.sides
        return min(self.one.runs[last], _RUN_BYTES // like.dtype.itemsize) if is_last else 1

    def _shared(self, dtype: np.dtype, size: int) -> str:
        name = self.code.name("m")
        self.before.append(f"__shared__ __align__(16) {spelling.TYPES[dtype]} {name}[{size}];")
        self.shared_bytes += -(-size * spelling.words(dtype) // 4) * 16
        return name

    def _in_turns(self, size: int) -> list[tuple[Index, list[str]]]:
        """The elements of a block's array that this thread copies, and the conditions for each."""
        flats = (self.lane + first for first in range(0, size, self.tiling.team))
        return [(flat, indices.inside(flat, size) or []) for flat in flats]

    # Inputs.

    def _held(self, pointer: Pointer, like: Value) -> LazyArray:
        """A constant or a first state. If threads hold shares of it, all is the first one's."""
        code, shape, held = self.code, self.one.shape(like), {}
        is_first = [f"{self.places[side]} == 0" for side in self.workload.shared_along(like)]
        zero = spelling.literal(0, like.dtype)
        for flat in code.own(math.prod(shape)):
            place = pointer.offset(self._in_block(like, indices.unravel(flat, shape)), like)[0]
            text = spelling.widened(pointer.element(place, "t"), like.dtype)
            held[flat] = code.select(is_first, like.dtype, code.let(like.dtype, text, 0), zero)
        return code.holding(shape, like.dtype, held)

    def _matrix(self, pointer: Pointer, like: Value) -> LazyArray:
        """A saved state, of which each thread loads its own tile one chunk early."""
        shape, run, name = self.one.shape(like), self._run(pointer, like), self.code.name("x")
        kind, count = f"Run<{spelling.in_memory(like.dtype)}, {run}>", math.prod(shape) // run
        self.before.append(f"{kind} {name}[{count}], next_{name}[{count}];")
        for k in range(count):
            place = pointer.offset(self._in_block(like, indices.unravel(k * run, shape)), like)[0]
            self.loads.append(
                f"next_{name}[{k}] = load_run<{run}>(&{pointer.element(place, 't')});"
            )
            self.arrivals.append(f"{name}[{k}] = next_{name}[{k}];")

        def at(index: Indices) -> str:
            flat = indices.clamped(indices.ravel(index, shape), count * run - 1)
            return spelling.widened(
                f"{name}[{flat // run}].of[{flat - flat // run * run}]", like.dtype
            )

        return LazyArray(shape, like.dtype, at)

    def _staged(self, pointer: Pointer, like: Value) -> LazyArray:
        """A chunk's vectors, of which the block loads each element once."""
        code, size = self.code, math.prod(like.shape)
        memory = self._shared(like.dtype, size)
        for flat, conditions in self._in_turns(size):
            name, index = (
                code.name("x"),
                indices.unravel(indices.clamped(flat, size - 1), like.shape),
            )
            self.before.append(f"{spelling.in_memory(like.dtype)} {name};")
            element = pointer.element(pointer.offset(index, like)[0], "t")
            self.loads.append(f"{name} = load_run<1>(&{element}).of[0];")
            number = spelling.widened(name, like.dtype)
            self.arrivals.append(guarded(conditions, f"{memory}[{flat}] = {number};"))
            code.count(4)

        def at(index: Indices) -> str:
            place = indices.clamped(
                indices.ravel(self._in_block(like, index), like.shape), size - 1
            )
            return code.let(like.dtype, f"{memory}[{place}]", 0)

        return LazyArray(self.one.shape(like), like.dtype, at)

    # Sums across threads.

    def _exchanged(self, join: str, dtype: np.dtype, own: str, sent: str, bit: int) -> str:
        other = self.code.let(dtype, f"shuffled({sent}, {1 << bit})", 0)
        return self.code.call(join, dtype, own, other, rounds=False)

    def _total(self, array: LazyArray, join: str, along: Sequence[int]) -> LazyArray:
        """Every thread gets the same bits."""
        code, dtype, (within, beyond) = self.code, array.dtype, self._bits(along)
        held = code.elements(array)
        for bit in within:
            held = {flat: self._exchanged(join, dtype, n, n, bit) for flat, n in held.items()}
        if beyond:
            # Two halves take turns, so a thread one barrier ahead overwrites nothing in use.
            team, half = self.tiling.team, code.name("h")
            memory = self._shared(dtype, 2 * len(held) * team)
            self.before.append(f"int {half} = 0;")
            code.emit(f"{half} = {len(held) * team} - {half};")
            for flat, number in held.items():
                code.emit(f"{memory}[{half} + {self.lane + flat * team}] = {number};", 1)
            code.emit(_BARRIER)
            first = self.lane - self._number(beyond) * (1 << beyond[0])
            for flat in held:
                places = (first + flat * team + (k << beyond[0]) for k in range(2 ** len(beyond)))
                held[flat] = self._joined(join, dtype, [f"{memory}[{half} + {p}]" for p in places])
        return code.holding(array.shape, dtype, held)

    def _joined(self, join: str, dtype: np.dtype, elements: Sequence[str]) -> str:
        numbers = (self.code.let(dtype, element, 0) for element in elements)
        return functools.reduce(
            functools.partial(self.code.call, join, dtype, rounds=False), numbers
        )

    def _across(self, code: Code, value: Value, x: LazyArray) -> LazyArray:
        return self._total(x, value.params[0].join, value.params[0].along)

    def _scattered(
        self, array: LazyArray, bits: Sequence[int]
    ) -> tuple[dict[Index, str], list[str]]:
        """Sums over lanes, of which each lane gets only some; and the conditions to write those.

        At each shuffle a lane sends half of its numbers, and adds to the other half. So 8 sums over
        8 lanes take 4 + 2 + 1 shuffles, and not 24.
        """
        code, dtype = self.code, array.dtype
        numbers, conditions = list(code.elements(array).values()), []
        first: Index = 0
        for bit in bits:
            is_upper, half = self._number([bit]), len(numbers) // 2
            if len(numbers) % 2:
                numbers = [self._exchanged("add", dtype, n, n, bit) for n in numbers]
                conditions.append(f"{is_upper} == 0")
                continue
            chosen = functools.partial(code.select, [str(is_upper)], dtype)
            pairs = zip(numbers[:half], numbers[half:], strict=True)
            numbers = [
                self._exchanged("add", dtype, chosen(b, a), chosen(a, b), bit) for a, b in pairs
            ]
            first += is_upper * half
        return {first + k: number for k, number in enumerate(numbers)}, conditions

    # Outputs.

    def _write(
        self, pointer: Pointer, like: Value, array: LazyArray, is_saved: bool = False
    ) -> None:
        """Each thread writes its own elements."""
        array = self._total(array, "add", self.workload.shared_along(like))
        run = self._run(pointer, like) if is_saved else 1
        kind, numbers = spelling.in_memory(like.dtype), list(self.code.elements(array).values())
        conditions = [*self.frame.is_first_copy(pointer), *self._is_first_copy(like)]
        for flat in range(0, array.size, run):
            index = self._in_block(like, indices.unravel(flat, array.shape))
            element = pointer.element(pointer.offset(index, like)[0], "t")
            some = ", ".join(spelling.narrowed(n, like.dtype) for n in numbers[flat : flat + run])
            statement = f"store_run(&{element}, Run<{kind}, {run}>{{{{{some}}}}});"
            self.code.emit(guarded(conditions, statement), 1)

    def _drain(
        self,
        outlets: Mapping[int, tuple[Pointer, Value]],
        reverse: bool,
        time: Index,
        ys: Mapping[int, LazyArray],
    ) -> None:
        """Takes the outputs of one step, and writes those of several at the end of their last."""
        code, length = self.code, next(iter(outlets.values()))[1].shape[0]
        steps = math.gcd(self.tiling.flushed, length)
        first, waiting = time // steps * steps, []
        for k, (pointer, like) in outlets.items():
            along, array = self.workload.shared_along(like), ys[k]
            (within, beyond), shape = self._bits(along), (steps, *like.shape[1:])
            memory = self._shared(array.dtype, math.prod(shape) << len(beyond))
            held, conditions = self._scattered(array, within)
            for flat, number in held.items():
                index = self._in_block(like, (time - first, *indices.unravel(flat, array.shape)))
                place = indices.ravel(index, shape) + self._number(beyond) * math.prod(shape)
                is_writer = [*conditions, *self._is_first_copy(like, along)]
                code.emit(guarded(is_writer, f"{memory}[{place}] = {number};"), 1)
            waiting.append((pointer, like, memory, shape, 1 << len(beyond)))
        opening = Line(f"if ({time - first} == {0 if reverse else steps - 1}) {{", True)
        with code.repeated(opening, 1, []):
            code.emit(_BARRIER)
            for pointer, like, memory, shape, parts in waiting:
                for flat, conditions in self._in_turns(size := math.prod(shape)):
                    flat = indices.clamped(flat, size - 1)
                    elements = [f"{memory}[{flat + part * size}]" for part in range(parts)]
                    total = self._joined("add", spelling.held(like.dtype), elements)
                    step, *rest = indices.unravel(flat, shape)
                    element = pointer.element(pointer.offset((first + step, *rest), like)[0], "t")
                    statement = f"{element} = {spelling.narrowed(total, like.dtype)};"
                    code.emit(
                        guarded([*self.frame.is_first_copy(pointer), *conditions], statement), 1
                    )
            if steps < length:
                code.emit(_BARRIER)

    def _inner_scan(self, code: Code, value: Value, *operands: LazyArray) -> list[LazyArray]:
        scan: Scan = value.params[0]
        outlets = self.outlets.get(value, {})
        drain = functools.partial(self._drain, outlets, scan.reverse) if outlets else None
        unrolled = scan.length if self.tiling.is_unrolled else 1
        return printer.inner_scan(code, scan, operands, unrolled, drain)

    # The loop over chunks.

    def _is_drained(self, k: int) -> bool:
        """Whether result k is only the vectors that an inner scan writes at each step."""
        y, like = self.scan.outputs[k], self.frame.row.scan.outputs[k]
        is_only = self.scan.outputs.count(y) == 1
        return tiles.is_stacked(y) and is_only and not self.workload.is_matrix(like)

    def _chunk(self, state: CarryStorage, ports: Mapping[Value, LazyArray]) -> None:
        outputs, likes = self.scan.outputs, self.frame.row.scan.outputs
        written, count = self.frame.written, len(state.first)
        drained, computed = [], []
        for k in (k for k in written if k >= count):
            if self._is_drained(k):
                inner, position = outputs[k].args[0], outputs[k].params[0]
                self.outlets.setdefault(inner, {})[position] = written[k], likes[k]
                drained.append(k)
            elif outputs[k] in ports:  # a state is saved at once, which frees its registers
                self._write(written[k], likes[k], ports[outputs[k]], is_saved=True)
            else:
                computed.append(k)
        roots = [outputs[k] for k in (*range(count), *computed, *drained)]
        results = printer.run(self.code, roots, ports)
        for k, array in zip(computed, results[count:], strict=False):
            self._write(written[k], likes[k], array)
        state.write(results[:count])
        self.code.emit(_BARRIER)

    def _chunks(self) -> None:
        block, written = self.frame.row.scan, self.frame.written
        _, carries, xs = block.apart(block.ports)
        pairs = list(zip(self.frame.pointers, block.ports, strict=False))
        given = [self._held(*pair) for pair in pairs[: xs.start]]
        for pointer, x in pairs[xs]:
            given.append((self._matrix if self.workload.is_matrix(x) else self._staged)(pointer, x))
        numbers = list(map(self._as_array, self.places))
        state = CarryStorage(self.code, self.scan, given[carries])
        with state.loop(opening := Line("", True), 1) as given[carries]:
            self._chunk(state, dict(zip(self.scan.ports, [*numbers, *given], strict=True)))
        opening.text = "\n  ".join(self._opening())
        for k, final in enumerate(state.read()):
            if k in written:
                self._write(written[k], block.ports[carries][k], final)

    def _as_array(self, place: Index) -> LazyArray:
        number = printer.integer(self.code, place, axes.ROW_NUMBER)
        return LazyArray((), axes.ROW_NUMBER, lambda _: number)

    def _opening(self) -> list[str]:
        length = self.scan.length

        def load(done: str) -> list[str]:
            lines = [f"const int64_t t = {self.frame.time(done)};", *self.loads]
            return ["{", *(f"  {line}" for line in lines), "}"]

        # Were these after the barrier, the compiler would put them off until late in the chunk.
        ahead = load(f"op_min<int64_t>(done + 1, {length - 1})")
        body = [*self.arrivals, *ahead, _BARRIER, f"const int64_t t = {self.frame.time('done')};"]
        loop = ["#pragma unroll 1", f"for (int64_t done = 0; done < {length}; ++done) {{"]
        return [*load("0"), *loop, *(f"  {line}" for line in body)]

    def kernel(self) -> Kernel:
        self._chunks()
        if self.shared_bytes > MOST_SHARED_BYTES:
            raise TooLarge(f"more than {MOST_SHARED_BYTES // 1024} KB of shared memory")
        code, team = self.code, self.tiling.team
        body = [*self.before, *code.declarations(), *code.scopes[0].text()]
        source = self.frame.source(body, team, team, self.tiling.at_once)
        return Kernel(source, team, self.frame.rows, team, self.scan.length * self.tiling.cycles)


def fastest(frame: Frame, multiprocessors: int) -> Kernel:
    """Raises `UnsupportedStep` if no tiling can run the step."""
    row = frame.row
    assert row.matrix
    dimensions = Dimensions(row.scan)
    sides = row.matrix.sides(dimensions)
    workload = Workload(dimensions, sides, ())
    block = axes.size_of(sides[0]), axes.size_of(sides[1])
    needs: object = "threads that divide its matrix evenly"
    tilings = workload.tilings(block, frame.rows, multiprocessors)
    for tiling in heapq.nsmallest(_MOST_TRIED, tilings, key=lambda tiling: tiling.cycles):
        try:
            return _TilePrinting(frame, workload, tiling).kernel()
        except TooLarge as error:
            needs = error
    raise UnsupportedStep(f"its step needs {needs}, which is past what one block of a GPU has")
