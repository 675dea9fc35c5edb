"""Moves out of a loop what XLA should compute, for all steps at once.

Before the loop goes what is the same at every step. So does what depends only on the sequences, if
no kernel can run it or it is a large product. After the loop goes the same kind of work, if the
state does not depend on it. Example: a gradient's `dw += h.T @ g` makes the loop write `h` and `g`,
and is then one product over all steps and rows.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._core import jaxprs, tuning
from jaxrnn._rows.arrays import ArrayOp, Foreign, Scan, Scatter, evaluate, operation_of
from jaxrnn._rows.reading import dependents, free_values
from jaxrnn._step.step import Step, UnsupportedStep, Value, ordered, rewritten

RunScan = Callable[[Scan, Sequence[Array]], Sequence[Array]]


def _size(value: Value) -> int:
    return math.prod(value.shape)


def _accumulators(body: Step) -> dict[int, list[Value]]:
    """The carries that are only added to, and that nothing else reads; each with its sums in order.

    A sum is an `add`, or a `scatter` that adds. Its first value is the carry itself.
    """
    outputs = [*body.outputs["carries"], *body.outputs["ys"]]
    counts = collections.Counter([*outputs, *(arg for value in body.values for arg in value.args)])
    readers = {arg: value for value in body.values for arg in value.args}

    def adds_to(total: Value, value: Value) -> bool:
        if value.op == "scatter":
            return value.params[0].join == "add" and value.args[1] is total
        return value.op == "add" and value.args[0].shape == value.args[1].shape

    found = {}
    for k, (old, new) in enumerate(zip(body.inputs["carries"], outputs, strict=False)):
        sums = [old]
        while counts[last := sums[-1]] == 1 and last in readers and adds_to(last, readers[last]):
            sums.append(readers[last])
        if last is new and counts[new] == 1:
            found[k] = sums
    return found


def _terms(sums: Sequence[Value]) -> list[Value]:
    return [arg for old, new in itertools.pairwise(sums) for arg in new.args if arg is not old]


def _refuse_foreign(scan: Scan) -> None:
    def obstacles(scan: Scan) -> list[str]:
        found = []
        for op in map(operation_of, scan.body.values):
            if isinstance(op, Foreign):
                found.append(str(op))
            elif isinstance(op, Scan):
                found += obstacles(op)
        return found

    if found := list(dict.fromkeys(obstacles(scan))):
        raise UnsupportedStep(f"a row kernel cannot compute {', '.join(found)}")


class _Outside:
    """Computes values from the arrays given, of which the `sequences` have a time axis."""

    def __init__(
        self, length: int, consts: Mapping[Value, Array], sequences: Mapping[Value, Array]
    ) -> None:
        self.length, self.consts, self.sequences = length, consts, sequences

    def at_every_step(self, roots: Sequence[Value]) -> list[Array]:
        def step(*arrays: Array) -> list[Array]:
            return evaluate(
                roots, {**self.consts, **dict(zip(self.sequences, arrays, strict=True))}
            )

        if all(root in self.sequences for root in roots):
            return [self.sequences[root] for root in roots]
        try:
            return jax.vmap(step, axis_size=self.length)(*self.sequences.values())
        except NotImplementedError as error:
            why = f"part of its step cannot run for all steps at once ({jaxprs.summary(error)})"
            raise UnsupportedStep(why) from None

    def accumulated(self, total: Array, sums: Sequence[Value]) -> Array:
        """The last value of one of the `_accumulators`, from its first."""
        for old, new in itertools.pairwise(sums):
            if new.op == "add":
                total += self.summed_over_time(new.args[new.args[0] is old])
                continue
            own = new.params[0].windows  # time is one more axis along which there are windows
            inner, batch = (tuple(k + 1 for k in axes) for axes in (own.inner, own.index_batch))
            scatter = Scatter(dataclasses.replace(own, inner=inner, index_batch=batch), "add")
            starts, contents = self.at_every_step(new.args[::2])
            total = scatter(new, starts, total, contents)
        return total

    def summed_over_time(self, term: Value) -> Array:
        """A product sums over time as over any other axis, and is never stored for each step."""
        op = operation_of(term)
        if term not in self.sequences:
            if term.op == "add" and term.args[0].shape == term.args[1].shape:
                return lax.add(*map(self.summed_over_time, term.args))
            if isinstance(op, ArrayOp) and term.op in ("broadcast", "reshape"):
                return op(term, self.summed_over_time(term.args[0]))
            if term.op == "convert_element_type" and term.is_float and term.args[0].op == "dot":
                wide = jnp.promote_types(term.dtype, term.args[0].dtype)
                return self._product(term.args[0], wide).astype(term.dtype)
            if term.op == "dot":
                return self._product(term, term.dtype)
        return self.at_every_step([term])[0].sum(0).astype(term.dtype)

    def _product(self, term: Value, dtype: jnp.dtype) -> Array:
        op, (a, b) = term.params[0], self.at_every_step(term.args)
        summed = tuple((0, *(k + 1 for k in axes)) for axes in op.summed)
        batch = tuple(tuple(k + 1 for k in axes) for axes in op.batch)
        return lax.dot_general(a, b, (summed, batch), op.precision, dtype)  # type: ignore[arg-type]


def with_less_inside(scan: Scan, operands: Sequence[Array], run: RunScan) -> list[Array]:
    """The scan's results, from `run` of a scan that holds only what must be in the loop."""
    body, given = scan.body, dict(zip(scan.ports, operands, strict=True))
    values, carries, nexts = body.values, body.inputs["carries"], body.outputs["carries"]
    carried = dependents(values, carries)
    varying = dependents(values, [*carries, *body.inputs["xs"]])

    def is_for_xla(value: Value) -> bool:
        if value.op == "dot":
            return any(
                _size(arg) > tuning.ROWS_OUTSIDE_MATRIX and arg not in varying for arg in value.args
            )
        return value.op == "foreign"

    sums = _accumulators(body)
    on_cycles = set(ordered(new for k, new in enumerate(nexts) if k not in sums))
    added = set(ordered(nexts[k] for k in sums)).difference(ordered(body.outputs["ys"]))

    def is_large_sum(value: Value) -> bool:
        """Of which each row would hold a share: the gradient of a shared matrix, or of a table."""
        if value not in added or _size(value) <= tuning.ROWS_OUTSIDE_MATRIX:
            return False
        if value.op == "scatter":
            return any(value in some for some in sums.values())
        return value.op == "dot"

    def is_late(value: Value) -> bool:
        return (value in carried and is_for_xla(value)) or (
            value in varying and is_large_sum(value)
        )

    late = dependents(values, [v for v in values if v not in on_cycles and is_late(v)])
    sums = {k: some for k, some in sums.items() if nexts[k] in late}
    kept = [k for k in range(len(carries)) if k not in sums]
    after = [*(term for some in sums.values() for term in _terms(some)), *body.outputs["ys"]]
    needed = ordered(after, set(values) - late)
    written = [value for value in needed if value in carried and value not in late]

    early = {v for v in values if v not in carried and (v not in varying or is_for_xla(v))}
    early -= free_values(values)
    early |= {v for v in values if v.op == "result" and v.args[0] in early}
    early.update(body.inputs["xs"])
    inside = ordered([*(nexts[k] for k in kept), *written], early)
    ports = {v: Value("port", (), (None,), v.dtype, v.shape) for v in inside if v in early}
    new = rewritten(inside, ports)
    consts, xs = ([v for v in ports if (v in varying) == varies] for varies in (False, True))
    step = Step(
        {
            "consts": [ports[v] for v in consts],
            "carries": [carries[k] for k in kept],
            "xs": [ports[v] for v in xs],
        },
        {"carries": [new[nexts[k]] for k in kept], "ys": [new[v] for v in written]},
    )
    _refuse_foreign(smaller := Scan(step, scan.length, scan.reverse))

    fixed, sequences = ({v: given[v] for v in body.inputs[name]} for name in ("consts", "xs"))
    before = _Outside(scan.length, fixed, sequences)
    first = [given[carries[k]] for k in kept]
    results = run(smaller, [*evaluate(consts, fixed), *first, *before.at_every_step(xs)])
    sequences |= zip(written, results[len(kept) :], strict=True)
    outside = _Outside(scan.length, fixed, sequences)
    finals = dict(zip(kept, results, strict=False))
    finals |= {k: outside.accumulated(given[carries[k]], some) for k, some in sums.items()}
    return [*(finals[k] for k in sorted(finals)), *outside.at_every_step(body.outputs["ys"])]
