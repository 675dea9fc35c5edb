"""A cell's step and its derivative, lowered, and what the forward pass saves for the backward."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxrnn._dense.arrays import Flags, Gradients, Residuals
from jaxrnn._dense.cell import Kind, Silent, TypedCell
from jaxrnn._step.derivative import Wanted, differentiate, factored
from jaxrnn._step.lowering import Simplifier, lower
from jaxrnn._step.step import Step, Value, depth_first

# The output ports that have cotangents. The first operand is a state, and gets its own as that.
WITH_COTANGENTS = ("states", "outputs", "operands")
_COTANGENTS = [f"d_{name}" for name in WITH_COTANGENTS]
_INPUTS = "vectors", "inputs", "products", "gates", "states"  # in the order of a program's loads
_NOTHING = Silent()


@dataclasses.dataclass(frozen=True)
class Stream:
    """An array that a pass reads or writes at each step: a block of H units for each value."""

    values: Sequence[Value]
    dtype: np.dtype
    shared: bool = False  # by the units of a row, so that it is one number, and no block


class Derived(NamedTuple):
    """`step` has the cell's ports, of which "operands" lacks the first, and their `d_` ports.

    A product is `joined` to its gate if the step reads only their sum. The gate's port then stands
    for that sum, so that one number is saved in the place of two.
    """

    step: Step
    joined: Flags
    residuals: Residuals[Stream]
    gradients: Gradients[Stream] | None = None


def to_differentiate(cell: TypedCell, needs_gradient: Flags, silent: Silent) -> tuple[Step, Wanted]:
    """The step whose `vjp` is the backward pass, and which of its inputs get a gradient."""
    step = silent.stopped(cell.step).replace(operands=cell.step.outputs["operands"][1:])
    wanted = {name: (True,) * len(some) for name, some in step.inputs.items()}
    return step, wanted | {
        "inputs": needs_gradient,
        "vectors": (not cell.is_tangent,) * cell.vectors,
    }


@functools.lru_cache(maxsize=256)
def derive(cell: TypedCell, needs_gradient: Flags | None, silent: Silent = _NOTHING) -> Derived:
    """Lowers the cell's step together with its derivative, and finds what must be saved.

    `needs_gradient` has a flag for each input. With None, there is no derivative at all.

    The forward pass saves its residuals before it is known which results are `silent`, so those
    change only the gradients.
    """
    step, wanted = to_differentiate(cell, needs_gradient or (), silent)
    if needs_gradient is not None:
        step = differentiate(step, wanted, WITH_COTANGENTS)
    inputs = {name: step.inputs.get(name, ()) for name in (*_INPUTS, *_COTANGENTS)}
    step = lower(Step(inputs, step.outputs), s := Simplifier(cell.acc))

    whole = derive(cell, needs_gradient) if any(silent) else None
    joined = whole.joined if whole else _joined(cell, step)
    dropped = dict.fromkeys(itertools.compress(step.inputs["products"], joined), s.nothing)
    step = factored(s.rewritten(step, dropped), [v for n in _COTANGENTS for v in step.inputs[n]], s)
    residuals = _residuals(cell, step, whole.step if whole else step)
    if needs_gradient is None:
        return Derived(step, joined, residuals)
    return Derived(step, joined, residuals, _gradients(cell, step, joined, needs_gradient))


def _joined(cell: TypedCell, step: Step) -> Flags:
    """For each product, whether the outputs depend on it and on its gate only through their sum."""
    users: dict[Value, list[Value | None]] = collections.defaultdict(list)
    for output in set(step.roots):
        users[output].append(None)
    for value in step.values:
        for argument in value.args:
            users[argument].append(value)

    def sums(value: Value) -> set[Value]:
        """Follows the value while its one use is an addition: for p, `p + x` and `p + x + b`."""
        found = set()
        while len(users[value]) == 1 and (user := users[value][0]):
            if not (user.op == "add" or (user.op == "sub" and user.args[0] is value)):
                break
            found.add(value := user)
        return found

    pairs = zip(step.inputs["products"], step.inputs["gates"], strict=True)
    joined = [bool(sums(product) & sums(gate)) for product, gate in pairs]
    for k, gradient in enumerate(step.outputs.get("d_products", ())):
        joined[k] &= gradient is step.outputs["d_gates"][k] and k not in cell.apart
    return tuple(joined)


def _residuals(cell: TypedCell, step: Step, whole: Step) -> Residuals[Stream]:
    """What the forward pass must save: the values that the gradients read.

    Those are found in `whole`, the derivative with no silent results, so that every backward pass
    gets the same arrays. The streams hold the values of `step` at the same ports.
    """
    needed = set(depth_first(v for name in _INPUTS for v in whole.outputs.get(f"d_{name}", ())))

    def if_needed(values: Sequence[Value], own: Sequence[Value]) -> list[Stream | None]:
        pairs = zip(values, own, strict=True)
        return [Stream([v], cell.acc) if w in needed else None for v, w in pairs]

    states = if_needed(step.inputs["states"], whole.inputs["states"])
    if cell.products:  # the gradient of R reads every operand
        states[0] = Stream(step.inputs["states"][:1], cell.real)
    sums = if_needed(step.outputs["sums"], whole.outputs["sums"])
    return Residuals(
        gates=[Stream(some, cell.real) for some in cell.by_product(step.inputs["gates"])],
        products=if_needed(step.inputs["products"], whole.inputs["products"]),
        states=states,
        operands=[Stream([operand], cell.real) for operand in step.outputs["operands"]],
        sums=[total and dataclasses.replace(total, shared=True) for total in sums],
    )


def _gradients(cell: TypedCell, step: Step, joined: Flags, needed: Flags) -> Gradients[Stream]:
    d, inputs, totals = step.outputs, {}, [*step.outputs["d_vectors"]]
    described = itertools.compress(enumerate(cell.inputs), needed)
    for (i, (kind, dtype)), gradient in zip(described, d["d_inputs"], strict=True):
        if kind is Kind.HELD:
            totals.append(gradient)
        else:
            inputs[i] = Stream([gradient], dtype if kind is Kind.SEQUENCE else cell.acc)
    products = zip(cell.by_product(d["d_products"]), cell.by_product(joined), strict=True)
    return Gradients(
        gates=[Stream(some, cell.real) for some in cell.by_product(d["d_gates"])],
        products=[None if all(own) else Stream(some, cell.real) for some, own in products],
        totals=Stream(totals, cell.acc) if totals else None,
        inputs=[inputs.get(i) for i in range(len(needed))],
        states=[Stream([gradient], cell.acc) for gradient in d["d_states"]],
    )


def any_gradient(gradients: Iterable[Value]) -> bool:
    return any(gradient.number != 0 for gradient in gradients)


@functools.lru_cache(maxsize=256)
def silent_results(cell: TypedCell, needs_gradient: Flags, absent: Silent) -> Silent:
    """The results that no cotangent ever reaches, if the `absent` ones get none from the caller.

    Example: in `h = tanh(p + (m > 0))` and `m = m + log(h)`, the gradient of h never passes through
    m. So m is silent, unless its final value has a cotangent.
    """
    silent = absent
    while silent.states:
        outputs = derive(cell, needs_gradient, silent).step.outputs
        reached = {s for s, gradient in enumerate(outputs["d_states"]) if any_gradient([gradient])}
        if any_gradient(outputs["d_products"]):
            reached.add(0)  # the operand
        if reached.isdisjoint(silent.states):
            break
        silent = silent._replace(states=tuple(s for s in silent.states if s not in reached))
    return silent
