"""Carries that only add up, as in `t += dt`.

Where a step compares such a clock with a threshold, a last bit can move an event by a whole step,
so the clock must have the bits that XLA gives it. XLA does more than add: on some devices it fuses
a multiplication into the addition, and in some versions it folds `(t + a) + b` and turns `x / 3`
into `x * (1 / 3)`. A clock of those kinds stays in a small scan of XLA's.
"""

from collections.abc import Iterable

from jaxrnn._core.jaxprs import Obstacle, is_inexact
from jaxrnn._fuse.graph import LAYOUTS, REDUCTIONS, Node
from jaxrnn._fuse.layouts import is_layout
from jaxrnn._fuse.loop import Cycle
from jaxrnn._step.operations import of_primitive


def is_clock(cycle: Cycle) -> bool:
    """Whether the cycle only adds, subtracts, casts and moves its carries, as `t += dt` does."""
    ops = (of_primitive(node.name) for node in cycle.nodes if not is_layout(node))
    return all(op and op.linear == "all" and not op.selects for op in ops)


def last_factors(cycle: Cycle) -> list[Node]:
    """The multiplications and divisions that give what each step adds."""
    added = (v for node in cycle.nodes for v in node.inputs if not v.carries & cycle.carries)
    makers = (v.node for v in added if v.node and v.varying and v.maker in ("div", "mul"))
    return list(dict.fromkeys(makers))


def may_jump(node: Node) -> bool:
    """Whether a last bit of an input can change its result by far more, as in a comparison."""
    op = of_primitive(node.name)
    is_continuous = not op.jumps if op else node.name in (*REDUCTIONS, *LAYOUTS, "dot_general")
    return not (is_continuous and is_inexact(node.outputs[0].aval))


def needs_xla(cycle: Cycle, body: Iterable[Node]) -> list[Obstacle]:
    """An obstacle if the cycle is a clock whose exact bits only XLA's own scan can give.

    Example: XLA may compute `t + 0.1 * x` with one rounding or with two. If the body then tests
    `t < 1`, the other choice would move that event by a whole step.
    """

    def adds_a_number(node: Node | None) -> bool:
        is_sum = node and node.name in ("add", "sub") and node in cycle.nodes
        return bool(node and is_sum and any(v.number is not None for v in node.inputs))

    folds = any(adds_a_number(n) and adds_a_number(v.node) for n in cycle.nodes for v in n.inputs)
    reached = (node for node in body if any(v.carries & cycle.carries for v in node.inputs))
    if not (is_clock(cycle) and (folds or last_factors(cycle)) and any(map(may_jump, reached))):
        return []
    why = f"a sum{cycle.nodes[0].where} times an event, and XLA may round it in its own way"
    return [Obstacle(f"{why}; compute what each step adds before the loop")]
