"""A matrix product that runs on the CPU kernels, which are faster there than XLA's own.

It only saves time: wherever the kernel does not fit, even after `vmap`, it is a plain `jnp.einsum`.
"""

import math
import string
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxrnn._runtime import native as _native

_FEWEST_ROWS = 16  # of each matrix, and columns too: below it, packing is most of the work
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


def applies(spec: str, a: Array, b: Array) -> bool:
    """Whether to use `matmul`. Programs that are traced for an accelerator never hold it."""
    on_cpu = _native.default_device().platform == "cpu"
    return on_cpu and _kernel_attributes(_Axes.parse(spec), a, b) is not None


def matmul(spec: str, a: Array, b: Array, precision: Any) -> Any:
    """`jnp.einsum` of two arrays of one dtype, where each letter is in at least two places."""
    return _apply(a, b, axes=_Axes.parse(spec), precision=precision)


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
        min(counts["rows"], counts["columns"], counts["depth"]) < _FEWEST_ROWS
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


def _by_xla(a: Array, b: Array, *, axes: _Axes, precision: Any) -> Array:
    return jnp.einsum(f"{axes.a},{axes.b}->{axes.out}", a, b, precision=precision)


def _apply(a: Array, b: Array, *, axes: _Axes, precision: Any) -> Any:
    fits = _kernel_attributes(axes, a, b) is not None
    return (_product.bind if fits else _by_xla)(a, b, axes=axes, precision=precision)


def _abstract_eval(a: Any, b: Any, *, axes: _Axes, precision: Any) -> Any:
    sizes = axes.sizes(a, b)
    return jax.core.ShapedArray(tuple(sizes[label] for label in axes.out), a.dtype)


def _evaluate(a: Array, b: Array, **params: Any) -> Any:
    with jax.disable_jit(False):  # or `jit` would come straight back here
        return _jitted(a, b, **params)


def _batch(_: Any, operands: Any, dims: Any, *, axes: _Axes, precision: Any) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return _apply(*operands, axes=axes, precision=precision), None
    label = min(set(string.ascii_letters) - set(axes.a + axes.b))

    def mapped(labels: str, dim: int | None) -> str:
        return labels if dim is None else labels[:dim] + label + labels[dim:]

    axes = _Axes(mapped(axes.a, dims[0]), mapped(axes.b, dims[1]), mapped(axes.out, 0))
    return _apply(*operands, axes=axes, precision=precision), 0


def _transpose_a(cotangent: Array, _: Any, b: Array, *, axes: _Axes, precision: Any) -> Any:
    return _apply(cotangent, b, axes=_Axes(axes.out, axes.b, axes.a), precision=precision)


def _transpose_b(cotangent: Array, a: Array, _: Any, *, axes: _Axes, precision: Any) -> Any:
    return _apply(a, cotangent, axes=_Axes(axes.a, axes.out, axes.b), precision=precision)


def _lower_on_cpu(context: Any, *values: Any, axes: _Axes, precision: Any) -> Any:
    module, (result,) = context.module_context, context.avals_out
    attributes = _kernel_attributes(axes, *context.avals_in)
    # XLA partitions its own products, and an exported program should name few targets.
    alone = getattr(module.axis_context, "num_devices", None) == 1
    if attributes is None or not alone or module.lowering_parameters.for_export:
        return _lower_by_xla(context, *values, axes=axes, precision=precision)

    def call(a: Array, b: Array) -> Any:
        # The recurrence takes x·W with a leading axis of weight sets. XLA cancels the two
        # reshapes, where a single one would make it copy the array.
        shape = (1, *result.shape)
        kernel = jax.ffi.ffi_call("jaxrnn_matmul", jax.ShapeDtypeStruct(shape, result.dtype))
        return kernel(a, b, **attributes).reshape(result.shape)

    return mlir.lower_fun(call, multiple_results=False)(context, *values)


_lower_by_xla = mlir.lower_fun(_by_xla, multiple_results=False)
_product = Primitive("cpu_matmul")
_jitted = jax.jit(_product.bind, static_argnames=("axes", "precision"))
_product.def_impl(_evaluate)
_product.def_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[_product] = _batch
ad.defbilinear(_product, _transpose_a, _transpose_b)
mlir.register_lowering(_product, _lower_by_xla)
mlir.register_lowering(_product, _lower_on_cpu, "cpu")
