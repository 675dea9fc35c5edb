"""How large a cell's operand can become. float32 on the tensor cores is faster with a bound.

An LSTM's `h = sigmoid(o) * tanh(c)` is at most 1, whatever o and c are. A GRU's
`h = (1 - z) * tanh(n) + z * h` has no bound in that sense, since the old h may be anything. But it
is a blend of the old h and a bounded value, so it never exceeds both 1 and the first h.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrnn._step.lowering import Simplifier
from jaxrnn._step.operations import OPERATIONS, Interval
from jaxrnn._step.ranges import Ranges
from jaxrnn._step.step import Value


class Bound(NamedTuple):
    """None of the `states` ever exceeds both `limit` and the largest of them at the start.

    After a step in which `restart` is true, none exceeds `limit`. See native/program/program.h.
    """

    states: tuple[int, ...]  # empty if there is none
    limit: float
    restart: Value


_MOST_CORNERS = 2**12
# A bound far above the values that a cell really takes would cost them their digits.
_LOOSEST = 2.0**10


class _Blend:
    """The new states as `constant + weights · old states`, at the corners of all else's ranges.

    An *atom* is a bounded value that holds no state by way of sums and products. As long as no atom
    multiplies itself, a new state is largest at one of those corners.
    """

    def __init__(self, s: Simplifier, new: Sequence[Value], ranges: Ranges) -> None:
        self.states = [0]
        self.atoms: dict[Value, Interval] = {}
        self._s, self._ranges, self._new = s, ranges, new
        self._held: dict[Value, frozenset[Value | None]] = {}  # its atoms, and None for any state
        self.holds = all(self._scan(new[s]) for s in self.states)  # which `_scan` extends

    def _atom(self, value: Value, interval: Interval) -> frozenset[Value | None]:
        value = self._s("logistic", *value.args) if value.op == "complement" else value
        self.atoms[value] = interval
        return frozenset([value])

    def _scan(self, root: Value) -> bool:
        """Finds the atoms and the states that a new state is made of, or that it is no blend."""
        reached, waiting = set(), [root]
        while waiting:
            if (value := waiting.pop()) not in reached and value not in self._held:
                reached.add(value)
                waiting += _terms(value)
        for value in sorted(reached, key=lambda v: v.serial):
            parts = [self._held[part] for part in _terms(value)]
            if value.op == "select":
                parts.append(self._atom(value.args[0], (0, 1)))
            elif (state := _state(value)) is not None:
                self.states += [] if state in self.states else [state]
                parts = [frozenset([None])]
            elif not parts and self._ranges.magnitude(value) == math.inf:
                return False
            elif not parts and value.op != "constant":
                parts = [self._atom(value, self._ranges[value])]
            if value.op == "mul" and parts[0] & parts[1]:
                return False
            self._held[value] = frozenset().union(*parts)
        return 2 ** len(self.atoms) <= _MOST_CORNERS

    def corners(self) -> tuple[dict[Value, np.ndarray], np.ndarray]:
        """Each atom's numbers [corner], and the magnitudes [state, corner, 1 + old state].

        The last axis holds the constant, and then the weight of each old state.
        """
        table = np.array(list(itertools.product(*self.atoms.values())), float)
        atoms, unit = dict(zip(self.atoms, table.T, strict=True)), np.eye(1 + len(self.states))
        blends: dict[Value, np.ndarray] = {}
        for value in sorted(self._held, key=lambda v: v.serial):
            parts = [blends[part] for part in _terms(value)]
            if value.op == "select":
                blend = np.where(atoms[value.args[0]][:, None] != 0, *parts)
            elif value.op == "mul":  # at most one side holds states
                a, b = parts[:: -1 if None in self._held[value.args[0]] else 1]
                blend = a[:, :1] * b
            elif parts and (fold := OPERATIONS[value.op].fold):
                blend = fold(*parts)
            elif (state := _state(value)) is not None:
                blend = unit[1 + self.states.index(state)]
            elif value.op == "complement":
                blend = np.outer(1 - atoms[self._s("logistic", *value.args)], unit[0])
            else:
                blend = np.outer(atoms.get(value, value.number), unit[0])
            blends[value] = np.broadcast_to(blend, (len(table), len(unit)))
        return atoms, np.abs([blends[self._new[s]] for s in self.states])


def _terms(value: Value) -> tuple[Value, ...]:
    """The operands through which a blend is followed."""
    return value.args[value.op == "select" :] * (value.op in ("add", "sub", "mul", "neg", "select"))


def _state(value: Value) -> int | None:
    return value.label[1] if value.label and value.label[0] == "states" else None


def operand_bound(
    s: Simplifier, new: Sequence[Value], flags: Sequence[Value], rows: Sequence[Value]
) -> Bound:
    """A bound on state 0, from the `new` states of a program.

    `flags` are the ports that are 0 or 1, and `rows` those that a row's units share.
    """
    ranges, unbounded = Ranges(dict.fromkeys(flags, (0, 1))), Bound((), 0, s.constant(0))
    if (limit := ranges.magnitude(new[0])) <= _LOOSEST:
        return Bound((0,), limit, s.constant(1))
    blend = _Blend(s, new, ranges)
    if not blend.holds:
        return unbounded
    atoms, magnitudes = blend.corners()
    constant, weight = magnitudes[..., 0], magnitudes[..., 1:].sum(-1)
    if (weight > 1).any() or (constant > _LOOSEST * (1 - weight)).any():
        return unbounded
    limit = float((constant / np.where(weight < 1, 1 - weight, 1)).max())
    restart = s.constant(0)
    for flag, value in itertools.product((n for n in rows if n in atoms and n in flags), (0, 1)):
        if not weight[:, atoms[flag] == value].any():
            restart = flag if value else s("not", flag)
    # States that only shrink would fall below what the first one's scale resolves.
    return Bound(tuple(blend.states), limit, restart) if limit else unbounded
