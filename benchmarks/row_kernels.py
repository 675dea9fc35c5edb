"""Times the loops that row kernels are for, beside both scans and PyTorch's kernel for CTC.

    python -m benchmarks.row_kernels --json rows.json --chart docs/rows.png

A time is the least of several calls, in float32. It is for training, unless the loop has no
gradient. "Unrolled" is the loop as written with `unroll=8`.
"""

import argparse
import functools
import importlib.util
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.extend.core import JaxprEqn

import jaxrnn
from benchmarks import report, timing
from benchmarks.corpus import measure, rows
from benchmarks.corpus.parts import Case, Draw, Problem, Size, Tree
from benchmarks.report import Record
from jaxrnn._core import jaxprs

WAYS = ("plain", "unrolled", "fused")
_BUDGET, _LONG_CALL = 0.3, 3  # seconds: for the calls after the first; of a first that is enough


def unrolled(fn: Callable[..., Tree]) -> Callable[..., Tree]:
    """`fn` with `unroll=8` on its outermost scans."""

    def apply(eqn: JaxprEqn, operands: jaxprs.Arrays, _: Sequence[bool]) -> jaxprs.Arrays:
        if eqn.primitive.name == "jit":
            return jaxprs.evaluate(eqn.params["jaxpr"], operands, apply)
        more = {"unroll": 8} if eqn.primitive.name == "scan" else {}
        return jaxprs.bind(eqn.replace(params=eqn.params | more), operands)

    def run(*args: Tree) -> Tree:
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        results = jaxprs.evaluate(closed, jax.tree.leaves(args), apply)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


class UnrolledJob(measure.Job):
    @property
    def case(self) -> Case:
        written = super().case

        def make(size: Size, draw: Draw) -> Problem:
            fn, args = written.make(size, draw)
            return unrolled(fn), args

        return written._replace(make=make)


def job_of(loop: str, size: Size, way: str = "plain") -> measure.Job:
    kind = UnrolledJob if way == "unrolled" else measure.Job
    return kind("rows", loop, size, 0, rows.TABLE[loop].trains, None)


def build(size: Size, loop: str, way: str) -> tuple[Any, Record]:
    """The serialised program, and what is known of it before it runs."""
    job, start = job_of(loop, size, way), time.perf_counter()
    with job.settings():
        plain, fused, shapes, _ = job.programs()
        compiled: Any = jax.jit(fused if way == "fused" else plain).lower(*shapes).compile()
        record: Record = {
            f"{way}_seconds": time.perf_counter() - start,
            f"{way}_bytes": compiled.memory_analysis().temp_size_in_bytes,
        }
        if way == "fused":
            record["kernels"] = sorted({r.kernel for r in jaxrnn.explain(fused, *shapes)})
    return serialize_executable.serialize(compiled), record


def least(call: Callable[[], Tree], must_warm_up: bool) -> tuple[float, Tree]:
    """The milliseconds of a call, and its results."""
    times: list[float] = []
    while len(times) < 8 and sum(times[1:]) < _BUDGET:
        start = time.perf_counter()
        results = jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
        if times[0] > _LONG_CALL and not must_warm_up:
            break
    return 1e3 * min(times), results


def pytorch_ctc(logits: np.ndarray, labels: np.ndarray) -> float:
    import torch

    x = torch.tensor(logits, device="cuda", requires_grad=True)
    targets = torch.tensor(labels, device="cuda", dtype=torch.long)
    lengths = [[a.shape[1]] * len(a) for a in (logits, labels)]

    def train() -> None:
        steps = x.log_softmax(-1).transpose(0, 1)
        torch.autograd.grad(
            torch.nn.functional.ctc_loss(steps, targets, *lengths, reduction="sum"), x
        )
        torch.cuda.synchronize()

    return least(train, True)[0]


