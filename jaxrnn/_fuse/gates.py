"""Sorts a cell's products into gates, each with the sequence that is added to it."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

from jaxrnn._fuse import terms
from jaxrnn._fuse.domain import Domain
from jaxrnn._fuse.layouts import Place
from jaxrnn._fuse.terms import Term


@dataclasses.dataclass(eq=False)
class Gate:
    """A block of columns of a product, and the same block of the sequence beside it."""

    products: list[Term]  # their sum
    sequence: Term | None = None  # an "input" leaf, or zeros
    added: bool = True  # the sum has the sequence in it; if not, that is only stored here

    @property
    def source(self) -> tuple[Term, Domain, Domain]:
        return _source(self.products[0])

    @property
    def order(self) -> tuple[int, int]:
        weights: Place = self.products[0].data.weights
        return weights.value.serial, weights.view.offset


def _source(product: Term) -> tuple[Term, Domain, Domain]:
    """Its operand, the operand's domain, and its own. Gates that share those are one product."""
    return product.args[0], product.data.depth, product.layer


def find_gates(roots: Sequence[Term], fits: Callable[[Term], bool]) -> dict[Term, Gate]:
    """Rewrites the terms so that each product is within a "gate" leaf, and returns those.

    `fits` says whether an input can be a gate's sequence. No product's operand is under the roots
    afterwards, unless the step uses it too. Only the terms that are added to a product change
    their order, and only those that nothing else uses: `(b + h @ R) + x` becomes `gate + b`.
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
        own = []
        for source in dict.fromkeys(map(_source, products)):
            some = [dataclasses.replace(p) for p in products if _source(p) == source]
            own.append(gate := Gate(some, next(filter(fits, rest), None)))
            if gate.sequence:
                rest.remove(gate.sequence)
        others = {Term("gate"): gate for gate in own[1:]}
        # In place, since other terms hold this one: gate + rest[0] + rest[1] + ...
        total = term
        for part in reversed([*others, *rest]):
            total.op, total.args, total.data = "add", (Term("gate"), part), None
            total = total.args[0]
        total.op, total.args, total.data = "gate", (), None
        gates |= {total: own[0], **others}
    gates = dict(sorted(gates.items(), key=lambda item: item[1].order))
    # A GRU's third block of x·W is not added to its product, but belongs with the other two.
    stored = [gate.sequence for gate in gates.values()]
    spare = [term for term in terms.in_order(roots) if fits(term) and term not in stored]
    spare.sort(key=lambda term: term.data.value.maker == "dot_general")
    for gate in gates.values():
        fitting = [term for term in spare if term.layer == gate.products[0].layer]
        if gate.sequence is None and fitting:
            gate.sequence, gate.added = fitting[-1], False
            spare.remove(gate.sequence)
    return gates


def in_turn(gates: dict[Term, Gate]) -> list[dict[Term, Gate]]:
    """The gates of each product, with the products in an order in which they can run."""
    waiting: dict[tuple[Term, Domain, Domain], dict[Term, Gate]] = {}
    for term, gate in sorted(gates.items(), key=lambda item: item[1].source[0].op != "state"):
        waiting.setdefault(gate.source, {})[term] = gate
    needs = {source: set(terms.in_order(source[:1])) & set(gates) for source in waiting}
    ordered: list[dict[Term, Gate]] = []
    while waiting:
        done = {term for some in ordered for term in some}
        ordered.append(waiting.pop(next(s for s in waiting if needs[s] <= done)))
    return ordered
