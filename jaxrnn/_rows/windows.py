"""Prints reads and writes at indices that vary. These are clipped or skipped exactly as in XLA."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxrnn._rows import indices, spelling
from jaxrnn._rows.arrays import Windows, others
from jaxrnn._rows.code import Code, Indices, LazyArray, Memory, Update
from jaxrnn._rows.indices import Index
from jaxrnn._step.step import Shape, Value

_BOOL, _INDEX = np.dtype(bool), np.dtype("int32")
_MOST_UNROLLED = 8  # windows
_MOST_COMPARED = 4  # elements in a thread that each look through several windows


def _window(
    code: Code,
    windows: Windows,
    starts: LazyArray,
    which: Indices,
    table: Shape,
    sizes: Sequence[int],
) -> tuple[list[Index], list[str]]:
    """Where a window begins on each axis of the table, and the conditions for it to be used."""
    corner: list[Index] = [0] * len(table)
    conditions = []
    for axis, source in zip(windows.table_batch, windows.index_batch, strict=True):
        corner[axis] = which[source]
    for k, axis in enumerate(windows.indexed):
        start, last = starts.at((*which, k)), table[axis] - sizes[axis]
        if start in code.integers:
            corner[axis] = indices.clamped(code.integers[start], last)
        else:
            name = code.let(_INDEX, f"clamped({start}, {last})", code.when(start) + 8, 2)
            corner[axis] = indices.variable(name, 0, last, code.when(name))
        if not windows.clips and code.integers.get(start) != corner[axis]:
            conditions.append(code.let(_BOOL, f"is_within({start}, {last})", code.when(start) + 4))
    return corner, conditions


def _in_table(
    code: Code, windows: Windows, starts: LazyArray, table: Shape, contents: Shape, index: Indices
) -> tuple[Indices, list[str]]:
    """Where an element of the contents lies in the table, and the conditions for it to be used."""
    which = tuple(index[k] for k in others(len(contents), windows.inner))
    place, conditions = _window(code, windows, starts, which, table, windows.sizes(table, contents))
    for axis, k in windows.inner_axes(table).items():
        place[axis] += index[k]
    return tuple(place), conditions


def gather(
    code: Code, value: Value, starts: LazyArray, table: LazyArray, fill: LazyArray
) -> LazyArray:
    is_buffer = table.update and table.update.is_of_buffer
    table = table if is_buffer else code.held(table)
    starts = code.reused(starts, math.prod(value.shape))

    def at(index: Indices) -> str:
        windows = value.params[0].windows
        place, conditions = _in_table(code, windows, starts, table.shape, value.shape, index)
        return code.select(conditions, value.dtype, table.at(table.fitted(place)), fill.at(()))

    return code.lazy(value.shape, value.dtype, at, 4, [starts, table])


def scatter(
    code: Code, value: Value, starts: LazyArray, table: LazyArray, contents: LazyArray
) -> LazyArray:
    """Windows are written in their order, so the bits repeat where they overlap."""
    update = Update(value.params[0], starts, table, contents)
    count, is_wide = update.op.windows.count(starts.shape), table.size > _MOST_COMPARED * code.team
    if count > 1 and is_wide and not update.is_of_buffer:
        memory = code.memory(table.shape, table.dtype)
        code.fill(memory, table)
        write(code, memory, prepared(code, update))
        return code.reader(memory, table.shape)
    array = _overlaid(code, update)
    array.update = update
    return code.held(array) if count > 1 and not update.is_of_buffer else array


def _overlaid(code: Code, update: Update) -> LazyArray:
    """Each element looks through the windows for those that cover it. Nothing is written."""
    table, windows, join = update.table, update.op.windows, update.op.join
    counted, shape = windows.counted(update.starts.shape), update.contents.shape
    sizes, inner = windows.sizes(table.shape, shape), windows.inner_axes(table.shape)
    count, reads = math.prod(counted), 0 if update.is_of_buffer else table.size
    starts, contents = (code.reused(x, count * reads) for x in (update.starts, update.contents))

    def covered(index: Indices, old: str, number: Index) -> str:
        which = list(indices.unravel(number, counted))
        for axis, k in zip(windows.table_batch, windows.index_batch, strict=True):
            which[k] = index[axis]
        corner, conditions = _window(code, windows, starts, tuple(which), table.shape, sizes)
        source = dict(zip(others(len(shape), windows.inner), which, strict=True))
        for axis in others(len(index), windows.table_batch):
            within = index[axis] - corner[axis]
            if sizes[axis] < table.shape[axis]:
                if (inside := indices.inside(within, sizes[axis])) is None:
                    return old
                if inside:
                    text = " && ".join(inside) if sizes[axis] > 1 else f"{within} == 0"
                    conditions.append(code.let(_BOOL, text, code.when(within) + 4))
            if axis in inner:
                source[inner[axis]] = within
        new = contents.at(contents.fitted(tuple(source[k] for k in range(len(shape)))))
        new = code.call(join, table.dtype, old, new) if join else new
        return code.select(conditions, table.dtype, new, old)

    def at(index: Indices) -> str:
        step = functools.partial(covered, index)
        if count > _MOST_UNROLLED:
            return code.fold(count, table.dtype, table.at(index), step)
        return functools.reduce(step, range(count), table.at(index))

    return code.lazy(table.shape, table.dtype, at, 3 * count, [starts, table, contents])


def prepared(code: Code, update: Update) -> Update:
    """With its indices and contents computed, since they may read the memory that it changes."""
    return Update(update.op, code.keep(update.starts), update.table, code.keep(update.contents))


def write(code: Code, memory: Memory, update: Update) -> None:
    """Changes the memory that holds the table, one window after another."""
    windows, join, contents = update.op.windows, update.op.join, update.contents
    counted = windows.counted(update.starts.shape)
    outer = others(len(contents.shape), windows.inner)
    turning = {axis: k for k, axis in enumerate(outer) if counted[k] > 1}
    one = tuple(1 if axis in turning else n for axis, n in enumerate(contents.shape))

    def window(number: Index) -> None:
        which = indices.unravel(number, counted)

        def element(index: Indices, is_own: list[str]) -> None:
            index = tuple(which[turning[k]] if k in turning else i for k, i in enumerate(index))
            table, new = update.table.shape, contents.at(index)
            place, conditions = _in_table(
                code, windows, update.starts, table, contents.shape, index
            )

            def joined(old: str) -> str:
                return spelling.rounded(f"op_{join}({old}, {new})", memory.dtype) if join else new

            code.change(memory, place, joined, [*is_own, *conditions])

        code.for_own(one, element)
        if math.prod(one) > 1:  # or else one thread writes them all
            code.barrier()

    code.barrier()
    if (count := math.prod(counted)) <= _MOST_UNROLLED:
        for number in range(count):
            window(number)
    else:
        with code.counting(count, unrolled=1) as turn:
            window(turn)
    if math.prod(one) == 1:
        code.barrier()
