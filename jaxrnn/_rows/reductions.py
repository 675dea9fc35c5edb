"""Prints reductions and products, in an order that only the shapes and the team decide.

A group of neighbouring threads computes each result. Each joins its share of the terms, and
shuffles then join the group. Example: a team of 128 gives 4 threads to each of the 32 column sums
of a 32 × 32 matrix. Each adds 8 terms, and two shuffles follow.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxrnn._rows import indices, spelling
from jaxrnn._rows.code import MOST_HELD, Code, Indices, LazyArray
from jaxrnn._rows.indices import Index
from jaxrnn._step.step import Shape

WARP = 32
# From a result's index and a term's, to the term: one number, or the two factors of a product.
Term = Callable[[Indices, Indices], Sequence[str]]
_MOST_UNROLLED = 64  # terms in a thread
_TERM_CYCLES, _SHUFFLE_CYCLES = 6, 28
_CHAINS = 4  # partial results in a thread, so that no term waits for the one before


def _group(team: int, count: int, depth: int) -> int:
    """How many threads share each of `count` results of `depth` terms."""

    def cycles(group: int) -> tuple[bool, int]:
        rounds, shuffles = -(-count * group // team), group.bit_length() - 1
        work = rounds * (-(-depth // group) * _TERM_CYCLES + 4 * shuffles)
        return rounds > MOST_HELD, work + shuffles * _SHUFFLE_CYCLES

    return min((group for group in (1, 2, 4, 8, 16, WARP) if group <= team), key=cycles)


def reduced(
    code: Code, shape: Shape, dtype: np.dtype, over: Shape, join: str, term: Term
) -> LazyArray:
    """An array of that shape, of which each element joins the terms of an array of shape `over`."""
    count, depth = math.prod(shape), math.prod(over)
    if count == 1 and code.team > WARP and depth > 2 * WARP:
        return _of_whole_team(code, shape, dtype, over, join, term)
    group = _group(code.team, count, depth)
    first, member = indices.unravel(code.lane, (code.team // group, group))
    code.own(count)  # which refuses too many
    code.begin_phase()
    held = {}
    for flat in [0] if count == 1 else [first + k for k in range(0, count, code.team // group)]:
        index = indices.unravel(flat, shape)
        total = _share(code, dtype, over, join, lambda k, i=index: term(i, k), member, group)  # type: ignore[misc]
        total = _shuffled(code, dtype, join, total, group)
        text = spelling.rounded(total, dtype)
        held[flat] = total if text == total else code.let(dtype, text, code.when(total) + 8)
    return code.holding(shape, dtype, held, [f"{member} == 0"] * (group > 1))


def _of_whole_team(
    code: Code, shape: Shape, dtype: np.dtype, over: Shape, join: str, term: Term
) -> LazyArray:
    """One result of many terms. Each warp joins those of its own threads, and then the warps'."""
    code.begin_phase()
    only = (0,) * len(shape)
    total = _share(code, dtype, over, join, lambda k: term(only, k), code.lane, code.team)
    warp, member = indices.unravel(code.lane, (warps := code.team // WARP, WARP))
    held = {warp: _shuffled(code, dtype, join, total, WARP)}
    parts = code.holding((warps,), dtype, held, [f"{member} == 0"])
    return reduced(code, shape, dtype, (warps,), join, lambda _, k: [parts.at(k)])


def _share(
    code: Code,
    dtype: np.dtype,
    over: Shape,
    join: str,
    term: Callable[[Indices], Sequence[str]],
    member: Index,
    group: int,
) -> str:
    """Joins terms `member`, `member + group`, and so on."""
    depth, neutral = math.prod(over), spelling.literal(spelling.neutral(join, dtype), dtype)

    def joined(total: str | None, turn: Index) -> str:
        flat = member + turn * group
        numbers = term(indices.unravel(flat, over))
        if total and len(numbers) == 2 and spelling.held(dtype) in spelling.FUSES:
            new = code.call("fma", dtype, *numbers, total, rounds=False)
        else:
            new = code.call("mul", dtype, *numbers, rounds=False) if numbers[1:] else numbers[0]
            new = code.call(join, dtype, total, new, rounds=False) if total else new
        return code.select(indices.inside(flat, depth) or [], dtype, new, total or neutral)

    turns = -(-depth // group)
    if turns > _MOST_UNROLLED:
        return code.fold(turns, dtype, neutral, joined)
    totals: list[str] = []
    chains = min(_CHAINS, -(-turns // _CHAINS))
    for turn in range(turns):
        totals.append(joined(totals.pop(0) if turn >= chains else None, turn))
    while len(totals) > 1:
        totals.append(code.call(join, dtype, totals.pop(0), totals.pop(0), rounds=False))
    return totals[0]


def _shuffled(code: Code, dtype: np.dtype, join: str, total: str, group: int) -> str:
    """Every thread of the group gets the same bits, since each join commutes."""
    for bit in range(group.bit_length() - 1):
        ready = code.when(total) + _SHUFFLE_CYCLES
        other = code.let(dtype, f"shuffled({total}, {1 << bit})", ready, 2 * spelling.words(dtype))
        total = code.call(join, dtype, total, other, rounds=False)
    return total
