"""Outside `jit`, compiles each loop once for its program and shapes.

The function is still traced at every call, and what is not a loop runs an operation at a time, as
it would without `fuse`. Each equation that holds a loop is looked up by its `Fingerprint`. The
cache gives its rewritten form as a `jit` equation, always the same object, so JAX's own caches find
the executable, and those of its derivatives and its mapped forms.
"""

import collections
import contextvars
import dataclasses
import functools
import threading
import weakref
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jaxrnn._core import jaxprs
from jaxrnn._core.explain import tag
from jaxrnn._core.fingerprint import Fingerprint, Key, NoFingerprint
from jaxrnn._core.jaxprs import Arrays
from jaxrnn._fuse import contents
from jaxrnn._fuse.contents import Holds
from jaxrnn._fuse.findings import Cause, Findings
from jaxrnn._fuse.pairing import may_hold_a_pair
from jaxrnn._fuse.rewrite import Rewriter

MOST_PROGRAMS = 128  # past it, the one that was used longest ago goes

# True while a `fuse` outside `jit` traces its function. An inner `fuse` then uses the cache too, or
# the outer one would meet a new program at every call.
in_eager_call = contextvars.ContextVar("in_eager_call", default=False)


def is_eager() -> bool:
    """Whether operations run as they are bound, perhaps under `grad` or `vmap`, but not `jit`."""
    return in_eager_call.get() or not isinstance(tag(np.float32(0), None, None), jax.core.Tracer)


@dataclasses.dataclass
class _Program:
    eqn: JaxprEqn  # as it was first met
    key: Key
    rewritten: ClosedJaxpr  # from the operands to the results that are used
    findings: Findings
    lines: Hashable  # the user's, which the findings name


_programs: collections.OrderedDict[Hashable, _Program] = collections.OrderedDict()
_lock = threading.RLock()  # a finaliser may run in a thread that holds it


def run(rewriter: Rewriter, owner: object, jaxpr: ClosedJaxpr, operands: Arrays) -> list[Array]:
    """As `rewriter.run`. A program that holds the user's data is forgotten when `owner` is."""
    if may_hold_a_pair(jaxpr):  # the two loops of a gradient are rewritten together, in one call
        body, consts = jaxprs.opened(jaxpr)
        call = jax.jit(lambda consts, operands: jax.core.eval_jaxpr(body, consts, *operands))
        jaxpr, operands = jax.make_jaxpr(call)(consts, operands), [*consts, *operands]
    apply = functools.partial(_apply, rewriter, owner)
    return jaxprs.evaluate(jaxpr, operands, apply, keep_dead=False)


def _apply(
    rewriter: Rewriter, owner: object, eqn: JaxprEqn, operands: Arrays, used: Sequence[bool]
) -> Arrays:
    holds = contents.holds(eqn)
    compiles_anew = Holds.CONTROL_FLOW in holds and eqn.primitive.name != "jit"
    if not (compiles_anew or holds & Holds.OPEN_LOOP):
        return rewriter.apply(eqn, operands, used)
    is_transformed = any(isinstance(x, jax.core.Tracer) for x in operands)
    program = _program(rewriter, owner, eqn, used, is_transformed)
    rewriter.findings.merge(program.findings)
    results = iter(jaxpr_as_fun(program.rewritten)(*operands))
    return [next(results) if wanted else None for wanted in used]


def _rewrite(
    rewriter: Rewriter, eqn: JaxprEqn, used: Sequence[bool]
) -> tuple[ClosedJaxpr, Findings]:
    findings = Findings(rewriter.implementation, rewriter.findings.warn)
    own = rewriter.replace(findings=findings, bodies={})

    def fused(*operands: Array) -> list[Array]:
        results = own.apply(eqn, operands, used)
        return [result for result, wanted in zip(results, used, strict=True) if wanted]

    # A `jit` must stay outermost, or it would lose its donations and its compiler options.
    function = fused if eqn.primitive.name == "jit" else jax.jit(fused)
    return jax.make_jaxpr(function)(*(v.aval for v in eqn.invars)), findings


def _lines(rewriter: Rewriter, eqn: JaxprEqn, findings: Findings) -> Hashable:
    if all(left.cause in (Cause.EXPECTED, Cause.SPEED) for left in findings.left):
        return None  # nothing will be said, so it is not worth reading them
    return rewriter.source, *map(jaxprs.source, jaxprs.nested(eqn))


def _program(
    rewriter: Rewriter, owner: object, eqn: JaxprEqn, used: Sequence[bool], is_transformed: bool
) -> _Program:
    try:
        fingerprint = Fingerprint(eqn, is_transformed)
        settings = rewriter.implementation, rewriter.chunk_size, *jax.config.values.values()
        key = Key(fingerprint.key, tuple(used), *settings)
    except NoFingerprint:
        return _Program(eqn, Key(), *_rewrite(rewriter, eqn, used), None)
    with _lock:
        if program := _programs.pop(key, None):
            _programs[key] = program
    # JAX calls the rules of the equation that was met first, whose closures may have changed since.
    if program and (not (is_transformed and fingerprint.has_rules) or _is_unchanged(program)):
        if program.lines != (lines := _lines(rewriter, eqn, program.findings)):
            program.findings, program.lines = _rewrite(rewriter, eqn, used)[1], lines
        return program
    rewritten, findings = _rewrite(rewriter, eqn, used)
    program = _Program(eqn, fingerprint.key, rewritten, findings, _lines(rewriter, eqn, findings))
    if not any(left.cause is Cause.BUG for left in findings.left):
        _remember(key, program, owner if fingerprint.has_data else None)
    return program


def _is_unchanged(program: _Program) -> bool:
    try:
        return Fingerprint(program.eqn, may_be_differentiated=True).key == program.key
    except NoFingerprint:
        return False


def _remember(key: Key, program: _Program, owner: object) -> None:
    if owner is not None:
        try:
            weakref.finalize(owner, _forget, weakref.ref(key))
        except TypeError:  # there is no telling when it goes
            return
    with _lock:
        _programs.pop(key, None)
        _programs[key] = program
        while len(_programs) > MOST_PROGRAMS:
            _programs.popitem(last=False)


def _forget(key: weakref.ref[Key]) -> None:
    with _lock:
        _programs.pop(key(), None)
