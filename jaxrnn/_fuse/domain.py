"""The axes over which a cell runs, and the elements of a tensor that its units see."""

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from jaxrnn._fuse import views
from jaxrnn._fuse.graph import Node, Tensor
from jaxrnn._fuse.views import Misfit, View
from jaxrnn._step.step import Shape

_MOST_STATES = 24  # that a kernel holds


class Domain(NamedTuple):
    """The sizes of the axes that make a cell's rows, and of those that make one layer's units.

    Weights are seen over the `depth` too, which is the units of their product's operand.
    """

    rows: Shape
    units: Shape = ()
    depth: Shape = ()

    @property
    def shape(self) -> Shape:
        return self.rows + self.units + self.depth

    @property
    def hidden(self) -> int:
        return math.prod(self.units)

    @property
    def unit_axes(self) -> range:
        return range(len(self.rows), len(self.rows + self.units))

    @property
    def depth_axes(self) -> range:
        return range(len(self.rows + self.units), len(self.shape))


class Place(NamedTuple):
    """One element of a tensor for each position in a domain, such as a gate of a product."""

    tensor: Tensor
    view: View
    domain: Domain

    @classmethod
    def whole(cls, tensor: Tensor, summed: Container[int] = ()) -> "Place":
        """All of a tensor, in a domain whose units are the `summed` axes and rows the others."""
        axes = [axis for axis, size in enumerate(tensor.shape) if size != 1]
        rows, units = [a for a in axes if a not in summed], [a for a in axes if a in summed]
        view = View(0, tuple(views.row_major(tensor.shape)[a] for a in rows + units))
        sizes = (tuple(tensor.shape[axis] for axis in part) for part in (rows, units))
        return cls(tensor, view, Domain(*sizes))

    @property
    def is_shared(self) -> bool:
        """Whether all units of a row see the same element."""
        return not any(self.view.strides[len(self.domain.rows) :])

    @property
    def can_take(self) -> bool:
        return views.can_take(self.view, self.domain.shape, self.tensor.shape)

    def varies_along(self, axes: Iterable[int]) -> bool:
        return any(self.view.strides[axis] for axis in axes)

    def within(self, tensor: Tensor) -> "Place":
        """The same view of another tensor."""
        return Place(tensor, self.view, self.domain)

    def indices(self) -> list[View]:
        """Its index along each of the tensor's axes."""
        return views.coordinates(self.view, self.domain.shape, self.tensor.shape)

    def tiles(self) -> list["Place"]:
        """As `views.tiles`. A tensor may also have one element for each row."""
        seen = self.domain.rows if self.is_shared else self.domain.shape
        offset, strides = self.view
        tiles = views.tiles(View(offset, strides[: len(seen)]), seen, self.tensor.shape)
        return [self._replace(view=View(tile.offset, strides)) for tile in tiles]

    def cut(self, misfit: Misfit) -> "Place | None":
        """This place in the finer domain that the misfit asks for; None if there is none.

        Example: units (8,) with parts of 4 become (2, 4), or (4,) if the parts are kept apart.
        """
        if misfit.axis is None:
            return None
        shape, lead, part = self.domain.shape, len(self.domain.rows), misfit.part
        axis = misfit.axis - len(self.domain.units) * (misfit.axis >= len(shape))
        size, stride = shape[axis], self.view.strides[axis]
        is_useless = size > _MOST_STATES * part if misfit.apart else part == 1
        if part >= size or size % part or is_useless:
            return None
        new = [(part, stride)] if misfit.apart else [(size // part, stride * part), (part, stride)]
        pairs = list(zip(shape, self.view.strides, strict=True))
        pairs[axis : axis + 1] = [pair for pair in new if pair[0] != 1]
        lead += (len(pairs) - len(shape)) * (axis < lead)
        sizes, view = tuple(n for n, _ in pairs), View(0, tuple(s for _, s in pairs))
        return Place(self.tensor, view, Domain(sizes[:lead], sizes[lead:]))


def indexed(tensor: Tensor, indices: Sequence[View], domain: Domain) -> Place:
    """Undoes `Place.indices`."""
    return Place(tensor, views.flatten(indices, domain.shape, tensor.shape), domain)


def factors(result: Place, side: int, depth: Shape) -> list[tuple[Place, Place]]:
    """The elements of a product's input number `side`, and of its other, that make the result's.

    Both are seen over the result's domain and then `depth`. If the product sums more terms than
    `depth` has, there is a pair for each part of the sum: two for `[h, c] @ R` with a depth of H.
    """
    node, wide = result.tensor.node, result.domain._replace(depth=depth)
    assert node is not None
    contracted, batch = node.params["dimension_numbers"]
    indices = [View(i.offset, i.strides + (0,) * len(depth)) for i in result.indices()]
    shared, free = indices[: len(batch[0])], iter(indices[len(batch[0]) :])
    summed = sorted(zip(contracted[side], contracted[1 - side], strict=True))
    sizes = tuple(node.inputs[side].shape[axis] for axis, _ in summed)
    places: tuple[list[Place], ...] = [], []
    for i, tensor in enumerate(node.inputs):
        axes, own = range(len(tensor.shape)), dict(zip(batch[i], shared, strict=True))
        own |= {a: next(free) for a in axes if a not in (*batch[i], *contracted[i])}
        for start in range(0, math.prod(sizes), math.prod(depth)):
            along = View(start, (0,) * len(result.domain.shape) + views.row_major(depth))
            inner = views.coordinates(along, wide.shape, sizes)
            own |= zip((pair[i != side] for pair in summed), inner, strict=True)
            places[i != side].append(indexed(tensor, [own[axis] for axis in axes], wide))
    return list(zip(*places, strict=True))


def depth_of(product: Node) -> int:
    """How many terms each sum of a `dot_general` has."""
    return math.prod(product.inputs[0].shape[a] for a in product.params["dimension_numbers"][0][0])