def run(size: Size, loop: str, built: dict[str, tuple[Any, Record]]) -> Record:
    job, draw, results = job_of(loop, size), Draw(), {}
    record: Record = {"loop": loop}
    arguments, cotangents = job.case.make(size, draw)[1], job.programs()[2][1]
    args = jax.device_put((arguments, [draw.normal(*c.shape) for c in cotangents]))
    for way, (serialised, known) in built.items():
        (program,) = measure.Built(job, known, [serialised]).loaded().programs
        ms, results[way] = least(functools.partial(program, *args), way == "fused")
        record |= known | {f"{way}_ms": ms}
    if loop == "ctc" and timing.on_gpu() and importlib.util.find_spec("torch"):
        record["pytorch_ms"] = pytorch_ctc(arguments[0], np.asarray(arguments[2]))
    return record | {"error": measure.error(results["fused"], results["plain"])}


def speed_up(record: Record) -> float:
    return float(min(record["plain_ms"], record.get("unrolled_ms", math.inf)) / record["fused_ms"])


def table(results: Sequence[Record]) -> str:
    lines = [
        [
            f"`{r['loop']}`" + ", forward" * (not rows.TABLE[r["loop"]].trains),
            *(
                report.digits(r.get(f"{way}_ms"))
                for way in ("plain", "unrolled", "pytorch", "fused")
            ),
            f"{speed_up(r):.3g}×",
            *(report.digits(r[f"{way}_bytes"], 1e6) for way in ("plain", "fused")),
            f"{r['error']:.0e}",
        ]
        for r in results
    ]
    headers = ["Loop", "As written", "Unrolled", "PyTorch", "Fused", "Over the faster scan"]
    text = report.table(lines, [*headers, "Plain, MB", "Fused, MB", "Error"], "pipe", left=1)
    return f"{text}\n\nMean: {statistics.geometric_mean(map(speed_up, results)):.1f}×"


def chart(saved: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    results = saved["results"]
    figure = Figure(figsize=(8, 1.3 + 0.42 * len(results)), layout="constrained")
    axes = figure.subplots()
    labels = {"plain": "as written", "unrolled": "unroll=8", "fused": "jaxrnn.fuse"}
    for k, (way, color) in enumerate(zip(WAYS, ("0.75", "0.5", "C0"), strict=True)):
        places = np.arange(len(results)) + 0.27 * (k - 1)
        times = [r.get(f"{way}_ms", math.nan) for r in results]
        bars = axes.barh(places, times, 0.27, color=color, label=labels[way], log=True)
    axes.bar_label(bars, [f"{speed_up(r):.0f}×" for r in results], padding=3, fontsize=9)
    axes.set_yticks(range(len(results)), [r["loop"] for r in results])
    axes.set(xlabel="milliseconds", ylim=(len(results) - 0.5, -0.5))
    axes.set_xlim(left=10 ** math.floor(math.log10(min(r["fused_ms"] for r in results))))
    axes.set_title(f"Loops with no large weights, on {saved['machine']['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=150, facecolor="white")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.row_kernels",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--loops", nargs="+", choices=rows.TABLE, default=list(rows.TABLE))
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 15))
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw them here")
    args = parser.parse_args(argv)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    size: Size = "real" if timing.on_gpu() else "tiny"
    tasks = [(loop, way) for way in ("unrolled", "fused", "plain") for loop in args.loops]
    if args.processes == 1:
        built = {task: build(size, *task) for task in tasks}
    else:
        with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
            futures = {task: pool.submit(build, size, *task) for task in tasks}
            built = {task: future.result() for task, future in futures.items()}
    saved: Record = {"machine": timing.machine(), "results": []}
    for loop in args.loops:
        saved["results"].append(run(size, loop, {way: built[loop, way] for way in WAYS}))
        print(saved["results"][-1], file=sys.stderr, flush=True)
    print(table(saved["results"]))
    if args.json:
        args.json.write_text(json.dumps(saved))
    if args.chart:
        chart(saved, args.chart)


if __name__ == "__main__":
    main(sys.argv[1:])
