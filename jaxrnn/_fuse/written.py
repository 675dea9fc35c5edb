"""Runs a scan that the kernels do not take in chunks of time, so that `chunk_size` still holds."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays
from jaxrnn._dense.chunks import Chunks
from jaxrnn._fuse import containers


def without_gradient(eqn: JaxprEqn, operands: Arrays) -> Arrays:
    """The equation's results, which no `grad` differentiates or saves anything for."""
    stopped = [
        lax.stop_gradient(x) if jaxprs.is_inexact(v.aval) and not _is_ref(v.aval) else x
        for v, x in zip(eqn.invars, operands, strict=True)
    ]
    return jaxprs.bind(eqn, stopped)


def can_be_recomputed(eqn: JaxprEqn) -> bool:
    """Whether a step that is run again, without its prints, gives the same values.

    Keyed random draws do. A ref, a callback that returns something and `lax.rng_uniform` may not.
    """
    if any(inner.primitive.name == "rng_uniform" for inner in jaxprs.nested(eqn)):
        return False
    return not jaxprs.has_effects(_without_prints(eqn.params["jaxpr"]))


def in_chunks(eqn: JaxprEqn, operands: Arrays, size: int) -> Arrays:
    """A scan that `can_be_recomputed`, whose gradient keeps one carry for every `size` steps.

    Each step does the same operations on the same values. A print must happen once and in order,
    but the gradient runs each chunk again. So a loop that prints is run twice: whole and with no
    gradient for its prints, and in chunks without them for its results.
    """
    body = eqn.params["jaxpr"]
    if jaxprs.has_effects(body):
        with jax.named_scope(jaxprs.REPEAT):
            without_gradient(eqn, operands)
        body = _without_prints(body)

    def run(
        consts: Arrays, carries: Arrays, xs: Arrays, _: Array, steps: int
    ) -> tuple[Arrays, Arrays]:
        shorter = eqn.replace(params={**eqn.params, "jaxpr": body, "length": steps})
        results = list(jaxprs.bind(shorter, [*consts, *carries, *xs]))
        return results[: len(carries)], results[len(carries) :]

    chunks = Chunks(eqn.params["length"], 0, eqn.params["reverse"], size, None)
    finals, ys = chunks.run(run, *jaxprs.scan_parts(eqn, list(map(jnp.asarray, operands))))
    return list(map(jaxprs.conform, [*finals, *ys], jaxprs.types_of(eqn.outvars)))


def _is_ref(aval: object) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def _without_prints(outermost: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr without the effects that only report: those that have no result and use no ref."""

    @functools.cache
    def silent(body: ClosedJaxpr) -> ClosedJaxpr:
        if not jaxprs.has_effects(body):
            return body
        return containers.retraced(body, functools.partial(jaxprs.evaluate, apply=apply))

    def apply(eqn: JaxprEqn, operands: Arrays, used: Sequence[bool]) -> Arrays:
        if not eqn.outvars and not any(_is_ref(v.aval) for v in eqn.invars):
            return []
        if eqn.primitive.name in containers.BODIES:
            eqn = containers.replace_bodies(eqn, silent)
        return jaxprs.bind(eqn, operands)

    return silent(outermost)
