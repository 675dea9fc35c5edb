"""Reads a cycle of carries as a cell: states, products of an operand, and pointwise terms."""

import dataclasses
import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxrnn._fuse import layouts, terms, views
from jaxrnn._fuse.custom import CUSTOM, CallReader, has_linear_gradient
from jaxrnn._fuse.domain import Domain, depth_of, factors
from jaxrnn._fuse.graph import Node, Value
from jaxrnn._fuse.jaxprs import Obstacle, is_float
from jaxrnn._fuse.layouts import Place, earliest
from jaxrnn._fuse.loop import Cycle, Loop, members
from jaxrnn._fuse.terms import Term, Visit
from jaxrnn._fuse.views import Misfit, View

MOST_OPERATIONS = 1000  # on the carry's path
_MOST_PIECES = 32  # states that one carry holds, or outputs that make one value
_BITS = ("bitcast_convert_type", "shift_right_arithmetic")  # the reader knows one use of them


class Product(NamedTuple):
    """The data of a "product" term, whose one argument is the operand."""

    weights: Place  # seen over the domain, and then over the operand's units
    node: Node


@dataclasses.dataclass
class Recognised:
    domain: Domain
    states: dict[Term, Term]  # each "state" leaf, whose data is its place in a carry, and its next
    exports: dict[Value, dict[View, Term]]  # what is used outside the cell, in tiles
    reader: "_CellReader"


class _CellReader(CallReader):
    def __init__(self, loop: Loop, cycle: Cycle, domain: Domain, cyclic: Container[Value]) -> None:
        super().__init__(domain.shape)
        self.carries, self.layout, self.cyclic = cycle.carries, domain, cyclic
        self.nexts = {loop.carries[i]: loop.nexts[i] for i in members(cycle.carries)}
        self.states: dict[Value, list[Term]] = {}

    def visit(self, place: Place) -> Visit:
        value = place.value
        if value in self.nexts:
            state = self.state(place)
            return self.truth(state) if value.dtype == bool else state
        if value.carries & self.carries:
            if value.node and value.maker == "dot_general":
                return (yield from self._product(value.node, place.view))
            return (yield from super().visit(place))
        value, view = place = earliest(place, self.domain, self.cyclic)
        if value.number is not None:
            return self.number(value.number)
        if value.node and value.maker == "add" and value not in self.cyclic and all(view.strides):
            # A bias costs the kernel nothing, and would cost a pass over x·W outside it.
            moving = [v.shape for v in value.node.inputs if v.varying]
            if moving == [value.shape] and is_float(value.aval):
                return (yield from super().visit(place))
        if not (
            is_float(value.aval) or value.dtype == bool or jnp.issubdtype(value.dtype, jnp.integer)
        ):
            raise Obstacle(f"the carry is combined with values of type {value.dtype}")
        return self.leaf("input", place, value.dtype)

    def state(self, place: Place) -> Term:
        carry = place.value
        if carry not in self.states:
            if not is_float(carry.aval) and carry.dtype != bool:
                raise Obstacle(f"a carry of type {carry.dtype} depends on the floating-point carry")
            tiles = views.tiles(place.view, self.domain, carry.shape)
            if len(tiles) > _MOST_PIECES:
                raise Misfit
            self.states[carry] = [self.term("state", data=Place(carry, view)) for view in tiles]
        state = self.term("state", data=place)
        if state not in self.states[carry]:
            raise Misfit
        return state

    def _product(self, node: Node, view: View) -> Visit:
        lead, rank, side = self.layout.lead, len(self.domain), _carried_side(node, self.carries)
        depth, total = self.domain[lead:], None
        if depth_of(node) % self.layout.hidden:
            part = math.gcd(depth_of(node), self.layout.hidden)
            raise Misfit(lead if len(depth) == 1 else None, part, apart=True)
        if depth_of(node) > _MOST_PIECES * self.layout.hidden:
            raise Misfit
        for (value, seen), weights in factors(node, side, view, self.domain, depth):
            if any(seen.strides[lead:rank]):
                raise Misfit
            operand = yield Place(
                value, View(seen.offset, seen.strides[:lead] + seen.strides[rank:])
            )
            operand = self.term("float", operand) if value.dtype == bool else operand
            weights = earliest(weights, self.domain + depth, self.cyclic)
            part_sum = self.term("product", operand, data=Product(weights, node))
            total = part_sum if total is None else self.term("add", total, part_sum)
        assert total is not None
        return total

    def template(self, value: Value) -> list[View]:
        """Tiles for a value: like a view that the cell has of it, or else of one of its shape."""
        alike = [
            p for p in self.seen if p.value.carries & self.carries and p.value.shape == value.shape
        ]
        for place in sorted(alike, key=lambda p: p.value is not value):
            if 0 < len(tiles := views.tiles(place.view, self.domain, value.shape)) <= _MOST_PIECES:
                return tiles
        return []


