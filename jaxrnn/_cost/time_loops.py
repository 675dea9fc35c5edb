"""The work of jaxrnn's own time loops, from what their planner knows."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxrnn._core import tuning
from jaxrnn._core.types import PyTree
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
_CACHED_UNITS = 2**16  # as in native/cpu/interpreter.cc
_BLOCK_THREADS, _RESIDENT_THREADS = 256, 1024  # of a GPU's block, and of a multiprocessor


class Detour(NamedTuple):
    """What runs before a scan takes over, and the share of the steps that are left for it."""

    work: Work
    share: float


def _shards(eqn: JaxprEqn) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(local_shape(a), a.dtype) for a in map(type_of, eqn.invars)]


def _plan(problem: Problem, machine: Machine) -> PyTree:
    """What the planner knows of a pass's work, by the names in native/ffi/plan_module.cc."""
    return native.modules["plan"].work(problem._asdict(), native.device(machine.platform))


def _problem(eqn: JaxprEqn, machine: Machine) -> tuple[Problem, int, list[int]]:
    """The planner's problem, the bytes of its workspace, and the bounds of any windows."""
    call = eqn.params["call"]
    operation, settings, platform = call.operation, call.settings, machine.platform
    problem, workspace = operation.problem(settings, platform, call.operands(_shards(eqn)))
    return problem, workspace, operation.windows(settings, platform, problem)


def reference(eqn: JaxprEqn, machine: Machine) -> tuple[ClosedJaxpr, list[Detour]] | None:
    """The plain scan that runs in the equation's place, if any, and the ways by which it may come.

    It runs if the planner declines the pass, or after a window that hands rows over.
    """
    call, shards, detours = eqn.params["call"], _shards(eqn), [Detour(rates.no_work(), 1)]
    if call.operation.choose(call, machine.platform, shards).kernel:
        if not machine.worst_values or eqn.primitive not in PRIMITIVES:
            return None
        problem, _, bounds = _problem(eqn, machine)
        if not bounds:
            return None
        detours, plan = [], _plan(problem, machine)
        for count, begin in enumerate(bounds[:-1], 1):
            run = bounds[: count + 1] if plan["hands_over_part"] else [0, 1]
            work = _of_windows(problem, run, machine)
            work["turn_to_scan"] = 1
            if problem.scaled:  # the product itself is counted as the scan's operand
                work["redone_multiply_add"] += _gates_size(eqn)
            detours.append(Detour(work, 1 - begin / problem.steps))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(call.flatten(call.operation.reference))(*shards), detours


def _of_windows(problem: Problem, bounds: list[int], machine: Machine) -> Work:
    """The work of the windows between these bounds, and of asking the host afterwards."""
    work, machine = rates.no_work(), dataclasses.replace(machine, worst_values=False)
    for begin, end in itertools.pairwise(bounds):
        rates.add(work, _work(problem._replace(steps=end - begin), machine)[0])
    work["windows"], work["window"] = 1, len(bounds[2:])
    work["window_launch"] = work["window"] * _plan(problem, machine)["launches"]
    return work


def _operands(eqn: JaxprEqn, values: Iterable[object]) -> PyTree:
    """A value for each of a pass's operands, by name."""
    call = eqn.params["call"]
    return arrays.named(call.operation.layouts(call.settings.cell)[0], call.operands(values))


def _gates_size(eqn: JaxprEqn) -> int:
    """The multiply-adds of x·W, from the factors that a forward pass is offered."""
    a = _operands(eqn, _shards(eqn))
    return int(a.x.size * math.prod(a.w.shape[-2:]))


def describe(kernel: Fusion, eqn: JaxprEqn, machine: Machine) -> list[Buffer]:
    """Fills in the kernel of a forward or a backward pass, and returns the buffers it reads."""
    call, shards = eqn.params["call"], _shards(eqn)
    operation, settings = call.operation, call.settings
    problem, workspace, bounds = _problem(eqn, machine)
    work, kernel.threads = _work(problem, machine) if min(problem.sizes) else (rates.no_work(), 1)
    kernel.own = Cost(work, workspace)
    if bounds:  # each window has final states of its own
        kernel.own.work = _of_windows(problem, bounds, machine)
        states = settings.cell.states * problem.groups * problem.batch * problem.hidden
        kernel.own.peak += 4 * states * len(bounds)
    # Where only the backup runs, its estimate has the reading and writing in it.
    kernel.own_is_all = bool(work["backup_microsecond"] and not work["tensor_microsecond"])
    kernel.in_place = calls.written_in_place(settings, problem, operation.is_backward)
    a = _operands(eqn, range(len(shards)))
    if operation.is_backward:
        unread = [i for i, is_empty in calls.backward_sequences(settings, problem, a) if is_empty]
        unread += a.residuals.operands  # which only the products after the loop read
    else:
        unread = a.gates[:1] if problem.features or problem.scaled else [a.x, a.w]
        unread += [a.gates[k] for k in program.unread_gates(settings.cell, settings.needs_gradient)]
    if problem.scaled:  # XLA forms x·W, from copies in float16
        x, w = shards[a.x], shards[a.w]
        kernel.own.work["multiply_add"] += _gates_size(eqn) / 2
        kernel.own.work["redone_multiply_add"] += _gates_size(eqn) * machine.worst_values
        kernel.own.peak += 2 * (x.size + w.size) + (0 if kernel.in_place else 4 * shards[0].size)
    return [buffer for i, buffer in enumerate(kernel.root.inputs) if i not in unread]


