"""Follows elements through the operations that only move or repeat them."""

import collections
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from jaxrnn._core.jaxprs import is_float
from jaxrnn._fuse import views
from jaxrnn._fuse.domain import Place, indexed
from jaxrnn._fuse.graph import HINTS, LAYOUTS, SAME_ORDER, Node, Tensor, wide_source
from jaxrnn._fuse.views import Misfit, View
from jaxrnn._step.functions import CUSTOM
from jaxrnn._step.operations import of_primitive
from jaxrnn._step.rounding import narrows
from jaxrnn._step.step import Shape

# Transposes in turn. Each is a tensor's shape, and the permutation that makes the next tensor.
Route = tuple[tuple[Shape, Sequence[int]], ...]


def is_layout(node: Node) -> bool:
    """Whether `origin` can follow an element back through the node."""
    if node.name == "dynamic_slice":
        return all(start.number is not None for start in node.inputs[1:])
    return node.name in LAYOUTS


def is_pointwise(name: str) -> bool:
    """Whether the primitive is elementwise, or a custom function, which must prove to be so."""
    return bool(of_primitive(name)) or name in CUSTOM


def broadcast(operand: Tensor, result: Place) -> Place:
    """The elements of an elementwise operation's operand that make those of its result."""
    if operand.shape == result.tensor.shape:
        return result.within(operand)
    if math.prod(operand.shape) == 1:
        return Place(operand, views.fixed(result.domain.shape), result.domain)
    rank = len(result.tensor.shape)
    return _spread(operand, range(rank - len(operand.shape), rank), result)


def _spread(operand: Tensor, axes: Sequence[int], result: Place) -> Place:
    """As `broadcast`, where the operand's axes become these of the result."""
    indices, zero = result.indices(), views.fixed(result.domain.shape)
    pairs = zip(axes, operand.shape, strict=True)
    return indexed(operand, [zero if n == 1 else indices[axis] for axis, n in pairs], result.domain)


def _piece(node: Node, result: Place) -> Place:
    """The elements within the one operand of a `concatenate` or a `stack` that holds them all."""
    stacks, indices, domain = node.name == "stack", result.indices(), result.domain.shape
    axis = node.params["axis" if stacks else "dimension"]
    sizes, index = [1 if stacks else piece.shape[axis] for piece in node.inputs], indices[axis]
    for piece, end, size in zip(node.inputs, itertools.accumulate(sizes), sizes, strict=True):
        if end - size <= index.offset and index.last(domain) < end:
            indices[axis : axis + 1] = [] if stacks else [index.moved(size - end)]
            return indexed(piece, indices, result.domain)
    outer = index.strides.index(max(index.strides))
    part = math.gcd(math.gcd(*sizes) // index.strides[outer], domain[outer])
    raise Misfit(axis=outer, part=part, apart=True)


def origin(place: Place) -> Place:
    """Where the elements were before the layout operation that made the tensor.

    Example: the whole of `z[:, 8:16]` was, in the [2, 32] array z, at View(8, (32, 1)).
    """
    tensor, view, domain = place
    node = tensor.node
    assert node is not None
    name, params, operand = node.name, node.params, node.inputs[0]
    position = node.outputs.index(tensor)
    order = params.get("permutation" if name == "transpose" else "dimensions")
    if name in ("transpose", "reshape") and order is not None:
        return Place(operand, views.untranspose(view, domain.shape, operand.shape, order), domain)
    if name in SAME_ORDER:
        return place.within(node.inputs[position])
    if name == "broadcast_in_dim":
        return _spread(operand, params["broadcast_dimensions"], place)
    if name in ("concatenate", "stack"):
        return _piece(node, place)
    if name == "tile":
        shape = tuple(itertools.chain(*zip(params["reps"], operand.shape, strict=True)))
        return indexed(operand, views.coordinates(view, domain.shape, shape)[1::2], domain)
    indices = place.indices()
    if name == "unstack":
        indices.insert(params["axis"], views.fixed(domain.shape, position))
    elif name == "split":
        axis = params["axis"]
        indices[axis] = indices[axis].moved(int(sum(params["sizes"][:position])))
    elif name == "dynamic_slice":
        for axis, start in enumerate(node.inputs[1:]):
            room = operand.shape[axis] - tensor.shape[axis]
            indices[axis] = indices[axis].moved(max(0, min(int(start.number), room)))
    else:
        steps = params["strides"] or [1] * len(indices)
        indices = [
            View(start + step * index.offset, tuple(step * s for s in index.strides))
            for index, start, step in zip(indices, params["start_indices"], steps, strict=True)
        ]
    return indexed(operand, indices, domain)


def _widens(node: Node) -> bool:
    if node.name != "convert_element_type":
        return False
    before, after = node.inputs[0].aval, node.outputs[0].aval
    if all(jnp.issubdtype(aval.dtype, jnp.integer) for aval in (before, after)):
        return bool(np.can_cast(before.dtype, after.dtype))
    return is_float(before) and is_float(after) and not narrows(before.dtype, after.dtype)


def earliest(place: Place, cyclic: Container[Tensor]) -> Place:
    """The same numbers before they were cut, repeated or cast exactly, but not within a cycle.

    So the kernel reads `(x @ W)[:, :8]` from `x @ W` itself, and nothing makes a copy of the slice.
    """
    best = place
    while (node := place.tensor.node) and place.tensor not in cyclic:
        if _widens(node) or wide_source(place.tensor):
            place = place.within(node.inputs[0])
        elif is_layout(node) and node.name not in HINTS:
            try:
                place = origin(place)
            except Misfit:
                break
        else:
            break
        if place.can_take:
            best = place
    return best


class Flow:
    """Which tensors of a cycle have the same axes, because elements flow one to one between them.

    They do through elementwise operations, reshapes and transposes, in either direction. Equal
    shapes alone prove nothing: with as many rows as units, `h.T` has the shape of h.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._edges: dict[Tensor, list[tuple[Tensor, Route]]] = collections.defaultdict(list)
        for node in nodes:
            order = node.params.get("permutation")
            if order or is_pointwise(node.name) or node.name in (*SAME_ORDER, "broadcast_in_dim"):
                for a, b in itertools.product(node.inputs, node.outputs):
                    if a.carries and a.aval.size == b.aval.size:  # else it is broadcast
                        back = ((b.shape, np.argsort(order).tolist()),) if order else ()
                        self._edges[a].append((b, ((a.shape, order),) if order else ()))
                        self._edges[b].append((a, back))

    def __call__(self, start: Tensor) -> Iterator[tuple[Tensor, Route]]:
        """The tensors with the axes of `start`, nearest first, and the transposes to each."""
        found: list[tuple[Tensor, Route]] = [(start, ())]
        known = {start}
        for tensor, route in found:
            yield tensor, route
            found += [(t, route + more) for t, more in self._edges[tensor] if t not in known]
            known.update(t for t, _ in self._edges[tensor])
