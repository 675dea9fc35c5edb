"""The passes from a scan to the steps that the kernels run. docs/compiler.md follows one loop.

Each is a pure function from a `SplitLoop` to a new one, and says why it keeps the loop's meaning.
"""

import functools
from collections.abc import Callable

from jaxrnn._fuse import split as cycles
from jaxrnn._fuse import step_passes
from jaxrnn._fuse.recognise import Reading
from jaxrnn._fuse.simplify import SimpleGraph
from jaxrnn._fuse.split import SplitLoop, Stage
from jaxrnn._step.step import Step

Pass = Callable[[SplitLoop], SplitLoop]


def simplify_body(split: SplitLoop) -> SplitLoop:
    """Builds the body again as a `SimpleGraph`, each of whose rewrites gives its own reason."""
    graph = SimpleGraph(unrolls=split.unrolls, to_transpose=split.transposes)
    return split.replace(loop=split.loop.simplified(graph), unrolls=graph.has_unrolled)


def _on_each_step(rewrite: Callable[[Reading], Step]) -> Pass:
    def rewritten(stage: Stage) -> Stage:
        reading = stage.reading
        return stage.replace(reading=reading and reading._replace(step=rewrite(reading)))

    return functools.wraps(rewrite)(lambda s: s.replace(stages=list(map(rewritten, s.stages))))


PASSES: tuple[Pass, ...] = (
    simplify_body,
    cycles.find_cycles,
    cycles.merge_traces,
    cycles.sort_stages,
    cycles.read_cells,
    _on_each_step(step_passes.confine_layers),
    _on_each_step(step_passes.drop_operand_roundings),
    _on_each_step(step_passes.group_gates),
    _on_each_step(step_passes.open_products),
    _on_each_step(step_passes.keep_wide_operand),
    _on_each_step(step_passes.save_sums),
    cycles.check_limits,
)


def run_passes(start: SplitLoop) -> SplitLoop:
    """The loop after all the passes. A backward loop is first tried by `transposition`.

    One that is not linear, as where a rule clips the gradient, is read as a forward loop is.
    """
    if not start.backward:
        return _with_guesses(start)
    if not (transposed := _with_guesses(start.replace(transposes=True))).obstacles:
        return transposed
    direct = _with_guesses(start)
    is_linear = all(stage.tangent for stage in transposed.stages if stage.products)
    return transposed if direct.obstacles and is_linear else direct


def _with_guesses(start: SplitLoop) -> SplitLoop:
    """The loop after all the passes. If that has obstacles, two guesses are taken back in turn.

    A reduction over a short axis is mostly one over gates or cases, but may be one over the units.
    And a trace may not fit into the cell beside it.
    """

    def run(split: SplitLoop) -> SplitLoop:
        return functools.reduce(lambda before, one: one(before), PASSES, split)

    if not (first := run(start)).obstacles:
        return first
    if first.unrolls and not (second := run(start.replace(unrolls=False))).obstacles:
        return second
    return run(start.replace(merges=False)) if len(first.stages) < len(first.cycles) else first
