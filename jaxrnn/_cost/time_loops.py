"""The work of jaxrnn's own time loops, from what their planner knows."""

import collections
import math

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxrnn._core import tuning
from jaxrnn._cost import rates
from jaxrnn._cost.flat import Buffer, local_shape, type_of
from jaxrnn._cost.fusion import Cost, Fusion
from jaxrnn._cost.rates import Machine, Work
from jaxrnn._dense import arrays, calls, passes, program
from jaxrnn._dense.calls import Problem
from jaxrnn._runtime import native

PRIMITIVES = (passes.forward.primitive, passes.backward.primitive)
_VECTOR_BYTES = 64
_TASK_ROWS = 48  # as in native/plan/cpu_plan.h
_BLOCK_THREADS, _RESIDENT_THREADS = 256, 1024  # of a GPU's block, and of a multiprocessor


def _shards(eqn: JaxprEqn) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(local_shape(a), a.dtype) for a in map(type_of, eqn.invars)]


def reference(eqn: JaxprEqn, machine: Machine) -> ClosedJaxpr | None:
    """The plain scan that runs in the equation's place, if the planner declines it."""
    call, shards = eqn.params["call"], _shards(eqn)
    if call.operation.choose(call, machine.platform, shards).kernel:
        return None
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(call.flatten(call.operation.reference))(*shards)


def describe(kernel: Fusion, eqn: JaxprEqn, machine: Machine) -> list[Buffer]:
    """Fills in the kernel of a forward or a backward pass, and returns the buffers it reads."""
    call, shards = eqn.params["call"], _shards(eqn)
    operation, settings = call.operation, call.settings
    problem, workspace = operation.problem(settings, machine.platform, call.operands(shards))
    work, kernel.threads = _work(problem, machine) if min(problem.sizes) else (rates.no_work(), 1)
    kernel.own = Cost(work, workspace)
    kernel.in_place = calls.written_in_place(settings, problem, operation.is_backward)
    if operation.is_backward:
        return kernel.root.inputs
    a = arrays.named(operation.layouts(settings.cell)[0], call.operands(range(len(shards))))
    if problem.scaled:  # XLA forms x·W, from copies in float16
        x, w = shards[a.x], shards[a.w]
        work["multiply_add"] += x.size * math.prod(w.shape[-2:]) / 2
        kernel.own.peak += 2 * (x.size + w.size) + (0 if kernel.in_place else 4 * shards[0].size)
    unread = a.gates[:1] if problem.features or problem.scaled else [a.x, a.w]
    unread += [a.gates[k] for k in program.unread_gates(settings.cell, settings.needs_gradient)]
    return [buffer for i, buffer in enumerate(kernel.root.inputs) if i not in unread]


def _work(problem: Problem, machine: Machine) -> tuple[Work, int]:
    """A pass's work, apart from reading operands and writing results, and its count of threads."""
    device = native.device(machine.platform)
    plan = native.modules["plan"].work(problem._asdict(), device)
    groups, batch, steps, hidden = problem.sizes
    rows, item = groups * batch, 8 if problem.dtype == "float64" else 4
    kinds = collections.Counter(
        rates.PROGRAM_RATES.get(name, "cheap") for name in plan["operations"]
    )
    rounds = max(len(plan["matrices"]), 1) + plan["reductions"]
    work = rates.no_work()
    for kind, count in kinds.items():
        work[f"own_{kind}"] = count * rows * hidden * steps * item / 4
    if device:
        resident = device["multiprocessors"] * _RESIDENT_THREADS
        if "tensor_microseconds" in plan:
            work["tensor_microsecond"] = plan["tensor_microseconds"]
        elif "resident_clocks" in plan:
            work["resident_clock"] = plan["resident_clocks"]
        elif rounds > 1 or plan["matrices"]:
            waves = math.ceil(rows * _BLOCK_THREADS / resident)
            work["general_step"] = waves * steps * rounds * math.ceil(hidden / _BLOCK_THREADS)
            work["far_byte"] = rows * steps * item * sum(map(math.prod, plan["matrices"]))
        else:
            work["own_step"] = steps * math.ceil(rows * hidden / resident)
        work["own_dispatch"] = steps * sum(tuning.LATENCIES[kind] * n for kind, n in kinds.items())
        return work, 1

    threads = min(machine.threads(plan["cpu_nanoseconds"]), rows)
    tasks = max(groups * math.ceil(batch / _TASK_ROWS), threads)
    matrices = plan["matrices"] + [(problem.features, m[1]) for m in plan["matrices"][:1]]
    lanes = _VECTOR_BYTES // item
    weights = sum(depth * math.ceil(width / lanes) * _VECTOR_BYTES for depth, width in matrices)
    work["group"] = tasks
    work["own_step"] = tasks * steps * rounds
    work["own_dispatch"] = steps * kinds.total() * (rows if hidden >= 4 * lanes else tasks)
    work["own_row"] = rows * steps * (plan["sequences"] + 2 * rounds)
    work["own_short_row"] = work["own_row"] * (hidden < 4 * lanes and batch > 1)
    work["own_byte"] = rows * steps * plan["sequences"] * hidden * item
    work["own_jump"] = tasks * steps * plan["sequences"] * (tasks > 1)
    work["own_reduction"] = rows * steps * plan["reductions"]
    work["own_multiply_add"] = rows * steps * weights / 4
    rate = machine.byte(weights)
    work["own_weight_byte" if rate == "near_byte" else rate] = tasks * steps * weights
    work["own_packed_byte"] = groups * weights
    return work, threads
