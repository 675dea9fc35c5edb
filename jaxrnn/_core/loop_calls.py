"""Calls the kernel of a time loop, in a form that XLA's slice fusion on a GPU handles well.

In the body of an outer scan, that fusion lets a custom call read its operands and write its results
where they lie in the scan's sequences. It has two faults, which a barrier keeps away:

- If a stacked result has another use too, as `y` has in `return y, y.sum()`, jax 0.11.2 makes the
  whole call a second time for that use.
- If one operand is a slice of another, as the first state `x[0]` is of `x`, jax 0.11.2 and 0.12.2
  fail to compile.
"""

import math

from jax import Array, lax

from jaxrnn._core.jaxprs import Arrays, known_size
from jaxrnn._core.primitive import Shapes, call_kernel


def _bytes(operand: Array | None) -> int:
    if operand is None:
        return 0
    return math.prod(map(known_size, operand.shape)) * operand.dtype.itemsize


def call_loop(
    target: str,
    operands: Arrays,
    results: Shapes,
    *,
    aliases: dict[int, int] | None = None,
    **attributes: object,
) -> list[Array]:
    """`call_kernel`. Only the largest operands, which are no slices of others, are left to fuse."""
    most = max(map(_bytes, operands))
    guarded = [lax.optimization_barrier(a) if 0 < _bytes(a) < most else a for a in operands]
    values = call_kernel(target, guarded, results, aliases=aliases, **attributes)
    return list(lax.optimization_barrier(values))
