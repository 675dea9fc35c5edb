"""Fits the constants by which the planner ranks the kernels on tensor cores and matrix cores.

`measure FILE` times every plan of a cell's two loops on an NVIDIA GPU, or with `--portable` the
likeliest plans of the portable kernel, under AMD's limits. `fit FILE` needs no GPU,
and prints the table for native/plan/step_costs.h.
"""

import argparse
import itertools
import json
import math
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from benchmarks import timing
from benchmarks.__main__ import DEVICE_LIMITS
from jaxrnn._dense import arrays, passes
from jaxrnn._layers.cells import RNN, GRUCell, LSTMCell
from jaxrnn._runtime import native

planner = native.modules["plan"]
Costs = dict[str, float]
Sweep = dict[str, Any]  # "device", and "problems": each a problem and its (shape, tiles, µs)

CELLS = {"lstm": (LSTMCell(), 4), "gru": (GRUCell(), 4), "tanh": (RNN["tanh"], 1)}  # and vectors
PORTABLE_PLANS = 4  # of a problem. Each is a kernel to compile, and there may be a hundred.
ROUND_MICROSECONDS = 1500
PULL = 0.1  # moving a constant by a tenth weighs as much as missing one time by a hundredth
# A captured graph would replay the first plan for all the others.
_NO_GRAPHS: dict[str, Any] = {"xla_gpu_enable_command_buffer": ""}


class Case(NamedTuple):
    """One pass at one size. `run(gates, others)` consumes the gates, and returns new ones first."""

    problem: dict[str, Any]
    draw: Callable[[Any], Any]  # from a vector of noise to (gates, others)
    run: Callable[[Any, Any], Any]


def case(
    backward: bool, dtype: str, steps: int, batch: int, hidden: int, name: str = "lstm"
) -> Case:
    real, (cell, count) = jnp.dtype(dtype), CELLS[name]
    settings = arrays.Recurrence(
        cell=cell.cell(real, vectors=count),
        time_major=True,
        reverse=False,
        precision=jax.lax.Precision.DEFAULT,
        needs_gradient=(),
        implementation="native",
        set_axes=1,  # as the kernel takes its arrays, which leaves XLA nothing to reshape
        differentiated=True,
    )
    gates = jax.ShapeDtypeStruct((1, steps, batch, 1, cell.gates * hidden), real)
    recurrent = jax.ShapeDtypeStruct((1, 1, hidden, cell.gates * hidden), real)
    vectors = jax.ShapeDtypeStruct((1, 1, count, hidden), jnp.float32)
    states = [None] * cell.states
    shapes = arrays.flat(arrays.Operands([gates], [recurrent], vectors, None, states, []))
    if backward:
        results = passes.forward.results(settings, *shapes)
        y, _, saved = arrays.named(passes.forward.layouts(settings.cell)[1], results)
        shapes = arrays.flat(arrays.Cotangents(saved, [recurrent], vectors, None, [], y, states))
    operation = passes.backward if backward else passes.forward

    def draw(noise: Any) -> Any:
        def fill(a: Any) -> Any:
            scale = hidden**-0.5 if a is recurrent else 1
            return jnp.resize((scale * noise).astype(a.dtype), a.shape)

        return fill(shapes[0]), jax.tree.map(fill, shapes[1:])

    def run(gates: Any, others: Any) -> Any:
        results = operation.apply(settings, [gates, *others])
        (gates,) = results.gates if backward else results.residuals.gates
        return gates, [a for a in jax.tree.leaves(results) if a is not gates]

    return Case(operation.problem(settings, "cuda", shapes)[0]._asdict(), draw, run)


def plans_of(problem: Any, device: Any) -> dict[tuple[int, int], float]:
    """The plans to time, with their estimates."""
    estimates = planner.estimates(problem, device, planner.costs)
    if device["tensor_cores"]:
        return dict(estimates)
    return {plan: estimates[plan] for plan in sorted(estimates, key=estimates.get)[:PORTABLE_PLANS]}


def warm_cache(pool: Executor, cases: Sequence[Case], device: Any, architecture: str) -> None:
    sources = {
        text
        for c in cases
        for plan in plans_of(c.problem, device)
        for title, text in planner.sources(c.problem, device | {"only": plan}).items()
        if title.startswith(("shape", "portable matrix"))
    }
    print(f"compiling {len(sources)} kernels", flush=True)
    list(pool.map(lambda text: native.compile_source(text, architecture), sources))


def compile_case(pool: Executor, c: Case, noise: Any) -> list[Any]:
    """The futures of `draw` and `run`. The gates are donated, or XLA would copy them each call."""
    draw = jax.jit(c.draw).lower(noise)
    run = jax.jit(c.run, donate_argnums=0).lower(*draw.out_info)
    return [pool.submit(lowered.compile, _NO_GRAPHS) for lowered in (draw, run)]


