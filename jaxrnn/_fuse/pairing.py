"""Finds the two scans that JAX has made of one, and lets them trade fewer `residuals`.

A pair is known by its data flow: a scan in a backward pass reads sequences that a scan in the other
direction has written. It is rewritten only if the kernels will then take the backward loop.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxrnn._core import hijax, jaxprs
from jaxrnn._core.jaxprs import Arrays, Obstacle
from jaxrnn._core.sharding import mixing_freely
from jaxrnn._cost.estimate import estimate
from jaxrnn._cost.rates import Machine
from jaxrnn._fuse import blame, contents
from jaxrnn._fuse.choice import cautious_times, is_faster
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
            if pairs.keys().isdisjoint(scans) and self._gains(pair, used[pair.second.eqn]):
                pairs |= dict.fromkeys(scans, dataclasses.replace(pair, exact=_is_exact(pair)))
        saved: dict[JaxprEqn, Arrays] = {}

        def apply(eqn: JaxprEqn, operands: Arrays, _: Sequence[bool]) -> Arrays:
            if (pair := pairs.get(eqn)) is None:
                return jaxprs.bind(eqn, operands)
            if eqn is pair.second.eqn:
                return pair.backward(saved[pair.first.eqn], *operands)
            results, saved[eqn] = pair.forward(*operands)
            return results

        return _retraced(flat, apply) if pairs else closed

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
                    yield LoopPair.of(Loop(first, Graph()), Loop(second, Graph()), read, numbers)

    def _gains(self, pair: LoopPair, used: Sequence[bool]) -> bool:
        """Whether the kernels take the new backward loop, and beat the one that JAX wrote."""
        for loop in (pair.first, pair.second):
            if not loop.recurrent or not_worth_reading(loop, self.implementation):
                return False
        types = jaxprs.types_of(pair.second.eqn.invars)
        saved = _traced_forward(pair).out_avals[len(pair.first.eqn.outvars) :]
        new = jax.make_jaxpr(lambda *a: [*itertools.compress(pair.backward(*a), used)])(
            saved, *types
        )
        if not (start := _start(new, self.implementation)):
            return False
        scan, machine = start.loop.eqn, Machine.default()

        def stay(_: str, operands: Arrays) -> Arrays:
            return jaxprs.bind(scan, operands)

        start = start.replace(backward=True)
        try:
            fused = replacement(start, jaxprs.bind, stay, self.chunk_size, self.repeated)
        except Exception as error:
            if isinstance(error, Obstacle) or blame.obstacle_behind(error, start.loop):
                return False  # the loop's own record will say so
            raise
        if isinstance(fused, list) or Holds.KERNEL not in contents.within(fused):
            return False
        if self.implementation == "native" or self.chunk_size:
            return True
        old = jax.make_jaxpr(
            lambda *a: [*itertools.compress(jaxprs.bind(pair.second.eqn, a), used)]
        )
        times = cautious_times(estimate(old(*types), machine), estimate(fused, machine), machine)
        return is_faster(*times, machine, self.repeated)


def _traced_forward(pair: LoopPair) -> ClosedJaxpr:
    return jax.make_jaxpr(pair.forward)(*jaxprs.types_of(pair.first.eqn.invars))


def _start(closed: ClosedJaxpr, implementation: str | None) -> SplitLoop | None:
    """The one scan of a jaxpr, ready for the passes. None if nothing uses it."""
    scans = (item for item in _used_results(closed).items() if item[0].primitive.name == "scan")
    return next((SplitLoop(Loop(eqn, Graph()), used, implementation) for eqn, used in scans), None)


def _is_exact(pair: LoopPair) -> bool:
    """Whether the products need true float32. Only the forward step shows it: see `magnitudes`."""
    loop = pair.first
    used = [True] * len(loop.nexts) + [False] * len(loop.ys)
    split = run_passes(SplitLoop(loop, used, "native"))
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
