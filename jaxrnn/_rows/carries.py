"""Prints the state of a loop, be it the kernel's own or one within its step."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from jaxrnn._rows import spelling, windows
from jaxrnn._rows.arrays import Scan
from jaxrnn._rows.code import Code, LazyArray, Line, Memory, Update
from jaxrnn._rows.indices import Index
from jaxrnn._step.step import Value

_MOST_REWRITTEN = 2  # elements in a thread, of a state of which a step changes only a part
_MOST_WINDOWS = 8  # that a step writes in a buffer, since each later read looks through them


def _is_buffer(old: Value, new: Value, team: int) -> bool:
    """Whether a step changes only a small part of a large state, as in a delay line."""
    count = written = 0
    while new.op == "scatter":
        starts, new, contents = (op := new).args
        count += op.params[0].windows.count(starts.shape)
        written += math.prod(contents.shape)
    size = math.prod(old.shape)
    return (
        new is old
        and 0 < count <= _MOST_WINDOWS
        and size > max(_MOST_REWRITTEN * team, 2 * written)
    )


class CarryStorage:
    """Each thread holds its own elements in variables. A buffer stays in memory."""

    def __init__(self, code: Code, scan: Scan, first: Sequence[LazyArray]) -> None:
        self.code, self.first = code, first
        self.places: list[Memory | dict[Index, str]] = []
        self.names: list[str] = []
        self.words = 0
        for array, old, new in zip(first, scan.body.inputs["carries"], scan.outputs, strict=False):
            if _is_buffer(old, new, code.team):
                self.places.append(memory := code.memory(array.shape, array.dtype))
                code.fill(memory, array)
                continue
            own = {i: code.variable(array.dtype, n) for i, n in code.elements(array).items()}
            self.places.append(own)
            self.names += own.values()
            self.words += len(own) * spelling.words(array.dtype)

    def read(self) -> list[LazyArray]:
        code, state = self.code, []
        code.begin_phase()
        for like, place in zip(self.first, self.places, strict=True):
            if isinstance(place, Memory):
                state.append(code.reader(place, like.shape))
            else:
                own = {
                    i: code.let(like.dtype, name, code.when(name), 0) for i, name in place.items()
                }
                state.append(code.holding(like.shape, like.dtype, own))
        return state

    def write(self, new: Sequence[LazyArray]) -> None:
        """Ends a step. Buffers come last, when nothing is left that could read their old values."""
        code = self.code
        changes: list[tuple[Memory, Update]] = []
        for place, array in zip(self.places, new, strict=True):
            if not isinstance(place, Memory):
                for flat, number in code.elements(array).items():
                    code.emit(f"{place[flat]} = {number};")
                continue
            at = len(changes)
            while array.update:
                changes.insert(at, (place, windows.prepared(code, array.update)))
                array = array.update.table
            assert array.is_buffer
        for memory, update in changes:
            windows.write(code, memory, update)

    @contextlib.contextmanager
    def loop(self, opening: Line, trips: int) -> Iterator[list[LazyArray]]:
        """Gives the state within the loop, in which earlier writes need no barrier."""
        self.code.barrier()
        with self.code.repeated(opening, trips, self.names):
            state = self.read()
            for array, place in zip(state, self.places, strict=True):
                array.is_buffer = isinstance(place, Memory)
            yield state
            self.code.end_step()
