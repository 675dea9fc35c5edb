"""Runs a loop's stages in turn, each for all steps, on a `Timeline`."""

import functools
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxrnn._core import jaxprs, tuning
from jaxrnn._core.jaxprs import Arrays, Bind
from jaxrnn._dense.cell import accumulator
from jaxrnn._fuse import keys
from jaxrnn._fuse.clocks import is_clock, last_factors
from jaxrnn._fuse.graph import Tensor
from jaxrnn._fuse.loop import union
from jaxrnn._fuse.split import SplitLoop, Stage
from jaxrnn._fuse.timeline import Timeline, outside_inputs
from jaxrnn._fuse.totals import Totals
from jaxrnn._step.operations import of_primitive

Carries = Mapping[Tensor, Array]


def _widened(aval: ShapedArray) -> ShapedArray:
    narrow = jaxprs.is_float(aval) and aval.dtype.itemsize == 2
    return aval.update(dtype=accumulator(aval.dtype), weak_type=False) if narrow else aval


def carry_types(split: SplitLoop) -> list[ShapedArray]:
    """A kernel or a total keeps a 16-bit carry in float32. It stays so between chunks of time."""
    wide = union(s.carries for s in split.stages if s.reading or (s.summands and not s.wanted))
    return [_widened(c.aval) if c.carries & wide else c.aval for c in split.loop.carries]


def run_stages(
    split: SplitLoop, bind: Bind, length: int, consts: Arrays, carries: Arrays, xs: Arrays
) -> tuple[list[Array], list[Array]]:
    """The final carries, in `carry_types`, and the used sequences, after `length` steps."""
    loop, timeline = split.loop, Timeline(length, split.loop.reverse, bind)
    timeline.arrays.update(zip([*loop.consts, *loop.xs], [*consts, *xs], strict=True))
    ends = {carry: jnp.asarray(a) for carry, a in zip(loop.carries, carries, strict=True)}
    timeline.arrays.update((carry, a) for carry, a in ends.items() if not carry.varying)
    operands = [*consts, *carries, *xs]
    for node, whole in loop.graph.mapped_as.items():
        sources = loop.operands_of(loop.reach(whole.carries), [whole])
        timeline.mapped_with[node] = [operands[i] for i in sources]
    totals, starts = Totals(timeline, split.backward, not split.caution.tf32_products), dict(ends)
    for stage in split.stages:
        if stage.reading and stage.tangent:
            ends |= stage.tangent.run(split.launch(stage), timeline, ends, split.cyclic)
        elif stage.reading:
            ends |= split.launch(stage)(timeline, ends, split.cyclic)
            for carry in stage.reading.delayed:
                own = stage.replace(nexts={carry: stage.nexts[carry]}, wanted=[carry])
                ends |= _delay(own, timeline, starts)
        elif not stage.nodes and not any(v.carries & stage.carries for v in stage.nexts.values()):
            ends |= _delay(stage, timeline, ends)
        else:
            ends |= _sum(stage, totals, ends) or _scan(
                stage, timeline, ends, keys.scan_for(split, stage)
            )
    timeline.compute(ys := loop.needed(split.used)[1])
    finals = list(map(jaxprs.conform, [ends[c] for c in loop.carries], carry_types(split)))
    return finals, list(map(timeline.steps, ys))


def _delay(stage: Stage, timeline: Timeline, starts: Carries) -> Carries:
    """A carry that only holds a value for one step is that value's sequence, shifted by one."""
    ((carry, following),) = stage.nexts.items()
    steps, start = timeline.steps(following), lax.expand_dims(starts[carry], [0])
    if stage.wanted:
        pieces = [steps[1:], start] if timeline.reverse else [start, steps[:-1]]
        timeline.write(carry, lax.concatenate(pieces, 0))
    return {carry: steps[0 if timeline.reverse else -1]}


def _sum(stage: Stage, totals: Totals, starts: Carries) -> Carries:
    """A counter, a running loss or a weight's gradient is a sum over time. Else gives nothing."""
    timeline, added, carry = totals.timeline, stage.summands, next(iter(stage.nexts))
    # Floats added in another order could fall on the other side of a comparison, so only a total
    # that the loop never reads is summed so. Integers wrap alike in any order.
    is_counter = len(added) == 1 and jnp.issubdtype(carry.dtype, jnp.integer)
    if not added or (stage.wanted and not is_counter):
        return {}
    start, wide = starts[carry], _widened(carry.aval).dtype
    if stage.wanted:
        steps = timeline.steps(added[0])
        steps = lax.expand_dims(steps, range(1, len(carry.shape) - len(added[0].shape) + 1))
        after = start[None] + lax.cumsum(steps, 0, timeline.reverse)
        timeline.write(carry, after - steps)
        timeline.write(stage.nodes[0].outputs[0], after)
    return {carry: functools.reduce(lax.add, (totals(v, wide) for v in added), start.astype(wide))}


def _scan(stage: Stage, timeline: Timeline, starts: Carries, scan: keys.Scan) -> Carries:
    """Any other stage is a scan of its own nodes, as for a key that is split at each step."""
    carries, nexts = list(stage.nexts), stage.nexts.values()
    nodes = [*(last_factors(stage) if is_clock(stage) else ()), *stage.nodes]
    copied = [v for v in nexts if v.node not in stage.nodes]  # as a delayed input is
    inputs = [v for v in dict.fromkeys([*outside_inputs(nodes), *copied]) if v not in carries]
    timeline.compute(inputs)
    varying = [v for v in inputs if v.varying]

    def step(arrays: list[Array], xs: Arrays) -> tuple[list[Array], Arrays]:
        known = dict(zip([*carries, *varying], [*arrays, *xs], strict=True))
        timeline.run(nodes, known)
        ys = [known[v] for v in stage.wanted]
        return [known[v] if v in known else timeline[v] for v in nexts], ys

    light = len(stage.nodes) <= 16 and all(of_primitive(node.name) for node in stage.nodes)
    # If floats were unrolled, XLA would turn (t + dt) + dt into t + 2·dt, which has other bits.
    exact = not stage.has_floats and isinstance(timeline.length, int)
    first, xs = [jaxprs.conform(starts[v], v.aval) for v in carries], [timeline[v] for v in varying]
    unroll = tuning.SMALL_SCAN_UNROLL if light and exact else 1
    ends, sequences = scan(step, first, xs, timeline.length, timeline.reverse, unroll)
    timeline.arrays.update(zip(stage.wanted, sequences, strict=True))
    return dict(zip(carries, ends, strict=True))
