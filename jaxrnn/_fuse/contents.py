"""What an equation holds at any depth: loops, kernels, gradients, and how many operations.

Each jaxpr is read once, however often it is called. Seventeen jitted functions that each call the
one before twice are 131,072 operations, but only seventeen jaxprs.
"""

import enum
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxrnn._core import hijax, jaxprs
from jaxrnn._core.explain import DESCRIBERS

MOST_OPERATIONS = 5000  # in a loop's body
_PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "ragged_dot_general"})


class Holds(enum.Flag):
    """Here a scan or a while_loop counts only if it has a floating-point carry."""

    SCAN = enum.auto()
    OPEN_SCAN = enum.auto()  # a scan that is the user's, and that no `fuse` has decided on
    OPEN_WHILE = enum.auto()  # a while_loop, likewise
    DECIDED = enum.auto()  # a loop that an inner `fuse` has taken or left
    KERNEL = enum.auto()  # one of jaxrnn's operations: a named layer, or a loop that was taken
    CONTROL_FLOW = enum.auto()  # any scan, while_loop or cond, whatever it carries
    COND = enum.auto()
    HEAVY = enum.auto()  # a product, a scan or a kernel
    BACKWARD = enum.auto()  # any operation of a backward pass
    GRADIENT = enum.auto()  # a heavy operation of a backward pass

    OPEN_LOOP = OPEN_SCAN | OPEN_WHILE
    INNER_LOOP = SCAN | KERNEL


class _Contents(NamedTuple):
    holds: Holds
    operations: int
    scans: int  # the most that lie one within another, whatever they carry


_known: weakref.WeakKeyDictionary[Jaxpr, _Contents] = weakref.WeakKeyDictionary()


def holds(eqn: JaxprEqn, around: Sequence[JaxprEqn] = ()) -> Holds:
    """What the equation is or holds. `around` are calls that it is inside."""
    found = _of_equation(eqn).holds
    return _in_backward_pass(found) if any(map(jaxprs.is_transposed, around)) else found


def within(closed: Jaxpr) -> Holds:
    """What the equations of an open or closed jaxpr are or hold."""
    return _of_jaxpr(jaxprs.opened(closed)[0]).holds


def operations(eqn: JaxprEqn) -> int:
    """How many primitive operations the equation stands for, with all calls written out."""
    return _of_equation(eqn).operations


def nesting(eqn: JaxprEqn) -> int:
    """How many scans the equation is or holds, one within another."""
    return _of_equation(eqn).scans


def open_loops(outermost: JaxprEqn) -> Iterator[JaxprEqn]:
    """The loops in the equation on which no `fuse` has decided, each once."""
    pending, seen = [outermost], set()
    while pending:
        if holds(eqn := pending.pop()) & Holds.OPEN_LOOP:
            if float_carries(eqn):
                yield eqn
            for inner in jaxprs_in_params(eqn.params):
                pending += [] if inner in seen else hijax.equations(inner)[::-1]
                seen.add(inner)


def float_carries(eqn: JaxprEqn) -> list[int]:
    """Where a scan's or a while_loop's floating-point carries are among its operands."""
    if eqn.primitive.name == "while":
        first, count = len(eqn.invars) - len(eqn.outvars), len(eqn.outvars)
    elif eqn.primitive.name == "scan":
        try:
            first, count = jaxprs.scan_counts(eqn)
        except jaxprs.Obstacle:  # any operand may be a carry, and the loop's record will say why
            first, count = 0, len(eqn.invars)
    else:
        return []
    return [i for i in range(first, first + count) if jaxprs.is_inexact(eqn.invars[i].aval)]


def _in_backward_pass(found: Holds) -> Holds:
    return found | Holds.BACKWARD | (Holds.GRADIENT if Holds.HEAVY in found else Holds(0))


def _together(parts: Sequence[_Contents]) -> _Contents:
    found = Holds(0)
    for some in {part.holds for part in parts}:
        found |= some
    deepest = max((part.scans for part in parts), default=0)
    return _Contents(found, sum(part.operations for part in parts), deepest)


def _of_jaxpr(jaxpr: Jaxpr) -> _Contents:
    if jaxpr not in _known:
        _known[jaxpr] = _together([_of_equation(eqn) for eqn in hijax.equations(jaxpr)])
    return _known[jaxpr]


def _of_equation(eqn: JaxprEqn) -> _Contents:
    name = eqn.primitive.name
    found, count, scans = _together([_of_jaxpr(inner) for inner in jaxprs_in_params(eqn.params)])
    if eqn.primitive in DESCRIBERS and name != "tag":
        found |= Holds.KERNEL | Holds.HEAVY
    if name in _PRODUCTS or name == "scan":
        found |= Holds.HEAVY
    if name in ("cond", "scan", "while"):
        found |= Holds.CONTROL_FLOW
    if name == "cond":
        found |= Holds.COND
    if float_carries(eqn):
        found |= Holds.SCAN | Holds.OPEN_SCAN if name == "scan" else Holds.OPEN_WHILE
    if jaxprs.is_marked(eqn, jaxprs.DECIDED):
        found |= Holds.DECIDED
    if jaxprs.is_marked(eqn, jaxprs.DECIDED, jaxprs.PASSED_OVER):
        found &= ~Holds.OPEN_LOOP
    found = _in_backward_pass(found) if jaxprs.is_transposed(eqn) else found
    return _Contents(found, count or 1, scans + (name == "scan"))