def _work(problem: Problem, machine: Machine) -> tuple[Work, int]:
    """A pass's work, apart from reading operands and writing results, and its count of threads."""
    device, plan = native.device(machine.platform), _plan(problem, machine)
    groups, batch, steps, hidden = problem.sizes
    rows, item = groups * batch, 8 if problem.dtype == "float64" else 4
    kinds = collections.Counter(map(machine.arithmetic, plan["operations"]))
    rounds = max(len(plan["matrices"]), 1) + plan["reductions"]
    work = rates.no_work()
    for kind, count in kinds.items():
        work[f"own_{kind}"] = count * rows * hidden * steps * item / 4
    if device:
        resident = device["multiprocessors"] * _RESIDENT_THREADS
        if "tensor_microseconds" in plan:
            work["tensor_microsecond"] = plan["tensor_microseconds"]
            if machine.worst_values and "backup_microseconds" in plan:
                if not plan["hands_over_part"]:
                    work.clear()
                work["backup_microsecond"] = plan["backup_microseconds"]
        elif "resident_clocks" in plan:
            work["resident_clock"] = plan["resident_clocks"]
        elif rounds > 1 or plan["matrices"]:
            waves = math.ceil(rows * _BLOCK_THREADS / resident)
            work["general_step"] = waves * steps * rounds * math.ceil(hidden / _BLOCK_THREADS)
            weight_bytes = steps * item * sum(map(math.prod, plan["matrices"]))
            work["general_byte"], work["far_byte"] = waves * weight_bytes, rows * weight_bytes
        else:
            work["own_wave"] = math.ceil(rows * hidden / resident)
            work["own_step"] = steps * work["own_wave"]
        work["own_dispatch"] = steps * sum(tuning.LATENCIES[kind] * n for kind, n in kinds.items())
        return work, 1

    threads = min(machine.threads(plan["cpu_nanoseconds"] / tuning.THREAD_NANOSECONDS), rows)
    tasks = max(groups * math.ceil(batch / _TASK_ROWS), threads)
    matrices = plan["matrices"] + [(problem.features, m[1]) for m in plan["matrices"][:1]]
    lanes = _VECTOR_BYTES // item
    weights = sum(depth * math.ceil(width / lanes) * _VECTOR_BYTES for depth, width in matrices)
    work["group"] = tasks
    work["own_step"] = tasks * steps * rounds
    # The interpreter takes a long row by itself, and a task's short ones together.
    fewest_vectors = 2 if batch > 1 and batch * steps * hidden > _CACHED_UNITS else 4
    blocks = rows if hidden >= fewest_vectors * lanes else tasks
    work["own_dispatch"] = steps * kinds.total() * blocks
    work["own_row"] = rows * steps * (plan["sequences"] + 2 * rounds)
    if hidden < 4 * lanes and batch > 1:
        work["own_short_row"], work["own_short_curve"] = work["own_row"], work["own_curve"]
    work["own_byte"] = rows * steps * plan["sequences"] * hidden * item
    is_near = rows * steps * hidden * item <= tuning.NEAR_BYTES[0]
    work["own_far_byte"] = 0 if is_near else work["own_byte"]
    jump = "own_far_jump" if batch > threads * _TASK_ROWS else "own_jump"
    work[jump] = tasks * steps * plan["sequences"] * (tasks > 1)
    # The fewest bytes that a thread writes to one array in a step. A reduction gives one number.
    narrowest = rows / threads * (1 if plan["reductions"] else hidden) * item
    work["own_shared_line"] = steps * (threads > 1 and narrowest <= 2 * _VECTOR_BYTES)
    work["own_reduction"] = rows * steps * plan["reductions"]
    work["own_multiply_add"] = rows * steps * weights / 4
    cached = "own_weight_byte" if weights <= tuning.OWN_NEAR_BYTES else "own_far_weight_byte"
    rate = cached if weights <= tuning.FAR_BYTES else "far_byte"
    work[rate] = tasks * steps * weights
    rates.overlap(work, "own_multiply_add", [rate], machine)
    work["own_packed_byte"] = groups * weights
    return work, threads
