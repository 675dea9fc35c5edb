"""Reads the values of a cycle as terms: states, inputs, products, reductions, and what joins them.

A step may have layers of several widths. Each is a domain with the same rows, and has its own
reader. Terms pass from one to another only through a product or a reduction.
"""

import dataclasses
import math
from collections.abc import Container
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrnn._core.jaxprs import Obstacle, is_float
from jaxrnn._fuse import views
from jaxrnn._fuse.custom import CallReader, Function, has_linear_gradient
from jaxrnn._fuse.domain import Domain, depth_of, factors
from jaxrnn._fuse.graph import Node, Value, rounds_its_gradient
from jaxrnn._fuse.layouts import Place, earliest
from jaxrnn._fuse.terms import REALS, REDUCTIONS, Term, Visit
from jaxrnn._fuse.views import Misfit, TooManyParts, View

_MOST_PIECES = 32  # states that one carry holds, or terms that make one value
_ABSORBED = frozenset(
    {"abs", "add", "convert_element_type", "div", "exp", "expm1", "integer_pow", "log", "log1p"}
    | {"logistic", "max", "min", "mul", "neg", "rsqrt", "select_n", "sqrt", "square", "sub", "tanh"}
)


class Product(NamedTuple):
    """The data of a "product" term, whose one argument is the operand."""

    weights: Place  # seen over the term's domain, and then over the operand's units
    node: Node
    depth: Domain  # the operand's


def carried_side(node: Node, carries: int) -> int:
    return 0 if node.inputs[0].carries & carries else 1


@dataclasses.dataclass
class Reading:
    """What all of a cell's readers share."""

    carries: int
    nexts: dict[Value, Value]
    cyclic: Container[Value]
    first: Domain
    widens: bool  # whether an operand of another width is a layer, and not so many pieces
    absorbs: bool  # whether to take in the pointwise work on its inputs, which saves a pass
    rounds: frozenset[np.dtype]  # the types in which every result is rounded
    in_16_bits: bool  # whether the step computes in them, so that its cotangents are rounded anyway
    readers: dict[int, "CellReader"] = dataclasses.field(default_factory=dict)  # by width
    states: dict[Value, list[Term]] = dataclasses.field(default_factory=dict)
    functions: dict[Node, Function] = dataclasses.field(default_factory=dict)
    made: dict[Any, Term] = dataclasses.field(default_factory=dict)
    # For each node whose gradient is not linear, the only views in which it may be read.
    tilings: dict[Node, tuple[Domain, list[View]]] = dataclasses.field(default_factory=dict)

    def reader(self, hidden: int) -> "CellReader":
        if hidden not in self.readers:
            domain = self.first if hidden == self.first.hidden else self.first.with_units(hidden)
            self.readers[hidden] = CellReader(self, domain)
        return self.readers[hidden]

    def template(self, value: Value) -> tuple["CellReader", list[View]] | None:
        """Tiles for a value: like a view that the cell has of it, or else of one of its shape."""
        alike = [
            (reader, place)
            for reader in self.readers.values()
            for place in reader.seen
            if place.value.carries & self.carries and place.value.shape == value.shape
        ]
        for reader, place in sorted(alike, key=lambda pair: pair[1].value is not value):
            if 0 < len(tiles := reader.layout.tiles(place.view, value.shape)) <= _MOST_PIECES:
                return reader, tiles
        return None


