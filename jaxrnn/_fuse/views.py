"""Which element of an array each unit of a cell sees.

A *domain* is the shape of one state, such as [B, H]. A `View` maps each position in it to an index
in a flattened array: position (b, h) sees `offset + b * strides[0] + h * strides[1]`. For B = 2 and
H = 8, these are some views:

    the state itself, [2, 8]            View(0, (8, 1))
    its transpose, [8, 2]               View(0, (1, 2))
    the third gate of a [2, 32] array   View(16, (32, 1))
    a bias, [8]                         View(0, (0, 1))

Following views back through slices, reshapes and the like finds what a unit computes, however the
step was written.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._core.jaxprs import Obstacle
from jaxrnn._step.step import Shape


class View(NamedTuple):
    offset: int
    strides: Shape  # for each axis of the domain; 0 where the array is broadcast

    def moved(self, by: int) -> "View":
        return View(self.offset + by, self.strides)

    def last(self, domain: Shape) -> int:
        """The largest index that it sees."""
        return self.offset + sum(s * (n - 1) for s, n in zip(self.strides, domain, strict=True))


@dataclasses.dataclass(eq=False)
class InOperation(Obstacle):
    """An obstacle that is met where the user's operation is not known. The reader names that."""

    what: str
    operation: str = "it"

    def __str__(self) -> str:
        return f"{self.operation} {self.what}"


@dataclasses.dataclass(eq=False)
class Misfit(InOperation):
    """No view describes the elements. One might, if an `axis` of the domain were cut in parts.

    Example: a state of 8 units is reshaped to [2, 4] and transposed. No single stride steps through
    those 8, but two do once the axis is cut into parts of 4.
    """

    what: str = "moves the carry's values between units or rows"
    axis: int | None = None
    part: int = 0  # the size of each
    apart: bool = False  # each part is a state of its own, and not a position on a new axis


class TooManyParts(Misfit):
    """The domain has been cut so finely that an array has too many tiles."""


