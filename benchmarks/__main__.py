"""Times jaxrnn's layers beside their peers, after checking that all compute the same function.

    python -m benchmarks
    python -m benchmarks --workloads rl lstm:T=128,B=7/100,H=200 --peers cudnn --passes train
    python -m benchmarks report results.json --chart speed.svg

"Train" is the forward pass and the gradients of x and of every weight. A time is the median of five
rounds of back-to-back calls. Peak memory counts inputs, results and temporaries.
"""

import argparse
import dataclasses
import importlib
import json
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import report, run, timing, workloads
from benchmarks.accuracy import NUMERICS
from benchmarks.contenders import VARIANTS

_NOT_HOPPER = {"clusters": [0] * 17, "warpgroups": False, "roles_apart": False}
DEVICE_LIMITS: dict[str, dict[str, Any]] = {
    "a100": {"multiprocessors": 108, "shared_bytes": 163 * 1024, **_NOT_HOPPER},
    "rtx": {"shared_bytes": 99 * 1024, **_NOT_HOPPER},
    "amd": {"shared_bytes": 64 * 1024, "tensor_cores": False, **_NOT_HOPPER},
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        metavar="NAME",
        help=f"sets ({', '.join(workloads.SETS)}), names ({', '.join(workloads.WORKLOADS)}) or "
        "shapes (default: all on a GPU, cpu on a CPU)",
    )
    add(
        "--peers",
        nargs="*",
        choices=[*run.TORCH, "scan", "flax", "experimental", "onnxruntime"],
        default=["torch", "scan", "flax", "experimental", "onnxruntime"],
        help="cudnn and torch are the same; give no names for no peers (default: all)",
    )
    add("--dtypes", nargs="+", choices=NUMERICS, help="default: float32, and bfloat16 on a GPU")
    add("--passes", nargs="+", choices=["train", "infer"], default=["train", "infer"])
    add(
        "--variants",
        nargs="+",
        choices=VARIANTS,
        default=["default"],
        help="ways to call jaxrnn; ratios are against the first. "
        + "; ".join(f"{name}: {meaning}" for name, meaning in VARIANTS.items()),
    )
    add("--budget", type=float, help="seconds per figure (default: 0.1 on a GPU, 1 on a CPU)")
    add(
        "--compile-threads",
        type=int,
        default=os.cpu_count(),
        help="with 1, compile times do not disturb each other as much (default: one per core)",
    )
    add("--profile", action="store_true", help="also list the kernels inside each jaxrnn call")
    add("--device-limits", choices=DEVICE_LIMITS, help="plan as if the NVIDIA GPU were this card")
    add("--json", type=Path, metavar="FILE", help="save the results here as they come")
    add("--quiet", action="store_true", help="print only the tables")

    saved = parser.add_subparsers(dest="subcommand").add_parser(
        "report", help="print saved results as Markdown, and draw them"
    )
    saved.add_argument("file", type=Path, help="written by --json")
    saved.add_argument("--chart", type=Path, metavar="FILE", help="an .svg or .png to write")
    saved.add_argument("--against", metavar="PEER", help="the chart's peer (default: the first)")
    return parser


def select(args: argparse.Namespace) -> run.Selection:
    gpu = timing.on_gpu()
    chosen = [w for n in args.workloads or ["all" if gpu else "cpu"] for w in workloads.parse(n)]
    peers = [("cudnn" if gpu else "torch") if p in run.TORCH else p for p in args.peers]
    return run.Selection(
        workloads=list(dict.fromkeys(chosen)),
        dtypes=args.dtypes or (["bfloat16", "float32"] if gpu else ["float32"]),
        passes=args.passes,
        variants=args.variants,
        peers=list(dict.fromkeys(peers)),
        budget=args.budget or timing.default_budget(),
        compile_threads=args.compile_threads,
    )


def restrict_device(name: str) -> None:
    try:
        importlib.import_module("jaxrnn._cuda").restrict(DEVICE_LIMITS[name])
    except ImportError as error:
        raise ValueError(f"--device-limits needs jaxrnn's extension modules ({error}).") from None


def benchmark(args: argparse.Namespace, selection: run.Selection, command: str) -> int:
    start = time.perf_counter()
    if set(selection.peers) & set(run.TORCH):
        try:
            importlib.import_module("benchmarks.torch_peer")
        except Exception as error:
            print(f"PyTorch is not usable, so its figures will be missing: {error}")
    benches = run.compile_all(selection)
    saved: dict[str, Any] = {
        "command": command,
        "machine": timing.machine(),
        "device_limits": args.device_limits,
        **dataclasses.asdict(selection),
        "results": [],
        "profiles": [],
    }

    def keep(kind: str, record: dict[str, Any]) -> None:
        saved[kind].append(record)
        if args.json:
            saved["summary"] = [section.summary() for section in report.sections(saved)]
            partial = args.json.with_name(args.json.name + ".partial")
            partial.write_text(json.dumps(saved))
            partial.replace(args.json)

    for bench in benches:
        for record in bench.measure():
            keep("results", record)
            if not args.quiet:
                print(report.progress_line(record), flush=True)
    # After all timing, because a process that has been profiled can launch more slowly.
    for bench in benches if args.profile else []:
        for record in bench.profile():
            keep("profiles", record)
            print("\n" + report.profile_table(record), flush=True)
    print(f"\n{report.tables(saved)}\n\nDone in {time.perf_counter() - start:.0f} s.")
    return int(any(r["status"] != "ok" for r in saved["results"] if r["name"] in VARIANTS))


def show_saved(args: argparse.Namespace) -> None:
    saved = json.loads(args.file.read_text())
    print(report.tables(saved, "pipe", costs=True))
    for record in saved["profiles"]:
        print(f"\n```text\n{report.profile_table(record)}\n```")
    if args.chart:
        report.chart(saved, args.against or next(iter(saved["peers"]), "any peer"), args.chart)


def main(argv: list[str]) -> int:
    """Returns 1 if jaxrnn failed or disagreed anywhere. A peer that does is only reported."""
    parser = build_parser()
    args = parser.parse_args(argv)
    try:
        if args.subcommand == "report":
            show_saved(args)
            return 0
        selection = select(args)
        if args.device_limits:
            restrict_device(args.device_limits)
        if args.json:
            args.json.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    if args.json:  # where the file went is no part of how the figures were made
        argv = [a for a in argv if not a.startswith("--json") and Path(a) != args.json]
    return benchmark(args, selection, f"{parser.prog} {shlex.join(argv)}".strip())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
