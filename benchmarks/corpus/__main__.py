"""Shows each loop's time and scratch memory with and without `fuse`, forward and in training.

    python -m benchmarks.corpus
    python -m benchmarks.corpus --size real --memory-only --changed-only
    python -m benchmarks.corpus --loops matrices attention_decoder --json results.json

`fuse` promises at most 1.1 times the time plus 20 µs, and at most the largest of 256 MB, twice the
scratch memory, and four times the loop's arguments and results. The exit status is 1 if a row
breaks that promise. Where `fuse` leaves the very same program, that is compiled and timed once.
For a CPU, XLA takes minutes to compile the gradient of `python_unrolled_lstm` at its real size.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report, timing
from benchmarks.accuracy import failure
from benchmarks.corpus import measure
from benchmarks.corpus.measure import TABLES, Built, Job
from benchmarks.report import Record


def status(record: Record) -> str:
    """Whether the promise holds: "ok", or how it is broken."""
    broken = []
    if "fused_ms" in record and record["fused_ms"] > 1.1 * record["plain_ms"] + 0.02:
        broken.append("slower")
    if record["fused_bytes"] > max(256e6, 2 * record["plain_bytes"], 4 * record["own_bytes"]):
        broken.append("larger")
    return ", ".join(broken) or "ok"


def build_all(jobs: list[Job], processes: int, changed_only: bool) -> Iterable[Built]:
    """Tracing holds the interpreter's lock, so it takes processes to build in parallel."""
    if processes == 1:
        return (measure.build(job, changed_only) for job in jobs)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(measure.build_and_serialise, jobs, [changed_only] * len(jobs)))


def finish(built: Built, args: argparse.Namespace) -> Record:
    record = built.job._asdict() | built.record
    if built.programs and not args.memory_only:
        try:
            record |= measure.run(built, args.budget)
        except Exception as error:
            record |= failure(error)
    built.programs.clear()
    return record if "status" in record else record | {"status": status(record)}


def tables(saved: Record) -> str:
    def row(r: Record) -> list[str]:
        did = "same program" if r.get("same") else ", ".join(r.get("kernels", ()))
        return [
            r["loop"],
            "training" if r["training"] else "forward",
            did,
            r["status"],
            *(report.digits(r.get(key)) for key in ("plain_ms", "fused_ms")),
            *(report.digits(r.get(key), 1e6) for key in ("plain_bytes", "fused_bytes")),
            f"{r['error']:.0e}" if r.get("error") else "",
        ]

    headers = ["loop", "pass", "fuse", "promise", "plain ms", "fused ms", "plain MB", "fused MB"]
    results = saved["results"]
    parts = [f"{report.describe(saved)}, at the {saved['size']} sizes."]
    for name in dict.fromkeys(r["table"] for r in results):
        rows = [row(r) for r in results if r["table"] == name]
        parts += [f"{name}:", report.table(rows, [*headers, "error"], "pipe", left=4)]
    return "\n\n".join(parts + [f"{r['loop']}: {r['note']}" for r in results if "note" in r])


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[Job]]:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.corpus",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--loops", nargs="+", default=TABLES[:-1], help=f"loops, or tables: {', '.join(TABLES)}")
    add("--size", choices=["tiny", "real"], help="default: real on a GPU, tiny on a CPU")
    add("--memory-only", action="store_true", help="compile from shapes, and run nothing")
    add("--changed-only", action="store_true", help="compile no program that fuse leaves alone")
    add("--native", action="store_true", help='pass implementation="native" to fuse')
    add("--seed", type=int, default=0, help="of the sweep's sizes")
    add("--budget", type=float, default=0.1, help="seconds of timing for each row")
    add("--processes", type=int, help="that compile (default: one for each core but one)")
    add("--json", type=Path, metavar="FILE", help="save the results here as they come")
    args = parser.parse_args(argv)
    args.size = args.size or ("real" if timing.on_gpu() else "tiny")
    jobs, unknown = [], set(args.loops)
    for table in TABLES:
        for loop, case in measure.table(table, args.size, args.seed).items():
            if names := {table, loop, loop.partition(":")[0]} & set(args.loops):
                unknown -= names
                jobs += [
                    Job(table, loop, args.size, args.seed, t, "native" if args.native else None)
                    for t in (False, True)[: 1 + case.trains]
                ]
    if unknown:
        parser.error(f"--loops: no loop or table is called {', '.join(sorted(unknown))}")
    args.processes = args.processes or max(1, min((os.cpu_count() or 1) - 1, 15, len(jobs) // 4))
    return args, jobs


def main(argv: list[str]) -> int:
    (args, jobs), start = parse(argv), time.perf_counter()
    saved: Record = {"size": args.size, "machine": timing.machine(), "device_limits": None}
    saved["results"] = []
    for built in build_all(jobs, args.processes, args.changed_only):
        saved["results"].append(record := finish(built, args))
        seconds = time.perf_counter() - start
        print(f"{seconds:.0f} s: {record['loop']}: {record['status']}", file=sys.stderr)
        if args.json:
            args.json.write_text(json.dumps(saved))
    print(tables(saved))
    return int(any(record["status"] != "ok" for record in saved["results"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
