"""A scan's body as a graph, and the cycles that its carries form."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax.extend.core import JaxprEqn, Literal

from jaxrnn._core import jaxprs
from jaxrnn._fuse import contents
from jaxrnn._fuse.contents import Holds
from jaxrnn._fuse.graph import Graph, Node, Value, ancestors, constant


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
        """The loop in another graph, with no carry that stands still or repeats another.

        Both are found by identity, never by value or by size, so they hold for NaN and for every
        type. A carry stands still if the step returns that very value, with no operation between:
        not `1 * h`, a cast, a `stop_gradient` or a custom function. Two carries are twins if they
        start from one variable and the step returns one value for both. Their cotangents are then
        added at that value, as in the scan, so a custom rule that made it sees the same sum.
        """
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

    @functools.cached_property
    def on_recurrence(self) -> Holds:
        """What the `recurrent` carries pass through."""
        nodes = self.recurrence
        return functools.reduce(
            Holds.__or__, (contents.holds(n.eqn, around=n.calls) for n in nodes), Holds(0)
        )

    def live_operands(self, used: Sequence[bool]) -> list[int]:
        """The positions of the scan's operands on which its `used` results depend."""
        results = [v for v, wanted in zip([*self.nexts, *self.ys], used, strict=True) if wanted]
        finals = union(1 << i for i in range(len(self.carries)) if used[i])
        carries = self.reach(finals | union(value.carries for value in results))
        results += [self.nexts[i] for i in members(carries)]
        read = {*results, *(v for node in ancestors(results) for v in node.inputs)}
        read |= {self.carries[i] for i in members(carries)}
        return [i for i, v in enumerate([*self.consts, *self.carries, *self.xs]) if v in read]
