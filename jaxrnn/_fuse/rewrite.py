"""Runs a jaxpr with each recurrent loop in it taken by the kernels, or left with its reason."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxrnn._cells.graph import UnsupportedCell
from jaxrnn._core.explain import Record, tag
from jaxrnn._fuse import containers, jaxprs, memory
from jaxrnn._fuse.graph import Graph
from jaxrnn._fuse.jaxprs import Arrays, Obstacle
from jaxrnn._fuse.loop import Loop
from jaxrnn._fuse.simplify import SimpleGraph
from jaxrnn._fuse.split import Split

MOST_OPERATIONS = 5000  # in a loop's body
DEEPEST = 32  # loops, calls and branches around a loop
_DONE = "jaxrnn.fuse"  # the name of all that has been decided, for an outer `fuse` to pass over


class NotFused(ValueError):
    """implementation="native" cannot be met."""


@dataclasses.dataclass(frozen=True)
class _Left:
    """The note on a loop that stays as written."""

    reason: str
    source: str | None

    def __call__(self, _: Any) -> Record:
        return Record("scan", "xla", "as written", self.reason, 0, 0, source=self.source)

    def error(self) -> NotFused:
        return NotFused(
            f'fuse: implementation="native" cannot take the loop at {self.source}: {self.reason}. '
            "implementation=None leaves such a loop as written."
        )


@dataclasses.dataclass
class Findings:
    """What one call of a fused function has met."""

    warn: Callable[[str | None], None]  # of a differentiated loop that is left
    decided: bool = False  # a loop was taken, or an inner `fuse` has seen to one
    passed_over: _Left | None = None  # a loop that only holds others
    bodies: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def require_a_loop(self) -> None:
        if self.decided:
            return
        if self.passed_over:
            raise self.passed_over.error()
        raise NotFused(
            'fuse: implementation="native" found no recurrent loop: a scan whose floating-point '
            "carry depends on itself. A Python loop or a while_loop is not one."
        )


def _is_done(eqn: JaxprEqn) -> bool:
    return _DONE in str(eqn.source_info.name_stack)


def _is_ours(eqn: JaxprEqn) -> bool:
    """Whether a `fuse` or one of our layers made it: each puts its loops in such a scope."""
    return "jaxrnn." in str(eqn.source_info.name_stack)


def _holds_a_scan(eqn: JaxprEqn) -> bool:
    return any(inner.primitive.name == "scan" for inner in jaxprs.nested(eqn))


@dataclasses.dataclass(frozen=True)
class Rewriter:
    implementation: str | None
    findings: Findings
    source: str | None  # the user's nearest line
    backward: bool = False  # within a backward pass that JAX has made
    depth: int = 0
    veto: str | None = None  # why no loop here can be taken

    replace = dataclasses.replace

    def run(self, jaxpr: Any, operands: Arrays) -> list[Any]:
        return jaxprs.evaluate(jaxpr, operands, self.apply)

    def apply(self, eqn: JaxprEqn, operands: Arrays, used: Sequence[bool] | None = None) -> Arrays:
        if self.implementation == "native" and not self.findings.decided:
            self.findings.decided = any(map(_is_done, jaxprs.nested(eqn)))
        if not _holds_a_scan(eqn) or _is_ours(eqn):
            return jaxprs.bind(eqn, operands)
        inner = self.replace(
            source=jaxprs.source(eqn) or self.source,
            backward=self.backward or jaxprs.is_transposed(eqn),
            depth=self.depth + 1,
        )
        if eqn.primitive.name != "scan" or self.depth >= DEEPEST:
            return inner._enter(eqn, operands)
        return inner._loop(eqn, operands, used or [True] * len(eqn.outvars))

    def _enter(self, eqn: JaxprEqn, operands: Arrays) -> Arrays:
        """The equation as it is, but for the loops within it."""
        name = eqn.primitive.name
        if self.depth > DEEPEST or name not in containers.KNOWN:
            return self._sealed(eqn, operands)
        if name == "shard_map":
            return containers.shard_map(eqn, operands, self.run)
        if name in ("custom_jvp_call", "custom_vjp_call"):
            in_jvp = self.replace(
                veto="it is in the rule of a custom_jvp, which JAX must transpose"
            )
            return containers.custom(eqn, operands, self.run, in_jvp.run)
        return containers.with_bodies(eqn, operands, self._body)

    def _body(self, body: Any) -> Any:
        if not any(map(_holds_a_scan, body.eqns)):
            return body
        key, known = (id(body), self.backward, self.veto), self.findings.bodies
        if key not in known:  # with the old one, so that its id is not used again
            known[key] = (body, containers.retraced(body, self.run))
        return known[key][1]

    def _sealed(self, eqn: JaxprEqn, operands: Arrays) -> Arrays:
        reason = f"it is inside `{eqn.primitive.name}`, which fuse does not open"
        if self.depth > DEEPEST:
            reason = (
                f"it is inside more than {DEEPEST} loops, calls and branches, which is the limit"
            )
        scans = [e for e in jaxprs.nested(eqn) if e.primitive.name == "scan" and not _is_ours(e)]
        floats = [i for i, v in enumerate(eqn.invars) if jaxprs.is_inexact(v.aval)]
        if scans and floats:
            operands = self._noted(
                _Left(reason, jaxprs.source(scans[-1]) or self.source), operands, floats[-1]
            )
        with jax.named_scope(_DONE):
            return jaxprs.bind(eqn, operands)

    def _noted(self, left: _Left, operands: Arrays, at: int, excused: bool = False) -> list[Any]:
        if self.implementation == "native" and not excused:
            raise left.error()
        return [tag(x, left, None) if i == at else x for i, x in enumerate(operands)]

    def _loop(self, eqn: JaxprEqn, operands: Arrays, used: Sequence[bool]) -> Arrays:
        try:
            loop = Loop(eqn, Graph())
        except Obstacle:
            return self._sealed(eqn, operands)
        if not loop.recurrent or loop.trains():
            return self._enter(eqn, operands)
        with jax.named_scope(_DONE):
            try:
                results = self._take(loop, operands, used)
            except (Obstacle, UnsupportedCell) as obstacle:
                return self._leave(loop, operands, str(obstacle))
        self.findings.decided = True
        return results

    def _leave(self, loop: Loop, operands: Arrays, reason: str) -> Arrays:
        outer = loop.holds_a_loop()
        if outer and self.implementation != "xla":
            reason = "the carry passes through another loop, which is fused or left on its own"
        elif self.backward and self.implementation != "xla":
            reason += "; JAX has already differentiated it, so put fuse inside grad"
            if self.implementation is None:
                self.findings.warn(self.source)
        left = _Left(reason, self.source)
        self.findings.passed_over = left if outer else self.findings.passed_over
        self.findings.decided |= loop.length == 0
        # On an input: under `grad`, nothing may need the loop's result as it was.
        at = loop.first + max(loop.recurrent, key=lambda i: len(loop.cycle(1 << i).products))
        return self._enter(loop.eqn, self._noted(left, operands, at, outer or loop.length == 0))

    def _refuse_early(self, loop: Loop) -> None:
        if self.implementation == "xla":
            raise Obstacle('implementation="xla"')
        if self.veto:
            raise Obstacle(self.veto)
        if loop.length == 0 or not all(loop.carries[i].aval.size != 0 for i in loop.recurrent):
            raise Obstacle("it has no steps" if loop.length == 0 else "its carry is empty")
        if loop.length == 1 and self.implementation is None:
            raise Obstacle("it has one step, which a kernel would not speed up")
        if jaxprs.has_effects(loop.eqn.params["jaxpr"]):
            raise Obstacle("it has effects (a print, a callback or a ref), which keep their order")
        if loop.graph.size > MOST_OPERATIONS:
            raise Obstacle(
                f"its body has {loop.graph.size} operations, and the limit is {MOST_OPERATIONS}"
            )

    def _take(self, loop: Loop, operands: Arrays, used: Sequence[bool]) -> Arrays:
        self._refuse_early(loop)
        # Traced apart first, so that whatever goes wrong leaves nothing behind.
        try:
            closed = self._replacement(loop.simplified(SimpleGraph()), used)
        except (Obstacle, UnsupportedCell, NotFused):
            raise
        except Exception as error:
            what = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise Obstacle(f"JAX cannot run its parts outside the loop ({what})") from error
        results = iter(jax.extend.core.jaxpr_as_fun(closed)(*operands))
        return [next(results) if wanted else None for wanted in used]

    def _replacement(self, loop: Loop, used: Sequence[bool]) -> Any:
        options = {"implementation": self.implementation, "source": self.source}
        try:
            return self._bounded(Split(loop, used, True, **options), used)
        except (Obstacle, UnsupportedCell):
            return self._bounded(Split(loop, used, False, **options), used)

    def _bounded(self, split: Split, used: Sequence[bool]) -> Any:
        """The jaxpr that stands for the loop, in chunks of time if it would take too much memory."""
        loop, eqn = split.loop, split.loop.eqn
        if self.backward and any(len(launch.operands) > 1 for launch in split.launches.values()):
            raise Obstacle("its product has several operands")
        avals = [v.aval for v in eqn.invars]
        wanted = [v.aval for v, keep in zip(eqn.outvars, used, strict=True) if keep]
        end = loop.first + len(loop.carries)

        def whole(steps: int, *operands: Any) -> list[Any]:
            run: memory.Run = functools.partial(split, self.apply, operands[: loop.first])
            if loop.graph.recomputes:
                run = jax.checkpoint(run, static_argnums=2)
            if steps != loop.length:
                run = memory.in_chunks(run, steps, loop.reverse)
            finals, ys = run(operands[loop.first : end], operands[end:], loop.length)
            results = [*(final for final, keep in zip(finals, used, strict=False) if keep), *ys]
            return list(map(jaxprs.conform, results, wanted))

        closed = jax.make_jaxpr(functools.partial(whole, loop.length))(*avals)
        needed, own = memory.peak(closed), memory.count_bytes([*avals, *wanted])
        steps = memory.steps_at_once(loop.length, needed, own)
        return (
            closed
            if steps == loop.length
            else jax.make_jaxpr(functools.partial(whole, steps))(*avals)
        )
