"""Carries that only add up, as in `t += dt`.

Where a step compares such a clock with a threshold, a last bit can move an event by a whole step,
so the clock must have the bits that XLA gives it. XLA does more than add: on some devices it fuses
a multiplication into the addition, and in some versions it folds `(t + a) + b` and turns `x / 3`
into `x * (1 / 3)`. A clock of those kinds stays in a small scan of XLA's.
"""

from collections.abc import Iterable

from jaxrnn._core.jaxprs import is_inexact
from jaxrnn._fuse import layouts
from jaxrnn._fuse.graph import Node
from jaxrnn._fuse.loop import Cycle
from jaxrnn._fuse.terms import ELEMENTWISE, REDUCTIONS

_JUMPS = {"ceil", "floor", "reduce_precision", "rem", "round", "sign"}
_CONTINUOUS = {*ELEMENTWISE, *REDUCTIONS, *layouts.NAMES, "dot_general"} - _JUMPS


def is_clock(cycle: Cycle) -> bool:
    plain = ("add", "convert_element_type", "sub")
    return all(node.name in plain or layouts.is_layout(node) for node in cycle.nodes)


def last_factors(cycle: Cycle) -> list[Node]:
    """The multiplications and divisions that give what each step adds."""
    added = (v for node in cycle.nodes for v in node.inputs if not v.carries & cycle.carries)
    makers = (v.node for v in added if v.node and v.varying and v.maker in ("div", "mul"))
    return list(dict.fromkeys(makers))


def _times_events(cycle: Cycle, step: Iterable[Node]) -> bool:
    """Whether it reaches an operation that may jump. A running loss does not."""
    return any(
        node.name not in _CONTINUOUS or not is_inexact(node.outputs[0].aval)
        for node in step
        if any(v.carries & cycle.carries for v in node.inputs)
    )


def needs_xla(cycle: Cycle, step: Iterable[Node]) -> bool:
    """Whether it is a clock whose bits matter to the `step`, and only a scan of XLA's has them."""

    def adds_a_number(node: Node | None) -> bool:
        is_sum = node and node.name in ("add", "sub") and node in cycle.nodes
        return bool(node and is_sum and any(v.number is not None for v in node.inputs))

    folds = any(
        adds_a_number(n) and any(adds_a_number(v.node) for v in n.inputs) for n in cycle.nodes
    )
    return is_clock(cycle) and bool(folds or last_factors(cycle)) and _times_events(cycle, step)
