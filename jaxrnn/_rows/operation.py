"""The primitive that runs a `RowScan` on all of its rows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn._core.loop_calls import call_loop
from jaxrnn._core.primitive import Arrays, Operation, Plan, Shapes, count_bytes
from jaxrnn._core.sharding import Axes
from jaxrnn._rows import kernel
from jaxrnn._rows.axes import TIME, Layout, RowScan
from jaxrnn._rows.frame import Kernel
from jaxrnn._runtime import native
from jaxrnn._step.step import UnsupportedStep

TARGET = "jaxrnn_rows"
# XLA's CPU back end compiles such a loop well by itself.
PLATFORMS: tuple[str, ...] = native.GPU_PLATFORMS
_TYPICAL_MULTIPROCESSORS = 108  # of a card that is not at hand


@dataclasses.dataclass(frozen=True)
class RowSettings:
    row: RowScan = dataclasses.field(repr=False)
    name: str
    implementation: str | None
    source: str | None
    reserve: int  # the bytes that only the backward pass reads


def multiprocessors(platform: str) -> int:
    device = native.device(platform)
    return int(device["multiprocessors"]) if device else _TYPICAL_MULTIPROCESSORS


def _sizes(row: RowScan, operands: Arrays) -> kernel.Sizes:
    sizes = row.sizes([a.shape for a in operands])
    if not 0 < math.prod(sizes.values()) < 2**31:
        raise UnsupportedStep("it has no rows, or more than 2³¹")
    return tuple(sizes.items())


def check(row: RowScan, operands: Arrays) -> None:
    """Raises `UnsupportedStep` if there is no kernel. That is quicker than finding the best."""
    kernel.check(row, _sizes(row, operands))


def kernel_for(row: RowScan, platform: str, operands: Arrays) -> Kernel:
    """Raises `UnsupportedStep` if there is none."""
    return kernel.fastest(row, _sizes(row, operands), multiprocessors(platform))


def _labels(layout: Layout | None) -> Axes:
    return tuple(a if isinstance(a, str) and a != TIME else None for a in layout or ())


class _RowOperation(Operation[RowSettings]):
    """Its step has lost the user's custom rules, so `scans` maps and differentiates for it."""

    def label(self, settings: RowSettings, transposed: bool = False) -> str:
        return f"transpose({settings.name})" if transposed else settings.name

    def source(self, settings: RowSettings) -> str | None:
        return settings.source

    def step(self, settings: RowSettings) -> str | None:
        return str(settings.row.scan.body)

    def results(self, settings: RowSettings, /, *operands: Any) -> Shapes:
        row = settings.row
        sizes = row.sizes([a.shape for a in operands])
        return [
            None if layout is None else jax.ShapeDtypeStruct(row.shape(layout, sizes), value.dtype)
            for value, layout in zip(row.scan.outputs, row.results, strict=True)
        ]

    def axes(self, settings: RowSettings) -> tuple[Sequence[Axes], Sequence[Axes]]:
        return list(map(_labels, settings.row.operands)), list(map(_labels, settings.row.results))

    def with_mapped_axis(
        self, settings: RowSettings, mapped: Sequence[bool]
    ) -> tuple[RowSettings, str]:
        raise NotImplementedError("`scans` maps the scan, and finds its rows anew")

    def without_unused(self, settings: RowSettings, used: Sequence[bool]) -> RowSettings:
        pairs = zip(settings.row.results, used, strict=True)
        results = tuple(layout if is_used else None for layout, is_used in pairs)
        return dataclasses.replace(settings, row=dataclasses.replace(settings.row, results=results))

    def reference(self, settings: RowSettings, /, *operands: Any) -> Arrays:
        row, scan = settings.row, settings.row.scan
        labels = list(row.sizes([a.shape for a in operands]))

        def one_row(*arrays: Array) -> list[Array]:
            triples = zip(arrays, scan.ports, row.operands, strict=True)
            return scan(
                *(a.reshape((scan.length,) * (TIME in own) + v.shape) for a, v, own in triples)
            )

        run = one_row
        for k, label in reversed(list(enumerate(labels))):
            remaining = ([a for a in layout if a not in labels[:k]] for layout in row.operands)
            run = jax.vmap(run, tuple(r.index(label) if label in r else None for r in remaining))

        def arranged(array: Array, layout: Layout) -> Array:
            array = array[tuple(slice(None) if label in layout else 0 for label in labels)]
            places = [layout.index(label) for label in labels if label in layout]
            rest = row.shape(tuple(axis for axis in layout if axis not in labels), {})
            array = array.reshape(array.shape[: len(places)] + rest)
            return jnp.moveaxis(array, range(len(places)), places)

        pairs = zip(run(*operands), row.results, strict=True)
        return [None if layout is None else arranged(array, layout) for array, layout in pairs]

    def plan(self, settings: RowSettings, platform: str, /, *operands: Any) -> Plan:
        if platform not in PLATFORMS:
            return Plan(None, "row kernels are for GPUs")
        try:
            chosen = kernel_for(settings.row, platform, operands)
        except UnsupportedStep as obstacle:
            return Plan(None, str(obstacle))
        rows = math.prod(settings.row.sizes([a.shape for a in operands]).values())
        reason = f"rows={rows}, each on a team={chosen.team} of threads"
        reason += ", which hold a matrix in tiles" * bool(settings.row.matrix)
        return Plan("rows", reason, figures={"rows": rows, "team": chosen.team})

    def kernel(self, settings: RowSettings, platform: str, /, *operands: Any) -> Arrays:
        chosen, results = (
            kernel_for(settings.row, platform, operands),
            self.results(settings, *operands),
        )
        present = [result for result in results if result is not None]
        found = call_loop(
            TARGET,
            operands,
            present,
            source=chosen.source,
            blocks=np.int64(chosen.blocks),
            threads=np.int64(chosen.threads),
            bytes=np.array([count_bytes([a]) for a in (*operands, *present)], np.int64),
        )
        return [None if result is None else found.pop(0) for result in results]

    def reserve_bytes(self, settings: RowSettings, *operands: Any) -> int:
        return settings.reserve


row_scan = _RowOperation("row_scan")
