"""Finds the two scans that JAX has made of one, and lets them trade fewer `residuals`.

A pair is known by its data flow: a scan in a backward pass reads sequences that a scan in the other
direction has written. It is rewritten only if the kernels will then take the backward loop.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxrnn._core import hijax, jaxprs
from jaxrnn._core.jaxprs import Arrays, Obstacle
from jaxrnn._core.sharding import mixing_freely
from jaxrnn._cost.estimate import estimate
from jaxrnn._cost.flat import local_bytes
from jaxrnn._cost.rates import Machine
from jaxrnn._fuse import blame, contents
from jaxrnn._fuse.choice import Surroundings, cautious_times, is_faster
from jaxrnn._fuse.contents import Holds
from jaxrnn._fuse.graph import Graph, Tensor, constant, is_plain_call
from jaxrnn._fuse.loop import Loop
from jaxrnn._fuse.passes import run_passes
from jaxrnn._fuse.replacement import not_worth_reading, replacement
from jaxrnn._fuse.residuals import LoopPair
from jaxrnn._fuse.split import SplitLoop
from jaxrnn._step.functions import CUSTOM

Used = Mapping[JaxprEqn, Sequence[bool]]  # which results of each live equation are used


def may_hold_a_pair(closed: ClosedJaxpr, backward: bool = False) -> bool:
    """Whether two of its equations hold scans, and one of those may be in a backward pass."""
    held = map(contents.holds, hijax.equations(jaxprs.opened(closed)[0]))
    loops = [holds for holds in held if Holds.OPEN_SCAN in holds]
    return len(loops) > 1 and (backward or any(Holds.BACKWARD in holds for holds in loops))


@dataclasses.dataclass(frozen=True)
class Pairing:
    """Rewrites the pairs of one jaxpr. Its fields are those of the `Rewriter` that is there."""

    implementation: str | None
    chunk_size: int | None
    backward: bool
    repeated: bool
    # Filled in here: for the body of each new scan, its pair's `freed`.
    freed: dict[ClosedJaxpr, int]

    @mixing_freely
    def __call__(self, closed: ClosedJaxpr) -> ClosedJaxpr:
        """The jaxpr with its pairs rewritten, or itself if it has none."""
        if not may_hold_a_pair(closed, self.backward):
            return closed
        has_calls = any(map(_is_worth_opening, hijax.equations(jaxprs.opened(closed)[0])))
        flat = _retraced(closed, _with_calls_opened) if has_calls else closed
        used = _used_results(flat)
        pairs: dict[JaxprEqn, LoopPair] = {}
        for pair in self._pairs(flat, used):
            scans = pair.first.eqn, pair.second.eqn
            if pairs.keys().isdisjoint(scans) and (
                ready := self._if_it_gains(pair, used[scans[1]])
            ):
                pairs |= dict.fromkeys(scans, ready)
        saved: dict[JaxprEqn, Arrays] = {}

        def apply(eqn: JaxprEqn, operands: Arrays, _: Sequence[bool]) -> Arrays:
            if (pair := pairs.get(eqn)) is None:
                return jaxprs.bind(eqn, operands)
            if eqn is pair.second.eqn:
                return pair.backward(saved[pair.first.eqn], *operands)
            results, saved[eqn] = pair.forward(*operands)
            return results

        if not pairs:
            return closed
        rewritten = _retraced(flat, apply)
        successors = dict(zip(_scans(flat), _scans(rewritten), strict=True))
        self.freed.update({successors[e].params["jaxpr"]: pair.freed for e, pair in pairs.items()})
        return rewritten

    def _pairs(self, closed: ClosedJaxpr, used: Used) -> Iterator[LoopPair]:
        """Each backward scan, with the scan that writes the most of its sequences."""
        scans = [eqn for eqn in used if eqn.primitive.name == "scan" and _can_be_read(eqn)]
        writers = {v: eqn for eqn in scans for v in eqn.outvars[jaxprs.scan_counts(eqn)[1] :]}
        numbers = _numbers(closed)
        for second in (eqn for eqn in scans if self.backward or jaxprs.is_transposed(eqn)):
            xs = jaxprs.scan_parts(second, second.invars)[2]
            counts = collections.Counter(writers[v] for v in xs if v in writers)
            for first, _ in counts.most_common(1):
                if first.params["reverse"] != second.params["reverse"]:
                    others = (eqn.invars for eqn in used if eqn is not second)
                    atoms = itertools.chain(*others, jaxprs.opened(closed)[0].outvars)
                    read = {v for v in atoms if isinstance(v, Var)}
                    forward = Loop(first, Graph()).simplified(Graph())  # its weights may be carries
                    yield LoopPair.of(forward, Loop(second, Graph()), read, numbers)

    def _if_it_gains(self, pair: LoopPair, used: Sequence[bool]) -> LoopPair | None:
        """The pair, if the kernels take its new backward loop, and beat the one that JAX wrote."""
        loops = pair.first, pair.second
        if any(
            not loop.recurrent or not_worth_reading(loop, self.implementation) for loop in loops
        ):
            return None
        try:
            pair = dataclasses.replace(pair, exact=_is_exact(pair.first))
            if (found := _backward_scan(pair, used)) is None:
                return None
            new, new_used = found
            residuals = _sequence_bytes(new)
            pair = dataclasses.replace(pair, freed=_sequence_bytes(pair.second.eqn) - residuals)
            fused = self._replacement(new, new_used, pair.freed)
        except Exception as error:
            if isinstance(error, Obstacle) or any(blame.obstacle_behind(error, v) for v in loops):
                return None  # the loop's own record will say so
            raise
        if fused is None or Holds.KERNEL not in contents.within(fused):
            return None
        if self.implementation == "native" or self.chunk_size:
            return pair
        scan, machine = pair.second.eqn, Machine.default()
        plain = _traced(
            lambda *operands: jaxprs.bind(scan, operands), used, *jaxprs.types_of(scan.invars)
        )
        before = estimate(plain, machine, residuals, pair.freed)
        times = cautious_times(before, estimate(fused, machine, residuals), machine, self.repeated)
        return pair if is_faster(*times, machine, self.repeated) else None

    def _replacement(self, scan: JaxprEqn, used: Sequence[bool], freed: int) -> ClosedJaxpr | None:
        """The replacement of a new backward scan, if it has one."""

        def stay(_: str, operands: Arrays) -> Arrays:
            return jaxprs.bind(scan, operands)

        start = SplitLoop(Loop(scan, Graph()), used, self.implementation, backward=True)
        surroundings = Surroundings(self.repeated, in_a_gradient=True, freed=freed)
        found = replacement(start, jaxprs.bind, stay, self.chunk_size, surroundings)
        return None if isinstance(found, list) else found


def _backward_scan(pair: LoopPair, used: Sequence[bool]) -> tuple[JaxprEqn, Sequence[bool]] | None:
    """The pair's new backward scan and which of its results are used, unless it is dead code."""
    first, second = (jaxprs.types_of(loop.eqn.invars) for loop in (pair.first, pair.second))
    saved = jax.make_jaxpr(lambda *operands: pair.forward(*operands)[1])(*first).out_avals
    live = _used_results(_traced(pair.backward, used, saved, *second))
    return next((item for item in live.items() if item[0].primitive.name == "scan"), None)


