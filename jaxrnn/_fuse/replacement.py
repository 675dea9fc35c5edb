"""The jaxpr that stands for a loop."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxrnn._cells.graph import UnsupportedCell
from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Bind, Obstacle, Stay
from jaxrnn._fuse import memory
from jaxrnn._fuse.loop import Loop
from jaxrnn._fuse.simplify import SimpleGraph
from jaxrnn._fuse.split import Split
from jaxrnn._recurrence.chunks import Chunks

MOST_OPERATIONS = 5000  # in a loop's body


def _check(loop: Loop, implementation: str | None) -> None:
    shapes = (getattr(v.aval, "shape", ()) for v in (*loop.eqn.invars, *loop.eqn.outvars))
    if any(jax.export.is_symbolic_dim(n) for shape in (*shapes, [loop.length]) for n in shape):
        raise Obstacle("its shapes are symbolic")
    if loop.length == 0:
        raise Obstacle("it has no steps")
    if any(loop.carries[i].aval.size == 0 for i in loop.recurrent):
        raise Obstacle("its carry is empty")
    if loop.length == 1 and implementation is None:
        raise Obstacle("it has one step, which a kernel would not speed up")
    if jaxprs.has_effects(loop.eqn.params["jaxpr"]):
        raise Obstacle("it has effects (a print, a callback or a ref), which keep their order")
    if (size := loop.graph.size) > MOST_OPERATIONS:
        raise Obstacle(f"its body has {size} operations, and the limit is {MOST_OPERATIONS}")


def replacement(
    loop: Loop,
    used: Sequence[bool],
    bind: Bind,
    backward: bool,
    chunk_size: int | None,
    options: dict[str, Any],
    stay: Stay,
) -> Any:
    """From the scan's operands to its `used` results. `bind` runs what moves out of the loop."""
    _check(loop, options["implementation"])

    def attempt(loop: Loop, join: bool) -> Any:
        split = Split(loop, used, join, **options)
        # A backward loop has an operand for each gate, and that many products in turn do not pay.
        if backward and any(len(launch.products) > 1 for launch in split.launches.values()):
            raise Obstacle("its product has several operands")
        return _bounded(split, used, bind, chunk_size)

    # A reduction over a short axis is mostly one over gates or cases, but may be one over units.
    unrolled = loop.simplified(graph := SimpleGraph(unrolls=True))
    try:
        return attempt(unrolled, join=True)
    except (Obstacle, UnsupportedCell):
        if graph.unrolled:
            with contextlib.suppress(Obstacle, UnsupportedCell):
                return attempt(loop.simplified(SimpleGraph(unrolls=False)), join=True)
        return attempt(unrolled, join=False)


def _bounded(split: Split, used: Sequence[bool], bind: Bind, chunk_size: int | None) -> Any:
    """In chunks of time, if asked, or if all the steps at once would take too much memory."""
    loop = split.loop
    avals: list[Any] = [v.aval for v in loop.eqn.invars]
    wanted = [v.aval for v, keep in zip(loop.eqn.outvars, used, strict=True) if keep]
    end = loop.first + len(loop.carries)

    @functools.cache
    def traced(steps: int) -> Any:
        def part(*operands: Any) -> Any:
            run: Any = functools.partial(split, bind, operands[: loop.first])
            if loop.graph.recomputes:
                run = jax.checkpoint(run, static_argnums=2)
            return run(operands[loop.first : end], operands[end:], steps)

        xs = [aval.update(shape=(steps, *aval.shape[1:])) for aval in avals[end:]]
        return jax.make_jaxpr(part)(*avals[:end], *xs)

    def run(consts: Any, carries: Any, xs: Any, _: Any, steps: int) -> Any:
        results = jaxpr_as_fun(traced(steps))(*consts, *carries, *xs)
        return results[: len(carries)], results[len(carries) :]

    needed = memory.peak(traced(loop.length))
    longest = memory.steps_at_once(loop.length, needed, memory.count_bytes([*avals, *wanted]))
    chunks = Chunks(
        loop.length,
        0,
        loop.reverse,
        chunk_size,
        needed // loop.length,
        longest,
        len(split.launches),
    )

    def whole(*operands: Any) -> list[Any]:
        consts, carries, xs = operands[: loop.first], operands[loop.first : end], operands[end:]
        finals, ys = chunks.run(run, consts, list(carries), xs)
        results = [*(final for final, keep in zip(finals, used, strict=False) if keep), *ys]
        return list(map(jaxprs.conform, results, wanted))

    return jax.make_jaxpr(whole)(*avals)
