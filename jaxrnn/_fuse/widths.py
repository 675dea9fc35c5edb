"""Lets layers of several widths share the units of the widest.

Past a layer's own units its values mean nothing, and may be NaN. The kernels keep those out of the
products. Here they are kept out of reductions, and out of the gradient of all that a row shares.
"""

from collections.abc import Sequence

from jaxrnn._fuse import terms
from jaxrnn._fuse.terms import Term


def confine(roots: Sequence[Term], widest: int) -> Term | None:
    """Rewrites each "within" term. Returns the leaf for a unit's index, if that is needed."""
    unit = None
    for term in terms.in_order(roots):
        if term.op != "within":
            continue
        (x,), outside, width = term.args, term.data, term.layer.hidden
        term.op, term.data = "same", None
        if width < widest:
            unit = unit or Term("unit")
            inside = Term("lt", (unit, Term("number", data=float(width))))
            other = Term("stop_gradient", (x,)) if outside is None else Term("number", data=outside)
            term.op, term.args = "select_n", (inside, other, x)
    return unit
