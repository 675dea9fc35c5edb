"""The passes that take a step as it was read to the form that the time loops run.

As it was read, a step has "product" and "within" values. At the end it has the ports of
`_dense.cell`. Each pass takes a `Reading`, and gives the next step.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from jaxrnn._fuse.domain import Domain
from jaxrnn._fuse.reading import Block
from jaxrnn._fuse.recognise import Reading
from jaxrnn._fuse.scalars import REALS
from jaxrnn._step.rounding import narrows
from jaxrnn._step.step import Step, Value, apply, depth_first, ordered, port, rewritten

_MOST_SAVED_SUMS = 12  # each is a sequence, and the backward pass forms any others again
_GATES_AT_ONCE = 8  # of one of several products, on the tensor cores
Rule = Callable[[Value, tuple[Value, ...]], Value | None]
_total = functools.partial(functools.reduce, functools.partial(apply, "add"))


class Gate(NamedTuple):
    """The label of a port of "products". That of "gates" is a sequence's place, or None for 0."""

    product: int  # which of the step's operands it multiplies
    weights: tuple[Block, ...]  # their sum
    added: bool  # the step reads the product only with its sequence added


def _roots(step: Step) -> list[Value]:
    return [*step.outputs["states"], *step.outputs["outputs"]]


def _rewritten(step: Step, rule: Rule) -> Step:
    return Step(step.inputs, step.read(rewritten(depth_first(_roots(step)), {}, rule)))


