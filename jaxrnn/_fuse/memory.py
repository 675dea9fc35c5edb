"""Bounds the memory that moving work out of a loop takes, by running it in chunks of time."""

import collections
import math
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import Literal

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays, Obstacle

ALWAYS_ALLOWED = 256 * 10**6  # bytes; above this, `TIMES_ITS_OWN` the loop's operands and results
TIMES_ITS_OWN = 4

# XLA gives these no array of their own: it reads their operand where it needs them.
_FREE = frozenset({"broadcast_in_dim", "copy", "iota", "pvary", "reshape", "squeeze", "tag"})
_DRAW_COPIES = 4  # of its result that a random draw takes


def count_bytes(avals: Iterable[Any]) -> Any:
    arrays = (aval for aval in avals if hasattr(aval, "dtype"))
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in arrays)


def peak(closed: Any) -> int:
    """An estimate of the most bytes that a jaxpr holds at once, besides operands and results."""
    jaxpr, _ = jaxprs.opened(closed)
    owner: dict[Any, Any] = {}  # the variable whose array a variable is
    for eqn in jaxpr.eqns:
        free = eqn.primitive.name in _FREE or _only_moves_ones(eqn)
        source = next((v for v in eqn.invars if not isinstance(v, Literal)), None)
        owner |= {v: owner.get(source) if free else v for v in eqn.outvars}

    def owners(atoms: Arrays) -> list[Any]:
        return [owner[v] for v in atoms if not isinstance(v, Literal) and owner.get(v)]

    results = set(owners(jaxpr.outvars))
    last = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in owners([*eqn.invars, *eqn.outvars])}
    freed: dict[int, list[Any]] = collections.defaultdict(list)
    for variable, position in last.items():
        freed[position] += [] if variable in results else [variable.aval]
    held = most = 0
    for position, eqn in enumerate(jaxpr.eqns):
        held += count_bytes(v.aval for v in eqn.outvars if owner[v] is v and v not in results)
        inside = max(map(peak, jax.extend.core.jaxprs_in_params(eqn.params)), default=0)
        if eqn.primitive.name == "random_bits":
            inside = _DRAW_COPIES * count_bytes(v.aval for v in eqn.outvars)
        most = max(most, held + inside)
        held -= count_bytes(freed[position])
    return most


def _only_moves_ones(eqn: Any) -> bool:
    if eqn.primitive.name != "transpose":
        return False
    order = [a for a in eqn.params["permutation"] if eqn.invars[0].aval.shape[a] != 1]
    return order == sorted(order)


def steps_at_once(length: int, needed: int, own: int) -> int:
    """How long a chunk may be, if all the steps at once would need this many bytes."""
    allowed = max(ALWAYS_ALLOWED, TIMES_ITS_OWN * own)
    if needed <= allowed:
        return length
    most = length * allowed // (2 * needed)  # half, since `needed` is an estimate
    if most < 2:
        raise Obstacle(
            f"the work around its cell takes {needed // length // 10**6} MB a step, and the limit "
            f"for moving it out of the loop is {allowed // 10**6} MB"
        )
    return next((steps for steps in range(most, most // 2, -1) if length % steps == 0), most)
