"""Splits a loop into stages, one for each cycle of carries, with all else moved out of them.

A cycle of floats becomes a cell, unless it is a delay or a sum. One with no product may instead be
a small scan of its own, as any other cycle is.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays, Bind, Obstacle, Slower
from jaxrnn._dense.cell import accumulator
from jaxrnn._fuse import layouts
from jaxrnn._fuse.clocks import is_clock, last_factors, needs_xla
from jaxrnn._fuse.graph import Node, Value, ancestors
from jaxrnn._fuse.launch import Launch
from jaxrnn._fuse.loop import Cycle, Loop, members, union
from jaxrnn._fuse.recognise import recognise
from jaxrnn._fuse.terms import ELEMENTWISE
from jaxrnn._fuse.timeline import Timeline, outside_inputs
from jaxrnn._step.step import UnsupportedStep

# Their slopes are finite whatever their arguments hold, as is that of a multiplication by a number.
_PIECEWISE_LINEAR = layouts.NAMES | {
    *("abs", "add", "and", "convert_element_type", "eq", "ge", "gt", "le", "lt", "max", "min"),
    *("ne", "neg", "not", "or", "select_n", "stop_gradient", "sub"),
}
_CHEAP = _PIECEWISE_LINEAR | {"logistic", "mul", "square", "tanh"}
_HEAVY = ("conv_general_dilated", "dot_general", "scan", "while")
_UNROLLED = 8  # steps of a small scan, so that XLA makes one kernel of them


def _has_floats(loop: Loop, cycle: Cycle) -> bool:
    return any(jaxprs.is_inexact(loop.carries[i].aval) for i in members(cycle.carries))


def _summand(loop: Loop, cycle: Cycle) -> Value | None:
    """What is added to a carry that is only a running total."""
    if len(cycle.nodes) != 1 or cycle.nodes[0].name != "add" or cycle.carries.bit_count() != 1:
        return None
    (index,), node = members(cycle.carries), cycle.nodes[0]
    carry, others = loop.carries[index], [v for v in node.inputs if not v.carries & cycle.carries]
    return others[0] if others and node.outputs[0].shape == carry.shape else None


def _is_delayed_input(loop: Loop, cycle: Cycle) -> bool:
    index = next(members(cycle.carries))
    return loop.carries[index].carries == cycle.carries and not loop.needs[index]


def _has_finite_slopes(node: Node) -> bool:
    by_number = node.name == "mul" and any(v.number is not None for v in node.inputs)
    return by_number or node.name in _PIECEWISE_LINEAR


def _can_join(loop: Loop, cell: Cycle, other: Cycle) -> bool:
    feeds, follows = (
        loop.reach(cell.carries) & other.carries,
        loop.reach(other.carries) & cell.carries,
    )
    if not (feeds or follows):
        return False
    both = loop.cycle(cell.carries | other.carries)
    added = set(both.nodes) - set(cell.nodes)
    shapes = {value.shape for node in cell.nodes for value in node.outputs}
    carries = [loop.carries[i] for i in members(other.carries)]
    outside = members(loop.reach(both.carries) & ~both.carries)
    return (
        not any(loop.needs[i] & both.carries for i in outside)
        and all(c.shape in shapes and jaxprs.is_float(c.aval) for c in carries)
        # One that follows may be a metric with no cotangent. Between chunks of time that becomes
        # zeros, which a slope that is NaN would spread to the cell.
        and all(node.name in _CHEAP if feeds else _has_finite_slopes(node) for node in added)
    )


def _joined(loop: Loop, cycles: list[Cycle]) -> list[Cycle]:
    """Merges each cheap elementwise recurrence into a cell beside it, so that one kernel runs both.

    Example: a spike trace `e = 0.9 * e + s` joins the neuron that makes `s`. A clock stays apart,
    since it must keep its bits.
    """
    cycles = sorted(
        cycles,
        key=lambda c: (not c.products, not c.nodes, all(n.name in _CHEAP for n in c.nodes)),
    )
    joined = []
    while cycles:
        cell, rest = cycles[0], cycles[1:]
        others = [c for c in rest if c.nodes and not c.products and not is_clock(c)]
        others += [c for c in rest if not cell.products and _is_delayed_input(loop, c)]
        for other in others if _has_floats(loop, cell) and not is_clock(cell) else []:
            if _can_join(loop, cell, other):
                cell = loop.cycle(cell.carries | other.carries)
                rest.remove(other)
        joined.append(cell)
        cycles = rest
    return joined


def _in_order(loop: Loop, cycles: list[Cycle]) -> list[Cycle]:
    needs = {c.carries: loop.reach(c.carries) & ~c.carries for c in cycles}
    ordered: list[Cycle] = []
    done = 0
    while len(ordered) < len(cycles):
        ready = [c for c in cycles if not c.carries & done and not needs[c.carries] & ~done]
        if not ready:
            raise Obstacle("its carries depend on each other")
        ordered += ready
        done |= union(cycle.carries for cycle in ready)
    return ordered


def _widened(aval: ShapedArray) -> ShapedArray:
    narrow = jaxprs.is_float(aval) and aval.dtype.itemsize == 2
    return aval.update(dtype=accumulator(aval.dtype), weak_type=False) if narrow else aval


class Split:
    """A loop as stages. Of its results, only those that are `used` are computed."""

    def __init__(self, loop: Loop, used: Sequence[bool], join: bool, **options: Any) -> None:
        self.loop, count = loop, len(loop.carries)
        self.ys = [y for y, wanted in zip(loop.ys, used[count:], strict=True) if wanted]
        finals = (loop.carries[i] for i in range(count) if used[i])
        live = loop.reach(union(value.carries for value in (*finals, *self.ys)))
        cycles = loop.cycles(live)
        self.stages = _in_order(loop, _joined(loop, cycles) if join else cycles)
        self.nodes = ancestors([*self.ys, *(loop.nexts[i] for i in members(live))])
        cyclic = {v for cycle in self.stages for node in cycle.nodes for v in node.outputs}
        self.wanted = {cycle.carries: self._used_outside(cycle, live) for cycle in self.stages}
        self.launches: dict[int, Launch] = {}
        self.obstacle: Obstacle = Slower("nothing uses its state, or that only sums up other work")
        light = not any(node.name in _HEAVY for node in self.nodes)
        for cycle in self.stages:
            wanted = self.wanted[cycle.carries]
            is_total = _summand(loop, cycle) and not wanted and not (light and len(cycles) == 1)
            if _has_floats(loop, cycle) and cycle.nodes and not is_total:
                with self._optional(cycle):
                    if needs_xla(cycle, self.nodes):
                        raise Obstacle(
                            f"a sum{cycle.nodes[0].where} times an event, and XLA may round it in "
                            "its own way; compute what each step adds before the loop"
                        )
                    cell = recognise(loop, cycle, wanted, cyclic)
                    self.launches[cycle.carries] = Launch(
                        cell, cyclic, reverse=loop.reverse, **options
                    )
        self._require_a_cell()
        # A kernel or a total keeps a 16-bit carry in float32. It stays so between chunks of time.
        kept_wide = union(c.carries for c in self.stages if self._keeps_wide(c))
        self.carry_types: list[ShapedArray] = [
            _widened(carry.aval) if carry.carries & kept_wide else carry.aval
            for carry in loop.carries
        ]

    def _keeps_wide(self, cycle: Cycle) -> bool:
        is_total = _summand(self.loop, cycle) and not self.wanted[cycle.carries]
        return bool(is_total or cycle.carries in self.launches)

    @contextlib.contextmanager
    def _optional(self, cycle: Cycle) -> Iterator[None]:
        """Leaves a cycle to a small scan if it meets an obstacle, and has no product."""
        try:
            yield
        except (Obstacle, UnsupportedStep) as obstacle:
            if cycle.products:
                raise
            self.launches.pop(cycle.carries, None)
            self.obstacle = (Slower if isinstance(obstacle, Slower) else Obstacle)(str(obstacle))

    def _require_a_cell(self) -> None:
        if not self.launches:
            raise self.obstacle

    def _used_outside(self, cycle: Cycle, live: int) -> list[Value]:
        own = set(cycle.nodes)
        carries = {self.loop.carries[i] for i in members(cycle.carries)}
        read = [v for node in self.nodes if node not in own for v in node.inputs]
        read += [*self.ys, *(self.loop.nexts[i] for i in members(live & ~cycle.carries))]
        return [v for v in dict.fromkeys(read) if v.node in own or v in carries]

    def __call__(
        self, bind: Bind, consts: Arrays, carries: Arrays, xs: Arrays, length: int
    ) -> tuple[list[Any], list[Any]]:
        """The final carries, in `carry_types`, and the used sequences, after `length` steps."""
        loop, timeline = self.loop, Timeline(length, self.loop.reverse, bind)
        timeline.arrays.update(zip([*loop.consts, *loop.xs], [*consts, *xs], strict=True))
        ends = {value: jnp.asarray(a) for value, a in zip(loop.carries, carries, strict=True)}
        timeline.arrays.update((value, a) for value, a in ends.items() if not value.varying)
        for cycle in self.stages:
            if launch := self.launches.get(cycle.carries):
                with self._optional(cycle):
                    ends |= launch(timeline, ends)
                    continue
                self._require_a_cell()
            if not cycle.nodes and not loop.needs[next(members(cycle.carries))] & cycle.carries:
                ends |= self._delay(cycle, timeline, ends)
            else:
                ends |= self._sum(cycle, timeline, ends) or self._scan(cycle, timeline, ends)
        timeline.compute(self.ys)
        finals = list(map(jaxprs.conform, map(ends.get, loop.carries), self.carry_types))
        return finals, [timeline.steps(y) for y in self.ys]

    def _delay(
        self, cycle: Cycle, timeline: Timeline, starts: dict[Value, Any]
    ) -> dict[Value, Any]:
        """A carry that only holds a value for one step."""
        (index,) = members(cycle.carries)
        carry, steps = self.loop.carries[index], timeline.steps(self.loop.nexts[index])
        start, reverse = lax.expand_dims(starts[carry], [0]), self.loop.reverse
        if self.wanted[cycle.carries]:
            pieces = [steps[1:], start] if reverse else [start, steps[:-1]]
            timeline.write(carry, lax.concatenate(pieces, 0))
        return {carry: steps[0 if reverse else -1]}

    def _sum(self, cycle: Cycle, timeline: Timeline, starts: dict[Value, Any]) -> dict[Value, Any]:
        """A counter or a running loss; nothing if the cycle is something else."""
        summand, wanted = _summand(self.loop, cycle), self.wanted[cycle.carries]
        carry = self.loop.carries[next(members(cycle.carries))]
        # Floats added in another order could fall on the other side of a comparison, so only a
        # total that the loop never reads is summed so. Integers wrap alike in any order.
        if summand is None or (wanted and not jnp.issubdtype(carry.dtype, jnp.integer)):
            return {}
        start, steps = starts[carry], timeline.steps(summand)
        steps = lax.expand_dims(steps, range(1, len(carry.shape) - len(summand.shape) + 1))
        if wanted:
            after = start[None] + lax.cumsum(steps, 0, self.loop.reverse)
            timeline.write(carry, after - steps)
            timeline.write(cycle.nodes[0].outputs[0], after)
        wide = _widened(carry.aval).dtype
        return {carry: start.astype(wide) + steps.sum(0, wide)}

    def _scan(self, cycle: Cycle, timeline: Timeline, starts: dict[Value, Any]) -> dict[Value, Any]:
        """Any other cycle, such as a key that is split at each step."""
        loop, wanted = self.loop, self.wanted[cycle.carries]
        carries = [loop.carries[i] for i in members(cycle.carries)]
        nexts = [loop.nexts[i] for i in members(cycle.carries)]
        nodes = [*(last_factors(cycle) if is_clock(cycle) else ()), *cycle.nodes]
        copied = [v for v in nexts if v.node not in cycle.nodes]  # as a delayed input is
        inputs = [v for v in dict.fromkeys([*outside_inputs(nodes), *copied]) if v not in carries]
        timeline.compute(inputs)
        moving = [v for v in inputs if v.varying]

        def step(arrays: Arrays, xs: Arrays) -> tuple[list[Any], list[Any]]:
            known = dict(zip([*carries, *moving], [*arrays, *xs], strict=True))
            timeline.run(nodes, known)
            return [known[v] if v in known else timeline[v] for v in nexts], [
                known[v] for v in wanted
            ]

        light = len(cycle.nodes) <= 16 and all(n.name in ELEMENTWISE for n in cycle.nodes)
        # If floats were unrolled, XLA would turn (t + dt) + dt into t + 2·dt, which has other bits.
        exact = not _has_floats(loop, cycle) and isinstance(timeline.length, int)
        unroll = _UNROLLED if light and exact else 1
        first = [jaxprs.conform(starts[v], v.aval) for v in carries]
        xs = [timeline[v] for v in moving]
        ends, sequences = lax.scan(step, first, xs, timeline.length, loop.reverse, unroll)
        timeline.arrays.update(zip(wanted, sequences, strict=True))
        return dict(zip(carries, ends, strict=True))
