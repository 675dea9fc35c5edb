"""Sequences of unlike lengths, packed end to end: expanding, padding and unpadding them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrnn._core import asked, checks
from jaxrnn._core.types import ArrayInput, Implementation, PyTree
from jaxrnn._sequence import counts, kernels
from jaxrnn._sequence import rows as _rows


def sequence_expand(
    x: PyTree,
    repeats: ArrayInput,
    *,
    offsets: ArrayInput | None = None,
    total_rows: int | None = None,
    axis: int = 0,
    fill_value: ArrayLike = 0,
    implementation: Implementation = None,
) -> PyTree:
    """Writes each sequence of `x` a number of times, whole: (a b) twice is a b a b.

    Bad concrete counts raise. Traced ones are made harmless: negative repeats count as 0, offsets
    are clamped to the rows of `x` and kept from falling, and the output is cut at `total_rows`.

    Args:
      x: `[N, ...]`, of any dtype, or a tree of such arrays, such as an `LSTMState`. A nested
        list of numbers is one array.
      repeats: `[S]` integers from 0, or one for every sequence.
      offsets: `[S + 1]` integers that start at 0, never fall, and end at N or before. Sequence s
        is rows `offsets[s]` to `offsets[s + 1]`. By default every row is a sequence.
      total_rows: the rows of the output. Needed only when the counts are traced; NumPy counts
        stay concrete under `jit`.
      axis: the axis of the rows; 1 for a recurrent state.
      fill_value: a scalar for the rows past the true total. They pass their gradient to it,
        and none to `x`.
      implementation: None for the fastest, "native" for our kernels or an error that says why
        not, "xla" for plain JAX operations.

    Returns:
      `[total_rows, ...]`, of the dtype of `x`; for a tree, that of each leaf.
    """
    name = "sequence_expand"
    checks.implementation(name, implementation)
    implementation = asked.unless_plain(implementation)
    arrays, structure = _rows.read_tree(name, "x", x, "[N, ...]", 1)

    def expand(path: str, x: jax.Array) -> jax.Array:
        checks.count(name, "axis", axis, least=-x.ndim)
        if axis >= x.ndim:
            raise ValueError(
                f"{name}: axis is {axis}, but {path} has shape {x.shape}, with no such axis."
            )
        along = int(axis) % x.ndim
        rows = sequences = x.shape[along]
        source = f"{path} has {rows} rows along axis {along} and there are no offsets"
        edges = None if offsets is None else counts.read_offsets(name, offsets, rows)
        if edges is not None:
            sequences = edges.shape[0] - 1
            source = f"offsets makes {sequences} sequences"
        times = counts.read_repeats(name, repeats, sequences, source)

        needed = (
            counts.total(name, times, edges, rows) if counts.is_concrete(times, edges) else None
        )
        traced = "offsets" if counts.is_concrete(times) else "repeats"
        total = counts.output_size(name, "total_rows", total_rows, needed, traced)
        fill = _rows.read_fill(name, fill_value, x.dtype)

        index = kernels.index_type(rows, total)
        times = counts.narrowed(times, index)
        edges = None if edges is None else counts.narrowed(edges, index)
        fill = None if needed is not None and needed == total else fill
        return _expand(
            kernels.RowPlacement(x.ndim, along, total, implementation), x, times, edges, fill
        )

    return structure.unflatten([expand(path, array) for path, array in arrays.items()])


@functools.partial(jax.jit, static_argnums=0)
def _expand(
    layout: kernels.RowPlacement,
    x: Array,
    repeats: Array,
    offsets: Array | None,
    fill: Array | None,
) -> Array:
    axis, rows, total = layout.axis, x.shape[layout.axis], layout.rows
    repeats, offsets = jax.tree.map(counts.opaque, (repeats, offsets))
    repeats = jnp.broadcast_to(repeats, (rows if offsets is None else offsets.shape[0] - 1,))

    def expand(data: Array) -> Array:
        own = dataclasses.replace(layout, ndim=data.ndim)  # a PRNG key's bits add axes
        return kernels.expand(own, data, repeats, offsets)[0]

    out = _rows.on_data(expand, x)
    if fill is None:
        return out
    end = kernels.find_starts(repeats, offsets, rows, total)[-1]
    shape = [total if i == axis else 1 for i in range(x.ndim)]
    return _rows.filled(lax.broadcasted_iota(end.dtype, shape, axis) < end, out, fill)


def expanded_offsets(
    offsets: ArrayInput, repeats: ArrayInput, *, total_sequences: int | None = None
) -> jax.Array:
    """The offsets of `sequence_expand`'s output, in which every copy is a sequence.

    Concrete counts give a concrete result, under `jit` too. Traced ones are made harmless as in
    `sequence_expand`, and offsets that would overflow stop at their dtype's largest value.

    Args:
      offsets: `[S + 1]`, as for `sequence_expand`.
      repeats: `[S]` integers from 0, or one for every sequence.
      total_sequences: the sequences of the output. Needed only when `repeats` is traced.

    Returns:
      `[total_sequences + 1]` integers. Spare ones repeat the last.
    """
    name = "expanded_offsets"
    offsets = counts.read_offsets(name, offsets, None)
    sequences = offsets.shape[0] - 1
    repeats = counts.read_repeats(name, repeats, sequences, f"offsets makes {sequences} sequences")
    needed = counts.total(name, repeats, None, sequences) if counts.is_concrete(repeats) else None
    total = counts.output_size(name, "total_sequences", total_sequences, needed, "repeats")
    if isinstance(repeats, np.ndarray) and isinstance(offsets, np.ndarray):
        index = kernels.index_type(0, counts.total(name, repeats, offsets, 0))
        ends = np.cumsum(np.repeat(np.diff(offsets), repeats))
        return counts.constant(np.pad(np.pad(ends, (1, 0)), (0, total - len(ends)), "edge"), index)
    index = kernels.index_type(int(offsets[-1]) if counts.is_concrete(offsets) else 0, total)
    lengths = jnp.diff(counts.opaque(counts.narrowed(offsets, index)))
    lengths = sequence_expand(lengths, repeats, total_rows=total, implementation="xla")
    return kernels.running_total(lengths, jnp.iinfo(lengths.dtype).max)


def sequence_pad(
    x: PyTree, offsets: ArrayInput, *, steps: int | None = None, fill_value: ArrayLike = 0
) -> tuple[PyTree, jax.Array]:
    """Packed sequences as a padded batch, ready for a recurrent layer.

    Bad concrete offsets raise. Traced ones are clamped to the rows of `x` and kept from falling,
    and a sequence is cut at `steps`.

    Args:
      x: `[N, ...]`, of any dtype, or a tree of arrays with the same N.
      offsets: `[S + 1]`, as for `sequence_expand`.
      steps: T. Needed only when `offsets` is traced; by default the longest length.
      fill_value: a scalar for the padding.

    Returns:
      `padded` `[S, T, ...]` and `lengths` `[S]`.
    """
    name = "sequence_pad"
    arrays, structure = _rows.read_tree(name, "x", x, "[N, ...]", 1)
    (rows,) = _rows.leading_shape(name, arrays, 1)
    offsets = counts.read_offsets(name, offsets, rows)
    needed = int(np.diff(offsets).max(initial=0)) if counts.is_concrete(offsets) else None
    steps = counts.output_size(name, "steps", steps, needed, "offsets")

    index = kernels.index_type(rows, steps)
    if isinstance(offsets, np.ndarray):
        lengths = counts.constant(np.diff(offsets), index)
    else:
        lengths = jnp.minimum(jnp.diff(offsets).astype(index), steps)
    first = jnp.asarray(offsets[:-1].astype(index))
    time = lax.iota(index, steps)[None]
    indices, valid = (first[:, None] + time,), time < lengths[:, None]
    padded = [_rows.take(name, a, indices, valid, fill_value) for a in arrays.values()]
    return structure.unflatten(padded), lengths


def sequence_unpad(
    padded: PyTree, lengths: ArrayInput, *, total_rows: int | None = None, fill_value: ArrayLike = 0
) -> tuple[PyTree, jax.Array]:
    """A padded batch as packed sequences: the inverse of `sequence_pad`.

    Bad concrete lengths raise. Traced ones are clamped to 0..T, and the output and its offsets are
    cut at `total_rows`.

    Args:
      padded: `[S, T, ...]`, of any dtype, or a tree of arrays with the same S and T. The
        padding, even NaN, reaches nothing.
      lengths: `[S]` integers from 0 to T.
      total_rows: N. Needed only when `lengths` is traced; by default their sum.
      fill_value: a scalar for the rows past the true total.

    Returns:
      `x` `[N, ...]` and `offsets` `[S + 1]`.
    """
    name = "sequence_unpad"
    arrays, structure = _rows.read_tree(name, "padded", padded, "[S, T, ...]", 2)
    sequences, steps = _rows.leading_shape(name, arrays, 2)
    lengths = counts.read(name, "lengths", lengths)
    if lengths.shape != (sequences,):
        path, array = next(iter(arrays.items()))
        raise ValueError(
            f"{name}: lengths has shape {lengths.shape}, but {path} has shape {array.shape}, so "
            f"it needs ({sequences},). The first axis of padded is the sequences."
        )
    needed = None
    if isinstance(lengths, np.ndarray):
        if isinstance(steps, int) and lengths.max(initial=0) > steps:
            raise ValueError(
                f"{name}: lengths holds {lengths.max()} at index {lengths.argmax()}, but padded "
                f"has only {steps} steps. The second axis of padded is time."
            )
        needed = int(lengths.sum())
    total = counts.output_size(name, "total_rows", total_rows, needed, "lengths")

    index = kernels.index_type(steps, total)
    if isinstance(lengths, np.ndarray):
        offsets = counts.constant(np.pad(np.cumsum(lengths), (1, 0)), index)
    else:
        sizes = jnp.clip(counts.narrowed(lengths, index), 0, steps).astype(index)
        offsets = kernels.running_total(jnp.minimum(sizes, total), total)
    starts = counts.opaque(offsets)
    sequence = kernels.sequence_of_each_row(starts, total)
    indices, valid = (sequence, lax.iota(index, total) - starts[sequence]), sequence < sequences
    packed = [_rows.take(name, a, indices, valid, fill_value) for a in arrays.values()]
    return structure.unflatten(packed), offsets
