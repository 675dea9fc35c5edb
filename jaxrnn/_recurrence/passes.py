"""The time loop as a forward and a backward primitive, joined by a `custom_vjp`.

The arrays are those of `_reference`, except that V and B may each be several axes (V also none):
a `vmap` adds an axis to V if it maps the weights, and to B otherwise. They are merged only on
each device's own shard, so any of them can be sharded.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxrnn._core.primitive import Arrays, Operation, Plan, Shapes, call_kernel, count_bytes
from jaxrnn._core.sharding import Axes
from jaxrnn._recurrence import reference as _reference
from jaxrnn._recurrence.products import contract
from jaxrnn._runtime import native as _native

TWO_PRODUCTS = "reset_after=False needs two dependent products a step"
_TF32_CLASS = (
    lax.Precision.DEFAULT,
    lax.Precision.HIGH,
    lax.DotAlgorithmPreset.DEFAULT,
    lax.DotAlgorithmPreset.TF32_TF32_F32,
    lax.DotAlgorithmPreset.BF16_BF16_F32,
    lax.DotAlgorithmPreset.F16_F16_F32,
)


@dataclasses.dataclass(frozen=True)
class Settings(_reference.Loop):
    implementation: str | None
    set_axes: int = 0
    row_axes: int = 1
    save: bool = False  # whether the forward pass returns residuals
    differentiated: bool = False  # whether this call is already part of a gradient

    def exact(self, dtype: Any) -> bool:
        """Whether the products need true float32."""
        parts = self.precision if isinstance(self.precision, tuple) else (self.precision,)
        return bool(dtype == jnp.float32) and any(p not in _TF32_CLASS for p in parts)

    def letters(self, layout: str) -> str:
        """A layout with its `*` spelled out."""
        return layout.replace("*", "tb" if self.time_major else "bt")

    def labels(self, layout: str) -> Axes:
        spelled = {
            "v": tuple(f"set{i}" for i in range(self.set_axes)),
            "b": tuple(f"row{i}" for i in range(self.row_axes)),
        }
        return tuple(label for c in self.letters(layout) for label in spelled.get(c, (None,)))


Sizes = dict[str, tuple[Any, ...]]  # a letter of a layout -> the sizes of its axes


class _Pass(Operation[Settings]):
    """What the forward and the backward pass share.

    Layouts have a letter per axis: v weight sets, b rows, t steps, * for b and t in the caller's
    order, d directions, h units, w all the gates' units, k vectors.
    """

    is_backward: bool
    operand_layouts: tuple[str, ...]
    result_layouts: tuple[str, ...]

    def _sizes(self, settings: Settings, operands: Arrays) -> Sizes:
        counts = {"v": settings.set_axes, "b": settings.row_axes}
        sizes: Sizes = {}
        for layout, array in zip(self.operand_layouts, operands, strict=True):
            if array is not None:
                remaining = iter(array.shape)
                for c in settings.letters(layout):
                    sizes[c] = tuple(next(remaining) for _ in range(counts.get(c, 1)))
        return sizes

    def _shapes(self, settings: Settings, operands: Arrays, dtypes: Arrays) -> Shapes:
        sizes = self._sizes(settings, operands)
        return [
            None
            if dtype is None
            else jax.ShapeDtypeStruct(
                [n for c in settings.letters(layout) for n in sizes[c]], dtype
            )
            for layout, dtype in zip(self.result_layouts, dtypes, strict=True)
        ]

    def _merged(self, settings: Settings, operands: Arrays, run: Callable[..., Arrays]) -> Arrays:
        """`run(settings, *operands)` with V and B as one axis each."""
        sizes = self._sizes(settings, operands)
        merged = [
            None
            if a is None
            else a.reshape([math.prod(sizes[c]) for c in settings.letters(layout)])
            for layout, a in zip(self.operand_layouts, operands, strict=True)
        ]
        values = run(dataclasses.replace(settings, set_axes=1, row_axes=1), *merged)
        results = zip(values, self.results(settings, *operands), strict=True)
        return [None if result is None else a.reshape(result.shape) for a, result in results]

    def _problem(self, settings: Settings, platform: str, operands: Arrays) -> tuple[Any, Any]:
        """The problem as `_plan` takes it, and the bytes of workspace, which may be symbolic."""
        size = {c: math.prod(axes) for c, axes in self._sizes(settings, operands).items()}
        if not isinstance(size["h"], int):
            raise ValueError(f"{self.label(settings)}: the hidden size {size['h']} is symbolic.")
        groups = size["v"] * size["d"]
        counts = {"groups": groups, "batch": size["b"], "steps": size["t"], "hidden": size["h"]}
        problem = {
            "cell": settings.cell.name,
            "dtype": operands[0].dtype.name,
            "backward": self.is_backward,
            "inference": not (self.is_backward or settings.save),
            "exact": settings.exact(operands[0].dtype),
            **{name: n if isinstance(n, int) else -1 for name, n in counts.items()},
        }
        fixed, per_group, per_row = _native.modules["plan"].workspace(problem, platform)
        return problem, fixed + groups * (per_group + size["b"] * per_row)

    def label(self, settings: Settings, transposed: bool = False) -> str:
        side = "backward" if self.is_backward != transposed else "forward"
        return f"{settings.cell.layer}_{side}"

    def axes(self, settings: Settings) -> tuple[Sequence[Axes], Sequence[Axes]]:
        return (
            [settings.labels(layout) for layout in self.operand_layouts],
            [settings.labels(layout) for layout in self.result_layouts],
        )

    def with_mapped_axis(self, settings: Settings, mapped: Sequence[bool]) -> tuple[Settings, str]:
        layouts = zip(mapped, map(settings.letters, self.operand_layouts), strict=True)
        if any(is_mapped and "b" not in layout for is_mapped, layout in layouts):
            return dataclasses.replace(settings, set_axes=settings.set_axes + 1), "set0"
        return dataclasses.replace(settings, row_axes=settings.row_axes + 1), "row0"

    def why_no_derivative(self, settings: Settings) -> str:
        return TWO_PRODUCTS if settings.cell.last_operand else super().why_no_derivative(settings)

    def plan(self, settings: Settings, platform: str, /, *operands: Any) -> Plan:
        if settings.cell.last_operand is not None:
            return Plan(None, TWO_PRODUCTS)
        problem, workspace = self._problem(settings, platform, operands)
        plan = _native.modules["plan"].plan(problem, platform, _native.device(platform))
        reason = "; ".join(filter(None, (plan["reason"], plan["detail"])))
        return Plan(plan["kernel"], reason, plan["preferred"], workspace)

    def kernel(self, settings: Settings, platform: str, /, *operands: Any) -> Arrays:
        def run(settings: Settings, *merged: Any) -> Arrays:
            _, workspace = self._problem(settings, platform, merged)
            results = self.results(settings, *merged)
            # x·W, the saved gates and their gradient take turns in one buffer.
            aliases = {0: 0} if self.is_backward else {0: 3} if settings.save else {}
            return call_kernel(
                "jaxrnn_backward" if self.is_backward else "jaxrnn_forward",
                merged,
                [*results, jax.ShapeDtypeStruct((workspace,), jnp.uint8)],
                aliases=aliases,
                cell=settings.cell.name,
                time_major=settings.time_major,
                reverse=settings.reverse,
                exact=settings.exact(merged[0].dtype),
                clip=np.float64(settings.clip),
            )[:-1]

        return self._merged(settings, operands, run)


class _Forward(_Pass):
    is_backward = False
    # gates, recurrent, vectors, h0, c0, lengths, resets
    operand_layouts = ("v*dw", "vdhw", "vdkh", "vdbh", "vdbh", "vb", "v*d")
    # y, h, c, saved, extra, h_seen
    result_layouts = ("v*dh", "vdbh", "vdbh", "v*dw", "v*dh", "v*dh")

    def results(self, settings: Settings, /, *operands: Any) -> Shapes:
        cell, real, acc = settings.cell, operands[0].dtype, operands[2].dtype
        extra = acc if cell.has_c or cell.separate_product else None
        residuals = (real, extra, real) if settings.save else (None,) * 3
        return self._shapes(
            settings, operands, (real, acc, acc if cell.has_c else None, *residuals)
        )

    def reference(self, settings: Settings, /, *operands: Any) -> Arrays:
        return self._merged(settings, operands, lambda s, *a: _reference.forward(s, s.save, *a))

    def differentiable(self, settings: Settings) -> Callable[..., Arrays] | None:
        # The `custom_vjp` comes in only now, after every `vmap` inside the gradient has added its
        # axis. Batched itself, it would form a weight gradient per example, and then sum them.
        plain = settings.implementation == "xla" or settings.cell.last_operand is not None
        return None if plain or settings.differentiated else _with_gradient

    def without_unused(self, settings: Settings, used: Sequence[bool]) -> Settings:
        return dataclasses.replace(settings, save=any(used[3:]))

    def reserve_bytes(self, settings: Settings, *operands: Any) -> int:
        return count_bytes(self.results(settings, *operands)[3:])


class _Backward(_Pass):
    is_backward = True
    # saved, extra, h_seen, recurrent, vectors, lengths, resets, dy, dh, dc
    operand_layouts = ("v*dw", "v*dh", "v*dh", "vdhw", "vdkh", "vb", "v*d", "v*dh", "vdbh", "vdbh")
    # d_gates, d_product, d_vectors, dh0, dc0
    result_layouts = ("v*dw", "v*dw", "vdbkh", "vdbh", "vdbh")

    def results(self, settings: Settings, /, *operands: Any) -> Shapes:
        cell, real, acc = settings.cell, operands[0].dtype, operands[4].dtype
        dtypes = (
            real,
            real if cell.separate_product else None,
            acc,
            acc,
            acc if cell.has_c else None,
        )
        return self._shapes(settings, operands, dtypes)

    def reference(self, settings: Settings, /, *operands: Any) -> Arrays:
        return self._merged(settings, operands, _reference.backward)


_forward = _Forward("recurrence_forward")
_backward = _Backward("recurrence_backward")


def recur(settings: Settings, *operands: Any) -> Arrays:
    """(gates, recurrent, vectors, h0, c0, lengths, resets) -> (y, h, c), as in `_reference`."""
    return _forward(settings, *operands)[:3]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(settings: Settings, *operands: Any) -> Arrays:
    return _forward(dataclasses.replace(settings, differentiated=True), *operands)[:3]


def _save(settings: Settings, *primals: Any) -> tuple[Arrays, Any]:
    operands = custom_vjp_primal_tree_values(primals)
    results = _forward(dataclasses.replace(settings, save=True, differentiated=True), *operands)
    _, recurrent, vectors, h0, c0, lengths, resets = operands
    had_state = tuple(None if a is None else () for a in (h0, c0))  # structure, with no arrays
    return results[:3], (*results[3:], recurrent, vectors, lengths, resets, had_state)


def _gradient(settings: Settings, residuals: Any, cotangents: Arrays) -> tuple[Any, ...]:
    *kept, had_state = residuals
    h_seen, recurrent = kept[2:4]
    given = [None if isinstance(c, SymbolicZero) else c for c in cotangents]
    d_gates, d_product, d_vectors, *d_state = _backward(settings, *kept, *given)

    sets, rows = settings.set_axes, settings.row_axes
    v, summed = ascii_uppercase[:sets], ascii_uppercase[sets : sets + rows + 1]
    sharding = jax.typeof(recurrent).sharding
    d_recurrent = contract(
        f"{v}{summed}dh,{v}{summed}dw->{v}dhw",
        h_seen,
        d_gates if d_product is None else d_product,
        settings.precision,
        sharding if sharding.mesh.explicit_axes else None,
        native=True,
    )
    d_vectors = d_vectors.sum(tuple(range(sets + 1, sets + 1 + rows)))
    d_state = [None if had is None else d for had, d in zip(had_state, d_state, strict=True)]
    return d_gates, d_recurrent, d_vectors, *d_state, None, None


_with_gradient.defvjp(_save, _gradient, symbolic_zeros=True)
