"""A projected LSTM: two products a step, or one by their joined matrix where that is faster.

`recurrent` is [D, P, G*H], `projection` is [D, H, P], and the first state has the width P.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn._cells.cell import Cell
from jaxrnn._cells.named import with_projection
from jaxrnn._layers.schedule import Schedule
from jaxrnn._recurrence import arrays, passes
from jaxrnn._recurrence.arrays import Operands
from jaxrnn._recurrence.products import contract, resized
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
    configure: Callable[[Cell, list[Any]], tuple[passes.Settings, list[Array]]],
    cell: Cell,
    schedule: Schedule,
    a: Operands,
    projection: Array,
    reset_states: list[Any],
) -> tuple[list[Array], list[Array]]:
    """The cell's outputs, of which y and any h are [*, D, P], and the final states.

    `configure` adds the call's options to a cell that resets to those states.
    """
    (reset_h, reset_c), (_, hidden, narrow) = reset_states, projection.shape
    settings, inputs = configure(cell, [None, reset_c])
    if _joins(settings, schedule, a._replace(inputs=inputs), projection):
        return _by_joining(settings, schedule, a._replace(inputs=inputs), projection, reset_h)

    h0, reset_h = jax.tree.map(lambda h: resized(h, 1, hidden), (a.states[0], reset_h))
    settings, inputs = configure(with_projection(cell, narrow), [reset_h, reset_c])
    (gates,), (recurrent,) = a.gates, a.recurrent
    a = a._replace(
        gates=[gates, jnp.zeros_like(gates[..., :hidden])],
        recurrent=[recurrent, projection],
        states=[h0, a.states[1]],
        inputs=inputs,
    )
    outputs, (h, c) = passes.recur(settings, a)
    return [*(y[..., :narrow] for y in outputs[:2]), *outputs[2:]], [h[..., :narrow], c]


def _joins(settings: passes.Settings, schedule: Schedule, a: Operands, projection: Array) -> bool:
    """Whether that is faster, on the default device. A GPU waits for each product in turn."""
    (directions, hidden, narrow), (gates,) = projection.shape, a.gates
    rows, columns, steps = gates.shape[1 - schedule.time_axis], gates.shape[-1], schedule.steps
    if not all(isinstance(size, int) for size in (hidden, narrow)) or narrow > hidden:
        return True
    rows = rows if isinstance(rows, int) else 1
    steps = steps if isinstance(steps, int) else _TYPICAL_STEPS
    platform = native.platform_of(native.default_device())
    costs = _CPU if platform == "cpu" else _GPU

    loop = costs.scan
    if settings.implementation != "xla" and not native.why_unavailable(platform):
        square = jax.ShapeDtypeStruct((directions, hidden, columns), gates.dtype)
        joined = a._replace(recurrent=[square], states=[None, None])
        plan = passes.forward.plan(settings, platform, *arrays.flat(joined))
        if plan.kernel not in (None, "portable") and plan.preferred:
            loop = costs.kernel  # the portable kernel counts as a scan, which it is known to beat
    joining = hidden * columns * (costs.weight + (steps > 1) * narrow * costs.multiplication)
    projecting = rows * hidden * narrow * costs.scan.multiplication
    apart = loop if platform == "cpu" else costs.scan
    in_turn = apart.step(rows, columns, narrow * columns, hidden * narrow)
    at_once = loop.step(rows, columns, hidden * columns) + projecting
    return bool(joining + steps * at_once < steps * in_turn)


def _by_joining(
    settings: passes.Settings, schedule: Schedule, a: Operands, projection: Array, reset_h: Any
) -> tuple[list[Array], list[Array]]:
    """Recurs on the output before its projection, as an LSTM without one does.

    h·R = (output·projection)·R, so the loop's matrix is projection·R. No output need project to
    h0 or to `reset_h`, so the loop has zeros there, and h·R joins the gates of the next step.
    """
    (gates,), (recurrent,), (h0, c0) = a.gates, a.recurrent, a.states
    real, acc, time = settings.form.real, settings.form.acc, schedule.time_axis
    product = functools.partial(jnp.einsum, precision=settings.precision)
    positions = schedule.positions()[..., None]

    def each_direction(flags: Callable[[int, bool], Array]) -> Array:
        return jnp.stack([flags(*pair) for pair in enumerate(schedule.backwards)], axis=-1)

    def anywhere(flags: Array) -> Array:
        return flags.any(time).T[..., None]  # [*, D] -> [D, B, 1]

    def spread(state: Array) -> Array:
        return jnp.expand_dims(state.swapaxes(0, 1), time)  # [D, B, n] -> against [*, D, n]

    def entered(gates: Array, h: Array, at: Array) -> Array:
        # A state that no step reads must reach no gradient, even if it is NaN.
        h = jnp.where(anywhere(at), h, 0).astype(real)
        start = spread(product("dbp,dpw->dbw", h, recurrent, preferred_element_type=acc))
        return (gates.astype(acc) + jnp.where(at[..., None], start, 0)).astype(real)

    first, restarts = each_direction(lambda _, back: schedule.first(back)), schedule.restarts
    at_first, is_masked = positions == first, schedule.mask is not None
    if restarts is not None:
        after = each_direction(lambda d, back: schedule.shifted(restarts[..., d], 1 - 2 * back))
        gates = gates if reset_h is None else entered(gates, reset_h, after)
    if h0 is not None:
        gates = entered(
            gates, h0, at_first & ~after if is_masked and restarts is not None else at_first
        )
    if isinstance(schedule.steps, int) and schedule.steps == 1:  # it would multiply only zeros
        joined = jnp.zeros((*projection.shape[:2], recurrent.shape[2]), real)
    else:
        joined = contract("dhp,dpw->dhw", projection, recurrent, lax.Precision.HIGHEST)
    (y, *every), (h, c) = passes.recur(
        settings, a._replace(gates=[gates], recurrent=[joined], states=[None, c0])
    )

    y = contract("ijdh,dhp->ijdp", y, projection, settings.precision)
    if schedule.lengths is not None:  # zeros already; this keeps out a NaN in dy's padding
        y = jnp.where(schedule.taken()[..., None, None], y, 0)
    h = product("dbh,dhp->dbp", h, projection.astype(acc))
    if h0 is not None:
        h = jnp.where(anywhere(at_first), h, h0)
    backwards = np.array(schedule.backwards)[None, None]
    if restarts is not None and (is_masked or reset_h is not None):  # a chunk may end with one
        last = jnp.where(backwards, 0, jnp.asarray(schedule.steps - 1).astype(jnp.int32))
        h = jnp.where(
            anywhere(restarts & (positions == last)), 0 if reset_h is None else reset_h, h
        )
    if every:
        every[0] = product("ijdh,dhp->ijdp", every[0], projection.astype(acc))
        if h0 is not None:
            waiting = jnp.where(backwards, positions > first, positions < first)
            every[0] = jnp.where(waiting[..., None], spread(h0), every[0])
    return [y, *every], [h, c]
