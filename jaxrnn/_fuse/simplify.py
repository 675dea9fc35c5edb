"""A graph in which what does not depend on a carry is apart from what does."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxrnn._fuse import jaxprs, layouts
from jaxrnn._fuse.custom import CUSTOM, has_linear_gradient
from jaxrnn._fuse.graph import Graph, Value
from jaxrnn._fuse.terms import ELEMENTWISE

_MOST_STEPS_TO_A_JOIN = 12  # between a concatenation and the product of it
_IN_A_BRANCH = ELEMENTWISE | CUSTOM | layouts.NAMES | {"cond", "jit"}


class SimpleGraph(Graph):
    """Splits a product of a concatenation, and turns a pointwise `cond` into selects."""

    def add(self, eqn: JaxprEqn, inputs: Sequence[Value]) -> Sequence[Value]:
        name, carried = eqn.primitive.name, [bool(value.carries) for value in inputs]
        if name == "dot_general" and sum(carried) == 1:
            with jaxprs.context_of(eqn):
                if total := self._split_product(eqn, inputs, carried.index(True)):
                    return [total]
        if name == "cond" and any(carried) and _is_pointwise(eqn):
            with jaxprs.context_of(eqn):
                return self._select(eqn, inputs)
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
        return self._again(node.eqn, parts)[0]

    def _select(self, eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Value]:
        index, *operands = inputs
        last, results = len(eqn.params["branches"]) - 1, []
        for number, branch in enumerate(eqn.params["branches"]):
            (taken,) = self.call(lambda i, n=number: jnp.clip(i, 0, last) == n, index)
            guarded = [
                self.call(_guard, taken, v)[0]
                if jaxprs.is_float(v.aval) and v.number is None
                else v
                for v in operands
            ]
            outputs = self.inline(branch, guarded)
            pairs = zip(outputs, results or outputs, strict=True)
            results = [
                new if new is old else self.call(lax.select, taken, new, old)[0]
                for new, old in pairs
            ]
        return results


def _guard(taken: Any, operand: Any) -> Any:
    """Keeps the gradient of a branch that is not taken, which may be NaN, from its operand."""
    return lax.select(taken, operand, lax.stop_gradient(operand))


def _is_pointwise(eqn: JaxprEqn) -> bool:
    by_platform = eqn.params.get("branches_platforms") is not None
    return not by_platform and all(e.primitive.name in _IN_A_BRANCH for e in jaxprs.nested(eqn))


def _spanning(value: Value, axis: int) -> tuple[int, list[Value]]:
    """The inputs of the value's node that line up with it along an axis, and their axis."""
    node = value.node
    if node and node.name == "transpose":
        return node.params["permutation"][axis], list(node.inputs)
    if node and (node.name in ELEMENTWISE or node.name in ("copy", "name", "pvary")):
        return axis, [v for v in node.inputs if v.shape and v.shape[axis] == value.shape[axis]]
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
    return set().union(*(_cuts(v, inner, reach - 1) for v in set(spanning)))
