"""A projected LSTM: a loop over one joined matrix, or a plain loop where that is faster.

`recurrent` is [D, P, G*H], `projection` is [D, H, P], and the first state has the width P.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._layers.schedule import Schedule
from jaxrnn._recurrence import arrays, passes
from jaxrnn._recurrence.arrays import Operands
from jaxrnn._recurrence.products import contract
from jaxrnn._runtime import native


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
    kernel: _Loop
    scan: _Loop
    multiplication: float  # in projection·R
    weight: float  # to write one of its results, and to pack it


# From the machines of docs/cpu.md and docs/performance.md.
_CPU = _Costs(_Loop(100, 0.05, 0.02, 0.5), _Loop(500, 0.07, 0.03, 3), 0.03, 0.5)
_GPU = _Costs(_Loop(500, 3e-4, 3e-6, 0), _Loop(3000, 1e-3, 7e-6, 0), 4e-5, 4e-3)
_TYPICAL_STEPS = 32  # for a symbolic T


def recur_projected(
    settings: passes.Settings, schedule: Schedule, a: Operands, projection: Array
) -> tuple[Array, list[Array]]:
    """y [*, D, P] and the final states."""
    if settings.implementation != "native" and _is_plain_faster(settings, schedule, a, projection):
        y, states = passes.projected.apply(settings, (a, projection))
        return y, states
    return _by_joining(settings, schedule, a, projection)


def _is_plain_faster(
    settings: passes.Settings, schedule: Schedule, a: Operands, projection: Array
) -> bool:
    """On the default device. The answer changes only the speed."""
    (directions, hidden, narrow), columns = projection.shape, a.gates.shape[-1]
    rows, steps = a.gates.shape[1 - schedule.time_axis], schedule.steps
    if not all(isinstance(size, int) for size in (hidden, narrow)):
        return False
    rows = rows if isinstance(rows, int) else 1
    steps = steps if isinstance(steps, int) else _TYPICAL_STEPS
    platform = native.platform_of(native.default_device())
    costs = _CPU if platform == "cpu" else _GPU

    loop = costs.scan
    if settings.implementation is None and not native.why_unavailable(platform):
        square = jax.ShapeDtypeStruct((directions, hidden, columns), a.gates.dtype)
        joined = a._replace(recurrent=square, states=[None, None])
        plan = passes.forward.plan(settings, platform, *arrays.flat(joined))
        if plan.kernel not in (None, "portable") and plan.preferred:
            loop = costs.kernel  # the portable kernel counts as a scan, which it is known to beat
    joining = hidden * columns * (costs.weight + (steps > 1) * narrow * costs.multiplication)
    projecting = rows * hidden * narrow * costs.scan.multiplication
    plain = costs.scan.step(rows, columns, narrow * columns, hidden * narrow)
    return bool(
        steps * plain < joining + steps * (loop.step(rows, columns, hidden * columns) + projecting)
    )


def _by_joining(
    settings: passes.Settings, schedule: Schedule, a: Operands, projection: Array
) -> tuple[Array, list[Array]]:
    """Recurs on the output before its projection, as an LSTM without one does.

    h·R = (output·projection)·R, so the loop's matrix is projection·R. No output need project to
    h0, so the loop starts from zero, and h0·R joins the gates of each row's first step.
    """
    gates, recurrent, (h0, c0) = a.gates, a.recurrent, a.states
    real, acc = settings.form.real, settings.form.acc
    product = functools.partial(jnp.einsum, precision=settings.precision)
    if h0 is not None:
        positions, last = schedule.positions(), schedule.ends() - 1
        starts = [
            positions == (last if back else jnp.zeros_like(last)) for back in schedule.backwards
        ]
        first = jnp.stack(starts, axis=-1)
        # A state that no step reads must reach no gradient, even if it is NaN.
        read = (first & (last >= 0)[..., None]).any(schedule.time_axis).T[..., None]
        h_read = jnp.where(read, h0, 0).astype(real)
        start = product("dbp,dpw->dbw", h_read, recurrent, preferred_element_type=acc)
        start = jnp.expand_dims(start.swapaxes(0, 1), schedule.time_axis)
        gates = (gates.astype(acc) + jnp.where(first[..., None], start, 0)).astype(real)
    if isinstance(schedule.steps, int) and schedule.steps == 1:  # it would multiply only zeros
        joined = jnp.zeros((*projection.shape[:2], recurrent.shape[2]), real)
    else:
        joined = contract("dhp,dpw->dhw", projection, recurrent, lax.Precision.HIGHEST)
    (y,), (h, c) = passes.recur(
        settings, a._replace(gates=gates, recurrent=joined, states=[None, c0])
    )
    y = contract("ijdh,dhp->ijdp", y, projection, settings.precision)
    if schedule.lengths is not None:  # zeros already; this keeps out a NaN in dy's padding
        y = jnp.where(schedule.running()[..., None, None], y, 0)
    h = product("dbh,dhp->dbp", h, projection.astype(acc))
    if h0 is not None:
        h = jnp.where((schedule.ends() > 0).reshape(1, -1, 1), h, h0)
    return y, [h, c]
