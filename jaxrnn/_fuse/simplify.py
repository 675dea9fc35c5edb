"""A graph in which what does not depend on a carry is apart from what does."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Obstacle
from jaxrnn._fuse import layouts
from jaxrnn._fuse.custom import CUSTOM, Function, has_linear_gradient
from jaxrnn._fuse.graph import Graph, Node, Value, is_plain_call
from jaxrnn._fuse.idioms import POINTWISE, idiom
from jaxrnn._fuse.terms import ELEMENTWISE, REDUCTIONS
from jaxrnn._fuse.views import whole

_MOST_STEPS_TO_A_JOIN = 12  # between a concatenation and the product of it
_LINEAR = layouts.NAMES | {"add", "convert_element_type"}


class SimpleGraph(Graph):
    """Splits a product of a concatenation, turns a `cond` into selects, and rewrites idioms."""

    def __init__(self, *, unrolls: bool) -> None:
        super().__init__()
        self.unrolls, self.unrolled = unrolls, False  # short reductions of floats
        self._taken: Value | None = None  # within a branch: whether it is the one that runs

    def add(self, eqn: JaxprEqn, inputs: Sequence[Value]) -> Sequence[Value]:
        name, carried = eqn.primitive.name, [bool(value.carries) for value in inputs]
        if self._taken and not is_plain_call(eqn):
            return self._guarded(eqn, inputs, self._taken)
        if name == "dot_general" and sum(carried) == 1:
            with jaxprs.context_of(eqn):
                if total := self._split_product(eqn, inputs, carried.index(True)):
                    return [total]
        if name == "cond" and any(carried) and _can_be_selects(eqn):
            with jaxprs.context_of(eqn):
                return self._select(eqn, inputs)
        if any(carried) and (found := idiom(eqn, inputs, self.unrolls)):
            self.unrolled |= name in REDUCTIONS
            with jaxprs.context_of(eqn):
                return self.call(found[0], *found[1])
        outputs = super().add(eqn, inputs)
        if outputs and (node := outputs[0].node) and node.eqn is eqn and not outputs[0].varying:
            # A rule that clips a weight's gradient does so at each step, not once for their sum.
            stepwise = name == "rng_uniform" or not has_linear_gradient(node)
            for value in outputs:
                value.varying = stepwise
        return outputs

    def _split_product(self, eqn: JaxprEqn, inputs: Sequence[Value], side: int) -> Value | None:
        """`concatenate([x, h]) @ W` as `x @ W[:n] + h @ W[n:]`."""
        contracted, _ = eqn.params["dimension_numbers"]
        if len(contracted[side]) != 1:
            return None
        (axis,), (depth,) = contracted[side], contracted[1 - side]
        cuts = _cuts(inputs[side], axis, _MOST_STEPS_TO_A_JOIN)
        if not cuts:
            return None
        total = None
        for start, stop in itertools.pairwise([0, *sorted(cuts), inputs[side].shape[axis]]):
            pair = [
                self._slice(inputs[side], axis, start, stop, _MOST_STEPS_TO_A_JOIN),
                self._slice(inputs[1 - side], depth, start, stop, 0),
            ]
            (part,) = self._again(eqn, pair[::-1] if side else pair)
            total = part if total is None else self.call(lax.add, total, part)[0]
        return total

    def _again(self, eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Value]:
        """The equation's operation, on operands of other shapes."""
        return self.call(lambda *operands: jaxprs.bind(eqn, operands), *inputs)

    def _slice(self, value: Value, axis: int, start: int, stop: int, reach: int) -> Value:
        """Part of a value, made from the same part of what made it, as far back as a join."""
        node = value.node
        if (start, stop) == (0, value.shape[axis]):
            return value
        if node is None or not _cuts(value, axis, reach):
            part = functools.partial(lax.slice_in_dim, start_index=start, limit_index=stop)
            return self.call(functools.partial(part, axis=axis), value)[0]
        if node.name == "concatenate" and node.params["dimension"] == axis:
            pieces, begin = [], 0
            for piece in node.inputs:
                low, high = max(start - begin, 0), min(stop - begin, piece.shape[axis])
                if low < high:
                    pieces.append(self._slice(piece, axis, low, high, reach - 1))
                begin += piece.shape[axis]
            return pieces[0] if len(pieces) == 1 else self._again(node.eqn, pieces)[0]
        inner, spanning = _spanning(value, axis)
        parts = [
            self._slice(v, inner, start, stop, reach - 1) if v in spanning else v
            for v in node.inputs
        ]
        if node.name in CUSTOM:
            function = _unary(node)
            assert function is not None
            return self.call(function, parts[node.inputs.index(spanning[0])])[0]
        return self._again(node.eqn, parts)[0]

    def _select(self, eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Value]:
        """Runs every branch. Nothing of one that is not taken, not even NaN, reaches a gradient."""
        index, *operands = inputs
        last, results = len(eqn.params["branches"]) - 1, None
        for number, branch in enumerate(eqn.params["branches"]):
            (taken,) = self.call(functools.partial(_is_taken, number, last), index)
            guarded = [self._guard(taken, v) if v.varying else v for v in operands]
            self._taken = taken
            outputs = self.inline(branch, guarded)
            self._taken = None
            results = [
                new if new is old else self.call(lax.select, taken, new, old)[0]
                for new, old in zip(outputs, results or outputs, strict=True)
            ]
        return results or []

    def _guard(self, taken: Value, value: Value) -> Value:
        if value.number is not None or not jaxprs.is_inexact(value.aval):
            return value
        return self.call(lambda taken, x: lax.select(taken, x, lax.stop_gradient(x)), taken, value)[
            0
        ]

    def _guarded(self, eqn: JaxprEqn, inputs: Sequence[Value], taken: Value) -> Sequence[Value]:
        """Within a branch. Weights are guarded as late as can be, so that they stay the same."""
        self._taken, varying = None, [value.varying for value in inputs]
        if eqn.primitive.name == "dot_general" and sum(varying) == 1:
            zeroed = [self.call(_or_zeros, taken, v)[0] if v.varying else v for v in inputs]
            outputs = [self._guard(taken, value) for value in self.add(eqn, zeroed)]
        elif eqn.primitive.name in _LINEAR and not any(varying):
            outputs = list(self.add(eqn, inputs))
        else:
            outputs = list(
                self.add(eqn, [v if v.varying else self._guard(taken, v) for v in inputs])
            )
        self._taken = taken
        return outputs