class CellReader(CallReader):
    def __init__(self, reading: Reading, layout: Domain) -> None:
        super().__init__(layout.shape)
        self.reading, self.layout = reading, layout
        self.made, self.functions, self.rounds = reading.made, reading.functions, reading.rounds

    def together(self, node: Node, place: Place) -> list[View]:
        """A rule that is not linear sees all of its argument, even the parts that are not used."""
        if has_linear_gradient(node):
            return []
        return self._once(node, views.tiles(place.view, self.domain, place.value.shape))

    def _once(self, node: Node, tiles: list[View]) -> list[View]:
        """The tiles of a node's result, each element of which only one unit may read.

        Two readers would each give its rule a part of that element's cotangent.
        """
        known = self.reading.tilings.setdefault(node, (self.layout, tiles))
        if not 0 < len(tiles) <= _MOST_PIECES or known != (self.layout, tiles):
            what = "a rounding" if rounds_its_gradient(node.eqn) else "a custom_vjp"
            raise Obstacle(
                f"the gradient of {what}{node.where} is not linear, and several units share its "
                "result or it is not made of whole layers; apply it to each unit's own value"
            )
        return tiles

    def read_float(self, place: Place) -> Term:
        term = self.read(place)
        return self.term("float", term) if place.value.dtype == bool else term

    def visit(self, place: Place) -> Visit:
        value, node, cyclic = place.value, place.value.node, self.reading.cyclic
        if value in self.reading.nexts:
            state = self.state(place)
            return self.truth(state) if value.dtype == bool else state
        if value.carries & self.reading.carries:
            if node and node.name == "dot_general":
                return self._product(node, place.view)
            if node and node.name in REDUCTIONS:
                total = self._reduction(node, place.view)
                return total if value.dtype == bool else self._within(total)
            if node and rounds_its_gradient(node.eqn) and not self.reading.in_16_bits:
                self._once(node, self.layout.tiles(place.view, value.shape))
                if self.layout.units and self.layout.is_shared(place.view):
                    return self._shared_rounding(
                        node, place.view, (yield Place(node.inputs[0], place.view))
                    )
            return (yield from super().visit(place))
        value, view = place = earliest(place, self.domain, cyclic)
        if value.number is not None:
            return self.number(value.number)
        if value.node and value.maker == "add" and value not in cyclic and all(view.strides):
            # A bias costs the kernel nothing, and would cost a pass over x·W outside it.
            moving = [v.shape for v in value.node.inputs if v.varying]
            if moving == [value.shape] and is_float(value.aval):
                return (yield from super().visit(place))
        if self._absorbs(value, view):
            return (yield from super().visit(place))
        if not (
            is_float(value.aval) or value.dtype == bool or jnp.issubdtype(value.dtype, jnp.integer)
        ):
            raise Obstacle(f"the carry is combined with values of type {value.dtype}")
        leaf = self.leaf("input", place, value.dtype, self.layout)
        return self._within(leaf) if is_float(value.aval) and self.layout.is_shared(view) else leaf

    def _shared_rounding(self, node: Node, view: View, x: Term) -> Term:
        """A rounding of one number a row, which rounds the sum of the units' cotangents."""
        x = self.term("share_gradient", self._within(x), data=(self.layout.hidden,))
        return self._within(self.term("gather_gradient", self._apply(node, [x], view)))

    def _absorbs(self, value: Value, view: View) -> bool:
        node, reading = value.node, self.reading
        if not (reading.absorbs and node and value.varying and all(view.strides)):
            return False
        plain = all(v.dtype == bool or v.dtype in REALS for v in (*node.inputs, value))
        same = {v.dtype for v in node.inputs if v.dtype != bool} <= {value.dtype}
        return node.name in _ABSORBED and plain and same and value not in reading.cyclic

    def state(self, place: Place) -> Term:
        carry, known = place.value, self.reading.states
        if carry not in known:
            if not is_float(carry.aval) and carry.dtype != bool:
                node = self.reading.nexts[carry].node
                raise Obstacle(
                    f"a carry of type {carry.dtype} depends on the floating-point carry"
                    f"{f', through {node.operation}' if node else ''}; hold it as a float"
                )
            tiles = self.layout.tiles(place.view, carry.shape)
            if len(tiles) > _MOST_PIECES:
                raise TooManyParts
            known[carry] = [self._state(Place(carry, view)) for view in tiles]
        if (state := self._state(place)) not in known[carry]:
            raise Misfit
        return state

    def _state(self, place: Place) -> Term:
        return self.term("state", data=place, domain=self.layout)

    def _within(self, term: Term, outside: float | None = None) -> Term:
        """The term, as `widths.confine` will keep it to this layer's units."""
        return self.term("within", term, data=outside, span=term.span, domain=self.layout)

    def _product(self, node: Node, view: View) -> Term:
        reading, lead, rank = self.reading, self.layout.lead, len(self.domain)
        source = reading.reader(depth_of(node)) if reading.widens else self
        depth, hidden, total = source.domain[lead:], source.layout.hidden, None
        if depth_of(node) % hidden:
            part = math.gcd(depth_of(node), hidden)
            raise Misfit(lead if len(depth) == 1 else None, part, apart=True)
        if depth_of(node) > _MOST_PIECES * hidden:
            raise TooManyParts
        side = carried_side(node, reading.carries)
        for (value, seen), weights in factors(node, side, view, self.domain, depth):
            if any(seen.strides[lead:rank]):
                raise Misfit
            own = View(seen.offset, seen.strides[:lead] + seen.strides[rank:])
            operand = source.read_float(Place(value, own))
            weights = earliest(weights, self.domain + depth, reading.cyclic)
            data = Product(weights, node, source.layout)
            part_sum = self.term("product", operand, data=data, domain=self.layout)
            total = part_sum if total is None else self.term("add", total, part_sum)
        assert total is not None
        return total

    def _reduction(self, node: Node, view: View) -> Term:
        known = self._reduced(node, view)
        try:
            source, tiles = known or self._as_units(node, view)
            parts = [source.read_float(Place(node.inputs[0], tile)) for tile in tiles]
        except Misfit as misfit:
            # The reduced elements are no layer's units, wherever upstream that came to light.
            misfit.operation = misfit.operation if known else node.operation
            raise
        dtype = node.outputs[0].dtype
        is_integer = jnp.issubdtype(dtype, jnp.integer)
        ends = [end for part in parts for end in part.span or () if is_integer]
        count = len(parts) * source.layout.hidden if node.name == "reduce_sum" else 1
        span = (count * min(ends), count * max(ends)) if ends else None
        if node.name == "reduce_sum":
            total = self.term("sum", *(source._within(part, 0.0) for part in parts), span=span)
            return self.wrapped(total, dtype) if span else total
        if node.name == "reduce_min":
            parts = [self.term("neg", part) for part in parts]
        found = self.term("largest", *(source._within(p, -math.inf) for p in parts), span=span)
        found = self.term("neg", found, span=span) if node.name == "reduce_min" else found
        return self.truth(found) if dtype == np.bool_ else found

    def _reduced(self, node: Node, view: View) -> tuple["CellReader", list[View]] | None:
        """The reader and the tiles of what a reduction joins for each row, if they are known."""
        shape, axes, lead = node.inputs[0].shape, node.params["axes"], self.layout.lead
        count = math.prod(shape[axis] for axis in axes)
        if not self.layout.is_shared(view) or not count:
            raise Obstacle(
                f"a reduction{node.where} runs over rows or over some of the units, "
                "and a cell can hold only one over all the units of a row"
            )
        if not (found := self.reading.template(node.inputs[0])):
            return None
        source = found[0]

        def belongs(tile: View) -> bool:
            """Whether the summed axes run along the tile's units, and no row has a part in them."""
            indices = views.coordinates(tile, source.domain, shape)
            others = [i for axis, i in enumerate(indices) if axis not in axes]
            over_rows = any(any(indices[axis].strides[:lead]) for axis in axes)
            own_row = others == self._kept(node, view, source)
            return own_row and all(tile.strides[lead:]) and not over_rows

        tiles = list(filter(belongs, found[1]))
        return (source, tiles) if len(tiles) * source.layout.hidden == count else None

    def _as_units(self, node: Node, view: View) -> tuple["CellReader", list[View]]:
        """As `_reduced`, taking those elements for a layer's units. Reading them shows if so."""
        shape, axes, lead = node.inputs[0].shape, node.params["axes"], self.layout.lead
        sizes = tuple(shape[axis] for axis in axes)
        count, widths = math.prod(sizes), [self.layout.hidden, *self.reading.readers]
        fitting = [w for w in widths if count % w == 0 and count <= _MOST_PIECES * w]
        source = self.reading.reader(count if count in widths or not fitting else fitting[0])
        units, tiles = source.domain[lead:], []
        for start in range(0, count, source.layout.hidden):
            along = View(start, (0,) * lead + views.row_major(units))
            own = views.coordinates(along, source.domain, sizes)
            others = iter(self._kept(node, view, source))
            indices = [own[axes.index(a)] if a in axes else next(others) for a in range(len(shape))]
            tiles.append(views.flatten(indices, source.domain, shape))
        return source, tiles

    def _kept(self, node: Node, view: View, source: "CellReader") -> list[View]:
        """The indices along the axes that a reduction keeps, over the domain of its operand."""
        kept, lead = views.coordinates(view, self.domain, node.outputs[0].shape), self.layout.lead
        return [View(i.offset, i.strides[:lead] + (0,) * source.layout.units) for i in kept]
