"""Follows a view back through the operations that only move or repeat elements."""

import itertools
import math
from collections.abc import Container
from typing import NamedTuple

from jaxrnn._core.jaxprs import is_float
from jaxrnn._fuse import views
from jaxrnn._fuse.graph import Node, Value, wide_source
from jaxrnn._fuse.views import Misfit, Shape, View
from jaxrnn._step.rounding import narrows

# They tell the compiler or a transformation something about a value, and do not change it.
HINTS = frozenset({"name", "optimization_barrier", "reshard", "sharding_constraint", "tag"})
_SAME_ORDER = frozenset({"copy", "pvary", "reshape", "squeeze"})
_MOVES = frozenset(
    {"broadcast_in_dim", "concatenate", "dynamic_slice", "slice", "split", "stack", "tile"}
    | {"transpose", "unstack"}
)
NAMES = HINTS | _SAME_ORDER | _MOVES


class Place(NamedTuple):
    value: Value
    view: View


def is_layout(node: Node) -> bool:
    if node.name == "dynamic_slice":
        return all(start.number is not None for start in node.inputs[1:])
    return node.name in NAMES


def broadcast(operand: Value, result: Place, domain: Shape) -> Place:
    """The elements of an elementwise operation's operand that make those of its result."""
    if operand.shape == result.value.shape:
        return Place(operand, result.view)
    if math.prod(operand.shape) == 1:
        return Place(operand, views.fixed(domain))
    rank = len(result.value.shape)
    return _spread(operand, tuple(range(rank - len(operand.shape), rank)), result, domain)


def _spread(operand: Value, axes: Shape, result: Place, domain: Shape) -> Place:
    indices = views.coordinates(result.view, domain, result.value.shape)
    pairs = zip(axes, operand.shape, strict=True)
    kept = [views.fixed(domain) if size == 1 else indices[axis] for axis, size in pairs]
    return Place(operand, views.flatten(kept, domain, operand.shape))


def _piece(node: Node, indices: list[View], domain: Shape) -> Value:
    """The operand of a join that holds all the elements. Makes `indices` count within it."""
    axis = node.params["axis" if node.name == "stack" else "dimension"]
    sizes = [1 if node.name == "stack" else piece.shape[axis] for piece in node.inputs]
    index = indices[axis]
    for piece, end, size in zip(node.inputs, itertools.accumulate(sizes), sizes, strict=True):
        if end - size <= index.offset and index.last(domain) < end:
            indices[axis : axis + 1] = [] if node.name == "stack" else [index.moved(size - end)]
            return piece
    outer = index.strides.index(max(index.strides))
    part = math.gcd(math.gcd(*sizes) // index.strides[outer], domain[outer])
    raise Misfit(outer, part, apart=True)


def origin(place: Place, domain: Shape) -> Place:
    """Where the elements were before the layout operation that made the value."""
    value, view = place
    node = value.node
    assert node is not None
    name, params, operand = node.name, node.params, node.inputs[0]
    position = node.outputs.index(value)
    order = params.get("permutation" if name == "transpose" else "dimensions")
    if name in ("transpose", "reshape") and order is not None:
        return Place(operand, views.untranspose(view, domain, operand.shape, order))
    if name in _SAME_ORDER or name in HINTS:
        return Place(node.inputs[position], view)
    if name == "broadcast_in_dim":
        return _spread(operand, params["broadcast_dimensions"], place, domain)
    if name == "tile":
        shape = tuple(itertools.chain(*zip(params["reps"], operand.shape, strict=True)))
        indices = views.coordinates(view, domain, shape)[1::2]
    else:
        indices = views.coordinates(view, domain, value.shape)
    if name in ("concatenate", "stack"):
        operand = _piece(node, indices, domain)
    elif name == "unstack":
        indices.insert(params["axis"], views.fixed(domain, position))
    elif name == "split":
        axis = params["axis"]
        indices[axis] = indices[axis].moved(int(sum(params["sizes"][:position])))
    elif name == "dynamic_slice":
        for axis, start in enumerate(node.inputs[1:]):
            room = operand.shape[axis] - value.shape[axis]
            indices[axis] = indices[axis].moved(max(0, min(int(start.number), room)))
    elif name == "slice":
        steps = params["strides"] or [1] * len(indices)
        indices = [
            View(start + step * index.offset, tuple(step * s for s in index.strides))
            for index, start, step in zip(indices, params["start_indices"], steps, strict=True)
        ]
    return Place(operand, views.flatten(indices, domain, operand.shape))


def _widens(node: Node) -> bool:
    if node.name != "convert_element_type":
        return False
    before, after = node.inputs[0].aval, node.outputs[0].aval
    return is_float(before) and is_float(after) and not narrows(before.dtype, after.dtype)


def earliest(place: Place, domain: Shape, cyclic: Container[Value]) -> Place:
    """The same numbers before they were cut, repeated or cast exactly, but not within a cycle."""
    best = place
    while (node := place.value.node) and place.value not in cyclic:
        if _widens(node) or wide_source(place.value):
            place = Place(node.inputs[0], place.view)
        elif is_layout(node) and node.name not in HINTS:
            try:
                place = origin(place, domain)
            except Misfit:
                break
        else:
            break
        if views.can_take(place.view, domain, place.value.shape):
            best = place
    return best