def _carried_side(node: Node, carries: int) -> int:
    return 0 if node.inputs[0].carries & carries else 1


def _check(cycle: Cycle) -> None:
    """Refuses what can be seen from the operations alone."""
    if len(cycle.nodes) > MOST_OPERATIONS:
        raise Obstacle(
            f"the carry passes through {len(cycle.nodes)} operations a step, "
            f"and the limit is {MOST_OPERATIONS}"
        )
    after_product: set[Value] = set()
    for node in cycle.nodes:
        chained = any(value in after_product for value in node.inputs)
        if node.name == "dot_general":
            weights = node.inputs[1 - _carried_side(node, cycle.carries)]
            if weights.carries & cycle.carries:
                raise Obstacle(f"both sides of a product depend on the carry{node.where}")
            if weights.varying:
                raise Obstacle(f"the weights of a product differ from step to step{node.where}")
            if chained:
                raise Obstacle(
                    f"a product needs the result of another in the same step{node.where}"
                )
            if not is_float(node.outputs[0].aval) or not depth_of(node):
                raise Obstacle(f"a product is empty or not of real floats{node.where}")
        elif not (layouts.is_layout(node) or node.name in (*terms.ELEMENTWISE, *CUSTOM, *_BITS)):
            raise terms.refusal(node)
        if chained or node.name == "dot_general":
            after_product.update(node.outputs)


def recognise(
    loop: Loop, cycle: Cycle, wanted: Iterable[Value], cyclic: Container[Value]
) -> Recognised:
    """`wanted` are the cycle's values that are used outside it; `cyclic`, those of all cycles."""
    _check(cycle)
    first = min(cycle.products, key=depth_of)
    side = _carried_side(first, cycle.carries)
    domain = Domain.of(first, side)
    while True:
        try:
            return _read(_CellReader(loop, cycle, domain, cyclic), first.inputs[side], list(wanted))
        except Misfit as misfit:
            domain = domain.cut(misfit)


def _read(reader: _CellReader, operand: Value, wanted: list[Value]) -> Recognised:
    reader.read(Place(operand, reader.layout.seed))
    states: dict[Term, Term] = {}
    exports: dict[Value, dict[View, Term]] = {}

    def as_float(value: Value, view: View) -> Term:
        term = reader.read(Place(value, view))
        return reader.term("float", term) if value.dtype == bool else term

    while True:
        found = [state for some in reader.states.values() for state in some if state not in states]
        unread = [carry for carry in reader.nexts if carry not in reader.states]
        if found:
            states |= {s: as_float(reader.nexts[s.data.value], s.data.view) for s in found}
        elif unread:  # it follows the other states, and they do not depend on it
            if not (tiles := reader.template(unread[0])):
                raise Misfit
            reader.state(Place(unread[0], tiles[0]))
        elif wanted:
            value = wanted.pop()
            if tiles := reader.template(value):
                exports[value] = {view: as_float(value, view) for view in tiles}
            elif value.node and has_linear_gradient(value.node):  # made again, after the loop
                wanted += [v for v in value.node.inputs if v.carries & reader.carries]
            else:
                raise Misfit
        else:
            break
    for function in reader.functions.values():
        function.rules  # noqa: B018 (a rule that is not pointwise must show now, not under `grad`)
    return Recognised(reader.layout, states, exports, reader)


def check_rules(cell: Recognised, operands: Sequence[Term]) -> None:
    """Refuses a cell that would give a rule its cotangent in parts, if that changes the sum."""
    roots = [*cell.states.values(), *(t for tiles in cell.exports.values() for t in tiles.values())]
    in_step = set(terms.in_order(roots))
    twice = [t for t in terms.in_order(operands) if t in in_step]
    suspects = {t.data.node for t in (in_step if len(operands) > 1 else twice) if t.op == "call"}
    for node in cell.reader.functions:
        seen = [p.view for p in cell.reader.seen if p.value in node.outputs]
        apart = set(seen) <= set(views.tiles(seen[0], cell.domain.shape, node.outputs[0].shape))
        if (node in suspects or not apart) and not has_linear_gradient(node):
            raise Obstacle(
                f"a custom_vjp whose rule is not linear{node.where} feeds both a product and the "
                "rest of the step; apply it to the new carry instead"
            )
