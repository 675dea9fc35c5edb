"""A matrix product on the CPU kernels, which are faster there than XLA's own."""

import math
import os
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrnn._core import tuning
from jaxrnn._core.primitive import Plan, call_kernel
from jaxrnn._dense.calls import Problem
from jaxrnn._dense.einsum import Einsum, Matrices, Shaped, is_plain
from jaxrnn._runtime import native

_FAST = "avx2", "avx512"  # the instruction sets on which the kernel beats XLA
_TYPES = np.float32, np.float64


def gains(einsum: Einsum, a: Shaped, b: Shaped) -> Matrices | None:
    """The product as the kernel would take it; None if the kernel cannot, or would not gain."""
    usable = not native.why_unavailable("cpu") and native.modules["cpu"].instruction_set() in _FAST
    if not (usable and a.dtype in _TYPES and is_plain(a, b) and (m := einsum.as_matrices(a, b))):
        return None
    deep = m.depth >= tuning.CPU_SIDE or m.rows >= tuning.CPU_SHALLOW_ROWS
    large = math.prod(m[:5]) >= tuning.CPU_MULTIPLICATIONS
    return m if deep and large and min(m.rows, m.columns) >= tuning.CPU_SIDE else None


def gains_in_loop(problem: Problem, w: Shaped) -> bool:
    """Whether the time loop should form x·W itself, with the same bits, and never store it.

    Training stores the gates anyway, and gains nothing.
    """
    features, columns = w.shape[-3], w.shape[-1]
    return bool(
        problem.inference
        and w.dtype in _TYPES
        and problem.steps > 1
        and problem.batch >= tuning.INSIDE_CPU_ROWS
        and problem.groups * problem.batch >= tuning.INSIDE_CPU_ROWS * (os.cpu_count() or 1)
        and (features + problem.hidden) * columns * w.dtype.itemsize <= tuning.INSIDE_CPU_BYTES
        and features < 2**15  # as the handlers demand
    )


def plan(platform: str, einsum: Einsum, a: Shaped, b: Shaped) -> Plan:
    if platform != "cpu" or not (m := gains(einsum, a, b)):
        return Plan(None, "the CPU's kernel cannot take these arrays as they lie")
    shape = f"{m.rows}×{m.depth} by {m.depth}×{m.columns}"
    figures = {"rows": m.rows, "depth": m.depth, "columns": m.columns}
    reason = f"{shape}; left to XLA on several devices and in jax.export"
    return Plan("cpu", reason, figures=figures)


def product(einsum: Einsum, a: Array, b: Array) -> Array:
    """Calls native/cpu/matmul.h, for a product that has a `plan`."""
    sizes, matrices = einsum.sizes(a, b), einsum.as_matrices(a, b)
    assert matrices is not None
    fields = matrices._asdict().items()
    attributes: dict[str, Any] = {k: n if isinstance(n, bool) else np.int64(n) for k, n in fields}
    # The recurrence takes x·W with a leading axis of weight sets. XLA cancels the two reshapes,
    # where a single one would make it copy the array.
    stacked = jax.ShapeDtypeStruct([1, *(sizes[c] for c in einsum.out)], a.dtype)
    result: Array = call_kernel("jaxrnn_matmul", [a, b], [stacked], **attributes)[0]
    return result.reshape(stacked.shape[1:])
