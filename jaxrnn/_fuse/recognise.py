"""Recognises a cycle of carries as a cell, in a domain that fits it."""

import contextlib
import dataclasses
from collections.abc import Container, Iterable, Sequence

from jaxrnn._core.jaxprs import Obstacle, is_float, is_inexact
from jaxrnn._fuse import clocks, layouts, terms
from jaxrnn._fuse.custom import CUSTOM, has_linear_gradient
from jaxrnn._fuse.domain import Domain, depth_of
from jaxrnn._fuse.graph import Value
from jaxrnn._fuse.layouts import Place
from jaxrnn._fuse.loop import Cycle, Loop, members
from jaxrnn._fuse.reading import Reading, carried_side
from jaxrnn._fuse.terms import ELEMENTWISE, REALS, REDUCTIONS, Term
from jaxrnn._fuse.views import Misfit, TooManyParts, View

MOST_OPERATIONS = 1000  # on the carry's path
_BITS = ("bitcast_convert_type", "shift_right_arithmetic")  # the reader knows one use of them


@dataclasses.dataclass
class Recognised:
    reading: Reading
    states: dict[Term, Term]  # each "state" leaf, whose data is its place in a carry, and its next
    exports: dict[Value, tuple[Domain, dict[View, Term]]]  # what is used outside, in tiles
    # What made the user's states fall into several each. If the cell is too large, that is why.
    cut_by: Misfit | None = None

    @property
    def domains(self) -> list[Domain]:
        return [reader.layout for reader in self.reading.readers.values()]

    @property
    def seen(self) -> list[tuple[Domain, Place]]:
        return [(r.layout, place) for r in self.reading.readers.values() for place in r.seen]


def _check(cycle: Cycle) -> None:
    """Refuses what can be seen from the operations alone."""
    if len(cycle.nodes) > MOST_OPERATIONS:
        raise Obstacle(
            f"the carry passes through {len(cycle.nodes)} operations a step, "
            f"and the limit is {MOST_OPERATIONS}"
        )
    for node in cycle.nodes:
        if any(is_inexact(v.aval) and not is_float(v.aval) for v in (*node.inputs, *node.outputs)):
            raise Obstacle(f"the carry passes through complex numbers, in {node.operation}")
        if node.name == "dot_general":
            weights = node.inputs[1 - carried_side(node, cycle.carries)]
            if weights.carries & cycle.carries:
                raise Obstacle(f"both sides of a product depend on the carry{node.where}")
            if weights.varying:
                raise Obstacle(
                    f"the weights of a product{node.where} differ from step to step, or their "
                    "gradient is clipped or rounded at each"
                )
            if not is_float(node.outputs[0].aval) or not depth_of(node):
                raise Obstacle(f"a product is empty or not of real floats{node.where}")
        elif not (
            layouts.is_layout(node) or node.name in (*ELEMENTWISE, *REDUCTIONS, *CUSTOM, *_BITS)
        ):
            raise terms.refusal(node)


def _seed(loop: Loop, cycle: Cycle, widens: bool) -> tuple[Value, Sequence[int] | None]:
    """A value that has a whole layer's units, and their axes; None if any will do."""
    if cycle.products:
        first = cycle.products[0] if widens else min(cycle.products, key=depth_of)
        side = carried_side(first, cycle.carries)
        return first.inputs[side], first.params["dimension_numbers"][0][side]
    for node in cycle.nodes:
        if node.name in REDUCTIONS:
            return node.inputs[0], node.params["axes"]
    return max((loop.carries[i] for i in members(cycle.carries)), key=lambda c: c.aval.size), None


def recognise(
    loop: Loop, cycle: Cycle, wanted: Iterable[Value], cyclic: Container[Value]
) -> Recognised:
    """`wanted` are the cycle's values that are used outside it; `cyclic`, those of all cycles."""
    _check(cycle)
    nexts = {loop.carries[i]: loop.nexts[i] for i in members(cycle.carries)}

    dtypes = {v.dtype for node in cycle.nodes for v in (*node.inputs, *node.outputs)}
    clock = clocks.is_clock(cycle)
    # A clock keeps its bits. Otherwise only 16-bit arithmetic may be done in a wider type.
    *halves, single, double = REALS
    rounds = frozenset([*(halves if clock else ()), *([single] if double in dtypes else ())])
    absorbs = not (cycle.products or clock)
    in_16_bits = not dtypes.isdisjoint(halves)

    def attempt(widens: bool) -> Recognised:
        seed, axes = _seed(loop, cycle, widens)
        domain, cut_by = Domain.of(seed.shape, axes or ()), None
        while True:
            if axes is None:
                domain = domain._replace(units=min(len(domain.shape), 1))
            reading = Reading(
                cycle.carries, nexts, cyclic, domain, widens, absorbs, rounds, in_16_bits
            )
            try:
                cell = _read(reading, seed, list(wanted))
                if any(len(parts) > 1 for parts in reading.states.values()):
                    cell.cut_by = cut_by or _first_cut(cycle)
                return cell
            except TooManyParts as misfit:
                raise cut_by or _first_cut(cycle) or misfit from None
            except Misfit as misfit:
                if len(reading.readers) > 1 and (misfit.axis or 0) >= domain.lead:
                    raise
                domain, cut_by = domain.cut(misfit), misfit if misfit.apart else cut_by

    if len(set(map(depth_of, cycle.products))) > 1:
        with contextlib.suppress(Misfit):
            return attempt(widens=True)
    return attempt(widens=False)


def _misfit_of(value: Value) -> Misfit:
    misfit = Misfit()
    misfit.operation = value.node.operation if value.node else None
    return misfit


def _first_cut(cycle: Cycle) -> Misfit | None:
    cuts = (node for node in cycle.nodes if node.name in ("slice", "split", "unstack"))
    return next((_misfit_of(node.outputs[0]) for node in cuts), None)


def _read(reading: Reading, seed: Value, wanted: list[Value]) -> Recognised:
    reading.reader(reading.first.hidden).read(Place(seed, reading.first.seed))
    cell = Recognised(reading, {}, {})
    while True:
        found = [s for some in reading.states.values() for s in some if s not in cell.states]
        unread = [carry for carry in reading.nexts if carry not in reading.states]
        if found:
            for state in found:
                following = Place(reading.nexts[state.data.value], state.data.view)
                cell.states[state] = reading.reader(state.layer.hidden).read_float(following)
        elif unread:  # it follows the other states, and they do not depend on it
            if not (template := reading.template(unread[0])):
                raise _misfit_of(reading.nexts[unread[0]])
            template[0].state(Place(unread[0], template[1][0]))
        elif wanted:
            value = wanted.pop()
            if template := reading.template(value):
                reader, tiles = template
                read = {view: reader.read_float(Place(value, view)) for view in tiles}
                cell.exports[value] = reader.layout, read
            elif value.node and has_linear_gradient(value.node):  # made again, after the loop
                wanted += [v for v in value.node.inputs if v.carries & reading.carries]
            else:
                raise _misfit_of(value)
        else:
            break
    for function in reading.functions.values():
        function.rules  # noqa: B018 (a rule that is not pointwise must show now, not under `grad`)
    return cell