def row_major(shape: Sequence[int]) -> Shape:
    """The strides of an array of this shape: (12, 4, 1) for [2, 3, 4]."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def domain_of(shape: Sequence[int]) -> Shape:
    """The shape without its axes of size 1, which no domain has."""
    return tuple(size for size in shape if size != 1)


def fixed(domain: Shape, index: int = 0) -> View:
    return View(index, (0,) * len(domain))


def coordinates(view: View, domain: Shape, shape: Shape) -> list[View]:
    """The view's index along each axis of an array of this shape, each as a view of its own.

    Example: in a [2, 32] array, View(16, (32, 1)) has the row View(0, (1, 0)) and the column
    View(16, (0, 1)). Raises `Misfit` if an index would run over into the next.
    """
    result = []
    for step, size in zip(row_major(shape), shape, strict=True):
        along = View(view.offset // step % size, tuple(s // step % size for s in view.strides))
        if along.last(domain) >= size:
            for axis, (stride, n) in enumerate(zip(along.strides, domain, strict=True)):
                if stride and size % stride == 0 and n > size // stride and n * stride % size == 0:
                    raise Misfit(axis=axis, part=size // stride)
            raise Misfit
        result.append(along)
    return result


def flatten(indices: Sequence[View], domain: Shape, shape: Sequence[int]) -> View:
    """Undoes `coordinates`."""
    return combined(indices, row_major(shape), domain)


def combined(indices: Sequence[View], steps: Sequence[int], domain: Shape) -> View:
    """The sum of the indices, each times its step."""
    pairs = list(zip(indices, steps, strict=True))
    strides = (sum(i.strides[axis] * step for i, step in pairs) for axis in range(len(domain)))
    return View(sum(i.offset * step for i, step in pairs), tuple(strides))


def untranspose(view: View, domain: Shape, shape: Shape, permutation: Sequence[int]) -> View:
    """The view of an array of this shape, from that of its transpose."""
    if list(permutation) == sorted(permutation):
        return view
    indices = coordinates(view, domain, tuple(shape[axis] for axis in permutation))
    return flatten([indices[permutation.index(a)] for a in range(len(shape))], domain, shape)


class _Grid(NamedTuple):
    """A reshape of an array after which a view is a plain slice."""

    axes: list[int]  # of the domain, in the order in which the array has them
    shape: Shape  # one more than `axes`: the last has the elements that the view steps over
    starts: Shape
    extents: Shape


def _grid(view: View, domain: Shape, size: int) -> _Grid | None:
    axes = sorted((a for a, s in enumerate(view.strides) if s), key=lambda a: -view.strides[a])
    steps = [*(view.strides[axis] for axis in axes), 1]
    shape = tuple(outer // inner for outer, inner in itertools.pairwise([size, *steps]))
    if math.prod(shape) != size:
        return None
    starts = tuple(view.offset // step % n for step, n in zip(steps, shape, strict=True))
    extents = (*(domain[axis] for axis in axes), 1)
    fits = all(start + e <= n for start, e, n in zip(starts, extents, shape, strict=True))
    return _Grid(axes, shape, starts, extents) if fits else None


def can_take(view: View, domain: Shape, shape: Shape) -> bool:
    """Whether a reshape, a slice and a transpose give what the view sees, with no gather."""
    return _grid(view, domain, math.prod(shape)) is not None


def tiles(view: View, domain: Shape, shape: Shape) -> list[View]:
    """Views with these strides that together see each element once; none if there are none.

    Example: from the third gate of a [2, 32] array, all four gates.
    """
    grid = _grid(view, domain, math.prod(shape))
    if grid is None or not all(view.strides):
        return []
    spans = list(zip(grid.starts, grid.extents, grid.shape, row_major(grid.shape), strict=True))
    if any(start % extent or size % extent for start, extent, size, _ in spans):
        return []
    corners = itertools.product(*(range(0, n * step, e * step) for _, e, n, step in spans))
    return [View(sum(corner), view.strides) for corner in corners]


def take(
    array: Array, view: View, domain: Shape, parts: Sequence[Sequence[int]], lead: int
) -> Array:
    """What the view sees, after `lead` axes that it ignores.

    Each of `parts` lists axes of the domain that merge into one axis of the result. That has size 1
    if the view is the same all along it. The view must be one that `can_take` accepts.
    """
    head = array.shape[:lead]
    grid = _grid(view, domain, math.prod(array.shape[lead:]))
    assert grid is not None
    order = [axis for part in parts for axis in part]
    moved = [grid.axes.index(axis) for axis in order if axis in grid.axes]
    if grid.extents != grid.shape or moved != sorted(moved):
        limits = [start + extent for start, extent in zip(grid.starts, grid.extents, strict=True)]
        array = lax.reshape(array, head + grid.shape)
        array = lax.slice(array, (0,) * lead + grid.starts, (*head, *limits))
        array = lax.transpose(array, [*range(lead), *(lead + a for a in [*moved, len(moved)])])
    sizes = [[domain[a] if set(part) & set(grid.axes) else 1 for a in part] for part in parts]
    has = tuple(domain[axis] if axis in grid.axes else 1 for axis in order)
    if has != (needs := tuple(itertools.chain(*sizes))):
        array = jnp.broadcast_to(lax.reshape(array, head + has), head + needs)
    return lax.reshape(array, (*head, *map(math.prod, sizes)))


def put(
    pieces: Mapping[View, Array], domain: Shape, order: Sequence[int], shape: Shape, lead: int
) -> Array:
    """The array of which these are the `tiles`. Each has the domain's axes in this `order`."""
    views = sorted(pieces)
    head, grid = pieces[views[0]].shape[:lead], _grid(views[0], domain, math.prod(shape))
    assert grid is not None
    arrays = [pieces[view] for view in views]
    if len(arrays) == 1 and grid.axes == list(order):
        return lax.reshape(arrays[0], head + shape)
    moved = [*range(lead), *(lead + order.index(axis) for axis in grid.axes), lead + len(order)]
    sizes = (*head, *(domain[axis] for axis in order), 1)
    arrays = [lax.transpose(lax.reshape(array, sizes), moved) for array in arrays]
    for axis in reversed(range(len(grid.shape))):
        n = grid.shape[axis] // grid.extents[axis]
        arrays = [lax.concatenate(arrays[i : i + n], lead + axis) for i in range(0, len(arrays), n)]
    return lax.reshape(arrays[0], head + shape)
