"""Rewrites a product with fixed sparse weights as one with a dense matrix, made before the loop.

The sum has the same terms and many zeros. So it has the same value, unless a row of the operand
holds NaN or infinity, which the zeros then spread along that row.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxrnn._core import jaxprs
from jaxrnn._fuse.graph import Node, Tensor
from jaxrnn._fuse.idioms import Idiom

_EXACT = lax.Precision.HIGHEST  # as a sparse product is
_TILE = 32  # a GPU multiplies float32 fast only if its zeros come in tiles of this side


def library_product(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Idiom | None:
    """A product of `jax.experimental.sparse`: with a BCOO, BCSR, COO or CSR matrix."""
    name, params, (*matrix, operand) = eqn.primitive.name, eqn.params, inputs
    if name not in jaxprs.SPARSE_PRODUCTS or any(value.varying for value in matrix):
        return None
    (result,) = jaxprs.types_of(eqn.outvars)
    if not all(jaxprs.is_float(v) for v in (result, matrix[0].aval, operand.aval)):
        return None
    from jax.experimental import sparse  # slow to import, and the caller has done so

    layout = getattr(sparse, name.partition("_")[0].upper())
    info = params.get("lhs_spinfo") or params.get("spinfo")
    shape = list(info.shape if info else params["shape"])
    plain = ((0 if params.get("transpose") else 1,), (0,)), ((), ())
    summed, batch = params.get("dimension_numbers", plain)
    # `vmap` gives a matrix that it does not map a leading axis, of size 1 in the matrix's arrays.
    shared = [axis for axis in batch[0] if all(v.shape[axis] == 1 for v in matrix)]
    shared = [axis for axis in shared if axis < len(matrix[1].shape) - 1 - (name[1] == "c")]

    def product(*arrays: Array) -> Array:
        *parts, x = (a.astype(result.dtype) if jaxprs.is_float(a) else a for a in arrays)
        own = [axis for axis in range(len(shape)) if axis not in shared]
        parts = [part.squeeze(shared) for part in parts]
        dense = layout(tuple(parts), shape=tuple(shape[axis] for axis in own)).todense()
        joined = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
        labels = [joined.get(axis, len(shape) + axis) for axis in range(x.ndim)]
        free = [label for label in (*own, *labels) if label not in joined.values()]
        return jnp.einsum(dense, own, x, labels, [*batch[0], *free], precision=_EXACT)

    return product, inputs


class _Terms(NamedTuple):
    """Elements of a `source`, gathered along one axis and each multiplied by fixed factors."""

    gather: Node
    axis: int  # of the source
    # For each axis of the terms, the source's axis that it is; None for one that counts entries.
    origins: list[int | None]
    fixed: list[Tensor]  # the indices, and then the factors
    # (one row of the source, the fixed arrays, whether to multiply) -> its terms. The row and its
    # terms have size 1 along all the source's other axes.
    of_row: Callable[[Array, Sequence[Array], bool], Array]


def _gathered(node: Node) -> _Terms | None:
    (source, indices), params = node.inputs, node.params
    numbers, fill = params["dimension_numbers"], params["fill_value"]
    (axis, *more), others = numbers.start_index_map or [0, 0], list(range(len(source.shape)))
    whole = tuple(1 if a == axis else n for a, n in enumerate(source.shape))
    is_plain = numbers.collapsed_slice_dims == (axis,) and not numbers.operand_batching_dims
    is_linear = params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or not fill or math.isnan(fill)
    if more or indices.varying or tuple(params["slice_sizes"]) != whole:
        return None
    others.remove(axis)
    origins = dict(zip(numbers.offset_dims, others, strict=False))

    def of_row(row: Array, fixed: Sequence[Array], _: bool) -> Array:
        return lax.gather(
            row, fixed[0], numbers, (1,) * row.ndim, mode=params["mode"], fill_value=fill
        )

    axes = range(len(node.outputs[0].shape))
    terms = _Terms(node, axis, list(map(origins.get, axes)), [indices], of_row)
    return terms if is_plain and is_linear else None


def _terms(tensor: Tensor) -> _Terms | None:
    """What the tensor is, if only transposes and fixed factors lie between it and a gather."""
    node = tensor.node
    if node is None or node.name not in ("gather", "mul", "transpose"):
        return None
    if node.name == "gather":
        return _gathered(node)
    operand, *factors = sorted(node.inputs, key=lambda value: not value.varying)
    if not (terms := _terms(operand)) or any(value.varying for value in factors):
        return None
    if not factors:
        order = node.params["permutation"]
        return terms._replace(
            origins=[terms.origins[axis] for axis in order],
            of_row=lambda *arguments: lax.transpose(terms.of_row(*arguments), order),
        )

    def of_row(row: Array, fixed: Sequence[Array], multiplies: bool) -> Array:
        before = terms.of_row(row, fixed[:-1], multiplies)
        return before * fixed[-1] if multiplies else before

    sizes = zip(terms.origins, factors[0].shape, strict=False)
    by_row = any(origin is not None and size != 1 for origin, size in sizes)
    is_plain = operand.shape == tensor.shape and operand.dtype == tensor.dtype and not by_row
    return terms._replace(fixed=[*terms.fixed, *factors], of_row=of_row) if is_plain else None


def _matrix(terms: _Terms, fixed: Sequence[Array], targets: Array, width: int) -> Array:
    """[the source's units, width]. `targets` say to which column each term adds, if to any."""
    source = terms.gather.inputs[0]
    depth = source.shape[terms.axis]
    shape = [depth if axis == terms.axis else 1 for axis in range(len(source.shape))]
    factors = terms.of_row(jnp.ones(shape, source.dtype), fixed, True)
    units = terms.of_row(lax.broadcasted_iota(jnp.float32, shape, terms.axis), fixed, False)
    # An index that is out of range may fill with NaN, which then stands in the matrix too.
    places = jnp.nan_to_num(units).astype(jnp.int32), jnp.broadcast_to(targets, units.shape)
    zeros = jnp.zeros((depth, width), source.dtype)
    return zeros.at[places].add(factors, mode="drop", wrap_negative_indices=False)


def _times(terms: _Terms, source: Array, matrix: Array, origins: Sequence[int | None]) -> Array:
    """The product, whose axes have these `origins`. None stands for the matrix's columns."""
    result = [source.ndim if origin is None else origin for origin in origins]
    operands = source, list(range(source.ndim)), matrix, [terms.axis, source.ndim]
    return jnp.einsum(*operands, result, precision=_EXACT)


def edge_list(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Idiom | None:
    """`segment_sum(weights * h[senders], receivers)`, or the same by `.at[receivers].add`."""
    if eqn.primitive.name != "scatter-add" or inputs[1].varying:
        return None
    (base, indices, updates), numbers = inputs, eqn.params["dimension_numbers"]
    terms, (axis, *more) = _terms(updates), numbers.scatter_dims_to_operand_dims or [0, 0]
    if not (terms and jaxprs.is_float(base.aval)) or more or numbers.operand_batching_dims:
        return None
    rows = [a for a, origin in enumerate(terms.origins) if origin is not None]
    others = [size for a, size in enumerate(base.shape) if a != axis]
    is_plain = numbers.inserted_window_dims == (axis,) and [*numbers.update_window_dims] == rows
    if not is_plain or [updates.shape[a] for a in rows] != others:
        return None

    def product(base: Array, indices: Array, source: Array, *fixed: Array) -> Array:
        width, targets = base.shape[axis], jnp.expand_dims(indices[..., 0], rows)
        if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
            targets = jnp.clip(targets, 0, width - 1)
        origins = [terms.origins[a] for a in rows]
        origins.insert(axis, None)
        return base + _times(terms, source, _matrix(terms, fixed, targets, width), origins)

    return product, [base, indices, terms.gather.inputs[0], *terms.fixed]


def neighbour_list(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Idiom | None:
    """`(weights * h[neighbours]).sum(-1)`, where each unit has as many neighbours as any other."""
    terms = _terms(inputs[0]) if eqn.primitive.name == "reduce_sum" else None
    if not (terms and jaxprs.is_float(inputs[0].aval)):
        return None
    shape, summed = inputs[0].shape, eqn.params["axes"]
    kept = [axis for axis in range(len(shape)) if axis not in summed]
    columns = [axis for axis in kept if terms.origins[axis] is None]
    if len(columns) != 1 or any(terms.origins[axis] is not None for axis in summed):
        return None

    def product(source: Array, *fixed: Array) -> Array:
        width = shape[columns[0]]
        sizes = [width if axis in columns else 1 for axis in range(len(shape))]
        matrix = _matrix(terms, fixed, lax.broadcasted_iota(jnp.int32, sizes, columns[0]), width)
        return _times(terms, source, matrix, [terms.origins[axis] for axis in kept])

    return product, [terms.gather.inputs[0], *terms.fixed]


def head_axes(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> list[int]:
    """Which of a product's batch axes give each head its own fixed weights, outermost first."""
    if eqn.primitive.name != "dot_general" or all(value.varying for value in inputs):
        return []
    batch = eqn.params["dimension_numbers"][1][0]
    return [k for k, axis in enumerate(batch) if inputs[0].shape[axis] > 1]


def joined_heads(eqn: JaxprEqn, inputs: Sequence[Tensor], count: int) -> Idiom | None:
    """A product for each head, as one with a block-diagonal matrix.

    The kernels run heads apart, like rows. Once joined, they are all units of one row, and a step
    may take a norm across them. The innermost `count` of the `head_axes` are joined.
    """
    heads, side = head_axes(eqn, inputs)[-count:], int(inputs[1].varying)
    if not heads:
        return None
    summed, batch = eqn.params["dimension_numbers"]
    apart = [k for k in range(len(batch[0])) if k not in heads]

    def grouped(i: int, array: Array) -> tuple[Array, list[int]]:
        """[axes that stay apart..., heads, depth, free], and the sizes of the free axes."""
        free = [axis for axis in range(array.ndim) if axis not in (*batch[i], *summed[i])]
        parts = *([batch[i][k]] for k in apart), [batch[i][k] for k in heads], summed[i], free
        moved = lax.transpose(array, [axis for part in parts for axis in part])
        sizes = [[array.shape[axis] for axis in part] for part in parts]
        return moved.reshape(list(map(math.prod, sizes))), sizes[-1]

    def product(*arrays: Array) -> Array:
        (x, rows), (w, columns) = (grouped(i, arrays[i]) for i in (side, 1 - side))
        *lead, number, depth, _ = w.shape
        diagonal = jnp.eye(number, dtype=bool).reshape(*[1] * len(lead), number, 1, number, 1)
        matrix = jnp.where(diagonal, w[..., None, :], 0).reshape(*lead, number * depth, -1)
        outer, n = tuple(range(len(lead))), len(lead)
        result = lax.dot_general(
            x.reshape(*lead, number * depth, -1),
            matrix,
            (((n,), (n,)), (outer, outer)),
            _EXACT if depth % _TILE else eqn.params["precision"],
            eqn.params["preferred_element_type"],
        )
        # Each of the result's axes, by its place in the order of the user's product.
        free = range(len(batch[0]), len(batch[0]) + len(rows) + len(columns))
        cut = len(columns if side else rows)
        of_rows, of_columns = (free[:cut], free[cut:])[:: -1 if side else 1]
        sizes = [arrays[0].shape[batch[0][k]] for k in heads]
        result = result.reshape(*lead, *rows, *sizes, *columns)
        return jnp.moveaxis(result, range(result.ndim), [*apart, *of_rows, *heads, *of_columns])

    return product, inputs


# For an equation on a cycle. The first that applies is taken.
SPARSE_PRODUCTS = (library_product, edge_list, neighbour_list)
