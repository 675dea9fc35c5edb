"""The axes of a cell's states, and how a product or a reduction lies in them."""

import math
from collections.abc import Container
from typing import NamedTuple

from jaxrnn._fuse import views
from jaxrnn._fuse.graph import Node
from jaxrnn._fuse.layouts import Place
from jaxrnn._fuse.views import Misfit, Shape, View


class Domain(NamedTuple):
    """A state's axes, with those of its units last; and how they lie in one of its values."""

    shape: Shape
    units: int
    seed: View

    @classmethod
    def of(cls, shape: Shape, summed: Container[int]) -> "Domain":
        """That of an operand: its units are what a product or a reduction sums over."""
        axes = sorted((a for a, size in enumerate(shape) if size != 1), key=lambda a: a in summed)
        seed = View(0, tuple(views.row_major(shape)[axis] for axis in axes))
        return cls(tuple(shape[axis] for axis in axes), sum(a in summed for a in axes), seed)

    @property
    def lead(self) -> int:
        return len(self.shape) - self.units

    @property
    def hidden(self) -> int:
        return math.prod(self.shape[self.lead :])

    def with_units(self, size: int) -> "Domain":
        """The same rows, with that many units."""
        units = views.domain_of([size])
        return Domain(self.shape[: self.lead] + units, len(units), self.seed)

    def is_shared(self, view: View) -> bool:
        """Whether all units of a row see the same element."""
        return not any(view.strides[self.lead :])

    def tiles(self, view: View, shape: Shape) -> list[View]:
        """As `views.tiles`. An array may also have one element for each row."""
        if not self.is_shared(view):
            return views.tiles(view, self.shape, shape)
        rows = views.tiles(
            View(view.offset, view.strides[: self.lead]), self.shape[: self.lead], shape
        )
        return [View(tile.offset, view.strides) for tile in rows]

    def cut(self, misfit: Misfit) -> "Domain":
        """A finer domain, in which the view may fit."""
        if misfit.axis is None:
            raise misfit
        axis, part = misfit.axis - self.units * (misfit.axis >= len(self.shape)), misfit.part
        size, stride = self.shape[axis], self.seed.strides[axis]
        if part >= size or size % part or (part == 1 and not misfit.apart):
            raise misfit
        new = [(part, stride)] if misfit.apart else [(size // part, stride * part), (part, stride)]
        new = [pair for pair in new if pair[0] != 1]
        pairs = list(zip(self.shape, self.seed.strides, strict=True))
        pairs[axis : axis + 1] = new
        units = self.units + (len(new) - 1) * (axis >= self.lead)
        return Domain(tuple(n for n, _ in pairs), units, View(0, tuple(s for _, s in pairs)))


def factors(
    node: Node, side: int, view: View, domain: Shape, depth: Shape
) -> list[tuple[Place, Place]]:
    """The elements of input `side` and of the other that make those of a product.

    Their views are over the domain and then `depth`: one pair for each such part of the sum.
    """
    contracted, batch = node.params["dimension_numbers"]
    wide = domain + depth
    indices = [
        View(index.offset, index.strides + (0,) * len(depth))
        for index in views.coordinates(view, domain, node.outputs[0].shape)
    ]
    shared, indices = indices[: len(batch[0])], indices[len(batch[0]) :]
    summed = sorted(zip(contracted[side], contracted[1 - side], strict=True))
    sizes = tuple(node.inputs[side].shape[axis] for axis, _ in summed)
    places = []
    for i, value in enumerate(node.inputs):
        own = dict(zip(batch[i], shared, strict=True))
        own |= {
            a: indices.pop(0)
            for a in range(len(value.shape))
            if a not in (*batch[i], *contracted[i])
        }
        parts = []
        for start in range(0, math.prod(sizes), math.prod(depth)):
            along = View(start, (0,) * len(domain) + views.row_major(depth))
            axes = (pair[i != side] for pair in summed)
            own |= zip(axes, views.coordinates(along, wide, sizes), strict=True)
            ordered = [own[axis] for axis in range(len(value.shape))]
            parts.append(Place(value, views.flatten(ordered, wide, value.shape)))
        places.append(parts)
    return list(zip(places[side], places[1 - side], strict=True))


def depth_of(node: Node) -> int:
    """How many terms each sum of a product has."""
    return math.prod(node.inputs[0].shape[a] for a in node.params["dimension_numbers"][0][0])
