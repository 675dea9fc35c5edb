"""Integer expressions that index arrays, with the range that each can have.

An index is a sum of multiples of atoms, such as `lane`, `lane / 20` or a variable of the kernel, so
that equal indices have equal text. Example: splitting `lane + 64` into a row and a column of a
5 × 20 matrix gives `(lane + 4) / 20 + 3` and `lane - 20 * ((lane + 4) / 20) + 4`, and joining those
gives `lane + 64` again. That is how the printer sees that a thread reads its own element.

An index may lie outside its array, on a thread that has no element to compute or in the branch of
a selection that is not taken. Its range is true there too, so a load knows when it must clamp.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Atom(NamedTuple):
    text: str
    low: int
    high: int
    # The cycle of a step at which it is known. None if it depends only on the thread.
    ready: int | None
    source: tuple[Index, int] = (0, 1)  # it is about this index, over this divisor


class Sum:
    """`offset + Σ factor × atom`, with at least one atom."""

    def __init__(self, terms: Mapping[Atom, int], offset: int, low: int, high: int) -> None:
        self.terms, self.offset, self.low, self.high = terms, offset, low, high
        parts = [a.text if n == 1 else f"{a.text} * {n}" for a, n in sorted(terms.items())]
        parts += [str(offset)] * bool(offset)
        self.text = (
            parts[0] if len(parts) == 1 and "*" not in parts[0] else f"({' + '.join(parts)})"
        )

    def __str__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sum) and self.text == other.text

    def __add__(self, other: Index) -> Index:
        if isinstance(other, int):
            if not other:
                return self
            return Sum(self.terms, self.offset + other, self.low + other, self.high + other)
        terms = {
            a: self.terms.get(a, 0) + other.terms.get(a, 0) for a in {**self.terms, **other.terms}
        }
        total = _sum(terms, self.offset + other.offset)
        return _within(total, self.low + other.low, self.high + other.high)

    def __mul__(self, factor: int) -> Index:
        if factor in (0, 1):
            return self if factor else 0
        low, high = sorted((self.low * factor, self.high * factor))
        return Sum({a: n * factor for a, n in self.terms.items()}, self.offset * factor, low, high)

    def __sub__(self, other: Index) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    __radd__ = __add__

    def __floordiv__(self, divisor: int) -> Index:
        """Right wherever the index is not negative."""
        if divisor == 1:
            return self
        if self.low >= 0 and self.high < divisor:
            return 0
        whole = {a: n // divisor for a, n in self.terms.items() if n % divisor == 0}
        rest = _sum({a: n for a, n in self.terms.items() if a not in whole}, self.offset % divisor)
        if low(rest) < 0:
            return _quotient(self, divisor)
        total = _sum(whole, self.offset // divisor) + _quotient(rest, divisor)
        return _within(total, self.low // divisor, self.high // divisor)


Index = Sum | int


def low(index: Index) -> int:
    return index if isinstance(index, int) else index.low


def high(index: Index) -> int:
    return index if isinstance(index, int) else index.high


def ready(index: Index) -> int | None:
    """When all of its atoms are known; None if it is the same at every step."""
    atoms = () if isinstance(index, int) else index.terms
    return max((atom.ready for atom in atoms if atom.ready is not None), default=None)


def on_lane(index: Index, lane: int) -> int:
    """About what it is on that thread, if all other variables are zero."""
    if isinstance(index, int):
        return index
    return index.offset + sum(
        factor * (lane if atom.text == "lane" else on_lane(atom.source[0], lane) // atom.source[1])
        for atom, factor in index.terms.items()
    )


def variable(
    text: str, low: int, high: int, ready: int | None, source: tuple[Index, int] = (0, 1)
) -> Index:
    return low if low == high else Sum({Atom(text, low, high, ready, source): 1}, 0, low, high)


def _sum(terms: Mapping[Atom, int], offset: int) -> Index:
    terms = {atom: n for atom, n in terms.items() if n}
    ends = [sorted((atom.low * n, atom.high * n)) for atom, n in terms.items()]
    least, most = (offset + sum(end[side] for end in ends) for side in (0, 1))
    return Sum(terms, offset, least, most) if terms else offset


def _within(index: Index, least: int, most: int) -> Index:
    """The same index, of which more is known."""
    if not isinstance(index, int):
        index = Sum(index.terms, index.offset, max(index.low, least), min(index.high, most))
    return index


def _quotient(index: Index, divisor: int) -> Index:
    """Toward zero, as in C."""
    least, most = (n // divisor if n >= 0 else -(-n // divisor) for n in (low(index), high(index)))
    return variable(f"({index} / {divisor})", least, most, ready(index), (index, divisor))


def clamped(index: Index, last: int) -> Index:
    least, most = (min(max(n, 0), last) for n in (low(index), high(index)))
    if (least, most) == (low(index), high(index)):
        return index
    return variable(f"clamped({index}, {last})", least, most, ready(index), (index, 1))


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[k + 1 :]) for k in range(len(shape))]


def offset(index: Sequence[Index], steps: Sequence[int]) -> Index:
    total: Index = 0
    for i, step in zip(index, steps, strict=True):
        total += i * step
    return total


def ravel(index: Sequence[Index], shape: Sequence[int]) -> Index:
    return offset(index, strides(shape))


def unravel(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The first axis with more than one element takes whatever is too large."""
    index: list[Index] = []
    above: Index | None = None
    for size, stride in zip(shape, strides(shape), strict=True):
        if size == 1:
            index.append(0)
            continue
        quotient = flat // stride
        digit = quotient if above is None else quotient - above * size
        index.append(digit if above is None or low(flat) < 0 else _within(digit, 0, size - 1))
        above = quotient
    return tuple(index)


def reshaped(
    index: Sequence[Index], shape: Sequence[int], other: Sequence[int]
) -> tuple[Index, ...]:
    """The index of the same element in an array of the `other` shape."""
    if [n for n in shape if n != 1] != [n for n in other if n != 1]:
        return unravel(ravel(index, shape), other)
    kept = (i for i, n in zip(index, shape, strict=True) if n != 1)
    return tuple(0 if n == 1 else next(kept) for n in other)


def inside(index: Index, size: int) -> list[str] | None:
    """The conditions under which `0 <= index < size`; None if that never holds."""
    if high(index) < 0 or low(index) >= size:
        return None
    return [f"{index} >= 0"] * (low(index) < 0) + [f"{index} < {size}"] * (high(index) >= size)
