"""Prints the kernel around a row's step, for the team that an estimate finds fastest.

A team is one thread, or one block of whole warps. It keeps its row's state in registers for all
steps. Constants that a thread reads at the same place in every step are loaded once. What it reads
of the sequences is loaded some steps early, so that no step waits for memory.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxrnn._rows import indices, printer, spelling, tile_kernel
from jaxrnn._rows.axes import TIME, RowScan
from jaxrnn._rows.carries import CarryStorage
from jaxrnn._rows.code import MOST_INSTRUCTIONS, Code, Indices, LazyArray, Line, TooLarge, guarded
from jaxrnn._rows.frame import (
    MOST_SHARED_BYTES,
    SCHEDULERS,
    SECTOR_BYTES,
    Frame,
    Kernel,
    Pointer,
    blocks_at_once,
    registers_of_thread,
)
from jaxrnn._rows.indices import Index
from jaxrnn._rows.reductions import WARP
from jaxrnn._step.step import UnsupportedStep, Value

Sizes = tuple[tuple[str, int], ...]  # how many rows there are along each label
MOST_ARRAYS = 500  # as in native/ffi/gpu_rows.cc
_MOST_LOCAL_BYTES = 4096  # of a team of one
_TEAMS = (1, 32, 64, 128, 256, 512, 1024)
_SPARE_REGISTERS = 40  # those that a step needs in passing
_CACHE_CYCLES, _MEMORY_CYCLES = 40, 900
_CACHE_BYTES = 64 * 1024  # of an array that stays in a multiprocessor's own cache
_LINE_BYTES = 128  # what a cycle moves from that cache; from the next, it moves a sector
# As instructions: a load or a store that no step waits for; and each such cycle of any other load.
_ACCESS, _TRANSFER = 4, 8
_INSTRUCTIONS_PER_TERM = (
    3  # about the least in a large step: a product and the loads of its factors
)
_MOST_AHEAD = 16  # steps
_MOST_UNROLLED = 2000  # instructions, in all the steps that are loaded together


def _transfers(place: Index, dtype: np.dtype, is_large: bool) -> int:
    """The cycles that a warp's load takes, from how far apart its threads read."""
    unit = SECTOR_BYTES if is_large else _LINE_BYTES
    places = [indices.on_lane(place, lane) * dtype.itemsize for lane in range(WARP)]
    first = min(places)
    return len({(own - first) // unit for own in places})


class _Printing:
    """The kernel for one size of team."""

    def __init__(self, row: RowScan, sizes: Mapping[str, int], team: int) -> None:
        self.row, self.frame, self.code = row, Frame(row, sizes), Code(team)
        self.loaded: dict[tuple[Pointer | str, Index], str] = {}
        self.opening = Line("", True)  # of the loop, which must know what the step reads
        self.constants: list[str] = []
        self.early: list[tuple[str, Pointer, Index]] = []
        self.constant_words = self.early_words = self.state_words = 0
        self.registers = registers_of_thread(team) - _SPARE_REGISTERS

    def _reader(self, pointer: Pointer, port: Value, is_constant: bool) -> LazyArray:
        code, dtype, is_sequence = self.code, port.dtype, TIME in pointer.layout
        is_large = math.prod(port.shape) * dtype.itemsize >= _CACHE_BYTES

        def at(index: Indices) -> str:
            place = indices.clamped(*pointer.offset(index, port))
            key, text = (pointer.name, place), pointer.element(place, "t")
            free = self.registers - self.state_words - self.constant_words - 2 * self.early_words
            if key not in self.loaded and indices.ready(place) is None and free > 0:
                if is_sequence:
                    self.early.append((name := code.name("x"), pointer, place))
                    self.loaded[key] = spelling.widened(f"{name}[turn]", dtype)
                    self.early_words += spelling.words(dtype)
                    code.count(_ACCESS)
                elif is_constant and free > self.registers // 4:
                    name = self.loaded[key] = code.name("c")
                    text = spelling.widened(text, dtype)
                    self.constants.append(f"const {spelling.TYPES[dtype]} {name} = {text};")
                    self.constant_words += spelling.words(dtype)
            if key in self.loaded:
                return self.loaded[key]
            ready = code.when(place) + (_MEMORY_CYCLES if is_sequence else _CACHE_CYCLES)
            name = code.let(dtype, spelling.widened(text, dtype), ready, _ACCESS)
            code.executed += _TRANSFER * _transfers(place, dtype, is_large) - _ACCESS
            return name

        return LazyArray(port.shape, dtype, at, cost=2 * is_sequence)

    def _write(self, pointer: Pointer, array: LazyArray) -> None:
        code, lacking = self.code, self.frame.is_first_copy(pointer)

        def write(index: Indices, conditions: list[str]) -> None:
            element = pointer.element(pointer.offset(index, array)[0], "t")
            statement = f"{element} = {spelling.narrowed(array.at(index), array.dtype)};"
            code.emit(guarded([*lacking, *conditions], statement), _ACCESS)

        code.for_own(array.shape, write)

    def _steps(self) -> tuple[int, float]:
        """Prints the loop. Returns the cycles that a step waits, and its instructions."""
        code, scan, written = self.code, self.row.scan, self.frame.written
        consts, carries, _ = scan.apart(scan.ports)
        given = [
            self._reader(pointer, port, k < consts.stop)
            for k, (pointer, port) in enumerate(zip(self.frame.pointers, scan.ports, strict=False))
        ]
        state = CarryStorage(code, scan, given[carries])
        self.state_words, finals = state.words, len(state.first)
        if state.words > self.registers:
            raise TooLarge(f"a state of {sum(a.size for a in state.first):,} numbers for each row")
        ys = [k for k in written if k >= finals]
        start, executed = code.latest, code.executed
        with state.loop(self.opening, 1) as given[carries]:
            roots = [scan.outputs[k] for k in (*range(finals), *ys)]
            results = printer.run(code, roots, dict(zip(scan.ports, given, strict=True)))
            for k, y in zip(ys, results[finals:], strict=True):
                self._write(written[k], y)
            state.write(results[:finals])
        code.emit("}")
        step = code.latest - start, code.executed - executed
        for k, final in enumerate(state.read()):
            if k in written:
                self._write(written[k], final)
        return step

    def _opening(self, ahead: int) -> list[str]:
        """Of the loop over steps, in which each turn of an outer loop loads for its next."""
        length = self.row.scan.length
        turns = ["#pragma unroll", f"for (int turn = 0; turn < {ahead}; ++turn)"]

        def load(first: str) -> list[str]:
            done = f"op_min<int64_t>({first} + turn, {length - 1})"
            loads = [f"  next_{x}[turn] = {p.element(at, 't')};" for x, p, at in self.early]
            return [
                turns[0],
                turns[1] + " {",
                f"  const int64_t t = {self.frame.time(done)};",
                *loads,
                "}",
            ]

        arrays = [(x, spelling.in_memory(pointer.dtype)) for x, pointer, _ in self.early]
        return [
            *(f"{kind} {x}[{ahead}], next_{x}[{ahead}];" for x, kind in arrays),
            *load("0"),
            "#pragma unroll 1",
            f"for (int64_t first = 0; first < {length}; first += {ahead}) {{",
            turns[0],
            f"{turns[1]} {{ {' '.join(f'{x}[turn] = next_{x}[turn];' for x, _ in arrays)} }}",
            *load(f"first + {ahead}"),
            turns[0],
            turns[1] + " {",
            *[f"  if (first + turn >= {length}) break;"] * (length % ahead > 0),
            f"  const int64_t t = {self.frame.time('(first + turn)')};",
        ]

    @property
    def _kept_words(self) -> int:
        return self.state_words + self.constant_words + self.code.inner_words

    def _ahead(self, waits: int, instructions: float) -> int:
        """How many steps are loaded at once: enough to outlast the wait for memory, if they fit."""
        limits = (
            -(-_MEMORY_CYCLES // max(waits // 2 + instructions, 1)),
            (self.registers - self._kept_words) // max(2 * self.early_words, 1),
            _MOST_UNROLLED // max(self.code.printed, 1),
            _MOST_AHEAD if self.early else 1,
            self.row.scan.length,
        )
        return 1 << max(int(min(limits)), 1).bit_length() - 1

    def _cycles(
        self, waits: int, instructions: float, ahead: int, threads: int, queue: int
    ) -> float:
        """Of one step of the `queue` of blocks that each multiprocessor has.

        Blocks that fit it together wait at the same time, and warps take turns at a scheduler.
        """
        registers = _SPARE_REGISTERS + self._kept_words + 2 * ahead * self.early_words
        shared = self.code.memory_bytes * (self.code.team > 1)
        at_once = blocks_at_once(threads, registers, shared)
        waves, warps = -(-queue // at_once), -(-queue * threads // (WARP * SCHEDULERS))
        spills = max(self._kept_words / self.registers, 1) ** 2
        loading = waves * _MEMORY_CYCLES / ahead * bool(self.early)
        return max(waves * waits + warps * instructions * spills, loading)

    def kernel(self, multiprocessors: int) -> Kernel:
        code, length, rows = self.code, self.row.scan.length, self.frame.rows
        waits, instructions = self._steps()
        if code.memory_bytes > (MOST_SHARED_BYTES if code.team > 1 else _MOST_LOCAL_BYTES):
            raise TooLarge(f"more than {MOST_SHARED_BYTES // 1024} KB of shared memory")
        threads = code.team if code.team > 1 else WARP * (4 if rows > 1024 * multiprocessors else 1)
        blocks = -(-rows * code.team // threads)
        ahead = self._ahead(waits, instructions)
        cycles = self._cycles(waits, instructions, ahead, threads, -(-blocks // multiprocessors))
        self.opening.text = "\n  ".join(self._opening(ahead))
        body = [*code.declarations(), *self.constants, *code.scopes[0].text()]
        source = self.frame.source(body, code.team, threads)
        wasted = self.frame.wasted_sectors() if code.team > 1 else 0
        return Kernel(source, code.team, blocks, threads, length * cycles, wasted)


def teams(row: RowScan) -> Sequence[int]:
    """Those that are worth printing: none leaves most threads idle, or has too much for each."""
    states = (math.prod(v.shape) for v in row.scan.body.inputs["carries"])
    fitting = -(-max(states, default=1) // WARP) * WARP  # gives each thread one number of the state
    sizes = sorted({*_TEAMS, min(fitting, _TEAMS[-1])})
    busy = [team for team in sizes if team < 2 * max(row.work) or team == WARP < 8 * max(row.work)]
    most = MOST_INSTRUCTIONS // _INSTRUCTIONS_PER_TERM
    return [team for team in busy if sum(row.work) <= team * most] or busy[-3:]


def _kernels(
    row: RowScan, sizes: Sizes, multiprocessors: int, tried: Iterable[int]
) -> Iterator[Kernel]:
    """For each of these teams that can run the step. Raises `UnsupportedStep` if none can."""
    if len(row.arrays) > MOST_ARRAYS:
        raise UnsupportedStep(f"it reads and writes more than {MOST_ARRAYS} arrays, the limit")
    if row.matrix:
        yield tile_kernel.fastest(Frame(row, dict(sizes)), multiprocessors)
        return
    needs, has_any = {}, False
    for team in tried:
        try:
            yield _Printing(row, dict(sizes), team).kernel(multiprocessors)
            has_any = True
        except TooLarge as error:
            needs[team] = error
    if not has_any:
        raise UnsupportedStep(
            f"its step needs {needs[max(needs)]}, which is past what one block of a GPU has"
        )


def check(row: RowScan, sizes: Sizes) -> None:
    """Raises `UnsupportedStep` if no team can run the step. A large team has the shortest text."""
    next(_kernels(row, sizes, 1, reversed(teams(row))))


@functools.lru_cache(maxsize=64)
def fastest(row: RowScan, sizes: Sizes, multiprocessors: int) -> Kernel:
    """Raises `UnsupportedStep` if no team can run the step."""
    kernels: list[Kernel] = []
    for kernel in _kernels(row, sizes, multiprocessors, teams(row)):
        if kernels and kernels[-1].team > 1 and kernel.cycles > 1.1 * kernels[-1].cycles:
            break  # and a larger team would be slower still
        kernels.append(kernel)
    return min(kernels, key=lambda kernel: kernel.cycles)
