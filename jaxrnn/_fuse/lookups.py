"""Rewrites the lookup of a token's embedding as the product of a one-hot vector and the table.

Example: `table[token]` becomes `(token[:, None] == arange(len(table))) @ table`, which the kernels
run like any other product.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxrnn._core import jaxprs
from jaxrnn._fuse.graph import Tensor
from jaxrnn._fuse.idioms import Idiom

_Mode = lax.GatherScatterMode


class _Lookup(NamedTuple):
    """A lookup along one `axis` of a table. The lists label axes, as for `einsum`."""

    axis: int
    tokens: list[int]
    result: list[int]  # without the axis of size 1 that a slice leaves
    mode: lax.GatherScatterMode


def lookup(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Idiom | None:
    """A `gather` or a `dynamic_slice` that takes whole rows of a fixed table, as a product."""
    name, table = eqn.primitive.name, inputs[0]
    if name not in ("gather", "dynamic_slice") or table.varying:
        return None
    found = _read(eqn, table.shape, inputs[1].shape)
    if not (found and (jaxprs.is_float(table.aval) or table.dtype == bool)):
        return None

    def product(table: Array, *indices: Array) -> Array:
        if name == "gather":
            position = eqn.params["dimension_numbers"].start_index_map.index(found.axis)
            tokens = lax.index_in_dim(indices[0], position, -1, keepdims=False)
        else:
            tokens = indices[found.axis]
        rows = _rows(found, table, tokens, eqn.params.get("fill_value", 0))
        return rows.reshape(jaxprs.types_of(eqn.outvars)[0].shape)

    return product, inputs


def _read(eqn: JaxprEqn, table: Sequence[int], indices: Sequence[int]) -> _Lookup | None:
    axes, sizes = range(len(table)), eqn.params["slice_sizes"]
    numbers = eqn.params.get("dimension_numbers")
    batched = numbers.operand_batching_dims if numbers else ()
    partial = [axis for axis in axes if sizes[axis] != table[axis] and axis not in batched]
    if len(partial) != 1 or sizes[axis := partial[0]] != 1:
        return None
    if numbers is None:
        return _Lookup(axis, [], [a for a in axes if a != axis], _Mode.CLIP)
    # An index along an axis that is taken whole is clipped to 0, unless it makes the gather fill.
    mode, indexed = eqn.params["mode"], numbers.start_index_map
    if axis not in indexed or (mode == _Mode.FILL_OR_DROP and len(indexed) > 1):
        return None
    shared = dict(zip(numbers.start_indices_batching_dims, batched, strict=True))
    tokens = [shared.get(a, len(table) + a) for a in range(len(indices) - 1)]
    kept = [a for a in axes if a not in (*numbers.collapsed_slice_dims, *batched)]
    sources, rank = (iter(tokens), iter(kept)), len(tokens) + len(kept)
    result = [next(sources[a in numbers.offset_dims]) for a in range(rank)]
    return _Lookup(axis, tokens, [label for label in result if label != axis], mode)


def _rows(found: _Lookup, table: Array, tokens: Array, fill: float) -> Array:
    """The table's row for each token. One that is out of range is treated as in JAX."""
    count, is_boolean = table.shape[found.axis], table.dtype == bool
    tokens = tokens.astype(jnp.int32) if tokens.dtype.itemsize < 4 else tokens
    clipped = jnp.clip(tokens, 0, count - 1)
    one_hot = clipped[..., None] == lax.broadcasted_iota(
        tokens.dtype, (*tokens.shape, count), tokens.ndim
    )
    numbers = table.astype(jnp.float16) if is_boolean else _encoded(table)
    labels = [*found.tokens, found.axis], range(table.ndim)
    rows = jnp.einsum(
        one_hot.astype(numbers.dtype), labels[0], numbers, list(labels[1]), found.result
    )
    rows = rows > 0.5 if is_boolean else _decoded(rows)
    if found.mode == _Mode.CLIP:
        return rows
    axes = [found.result.index(label) for label in found.tokens]
    is_inside = lax.transpose(clipped == tokens, np.argsort(axes).tolist())
    is_inside = lax.broadcast_in_dim(is_inside, rows.shape, sorted(axes))
    # With a promise that it is in range, a token that is not is clipped, and gives no gradient.
    fills = found.mode == _Mode.FILL_OR_DROP
    return lax.select(
        is_inside, rows, lax.full_like(rows, fill) if fills else lax.stop_gradient(rows)
    )


# A product would spread NaN or infinity from the rows that are not looked up, as from the -inf in a
# table of masks. So those pass through the product as codes: huge numbers that every type holds.


def _codes(dtype: np.dtype) -> dict[float, float]:
    sixteenth = 2.0 ** (jnp.finfo(dtype).maxexp - 4)
    return {13 * sixteenth: np.inf, -13 * sixteenth: -np.inf, 11 * sixteenth: np.nan}


def _encoded(table: Array) -> Array:
    """All finite. An entry that happens to equal a code moves by a last place."""
    encoded = table
    for code, meaning in _codes(table.dtype).items():
        encoded = jnp.where(table == code, table * (1 + float(jnp.finfo(table.dtype).eps)), encoded)
        encoded = jnp.where(
            jnp.isnan(table) if np.isnan(meaning) else table == meaning, code, encoded
        )
    return encoded


def _decoded(rows: Array) -> Array:
    added = jnp.zeros_like(rows)
    for code, meaning in _codes(rows.dtype).items():
        added = jnp.where(rows == code, meaning, added)
    return rows + added
