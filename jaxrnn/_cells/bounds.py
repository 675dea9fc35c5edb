"""How large a cell's values can become. float32 on the tensor cores is faster with a bound."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxrnn._cells.graph import Graph, Node, ordered

Interval = tuple[float, float]
_ANY = (-math.inf, math.inf)
_FIXED: dict[str, Interval] = {
    **dict.fromkeys(("less", "less_equal", "equal", "not", "and", "or"), (0, 1)),
    **dict.fromkeys(("sigmoid", "complement", "tanh_slope"), (0, 1)),
    **dict.fromkeys(("tanh", "sin", "cos", "erf"), (-1, 1)),
    **dict.fromkeys(("atan", "asin", "erfc"), (-2, 2)),
}


def _span(*numbers: float) -> Interval:
    return _ANY if any(map(math.isnan, numbers)) else (min(numbers), max(numbers))


_RULES: dict[str, Callable[..., Interval]] = {
    "add": lambda a, b: _span(a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: _span(a[0] - b[1], a[1] - b[0]),
    "multiply": lambda a, b: _span(*(x * y for x in a for y in b)),
    "divide": lambda a, b: _span(*(x / y for x in a for y in b)) if b[0] > 0 else _ANY,
    "negate": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (0, max(-a[0], a[1])),
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "select": lambda _, a, b: _span(*a, *b),
}


class Intervals:
    """The range of each node, whatever the leaves hold, NaN apart."""

    def __init__(self, flags: Sequence[Node] = ()) -> None:
        self._known: dict[Node, Interval] = dict.fromkeys(flags, (0, 1))

    def __getitem__(self, root: Node) -> Interval:
        for node in [] if root in self._known else ordered([root]):
            if node in self._known:
                continue
            if node.op in _RULES:
                self._known[node] = _RULES[node.op](*(self._known[a] for a in node.args))
            else:
                constant = node.op == "constant"
                self._known[node] = _span(node.data) if constant else _FIXED.get(node.op, _ANY)
        return self._known[root]

    def magnitude(self, node: Node) -> float:
        return max(map(abs, self[node]))


class Bound(NamedTuple):
    """As in native/program/program.h."""

    states: tuple[int, ...]  # empty if there is none
    limit: float
    restart: Node


_MOST_CORNERS = 2**12
# A bound far above the values that a cell really takes would cost them their digits.
_LOOSEST = 2.0**10


class _Blend:
    """The new states as `constant + weights · old states`, at the corners of all else's ranges.

    An *atom* is a bounded value that holds no state by way of sums and products. As long as no atom
    multiplies itself, a new state is largest at one of those corners.
    """

    def __init__(self, g: Graph, new: Sequence[Node], intervals: Intervals) -> None:
        self.states = [0]
        self.atoms: dict[Node, Interval] = {}
        self._g, self._intervals, self._new = g, intervals, new
        self._held: dict[Node, frozenset[Node | None]] = {}  # its atoms, and None for any state
        self.holds = all(self._scan(new[s]) for s in self.states)  # which `_scan` extends

    def _atom(self, node: Node, interval: Interval) -> frozenset[Node | None]:
        node = self._g("sigmoid", *node.args) if node.op == "complement" else node
        self.atoms[node] = interval
        return frozenset([node])

    def _parts(self, node: Node) -> tuple[Node, ...]:
        if node.op in ("add", "subtract", "multiply", "negate", "select"):
            return node.args[node.op == "select" :]
        return ()

    def _scan(self, root: Node) -> bool:
        reached, waiting = set(), [root]
        while waiting:
            if (node := waiting.pop()) not in reached and node not in self._held:
                reached.add(node)
                waiting += self._parts(node)
        for node in sorted(reached, key=lambda n: n.index):
            parts = [self._held[part] for part in self._parts(node)]
            if node.op == "select":
                parts.append(self._atom(node.args[0], (0, 1)))
            elif node.op == "state":
                self.states += [] if node.data in self.states else [node.data]
                parts = [frozenset([None])]
            elif not parts and self._intervals.magnitude(node) == math.inf:
                return False
            elif not parts and node.op != "constant":
                parts = [self._atom(node, self._intervals[node])]
            if node.op == "multiply" and parts[0] & parts[1]:
                return False
            self._held[node] = frozenset().union(*parts)
        return 2 ** len(self.atoms) <= _MOST_CORNERS

    def corners(self) -> tuple[dict[Node, np.ndarray], np.ndarray]:
        """Each atom's values [corner], and the magnitudes [state, corner, 1 + old state]."""
        table = np.array(list(itertools.product(*self.atoms.values())), float)
        atoms, unit = dict(zip(self.atoms, table.T, strict=True)), np.eye(1 + len(self.states))
        values: dict[Node, np.ndarray] = {}
        for node in sorted(self._held, key=lambda n: n.index):
            parts = [values[part] for part in self._parts(node)]
            if node.op == "select":
                value = np.where(atoms[node.args[0]][:, None] != 0, *parts)
            elif node.op == "multiply":
                a, b = parts[:: -1 if None in self._held[node.args[0]] else 1]
                value = a[:, :1] * b
            elif parts:
                value = getattr(np, {"negate": "negative"}.get(node.op, node.op))(*parts)
            elif node.op == "state":
                value = unit[1 + self.states.index(node.data)]
            elif node.op == "complement":
                value = np.outer(1 - atoms[self._g("sigmoid", *node.args)], unit[0])
            else:
                value = np.outer(atoms.get(node, node.data), unit[0])
            values[node] = np.broadcast_to(value, (len(table), len(unit)))
        return atoms, np.abs([values[self._new[s]] for s in self.states])


def operand_bound(
    g: Graph, new: Sequence[Node], flags: Sequence[Node], rows: Sequence[Node]
) -> Bound:
    """A bound on state 0. `flags` are the leaves that are 0 or 1, and `rows` those of a row."""
    intervals, unbounded = Intervals(flags), Bound((), 0, g.constant(0))
    if (limit := intervals.magnitude(new[0])) <= _LOOSEST:
        return Bound((0,), limit, g.constant(1))
    blend = _Blend(g, new, intervals)
    if not blend.holds:
        return unbounded
    atoms, magnitudes = blend.corners()
    constant, weight = magnitudes[..., 0], magnitudes[..., 1:].sum(-1)
    if (weight > 1).any() or (constant > _LOOSEST * (1 - weight)).any():
        return unbounded
    limit = float((constant / np.where(weight < 1, 1 - weight, 1)).max())
    restart = g.constant(0)
    for flag, value in itertools.product((n for n in rows if n in atoms and n in flags), (0, 1)):
        if not weight[:, atoms[flag] == value].any():
            restart = flag if value else g("not", flag)
    # States that only shrink would fall below what the first one's scale resolves.
    return Bound(tuple(blend.states), limit, restart) if limit else unbounded
