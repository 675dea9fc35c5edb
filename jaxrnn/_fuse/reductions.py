"""Makes reductions and searches over units from the two that a kernel has: a sum and a maximum.

Those run over all the units of a row. A reduction over *groups* of units, as in a group norm, is
one of them for each group, in which the other units take no part.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.core import ShapedArray

from jaxrnn._core.jaxprs import Obstacle
from jaxrnn._fuse import views
from jaxrnn._fuse.domain import Domain, Place
from jaxrnn._fuse.graph import Node, Tensor
from jaxrnn._fuse.scalars import Scalars
from jaxrnn._fuse.views import View
from jaxrnn._step.maths import FEW_UNITS
from jaxrnn._step.step import Shape, Value

MOST_GROUPS = 32


def counting(dtype: np.dtype, count: int) -> Tensor:
    """0, 1, 2 and so on."""
    return Tensor(ShapedArray((count,), dtype), constant=np.arange(count, dtype=dtype))


def _strides(domain: Domain, axes: Sequence[int]) -> tuple[Shape, int]:
    """Strides that count the positions along these axes of the domain, and how many there are."""
    sizes = [domain.shape[axis] for axis in axes]
    own = dict(zip(axes, views.row_major(sizes), strict=True))
    return tuple(own.get(axis, 0) for axis in range(len(domain.shape))), math.prod(sizes)


def _group_axes(result: Place) -> list[int]:
    return [axis for axis in result.domain.unit_axes if result.view.strides[axis]]


def group_index(result: Place) -> View:
    """Each unit's group. Units are in one group if they see the same element of the result."""
    return View(0, _strides(result.domain, _group_axes(result))[0])


def within_a_group(result: Place, source: Domain) -> tuple[Shape, int]:
    """Strides that count the units of one group in the operand's domain, and how many it has."""
    return _strides(source, [axis for axis in source.unit_axes if axis not in _group_axes(result)])


def groups_of(node: Node, result: Place, count: int) -> int:
    """Into how many groups a reduction of `count` elements divides a row's units."""
    if result.is_shared and count:
        return 1
    size, rows = within_a_group(result, result.domain)[1], len(result.domain.rows)
    if size == 1 or not count or count % size or not all(result.view.strides[:rows]):
        raise Obstacle(
            f"a reduction{node.where} runs over rows or over some of the units, "
            "and a cell can hold only one over all the units of a row or over equal groups of them"
        )
    if (groups := result.domain.hidden // size) > MOST_GROUPS:
        raise Obstacle(
            f"a reduction{node.where} has {groups} groups of units, and the limit is {MOST_GROUPS}"
        )
    return groups


@dataclasses.dataclass(frozen=True)
class Reducer:
    """Reduces over a layer that has so many `units`. Each of them gives one or more *parts*."""

    s: Scalars
    units: int
    group: Value | None  # of each unit; None if there is only one
    groups: int

    def reduce(self, name: str, parts: Sequence[Value]) -> Value:
        """The result of the primitive of that name. Truth values are floats here."""
        s = self.s
        if name == "reduce_sum":
            add = functools.partial(s, "add")
            return self._each(
                lambda *terms: s("unit_sum", functools.reduce(add, terms)), parts, 0.0
            )
        if name in ("reduce_min", "reduce_and"):
            return s("neg", self.reduce("reduce_max", [s("neg", part) for part in parts]))
        return self._each(functools.partial(s, "unit_max"), parts, -math.inf)

    def search(
        self, name: str, parts: Sequence[Value], indices: Sequence[Value], count: int, readers: int
    ) -> Value:
        """The index of the first extreme part, or as in JAX that of the first NaN.

        Example: for the `argmax` of [1, 7, 7, 2], the largest is 7. The units then offer the
        indices [4, 1, 2, 4], and the least of those is 1.

        `readers` are the units of the layer that uses the result.
        """
        s, offers = self.s, []

        def largest(terms: Sequence[Value], readers: int) -> Value:
            if max(self.units, readers) > FEW_UNITS:
                return self.reduce("reduce_max", terms)
            joined = functools.reduce(functools.partial(s, "max"), terms)
            return self._each(functools.partial(s, "largest_of_few"), [joined], -math.inf)

        parts = [s("stop_gradient", s("neg", p) if name == "argmin" else p) for p in parts]
        extreme = largest(parts, self.units)
        for part, index in zip(parts, indices, strict=True):
            wins = s("or", s("eq", part, extreme), s("ne", part, part))
            offers.append(s("neg", s("select_n", wins, float(count), s("stop_gradient", index))))
        return s("neg", largest(offers, readers))

    def _each(self, reduce: Callable[..., Value], parts: Sequence[Value], neutral: float) -> Value:
        """For each unit, `reduce` of the parts of its group."""
        s = self.s

        def of_layer(terms: Sequence[Value]) -> Value:
            return reduce(*(s("within", term, params=(self.units, neutral)) for term in terms))

        if self.group is None:
            return of_layer(parts)
        result = s.number(neutral)
        for number in range(self.groups):
            is_member = s("eq", self.group, float(number))
            total = of_layer([s("select_n", is_member, neutral, part) for part in parts])
            result = s("select_n", is_member, result, total)
        return result