def _is_taken(number: int, last: int, index: Any) -> Any:
    return jnp.clip(index, 0, last) == number


def _or_zeros(taken: Any, x: Any) -> Any:
    return lax.select(taken, x, jnp.zeros_like(x))


def _can_be_selects(eqn: JaxprEqn) -> bool:
    names = {inner.primitive.name for inner in jaxprs.nested(eqn)}
    return not eqn.params.get("branches_platforms") and names <= POINTWISE | REDUCTIONS | {
        "dot_general"
    }


def _unary(node: Node) -> Callable[[Any], Any] | None:
    """A custom function of one array, for any shape; None if it is not elementwise."""
    result, *more = node.outputs
    arrays = [i for i, value in enumerate(node.inputs) if value.number is None]
    if more or len(arrays) != 1 or result.dtype not in (jnp.float32, jnp.float64):
        return None
    try:
        function = Function(node)
        elementwise = function.rules and function.views[arrays[0]] == whole(function.domain)
    except Obstacle:
        return None
    if not elementwise or node.inputs[arrays[0]].dtype != result.dtype:
        return None
    return lambda x: function([x] * len(node.inputs), x)  # it has its numbers within it


def _spanning(value: Value, axis: int) -> tuple[int, list[Value]]:
    """The inputs of the value's node that line up with it along an axis, and their axis."""
    node = value.node
    if node and node.name == "transpose":
        return node.params["permutation"][axis], list(node.inputs)
    if node and (node.name in ELEMENTWISE or node.name in ("copy", "name", "pvary")):
        return axis, [v for v in node.inputs if v.shape and v.shape[axis] == value.shape[axis]]
    if node and node.name in CUSTOM:
        return axis, [v for v in node.inputs if v.shape == value.shape and v.number is None]
    return axis, []


def _cuts(value: Value, axis: int, reach: int) -> set[int]:
    """Where along an axis the pieces of a concatenation meet, if a carry reaches either."""
    node = value.node
    if node is None or not value.carries or not reach:
        return set()
    if node.name == "concatenate" and node.params["dimension"] == axis:
        cuts, begin = set(), 0
        for piece in node.inputs:
            end = begin + piece.shape[axis]
            if piece.carries:
                cuts |= {begin, end, *(begin + cut for cut in _cuts(piece, axis, reach - 1))}
            begin = end
        return cuts - {0, begin}
    inner, spanning = _spanning(value, axis)
    cuts = set().union(*(_cuts(v, inner, reach - 1) for v in set(spanning)))
    return set() if cuts and node.name in CUSTOM and not _unary(node) else cuts
