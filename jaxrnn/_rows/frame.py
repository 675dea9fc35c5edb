"""What every row kernel has around its loop: its arrays, its row, and the limits of a block."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxrnn._rows import indices, spelling
from jaxrnn._rows.axes import TIME, Layout, RowScan
from jaxrnn._rows.code import Indices, LazyArray, TooLarge
from jaxrnn._rows.indices import Index
from jaxrnn._step.step import Value

MOST_SHARED_BYTES = 48 * 1024  # which every card gives a block without being asked
MOST_REGISTERS = 255  # of a thread
SECTOR_BYTES = 32  # the least that moves between a multiprocessor and the shared cache
SCHEDULERS = 4  # of a multiprocessor
_REGISTERS, _THREADS, _BLOCKS, _SHARED_BYTES = 65536, 2048, 32, 164 * 1024  # likewise

_TEXT = """#include "gpu/rows/operations.cuh"

namespace jaxrnn::gpu::rows {{

static JAXRNN_INLINE void steps({parameters}) {{
{body}
}}

struct Addresses {{
  void* of[{count}];
}};

extern "C" __global__ void __launch_bounds__({bounds}) row_steps(Addresses a) {{
  steps({arguments});
}}

}}
"""


@dataclasses.dataclass(frozen=True)
class Kernel:
    source: str
    team: int
    blocks: int
    threads: int
    cycles: float  # an estimate for all steps, if memory is fast enough
    wasted_sectors: float = 0  # that it moves beyond its arrays' bytes: see `Frame.wasted_sectors`


@dataclasses.dataclass(frozen=True)
class Pointer:
    """An operand or a result, from the first element of this team's row."""

    name: str
    dtype: np.dtype
    layout: Layout
    strides: list[int]

    def stride(self, label: str) -> int:
        return self.strides[self.layout.index(label)] if label in self.layout else 0

    def offset(self, index: Indices, like: LazyArray | Value) -> tuple[Index, int]:
        """Of an element within a row and a step; and the greatest that there is."""
        pairs = zip(self.layout, self.strides, strict=True)
        own = [(n, stride) for n, stride in pairs if isinstance(n, int)]
        sizes, strides = [n for n, _ in own], [stride for _, stride in own]
        last = sum((n - 1) * stride for n, stride in own)
        if last >= 2**31:
            raise TooLarge("an array in which one row's numbers lie more than 2³¹ apart")
        return indices.offset(indices.reshaped(index, like.shape, sizes), strides), last

    def element(self, offset: Index, time: str) -> str:
        now = f"{time} * {self.stride(TIME)} + " if TIME in self.layout else ""
        return f"{self.name}[{now}{offset}]"


def registers_of_thread(threads: int) -> int:
    """The most, in a block of so many."""
    return min(MOST_REGISTERS, _REGISTERS // threads)


def blocks_at_once(threads: int, registers: int, shared_bytes: int) -> int:
    """On one multiprocessor."""
    at_once = min(_BLOCKS, _THREADS // threads, _REGISTERS // (registers * threads))
    return max(min(at_once, _SHARED_BYTES // max(shared_bytes, 1)), 1)


class Frame:
    """A kernel's operands and results, for so many rows along each label."""

    def __init__(self, row: RowScan, sizes: Mapping[str, int]) -> None:
        self.row, self.sizes, self.rows = row, sizes, math.prod(sizes.values())
        self.pointers = [
            Pointer(f"p{k}", value.dtype, layout, indices.strides(row.shape(layout, sizes)))
            for k, (value, layout) in enumerate(row.arrays)
        ]
        present = [k for k, layout in enumerate(row.results) if layout is not None]
        self.written = dict(zip(present, self.pointers[len(row.operands) :], strict=True))

    def time(self, done: str) -> str:
        """The index of the step that follows so many."""
        return f"({self.row.scan.length - 1} - {done})" if self.row.scan.reverse else done

    def is_first_copy(self, pointer: Pointer) -> list[str]:
        """Rows that differ only along axes that the result lacks agree. The first one writes."""
        return [f"{label} == 0" for label in self.sizes if label not in pointer.layout]

    def wasted_sectors(self) -> float:
        """How many sectors a block for each row moves in vain, where rows are interleaved.

        Example: a row is one unit of x [T, B, H], since a gradient sums over B. Its numbers lie H
        apart, so each float32 that a thread reads wastes 7/8 of a sector.
        """
        total = 0.0
        for p in self.pointers:
            pairs = zip(p.layout, p.strides, strict=True)
            own = [(n, stride) for n, stride in pairs if isinstance(n, int) and n > 1]
            apart = min((stride for _, stride in own), default=1) * p.dtype.itemsize
            count = math.prod(n for n, _ in own) * (self.row.scan.length if TIME in p.layout else 1)
            total += count * (min(apart, SECTOR_BYTES) - p.dtype.itemsize) / SECTOR_BYTES
        return self.rows * total

    def _place(self, team: int, threads: int) -> list[str]:
        """Finds this team's row. Neighbouring teams take rows that lie side by side in memory."""
        largest = max(self.pointers, key=lambda p: math.prod(self.row.shape(p.layout, self.sizes)))
        labels = sorted(self.sizes, key=lambda label: -(largest.stride(label) or math.inf))
        sizes = [self.sizes[label] for label in labels]
        if team > 1:
            lines = ["const int lane = threadIdx.x;", "const int64_t row = blockIdx.x;"]
        else:
            lines = [f"const int64_t row = int64_t(blockIdx.x) * {threads} + threadIdx.x;"]
            lines += [f"if (row >= {self.rows}) return;"]
        for label, size, stride in zip(labels, sizes, indices.strides(sizes), strict=True):
            lines.append(f"const int64_t {label} = row / {stride} % {size};")
        for p in self.pointers:
            if terms := [f"{label} * {p.stride(label)}" for label in labels if label in p.layout]:
                lines.append(f"{p.name} += {' + '.join(terms)};")
        return lines

    def source(self, body: Sequence[str], team: int, threads: int, at_once: int = 0) -> str:
        """The kernel's text. The compiler leaves registers for any blocks that run `at_once`."""
        types = [
            f"{'const ' * (k < len(self.row.operands))}{spelling.in_memory(p.dtype)}*"
            for k, p in enumerate(self.pointers)
        ]
        return _TEXT.format(
            parameters=", ".join(f"{kind} __restrict__ p{k}" for k, kind in enumerate(types)),
            body="\n".join(f"  {line}" for line in (*self._place(team, threads), *body)),
            count=len(types),
            bounds=f"{threads}, {at_once}" if at_once else threads,
            arguments=", ".join(f"({kind})a.of[{k}]" for k, kind in enumerate(types)),
        )
