"""A cell's step and its derivative as graphs, and what the one must save for the other."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxrnn._cells.bounds import Intervals
from jaxrnn._cells.cell import Form, Stepped
from jaxrnn._cells.graph import Graph, Node, ordered
from jaxrnn._cells.tracing import trace

Nodes = list[Node]


class Arguments(NamedTuple):
    """Those of `Cell.step`, or their gradients, of which an input's is None if it is not wanted."""

    products: Nodes
    gates: Nodes
    states: Nodes
    inputs: list[Any]  # the vectors come first


class Results(NamedTuple):
    states: Nodes
    outputs: Nodes
    operands: Nodes  # of the later products


class Silent(NamedTuple):
    """The positions of the states and of the outputs that no cotangent reaches.

    Such a result must be left out of the derivative, and not given zeros: a slope that is NaN, or
    a custom rule that adds a penalty, would make something of them.
    """

    states: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()

    @classmethod
    def of(cls, states: Sequence[bool], outputs: Sequence[bool]) -> "Silent":
        """From whether each has a cotangent."""
        return cls(
            *(tuple(i for i, has in enumerate(side) if not has) for side in (states, outputs))
        )

    def applied(self, new: Stepped) -> Stepped:
        states, outputs = (
            [lax.stop_gradient(v) if i in silent else v for i, v in enumerate(values)]
            for values, silent in zip(new, self, strict=False)
        )
        return new._replace(states=states, outputs=outputs)


class Kept(NamedTuple):
    """What the backward pass needs of a step. The operands always are."""

    products: tuple[bool, ...]
    states: tuple[bool, ...]
    sums: tuple[bool, ...]


@dataclasses.dataclass(frozen=True)
class Step:
    """A traced step. Where a product is `joined` to its gate, the gate stands for their sum."""

    arguments: Arguments
    results: Results
    sums: Nodes
    joined: tuple[bool, ...]
    cotangents: Results
    gradients: Arguments | None
    kept: Kept


def _kept(arguments: Arguments, sums: Nodes, gradients: Arguments | None) -> Kept:
    products, _, states, _ = arguments
    needed = {*states[: bool(products)], *ordered(jax.tree.leaves(gradients))}
    return Kept(*(tuple(n in needed for n in nodes) for nodes in (products, states, sums)))


def _joined(arguments: Arguments, roots: Iterable[Node]) -> list[bool]:
    """For each product, whether the roots see it and its gate only through their sum."""
    users: dict[Node, list[Node | None]] = collections.defaultdict(list)
    for root in set(roots):
        users[root].append(None)
    for node in ordered(users):
        for argument in node.args:
            users[argument].append(node)

    def sums(node: Node) -> set[Node]:
        found = set()
        while len(users[node]) == 1 and (user := users[node][0]):
            if not (user.op == "add" or (user.op == "subtract" and user.args[0] is node)):
                break
            found.add(node := user)
        return found

    return [bool(sums(p) & sums(x)) for p, x in zip(*arguments[:2], strict=True)]


def _factored(g: Graph, roots: Nodes, cotangents: Nodes) -> Nodes:
    """The roots, with each chain of factors on a cotangent multiplied out beforehand.

    A time loop can then do that while it waits for the cotangent, and holds fewer numbers. Of two
    factors one must be bounded, or their product might overflow where the chain would not.
    Only multiplications and sums are regrouped: a rule that clips or rounds ends a chain.
    """
    intervals, one = Intervals(), g.constant(1)
    linear = {node: (node, one) for node in cotangents}  # node -> (base, factor)

    def value(node: Node) -> Node:
        return g("multiply", *linear[node]) if node in linear else node

    for node in ordered(roots):
        forms = [linear[a] for a in node.args if a in linear]
        if not forms:
            continue
        base, factor = forms[0]
        if node.op == "negate":
            linear[node] = base, g("negate", factor)
        elif node.op == "multiply" and len(forms) == 1:
            (other,) = (a for a in node.args if a not in linear)
            if min(map(intervals.magnitude, (factor, other))) < math.inf:
                linear[node] = base, g("multiply", factor, other)
            else:
                linear[node] = g("multiply", base, factor), other
        elif node.op in ("add", "subtract") and len(forms) == 2 and forms[1][0] is base:
            linear[node] = base, g(node.op, factor, forms[1][1])
        else:
            linear[node] = g(node.op, *map(value, node.args)), one
    return list(map(value, roots))


