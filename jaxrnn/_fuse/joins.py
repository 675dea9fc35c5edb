"""Splits a product of a concatenation, so that the part that no carry reaches can leave the loop.

`concatenate([x, h]) @ W` becomes `x @ W[:n] + h @ W[n:]`, which only reorders the product's sum.
Elementwise operations between the two, such as dropout, are applied to each piece. That repeats
them if the whole concatenation is used too, and `vmap` may share a piece where it maps the whole.
Either sums cotangents at another point than the loop does, so a custom rule must be linear to be
passed. A rounding to 16 bits is not linear, but is common there. It is applied to the pieces once,
for all its uses, and each piece is mapped as the whole is: see `Graph.mapped_as`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Obstacle
from jaxrnn._fuse.custom import as_elementwise, has_linear_gradient
from jaxrnn._fuse.domain import Place
from jaxrnn._fuse.graph import Graph, Node, Tensor, is_narrowed, rounds_its_gradient
from jaxrnn._step.functions import CUSTOM
from jaxrnn._step.operations import of_primitive

_MOST_STEPS_TO_A_JOIN = 12  # between a concatenation and the product of it


class Joins:
    """Splits products within one graph. Each value is cut only once, however many use it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._cuts = functools.cache(self._find_cuts)
        self._slice = functools.cache(self._make_slice)

    def split_product(self, eqn: JaxprEqn, inputs: Sequence[Tensor], side: int) -> Tensor | None:
        """The product as a sum, if its input number `side` comes from a concatenation."""
        contracted, _ = eqn.params["dimension_numbers"]
        if len(contracted[side]) != 1:
            return None
        (axis,), (depth,) = contracted[side], contracted[1 - side]
        cuts = self._cuts(inputs[side], axis, _MOST_STEPS_TO_A_JOIN)
        if not cuts:
            return None
        total = None
        for start, stop in _pieces(inputs[side], axis, cuts):
            pair = [
                self._slice(inputs[side], axis, start, stop, _MOST_STEPS_TO_A_JOIN),
                self._slice(inputs[1 - side], depth, start, stop, 0),
            ]
            part = self._again(eqn, pair[::-1] if side else pair)
            total = part if total is None else self._graph.call(lax.add, total, part)[0]
        return total

    def split_rounding(self, rounded: Tensor) -> Tensor:
        """A rounded concatenation as the concatenation of its rounded pieces; else the same."""
        for axis in range(len(rounded.shape)):
            if cuts := self._cuts(rounded, axis, _MOST_STEPS_TO_A_JOIN):
                pieces = [
                    self._slice(rounded, axis, *ends, _MOST_STEPS_TO_A_JOIN)
                    for ends in _pieces(rounded, axis, cuts)
                ]
                join = functools.partial(lax.concatenate, dimension=axis)
                return self._graph.call(lambda *arrays, join=join: join(arrays), *pieces)[0]
        return rounded

    def _again(self, eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Tensor:
        """The equation's operation, on operands of other shapes."""
        return self._graph.call(lambda *operands: jaxprs.bind(eqn, operands), *inputs)[0]

    def _make_slice(self, value: Tensor, axis: int, start: int, stop: int, reach: int) -> Tensor:
        """Part of a value, made from the same part of what made it, as far back as a join."""
        node = value.node
        if (start, stop) == (0, value.shape[axis]):
            return value
        if node is None or not self._cuts(value, axis, reach):
            part = functools.partial(lax.slice_in_dim, start_index=start, limit_index=stop)
            return self._graph.call(functools.partial(part, axis=axis), value)[0]
        if node.name == "concatenate" and node.params["dimension"] == axis:
            pieces, begin = [], 0
            for piece in node.inputs:
                low, high = max(start - begin, 0), min(stop - begin, piece.shape[axis])
                if low < high:
                    pieces.append(self._slice(piece, axis, low, high, reach - 1))
                begin += piece.shape[axis]
            return pieces[0] if len(pieces) == 1 else self._again(node.eqn, pieces)
        inner, spanning = _spanning(value, axis)
        parts = [
            self._slice(v, inner, start, stop, reach - 1) if v in spanning else v
            for v in node.inputs
        ]
        if node.name in CUSTOM:
            function = _unary(node)
            assert function is not None
            return self._graph.call(function, parts[node.inputs.index(spanning[0])])[0]
        piece = self._again(node.eqn, parts)
        if piece.node and piece.varying and (rounds_its_gradient(node.eqn) or is_narrowed(value)):
            self._graph.mapped_as[piece.node] = value
        return piece

    def _find_cuts(self, value: Tensor, axis: int, reach: int) -> frozenset[int]:
        """Where along an axis the pieces of a concatenation meet, if a carry reaches either.

        Example: {5} for `tanh(concatenate([x, h], 1))`, if x has 5 features. It looks back through
        at most `reach` operations.
        """
        node = value.node
        if node is None or not value.carries or not reach or _rounds_coarsely(node):
            return frozenset()
        cuts: set[int] = set()
        if node.name == "concatenate" and node.params["dimension"] == axis:
            begin = 0
            for piece in node.inputs:
                end = begin + piece.shape[axis]
                if piece.carries:
                    cuts |= {begin, end, *(begin + c for c in self._cuts(piece, axis, reach - 1))}
                begin = end
            return frozenset(cuts - {0, begin})
        inner, spanning = _spanning(value, axis)
        cuts = cuts.union(*(self._cuts(v, inner, reach - 1) for v in spanning))
        return frozenset(() if cuts and node.name in CUSTOM and not _unary(node) else cuts)


def _pieces(value: Tensor, axis: int, cuts: frozenset[int]) -> Iterator[tuple[int, int]]:
    """The start and the stop of each piece between the cuts."""
    return itertools.pairwise([0, *sorted(cuts), value.shape[axis]])


def _unary(node: Node) -> Callable[[Array], list[Array]] | None:
    """A custom function of one array, for any shape; None unless it is elementwise and linear."""
    result, *more = node.outputs
    i, *others = [i for i, value in enumerate(node.inputs) if value.number is None]
    if more or others or result.dtype not in (jnp.float32, jnp.float64):
        return None
    try:
        function, seen = as_elementwise(node, result.dtype, reads_rules=True)
    except Obstacle:
        return None
    is_alike = (seen[i], node.inputs[i].dtype) == (Place.whole(result).view, result.dtype)
    if not (is_alike and has_linear_gradient(node)):
        return None
    return lambda x: function([x] * len(node.inputs), x)  # it has its numbers within it


def _rounds_coarsely(node: Node) -> bool:
    """Whether the node rounds its value and its cotangent to fewer bits than a 16-bit type has."""
    if node.name == "reduce_precision":
        return bool(node.params["exponent_bits"] < 5 or node.params["mantissa_bits"] < 7)
    return rounds_its_gradient(node.eqn) and node.params["dtype"].itemsize == 1


def _spanning(value: Tensor, axis: int) -> tuple[int, list[Tensor]]:
    """The inputs of the value's node that line up with it along an axis, and their axis."""
    node = value.node
    if node and node.name == "transpose":
        return node.params["permutation"][axis], list(node.inputs)
    if node and (of_primitive(node.name) or node.name in ("name", "pvary")):
        return axis, [v for v in node.inputs if v.shape and v.shape[axis] == value.shape[axis]]
    if node and node.name in CUSTOM:
        return axis, [v for v in node.inputs if v.shape == value.shape and v.number is None]
    return axis, []
