"""Makes a cell's first operand its first state, which is how the time loops know it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._dense.arrays import Size
from jaxrnn._step.evaluation import evaluate
from jaxrnn._step.operations import OPERATIONS
from jaxrnn._step.step import Step, Value, apply, cast, depth_first, port


class Arranged(NamedTuple):
    step: Step
    states: list[Array]
    inputs: list[Array]
    places: list[int]  # of the old states among the new


def varies(size: Size) -> bool:
    """Whether an input's axis of this size, which may be symbolic, is more than a broadcast."""
    return not isinstance(size, int) or size != 1


def operand_first(
    step: Step, states: Sequence[Array], inputs: Sequence[Array], steps: Size, reverse: bool
) -> Arranged:
    """Takes a cell's step, and arrays as `run_cell` does.

    Unless the operand is a state already, each step works out the next one's as a new state. For
    that it gets the next step's inputs too. Example: `h = f((h * mask[t]) @ R)` becomes
    `h = f(u @ R); u = h * mask[t + 1]`, and the first u is computed before the loop.
    """
    # New ports have no labels, which would keep a loop's constants alive in JAX's caches.
    ports = {name: [port(v.dtype) for v in some] for name, some in step.inputs.items()}
    step = Step(ports, step.copy(step.bound(ports)))
    operands = step.outputs["operands"]
    body = step.replace(operands=operands[1:])
    operand = operands[0] if operands else ports["states"][0]
    while operand.op == "same":
        (operand,) = operand.args
    if operand in ports["states"]:
        order = sorted(range(len(states)), key=lambda s: ports["states"][s] is not operand)
        given, made = ([side["states"][s] for s in order] for side in (ports, step.outputs))
        operands = (operand, *operands[1:]) if operands else ()
        step = Step(ports | {"states": given}, step.outputs).replace(states=made, operands=operands)
        places = [order.index(s) for s in range(len(states))]
        return Arranged(step, [states[s] for s in order], [*inputs], places)

    # `ahead` gives the added states: the operand, and what the body shares with it.
    shared, acc = _shared(operand, body), operand.dtype
    ahead = Step(
        {"states": ports["states"], "inputs": ports["inputs"]},
        {"states": [cast(value, acc) for value in (operand, *shared)]},
    )
    added = [port(acc) for _ in ahead.outputs["states"]]
    new = body.copy({v: cast(state, v.dtype) for v, state in zip(shared, added[1:], strict=True)})

    # What `ahead` sees of the next step: the new states, and each input moved by one position.
    edges = [(1, -1, 0) if reverse else (-1, 1, 0), (0, 0, 0), (0, 0, 0)]
    pairs = zip(ports["inputs"], inputs, strict=True)
    shifted = {v: x for v, x in pairs if v in ahead.values and varies(x.shape[0])}
    later = {port(v.dtype): lax.pad(x, jnp.zeros((), x.dtype), edges) for v, x in shifted.items()}
    seen = ahead.bound({"states": new["states"], "inputs": ports["inputs"]})
    seen.update(zip(shifted, later, strict=True))

    # The last step works out an operand that the user's loop never has. Its cotangent is zero, and
    # neither a derivative that is NaN nor a rule that adds a penalty may make a gradient of that.
    if not all(map(_keeps_a_zero_cotangent, ahead.values)):
        is_last, last = port(bool), 0 if reverse else steps - 1
        later[is_last] = lax.broadcasted_iota(jnp.int32, (steps, 1, 1), 0) == last
        for own, value in seen.items():
            seen[own] = apply("select_n", is_last, value, apply("stop_gradient", value))

    new["states"][:0], new["operands"][:0] = ahead.copy(seen)["states"], added[:1]
    step = Step(ports | {"states": added + ports["states"]}, new).with_inputs(inputs=[*later])
    at_first = [
        jnp.broadcast_to(x[-1 if reverse else 0].astype(v.dtype), states[0].shape)
        for v, x in zip(ports["inputs"], inputs, strict=True)
    ]
    starts = evaluate(ahead, {"states": states, "inputs": at_first}, states[0])["states"]
    places = list(range(len(added), len(added) + len(states)))
    return Arranged(step, [*starts, *states], [*inputs, *later.values()], places)


def _shared(operand: Value, body: Step) -> list[Value]:
    """The values that the body must take from the operand's computation, and not compute again.

    In `h = clip_gradient(h); h = h + tanh(h @ R)`, two calls of `clip_gradient` would each clip a
    part of the cotangent. So its result becomes one more state.
    """
    once = {value for value in depth_first([operand]) if value.once}
    once |= {value for value in body.values if value.op == "result" and value.args[0] in once}
    return [value for value in depth_first(body.roots, once) if value in once]


def _keeps_a_zero_cotangent(value: Value) -> bool:
    """Whether a cotangent of zero gives its operands gradients of zero, even where they are NaN."""
    if value.op not in OPERATIONS:
        return not value.args
    op, numbers = OPERATIONS[value.op], [a.number for a in value.args if a.op == "constant"]
    return op.derivative != "any" or (op.linear == "each" and any(map(math.isfinite, numbers)))
