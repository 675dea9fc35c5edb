"""A matrix product that runs on the CPU kernels, which are faster there than XLA's own.

It only saves time: wherever the kernel does not fit, even after `vmap`, it is a plain `jnp.einsum`.
"""

import math
import os
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrnn._core.primitive import Arrays, Plan, call_kernel
from jaxrnn._dense.calls import Problem
from jaxrnn._dense.matmul import Letters, Matmul, Settings, is_plain
from jaxrnn._runtime import native as _native

_FEWEST_ROWS = 16  # of each matrix, and columns too: below it, packing is most of the work
_MANY_ROWS = 2048  # then any depth will do: XLA would copy its own x·W on the way to the loop
_FEWEST_MULTIPLICATIONS = 2**22
_INSTRUCTION_SETS = ("avx2", "avx512")
_ROWS_A_CORE = 16  # in a loop that forms x·W. Fewer would wait for W, which each step reads anew.
_MOST_LOOP_BYTES = 8 << 20  # of W and R together, so that they stay in the cache


def applies(spec: str, a: Array, b: Array) -> bool:
    """Whether to use `matmul`. Programs that are traced for an accelerator never hold it."""
    on_cpu = _native.default_device().platform == "cpu"
    return on_cpu and _kernel_attributes(Letters.parse(spec), a, b) is not None


def matmul(spec: str, a: Array, b: Array, precision: Any) -> Any:
    """`jnp.einsum` of two arrays of one dtype, where each letter is in at least two places."""
    return _matmul.multiply(Settings(Letters.parse(spec), precision), a, b)


def gains_in_loop(problem: Problem, w: Any) -> bool:
    """Whether the loop should form x·W itself, with the same bits, and never store it.

    Training stores the gates anyway, and gains nothing.
    """
    features, columns = w.shape[-3], w.shape[-1]
    return bool(
        problem.inference
        and w.dtype in (np.float32, np.float64)
        and problem.steps > 1
        and problem.batch >= _ROWS_A_CORE
        and problem.groups * problem.batch >= _ROWS_A_CORE * (os.cpu_count() or 1)
        and (features + problem.hidden) * columns * w.dtype.itemsize <= _MOST_LOOP_BYTES
        and features < 2**15  # as the handlers demand
    )


def _kernel_attributes(letters: Letters, a: Any, b: Any) -> dict[str, Any] | None:
    """How the kernel would see this product (see native/cpu/matmul.h); None if it should not."""
    sizes = letters.sizes(a, b)
    if (
        _native.why_unavailable("cpu")
        or _native.modules["cpu"].instruction_set() not in _INSTRUCTION_SETS
        or a.dtype not in (np.float32, np.float64)
        or not is_plain(a, b)
    ):
        return None
    of_a, of_b, of_out = ([label for label in labels if sizes[label] != 1] for labels in letters)
    rows = [label for label in of_a if label not in of_b]
    columns = [label for label in of_b if label not in of_a]
    depth = [label for label in of_a if label not in of_out]
    batch = [label for label in of_out if label in of_a and label in of_b]
    leading = min(map(of_a.index, rows + depth), default=0)
    sets, directions = batch[:leading], batch[leading:]
    if (
        of_a not in (sets + rows + directions + depth, sets + depth + directions + rows)
        or of_b not in (sets + depth + directions + columns, sets + columns + directions + depth)
        or of_out != batch + rows + columns
    ):
        return None
    groups = {
        "sets": sets,
        "directions": directions,
        "rows": rows,
        "columns": columns,
        "depth": depth,
    }
    counts = {name: math.prod(sizes[label] for label in group) for name, group in groups.items()}
    if (
        min(counts["rows"], counts["columns"]) < _FEWEST_ROWS
        or (counts["depth"] < _FEWEST_ROWS and counts["rows"] < _MANY_ROWS)
        or math.prod(counts.values()) < _FEWEST_MULTIPLICATIONS
    ):
        return None
    return {
        **{name: np.int64(count) for name, count in counts.items()},
        "transposed_a": of_a[-1] in rows,
        "transposed_b": of_b[-1] in depth,
    }


class _CpuMatmul(Matmul):
    def multiply(self, settings: Settings, a: Array, b: Array) -> Any:
        fits = _kernel_attributes(settings.letters, a, b) is not None
        return (self if fits else self.reference)(settings, a, b)[0]

    def plan(self, settings: Settings, platform: str, /, *operands: Any) -> Plan:
        sizes = _kernel_attributes(settings.letters, *operands) if platform == "cpu" else None
        if sizes is None:
            return Plan(None, "the CPU's kernel cannot take these arrays as they lie")
        shape = "{rows}×{depth} by {depth}×{columns}".format(**sizes)
        figures = {name: int(sizes[name]) for name in ("rows", "depth", "columns")}
        reason = f"{shape}; left to XLA on several devices and in jax.export"
        return Plan("cpu", reason, figures=figures)

    def kernel(self, settings: Settings, platform: str, /, *operands: Any) -> Arrays:
        (result,) = self.results(settings, *operands)
        attributes = _kernel_attributes(settings.letters, *operands)
        assert result is not None
        assert attributes is not None
        # The recurrence takes x·W with a leading axis of weight sets. XLA cancels the two
        # reshapes, where a single one would make it copy the array.
        stacked = jax.ShapeDtypeStruct((1, *result.shape), result.dtype)
        (value,) = call_kernel("jaxrnn_matmul", operands, [stacked], **attributes)
        return [value.reshape(result.shape)]


_matmul = _CpuMatmul("cpu_matmul")
