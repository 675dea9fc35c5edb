"""Brings a cell's arrays into the kernels' layout, and its results back.

That layout has a leading axis of *groups*: rows that have weights of their own, as the heads of an
sLSTM do. It has size 1 in an array that all groups share.
"""

import dataclasses
import functools
import math
from collections.abc import Container, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn._dense.products import asks_for_float64
from jaxrnn._fuse import views
from jaxrnn._fuse.domain import Domain, Place, depth_of, factors
from jaxrnn._fuse.graph import Tensor
from jaxrnn._fuse.layouts import earliest
from jaxrnn._fuse.timeline import Timeline
from jaxrnn._fuse.views import Misfit, View
from jaxrnn._step.rounding import loses_range
from jaxrnn._step.step import Shape

Blocks = Sequence[Sequence[Place]]  # each is a sum, and may be empty


@dataclasses.dataclass(frozen=True)
class Frame:
    """Takes arrays from a timeline. `groups` and `rows` are axes of the cell's domains."""

    groups: Sequence[int]
    rows: Sequence[int]
    batch: int  # the rows of one group
    real: np.dtype
    timeline: Timeline
    # What the cell only compares, or reads behind `stop_gradient`. Joined with other arrays it
    # would get zeros for a cotangent, which an infinite derivative or a penalty would spoil.
    stopped: Container[Tensor]

    def state(self, carry: Array, place: Place) -> Array:
        """The part of a carry's first value that one state holds, as [groups, B, H]."""
        parts = [self.groups, self.rows, place.domain.unit_axes]
        taken = views.take(carry, place.view, place.domain.shape, parts, 0)
        return _filled(taken, (self.batch, place.domain.hidden))

    def input(self, place: Place) -> Array:
        """An input of the cell, as [groups, T, B, H]. An axis that it does not vary along is 1."""
        return self._take(place, self.rows, place.domain.unit_axes)

    def sequences(self, blocks: Blocks, domain: Domain) -> Array:
        """What is added to the gates of one product, as [groups, T, B, blocks × H]."""
        shape = self.timeline.length, self.batch
        return self._side_by_side(blocks, domain, self.rows, shape, self.real)

    def matrix(self, blocks: Blocks) -> Array:
        """The weights of one product, as [groups, depth, blocks × H].

        Weights that were cast from a type of a larger range keep it, for their gradient's sake.
        Those of a block are summed: `h @ a + h @ b` has the terms of `h @ (a + b)`.
        """
        dtypes, domain = [p.tensor.dtype for block in blocks for p in block], blocks[0][0].domain
        wide = [t for t in dtypes if jnp.issubdtype(t, jnp.floating) and loses_range(t, self.real)]
        dtype = max(wide, key=lambda t: t.itemsize, default=self.real)
        depth = math.prod(domain.depth)
        return self._side_by_side(blocks, domain, domain.depth_axes, (1, depth), dtype)[:, 0]

    def as_product(self, places: Sequence[Place], cyclic: Container[Tensor]) -> list[Array] | None:
        """x [groups, T, B, I] and W, if the places are all products of one x: then they are x·W."""
        found = [pair for place in places if (pair := self._factors(place, cyclic))]
        if len(found) < len(places) or len({x for x, _ in found}) > 1:
            return None
        x = found[0][0]
        live = dataclasses.replace(self, stopped=())  # even if the cell also compares x or W itself
        taken = live._take(x, self.rows, x.domain.depth_axes).astype(self.real)
        taken = _filled(taken, (self.timeline.length, self.batch, *x.domain.depth))
        return [taken, live.matrix([[w] for _, w in found])]

    def restore(self, tiles: Mapping[Place, Array], lead: int) -> dict[Tensor, Array]:
        """Whole tensors from their tiles, each of which is `lead` axes and then [groups, B, H]."""
        arrays = {}
        for tensor, first in {place.tensor: place for place in tiles}.items():
            shape = first.domain.rows if first.is_shared else first.domain.shape
            order = [*self.groups, *self.rows, *first.domain.unit_axes][: len(shape)]
            pieces = {
                View(p.view.offset, p.view.strides[: len(shape)]): a[..., :1] if p.is_shared else a
                for p, a in tiles.items()
                if p.tensor is tensor
            }
            arrays[tensor] = views.put(pieces, shape, order, tensor.shape, lead)
        return arrays

    def _factors(self, place: Place, cyclic: Container[Tensor]) -> tuple[Place, Place] | None:
        """The x and the W whose product the place is, if the kernels' own x·W would do for it."""
        tensor, node = place.tensor, place.tensor.node
        if node is None or node.name != "dot_general" or tensor in cyclic or tensor in self.stopped:
            return None
        varying, depth = [v.varying for v in node.inputs], depth_of(node)
        if all(varying) or depth < 2 or any(v.dtype != self.real for v in (tensor, *node.inputs)):
            return None
        try:
            (pair,) = factors(place, varying.index(True), (depth,))
        except Misfit:
            return None
        x, w = (earliest(factor, cyclic) for factor in pair)
        mixed = x.varies_along(x.domain.unit_axes) or w.varies_along(self.rows)
        plain = x.can_take and w.can_take and not asks_for_float64(node.params["precision"])
        return (x, w) if plain and not mixed else None

    def _take(self, place: Place, *parts: Sequence[int]) -> Array:
        """A place's elements as [groups, T, *parts], with 1 where they do not vary.

        Each part lists axes of the place's domain, which become one axis of the result.
        """
        array, lead = self.timeline[place.tensor], int(place.tensor.varying)
        array = lax.stop_gradient(array) if place.tensor in self.stopped else array
        array = views.take(array, place.view, place.domain.shape, [self.groups, *parts], lead)
        return jnp.swapaxes(array, 0, 1) if lead else array[:, None]

    def _side_by_side(
        self, blocks: Blocks, domain: Domain, middle: Sequence[int], shape: Shape, dtype: np.dtype
    ) -> Array:
        """The sum of each block's places, all joined as [groups, *shape, blocks × H].

        The axes `middle` of the domain become the last axis of `shape`.
        """
        units, hidden = domain.unit_axes, domain.hidden
        if joint := _joint(blocks):
            array = self._take(joint, middle, [len(domain.shape), *units])
            return _filled(array.astype(dtype), (*shape, len(blocks) * hidden))
        arrays = []
        for block in blocks:
            summed = [self._take(place, middle, units).astype(dtype) for place in block]
            arrays.append(functools.reduce(jnp.add, summed or [jnp.zeros((1,) * 4, dtype)]))
        groups = max(map(len, arrays))
        return jnp.concatenate([jnp.broadcast_to(a, (groups, *shape, hidden)) for a in arrays], -1)


def _joint(blocks: Blocks) -> Place | None:
    """The blocks as one place with an axis more, if they are evenly spaced in one array.

    An LSTM's four gates are so in its one matrix, which then reaches the kernel with no copy.
    """
    if len(blocks) < 2 or any(len(block) != 1 for block in blocks):
        return None
    tensor, view, domain = blocks[0][0]
    step = blocks[1][0].view.offset - view.offset
    wide = domain._replace(depth=(*domain.depth, len(blocks)))
    joint = Place(tensor, View(view.offset, (*view.strides, step)), wide)
    even = all(block[0][:2] == (tensor, view.moved(k * step)) for k, block in enumerate(blocks))
    return joint if even and step > 0 and joint.can_take else None


def _filled(array: Array, shape: Shape) -> Array:
    return jnp.broadcast_to(array, (len(array), *shape))
