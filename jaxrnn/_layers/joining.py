"""Whether a projected LSTM is faster with its two matrices joined, on the default device."""

import math
from typing import NamedTuple

import jax

from jaxrnn._dense import arrays, passes
from jaxrnn._dense.arrays import Operands, Recurrence
from jaxrnn._runtime import native

Call = tuple[Recurrence, Operands]


class _Loop(NamedTuple):
    """Rough nanoseconds for a time loop."""

    product: float  # to start one
    weight: float  # to read one, which bounds a product of few rows
    multiplication: float
    gate: float  # for one unit of one row

    def step(self, rows: int, columns: int, *weights: int) -> float:
        each = max(self.weight, rows * self.multiplication)
        return len(weights) * self.product + sum(weights) * each + rows * columns * self.gate


class _Costs(NamedTuple):
    kernel: _Loop | None  # None: the planner knows
    scan: _Loop
    multiplications: tuple[float, float]  # in projection·R: of 16 bits, and of more
    weight: float  # to write one of its results, and on a CPU to pack it


# From the machines of docs/cpu.md and docs/performance.md.
_CPU = _Costs(_Loop(100, 0.05, 0.02, 0.5), _Loop(500, 0.07, 0.03, 3), (0.03, 0.03), 0.5)
_GPU = _Costs(None, _Loop(3000, 1e-3, 7e-6, 0), (4e-6, 4e-5), 2e-3)
_TYPICAL_STEPS = 32  # for a symbolic T
_TYPICAL_ROWS = 32  # on a GPU, for a symbolic B, and for one row, which a `vmap` may make many


def joins(plain: Call, apart: Call) -> bool:
    """From the loop of the cell without its projection, and that of two products a step."""
    (settings, a), (directions, hidden, narrow) = plain, apart[1].recurrent[1].shape
    *plane, _, columns = a.gates[0].shape
    steps, rows = plane if settings.time_major else plane[::-1]
    rows = rows if isinstance(rows, int) else 1
    steps = steps if isinstance(steps, int) else _TYPICAL_STEPS
    platform = native.platform_of(native.default_device())
    costs, real = _CPU if platform == "cpu" else _GPU, settings.cell.real

    def loop(settings: Recurrence, a: Operands, *weights: int) -> float:
        """The portable kernel counts as a scan, which it is known to beat."""
        operands, scan = arrays.flat(a), steps * costs.scan.step(rows, columns, *weights)
        if settings.implementation == "xla" or native.why_unavailable(platform):
            return scan
        plan = passes.forward.plan(settings, platform, *operands)
        if plan.kernel in (None, "portable") or not plan.preferred:
            return scan
        if costs.kernel:
            return steps * costs.kernel.step(rows, columns, *weights)
        problem, _ = passes.forward.problem(settings, platform, operands)
        problem = problem._replace(batch=rows if rows > 1 else _TYPICAL_ROWS, steps=steps)
        time = problem.microseconds(native.device(platform))
        return float(1e3 * time / directions if math.isfinite(time) else scan)

    square = jax.ShapeDtypeStruct((directions, hidden, columns), real)
    at_once = loop(settings, a._replace(recurrent=[square], states=[None, None]), hidden * columns)
    multiplication = (steps > 1) * costs.multiplications[real.itemsize > 2]
    joining = hidden * columns * (costs.weight + narrow * multiplication)
    projecting = steps * rows * hidden * narrow * costs.scan.multiplication
    return bool(joining + projecting + at_once < loop(*apart, narrow * columns, hidden * narrow))
