"""The statements of a row kernel, the memory that they use, and an estimate of their time.

A team of threads runs one row. A `LazyArray` is a function from an index to the name of a number,
which prints whatever statements that takes, so slices, shifts and transposes cost nothing. An array
that is *kept* is computed once: thread `lane` holds elements `lane`, `lane + team`, ... in
registers. Only if some thread then reads another's element is the array also written to shared
memory, with a barrier before that read. Example: `h + x` needs neither, and `h[1:] + x` needs both,
for `h`.

A team of one holds all elements itself, and needs memory only for an index that varies. Every
thread of a team holds the arrays that have one element.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrnn._rows import indices, spelling
from jaxrnn._rows.arrays import Scatter
from jaxrnn._rows.indices import Index
from jaxrnn._step.step import Shape

Indices = tuple[Index, ...]
MOST_INSTRUCTIONS = 12_000  # in a kernel's text. NVRTC takes 5 s for so many, and 16 s for twice.
MOST_HELD = 128  # elements of one array in one thread
_MOST_KEPT = 32  # likewise, if the array could also be computed again
_CROWDED_BYTES = 8192  # of shared memory in one loop, from which arrays take turns in it
_BANKS = 32
_LOAD_CYCLES, _BARRIER_CYCLES = 30, 35


class TooLarge(Exception):
    """A team of this size cannot run the step. The message completes "its step needs ..."."""


@dataclasses.dataclass(eq=False)
class LazyArray:
    shape: Shape
    dtype: np.dtype
    at: Callable[[Indices], str]
    cost: int = 0  # the instructions that computing an element again would take
    depth: int = 0  # of the calls that `at` makes
    factors: Callable[[Indices], Sequence[str]] | None = None  # of a product that a sum may absorb
    update: "Update | None" = None  # of another array, which this one is but for some windows
    is_buffer: bool = False  # a loop's state that stays in memory

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def fitted(self, index: Indices) -> Indices:
        """Where this array is read if it is broadcast: it may be a scalar, or have axes of one."""
        return tuple(0 if n == 1 else i for i, n in zip(index, self.shape, strict=False))


@dataclasses.dataclass(frozen=True)
class Update:
    """A scatter, with its operands."""

    op: Scatter
    starts: LazyArray
    table: LazyArray
    contents: LazyArray

    @property
    def is_of_buffer(self) -> bool:
        return self.table.is_buffer or bool(self.table.update and self.table.update.is_of_buffer)


@dataclasses.dataclass(eq=False)
class Line:
    """A statement of which it is only known later whether it is needed, or what it says."""

    text: str
    is_needed: bool = False
    indent: int = 0


@dataclasses.dataclass(eq=False)
class Memory:
    """An array in shared memory, or in the local memory of a team of one."""

    name: str
    dtype: np.dtype
    strides: list[int]
    size: int
    made: int  # the phase, which is no later than that of the first write
    writes: list[Line] = dataclasses.field(default_factory=list)
    host: "Memory | None" = None  # whose room it takes over
    written: int = 0  # the last phase that does, and likewise:
    last_read: int | None = None
    ready: int = 0  # the cycle

    def element(self, place: Index) -> str:
        """NVRTC 13 takes `m[2 - 2 * j]` for an element from `m[2]` on, and drops stores to `m[0]`.

        It does not split an unsigned sum in that way. Any variable may hide such a difference.
        """
        return f"{self.name}[{place if isinstance(place, int) else f'unsigned({place})'}]"

    @property
    def bytes(self) -> int:
        return -(-self.size * spelling.words(self.dtype) // 4) * 16


@dataclasses.dataclass(eq=False)
class Scope:
    lines: list[str | Line] = dataclasses.field(default_factory=list)
    known: dict[Hashable, object] = dataclasses.field(default_factory=dict)
    memories: list[Memory] = dataclasses.field(default_factory=list)
    barriers: list[int] = dataclasses.field(default_factory=list)  # the phases that they begin

    def text(self) -> list[str]:
        needed = (line for line in self.lines if isinstance(line, str) or line.is_needed)
        return [
            line if isinstance(line, str) else "  " * line.indent + line.text for line in needed
        ]


class Code:
    """Statements come in phases. Each computes one array, and may begin with a barrier."""

    def __init__(self, team: int) -> None:
        self.team, self.lane = team, indices.variable("lane", 0, team - 1, None)
        self.scopes = [Scope()]
        self.rules: dict[str, Callable[..., Any]] = {}  # that replace those of `printer`
        self.memories: list[Memory] = []
        self.integers: dict[str, Index] = {}  # the numbers that are known as indices
        self.ready: dict[str, int] = {}  # the cycle at which each number is
        self.latest = 0  # of those
        self.printed = self.executed = 0  # instructions
        self.inner_words = 0  # the registers that the largest state of an inner loop takes
        self._names = self._phase = self._synchronized = 0
        self._barrier = Line(""), self.scopes[0]

    # Statements.

    def name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def emit(self, line: str, instructions: int = 0) -> None:
        self.scopes[-1].lines.append(line)
        self.count(instructions)

    def count(self, instructions: int) -> None:
        self.printed += instructions
        self.executed += instructions
        if self.printed > MOST_INSTRUCTIONS:
            raise TooLarge(f"more than {MOST_INSTRUCTIONS:,} instructions in each thread")

    def recall(self, key: Hashable) -> object:
        return next((s.known[key] for s in reversed(self.scopes) if key in s.known), None)

    def when(self, *numbers: str | Index) -> int:
        """The cycle at which all of these are ready."""
        cycles = (self.ready.get(n) if isinstance(n, str) else indices.ready(n) for n in numbers)
        return max((cycle or 0 for cycle in cycles), default=0)

    def let(self, dtype: np.dtype, text: str, ready: int, instructions: int = 1) -> str:
        """The name of a constant with this expression."""
        if (name := self.recall(text)) is None:
            name = self.scopes[-1].known[text] = self.name("v")
            self.emit(f"const {spelling.TYPES[dtype]} {name} = {text};", instructions)
            self.ready[name], self.latest = ready, max(self.latest, ready)
        return str(name)

    def call(self, name: str, dtype: np.dtype, *numbers: str, rounds: bool = True) -> str:
        """An elementwise operation."""
        latency, instructions = spelling.cost(name, dtype if rounds else spelling.held(dtype))
        text = f"op_{name}({', '.join(numbers)})"
        text = spelling.rounded(text, dtype) if rounds else text
        self.printed += spelling.seldom_run(name, dtype) * (rounds and not self.recall(text))
        return self.let(dtype, text, self.when(*numbers) + latency, instructions)

    def select(self, conditions: Sequence[str], dtype: np.dtype, then: str, otherwise: str) -> str:
        if not conditions or then == otherwise:
            return then
        ready = self.when(then, otherwise, *conditions) + 4
        return self.let(dtype, f"{' && '.join(conditions)} ? {then} : {otherwise}", ready)

    def variable(self, dtype: np.dtype, first: str) -> str:
        self.emit(f"{spelling.TYPES[dtype]} {(name := self.name('s'))} = {first};")
        return name

    @contextlib.contextmanager
    def repeated(self, opening: Line, trips: int, variables: Sequence[str]) -> Iterator[Scope]:
        """The body of a loop, which assigns to the variables. Its time counts `trips` times."""
        start, executed = self.latest, self.executed
        self.ready.update(dict.fromkeys(variables, start))
        self.scopes[-1].lines.append(opening)
        self.count(2)
        self.scopes.append(scope := Scope())
        yield scope
        self.scopes.pop()
        for line in scope.lines:
            if isinstance(line, Line):
                line.indent += 1
            self.scopes[-1].lines.append(line if isinstance(line, Line) else f"  {line}")
        self.emit("}")
        self.executed += (self.executed - executed) * (trips - 1)
        self.latest += (self.latest - start) * (trips - 1)
        self.ready.update(dict.fromkeys(variables, self.latest))

    @contextlib.contextmanager
    def counting(self, count: int, *variables: str, unrolled: int = 4) -> Iterator[Index]:
        """A loop from 0 to `count`, of which so many turns overlap. It gives its counter."""
        counter, start = self.name("k"), self.latest
        self.emit(f"#pragma unroll {unrolled}")
        opening = Line(f"for (int {counter} = 0; {counter} < {count}; ++{counter}) {{", True)
        with self.repeated(opening, count, variables):
            yield indices.variable(counter, 0, count - 1, start)
        self.latest = start + (self.latest - start) // unrolled
        self.ready.update(dict.fromkeys(variables, self.latest))

    def fold(
        self, count: int, dtype: np.dtype, first: str, step: Callable[[str, Index], str]
    ) -> str:
        """`step(... step(step(first, 0), 1) ..., count - 1)`, as a loop within one phase."""
        total = self.variable(dtype, first)
        with self.counting(count, total) as turn:
            self.emit(f"{total} = {step(total, turn)};")
        return self.let(dtype, total, self.latest, 0)

    # Arrays.

    def lazy(
        self,
        shape: Shape,
        dtype: np.dtype,
        at: Callable[[Indices], str],
        cost: int,
        operands: Sequence[LazyArray],
    ) -> LazyArray:
        """An array of which each element is computed at most once in a scope."""

        def remembered(index: Indices) -> str:
            if (name := self.recall((array, index))) is None:
                name = self.scopes[-1].known[array, index] = at(index)
            return str(name)

        depth = 1 + max((a.depth for a in operands), default=0)
        array = LazyArray(shape, dtype, remembered, cost + sum(a.cost for a in operands), depth)
        return array

    def own(self, size: int) -> Sequence[Index]:
        """The elements that a thread holds of an array. Some may lie past its end."""
        if -(-size // self.team) > MOST_HELD:
            raise TooLarge(f"an array of {size:,} numbers for each row")
        return [0] if size == 1 else [self.lane + first for first in range(0, size, self.team)]

    def is_own(self, flat: Index, size: int) -> list[str]:
        """The conditions under which this thread is the one to write an element that it holds."""
        return indices.inside(self.lane if size == 1 else flat, size) or []

    def elements(self, array: LazyArray) -> dict[Index, str]:
        """Computes this thread's, in a phase of their own."""
        self.begin_phase()
        return {flat: array.at(indices.unravel(flat, array.shape)) for flat in self.own(array.size)}

    def keep(self, array: LazyArray) -> LazyArray:
        if (kept := self.recall(array)) is None:
            kept = self.holding(array.shape, array.dtype, self.elements(array))
            self.scopes[-1].known[array], kept.factors = kept, array.factors
        assert isinstance(kept, LazyArray)
        return kept

    def held(self, array: LazyArray) -> LazyArray:
        """An array of which each element is about to be read often, or one at a varying index."""
        is_worth = array.cost >= 2 and array.size <= _MOST_KEPT * self.team
        return self.keep(array) if is_worth else array

    def reused(self, array: LazyArray, reads: int) -> LazyArray:
        """If each thread reads one element, it may as well compute that, and save a barrier."""
        return self.held(array) if self.team > 1 and reads > max(array.size, self.team) else array

    def holding(
        self, shape: Shape, dtype: np.dtype, held: Mapping[Index, str], writes: Sequence[str] = ()
    ) -> LazyArray:
        """The array of which this thread holds these elements, and `writes` them if these hold."""
        if (size := math.prod(shape)) == 1:
            return LazyArray(shape, dtype, lambda _: held[0])
        memory = self.memory(shape, dtype)
        for flat, number in held.items():
            conditions = [*writes, *self.is_own(flat, size)]
            self.write(memory, indices.unravel(flat, shape), number, conditions)

        def at(index: Indices) -> str:
            return held.get(indices.ravel(index, shape)) or self.read(memory, index)

        return LazyArray(shape, dtype, at)

    # Memory and barriers.

    def memory(self, shape: Shape, dtype: np.dtype) -> Memory:
        """The rows of a matrix are padded if its columns would otherwise fall into few banks."""
        axes = [k for k, n in enumerate(shape) if n > 1]
        padded = list(shape)
        if self.team > 1 and len(axes) > 1 and shape[axes[-1]] % (_BANKS // 2) == 0:
            padded[axes[-1]] += 1
        memory = Memory(
            self.name("m"), dtype, indices.strides(padded), math.prod(padded), self._phase
        )
        self.memories.append(memory)
        self.scopes[-1].memories.append(memory)
        return memory

    def write(self, memory: Memory, index: Indices, number: str, conditions: Sequence[str]) -> None:
        assignment = f"{memory.element(indices.offset(index, memory.strides))} = {number};"
        memory.writes.append(
            line := Line(guarded(conditions, assignment), memory.last_read is not None)
        )
        self.scopes[-1].lines.append(line)
        memory.written, memory.ready = self._phase, max(memory.ready, self.when(number))

    def fill(self, memory: Memory, array: LazyArray, *before: Index) -> None:
        """Writes the array to the part of the memory whose index begins with `before`."""

        def write(index: Indices, conditions: list[str]) -> None:
            self.write(memory, (*before, *index), array.at(index), conditions)

        self.for_own(array.shape, write)

    def for_own(self, shape: Shape, do: Callable[[Indices, list[str]], None]) -> None:
        """A phase that calls `do(index, the conditions to write it)` for this thread's elements."""
        size = math.prod(shape)
        self.begin_phase()
        if (turns := -(-size // self.team)) <= MOST_HELD:
            for flat in self.own(size):
                do(indices.unravel(flat, shape), self.is_own(flat, size))
            return
        with self.counting(turns) as turn:
            flat = self.lane + turn * self.team
            do(indices.unravel(flat, shape), self.is_own(flat, size))

    def reader(self, memory: Memory, shape: Shape) -> LazyArray:
        return LazyArray(shape, memory.dtype, functools.partial(self.read, memory))

    def change(
        self, memory: Memory, index: Indices, new: Callable[[str], str], conditions: Sequence[str]
    ) -> None:
        """Replaces an element by `new(its text)`. The caller sees to the barriers."""
        self._use(memory)
        element = memory.element(indices.offset(index, memory.strides))
        self.emit(guarded(conditions, f"{element} = {new(element)};"), 6)
        memory.written = self._phase
        memory.ready = self.latest = max(self.latest, memory.ready) + _LOAD_CYCLES

    def _use(self, memory: Memory) -> None:
        if memory.last_read is None:
            self.count(2 * len(memory.writes))
            for line in memory.writes:
                line.is_needed = True
        memory.last_read = self._phase

    def read(self, memory: Memory, index: Indices) -> str:
        self._use(memory)
        if memory.written >= self._synchronized:
            self.synchronize()
        place = indices.clamped(indices.offset(index, memory.strides), memory.size - 1)
        ready = max(memory.ready + _BARRIER_CYCLES, self.when(place)) + _LOAD_CYCLES
        return self.let(memory.dtype, memory.element(place), ready, 2)

    def begin_phase(self) -> None:
        self._phase += 1
        self._barrier = Line("__syncthreads();"), self.scopes[-1]
        self.scopes[-1].lines.append(self._barrier[0])

    def synchronize(self) -> None:
        """Puts a barrier at the beginning of this phase."""
        line, scope = self._barrier
        self._synchronized = self._phase
        if self.team > 1 and not line.is_needed:
            line.is_needed = True
            scope.barriers.append(self._phase)
            self.count(8)

    def barrier(self) -> None:
        self.begin_phase()
        self.synchronize()

    def end_step(self) -> None:
        """No thread may overwrite an array in the next step while another still reads it.

        A barrier after the last read sees to that, and so does one before the write.
        """
        scope = self.scopes[-1]
        spans = {m: m.last_read for m in scope.memories if m.last_read is not None}
        is_crowded = self.team > 1 and sum(m.bytes for m in spans) > _CROWDED_BYTES
        if is_crowded:
            _share_room(spans, scope.barriers)
        if is_crowded or not all(
            any(phase <= memory.made or phase > last for phase in scope.barriers)
            for memory, last in spans.items()
        ):
            self.barrier()

    def declarations(self) -> list[str]:
        """Unaligned, a wide load could take in a word of the next array, and look like a race."""
        space = "__shared__ __align__(16) " * (self.team > 1)
        return [
            f"auto& {m.name} = {m.host.name};"
            if m.host
            else f"{space}{spelling.TYPES[m.dtype]} {m.name}[{m.size}];"
            for m in self.memories
            if m.last_read is not None
        ]

    @property
    def memory_bytes(self) -> int:
        return sum(m.bytes for m in self.memories if m.last_read is not None and not m.host)


def _share_room(last_reads: Mapping[Memory, int], barriers: Sequence[int]) -> None:
    """Puts an array in the place of an earlier one, if a barrier lies between their uses."""
    busy: dict[Memory, int] = {}  # until that phase
    for memory, last in last_reads.items():
        free = (
            host
            for host, until in busy.items()
            if host.dtype == memory.dtype and memory.size <= host.size <= 4 * memory.size
            if any(until < phase <= memory.made for phase in barriers)
        )
        memory.host = min(free, key=lambda host: host.size, default=None)
        busy[memory.host or memory] = last


def guarded(conditions: Sequence[str], statement: str) -> str:
    return f"if ({' && '.join(conditions)}) {statement}" if conditions else statement
