"""Runs a jaxpr with each recurrent loop in it taken by the kernels, or left with its reason."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jaxrnn._cells.graph import UnsupportedCell
from jaxrnn._core import jaxprs
from jaxrnn._core.explain import Record, tag
from jaxrnn._core.jaxprs import Arrays, Obstacle
from jaxrnn._fuse import containers
from jaxrnn._fuse.graph import Graph
from jaxrnn._fuse.loop import Loop
from jaxrnn._fuse.replacement import replacement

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
    chunk_size: int | None = None
    backward: bool = False  # within a backward pass that JAX has made
    in_rule: bool = False  # of a custom_vjp, where the user cannot move `fuse`
    depth: int = 0
    veto: str | None = None  # why no loop here can be taken
    lenient: bool = False  # a loop that is left is no error, even under "native"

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
        if self.depth > DEEPEST:
            reason = f"it is inside more than {DEEPEST} loops, calls and branches, the limit"
            return self._sealed(eqn, operands, reason)
        if name not in containers.KNOWN:
            return self._sealed(eqn, operands, f"it is inside `{name}`, which fuse does not open")
        if name == "shard_map":
            return containers.shard_map(eqn, operands, self.run)
        if name == "custom_jvp_call":
            in_rule = self.replace(veto="it is in the rule of a custom_jvp, which JAX transposes")
            return containers.custom(eqn, operands, self.run, in_rule.run)
        if name == "custom_vjp_call":
            return containers.custom(eqn, operands, self.run, self.replace(in_rule=True).run)
        return containers.with_bodies(eqn, operands, self._body)

    def _body(self, body: Any) -> Any:
        if not any(map(_holds_a_scan, body.eqns)):
            return body
        key, known = (id(body), self.backward, self.in_rule, self.veto), self.findings.bodies
        if key not in known:  # with the old one, so that its id is not used again
            known[key] = (body, containers.retraced(body, self.run))
        return known[key][1]

    def _sealed(self, eqn: JaxprEqn, operands: Arrays, reason: str) -> Arrays:
        scans = [e for e in jaxprs.nested(eqn) if e.primitive.name == "scan" and not _is_ours(e)]
        floats = [i for i, v in enumerate(eqn.invars) if jaxprs.is_inexact(v.aval)]
        if scans and floats:
            operands = self._noted(
                _Left(reason, jaxprs.source(scans[-1]) or self.source), operands, floats[-1]
            )
        with jax.named_scope(_DONE):
            return jaxprs.bind(eqn, operands)

    def _noted(self, left: _Left, operands: Arrays, at: int, excused: bool = False) -> list[Any]:
        if self.implementation == "native" and not (excused or self.lenient):
            raise left.error()
        return [tag(x, left, None) if i == at else x for i, x in enumerate(operands)]

    def _loop(self, eqn: JaxprEqn, operands: Arrays, used: Sequence[bool]) -> Arrays:
        try:
            loop = Loop(eqn, Graph())
        except Obstacle as obstacle:
            return self._sealed(eqn, operands, str(obstacle))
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
        elif self.backward and self.implementation != "xla" and not self.in_rule:
            reason += "; JAX has already differentiated it, so put fuse inside grad"
            if self.implementation is None:
                self.findings.warn(self.source)
        left = _Left(reason, self.source)
        self.findings.passed_over = left if outer else self.findings.passed_over
        self.findings.decided |= loop.length == 0
        return self._as_written(loop, left, operands, outer or loop.length == 0)

    def _as_written(self, loop: Loop, left: _Left, operands: Arrays, excused: bool) -> Arrays:
        # On an input: under `grad`, nothing may need the loop's result as it was.
        at = loop.first + max(loop.recurrent, key=lambda i: len(loop.cycle(1 << i).products))
        return self._enter(loop.eqn, self._noted(left, operands, at, excused))

    def _stay(self, loop: Loop, reason: str, operands: Arrays) -> Arrays:
        """A `Stay`. The call of `fuse` may be over by now, so nothing is reported to it."""
        detached = self.replace(findings=Findings(lambda source: None), lenient=True)
        with jax.named_scope(_DONE):
            return detached._as_written(loop, _Left(reason, self.source), operands, True)

    def _take(self, loop: Loop, operands: Arrays, used: Sequence[bool]) -> Arrays:
        if self.implementation == "xla" or self.veto:
            raise Obstacle(self.veto or 'implementation="xla"')
        options = {"implementation": self.implementation, "source": self.source}
        # Traced apart first, so that whatever goes wrong leaves nothing behind.
        try:
            stay = functools.partial(self._stay, loop)
            closed = replacement(
                loop, used, self.apply, self.backward, self.chunk_size, options, stay
            )
        except (Obstacle, UnsupportedCell, NotFused):
            raise
        except Exception as error:
            what = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise Obstacle(f"JAX cannot run its parts outside the loop ({what})") from error
        results = iter(jaxpr_as_fun(closed)(*operands))
        return [next(results) if wanted else None for wanted in used]
