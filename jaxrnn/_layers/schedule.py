"""Lengths, masks and resets, as the time loop takes them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn._dense.arrays import Size


class Schedule(NamedTuple):
    """When each row runs and restarts; the same for every layer. `*` is B and T, in x's order.

    Callers say where a sequence *starts*, and a cell resets its states *after* a step. So `resets`
    of [0, 0, 1, 0] become `restarts` of [0, 1, 0, 0] going forwards, and [0, 0, 1, 0] going back.
    The step that a direction takes right after a restart is never masked.
    """

    time_axis: int
    steps: Size
    backwards: tuple[bool, ...]  # per direction
    lengths: Array | None  # int32 [B]
    mask: Array | None = None  # bool [*]. It is False past the lengths.
    restarts: Array | None = None  # bool [*, D]: reset after this direction takes this position
    fresh: Array | None = None  # bool [D, B, 1]: reset before the first step

    def positions(self) -> Array:
        return jnp.expand_dims(lax.iota(jnp.int32, self.steps), 1 - self.time_axis)

    def ends(self) -> Array:
        """Each row's length, to broadcast against [*]."""
        steps = jnp.asarray(self.steps).astype(jnp.int32)
        if self.lengths is None:
            return steps.reshape(1, 1)
        return jnp.expand_dims(jnp.minimum(self.lengths, steps), self.time_axis)

    def running(self) -> Array:
        return self.positions() < self.ends()

    def taken(self) -> Array:
        """The steps that pass both the lengths and the mask."""
        return self.running() if self.mask is None else self.mask

    def first(self, back: bool) -> Array:
        """The position of each row's first step in a direction; out of range if it takes none."""
        if self.mask is None:
            ends = self.ends()
            return ends - 1 if back else jnp.where(ends > 0, 0, jnp.full_like(ends, _NEVER))
        none, extreme = (-1, jnp.max) if back else (_NEVER, jnp.min)
        positions = jnp.where(self.mask, self.positions(), none)
        return extreme(positions, self.time_axis, keepdims=True, initial=none)

    def shifted(self, flags: Array, by: int) -> Array:
        """Moves flags [*] `by` positions later in time, and fills in False."""
        widths = [(by, -by, 0) if axis == self.time_axis else (0, 0, 0) for axis in range(2)]
        return lax.pad(flags, False, widths)

    def direction(self, d: int) -> "Schedule":
        restarts = jax.tree.map(lambda a: a[..., d : d + 1], self.restarts)
        return self._replace(backwards=self.backwards[d : d + 1], restarts=restarts, fresh=None)


_NEVER = np.iinfo(np.int32).max


def schedule_of(
    x: Array, time: int, backwards: tuple[bool, ...], lengths: Any, mask: Any, resets: Any
) -> Schedule:
    if lengths is not None:
        if np.iinfo(lengths.dtype).max > _NEVER:
            lengths = jnp.clip(lengths, 0, _NEVER)  # so that the cast cannot wrap
        lengths = lengths.astype(jnp.int32)
    schedule = Schedule(time, x.shape[time], backwards, lengths)
    if mask is not None:
        schedule = schedule._replace(mask=mask & schedule.running())
        # Padding at the end then costs no time, and a row with no steps reads no state.
        schedule = schedule._replace(lengths=schedule.first(back=True).squeeze(time) + 1)
    if resets is None:
        return schedule

    # A sequence that starts at t follows position t-1 going forwards, and t itself going back.
    starts, at_first = resets & schedule.taken(), schedule.positions() == 0
    behind = starts & ~at_first
    if schedule.mask is not None and any(backwards):
        # Going back, the reset waits for the next step that is taken, and lapses if there is none.
        # A code holds a position and, in its last bit, whether a sequence starts there.
        codes = 2 * schedule.positions() + starts.astype(jnp.int32)
        codes = jnp.where(schedule.mask, codes, _NEVER - 1)
        waiting = lax.cummin(codes, time, reverse=True) & 1 == 1
        behind = waiting & schedule.shifted(schedule.mask, 1)
    ahead, first = schedule.shifted(starts, -1), (starts & at_first).any(time)
    return schedule._replace(
        restarts=jnp.stack([behind if back else ahead for back in backwards], axis=-1),
        fresh=jnp.stack([first & (not back) for back in backwards])[..., None],
    )
