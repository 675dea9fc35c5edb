"""Expressions over one unit's numbers, in the operations of native/program/operations.h."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxrnn._step.step import UnsupportedStep

UnsupportedCell = UnsupportedStep


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An operation on `args`, or a leaf, which `data` tells from others of its kind."""

    op: str
    args: tuple["Node", ...] = dataclasses.field(repr=False)
    data: Any
    index: int  # greater than that of any argument

    def equals(self, number: float) -> bool:
        return self.op == "constant" and self.data == number


_COMMUTING = ("add", "multiply", "equal", "and", "or")
_FOLDED: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negate": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not": operator.not_,
}


def ordered(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they depend on, each after its arguments."""
    found, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.args
    return sorted(found, key=lambda node: node.index)


class Graph:
    """Makes nodes, simplified, and equal ones only once.

    Each simplification holds for NaN and infinity too, so `0 * x` and `x - x` stay. Sums and
    products are never reordered. The forms without cancellation, such as `complement` for
    `1 - sigmoid(x)`, are the same functions with more correct digits.
    """

    def __init__(self, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        self._number = self.dtype.type
        self._nodes: dict[Any, Node] = {}
        # Nothing at all, as an absent cotangent is: its product with NaN is nothing too.
        self.nothing = self._node("constant", (), 0.0, key="nothing")

    def leaf(self, op: str, data: Any) -> Node:
        return self._node(op, (), data, key=data)

    def constant(self, value: Any) -> Node:
        with np.errstate(all="ignore"):
            number = float(self._number(value))
        return self._node("constant", (), number, key=number.hex())

    def __call__(self, op: str, *operands: Node | float) -> Node:
        args = [a if isinstance(a, Node) else self.constant(a) for a in operands]
        if op in _COMMUTING:
            args.sort(key=lambda a: (a.op != "constant", a.index))
        return self._simplified(op, *args) or self._node(op, tuple(args), None, key=None)

    def rewritten(self, roots: Iterable[Node], replaced: Mapping[Node, Node]) -> list[Node]:
        """The roots, which may be of another graph, with some leaves replaced."""
        roots, new = list(roots), dict(replaced)
        for node in ordered(roots):
            if node in new:
                continue
            if node.args:
                new[node] = self(node.op, *(new[a] for a in node.args))
            else:
                new[node] = (
                    self.constant(node.data)
                    if node.op == "constant"
                    else self.leaf(node.op, node.data)
                )
        return [new[root] for root in roots]

    def _node(self, op: str, args: tuple[Node, ...], data: Any, key: Any) -> Node:
        return self._nodes.setdefault((op, args, key), Node(op, args, data, len(self._nodes)))

    def _simplified(self, op: str, *args: Node) -> Node | None:
        a, b = args[0], args[-1]
        if self.nothing in args and (simple := self._without_nothing(op, args)):
            return simple
        if op in _FOLDED and all(arg.op == "constant" for arg in args):
            with np.errstate(all="ignore"):
                return self.constant(_FOLDED[op](*(self._number(arg.data) for arg in args)))
        if op == "select":
            if a.op == "constant" or args[1] is b:
                return args[1] if a.data else b
            return self("select", a.args[0], b, args[1]) if a.op == "not" else None
        if op == "multiply" and a.equals(1):
            return b
        if op == "negate" and a.op == "negate":
            return a.args[0]
        return self._without_cancellation(op, a, b)

    def _without_nothing(self, op: str, args: tuple[Node, ...]) -> Node | None:
        a, b = args[0], args[-1]
        if op in ("multiply", "negate", "sum") or (op == "divide" and a is self.nothing):
            return self.nothing
        if op in ("add", "subtract") and b is self.nothing:
            return a
        if op in ("add", "subtract"):
            return b if op == "add" else self("negate", b)
        return self.nothing if op == "select" and args[1].equals(0) and b.equals(0) else None

    def _without_cancellation(self, op: str, a: Node, b: Node) -> Node | None:
        other = {"sigmoid": "complement", "complement": "sigmoid"}
        if op in other and a.op == "negate":
            return self(other[op], a.args[0])
        if op == "subtract" and a.equals(1) and b.op in other:
            return self(other[b.op], b.args[0])
        if op == "subtract" and a.equals(1) and b.op == "multiply" and b.args[0] is b.args[1]:
            return self("tanh_slope", *b.args[0].args) if b.args[0].op == "tanh" else None
        # 4·sigmoid(2x)·complement(2x)
        if op == "multiply" and a.equals(4) and b.op == "multiply":
            first, second = b.args
            if other.get(first.op) == second.op and first.args == second.args:
                doubled = first.args[0]
                if doubled.op == "add" and doubled.args[0] is doubled.args[1]:
                    return self("tanh_slope", doubled.args[0])
        return None
