"""Repeats, offsets and lengths. Concrete ones are checked in NumPy; traced ones are made harmless.

`name` is the public function, with which each message starts.
"""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxrnn._core import checks
from jaxrnn._core.types import ArrayInput

Counts = np.ndarray | jax.Array  # int64 in NumPy if concrete; otherwise int32 or int64


def is_concrete(*counts: Counts | None) -> bool:
    return all(c is None or isinstance(c, np.ndarray) for c in counts)


def whole(array: jax.Array, *axes: int) -> jax.Array:
    """In an Explicit mesh, `array` with those axes on every device."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec[axis] for axis in axes):
        return array
    spec = (None if axis in axes else entry for axis, entry in enumerate(sharding.spec))
    return jax.sharding.reshard(array, NamedSharding(sharding.mesh, PartitionSpec(*spec)))


def read(name: str, argument: str, value: ArrayInput) -> Counts:
    """Integers of any shape. Concrete ones must not be negative."""
    value = checks.array(name, argument, value)
    if isinstance(value, np.ndarray) and value.size == 0:  # NumPy makes [] a float array
        return value.astype(np.int64)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(
            f"{name}: {argument} has dtype {value.dtype}, but must be integers. "
            "Round it, and cast it with astype(int)."
        )
    known = checks.known_values(value)
    if known.size and int(known.min()) < 0:
        raise ValueError(
            f"{name}: {argument} holds {known.min()} at index {known.argmin()}, but must not be "
            "negative. Clip it at 0."
        )
    if known.size and int(known.max()) >= 2**63:
        raise ValueError(
            f"{name}: {argument} holds {known.max()} at index {known.argmax()}, which is too "
            "large. Did a subtraction of unsigned integers go below 0?"
        )
    if isinstance(value, np.ndarray) or (
        not isinstance(value, jax.core.Tracer) and value.is_fully_addressable
    ):
        return known.astype(np.int64).reshape(value.shape)
    signed = jnp.dtype(jnp.int64 if value.dtype.itemsize == 8 else jnp.int32)
    if value.dtype in (jnp.uint32, jnp.uint64):
        value = jnp.minimum(value, jnp.iinfo(signed).max)
    return whole(value.astype(signed), *range(value.ndim))


def read_offsets(
    name: str, value: ArrayInput, rows: int | None, argument: str = "offsets"
) -> Counts:
    """[S + 1] offsets into `rows` rows, if their number is known."""
    offsets = read(name, argument, value)
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"{name}: {argument} has shape {offsets.shape}, but S sequences need (S + 1,): "
            "0, and then where each one ends."
        )
    if not isinstance(offsets, np.ndarray):
        limit = jnp.iinfo(offsets.dtype).max
        limit = min(limit, rows) if isinstance(rows, int) else limit if rows is None else rows
        return lax.cummax(jnp.clip(offsets, 0, limit))
    cumulative = (
        "Offsets are cumulative: lengths [2, 0, 3] are offsets [0, 2, 2, 5], "
        "which np.cumsum([0, *lengths]) gives."
    )
    if offsets[0] != 0:
        raise ValueError(
            f"{name}: {argument} starts at {offsets[0]}, but must start at 0. {cumulative}"
        )
    if (falls := np.flatnonzero(np.diff(offsets) < 0)).size:
        i = falls[0]
        raise ValueError(
            f"{name}: {argument} falls from {offsets[i]} to {offsets[i + 1]} at index {i + 1}, "
            f"but must never fall. {cumulative}"
        )
    if isinstance(rows, int) and offsets[-1] > rows:
        raise ValueError(
            f"{name}: {argument} ends at {offsets[-1]}, but x has only {rows} rows. "
            "The offsets must end there or before; check which axis holds the rows."
        )
    return offsets


def read_repeats(name: str, value: ArrayInput, sequences: int, source: str) -> Counts:
    """[S] repeats, or one for all. `source` says where the number of sequences comes from."""
    repeats = read(name, "repeats", value)
    if repeats.shape not in ((), (sequences,)):
        raise ValueError(
            f"{name}: repeats has shape {repeats.shape}, but {source}, so it needs "
            f"({sequences},). Give one count for each sequence, or a scalar for all."
        )
    return repeats


def total(name: str, repeats: Counts, offsets: Counts | None, rows: int) -> int:
    """The rows that concrete counts ask for. With no offsets, each of the `rows` is a sequence."""
    lengths = 1 if offsets is None else np.diff(offsets)
    if np.sum(repeats.astype(np.float64) * lengths) > 2.0**62:
        raise ValueError(
            f"{name}: repeats, which reaches {repeats.max()}, asks for more than 2**62 rows. "
            "Clip it to what the output can hold."
        )
    copies = rows if offsets is None and repeats.ndim == 0 else 1  # `rows` may be symbolic
    return int(np.sum(repeats * lengths)) * copies


def output_size(
    name: str, argument: str, given: int | None, needed: int | None, traced: str
) -> int:
    """A size that defaults to what concrete counts need. `needed` is None for traced ones."""
    if given is None:
        if needed is None:
            raise ValueError(
                f"{name}: {traced} is traced, so the output's size is unknown. Pass {argument}, "
                f"a static upper bound, or keep {traced} concrete, as NumPy arrays stay under jit."
            )
        return needed
    checks.count(name, argument, given, least=0)
    if not isinstance(given, numbers.Integral):  # symbolic
        return given
    if isinstance(needed, int) and given < needed:
        raise ValueError(
            f"{name}: {argument} is {given}, but the counts need {needed}. "
            "Raise it, or leave it out."
        )
    return int(given)


def narrowed(counts: Counts, dtype: np.dtype) -> Counts:
    """Concrete counts as `dtype`, which holds all that matter. Traced ones at least that wide."""
    if isinstance(counts, np.ndarray):
        return np.asarray(np.minimum(counts, np.iinfo(dtype).max), dtype)
    return counts if counts.dtype == jnp.int64 else counts.astype(dtype)


def constant(offsets: np.ndarray, dtype: np.dtype) -> Any:
    """An array that stays concrete under `jit`, so that it can size the next operation."""
    with jax.ensure_compile_time_eval():
        array = jnp.asarray(offsets.astype(dtype))
    # An eager `shard_map` traces even this.
    return offsets.astype(dtype) if isinstance(array, jax.core.Tracer) else array


def opaque(counts: Counts) -> jax.Array:
    """Keeps XLA from folding what follows from constant counts: it takes 30 s for a million."""
    array = jnp.asarray(counts)
    return lax.optimization_barrier(array) if array.ndim else array
