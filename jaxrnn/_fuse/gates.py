"""Sorts a cell's products into gates, each with the sequence that is added to it."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

from jaxrnn._fuse import terms
from jaxrnn._fuse.layouts import Place
from jaxrnn._fuse.terms import Term


@dataclasses.dataclass(eq=False)
class Gate:
    """A block of columns of the one product, and the same block of the sequence beside it."""

    products: list[Term]  # their sum
    sequence: Term | None = None  # an "input" leaf, or zeros
    added: bool = True  # the sum has the sequence in it; if not, that is only stored here

    @property
    def order(self) -> tuple[int, int]:
        weights: Place = self.products[0].data.weights
        return weights.value.serial, weights.view.offset


def find_gates(roots: Sequence[Term], fits: Callable[[Term], bool]) -> dict[Term, Gate]:
    """Rewrites the terms so that each product is within a "gate" leaf, and returns those.

    `fits` says whether an input can be a gate's sequence. No product's operand is under the roots
    afterwards, unless the step uses it too.
    """
    order = terms.in_order(roots)
    uses = collections.Counter([*roots, *(arg for term in order for arg in term.args)])
    inner = {a for t in order if t.op == "add" for a in t.args if uses[a] == 1}
    gates: dict[Term, Gate] = {}
    for term in order:
        if term.op not in ("add", "product") or term in inner:
            continue
        parts, pending = [], [term]
        while pending:
            part = pending.pop()
            if part.op == "add" and (part is term or part in inner):
                pending += reversed(part.args)
            else:
                parts.append(part)
        products = [p for p in parts if p.op == "product" and (p is term or p in inner)]
        if not products:
            continue
        rest = [part for part in parts if part not in products]
        gate = Gate([dataclasses.replace(p) for p in products], next(filter(fits, rest), None))
        if gate.sequence:
            rest.remove(gate.sequence)
        # In place, since other terms hold this one: gate + rest[0] + rest[1] + ...
        total = term
        for part in reversed(rest):
            total.op, total.args, total.data = "add", (Term("gate"), part), None
            total = total.args[0]
        total.op, total.args, total.data = "gate", (), None
        gates[total] = gate
    gates = dict(sorted(gates.items(), key=lambda item: item[1].order))
    # A GRU's third block of x·W is not added to its product, but belongs with the other two.
    stored = [gate.sequence for gate in gates.values()]
    spare = [term for term in terms.in_order(roots) if fits(term) and term not in stored]
    spare.sort(key=lambda term: term.data.value.maker == "dot_general")
    for gate in gates.values():
        if gate.sequence is None and spare:
            gate.sequence, gate.added = spare.pop(), False
    return gates