def time_plans(
    problem: Any, device: Any, run: Any, operands: Any, restrict: Callable[[Any], None]
) -> Iterator[tuple[int, int, float]]:
    """The handler plans when it runs, so one program serves for every plan."""
    gates, others = operands

    def microseconds(calls: int) -> float:
        nonlocal gates
        start = time.perf_counter()
        for _ in range(calls):
            gates = run(gates, others)[0]
        gates.block_until_ready()
        return (time.perf_counter() - start) * 1e6 / calls

    try:
        for (shape, tiles), estimate in plans_of(problem, device).items():
            restrict({"only": (shape, tiles)})
            microseconds(1)  # loads the kernel
            calls = math.ceil(ROUND_MICROSECONDS / estimate)
            yield shape, tiles, min(microseconds(calls) for _ in range(2 if calls > 1 else 1))
    finally:
        restrict(None)


def sweep(
    path: Path, cases: Sequence[Case], device: Any, restrict: Callable[[Any], None], pool: Executor
) -> None:
    noise = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, 65521).astype(np.float32))
    jobs = [compile_case(pool, c, noise) for c in cases]
    programs = [[job.result() for job in pair] for pair in jobs]
    print(f"timing {len(cases)} problems", flush=True)
    with path.open("w") as file:  # a line at a time, so that a run cut short is of use
        print(json.dumps({"machine": timing.machine(), "device": device}), file=file)
        for c, (draw, run) in zip(cases, programs, strict=True):
            times = list(time_plans(c.problem, device, run, draw(noise), restrict))
            print(json.dumps({"problem": c.problem, "times": times}), file=file, flush=True)


def measure(options: argparse.Namespace) -> None:
    gpu = jax.devices()[0]
    device = native.device("cuda")
    if not device or not device["tensor_cores"]:
        raise SystemExit(f"measure needs an NVIDIA GPU of sm_80 or later, but JAX has {gpu}.")
    cuda = native.modules["cuda"]
    architecture = "sm_" + gpu.compute_capability.replace(".", "") + "a" * device["warpgroups"]

    def restrict(more: Any) -> None:
        cuda.restrict((DEVICE_LIMITS["amd"] if options.portable else {}) | (more or {}))

    restrict(None)
    device = cuda.device(gpu.local_hardware_id)
    sizes = options.dtypes, [options.steps], options.batch, options.hidden, options.cells
    cases = list(itertools.starmap(case, itertools.product((False, True), *sizes)))
    cases = [c for c in cases if plans_of(c.problem, device)]
    random.Random(0).shuffle(cases)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        warm_cache(pool, cases, device, architecture)
        sweep(options.file, cases, device, restrict, pool)


def load(path: Path) -> Sweep:
    head, *problems = map(json.loads, path.read_text().splitlines())
    return {**head, "problems": problems}


def compare(data: Sweep, costs: Costs, **changes: int) -> Iterator[Any]:
    """For each problem, the estimated and the measured times of its plans, as two rows."""
    for entry in data["problems"]:
        estimates = planner.estimates(entry["problem"] | changes, data["device"], costs)
        yield np.array([(estimates[shape, tiles], us) for shape, tiles, us in entry["times"]]).T


def errors(data: Sweep, costs: Costs) -> Any:
    return np.concatenate([np.log(estimated / us) for estimated, us in compare(data, costs)])


def losses(data: Sweep, costs: Costs) -> Any:
    """How much slower each chosen plan is than the best. The planner chooses as if T were 128."""
    pairs = compare(data, costs, steps=128)
    return np.array([us[estimated.argmin()] / us.min() - 1 for estimated, us in pairs])


def fit(data: Sweep) -> Costs:
    def scaled(logs: Any) -> Costs:
        pairs = zip(planner.costs.items(), logs, strict=True)
        return {name: value * math.exp(log) for (name, value), log in pairs}

    found = optimize.least_squares(
        lambda logs: np.concatenate([errors(data, scaled(logs)), PULL * logs]),
        np.zeros(len(planner.costs)),
        ftol=1e-4,
    )
    return {name: float(f"{value:.3g}") for name, value in scaled(found.x).items()}


def report(data: Sweep) -> None:
    fitted = fit(data)
    for title, costs in (("present", planner.costs), ("fitted", fitted)):
        error, lost = errors(data, costs), losses(data, costs)
        print(
            f"{title}: {len(error)} estimates are off by {np.sqrt(np.mean(error**2)):.1%} (rms); "
            f"{len(lost)} chosen plans lose {lost.mean():.1%} on average, {lost.max():.1%} at worst"
        )
    for name, value in fitted.items():
        print(f"COST({name}, {value})")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("measure", "fit"))
    parser.add_argument("file", type=Path, help="the times, as lines of JSON")
    hidden = [64, 128, 256, 512, 650, 1024, 1536, 2048]
    parser.add_argument("--hidden", type=int, nargs="+", default=hidden)
    parser.add_argument("--batch", type=int, nargs="+", default=[8, 32, 64, 256])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=["lstm"])
    parser.add_argument("--portable", action="store_true")
    options = parser.parse_args(arguments)
    if options.command == "measure":
        measure(options)
    else:
        report(load(options.file))


if __name__ == "__main__":
    main()