def confine_layers(reading: Reading) -> Step:
    """Lets layers of several widths share the units of the widest.

    Past a layer's own units its values mean nothing, and may be NaN. The kernels keep those out of
    the products. This keeps them out of reductions, and out of the gradient of what a row shares:
    with 8 units of 32, `within(x, 8, 0)` becomes `x if unit < 8 else 0`. A layer's own units are
    unchanged.
    """
    unit = port(reading.step.inputs["states"][0].dtype)  # with no label: each unit's index
    is_inside = functools.cache(lambda width: apply("lt", unit, float(width)))

    def rule(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op != "within":
            return None
        (x,), (width, outside) = args, value.params
        if width == reading.hidden:
            return apply("same", x)
        other = apply("stop_gradient", x) if outside is None else outside
        return apply("select_n", is_inside(width), other, x)

    step = _rewritten(reading.step, rule)
    inputs = [*step.inputs["inputs"], *{unit}.intersection(step.values)]
    return Step({**step.inputs, "inputs": inputs}, step.outputs)


def drop_operand_roundings(reading: Reading) -> Step:
    """`product(rounded(h, real))` becomes `product(h)`: the kernel rounds its operand just so."""

    def rule(value: Value, args: tuple[Value, ...]) -> Value | None:
        rounds = value.op == "product" and args[0].op == "rounded"
        is_alike = rounds and args[0].params == (reading.real, False)
        return dataclasses.replace(value, args=args[0].args) if is_alike else None

    return _rewritten(reading.step, rule)


def _can_be_a_sequence(reading: Reading, value: Value) -> bool:
    """Whether it is an input that varies with step, row and unit, and fits the type of x·W."""
    place, real = value.label, reading.real
    if not place or value in reading.step.inputs["states"]:
        return False
    if reading.sequences is not None and place.tensor not in reading.sequences:
        return False
    dtype = place.tensor.dtype
    fits = dtype == real or (dtype in REALS and dtype.itemsize < real.itemsize)
    return bool(fits and place.tensor.varying and all(place.view.strides))


def _source(product: Value) -> tuple[Value, Domain]:
    """Its operand, and the widths of both. Gates that share those are one product in the kernel."""
    return product.args[0], product.params[0].place.domain


def group_gates(reading: Reading) -> Step:
    """Gives each product the sequence that is added to it, so that the kernel saves their sum.

    `(b + product(h, R)) + x` becomes `product(h, x, R) + b`, and products of one operand in one sum
    become one, with several weights. `fuse` may reorder the terms that are added to a product. No
    other sum changes, and neither does a part of a sum that something else uses too.
    """
    values = depth_first(_roots(reading.step))
    uses = collections.Counter([*_roots(reading.step), *(a for v in values for a in v.args)])
    inner = {a for value in values if value.op == "add" for a in value.args if uses[a] == 1}
    terms: dict[Value, list[tuple[Value, bool]]] = {}  # of each inner sum, and which are products

    def rule(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op not in ("add", "product"):
            return None
        sides = (terms.get(a, [(new, False)]) for a, new in zip(value.args, args, strict=True))
        product = dataclasses.replace(value, args=args), True
        own = [*itertools.chain(*sides)] if value.op == "add" else [product]
        if value in inner:
            terms[value] = own
            return None
        products, rest, gates = [t for t, p in own if p], [t for t, p in own if not p], []
        for source in dict.fromkeys(map(_source, products)):
            sequence = [term for term in rest if _can_be_a_sequence(reading, term)][:1]
            if sequence:
                rest.remove(*sequence)
            weights = tuple(p.params[0] for p in products if _source(p) == source)
            gates.append(apply("product", source[0], *sequence, params=weights))
        return _total([*gates, *rest]) if gates else None

    return _rewritten(reading.step, rule)


def _in_turn(step: Step) -> list[list[Value]]:
    """The products in an order in which they can run, each as its gates in its weights' order."""
    gates = sorted(
        (value for value in ordered(_roots(step)) if value.op == "product"),
        key=lambda gate: (gate.params[0].place.tensor.serial, gate.params[0].place.view.offset),
    )
    waiting: dict[tuple[Value, Domain], list[Value]] = {}
    for gate in sorted(gates, key=lambda gate: gate.args[0] not in step.inputs["states"]):
        waiting.setdefault(_source(gate), []).append(gate)
    products: list[list[Value]] = []
    while waiting:
        later = {gate for some in waiting.values() for gate in some}
        ready = (source for source in waiting if later.isdisjoint(depth_first(source[:1])))
        products.append(waiting.pop(next(ready)))
    if len(products) == 1:
        return products
    size = _GATES_AT_ONCE
    return [some[i : i + size] for some in products for i in range(0, len(some), size)]


def open_products(reading: Reading) -> Step:
    """Turns each product into a port, and its operand into an output.

    `product(h, x, R)` becomes `products[k] + gates[k]`, where the kernel gives h·R and x. A gate
    that has no sequence stores a spare one, as a GRU's third block of x·W belongs with the other
    two. The step then reads that sequence from `gates[k]`, so each value stays what it was.
    """
    step, products = reading.step, _in_turn(reading.step)
    gates = {gate: p for p, some in enumerate(products) for gate in some}
    sequences = {gate: gate.args[1] for gate in gates if gate.args[1:]}
    spare = [v for v in depth_first(_roots(step), gates) if _can_be_a_sequence(reading, v)]
    spare = [value for value in spare if value not in sequences.values()]
    spare.sort(key=lambda value: value.label.tensor.maker == "dot_general")
    ports: dict[str, list[Value]] = {"products": [], "gates": []}
    replaced: dict[Value, Value] = {}
    for gate, product in gates.items():
        fitting = [v for v in spare if v.label.domain.units == _source(gate)[1].units]
        if gate not in sequences and fitting:
            spare.remove(sequences.setdefault(gate, fitting[-1]))
        is_added, sequence = bool(gate.args[1:]) or gate not in sequences, sequences.get(gate)
        label = Gate(product, gate.params, is_added)
        ports["products"].append(own := port(gate.dtype, label=label))
        ports["gates"].append(beside := port(gate.dtype, label=sequence and sequence.label))
        replaced |= {gate: apply("add", own, beside) if is_added else own}
        replaced |= {sequence: beside} if sequence else {}
    # The first operand is computed a step ahead, from states and inputs. A value of it whose
    # gradient is not linear must stay one value, which the rest of the step then shares.
    operands = [some[0].args[0] for some in products]
    ahead, roots = depth_first(operands[:1]), [*_roots(step), *operands[1:]]
    replaced |= {value: value for value in ahead if value.once}
    new = rewritten(depth_first(roots, replaced), replaced, lambda v, a: v if a == v.args else None)
    outputs = step.read(new) | {"operands": [*operands[:1], *map(new.__getitem__, operands[1:])]}
    read = [*depth_first(map(new.__getitem__, roots), set(ahead) & set(replaced)), *ahead]
    inputs = sorted({*step.inputs["inputs"]} & {*read}, key=lambda v: (not v.label, read.index(v)))
    return Step({**ports, "states": step.inputs["states"], "inputs": inputs}, outputs)


def _after_the_first_operand(step: Step) -> list[Value]:
    operands = step.outputs["operands"]
    shared = {value for value in depth_first(operands[:1]) if value.once}
    return depth_first([*_roots(step), *operands[1:]], shared)


def keep_wide_operand(reading: Reading) -> Step:
    """Multiplies a `copy` of a state that is wider than the products, if the step reads it too.

    The kernels save an operand in the products' type. The copy has the same value, and lets the
    backward pass read the state itself with all its digits.
    """
    step, operands = reading.step, reading.step.outputs["operands"]
    for first in set(operands[:1]) & {*step.inputs["states"]} & {*_after_the_first_operand(step)}:
        if narrows(first.label.tensor.dtype, reading.real):
            return step.replace(operands=[apply("copy", first), *operands[1:]])
    return step


def save_sums(reading: Reading) -> Step:
    """Lists sums over units, for the backward pass to read. No value changes."""
    sums = [value for value in _after_the_first_operand(reading.step) if value.op == "unit_sum"]
    return reading.step.replace(sums=sums[:_MOST_SAVED_SUMS])