@functools.lru_cache(maxsize=256)
def derive(form: Form, moving: tuple[bool, ...] | None, silent: Silent | None = None) -> Step:
    """`moving` says which of `form.inputs` need a gradient. With None, nothing does.

    The forward pass saves its residuals before it is known which results are `silent`, so those
    change only the gradients.
    """
    g, acc, gates = Graph(form.acc), form.acc, form.cell.gates

    def leaves(op: str, count: int) -> Nodes:
        return [g.leaf(op, i) for i in range(count)]

    inputs = leaves("vector", form.vectors) + leaves("other", len(form.inputs))
    arguments = Arguments(
        leaves("product", gates), leaves("gate", gates), leaves("state", form.states), inputs
    )
    cotangents = Results(
        leaves("d_state", form.states),
        leaves("d_output", len(form.outputs)),
        leaves("d_operand", len(form.cell.products))[1:],
    )
    types = jax.tree.map(lambda _: acc, (arguments, cotangents))
    types[0].inputs[form.vectors :] = [form.seen_as(i.dtype) for i in form.inputs]

    def step(given: Any) -> tuple[Results, Any]:
        new = (silent or Silent()).applied(form.cell.run(*given))
        made: list[Any] = [[v.astype(acc) for v in values] for values in new]
        return Results(*made[:-1]), made[-1]

    def differentiated(given: Arguments, d_results: Results) -> Any:
        if moving is None:
            return *step(given), None
        wanted: Sequence[bool] = (True,) * form.vectors + moving

        def of_wanted(chosen: Arguments) -> tuple[Results, Any]:
            pairs = zip(chosen.inputs, given.inputs, strict=True)
            return step(chosen._replace(inputs=[b if a is None else a for a, b in pairs]))

        chosen = [a if w else None for a, w in zip(given.inputs, wanted, strict=True)]
        results, pull, sums = jax.vjp(of_wanted, given._replace(inputs=chosen), has_aux=True)
        return results, sums, pull(d_results)[0]

    traced = trace(g, differentiated, (arguments, cotangents), types)
    roots, structure = jax.tree.flatten(traced)
    whole = derive(form, moving) if silent else None
    joined = list(whole.joined) if whole else _joined(arguments, roots)
    if not whole and (gradients := traced[2]):
        joined = [j and p is x for j, p, x in zip(joined, *gradients[:2], strict=True)]
        joined = [j and k not in form.cell.apart for k, j in enumerate(joined)]
    dropped = {p: g.nothing for p, j in zip(arguments.products, joined, strict=True) if j}
    roots = _factored(g, g.rewritten(roots, dropped), jax.tree.leaves(cotangents))
    results, sums, gradients = jax.tree.unflatten(structure, roots)
    kept = whole.kept if whole else _kept(arguments, sums, gradients)
    return Step(arguments, results, sums, tuple(joined), cotangents, gradients, kept)


def any_gradient(gradients: Iterable[Node | None]) -> bool:
    return any(gradient is not None and not gradient.equals(0) for gradient in gradients)


@functools.lru_cache(maxsize=256)
def silent_results(form: Form, moving: tuple[bool, ...] | None, absent: Silent) -> Silent | None:
    """The results that no cotangent ever reaches, if the `absent` ones get none from the caller.

    Example: in `h = tanh(p + (m > 0))` and `m = m + log(h)`, the gradient of h never passes through
    m. So m is silent, unless its final value has a cotangent. None means that nothing is silent.
    """
    silent = absent
    while silent.states:
        gradients = derive(form, moving, silent).gradients
        assert gradients is not None
        reached = {s for s, gradient in enumerate(gradients.states) if any_gradient([gradient])}
        if any_gradient(gradients.products):
            reached.add(0)  # the operand
        if reached.isdisjoint(silent.states):
            break
        silent = silent._replace(states=tuple(s for s in silent.states if s not in reached))
    return silent if any(silent) else None
