"""Brings a cell's arrays into the kernels' layout, and its results back.

That layout has a leading axis of *groups*: rows that have weights of their own. It has size 1 in an
array that all groups share.
"""

import dataclasses
import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxrnn._dense.products import asks_for_float64
from jaxrnn._fuse import views
from jaxrnn._fuse.domain import Domain, depth_of, factors
from jaxrnn._fuse.graph import Value
from jaxrnn._fuse.layouts import Place, earliest
from jaxrnn._fuse.timeline import Timeline
from jaxrnn._fuse.views import Misfit, Shape, View
from jaxrnn._step.rounding import loses_range

Blocks = Sequence[Sequence[Place]]  # each is a sum, and may be empty


@dataclasses.dataclass(frozen=True)
class Frame:
    domain: Domain
    group_axes: Sequence[int]
    real: Any
    timeline: Timeline
    # What the cell only compares, or reads behind `stop_gradient`. Joined with other arrays it
    # would get zeros for a cotangent, which an infinite slope or a penalty before it would spoil.
    stopped: Container[Value]

    @functools.cached_property
    def parts(self) -> list[Sequence[int]]:
        """The domain's axes that make the groups, the rows and the units."""
        rows = [axis for axis in range(self.domain.lead) if axis not in self.group_axes]
        return [self.group_axes, rows, range(self.domain.lead, len(self.domain.shape))]

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [math.prod(self.domain.shape[axis] for axis in part) for part in self.parts]

    def state(self, carry: Any, view: View) -> Any:
        """[groups, B, H]"""
        taken = views.take(carry, view, self.domain.shape, self.parts, 0)
        return _filled(taken, tuple(self.sizes[1:]))

    def input(self, place: Place) -> Any:
        """[groups, T, B, H], or 1 for any of them."""
        return self._take(place, (), self.parts[1:])

    def sequences(self, blocks: Blocks) -> Any:
        """[groups, T, B, blocks × H]"""
        shape = self.timeline.length, self.sizes[1]
        return self._side_by_side(blocks, (), self.parts[1], shape, self.real)

    def matrix(self, blocks: Blocks, depth: Shape) -> Any:
        """[groups, depth, blocks × H], of weights that are seen over the domain and `depth`.

        Weights that were cast from a type of a larger range keep it, for their gradient's sake.
        Those of a block are summed: `h @ a + h @ b` has the terms of `h @ (a + b)`.
        """
        dtypes = [place.value.dtype for block in blocks for place in block]
        wide = [t for t in dtypes if jnp.issubdtype(t, jnp.floating) and loses_range(t, self.real)]
        dtype = max(wide, key=lambda t: t.itemsize, default=self.real)
        axes = range(len(self.domain.shape), len(self.domain.shape) + len(depth))
        return self._side_by_side(blocks, depth, axes, (1, math.prod(depth)), dtype)[:, 0]

    def as_product(self, places: Sequence[Place], cyclic: Container[Value]) -> list[Any] | None:
        """x [groups, T, B, I] and W, if the places are all products of one x: then they are x·W."""
        pairs = [self._factors(place, cyclic) for place in places]
        found = [pair for pair in pairs if pair]
        if len(found) < len(pairs) or len({(x, depth) for x, _, depth in found}) > 1:
            return None
        x, _, depth = found[0]
        live = dataclasses.replace(self, stopped=())  # even if the cell also compares x or W itself
        taken = live._take(x, depth, [self.parts[1], [len(self.domain.shape)]]).astype(self.real)
        taken = _filled(taken, (self.timeline.length, self.sizes[1], *depth))
        return [taken, live.matrix([[w] for _, w, _ in found], depth)]

    def restore(self, pieces: Mapping[View, Any], value: Value, lead: int) -> Any:
        """A value from its tiles, each of which is `lead` axes and then [groups, B, H]."""
        order, shape = [axis for part in self.parts for axis in part], self.domain.shape
        if self.domain.is_shared(next(iter(pieces))):
            rank = self.domain.lead
            pieces = {View(v.offset, v.strides[:rank]): a[..., :1] for v, a in pieces.items()}
            order, shape = order[:rank], shape[:rank]
        return views.put(pieces, shape, order, value.shape, lead)

    def _factors(self, place: Place, cyclic: Container[Value]) -> tuple[Place, Place, Shape] | None:
        value, node = place.value, place.value.node
        if node is None or node.name != "dot_general" or value in cyclic or value in self.stopped:
            return None
        varying, depth = [v.varying for v in node.inputs], (depth_of(node),)
        if all(varying) or depth < (2,) or any(v.dtype != self.real for v in (value, *node.inputs)):
            return None
        if asks_for_float64(node.params["precision"]):
            return None
        wide = self.domain.shape + depth
        try:
            (pair,) = factors(node, varying.index(True), place.view, self.domain.shape, depth)
        except Misfit:
            return None
        x, w = (earliest(factor, wide, cyclic) for factor in pair)
        _, rows, units = self.parts
        mixed = any(x.view.strides[a] for a in units) or any(w.view.strides[a] for a in rows)
        plain = all(views.can_take(view, wide, whole.shape) for whole, view in (x, w))
        return (x, w, depth) if plain and not mixed else None

    def _take(self, place: Place, more: Shape, parts: Sequence[Sequence[int]]) -> Any:
        """[groups, T, *parts], or 1 for any of them. `more` are axes after the domain's."""
        array, lead = self.timeline[place.value], int(place.value.varying)
        array = lax.stop_gradient(array) if place.value in self.stopped else array
        wide = self.domain.shape + more
        array = views.take(array, place.view, wide, [self.group_axes, *parts], lead)
        return jnp.swapaxes(array, 0, 1) if lead else array[:, None]

    def _side_by_side(
        self, blocks: Blocks, more: Shape, middle: Sequence[int], shape: Shape, dtype: jnp.dtype
    ) -> Any:
        """[groups, *shape, blocks × H], with the axes `middle` just before the last."""
        units, hidden, count = self.parts[2], self.sizes[2], len(blocks)
        if joint := _joint(blocks, self.domain.shape + more):
            block_axis = len(self.domain.shape + more)
            array = self._take(joint, (*more, count), [middle, [block_axis, *units]])
            return _filled(array.astype(dtype), (*shape, count * hidden))
        arrays = []
        for block in blocks:
            summed = [self._take(p, more, [middle, units]).astype(dtype) for p in block]
            arrays.append(functools.reduce(jnp.add, summed or [jnp.zeros((1,) * 4, dtype)]))
        groups = max(map(len, arrays))
        return jnp.concatenate([jnp.broadcast_to(a, (groups, *shape, hidden)) for a in arrays], -1)


def _joint(blocks: Blocks, domain: Shape) -> Place | None:
    """The blocks as one place with an axis more, if they are evenly spaced in one array."""
    if len(blocks) < 2 or any(len(block) != 1 for block in blocks):
        return None
    value, view = blocks[0][0]
    step = blocks[1][0].view.offset - view.offset
    joint = View(view.offset, (*view.strides, step))
    even = all(block[0] == (value, view.moved(k * step)) for k, block in enumerate(blocks))
    fits = even and step > 0 and views.can_take(joint, (*domain, len(blocks)), value.shape)
    return Place(value, joint) if fits else None


def _filled(array: Any, shape: Shape) -> Any:
    return jnp.broadcast_to(array, (len(array), *shape))
