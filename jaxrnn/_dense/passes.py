"""The time loop as a forward and a backward primitive, joined by a `custom_vjp`.

The arrays are those of `arrays`, where V and B may each be several axes (V also none): a `vmap`
adds an axis to V if it maps the weights, and to B otherwise. They are merged only on each device's
own shard, so any of them can be sharded.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from string import ascii_uppercase
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxrnn._core import tuning
from jaxrnn._core.primitive import Arrays, Operation, Plan, Shapes, count_bytes
from jaxrnn._core.sharding import Sides
from jaxrnn._cost.rates import Card, Machine
from jaxrnn._dense import arrays, calls, cpu_matmul, half_matmul, program, reference, windows
from jaxrnn._dense.arrays import (
    NO_CAUTION,
    Cotangents,
    Gradients,
    Operands,
    Recurrence,
    Results,
    Size,
)
from jaxrnn._dense.calls import Problem
from jaxrnn._dense.cell import Input, Kind, Product, Silent, TypedCell
from jaxrnn._dense.derivation import any_gradient, derive, silent_results
from jaxrnn._dense.products import asks_for_float64, contract, resized
from jaxrnn._runtime import native
from jaxrnn._step.step import Step, UnsupportedStep

_MOST_STATES = 16  # with held inputs, which take registers as states do
_SCAN_IS_FASTER = "one matrix product a step is faster for so few steps or so many rows"

AxisSizes = dict[str, tuple[Size, ...]]  # a letter of a layout -> the sizes of its axes


def _scan_microseconds(
    settings: Recurrence,
    platform: str,
    device: Mapping[str, object],
    sizes: tuple[int, ...],
    ragged: bool = False,
) -> float:
    from jaxrnn._cost import reference_time  # which imports this module

    machine = Machine(platform, card=Card.described_by(device))
    return reference_time.microseconds(settings, sizes, ragged, machine)


class _PassOperation(Operation[Recurrence]):
    """What the forward and the backward pass share."""

    is_backward: bool
    layouts: Callable[[TypedCell], tuple[Any, Any]]  # of the operands, and of the results
    by_scan: Callable[..., Any]
    by_kernel: Callable[..., Any]

    @abc.abstractmethod
    def dtypes(self, settings: Recurrence) -> Any:
        """The results' dtypes, in the results' own structure; None where one is absent."""

    @abc.abstractmethod
    def program(self, settings: Recurrence, a: Any) -> program.Words: ...

    def windows(self, settings: Recurrence, platform: str, problem: Problem) -> list[int]:
        """The `windows.bounds` of an inference pass that XLA's scan backs up. Others have none."""
        wanted = settings.caution.backup_unroll and problem.inference and min(problem.sizes) > 0
        if not wanted or not (device := native.device(platform)):
            return []
        work = native.modules["plan"].work(problem._asdict(), device)
        if "backup_microseconds" not in work:
            return []
        if settings.caution.one_window or not work["hands_over_part"]:
            return [0, problem.steps]
        scan = _scan_microseconds(settings, platform, device, problem.sizes)
        return windows.bounds(
            problem.steps, tuning.WINDOW_MARGIN * work["tensor_microseconds"] / scan
        )

    def fastest(self, settings: Recurrence, platform: str, a: Any, problem: Problem) -> Problem:
        """The problem, or one with the same results that suits the default device better."""
        return problem

    def apply(self, settings: Recurrence, operands: Any) -> Any:
        """The operation, from `Operands` to `Results`, or from `Cotangents` to `Gradients`."""
        return arrays.named(self.layouts(settings.cell)[1], self(settings, *arrays.flat(operands)))

    def _letters(self, settings: Recurrence, side: int) -> list[str]:
        return list(map(settings.letters, arrays.flat(self.layouts(settings.cell)[side])))

    def _sizes(self, settings: Recurrence, operands: Arrays) -> AxisSizes:
        counts = {"v": settings.set_axes, "b": settings.row_axes}
        sizes: AxisSizes = {"n": (settings.totals,)}
        for letters, array in zip(self._letters(settings, 0), operands, strict=True):
            if array is not None:
                remaining = iter(array.shape)
                for c in letters:
                    sizes[c] = tuple(next(remaining) for _ in range(counts.get(c, 1)))
        for first in settings.cell.products[:1]:
            sizes["h"] = (sizes[arrays.letters_of(0)[0]][0] // first.gates,)
        return sizes

    def results(self, settings: Recurrence, /, *operands: Any) -> Shapes:
        sizes, dtypes = self._sizes(settings, operands), arrays.flat(self.dtypes(settings))
        shapes = ([n for c in own for n in sizes[c]] for own in self._letters(settings, 1))
        pairs = zip(shapes, dtypes, strict=True)
        return [None if t is None else jax.ShapeDtypeStruct(shape, t) for shape, t in pairs]

    def _merged(self, settings: Recurrence, operands: Arrays, run: Callable[..., Any]) -> Arrays:
        """Calls `run(settings, operands, shapes of results)` with V and B as one axis each."""
        sizes = self._sizes(settings, operands)
        merged = [
            None if a is None else a.reshape([math.prod(sizes[c]) for c in letters])
            for letters, a in zip(self._letters(settings, 0), operands, strict=True)
        ]
        plain = settings.replace(set_axes=1, row_axes=1)
        of_operands, of_results = self.layouts(settings.cell)
        shapes = arrays.named(of_results, self.results(plain, *merged))
        found = arrays.flat(run(plain, arrays.named(of_operands, merged), shapes))
        results = zip(found, self.results(settings, *operands), strict=True)
        return [None if result is None else a.reshape(result.shape) for a, result in results]

    def problem(
        self, settings: Recurrence, platform: str, operands: Arrays
    ) -> tuple[Problem, Size]:
        """The problem, and the bytes of workspace, which may be symbolic."""
        size = {c: math.prod(axes) for c, axes in self._sizes(settings, operands).items()}
        if not isinstance(size["h"], int):
            raise ValueError(f"{self.label(settings)}: the hidden size {size['h']} is symbolic.")
        groups = size["v"] * size["d"]
        sizes: Any = {"groups": groups, "batch": size["b"], "steps": size["t"], "hidden": size["h"]}
        named = arrays.named(self.layouts(settings.cell)[0], operands)
        problem = Problem(
            self.program(settings, named),
            settings.cell.real.name,
            settings.exact,
            settings.needs_gradient is None,
            named.lengths is not None,
            **jax.tree.map(lambda n: n if isinstance(n, int) else -1, sizes),
        )
        problem = self.fastest(settings, platform, named, problem)
        fixed, per_group, per_row = native.modules["plan"].workspace(problem._asdict(), platform)
        return problem, fixed + groups * (per_group + size["b"] * per_row)

    def label(self, settings: Recurrence, transposed: bool = False) -> str:
        side = "backward" if self.is_backward != transposed else "forward"
        return f"{settings.cell.name}_{side}"

    def step(self, settings: Recurrence) -> str:
        return str(settings.cell.step)

    def source(self, settings: Recurrence) -> str | None:
        return settings.source

    def axes(self, settings: Recurrence) -> Sides:
        operands, results = map(arrays.flat, self.layouts(settings.cell))
        return list(map(settings.labels, operands)), list(map(settings.labels, results))

    def with_mapped_axis(
        self, settings: Recurrence, mapped: Sequence[bool]
    ) -> tuple[Recurrence, str]:
        layouts = zip(mapped, self._letters(settings, 0), strict=True)
        if any(is_mapped and "b" not in layout for is_mapped, layout in layouts):
            return settings.replace(set_axes=settings.set_axes + 1), "set0"
        return settings.replace(row_axes=settings.row_axes + 1), "row0"

    def why_no_derivative(self, settings: Recurrence) -> str:
        return settings.cell.refusal or super().why_no_derivative(settings)

    def reference(self, settings: Recurrence, /, *operands: Any) -> Arrays:
        return self._merged(settings, operands, self.by_scan)

    def plan(self, settings: Recurrence, platform: str, /, *operands: Any) -> Plan:
        if refusal := settings.cell.refusal:
            return Plan(None, refusal)
        if settings.cell.real != jnp.float64 and asks_for_float64(settings.precision):
            return Plan(None, f"precision={settings.precision} asks for products in float64")
        problem, workspace = self.problem(settings, platform, operands)
        plan = native.modules["plan"].plan(problem._asdict(), platform, native.device(platform))
        preferred, why = plan["preferred"], plan["reason"]
        if "microseconds" in plan and settings.implementation != "native":
            scan = _scan_microseconds(
                settings, platform, plan["device"], plan["sizes"], problem.ragged
            )
            if scan < plan["microseconds"]:
                preferred, why = False, _SCAN_IS_FASTER
        count = len(self.windows(settings, platform, problem)[1:])
        after = "one window" if count == 1 else f"{count} windows"
        backup = f"XLA's scan is the backup, after {after} of time" if count else ""
        reason = "; ".join(filter(None, (why, plan["detail"], backup)))
        return Plan(plan["kernel"], reason, preferred, workspace, plan["figures"])

    def kernel(self, settings: Recurrence, platform: str, /, *operands: Any) -> Arrays:
        problem, workspace = self.problem(settings, platform, operands)

        def call(settings: Recurrence, a: Operands | Cotangents, shapes: Any) -> Any:
            real = settings.cell.real
            narrow = [w if w.dtype == real else w.astype(real) for w in a.recurrent]
            a = a._replace(recurrent=narrow)
            if isinstance(a, Operands) and (bounds := self.windows(settings, platform, problem)):
                kernel = calls.Forward(settings, problem, workspace, a, shapes)
                return windows.forward(kernel, bounds)
            return self.by_kernel(settings, problem, workspace, a, shapes)

        return self._merged(settings, operands, call)


class _Forward(_PassOperation):
    is_backward = False
    layouts = staticmethod(arrays.forward_layouts)
    by_scan = staticmethod(reference.forward)
    by_kernel = staticmethod(calls.forward)

    def dtypes(self, settings: Recurrence) -> Results:
        cell = settings.cell
        outputs = [None if i in settings.unused else t for i, t in enumerate(cell.outputs)]
        saved = jax.tree.map(lambda _: None, self.layouts(cell)[1].residuals)
        if settings.needs_gradient is not None:
            saved = jax.tree.map(lambda s: s.dtype, derive(cell, settings.needs_gradient).residuals)
        return Results(outputs, [cell.acc] * cell.states, saved)

    def program(self, settings: Recurrence, a: Operands, scaled: bool = False) -> program.Words:
        return program.forward(settings.cell, settings.needs_gradient, settings.unused, scaled)

    def fastest(self, settings: Recurrence, platform: str, a: Any, problem: Problem) -> Problem:
        """Given the gates' factors, the loop may form x·W itself, or take it from float16."""
        if a.x is None or a.w is None or settings.any_device or min(*problem.sizes, a.x.size) < 1:
            return problem
        if platform == "cpu" and cpu_matmul.gains_in_loop(problem, a.w):
            return problem._replace(features=a.x.shape[-1])
        if not (device := native.device(platform)):
            return problem
        inside = problem._replace(features=a.x.shape[-1] + -a.x.shape[-1] % 8)
        if native.modules["plan"].gains_by_features(inside._asdict(), device):
            return inside
        positions = problem.batch * problem.steps
        as_half = not (settings.exact or settings.caution.tf32_products)
        if not as_half or not half_matmul.gains_in_gates(platform, positions, a.w):
            return problem
        try:
            scaled = problem._replace(program=self.program(settings, a, True), scaled=True)
        except UnsupportedStep:  # it was at a limit already
            return problem
        # One more input may cost a large cell its best shape.
        longest = tuning.HALF_LOOP_SLOWDOWN * problem.microseconds(device)
        return problem if scaled.microseconds(device) > longest else scaled

    def differentiable(self, settings: Recurrence) -> Callable[..., Arrays] | None:
        # The `custom_vjp` comes in only now, after every `vmap` inside the gradient has added its
        # axis. Batched itself, it would form a weight gradient per example, and then sum them.
        plain = settings.implementation == "xla" or settings.cell.refusal
        return None if plain or settings.differentiated else _differentiable

    def reached(self, settings: Recurrence, given: Sequence[bool]) -> Sequence[bool]:
        cell, (operands, results) = settings.cell, self.layouts(settings.cell)
        outputs, states, _ = arrays.named(results, given)
        silent = silent_results(cell, cell.floats, Silent.of(states, outputs))
        d = derive(cell, cell.floats, silent).step.outputs
        products = list(map(any_gradient, cell.by_product(d["d_products"])))
        gates = list(map(any_gradient, cell.by_product(d["d_gates"])))
        # A row that takes no step passes its states' cotangents on as they are.
        starts = [has or any_gradient([v]) for has, v in zip(states, d["d_states"], strict=True)]
        starts[0] |= any(products[:1])  # the operand
        d_inputs = iter(d["d_inputs"])
        inputs = [is_float and any_gradient([next(d_inputs)]) for is_float in cell.floats]
        found = {"gates": gates, "recurrent": products, "states": starts, "inputs": inputs}
        return arrays.flat(jax.tree.map(lambda _: True, operands)._replace(**found))

    def for_vmap(
        self, settings: Recurrence, mapped: Sequence[bool]
    ) -> Callable[..., Arrays] | None:
        """Vectors that are mapped without R become held inputs, so that R is not copied."""
        cell, layouts = settings.cell, self.layouts(settings.cell)[0]
        is_mapped = arrays.named(layouts, mapped)
        held = cell.vectors + sum(i.kind is Kind.HELD for i in cell.inputs)
        fits = settings.needs_gradient is None and cell.states + held <= _MOST_STATES
        if any(is_mapped.recurrent) or not is_mapped.vectors or not fits:
            return None

        def by_rows(settings: Recurrence, *operands: Any) -> Arrays:
            a, size = arrays.named(layouts, operands), self._sizes(settings, operands)
            lead = *size["v"], *size["d"]
            rows = range(len(lead), len(lead) + settings.row_axes)
            vectors = jnp.expand_dims(a.vectors, tuple(rows))
            shape = *lead, *size["b"], *size["h"]
            inputs = [jnp.broadcast_to(v, shape) for v in jnp.unstack(vectors, axis=-2)]
            described = (Input(Kind.HELD, cell.acc),) * cell.vectors + cell.inputs
            own = cell.step.inputs
            ports = {**own, "vectors": (), "inputs": own["vectors"] + own["inputs"]}
            held = dataclasses.replace(cell, step=Step(ports, cell.step.outputs), inputs=described)
            wider = settings.replace(cell=held)
            return self(wider, *arrays.flat(a._replace(vectors=None, inputs=[*inputs, *a.inputs])))

        return by_rows

    def for_export(self, settings: Recurrence) -> Recurrence:
        return settings.replace(any_device=True, caution=NO_CAUTION)

    def without_unused(self, settings: Recurrence, used: Sequence[bool]) -> Recurrence:
        outputs, _, residuals = arrays.named(self.layouts(settings.cell)[1], used)
        return settings.replace(
            unused=tuple(i for i, is_used in enumerate(outputs) if not is_used),
            needs_gradient=settings.needs_gradient if any(arrays.flat(residuals)) else None,
        )

    def reserve_bytes(self, settings: Recurrence, *operands: Any) -> int:
        results = arrays.named(self.layouts(settings.cell)[1], self.results(settings, *operands))
        return count_bytes(arrays.flat(results.residuals))


class _Backward(_PassOperation):
    is_backward = True
    layouts = staticmethod(arrays.backward_layouts)
    by_scan = staticmethod(reference.backward)
    by_kernel = staticmethod(calls.backward)

    def dtypes(self, settings: Recurrence) -> Gradients:
        gradients = derive(settings.cell, settings.needs_gradient).gradients
        return jax.tree.map(lambda stream: stream.dtype, gradients)

    def program(self, settings: Recurrence, a: Cotangents) -> program.Words:
        return program.backward(settings.cell, settings.needs_gradient, a.absent())


forward = _Forward("recurrence_forward")
backward = _Backward("recurrence_backward")


def recur(settings: Recurrence, operands: Operands) -> tuple[list[Array], list[Array]]:
    """The outputs and the final states."""
    outputs, states, _ = forward.apply(settings, operands)
    return outputs, states


def _differentiable(settings: Recurrence, *operands: Any) -> Arrays:
    settings = settings.replace(differentiated=True)
    layouts, results = forward.layouts(settings.cell)
    outputs, states = _with_gradient(settings, arrays.named(layouts, operands))
    return [*outputs, *states, *(None for _ in arrays.flat(results.residuals))]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(settings: Recurrence, operands: Operands) -> Any:
    return forward.apply(settings, operands)[:2]


def _save(settings: Recurrence, primals: Operands) -> tuple[Any, Any]:
    """The forward rule: the results, and the first fields of `Cotangents`."""
    a = custom_vjp_primal_tree_values(primals)
    pairs = zip(primals.inputs, settings.cell.floats, strict=True)
    needed = tuple(bool(x.perturbed and is_float) for x, is_float in pairs)
    outputs, states, residuals = forward.apply(settings.replace(needs_gradient=needed), a)
    if (
        settings.cell.is_tangent
    ):  # its gradient reads none of them, so the forward pass need not run
        residuals = jax.tree.map(jnp.zeros_like, residuals)
    # Which states and inputs get a gradient, as structure with no arrays.
    wanted = jax.tree.map(lambda _: (), a.states), [() if needs else None for needs in needed]
    return (outputs, states), ((residuals, a.recurrent, a.vectors, a.lengths, a.inputs), wanted)


def _weight_gradient(
    settings: Recurrence, weights: Array, shape: Product, operand: Array, d_products: Array
) -> Array:
    """operandᵀ · d_products, summed over all steps and rows: one large product after the loop."""
    sets, rows = settings.set_axes, settings.row_axes
    v, summed = ascii_uppercase[:sets], ascii_uppercase[sets : sets + rows + 1]
    sharding = jax.typeof(weights).sharding
    return contract(
        f"{v}{summed}dh,{v}{summed}dw->{v}dhw",
        resized(operand, 1, shape.depth),
        resized(d_products, shape.gates, shape.width),
        settings.precision,
        sharding if sharding.mesh.explicit_axes else None,
        native=True,
        as_half=not settings.caution.tf32_products,
        dtype=weights.dtype,
    )


def _gradient(settings: Recurrence, saved: Any, cotangents: Any) -> tuple[Operands]:
    """The backward rule: the backward loop, and then the sums over rows that it leaves open."""
    kept, (states, inputs) = saved
    settings = settings.replace(needs_gradient=tuple(i is not None for i in inputs))
    given = ([None if isinstance(c, SymbolicZero) else c for c in side] for side in cotangents)
    a: Any = Cotangents(*kept, *given)
    d = backward.apply(settings, a)

    cell, sets, rows = settings.cell, settings.set_axes, settings.row_axes
    operands = [a.residuals.states[0], *a.residuals.operands]
    d_products = [g if own is None else own for g, own in zip(d.gates, d.products, strict=True)]
    of_product = functools.partial(_weight_gradient, settings)
    d_recurrent = list(map(of_product, a.recurrent, cell.products, operands, d_products))
    vectors = cell.trained_vectors
    d_vectors, d_inputs, held = None, list(d.inputs), iter(range(vectors, settings.totals))
    if vectors:
        d_vectors = d.totals[..., :vectors, :].sum(tuple(range(sets + 1, sets + 1 + rows)))
    for i, (kind, dtype) in enumerate(cell.inputs):
        if inputs[i] is not None and kind is not Kind.SEQUENCE:
            total = d.totals[..., next(held), :] if kind is Kind.HELD else d_inputs[i].sum(-1)
            d_inputs[i] = total.astype(dtype)
    d_states = [None if had is None else s for had, s in zip(states, d.states, strict=True)]
    return (Operands(d.gates, d_recurrent, d_vectors, None, d_states, d_inputs),)


_with_gradient.defvjp(_save, _gradient, symbolic_zeros=True)
