"""`sequence_expand` and its gradient: two linear primitives, each the other's transpose.

Both take `(array, repeats, offsets)`. The counts are int32 or int64, and may hold any values,
except that `offsets` (None if every row is a sequence) must never fall.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxrnn._core import checks
from jaxrnn._core.primitive import Arrays, Operation, Plan, Shapes, call_kernel, count_bytes
from jaxrnn._core.sharding import Sides

# As in native/plan/expansion.h. The handlers refuse a workspace that is too small.
_FOLD, _SCAN_WORDS = 64, 272


@dataclasses.dataclass(frozen=True)
class RowPlacement:
    """Where the rows lie in the array that is expanded or summed, and how many the result has."""

    ndim: int  # of the array
    axis: int  # along which its rows lie
    rows: int  # of the result
    implementation: str | None
    group_axes: int = 0  # leading axes that the counts have too: one per `vmap` over them

    def flat(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape as [groups, planes, rows, width]."""
        first, axis = self.group_axes, self.axis
        parts = shape[:first], shape[first:axis], shape[axis : axis + 1], shape[axis + 1 :]
        return tuple(map(math.prod, parts))

    def result(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return *shape[: self.axis], self.rows, *shape[self.axis + 1 :]


def running_total(sizes: jax.Array, limit: int) -> jax.Array:
    """[S] sizes from 0 to `limit` -> [S + 1] sums from 0, which stop at `limit`."""
    # Unsigned sums wrap only after one of them has reached the limit, and cummax holds that one.
    unsigned = jnp.dtype(f"uint{8 * sizes.dtype.itemsize}")
    sums = jnp.cumsum(jnp.pad(sizes, (1, 0)).astype(unsigned), dtype=unsigned)
    return lax.cummax(jnp.minimum(sums, unsigned.type(limit))).astype(sizes.dtype)


def find_starts(repeats: jax.Array, offsets: jax.Array | None, rows: int, total: int) -> jax.Array:
    """[S + 1]: where each sequence's copies begin and the last one's end, cut at `total`."""
    index = index_type(rows, total, repeats.dtype)
    sizes = jnp.clip(repeats.astype(index), 0, total)
    if offsets is not None:
        lengths = jnp.diff(jnp.clip(offsets.astype(index), 0, rows))
        sizes = jnp.where(sizes > total // jnp.maximum(lengths, 1), total, sizes * lengths)
    return running_total(sizes, total)


def index_type(rows: int, total: int, least: DTypeLike = jnp.int32) -> np.dtype:
    """A type that counts that many rows."""
    if not any(isinstance(n, int) and n >= 2**31 for n in (rows, total)):
        return jnp.dtype(least)
    if not jax.config.values["jax_enable_x64"]:
        raise ValueError(
            f"{max(rows, total)} rows need 64-bit indices, but JAX has 64-bit types turned off. "
            'Call jax.config.update("jax_enable_x64", True) first.'
        )
    return jnp.dtype(jnp.int64)


def sequence_of_each_row(starts: jax.Array, total: int) -> jax.Array:
    """[total]: the s with starts[s] <= row < starts[s + 1], or S for rows past them all."""
    marks = jnp.zeros(total, starts.dtype).at[starts[1:]].add(1, mode="drop")
    return jnp.cumsum(marks, dtype=starts.dtype)


def _sources(repeats: jax.Array, offsets: jax.Array | None, rows: int, total: int) -> jax.Array:
    """[total]: the packed row that each expanded row copies, or `rows` for none."""
    starts = find_starts(repeats, offsets, rows, total)
    sequence = sequence_of_each_row(starts, total)
    if offsets is None:
        return sequence
    offsets = jnp.clip(offsets.astype(starts.dtype), 0, rows)
    lengths = jnp.pad(jnp.diff(offsets), (0, 1), constant_values=1)
    within = (lax.iota(starts.dtype, total) - starts[sequence]) % lengths[sequence]
    return jnp.where(sequence < repeats.shape[0], offsets[sequence] + within, rows)


class _LinearOperation(Operation[RowPlacement]):
    linear = True
    target: str

    def _flat(
        self, settings: RowPlacement, run: Callable[..., jax.Array], *operands: Any
    ) -> Arrays:
        """`run` on an array [groups, planes, rows, width] and counts [groups, n]."""
        array, *counts = operands
        counts = jax.tree.map(lambda c: c.reshape(math.prod(c.shape[:-1]), c.shape[-1]), counts)
        value = run(array.reshape(settings.flat(array.shape)), *counts)
        return [value.reshape(settings.result(array.shape))]

    def _workspace(
        self, settings: RowPlacement, platform: str, array: jax.Array, repeats: jax.Array
    ) -> Shapes:
        groups, planes, rows, width = settings.flat(array.shape)
        scratch = 8 * _SCAN_WORDS
        if self is sum_copies:
            scratch += planes * (rows // (_FOLD - 1)) * width * max(array.dtype.itemsize, 4)
        sizes = 8 * (repeats.shape[-1] + 1), 0 if platform == "cpu" else scratch
        return [jax.ShapeDtypeStruct((groups * size,), jnp.uint8) for size in sizes]

    def label(self, settings: RowPlacement, transposed: bool = False) -> str:
        gradient = (self is sum_copies) != transposed
        return "sequence_expand_backward" if gradient else "sequence_expand"

    def results(self, settings: RowPlacement, /, *operands: Any) -> Shapes:
        return [jax.ShapeDtypeStruct(settings.result(operands[0].shape), operands[0].dtype)]

    def axes(self, settings: RowPlacement) -> Sides:
        array = tuple(None if i == settings.axis else f"axis{i}" for i in range(settings.ndim))
        counts = (*array[: settings.group_axes], None)
        return [array, counts, counts], [array]

    def with_mapped_axis(
        self, settings: RowPlacement, mapped: Sequence[bool]
    ) -> tuple[RowPlacement, str]:
        group_axes = settings.group_axes + any(mapped[1:])
        grown = dataclasses.replace(
            settings, ndim=settings.ndim + 1, axis=settings.axis + 1, group_axes=group_axes
        )
        return grown, f"axis{0 if any(mapped[1:]) else group_axes}"

    def transpose(
        self, settings: RowPlacement, cotangents: Arrays, *operands: Any
    ) -> Arrays | None:
        if cotangents[0] is None:
            return None
        array, *counts = operands
        back = dataclasses.replace(settings, rows=array.shape[settings.axis])
        other = expand if self is sum_copies else sum_copies
        return [*other(back, cotangents[0], *counts), None, None]

    def plan(self, settings: RowPlacement, platform: str, /, *operands: Any) -> Plan:
        array, repeats, _ = operands
        if self is sum_copies:
            if array.dtype not in checks.FLOAT_TYPES and array.dtype.kind != "c":
                return Plan(None, f"no kernel adds numbers of type {array.dtype}")
        elif jax.dtypes.itemsize_bits(array.dtype) % 8 and array.dtype != bool:
            return Plan(None, f"the kernels move whole bytes, and {array.dtype} is narrower")
        workspace = count_bytes(self._workspace(settings, platform, array, repeats))
        return Plan(self.target.removeprefix("jaxrnn_"), "", workspace_bytes=workspace)

    def kernel(self, settings: RowPlacement, platform: str, /, *operands: Any) -> Arrays:
        workspace = self._workspace(settings, platform, *operands[:2])

        def run(array: jax.Array, *counts: jax.Array | None) -> jax.Array:
            dtype = array.dtype
            # The FFI does not know every 8-bit float.
            disguise = dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating)
            array = array.view(jnp.uint8) if disguise else array
            shape = (*array.shape[:2], settings.rows, array.shape[3])
            result = jax.ShapeDtypeStruct(shape, array.dtype)
            return call_kernel(self.target, [array, *counts], [result, *workspace])[0].view(dtype)

        return self._flat(settings, run, *operands)


class _Expand(_LinearOperation):
    target = "jaxrnn_expand"

    def reference(self, settings: RowPlacement, /, *operands: Any) -> Arrays:
        def one(x: jax.Array, repeats: jax.Array, offsets: jax.Array | None) -> jax.Array:
            sources = _sources(repeats, offsets, x.shape[1], settings.rows)
            return jnp.pad(x, ((0, 0), (0, 1), (0, 0))).at[:, sources].get(mode="clip")

        return self._flat(settings, jax.vmap(one), *operands)


class _SumCopies(_LinearOperation):
    target = "jaxrnn_sum_copies"

    def reference(self, settings: RowPlacement, /, *operands: Any) -> Arrays:
        def one(dy: jax.Array, repeats: jax.Array, offsets: jax.Array | None) -> jax.Array:
            sources = _sources(repeats, offsets, settings.rows, dy.shape[1])
            wide = dy.astype(jnp.float32) if dy.dtype.itemsize < 4 else dy
            sums = jnp.zeros((dy.shape[0], settings.rows, dy.shape[2]), wide.dtype)
            return sums.at[:, sources].add(wide, mode="drop").astype(dy.dtype)

        return self._flat(settings, jax.vmap(one), *operands)


expand = _Expand("sequence_expand")
sum_copies = _SumCopies("sequence_sum_copies")
