"""Lengths and resets, as the time loop takes them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Schedule(NamedTuple):
    """When each row runs and restarts; the same for every layer. `*` is B and T, in x's order."""

    time_axis: int
    steps: Any
    backwards: tuple[bool, ...]  # per direction
    lengths: Any  # int32 [B], or None
    restarts: Any  # bool [*, D], or None: zero the state after this direction takes this position
    fresh: Any  # bool [D, B, 1], or None: zero the state before the first step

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


def schedule_of(
    x: Array, time: int, backwards: tuple[bool, ...], lengths: Any, resets: Any
) -> Schedule:
    if lengths is not None:
        if np.iinfo(lengths.dtype).max > np.iinfo(np.int32).max:
            lengths = jnp.clip(lengths, 0, np.iinfo(np.int32).max)  # so that the cast cannot wrap
        lengths = lengths.astype(jnp.int32)
    schedule = Schedule(time, x.shape[time], backwards, lengths, None, None)
    if resets is None:
        return schedule

    # A sequence that starts at t follows position t-1 going forwards, and t itself going back.
    starts = resets & schedule.running()
    ahead = lax.pad(starts, False, [(-1, 1, 0) if a == time else (0, 0, 0) for a in range(2)])
    at_first = schedule.positions() == 0
    first = (starts & at_first).any(time)
    return schedule._replace(
        restarts=jnp.stack([starts & ~at_first if back else ahead for back in backwards], axis=-1),
        fresh=jnp.stack([first & (not back) for back in backwards])[..., None],
    )
