"""Says in which of its inputs a node of the flat graph is linear."""

from collections.abc import Sequence

from jaxrnn._core.jaxprs import is_float
from jaxrnn._fuse.graph import LAYOUTS, Node
from jaxrnn._step.operations import of_primitive

# As `Op.linear`, for the primitives that are not elementwise.
_LINEAR = dict.fromkeys([*LAYOUTS, "pad", "psum_invariant", "reduce_sum", "rev"], "all")
_LINEAR |= dict.fromkeys(["conv_general_dilated", "dot_general"], "each")
_LINEAR |= dict.fromkeys(["dynamic_update_slice", "scatter-add"], "all")
_LINEAR |= dict.fromkeys(["gather"], "first")


def linear_inputs(node: Node, variable: Sequence[bool]) -> list[int] | None:
    """The positions of the inputs in which the node is jointly linear, or None if it is not.

    They include all that are `variable`. With only `a` variable, `a * b` gives [0], `a + b` gives
    [0, 1], and `tanh(a)` gives None. A cast between float types counts as linear.
    """
    op = of_primitive(node.name)
    kind = op.linear if op else _LINEAR.get(node.name)
    chosen = [i for i, is_variable in enumerate(variable) if is_variable]
    floats = [i for i, value in enumerate(node.inputs) if is_float(value.aval)]
    if not (kind and set(chosen) <= set(floats) and all(is_float(v.aval) for v in node.outputs)):
        return None
    if kind in ("all", "cases"):
        return floats
    return chosen if len(chosen) == 1 and (kind == "each" or chosen == [0]) else None
