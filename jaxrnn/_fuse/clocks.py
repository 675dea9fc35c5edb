"""Carries that only add up, as in `t += dt`.

A step compares such a clock with thresholds, so a last bit can move an event by a whole step. It
must have the bits that XLA gives it. XLA does more than add: it fuses a multiplication into the
addition, and in some versions folds `(t + a) + b` and turns `x / 3` into `x * (1 / 3)`.
"""

from collections.abc import Mapping

from jaxrnn._fuse import layouts, terms
from jaxrnn._fuse.graph import Node
from jaxrnn._fuse.loop import Cycle
from jaxrnn._fuse.terms import Term


def is_clock(cycle: Cycle) -> bool:
    plain = ("add", "convert_element_type", "sub")
    return all(node.name in plain or layouts.is_layout(node) for node in cycle.nodes)


def last_factors(cycle: Cycle) -> list[Node]:
    """The multiplications and divisions that give what each step adds."""
    added = (v for node in cycle.nodes for v in node.inputs if not v.carries & cycle.carries)
    makers = (v.node for v in added if v.node and v.varying and v.maker in ("div", "mul"))
    return list(dict.fromkeys(makers))


def depends_on_xla(cycle: Cycle) -> bool:
    """Whether XLA may rewrite its constants, so that only a scan of XLA's has the same bits."""

    def adds_a_number(node: Node | None) -> bool:
        is_sum = node and node.name in ("add", "sub") and node in cycle.nodes
        return bool(node and is_sum and any(v.number is not None for v in node.inputs))

    folds = any(
        adds_a_number(n) and any(adds_a_number(v.node) for v in n.inputs) for n in cycle.nodes
    )
    return folds or any(
        n.name == "div" and n.inputs[1].number is not None for n in last_factors(cycle)
    )


def fuse_multiplications(states: Mapping[Term, Term]) -> None:
    """Rewrites each `t + a * b` in the states' next values so that every kernel rounds it once.

    A GPU's kernel would form `a * b` ahead of the step, since no state is in it. So b becomes
    `where(isnan(t), t, b)`, which has the same sum.
    """
    for total in terms.in_order(states.values()):
        for k, term in enumerate(total.args if total.op in ("add", "sub") else ()):
            if term.op == "mul":
                (a, b), t = term.args, total.args[1 - k]
                late = Term("mul", (a, Term("select_n", (Term("ne", (t, t)), b, t))))
                total.args = (t, late) if k else (late, t)
