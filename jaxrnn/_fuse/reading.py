"""Reads a cycle of carries as a step: its states, inputs, products and reductions.

A step may have *layers* of several widths, as an MLP does. Each is a domain with the same rows, and
values pass from one to another only through a product or a reduction.
"""

import dataclasses
import functools
import graphlib
import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrnn._core.jaxprs import Obstacle, is_float
from jaxrnn._fuse import clocks, layouts, reductions, views
from jaxrnn._fuse.custom import CallReader, has_linear_gradient
from jaxrnn._fuse.domain import Domain, Place, depth_of, factors, indexed
from jaxrnn._fuse.graph import REDUCTIONS, SEARCHES, Node, Tensor, rounds_its_gradient
from jaxrnn._fuse.loop import Cycle
from jaxrnn._fuse.reader import Visit, refusal
from jaxrnn._fuse.scalars import REALS, Scalars, TooLarge
from jaxrnn._fuse.views import InOperation, Misfit, TooManyParts, View
from jaxrnn._step.operations import Interval, of_primitive
from jaxrnn._step.step import Step, Value, depth_first

_MOST_PIECES = 32  # states that one carry holds, or parts of one product or reduction


class Block(NamedTuple):
    """The parameter of a step's "product": the block of a matrix that gives one gate."""

    place: Place  # seen over the gate's domain, and over the operand's units as its depth
    node: Node

    def __str__(self) -> str:
        block = f"{math.prod(self.place.domain.depth)}×{self.place.domain.hidden}"
        return f"{block} weights at {self.place.view.offset}"


