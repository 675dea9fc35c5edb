"""A scan's body as a graph, and the cycles that its carries form."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxrnn._core import jaxprs
from jaxrnn._core.explain import DESCRIBERS
from jaxrnn._fuse.graph import Graph, Node, Value, ancestors, constant

_PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "ragged_dot_general"})


def members(carries: int) -> Iterator[int]:
    """The numbers of the carries in a set, which has a bit for each."""
    return (i for i in range(carries.bit_length()) if carries >> i & 1)


def union(sets: Iterable[int]) -> int:
    return functools.reduce(int.__or__, sets, 0)


@dataclasses.dataclass(frozen=True)
class Cycle:
    """Carries that each depend on all the others, or one carry that is on no cycle."""

    carries: int
    nodes: Sequence[Node]  # all that lies between them and their next values, in order

    @property
    def products(self) -> list[Node]:
        return [node for node in self.nodes if node.name == "dot_general"]


class Loop:
    """`standing` carries never change. Each of the `twins` always equals an earlier carry."""

    def __init__(
        self,
        eqn: JaxprEqn,
        graph: Graph,
        standing: Sequence[int] = (),
        twins: Mapping[int, int] | None = None,
    ) -> None:
        self.eqn, self.graph = eqn, graph
        self.length, self.reverse = eqn.params["length"], eqn.params["reverse"]
        self.first, count = jaxprs.scan_counts(eqn)
        avals = [v.aval for v in jaxprs.opened(eqn.params["jaxpr"])[0].invars]
        self.consts = [
            constant(atom.val, aval) if isinstance(atom, Literal) else Value(aval)
            for atom, aval in zip(eqn.invars[: self.first], avals, strict=False)
        ]
        self.carries: list[Value] = []
        for i, aval in enumerate(avals[self.first : self.first + count]):
            own = Value(aval) if i in standing else Value(aval, carries=1 << i, varying=True)
            self.carries.append(self.carries[twins[i]] if twins and i in twins else own)
        self.xs = [Value(aval, varying=True) for aval in avals[self.first + count :]]
        results = graph.inline(eqn.params["jaxpr"], [*self.consts, *self.carries, *self.xs])
        self.nexts, self.ys = results[:count], results[count:]
        # For each carry, those that it depends on after any number of steps.
        self.needs = [value.carries for value in self.nexts]
        for middle in range(count):
            through = self.needs[middle]
            self.needs = [n | through if n >> middle & 1 else n for n in self.needs]

    def simplified(self, graph: Graph) -> "Loop":
        """The loop in another graph, with no carry that stands still or repeats another."""
        standing = [i for i, carry in enumerate(self.carries) if self.nexts[i] is carry]
        starts = self.eqn.invars[self.first :]
        twins: dict[int, int] = {}
        earliest: dict[tuple[int, Value], int] = {}
        for i, value in enumerate(self.nexts):
            if i not in standing and (twin := earliest.setdefault((id(starts[i]), value), i)) != i:
                twins[i] = twin
        return Loop(self.eqn, graph, standing, twins)

    def reach(self, carries: int) -> int:
        """These carries, and all that they depend on."""
        return carries | union(self.needs[i] for i in members(carries))

    def cycle(self, carries: int) -> Cycle:
        nodes = ancestors(self.nexts[i] for i in members(carries))
        return Cycle(carries, [node for node in nodes if node.outputs[0].carries & carries])

    def cycles(self, among: int) -> list[Cycle]:
        sets = [
            1 << i | union(1 << j for j in members(self.needs[i]) if self.needs[j] >> i & 1)
            for i in members(among)
        ]
        return [self.cycle(carries) for carries in dict.fromkeys(sets)]

    @functools.cached_property
    def recurrent(self) -> list[int]:
        """The floating-point carries that depend on themselves, and do not just stand still."""
        return [
            i
            for i, carry in enumerate(self.carries)
            if self.needs[i] >> i & 1
            and self.nexts[i] is not carry
            and jaxprs.is_inexact(carry.aval)
        ]

    @functools.cached_property
    def recurrence(self) -> Sequence[Node]:
        """The nodes on the cycles of the `recurrent` carries."""
        cycles = self.cycles(union(1 << i for i in self.recurrent))
        return [node for cycle in cycles for node in cycle.nodes]

    def trains(self) -> bool:
        """Whether a carry is updated by a gradient that passed through a product or a loop."""
        return any(_is_backward(node.eqn, node.calls) for node in self.recurrence)

    def holds_a_loop(self) -> bool:
        """Whether a recurrent carry passes through another scan, or through one of our layers."""
        inner = (eqn for node in self.recurrence for eqn in jaxprs.nested(node.eqn))
        return any(eqn.primitive.name == "scan" or _is_ours(eqn) for eqn in inner)


def _is_backward(eqn: JaxprEqn, around: Sequence[JaxprEqn]) -> bool:
    heavy = eqn.primitive.name in _PRODUCTS or eqn.primitive.name == "scan" or _is_ours(eqn)
    if heavy and any(map(jaxprs.is_transposed, (eqn, *around))):
        return True
    inner = (e for body in jaxprs_in_params(eqn.params) for e in body.eqns)
    return any(_is_backward(e, (eqn, *around)) for e in inner)


def _is_ours(eqn: JaxprEqn) -> bool:
    return eqn.primitive in DESCRIBERS and eqn.primitive.name != "tag"
