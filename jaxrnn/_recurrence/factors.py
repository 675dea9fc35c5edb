"""x and W beside their product, for a forward kernel that can form x·W itself.

The product stays in the program, and the gradients flow through it. Where the kernel takes the
factors, nothing reads it, and XLA drops it.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._recurrence.arrays import Loop, Operands

# No kernel gains outside these, so such a loop is spared the two operands.
_FEWEST_ROWS, _MOST_UNITS, _MOST_FEATURES = 256, 128, 128
_STEP = 8  # the kernel's count of features is a multiple of this


def offered(loop: Loop, a: Operands, x: Array, w: Array) -> Operands:
    """`a`, whose first gates are x [*, I] times w [I, D, G*H]."""
    gates = a.gates[0]
    if len(a.gates) > 1 or not all(isinstance(n, int) for n in (*x.shape, *w.shape)):
        return a
    rows, units = x.shape[loop.time_major], gates.shape[-1] // loop.form.cell.gates
    fits = rows >= _FEWEST_ROWS and units <= _MOST_UNITS and 0 < len(w) <= _MOST_FEATURES
    if not fits or w.shape[-1] != gates.shape[-1] or {x.dtype, w.dtype} != {loop.form.real}:
        return a
    return a._replace(x=lax.stop_gradient(x), w=lax.stop_gradient(w))


def features_of(x: Any) -> int:
    """As the kernel counts them."""
    return int(x.shape[-1] + -x.shape[-1] % _STEP)


def padded(x: Any, w: Any) -> tuple[Array, Array]:
    """x [V, *, I] and W [V, I, D, G*H], with zeros up to that count."""
    none, more = (0, 0), (0, features_of(x) - x.shape[-1])
    return jnp.pad(x, (none, none, none, more)), jnp.pad(w, (none, more, none, none))
