"""Splits a loop into stages, one for each cycle of carries, with all else moved out of them.

A cycle of floats becomes a cell, unless it is a delay or a sum. One with no product may instead be
a small scan of its own, as any other cycle is.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxrnn._cells.graph import UnsupportedCell
from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays, Bind, Obstacle
from jaxrnn._fuse import layouts
from jaxrnn._fuse.graph import Value, ancestors
from jaxrnn._fuse.launch import Launch
from jaxrnn._fuse.loop import Cycle, Loop, members, union
from jaxrnn._fuse.recognise import recognise
from jaxrnn._fuse.terms import ELEMENTWISE
from jaxrnn._fuse.timeline import Timeline, outside_inputs

# A cycle of these may join a cell. If nothing uses it, no slope turns its zero cotangent into NaN.
_HARMLESS = layouts.NAMES | {
    *("abs", "add", "and", "convert_element_type", "eq", "ge", "gt", "le", "logistic", "lt", "max"),
    *("min", "mul", "ne", "neg", "not", "or", "select_n", "square", "stop_gradient", "sub", "tanh"),
}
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


def _joined(loop: Loop, cycles: list[Cycle]) -> list[Cycle]:
    """The cycles, with each that is pointwise in a cell's units, such as a trace, in that cell."""
    cycles = sorted(
        cycles,
        key=lambda c: (not c.products, not c.nodes, all(n.name in _HARMLESS for n in c.nodes)),
    )
    joined = []
    while cycles:
        cell, rest = cycles[0], cycles[1:]
        others = [c for c in rest if c.nodes and not c.products and not _summand(loop, c)]
        others += [c for c in rest if not cell.products and _is_delayed_input(loop, c)]
        for other in others if _has_floats(loop, cell) and not _summand(loop, cell) else []:
            both = loop.cycle(cell.carries | other.carries)
            shapes = {value.shape for node in cell.nodes for value in node.outputs}
            carries = [loop.carries[i] for i in members(other.carries)]
            outside = members(loop.reach(both.carries) & ~both.carries)
            if (
                (
                    loop.reach(cell.carries) & other.carries
                    or loop.reach(other.carries) & cell.carries
                )
                and not any(loop.needs[i] & both.carries for i in outside)
                and all(c.shape in shapes and jaxprs.is_float(c.aval) for c in carries)
                and all(node.name in _HARMLESS for node in set(both.nodes) - set(cell.nodes))
            ):
                cell = both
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
        self.obstacle = Obstacle("nothing uses its state, or that only sums up other work")
        light = not any(node.name in _HEAVY for node in self.nodes)
        for cycle in self.stages:
            wanted = self.wanted[cycle.carries]
            is_total = _summand(loop, cycle) and not wanted and not (light and len(cycles) == 1)
            if _has_floats(loop, cycle) and cycle.nodes and not is_total:
                with self._optional(cycle):
                    cell = recognise(loop, cycle, wanted, cyclic)
                    self.launches[cycle.carries] = Launch(
                        cell, cyclic, reverse=loop.reverse, **options
                    )
        self._require_a_cell()

    @contextlib.contextmanager
    def _optional(self, cycle: Cycle) -> Iterator[None]:
        """Leaves a cycle to a small scan if it meets an obstacle, and has no product."""
        try:
            yield
        except (Obstacle, UnsupportedCell) as obstacle:
            if cycle.products:
                raise
            self.launches.pop(cycle.carries, None)
            self.obstacle = Obstacle(str(obstacle))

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
        """The final carries and the used sequences, after `length` steps."""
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
        finals = [jaxprs.conform(ends[value], value.aval) for value in loop.carries]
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
        # Floats added in another order could fall on the other side of a comparison.
        if summand is None or (wanted and not jnp.issubdtype(carry.dtype, jnp.integer)):
            return {}
        start, steps = starts[carry], timeline.steps(summand)
        steps = lax.expand_dims(steps, range(1, len(carry.shape) - len(summand.shape) + 1))
        if wanted:
            after = start[None] + lax.cumsum(steps, 0, self.loop.reverse)
            timeline.write(carry, after - steps)
            timeline.write(cycle.nodes[0].outputs[0], after)
        wide = (
            jnp.float32 if jaxprs.is_float(carry.aval) and carry.dtype.itemsize < 4 else carry.dtype
        )
        return {carry: start.astype(wide) + steps.sum(0, wide)}

    def _scan(self, cycle: Cycle, timeline: Timeline, starts: dict[Value, Any]) -> dict[Value, Any]:
        """Any other cycle, such as a key that is split at each step."""
        loop, wanted = self.loop, self.wanted[cycle.carries]
        carries = [loop.carries[i] for i in members(cycle.carries)]
        nexts = [loop.nexts[i] for i in members(cycle.carries)]
        inputs = [v for v in outside_inputs(cycle.nodes) if v not in carries]
        timeline.compute(inputs)
        moving = [v for v in inputs if v.varying]

        def step(arrays: Arrays, xs: Arrays) -> tuple[list[Any], list[Any]]:
            known = dict(zip([*carries, *moving], [*arrays, *xs], strict=True))
            timeline.run(cycle.nodes, known)
            return [known[v] for v in nexts], [known[v] for v in wanted]

        light = len(cycle.nodes) <= 16 and all(n.name in ELEMENTWISE for n in cycle.nodes)
        unroll = _UNROLLED if light and isinstance(timeline.length, int) else 1
        first, xs = [starts[v] for v in carries], [timeline[v] for v in moving]
        ends, sequences = lax.scan(step, first, xs, timeline.length, loop.reverse, unroll)
        timeline.arrays.update(zip(wanted, sequences, strict=True))
        return dict(zip(carries, ends, strict=True))
