"""x and W beside their product, for a forward kernel that can form x·W itself.

The product stays in the program, and the gradients flow through it. Where the kernel takes the
factors, nothing reads it, and XLA drops it.
"""

from jax import Array, lax

from jaxrnn._recurrence import arrays, passes
from jaxrnn._recurrence.arrays import Operands
from jaxrnn._runtime import native

_FEWEST_ROWS = 64  # fewer never gain, so the device need not be asked


def offered(settings: passes.Settings, a: Operands, x: Array, w: Array) -> Operands:
    """`a`, whose first gates are x [*, I] times w [I, D, G*H], with those two if they would help.

    The lowering asks again, for each device's own shard.
    """
    form, rows = settings.form, x.shape[settings.time_major]
    known = all(isinstance(n, int) for n in (*x.shape, *w.shape))
    whole = len(a.gates) == 1 and w.shape[-1] == a.gates[0].shape[-1]
    if not (known and whole and rows >= _FEWEST_ROWS and {x.dtype, w.dtype} == {form.real}):
        return a
    if settings.implementation == "xla" or form.cell.refusal or native.why_unavailable("cuda"):
        return a
    problem, _ = passes.forward.problem(settings, "cuda", arrays.flat(a._replace(x=x, w=w)))
    return a._replace(x=lax.stop_gradient(x), w=lax.stop_gradient(w)) if problem.features else a
