"""The time loop of any cell: one with an operand of its own, and inputs of any kind."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn._cells import program
from jaxrnn._cells.cell import Cell, Form, Input, Kind, Stepped, Values, accumulator
from jaxrnn._core import checks
from jaxrnn._core.jaxprs import is_float
from jaxrnn._dense import arrays, factors, passes
from jaxrnn._dense.arrays import Operands
from jaxrnn._dense.operand import operand_first, varies
from jaxrnn._runtime import native
from jaxrnn._step.evaluation import evaluate
from jaxrnn._step.step import Step, depth_first, port, rewritten


def _kind(x: Any) -> Kind | None:
    """None for a vector."""
    by_step, by_row, by_unit = map(varies, x.shape)
    if by_step or (by_row and not by_unit):
        return Kind.SEQUENCE if by_unit else Kind.ROW
    return Kind.HELD if by_row or not is_float(x) else None


def _as_functions(cell: Any) -> Cell:
    if isinstance(cell, Cell):
        return cell
    inputs, outputs = cell.step.inputs, cell.step.outputs
    first, rest = outputs["operands"][:1], {**outputs, "operands": outputs["operands"][1:]}
    roots = [v for name in Stepped._fields for v in rest[name]]
    once = {v for v in depth_first(first) if v.once}
    once |= {v for v in depth_first(roots) if v.op == "result" and v.args[0] in once}
    shared = [v for v in depth_first(roots, once) if v in once]

    def run(some: Any, known: Any, like: Any) -> list[Any]:
        ports = [port(v.dtype) for v in known]
        new = rewritten(depth_first(some, known), dict(zip(known, ports, strict=True)))
        step = Step({"x": ports}, {"y": [new[v] for v in some]})
        return evaluate(step, {"x": list(known.values())}, like)["y"]

    def operand(states: Values, given: Values) -> Any:
        known = zip([*inputs["states"], *inputs["inputs"]], [*states, *given], strict=True)
        return run([*first, *shared], dict(known), states[0])

    def step(products: Values, gates: Values, states: Values, given: Values) -> Stepped:
        count = len(inputs["states"])
        known = cell.step.bound(
            {"products": products, "gates": gates, "states": states[:count], "inputs": given}
        )
        known |= {v: x.astype(v.dtype) for v, x in zip(shared, states[count:], strict=False)}
        results = iter(run(roots, known, states[0]))
        return Stepped(*([next(results) for _ in rest[name]] for name in Stepped._fields))

    gates, sums = len(inputs["gates"]), len(outputs["sums"])
    own = operand if first else None
    return Cell(cell.name, gates, step, own, cell.products, sums, apart=cell.apart)


def _prepare(
    cell: Any,
    recurrent: Values,
    gates: Values,
    states: Values,
    inputs: Values,
    *,
    steps: Any,
    real: Any,
    output_dtypes: Sequence[Any],
    reverse: bool = False,
    precision: Any = None,
    implementation: str | None = None,
    source: str | None = None,
) -> tuple[passes.Settings, Operands, list[int]]:
    real, acc, (rows, hidden) = jnp.dtype(real), accumulator(real), states[0].shape
    inner, states, inputs, places = operand_first(
        _as_functions(cell), states, inputs, steps, reverse
    )
    kinds = list(map(_kind, inputs))
    order = sorted(range(len(inputs)), key=lambda i: kinds[i] is not None)  # the vectors first

    def step(products: Values, gates: Values, states: Values, given: Values) -> tuple:
        return inner.step(
            products, gates, states, [given[order.index(i)] for i in range(len(order))]
        )

    vectors, others, described = [], [], []
    for x, kind in zip(inputs, kinds, strict=True):
        # Widened first, so that the sum over what is broadcast is taken in `acc`.
        narrow = x.dtype == real and kind is Kind.SEQUENCE and x.shape == (steps, rows, hidden)
        x = x.astype(acc) if is_float(x) and not narrow else x
        if kind is None:
            vectors.append(jnp.broadcast_to(x, (1, 1, hidden)))
            continue
        shapes = {
            Kind.SEQUENCE: (steps, rows, hidden),
            Kind.ROW: (steps, rows, 1),
            Kind.HELD: (1, rows, hidden),
        }
        x = jnp.broadcast_to(x, shapes[kind])
        others.append(x[:, :, None] if kind is Kind.SEQUENCE else x)
        described.append(Input(kind, x.dtype))
    if not gates and all(kind is Kind.HELD for kind, _ in described):  # nothing would give T
        others.append(jnp.zeros((steps, rows, 1), bool))
        described.append(Input(Kind.ROW, others[-1].dtype))
    outputs = tuple(real if dtype == real else acc for dtype in output_dtypes)
    form = Form(inner._replace(step=step), real, len(states), len(vectors), (*described,), outputs)
    precision = checks.precision(cell.name, precision)
    settings = passes.Settings(
        form, True, reverse, precision, implementation=implementation, source=source
    )
    packed = jnp.concatenate(vectors, 1) if vectors else None
    recurrent, starts = ([array[None] for array in arrays] for arrays in (recurrent, states))
    operands = Operands([x[:, :, None] for x in gates], recurrent, packed, None, starts, others)
    return settings, operands, places


def run_cell(
    cell: Any, *arguments: Any, gate_factors: Values = (), **options: Any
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
    """
    settings, operands, places = _prepare(cell, *arguments, **options)
    if gate_factors:
        x, w = gate_factors
        operands = factors.offered(settings, operands, x, w[:, None])
    outputs, states = passes.recur(settings, operands)
    return [states[p][0] for p in places], [y[:, :, 0] for y in outputs]


def check_cell(cell: Any, *arguments: Any, **options: Any) -> str | None:
    """Why `run_cell` would be no faster than a plain scan on the default device; None if it would.

    Arrays may be `ShapeDtypeStruct`s. Raises `UnsupportedCell` if no kernel can run both passes.
    """
    platform = native.platform_of(native.default_device())
    if why := native.why_unavailable(platform):
        return why
    plans = []

    def plan(*arguments: Any) -> None:
        settings, operands, _ = _prepare(cell, *arguments, **options)
        program.fullest(settings.form)
        plans.append(passes.forward.plan(settings, platform, *arrays.flat(operands)))

    jax.eval_shape(plan, *arguments)
    return None if plans[0].preferred else plans[0].reason
