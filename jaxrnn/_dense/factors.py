"""Offers x and W, beside their product, to a forward kernel that has a faster way to x·W.

The kernel may form the product itself, or take it from float16 and undo the scales. The product
stays in the program, and the gradients flow through it. Where the lowering takes the factors,
nothing reads the product, and XLA drops it.
"""

from jax import Array, lax

from jaxrnn._core import tuning
from jaxrnn._dense import arrays, half_matmul, matmul, passes
from jaxrnn._dense.arrays import Operands, Recurrence
from jaxrnn._dense.einsum import Einsum
from jaxrnn._runtime import native


def offered(settings: Recurrence, a: Operands, x: Array, w: Array) -> Operands:
    """`a`, whose first gates are x [*, I] times w [I, D, G*H], with those two if they would help.

    The lowering asks again, for each device's own shard.
    """
    cell, rows = settings.cell, x.shape[settings.time_major]
    known = all(isinstance(n, int) for n in (*x.shape, *w.shape))
    whole = len(a.gates) == 1 and w.shape[-1] == a.gates[0].shape[-1]
    on_kernels = settings.implementation != "xla" and not cell.refusal
    if not (known and whole and on_kernels and x.dtype == cell.real):
        return a
    w = w.astype(cell.real)

    def taken_on(platform: str) -> bool:
        if native.why_unavailable(platform):
            return False
        problem, _ = passes.forward.problem(settings, platform, arrays.flat(a._replace(x=x, w=w)))
        return bool(problem.features or problem.scaled)

    on_cpu = matmul.method_for(Einsum.parse("ijk,kdw->ijdw"), x, w, None) == "cpu"
    positions = x.shape[0] * x.shape[1]
    large = rows >= tuning.INSIDE_GPU_ROWS or half_matmul.gains_in_gates("cuda", positions, w)
    taken = (on_cpu and taken_on("cpu")) or (large and taken_on("cuda"))
    return a._replace(x=lax.stop_gradient(x), w=lax.stop_gradient(w)) if taken else a
