"""Padded sequences in Flax's layout, with any number of batch and feature axes.

Flax's `RNN` runs every step, padding included. `seq_lengths` decides only two things: the order of
a reversed run, and the step whose carry is returned. Both are index arithmetic that accepts any
integer, and a trained model may depend on the result, so this module repeats that arithmetic.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrnn._core import checks
from jaxrnn._core.types import ArrayInput


class Batch(NamedTuple):
    """`x` is `[*shape, T, *features]`, or `[T, *shape, *features]` if time major."""

    x: jax.Array
    lengths: jax.Array | None  # [*shape] of any integers, or None
    resets: jax.Array | None  # x without its feature axes, or None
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

    def flip(self, array: jax.Array) -> jax.Array:
        """Reverses each row's own steps, and then its padding. Two flips undo each other.

        With length 3, the steps 0 1 2 3 4 become 2 1 0 4 3. A length counts modulo T.
        """
        if self.lengths is None:
            return jnp.flip(array, self.time_axis)
        lengths = jnp.expand_dims(self.lengths.astype(int), self.time_axis)
        source = (self.steps - 1 - self._time() + lengths) % self.steps
        source = jnp.expand_dims(source, tuple(range(source.ndim, array.ndim)))
        return jnp.take_along_axis(array, source, self.time_axis, mode="promise_in_bounds")

    def flipped(self) -> Batch:
        """The batch whose forward run is this one's backward run."""
        resets = self.resets
        if resets is not None:
            # A sequence that starts at t is left after t, so the reset comes one later.
            resets = jnp.roll(self.flip(resets), 1, self.time_axis) & (self._time() > 0)
        return self._replace(x=self.flip(self.x), resets=resets)

    def at_last_step(self, history: jax.Array, time_axis: int) -> jax.Array:
        """Each row's value at the index `length - 1`, from an array with the batch axes and time.

        So a row of length 0 gets the value after all the padding. As in any JAX indexing, an
        index that is out of range reads the nearest step, and passes no gradient back.
        """

        def pick(row: jax.Array, length: jax.Array) -> jax.Array:
            return row[length[None] - 1][0]  # An array of indices, which is a gather as in Flax.

        for _ in self.shape:
            pick = jax.vmap(pick, (0 if time_axis else 1, 0))
        assert self.lengths is not None
        return pick(history, self.lengths)

    def _time(self) -> jax.Array:
        shape = (*self.shape, self.steps)
        if self.time_major:
            shape = (self.steps, *self.shape)
        return jax.lax.broadcasted_iota(int, shape, self.time_axis)


def checked_batch(
    inputs: ArrayInput,
    seq_lengths: ArrayInput | None,
    resets: ArrayInput | None,
    feature_axes: int,
    time_major: bool,
) -> Batch:
    """The arguments of `RNN.__call__`, checked against one another."""
    x = jnp.asarray(checks.array("RNN", "inputs", inputs))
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
        resets = jnp.asarray(checks.array("RNN", "resets", resets))
        if resets.dtype != bool or resets.shape != positions:
            raise ValueError(
                f"RNN: resets is {checks.describe(resets)}, but must be booleans of shape "
                f"{positions}: inputs without its feature axes."
            )
    return batch._replace(resets=resets)


def _checked_lengths(given: ArrayInput, batch: Batch) -> jax.Array | None:
    """One length for each row, or None if there is no step to choose."""
    lengths = jnp.asarray(checks.array("RNN", "seq_lengths", given))
    if lengths.dtype == bool:
        lengths = lengths.astype(int)
    if lengths.size == 1:
        lengths = lengths.reshape([1] * len(batch.shape))
    sizes = zip(lengths.shape, batch.shape, strict=False)
    fits = lengths.ndim == len(batch.shape) and all(size in (1, rows) for size, rows in sizes)
    if not jnp.issubdtype(lengths.dtype, jnp.integer) or not fits:
        raise ValueError(
            f"RNN: seq_lengths is {checks.describe(lengths)}, but must be integers of shape "
            f"{batch.shape}, the batch axes of inputs {batch.x.shape} with "
            f"time_major={batch.time_major}."
        )
    return None if batch.steps == 0 else jnp.broadcast_to(lengths, batch.shape)