def _scans(closed: ClosedJaxpr) -> list[JaxprEqn]:
    eqns = hijax.equations(jaxprs.opened(closed)[0])
    return [eqn for eqn in eqns if eqn.primitive.name == "scan"]


def _sequence_bytes(scan: JaxprEqn) -> int:
    return sum(map(local_bytes, jaxprs.types_of(jaxprs.scan_parts(scan, scan.invars)[2])))


def _traced(function: Callable[..., Arrays], used: Sequence[bool], *types: object) -> ClosedJaxpr:
    return jax.make_jaxpr(lambda *arrays: [*itertools.compress(function(*arrays), used)])(*types)


def _is_exact(forward: Loop) -> bool:
    """Whether the products need true float32. Only the forward step shows it: see `magnitudes`."""
    used = [True] * len(forward.nexts) + [False] * len(forward.ys)
    split = run_passes(SplitLoop(forward, used, "native"))
    launches = (split.launch(stage) for stage in split.stages if stage.reading)
    return any(launch.options["precision"] == lax.Precision.HIGHEST for launch in launches)


def _can_be_read(eqn: JaxprEqn) -> bool:
    is_small = contents.operations(eqn) <= contents.MOST_OPERATIONS
    return Holds.OPEN_SCAN in contents.holds(eqn) and is_small and not jaxprs.has_effects(eqn)


def _is_worth_opening(eqn: JaxprEqn) -> bool:
    """The gradient of a jitted function has each of its two loops in a call of its own."""
    return is_plain_call(eqn) and "prevent_cse" not in eqn.params and _can_be_read(eqn)


def _with_calls_opened(eqn: JaxprEqn, operands: Arrays, _: Sequence[bool]) -> Arrays:
    if not _is_worth_opening(eqn):
        return jaxprs.bind(eqn, operands)
    body = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    return jaxprs.evaluate(body, operands, _with_calls_opened, keep_dead=True)


def _retraced(closed: ClosedJaxpr, apply: jaxprs.Apply) -> ClosedJaxpr:
    def run(*operands: Array) -> list[Array]:
        return jaxprs.evaluate(closed, operands, apply, keep_dead=True)

    return jax.make_jaxpr(run)(*jaxprs.types_of(jaxprs.opened(closed)[0].invars))


def _used_results(closed: ClosedJaxpr) -> Used:
    used: dict[JaxprEqn, Sequence[bool]] = {}

    def note(eqn: JaxprEqn, _: Arrays, wanted: Sequence[bool]) -> Arrays:
        used[eqn] = wanted
        return wanted

    jaxprs.evaluate(closed, jaxprs.opened(closed)[0].invars, note)
    return used


def _numbers(closed: ClosedJaxpr) -> dict[Var, np.generic]:
    """The variables that hold one known number in every element.

    JAX moves those out of a scan that it differentiates, as the 1 and 0 of `where(v > 0, 1, 0)`.
    """
    graph = Graph()
    known: dict[Var, Tensor] = {}
    for eqn in hijax.equations(jaxprs.opened(closed)[0]):
        is_fixed = all(isinstance(v, Literal) or v in known for v in eqn.invars)
        if is_fixed and not eqn.effects and contents.operations(eqn) <= contents.MOST_OPERATIONS:
            inputs = [
                known[v] if isinstance(v, Var) else constant(v.val, *jaxprs.types_of([v]))
                for v in eqn.invars
            ]
            if eqn.primitive.name in CUSTOM:
                results: Sequence[Tensor] = graph.inline(eqn.params["call_jaxpr"], inputs)
            else:
                results = graph.add(eqn, inputs)
            known |= {
                v: t for v, t in zip(eqn.outvars, results, strict=True) if t.number is not None
            }
    return {v: tensor.number for v, tensor in known.items()}
