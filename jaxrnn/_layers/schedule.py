"""Lengths, masks and resets, as the time loop takes them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Schedule(NamedTuple):
    """When each row runs and restarts; the same for every layer. `*` is B and T, in x's order.

    The step that a direction takes right after a restart is never masked.
    """

    time_axis: int
    steps: Any
    backwards: tuple[bool, ...]  # per direction
    lengths: Any  # int32 [B], or None
    mask: Any = None  # bool [*], or None. It is False past the lengths.
    restarts: Any = None  # bool [*, D], or None: reset after this direction takes this position
    fresh: Any = None  # bool [D, B, 1], or None: reset before the first step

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
        return self.running() if self.mask is None else self.mask  # type: ignore[no-any-return]

    def first(self, back: bool) -> Array:
        """Where a direction takes its first step, or a position past its last; against [*]."""
        if self.mask is None:
            ends = self.ends()
            return ends - 1 if back else jnp.where(ends > 0, 0, jnp.full_like(ends, _NEVER))
        none, extreme = (-1, jnp.max) if back else (_NEVER, jnp.min)
        positions = jnp.where(self.mask, self.positions(), none)
        return extreme(positions, self.time_axis, keepdims=True, initial=none)

    def shifted(self, flags: Array, by: int) -> Array:
        """[*] flags, each that many positions later."""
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
    if mask is not None and any(backwards):
        # Going back, the reset waits for the next step that is taken, and lapses if there is none.
        codes = jnp.where(
            schedule.mask, 2 * schedule.positions() + starts.astype(jnp.int32), _NEVER - 1
        )
        waiting = lax.cummin(codes, time, reverse=True) & 1 == 1
        behind = waiting & schedule.shifted(schedule.mask, 1)
    ahead, first = schedule.shifted(starts, -1), (starts & at_first).any(time)
    return schedule._replace(
        restarts=jnp.stack([behind if back else ahead for back in backwards], axis=-1),
        fresh=jnp.stack([first & (not back) for back in backwards])[..., None],
    )
