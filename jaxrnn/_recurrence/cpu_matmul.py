"""A matrix product that runs on the CPU kernels, which are faster there than XLA's own.

It only saves time: wherever the kernel does not fit, even after `vmap`, it is a plain `jnp.einsum`.
"""

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn._core.primitive import Arrays, Operation, Plan, Shapes, call_kernel
from jaxrnn._core.sharding import Axes
from jaxrnn._runtime import native as _native

_FEWEST_ROWS = 16  # of each matrix, and columns too: below it, packing is most of the work
_MANY_ROWS = 2048  # then any depth will do: XLA would copy its own x·W on the way to the loop
_FEWEST_MULTIPLICATIONS = 2**22
_INSTRUCTION_SETS = ("avx2", "avx512")


class _Axes(NamedTuple):
    """A letter for each axis of the operands and of the result, as in `einsum`."""

    a: str
    b: str
    out: str

    @classmethod
    def parse(cls, spec: str) -> "_Axes":
        return cls(*spec.replace("->", ",").split(","))

    def sizes(self, a: Any, b: Any) -> dict[str, Any]:
        return dict(zip(self.a + self.b, a.shape + b.shape, strict=True))


class _Settings(NamedTuple):
    axes: _Axes
    precision: Any
    implementation: str | None = None  # a layer's "native" asks only for its time loop


def applies(spec: str, a: Array, b: Array) -> bool:
    """Whether to use `matmul`. Programs that are traced for an accelerator never hold it."""
    on_cpu = _native.default_device().platform == "cpu"
    return on_cpu and _kernel_attributes(_Axes.parse(spec), a, b) is not None


def matmul(spec: str, a: Array, b: Array, precision: Any) -> Any:
    """`jnp.einsum` of two arrays of one dtype, where each letter is in at least two places."""
    return _apply(_Settings(_Axes.parse(spec), precision), a, b)


def _kernel_attributes(axes: _Axes, a: Any, b: Any) -> dict[str, Any] | None:
    """How the kernel would see this product (see native/cpu/matmul.h); None if it should not."""
    sizes = axes.sizes(a, b)
    if (
        _native.why_unavailable("cpu")
        or _native.modules["cpu"].instruction_set() not in _INSTRUCTION_SETS
        or a.dtype not in (np.float32, np.float64)
        or not all(isinstance(size, int) for size in sizes.values())
        or not all(_is_unsharded(operand) for operand in (a, b))
    ):
        return None
    of_a, of_b, of_out = ([label for label in labels if sizes[label] != 1] for labels in axes)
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


def _is_unsharded(operand: Any) -> bool:
    aval = operand if isinstance(operand, jax.core.ShapedArray) else jax.typeof(operand)
    return bool(aval.sharding.mesh.empty and jax.sharding.get_abstract_mesh().empty)


def _apply(settings: _Settings, a: Array, b: Array) -> Any:
    fits = _kernel_attributes(settings.axes, a, b) is not None
    return (_matmul if fits else _matmul.reference)(settings, a, b)[0]


class _Matmul(Operation[_Settings]):
    bilinear = True
    optional = True  # XLA partitions its own products, and an export should name few targets

    def label(self, settings: _Settings, transposed: bool = False) -> str:
        return "matmul"

    def results(self, settings: _Settings, /, *operands: Any) -> Shapes:
        sizes = settings.axes.sizes(*operands)
        shape = tuple(sizes[label] for label in settings.axes.out)
        return [jax.ShapeDtypeStruct(shape, operands[0].dtype)]

    def axes(self, settings: _Settings) -> tuple[Sequence[Axes], Sequence[Axes]]:
        kept = settings.axes.out
        a, b, out = (tuple(c if c in kept else None for c in side) for side in settings.axes)
        return [a, b], [out]

    def with_mapped_axis(
        self, settings: _Settings, mapped: Sequence[bool]
    ) -> tuple[_Settings, str]:
        a, b, out = settings.axes
        label = min(set(string.ascii_letters) - set(a + b))
        axes = _Axes(label * mapped[0] + a, label * mapped[1] + b, label + out)
        return settings._replace(axes=axes), label

    def reference(self, settings: _Settings, /, *operands: Any) -> Arrays:
        spec = "{},{}->{}".format(*settings.axes)
        return [jnp.einsum(spec, *operands, precision=settings.precision)]

    def plan(self, settings: _Settings, platform: str, /, *operands: Any) -> Plan:
        sizes = _kernel_attributes(settings.axes, *operands) if platform == "cpu" else None
        if sizes is None:
            return Plan(None, "the CPU's kernel cannot take these arrays as they lie")
        shape = "{rows}×{depth} by {depth}×{columns}".format(**sizes)
        figures = {name: int(sizes[name]) for name in ("rows", "depth", "columns")}
        reason = f"{shape}; left to XLA on several devices and in jax.export"
        return Plan("cpu", reason, figures=figures)

    def kernel(self, settings: _Settings, platform: str, /, *operands: Any) -> Arrays:
        (result,) = self.results(settings, *operands)
        attributes = _kernel_attributes(settings.axes, *operands)
        assert result is not None
        assert attributes is not None
        # The recurrence takes x·W with a leading axis of weight sets. XLA cancels the two
        # reshapes, where a single one would make it copy the array.
        stacked = jax.ShapeDtypeStruct((1, *result.shape), result.dtype)
        (value,) = call_kernel("jaxrnn_matmul", operands, [stacked], **attributes)
        return [value.reshape(result.shape)]

    def transpose(self, settings: _Settings, cotangents: Arrays, *operands: Any) -> Arrays | None:
        (a, b), (cotangent,), axes = operands, cotangents, settings.axes
        if cotangent is None:
            return None
        if isinstance(a, jax.core.ShapedArray):
            of_a = settings._replace(axes=_Axes(axes.out, axes.b, axes.a))
            return _apply(of_a, cotangent, b), None
        of_b = settings._replace(axes=_Axes(axes.a, axes.out, axes.b))
        return None, _apply(of_b, a, cotangent)


_matmul = _Matmul("cpu_matmul")
