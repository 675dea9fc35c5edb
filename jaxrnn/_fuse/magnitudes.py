"""Finds the cells in which a product's smallest results matter as much as its largest.

On the tensor cores, float32 is multiplied as float16 under a shared scale, so a result far below
the others in its row loses its digits. In `tanh(h @ R + x)` that is harmless, since something of
ordinary size is added first. In a hidden Markov model's `(p @ A) * likelihood`, it is not: a state
with a probability of 1e-20 may be the only one that explains a later observation.
"""

from collections.abc import Sequence

from jaxrnn._step.operations import OPERATIONS, UNBOUNDED
from jaxrnn._step.step import Step, Value, depth_first

_NEGLIGIBLE = 1e-4  # a constant that only keeps a logarithm or a quotient finite


def magnifies_small_sums(step: Step) -> bool:
    """Whether a small result of a product can become large again before anything is added to it.

    The step has the ports of `_dense.cell`. A gate with no label has no sequence, and is zero.
    """
    small = {*step.inputs["products"], *(gate for gate in step.inputs["gates"] if not gate.label)}
    roots = [value for name in ("states", "outputs", "operands") for value in step.outputs[name]]
    if _magnifies(roots, small):
        return True
    pairs = zip(step.inputs["states"], step.outputs["states"], strict=True)
    small |= {state for state, following in pairs if following in small}
    return _magnifies(roots, small)  # in the next step


def _magnifies(roots: Sequence[Value], small: set[Value]) -> bool:
    """Whether a value in `small` may grow large again on its way to the roots, as under a `log`.

    On the way, it adds to `small` each value that may be as small as those are.
    """
    magnified: set[Value] = set()  # those of them that have been multiplied by something large
    for value in depth_first(roots):
        op, others = OPERATIONS.get(value.op), [arg for arg in value.args if arg not in small]
        if op is None or len(others) == len(value.args):
            continue
        if op.magnifies or (value.op == "div" and value.args[1] in small):
            return True
        scales = op.linear in ("each", "first")
        is_sum = value.op in ("add", "sub") and all(map(_is_negligible, others))
        if is_sum or scales or (op.selects and not op.jumps) or value.op == "rounded":
            small.add(value)
            if not magnified.isdisjoint(value.args) or (scales and not _are_moderate(others)):
                magnified.add(value)
    return not magnified.isdisjoint(roots)


def _is_negligible(value: Value) -> bool:
    return value.op == "constant" and abs(value.number) < _NEGLIGIBLE


def _are_moderate(factors: Sequence[Value]) -> bool:
    """Whether each is a constant, a boolean, or bounded whatever its operand is, as a tanh is."""

    def is_bounded(value: Value) -> bool:
        ranges = [UNBOUNDED if arg.is_float else (0, 1) for arg in value.args]
        return value.op in OPERATIONS and OPERATIONS[value.op].range(*ranges)[1] <= 1

    return bool(factors) and all(value.op == "constant" or is_bounded(value) for value in factors)
