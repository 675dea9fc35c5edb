"""The time loop of any cell: one with an operand of its own, and inputs of any kind."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrnn._core import checks
from jaxrnn._core.jaxprs import is_float
from jaxrnn._dense import arrays, factors, passes, program
from jaxrnn._dense.arrays import NO_CAUTION, Caution, Operands, Recurrence, Size
from jaxrnn._dense.cell import Cell, Input, Kind, Silent, accumulator
from jaxrnn._dense.operand import operand_first, varies
from jaxrnn._runtime import native
from jaxrnn._step.step import Step, port


def _kind(x: Array) -> Kind | None:
    """What an input [T, B, H] varies with. None is a vector: floats that vary only by unit."""
    by_step, by_row, by_unit = map(varies, x.shape)
    if by_step or (by_row and not by_unit):
        return Kind.SEQUENCE if by_unit else Kind.ROW
    return Kind.HELD if by_row or not is_float(x) else None


def _prepare(
    cell: Cell,
    recurrent: Sequence[Array],
    gates: Sequence[Array],
    states: Sequence[Array],
    inputs: Sequence[Array],
    *,
    steps: Size,
    real: DTypeLike,
    output_dtypes: Sequence[DTypeLike],
    reverse: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
    source: str | None = None,
    is_tangent: bool = False,
    caution: Caution = NO_CAUTION,
) -> tuple[Recurrence, Operands, list[int]]:
    """The primitive's arguments, and the places of the cell's states among the loop's."""
    real, acc, (rows, hidden) = jnp.dtype(real), accumulator(real), states[0].shape
    step, states, inputs, places = operand_first(cell.step, states, inputs, steps, reverse)
    shapes = {
        None: (1, 1, hidden),
        Kind.SEQUENCE: (steps, rows, hidden),
        Kind.ROW: (steps, rows, 1),
        Kind.HELD: (1, rows, hidden),
    }
    vectors, others, described = {}, {}, []
    for value, x in zip(step.inputs["inputs"], inputs, strict=True):
        # With one step and one row, a sequence would pass for a vector, and get no gradient.
        kind = Kind.SEQUENCE if is_tangent and steps == 1 else _kind(x)
        # Widened first, so that the sum over what is broadcast is taken in `acc`.
        narrow = x.dtype == real and kind is Kind.SEQUENCE and x.shape == shapes[kind]
        x = jnp.broadcast_to(x.astype(acc) if is_float(x) and not narrow else x, shapes[kind])
        if kind is None:
            vectors[value] = x
        else:
            others[value] = x[:, :, None] if kind is Kind.SEQUENCE else x
            described.append(Input(kind, x.dtype))
    if not gates and all(kind is Kind.HELD for kind, _ in described):  # nothing would give T
        others[port(bool)] = jnp.zeros((steps, rows, 1), bool)
        described.append(Input(Kind.ROW, jnp.dtype(bool)))
    step = Step({**step.inputs, "vectors": [*vectors], "inputs": [*others]}, step.outputs)
    outputs = (real if dtype == real else acc for dtype in output_dtypes)
    typed = dataclasses.replace(cell, step=step).typed(real, described, outputs)
    settings = Recurrence(
        cell=dataclasses.replace(typed, is_tangent=is_tangent),
        time_major=True,
        reverse=reverse,
        precision=checks.precision(cell.name, precision),
        implementation=implementation,
        source=source,
        caution=caution,
    )
    operands = Operands(
        gates=[x[:, :, None] for x in gates],
        recurrent=[matrix[None] for matrix in recurrent],
        vectors=jnp.concatenate([*vectors.values()], 1) if vectors else None,
        lengths=None,
        states=[state[None] for state in states],
        inputs=[*others.values()],
    )
    return settings, operands, places


def run_cell(
    cell: Cell, *arguments: Any, gate_factors: Sequence[Array] = (), **options: Any
) -> tuple[list[Array], list[Array]]:
    """The final states `[B, H]` and the outputs `[T, B, H]` of at least one step.

    Args:
      recurrent: For each product, `[depth, G*width]` in `real`, or wider if its gradient is to be.
      gates: For each product, `[T, B, G*H]` in `real`: x·W, with no bias.
      states: `[B, H]` each, in `acc`.
      inputs: Floats, integers or booleans of rank 3, each axis that of `[T, B, H]` or 1.
      gate_factors: x `[T, B, I]` and W `[I, G*H]`, if the first gates are their product.
      steps, real: T, and the type of the products' operands.
      output_dtypes: `real` or `acc`, for each output.
      reverse, precision, implementation: As in `lstm`.
      source: The user's file and line, for `explain`.
      is_tangent: As in `TypedCell`.
      caution: As in `Recurrence`.
    """
    settings, operands, places = _prepare(cell, *arguments, **options)
    if gate_factors:
        x, w = gate_factors
        operands = factors.offered(settings, operands, x, w[:, None])
    outputs, states = passes.recur(settings, operands)
    return [states[p][0] for p in places], [y[:, :, 0] for y in outputs]


def check_cell(cell: Cell, *arguments: Any, **options: Any) -> str | None:
    """Why `run_cell` would be no faster than a plain scan on the default device; None if it would.

    Arrays may be `ShapeDtypeStruct`s. Raises `UnsupportedStep` if no kernel can run both passes.
    """
    platform = native.platform_of(native.default_device())
    if why := native.why_unavailable(platform):
        return why
    plans = []

    def plan(*arguments: Any) -> None:
        settings, operands, _ = _prepare(cell, *arguments, **options)
        # With every possible gradient. Those of a tangent cell's inputs need nothing more.
        needed = tuple(
            is_float and not settings.cell.is_tangent for is_float in settings.cell.floats
        )
        program.forward(settings.cell, needed)
        program.backward(settings.cell, needed, Silent())
        plans.append(passes.forward.plan(settings, platform, *arrays.flat(operands)))

    jax.eval_shape(plan, *arguments)
    return None if plans[0].preferred else plans[0].reason
