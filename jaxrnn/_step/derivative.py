"""A step's derivative in reverse mode. JAX forms it, so custom rules and kinks are as in JAX."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
from jax import Array

from jaxrnn._step import tracing
from jaxrnn._step.evaluation import evaluate
from jaxrnn._step.lowering import Simplifier
from jaxrnn._step.ranges import Ranges
from jaxrnn._step.step import Step, Value, port

PortArrays = dict[str, list[Array]]
Wanted = Mapping[str, Sequence[bool]]  # for some input ports, which values need a gradient


def vjp(
    step: Step, arguments: PortArrays, wanted: Wanted, of: Sequence[str], like: Array | None = None
) -> tuple[PortArrays, Callable[[PortArrays], PortArrays]]:
    """`jax.vjp` of `evaluate`.

    Returns all the outputs, and a function from cotangents of the output ports named in `of` to
    the gradients of the `wanted` inputs.
    """

    def of_wanted(chosen: PortArrays) -> tuple[PortArrays, PortArrays]:
        merged = dict(arguments)
        for name, some in zip(chosen, map(iter, chosen.values()), strict=True):
            pairs = zip(arguments[name], wanted[name], strict=True)
            merged[name] = [next(some) if is_wanted else x for x, is_wanted in pairs]
        results = evaluate(step, merged, like)
        return {name: results[name] for name in of}, results

    chosen = {name: list(itertools.compress(arguments[name], w)) for name, w in wanted.items()}
    _, pull_back, results = jax.vjp(of_wanted, chosen, has_aux=True)
    return results, lambda cotangents: pull_back(cotangents)[0]


def differentiate(step: Step, wanted: Wanted, of: Sequence[str]) -> Step:
    """A step that also takes the cotangents of the ports `of`, and also gives the gradients.

    Those have ports named `d_<port>`. A port of gradients holds only the wanted ones.
    """

    def both(arguments: PortArrays, cotangents: PortArrays) -> PortArrays:
        results, pull_back = vjp(step, arguments, wanted, of)
        return results | {f"d_{name}": some for name, some in pull_back(cotangents).items()}

    inputs = {name: list(some) for name, some in step.inputs.items()}
    cotangents = {name: [port(v.dtype, v.shape) for v in step.outputs[name]] for name in of}
    outputs = tracing.traced(both, inputs, cotangents)
    return Step(inputs | {f"d_{name}": some for name, some in cotangents.items()}, outputs)


def factored(step: Step, cotangents: Sequence[Value], s: Simplifier) -> Step:
    """A lowered derivative, with each chain of factors on a cotangent multiplied out beforehand.

    Example: `(d * a) * b` becomes `d * (a * b)`. A time loop can then form `a * b` while it waits
    for the cotangent d, and holds one number in the place of two. One of the two factors must be
    bounded, or their product might overflow where the chain would not. Only multiplications and
    sums are regrouped, so a rule that clips or rounds ends a chain.
    """
    ranges, one = Ranges(), s.constant(1)
    linear = {value: (value, one) for value in cotangents}  # each value as base * factor

    def multiplied(value: Value) -> Value:
        return s("mul", *linear[value]) if value in linear else value

    for value in step.values:
        forms = [linear[a] for a in value.args if a in linear]
        if not forms:
            continue
        base, factor = forms[0]
        if value.op == "neg":
            linear[value] = base, s("neg", factor)
        elif value.op == "mul" and len(forms) == 1:
            (other,) = (a for a in value.args if a not in linear)
            if min(map(ranges.magnitude, (factor, other))) < math.inf:
                linear[value] = base, s("mul", factor, other)
            else:
                linear[value] = s("mul", base, factor), other
        elif value.op in ("add", "sub") and len(forms) == 2 and forms[1][0] is base:
            linear[value] = base, s(value.op, factor, forms[1][1])
        else:
            linear[value] = s(value.op, *map(multiplied, value.args)), one
    return step.replace(**{n: list(map(multiplied, some)) for n, some in step.outputs.items()})