class CellReader(CallReader):
    """Reads one cycle in one domain, that of the `seed`.

    A port of a state or of an input has its `Place` for a label. If the reading meets a misfit that
    a finer domain may mend, it gives up, and `finer` is the seed in that domain.

    Args:
      cyclic: The tensors that any of the loop's cycles makes.
      widens: Whether an operand of another width is a layer of its own, and not so many pieces.
    """

    def __init__(
        self, cycle: Cycle, cyclic: Container[Tensor], dtype: np.dtype, seed: Place, widens: bool
    ) -> None:
        dtypes = {v.dtype for node in cycle.nodes for v in (*node.inputs, *node.outputs)}
        (*halves, single, double), is_clock = REALS, clocks.is_clock(cycle)
        # A clock keeps its bits. Otherwise only 16-bit arithmetic may be done in a wider type.
        rounds = [*(halves if is_clock else ()), *([single] if double in dtypes else ())]
        super().__init__(Scalars(dtype, rounds), reads_rules=True)
        self.cycle, self.cyclic, self.seed, self.widens = cycle, cyclic, seed, widens
        self.absorbs = not (cycle.products or is_clock)
        self.in_16_bits = not dtypes.isdisjoint(halves)  # so its cotangents are rounded anyway
        self.flow = layouts.Flow(cycle.nodes)
        self.layers = {seed.domain.hidden: seed.domain}
        self.states: dict[Tensor, list[Place]] = {}  # the tiles of each carry
        self.once: dict[Node, list[Place]] = {}  # the only tiles in which such a node may be read
        self._counting = functools.cache(functools.partial(reductions.counting, dtype))
        self.delayed: list[Tensor] = []  # see `Reading`
        self.finer: tuple[Place, Misfit] | None = None

    def step(self, wanted: Sequence[Tensor]) -> tuple[Step, dict[Place, int]]:
        """The cycle's step, and which of its outputs holds each tile of the `wanted` tensors."""
        self.read(self.seed)
        nexts: dict[Place, Value] = {}
        exports: dict[Place, Value] = {}
        remade: dict[Tensor, list[Tensor]] = {}  # after the loop, each from these
        unread, pending, asked = list(self.cycle.nexts), list(wanted), set(wanted)
        while not self.finer:
            if found := [s for tiles in self.states.values() for s in tiles if s not in nexts]:
                nexts |= {s: self._read_float(s.within(self.cycle.nexts[s.tensor])) for s in found}
                pending += [s.tensor for s in found if not self.scalars.is_exact(nexts[s])]
            elif unread := [carry for carry in unread if carry not in self.states]:
                # No state that was read depends on it. If no flow reaches it either, it is tried
                # in the seed's layout, and reading its next value shows whether that holds.
                carry = unread.pop(0)
                guess = [] if self.obstacles else self.seed.within(carry).tiles()
                if tiles := self._tiles_by_flow(carry) or guess:
                    self.read(tiles[0])
                else:
                    self._misfit(self.cycle.nexts[carry].node)
            elif not pending:
                break
            elif own := self._exact_tiles(tensor := pending.pop()):
                exports |= own
            elif (sources := self._made_again_from(tensor)) is not None:
                remade[tensor] = sources
                pending += [v for v in sources if v not in asked]
                asked.update(sources)
            else:
                self._misfit(tensor.node)
        self._order_delays(remade)
        states = [self.scalars.port(place, self.scalars.dtype) for place in nexts]
        outputs = list(dict.fromkeys(exports.values()))
        values = depth_first([*nexts.values(), *outputs])
        ports = [v for v in values if v.op == "port" and v not in states]
        results = {"states": list(nexts.values()), "outputs": outputs}
        step = Step({"states": states, "inputs": ports}, results)
        return step, {tile: outputs.index(value) for tile, value in exports.items()}

    def _exact_tiles(self, tensor: Tensor) -> dict[Place, Value]:
        """The value of each tile, if the step can write the whole tensor."""
        tiles = {tile: self._read_float(tile) for tile in self._tiles_by_flow(tensor)}
        return tiles if all(map(self.scalars.is_exact, tiles.values())) else {}

    def _made_again_from(self, tensor: Tensor) -> list[Tensor] | None:
        """The cycle's tensors from which this one can be computed after the loop, if it can."""
        if tensor in self.cycle.nexts and jnp.issubdtype(tensor.dtype, jnp.integer):
            sources = [self.cycle.nexts[tensor]]
        elif tensor.node and has_linear_gradient(tensor.node):
            sources = list(tensor.node.inputs)
        else:
            return None
        return [v for v in sources if v.carries & self.cycle.carries]

    def _order_delays(self, remade: Mapping[Tensor, Sequence[Tensor]]) -> None:
        try:
            order = list(graphlib.TopologicalSorter(remade).static_order())
        except graphlib.CycleError as error:
            carry = next(v for v in error.args[1] if v in self.cycle.nexts)
            node = self.cycle.nexts[carry].node
            where = f", through {node.operation}" if node else ""
            why = f"a carry of type {carry.dtype} depends on the floating-point carry and on itself"
            self.note(Obstacle(f"{why}{where}; hold it as a float"))
        else:
            self.delayed = [v for v in order if v in remade and v in self.cycle.nexts]

    def note(self, obstacle: Obstacle) -> None:
        integers = [c.dtype for c in self.cycle.nexts if jnp.issubdtype(c.dtype, jnp.integer)]
        if isinstance(obstacle, TooLarge) and integers:
            why = f"a carry of type {integers[0]} depends on the floating-point carry"
            obstacle = Obstacle(f"{why}, and {obstacle}")
        if isinstance(obstacle, Misfit) and not self.finer:
            is_in_rows = (obstacle.axis or 0) < len(self.seed.domain.rows)
            if (is_in_rows or len(self.layers) == 1) and (finer := self.seed.cut(obstacle)):
                self.finer = finer, obstacle
        if not self.finer:
            self.obstacles.append(obstacle)

    def visit(self, place: Place) -> Visit:
        tensor, node = place.tensor, place.tensor.node
        if self.finer:
            return (yield from self.skip(place, looks_behind=False))
        if tensor in self.cycle.nexts:
            return self._state(place)
        if not tensor.carries & self.cycle.carries:
            return (yield from self._input(layouts.earliest(place, self.cyclic)))
        if node and node.name == "dot_general":
            return (yield from self._product(node, place))
        if node and node.name in REDUCTIONS | SEARCHES:
            return (yield from self._reduction(node, place))
        if node and rounds_its_gradient(node.eqn) and not self.in_16_bits:
            self._read_once(node, place.tiles())
            if place.domain.units and place.is_shared:  # it rounds the sum of the units' cotangents
                s, x = self.scalars, self._within((yield place.within(node.inputs[0])), place)
                x = s("share_gradient", x, params=(place.domain.hidden,))
                return self._within(s("gather_gradient", s.operation(node, [x], place)), place)
        return (yield from super().visit(place))

    def together(self, node: Node, place: Place) -> list[Place]:
        """A rule that is not linear sees all of its argument, even the parts that are not used."""
        tiles = [] if place.domain.units and place.is_shared else place.tiles()
        return [] if has_linear_gradient(node) else self._read_once(node, tiles)

    def _read_once(self, node: Node, tiles: list[Place]) -> list[Place]:
        """Checks that only one unit reads each element of a node whose gradient is not linear.

        Two readers would each give its rule a part of that element's cotangent.
        """
        own = [tile.within(node.outputs[0]) for tile in tiles]
        if not 0 < len(tiles) <= _MOST_PIECES or self.once.setdefault(node, own) != own:
            what = "a rounding" if rounds_its_gradient(node.eqn) else "a custom_vjp"
            raise Obstacle(
                f"the gradient of {what}{node.where} is not linear, and several units share its "
                "result or it is not made of whole layers; apply it to each unit's own value"
            )
        return tiles

    def _read_float(self, place: Place) -> Value:
        return self.scalars.as_float(self.read(place))

    def _within(self, value: Value, place: Place) -> Value:
        """The value, which `step_passes.confine_layers` will keep to the units of this layer."""
        marked = self.scalars("within", value, params=(place.domain.hidden, None))
        return self.scalars.ranged(marked, self.scalars.ranges.get(value))

    def _layer(self, hidden: int) -> Domain:
        new = Domain(self.seed.domain.rows, views.domain_of([hidden]))
        return self.layers.setdefault(hidden, new)

    def _tiles_by_flow(self, tensor: Tensor) -> list[Place]:
        """The tensor in tiles, like those of the nearest one with its axes that has been read."""
        for other, route in self.flow(tensor):
            for _, view, domain in self.seen[other]:
                try:
                    for shape, permutation in reversed(route):
                        view = views.untranspose(view, domain.shape, shape, permutation)
                except Misfit:
                    continue
                if 0 < len(tiles := Place(tensor, view, domain).tiles()) <= _MOST_PIECES:
                    return tiles
        return []

    def _misfit(self, node: Node | None) -> None:
        if not self.obstacles:  # or it may only follow from one of those
            self.note(Misfit(operation=node.operation if node else "it"))

    def _state(self, place: Place) -> Value:
        carry = place.tensor
        if not any(jnp.issubdtype(carry.dtype, t) for t in (jnp.floating, jnp.integer, bool)):
            node = self.cycle.nexts[carry].node
            raise Obstacle(
                f"a carry of type {carry.dtype} depends on the floating-point carry"
                f"{f', through {node.operation}' if node else ''}"
            )
        if place.is_shared and not is_float(carry.aval) and self.widens:
            # A row's token or flag is held in the widest layer, so that any other may read it.
            domain = self._layer(max(place.domain.hidden, *map(depth_of, self.cycle.products)))
            strides = place.view.strides[: len(domain.rows)] + (0,) * len(domain.units)
            place = Place(carry, View(place.view.offset, strides), domain)
        if carry not in self.states and len(place.tiles()) > _MOST_PIECES:
            raise TooManyParts
        if place not in self.states.setdefault(carry, place.tiles()):
            raise Misfit
        state = self.scalars.input(
            place, self.scalars.dtype if carry.dtype == bool else carry.dtype
        )
        return self.scalars("ne", state, 0.0) if carry.dtype == bool else state

    def _input(self, place: Place) -> Visit:
        """What the carries do not reach: a port, unless the kernel had better compute it."""
        tensor = place.tensor
        if tensor.number is not None or self._is_worth_absorbing(place):
            return (yield from super().visit(place))
        if not any(jnp.issubdtype(tensor.dtype, t) for t in (jnp.floating, jnp.integer, bool)):
            raise InOperation(f"combines the carry with values of type {tensor.dtype}")
        if not place.can_take:
            raise Misfit
        port = self.scalars.input(place, tensor.dtype)
        if tensor.node and tensor.maker == "iota" and not self.scalars.is_exact(port):
            self.scalars.ranged(port, (0, max(tensor.shape) - 1))
        return self._within(port, place) if is_float(tensor.aval) and place.is_shared else port

    def _is_worth_absorbing(self, place: Place) -> bool:
        """Whether the kernel should compute an input, and so save XLA a pass over a sequence.

        It does for the bias in `x @ W + b`. A cell with no product waits for memory alone, so it
        takes in any quick elementwise work on its sequences. A tangent cell takes in all of it, and
        so forms its many factors from a few saved values.
        """
        (tensor, view, _), node = place, place.tensor.node
        if not (node and tensor.varying) or tensor in self.cyclic:
            return False
        op = of_primitive(node.name)
        if self.cycle.computes_inputs:
            are_floats = {v.dtype for v in (tensor, *node.inputs)} <= {*REALS, np.dtype(bool)}
            is_event = place.is_shared and clocks.may_jump(node)  # which must have XLA's bits
            runs = op and op.runs_on_kernels and are_floats and not is_event
            return bool(runs and has_linear_gradient(node))
        if not all(view.strides):
            return False
        if node.name == "add" and [v.shape for v in node.inputs if v.varying] == [tensor.shape]:
            return is_float(tensor.aval)
        quick = op and op.runs_on_kernels and op.cost != "libm" and op.derivative != "zero"
        dtypes = {v.dtype for v in node.inputs if v.dtype != bool} | {tensor.dtype}
        plain = len(dtypes) == 1 and dtypes <= {*REALS, np.dtype(bool)}
        return bool(self.absorbs and quick and plain and has_linear_gradient(node))

    def _product(self, node: Node, place: Place) -> Visit:
        """A sum of "product" values, one for each part of the operand that is a layer's width."""
        depth, (rows, units, _) = depth_of(node), place.domain
        source = self._layer(depth) if self.widens else place.domain
        if depth % source.hidden:
            axis = len(rows) if len(source.units) == 1 else None
            raise Misfit(axis=axis, part=math.gcd(depth, source.hidden), apart=True)
        if depth > _MOST_PIECES * source.hidden:
            raise TooManyParts
        parts, rank, side = [], len(rows + units), self.cycle.carried_side(node)
        for (tensor, seen, _), weights in factors(place, side, source.units):
            weights = layouts.earliest(weights, self.cyclic)
            if any(seen.strides[len(rows) : rank]) or not weights.can_take:
                raise Misfit
            view = View(seen.offset, seen.strides[: len(rows)] + seen.strides[rank:])
            operand = self.scalars.as_float((yield Place(tensor, view, source)))
            parts.append(self.scalars("product", operand, params=(Block(weights, node),)))
        return functools.reduce(functools.partial(self.scalars, "add"), parts)

    def _reduction(self, node: Node, place: Place) -> Visit:
        """A reduction or a search over whole layers of a row's units, or over groups of them."""
        s, dtype, axes = self.scalars, place.tensor.dtype, node.params["axes"]
        count = math.prod(node.inputs[0].shape[axis] for axis in axes)
        if node.name in ("reduce_and", "reduce_or") and dtype != np.bool_:
            raise refusal(node)
        groups = reductions.groups_of(node, place, count)
        tiles = [t for t in self._tiles_by_flow(node.inputs[0]) if _is_reduced_to(place, axes, t)]
        is_known = sum(tile.domain.hidden for tile in tiles) == count * groups
        tiles, parts = tiles if is_known else self._as_units(node, place, count), []
        before = len(self.obstacles)
        for tile in tiles:
            parts.append(s.as_float((yield tile)))
        if not is_known:  # then those elements are no layer's units, wherever that came to light
            self.obstacles[before:] = [
                dataclasses.replace(o, operation=node.operation) if isinstance(o, Misfit) else o
                for o in self.obstacles[before:]
            ]
        ends = [end for part in parts for end in s.ranges.get(part, ())]
        s.require_exact(*parts)
        group = self._position(reductions.group_index(place), place.domain) if groups > 1 else None
        reducer = reductions.Reducer(s, tiles[0].domain.hidden, group, groups)
        if node.name in SEARCHES:
            places = [self._position(tile.indices()[axes[0]], tile.domain) for tile in tiles]
            total = reducer.search(node.name, parts, places, count, place.domain.hidden)
            interval: Interval = 0, count - 1
        else:
            times = count if node.name == "reduce_sum" else 1
            total = reducer.reduce(node.name, parts)
            interval = times * min(ends, default=0), times * max(ends, default=0)
        if dtype == np.bool_:
            return s("ne", total, 0.0)
        is_integer = jnp.issubdtype(dtype, jnp.integer)
        return self._within(
            s.wrapped(s.ranged(total, interval), dtype) if is_integer else total, place
        )

    def _position(self, index: View, domain: Domain) -> Value:
        """An input that gives each unit the index that it has in this view."""
        tensor = self._counting(index.last(domain.shape) + 1)
        place = Place(tensor, index, domain)
        if not place.can_take:
            raise Misfit
        return self.scalars.port(place, self.scalars.dtype)

    def _as_units(self, node: Node, result: Place, count: int) -> list[Place]:
        """The reduced elements, taken for whole layers of units. Reading them shows if they are."""
        (operand,), axes = node.inputs, node.params["axes"]
        widths = [result.domain.hidden, *self.layers]
        fitting = [w for w in widths if count % w == 0 and count <= _MOST_PIECES * w]
        source, tiles = result.domain, []
        if result.is_shared:
            source = self._layer(count if count in widths or not fitting else fitting[0])
        strides, size = reductions.within_a_group(result, source)
        for start in range(0, count, size):
            along = View(start, strides)
            own = views.coordinates(along, source.shape, tuple(operand.shape[a] for a in axes))
            kept, every = iter(_kept(result, source)), range(len(operand.shape))
            indices = [own[axes.index(a)] if a in axes else next(kept) for a in every]
            tiles.append(indexed(operand, indices, source))
        return tiles


def _kept(result: Place, source: Domain) -> list[View]:
    """The indices along the axes that a reduction keeps, over the domain of its operand."""
    if not result.is_shared:
        return result.indices()
    lead, zeros = len(source.rows), (0,) * len(source.units)
    return [View(index.offset, index.strides[:lead] + zeros) for index in result.indices()]


def _is_reduced_to(result: Place, axes: Sequence[int], tile: Place) -> bool:
    """Whether the reduced axes run along the tile's units, and no row has a part in them."""
    if not (result.is_shared or result.domain == tile.domain):
        return False
    lead, indices, kept = len(tile.domain.rows), tile.indices(), _kept(result, tile.domain)
    own_row = [index for axis, index in enumerate(indices) if axis not in axes] == kept
    over_rows = any(any(indices[axis].strides[:lead]) for axis in axes)
    return own_row and all(tile.view.strides[lead:]) and not over_rows
