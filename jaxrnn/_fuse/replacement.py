"""The jaxpr that stands for a loop."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Bind, Obstacle, Slower, Stay
from jaxrnn._fuse.choice import Choice
from jaxrnn._fuse.fused_loop import FusedLoop
from jaxrnn._fuse.loop import Loop
from jaxrnn._fuse.simplify import SimpleGraph
from jaxrnn._fuse.split import Split
from jaxrnn._step.step import UnsupportedStep

MOST_OPERATIONS = 5000  # in a loop's body


def _check(loop: Loop, implementation: str | None) -> None:
    shapes = (getattr(v.aval, "shape", ()) for v in (*loop.eqn.invars, *loop.eqn.outvars))
    if any(jax.export.is_symbolic_dim(n) for shape in (*shapes, [loop.length]) for n in shape):
        raise Obstacle("its shapes are symbolic")
    if loop.length == 0:
        raise Obstacle("it has no steps")
    if any(loop.carries[i].aval.size == 0 for i in loop.recurrent):
        raise Slower("its carry is empty")
    if loop.length == 1 and implementation is None:
        raise Slower("it has one step, which a kernel would not speed up")
    if jaxprs.has_effects(loop.eqn.params["jaxpr"]):
        raise Obstacle("it has effects (a print, a callback or a ref), which keep their order")


def replacement(
    loop: Loop,
    used: Sequence[bool],
    bind: Bind,
    backward: bool,
    chunk_size: int | None,
    options: dict[str, Any],
    stay: Stay,
    repeated: bool = False,
) -> ClosedJaxpr:
    """From the scan's operands to its `used` results.

    `bind` runs what moves out of the loop, and `stay` runs the loop as written, where the estimate
    says so. `repeated` says that the loop is in the body of another.
    """
    _check(loop, options["implementation"])

    def attempt(loop: Loop, join: bool) -> ClosedJaxpr:
        split = Split(loop, used, join, **options)
        # A backward loop has an operand for each gate, and that many products in turn do not pay.
        if backward and any(len(launch.products) > 1 for launch in split.launches.values()):
            raise Obstacle("its product has several operands")
        fused = FusedLoop(split, used, bind, chunk_size)
        forced = options["implementation"] == "native" or chunk_size is not None
        return Choice(fused, stay, forced, repeated).traced()

    # A reduction over a short axis is mostly one over gates or cases, but may be one over units.
    unrolled = loop.simplified(graph := SimpleGraph(unrolls=True))
    try:
        return attempt(unrolled, join=True)
    except (Obstacle, UnsupportedStep):
        if graph.unrolled:
            with contextlib.suppress(Obstacle, UnsupportedStep):
                return attempt(loop.simplified(SimpleGraph(unrolls=False)), join=True)
        return attempt(unrolled, join=False)
