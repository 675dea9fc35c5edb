"""A projected LSTM: two products a step, or one by their joined matrix where that is faster.

`recurrent` is [D, P, G*H], `projection` is [D, H, P], and the first state has the width P.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn._dense import passes
from jaxrnn._dense.arrays import Operands, Recurrence
from jaxrnn._dense.cell import TypedCell
from jaxrnn._dense.products import contract, resized
from jaxrnn._layers import joining
from jaxrnn._layers.cells import with_projection
from jaxrnn._layers.schedule import Schedule
from jaxrnn._step.rounding import rounded


def recur_projected(
    configure: Callable[[TypedCell, list[Array | None]], tuple[Recurrence, list[Array]]],
    cell: TypedCell,
    schedule: Schedule,
    a: Operands,
    projection: Array,
    reset_states: list[Array | None],
) -> tuple[list[Array], list[Array]]:
    """Returns the cell's outputs, of which y and any h are [*, D, P], and the final states.

    `configure(cell, reset_states)` adds the call's mask and resets to a cell. It returns the loop's
    settings, and the inputs that it added.
    """
    (reset_h, reset_c), (_, hidden, narrow) = reset_states, projection.shape

    def in_turn() -> tuple[Recurrence, Operands]:
        """The loop with the projection as its second product. h is padded to H units."""
        h0, wide_reset = jax.tree.map(lambda h: resized(h, 1, hidden), (a.states[0], reset_h))
        settings, inputs = configure(with_projection(cell, narrow), [wide_reset, reset_c])
        (gates,), (recurrent,) = a.gates, a.recurrent
        return settings, a._replace(
            gates=[gates, jnp.zeros_like(gates[..., :hidden])],
            recurrent=[recurrent, projection],
            states=[h0, a.states[1]],
            inputs=inputs,
        )

    settings, inputs = configure(cell, [None, reset_c])
    plain = a._replace(inputs=inputs)
    can_split = isinstance(hidden, int) and isinstance(narrow, int) and narrow <= hidden
    if not can_split or joining.joins((settings, plain), apart := in_turn()):
        return _by_joining(settings, schedule, plain, projection, reset_h)
    outputs, (h, c) = passes.recur(*apart)
    return [*(y[..., :narrow] for y in outputs[:2]), *outputs[2:]], [h[..., :narrow], c]


def _by_joining(
    settings: Recurrence, schedule: Schedule, a: Operands, projection: Array, reset_h: Array | None
) -> tuple[list[Array], list[Array]]:
    """Recurs on the output before its projection, as an LSTM without one does.

    h·R = (output·projection)·R, so the loop's matrix is projection·R. No output need project to
    h0 or to `reset_h`, so the loop has zeros there, and h·R joins the gates of the next step.
    """
    (gates,), (recurrent,), (h0, c0) = a.gates, a.recurrent, a.states
    real, acc, time = settings.cell.real, settings.cell.acc, schedule.time_axis
    product = functools.partial(jnp.einsum, precision=settings.precision)
    positions = schedule.positions()[..., None]

    def each_direction(flags: Callable[[int, bool], Array]) -> Array:
        return jnp.stack([flags(*pair) for pair in enumerate(schedule.backwards)], axis=-1)

    def anywhere(flags: Array) -> Array:
        return flags.any(time).T[..., None]  # [*, D] -> [D, B, 1]

    def spread(state: Array) -> Array:
        return jnp.expand_dims(state.swapaxes(0, 1), time)  # [D, B, n] -> against [*, D, n]

    def entered(gates: Array, h: Array, at: Array) -> Array:
        """The gates, with h·R added at the positions `at`."""
        # A state that no step reads must reach no gradient, even if it is NaN.
        h = rounded(jnp.where(anywhere(at), h, 0), real).astype(recurrent.dtype)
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
