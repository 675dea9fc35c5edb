"""Padded sequences in Flax's layout, with any number of batch and feature axes."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core import checks as _checks


class Batch(NamedTuple):
    """`x` is `[*shape, T, *features]`, or `[T, *shape, *features]` if time major."""

    x: jax.Array
    lengths: Any  # [*shape] from 0 to T, or None
    resets: Any  # x without its feature axes, or None
    shape: tuple[int, ...]
    time_major: bool

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else len(self.shape)

    @property
    def steps(self) -> int:
        return self.x.shape[self.time_axis]

    @property
    def step_shape(self) -> tuple[int, ...]:
        return self.x.shape[: self.time_axis] + self.x.shape[self.time_axis + 1 :]

    def valid(self) -> jax.Array | None:
        """Which positions lie within their row's length; None if all do."""
        return None if self.lengths is None else self._time() < self._ends()

    def flip(self, array: jax.Array) -> jax.Array:
        """Reverses each row's own steps, and leaves the padding where it is."""
        if self.lengths is None or self.steps == 0:
            return jnp.flip(array, self.time_axis)
        time, ends = self._time(), self._ends()
        source = time + jnp.where(time < ends, ends - 1 - 2 * time, 0)
        source = jnp.expand_dims(source, tuple(range(source.ndim, array.ndim)))
        return jnp.take_along_axis(array, source, self.time_axis)

    def flipped(self) -> Batch:
        """The batch whose forward run is this one's backward run."""
        resets = self.resets
        if resets is not None:
            # A sequence that starts at t is left after t, so the reset comes one later.
            resets = jnp.roll(self.flip(resets), 1, self.time_axis) & (self._time() > 0)
        return self._replace(x=self.flip(self.x), resets=resets)

    def _time(self) -> jax.Array:
        shape = (*self.shape, self.steps)
        if self.time_major:
            shape = (self.steps, *self.shape)
        return jax.lax.broadcasted_iota(jnp.int32, shape, self.time_axis)

    def _ends(self) -> jax.Array:
        return jnp.expand_dims(self.lengths, self.time_axis)


def checked_batch(
    inputs: Any, seq_lengths: Any, resets: Any, feature_axes: int, time_major: bool
) -> Batch:
    """The arguments of `RNN.__call__`, checked against one another."""
    x = jnp.asarray(_checks.array("RNN", "inputs", inputs))
    if x.ndim <= feature_axes:
        raise ValueError(
            f"RNN: inputs has shape {x.shape}, but needs a time axis before the cell's "
            f"{feature_axes} feature axes. One step of a batch is inputs[:, None]."
        )
    positions = x.shape[: x.ndim - feature_axes]
    shape = positions[1:] if time_major else positions[:-1]
    batch = Batch(x, None, None, shape, time_major)
    if seq_lengths is not None:
        batch = batch._replace(lengths=_checked_lengths(seq_lengths, batch))
    if resets is not None:
        resets = jnp.asarray(_checks.array("RNN", "resets", resets))
        if resets.dtype != bool or resets.shape != positions:
            raise ValueError(
                f"RNN: resets is {_checks.describe(resets)}, but must be booleans of shape "
                f"{positions}: inputs without its feature axes."
            )
    return batch._replace(resets=resets)


def _checked_lengths(lengths: Any, batch: Batch) -> jax.Array:
    lengths = _checks.array("RNN", "seq_lengths", lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer) or lengths.shape != batch.shape:
        raise ValueError(
            f"RNN: seq_lengths is {_checks.describe(lengths)}, but must be integers of shape "
            f"{batch.shape}, the batch axes of inputs {batch.x.shape} with "
            f"time_major={batch.time_major}."
        )
    known = _checks.known_values(lengths).astype(np.int64)
    bad = known[(known < 0) | (known > batch.steps)] if isinstance(batch.steps, int) else ()
    if len(bad):
        raise ValueError(
            f"RNN: seq_lengths holds {bad[0]}, but inputs has {batch.steps} steps, so each "
            f"must be from 0 to {batch.steps}."
        )
    return jnp.clip(jnp.asarray(lengths).astype(int), 0, batch.steps).astype(jnp.int32)
