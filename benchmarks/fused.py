"""Times `jaxrnn.fuse` on loops as users write them, in float32 training with I = H.

    python -m benchmarks.fused
    python -m benchmarks.fused --loops slstm --sizes 128,256,128 --contenders fused --profile fused

"plain" is the scan as written, "tuned" moves x·W out of it and unrolls it eight times, "fused" is
grad(fuse(plain)), "whole" is fuse(grad(plain)), and "named" is jaxrnn.lstm or jaxrnn.gru at the
same size. A figure counts only if its values and gradients agree with the plain scan's and, for
"fused" and "whole", if both kernels ran.
"""

import argparse
import functools
import gc
import json
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxrnn
from benchmarks import loops, report, timing
from benchmarks.accuracy import NUMERICS, failure, verdict
from benchmarks.loops import LOOPS, Forward, Model
from benchmarks.report import Record
from benchmarks.workloads import STEPS_PER_EPISODE

CONTENDERS = ["plain", "tuned", "fused", "whole", "named"]
MOST_DIVERGED = 0.1  # of a spiking network's rows


class Size(NamedTuple):
    steps: int
    batch: int
    hidden: int

    def __str__(self) -> str:
        return f"T {self.steps}, B {self.batch}, H {self.hidden}"


def size(text: str) -> Size:
    parsed = Size(*map(int, text.split(",")))
    if min(parsed) < 1:
        raise ValueError(text)
    return parsed


def _draw(rng: np.random.Generator, shape: Any, scale: float = 1) -> jax.Array:
    """About ±scale, in so few bits that no product rounds them."""
    unit = 2.0 ** round(np.log2(scale)) / 64
    return jax.device_put(rng.integers(-64, 65, shape, np.int8) * np.float32(unit))


@functools.cache
def _data(size: Size) -> tuple[jax.Array, ...]:
    """x, done and the cotangent of y."""
    rng = np.random.default_rng(0)
    done = jax.device_put(rng.random(size[:2]) < 1 / STEPS_PER_EPISODE)
    return _draw(rng, size), done, _draw(rng, size)


class Entry:
    """One training step: y, and the gradients of x and of every weight."""

    def __init__(
        self, pool: Executor, model: Model, forward: Forward, size: Size, whole: bool = False
    ) -> None:
        def train(weights: Any, x: jax.Array, done: jax.Array, dy: jax.Array) -> Any:
            y, pull_back = jax.vjp(lambda weights, x: forward(weights, x, done), weights, x)
            return y, pull_back(dy)

        rng = np.random.default_rng(1)
        weights = jax.tree.map(lambda w: _draw(rng, w.shape, size.hidden**-0.5), model.weights)
        self.train = jax.jit(jaxrnn.fuse(train) if whole else train)
        self.args = weights, *_data(size)
        self.program = timing.Program.start(pool, self.train, *self.args)

    def results(self, rows: Any = None) -> list[np.ndarray]:
        """On the host, y first. Given `rows`, the others are left out of y and the gradients."""
        *args, dy = self.args
        kept = 1 if rows is None else rows[None, :, None]
        results = self.program.compiled(*args, dy if rows is None else np.asarray(dy) * kept)
        y, *gradients = map(np.asarray, jax.tree.leaves(results))
        return [y * kept, *gradients]

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        return self.results()

    def error(self, plain: "Entry", spikes: bool) -> float:
        actual, expected = self.results(), plain.expected
        if spikes and not (alike := (actual[0] == expected[0]).all((0, 2))).all():
            if 1 - alike.mean() > MOST_DIVERGED:
                return np.inf
            actual, expected = self.results(alike), plain.results(alike)
        pairs = zip(actual, expected, strict=True)
        errors = [np.linalg.norm(a - e) / (np.linalg.norm(e) or 1) for a, e in pairs]
        return float(np.nan_to_num(np.max(errors), nan=np.inf))

    def kernels(self) -> Record:
        records = [r for r in jaxrnn.explain(self.train, *self.args) if r.op != "matmul"]
        text = self.program.compiled.as_text() or ""
        left = [record.reason for record in records if record.implementation != "native"]
        if left or not all(f'"jaxrnn_{side}"' in text for side in ("forward", "backward")):
            return {"status": "not fused", "note": left[0] if left else "no kernel is called"}
        return {"kernel": "+".join(dict.fromkeys(record.kernel for record in records))}


Entries = dict[tuple[Size, str, str], Entry | Exception]  # by size, loop or layer, and contender


def _entry(pool: Executor, size: Size, name: str, contender: str) -> Entry | None:
    if contender == "named":
        model = loops.named(name, size.hidden)
        return Entry(pool, model, model.plain, size)
    model = LOOPS[name].model(size.hidden)
    if contender == "whole":
        return Entry(pool, model, model.plain, size, whole=True)
    forward = jaxrnn.fuse(model.plain) if contender == "fused" else getattr(model, contender)
    return forward and Entry(pool, model, forward, size)


def compile_all(args: argparse.Namespace) -> Entries:
    entries: Entries = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for contender in (
            "tuned",
            "whole",
            "fused",
            "named",
            "plain",
        ):  # the slowest to compile first
            if contender not in (*args.contenders, "plain"):  # the others are checked against it
                continue
            names = [LOOPS[n].named if contender == "named" else n for n in args.loops]
            for key in [(s, n, contender) for s in args.sizes for n in dict.fromkeys(names)]:
                try:
                    if entry := _entry(pool, *key):
                        entries[key] = entry
                except Exception as error:
                    entries[key] = error
    gc.collect()
    gc.freeze()  # or collections would walk all the traced programs, in the middle of a round
    return entries


def measure(entries: Entries, args: argparse.Namespace) -> Iterator[Record]:
    def ready(*key: Any) -> Entry:
        if isinstance(entry := entries[key], Exception):
            raise entry
        return entry

    tolerance = NUMERICS["float32" if timing.on_gpu() else "highest"].tolerance
    for size, name, contender in sorted(k for k in entries if k[2] in args.contenders):
        record: Record = {"size": str(size), "loop": name, "name": contender, "status": "ok"}
        try:
            entry = ready(size, name, contender)
            jax.block_until_ready(entry.program.compiled(*entry.args))
            record["ms"] = timing.time_jax(entry.program.compiled, *entry.args, budget=args.budget)
            record["peak_bytes"] = entry.program.peak_bytes
            if contender in ("tuned", "fused", "whole"):
                plain = ready(size, name, "plain")
                record |= verdict(entry.error(plain, LOOPS[name].spikes), tolerance)
            if contender in ("fused", "whole", "named"):
                record |= entry.kernels()
        except Exception as error:
            record |= failure(error)
        yield record


def tracing_seconds(name: str, steps: int) -> float:
    """What `fuse` adds to tracing the loop."""

    def seconds(fused: bool) -> float:
        model = LOOPS[name].model(128)  # new functions, so that JAX has none of them cached
        x, done = (jax.ShapeDtypeStruct((steps, 32, *h), t) for h, t in [([128], "f4"), ([], "?")])
        forward = jaxrnn.fuse(model.plain) if fused else model.plain
        start = time.perf_counter()
        jax.make_jaxpr(forward)(model.weights, x, done)
        return time.perf_counter() - start

    return seconds(True) - seconds(False)


def tables(saved: Record) -> str:
    records = {(r["size"], r["loop"], r["name"]): r for r in saved["results"]}

    def row(size: str, name: str) -> list[str]:
        loop = LOOPS[name]
        found = [
            records.get((size, loop.named if c == "named" else name, c), {}) for c in CONTENDERS
        ]
        plain, tuned, fused, whole, named = ms = [
            r.get("status") == "ok" and r["ms"] for r in found
        ]
        times = [
            report.digits(t) if t else r.get("status", "") for t, r in zip(ms, found, strict=True)
        ]
        pairs = (plain, fused), (tuned, fused), (fused, named), (whole, fused)
        ratios = [report.times(a / b if a and b else None) for a, b in pairs]
        return [loop.title, found[2].get("kernel", ""), loop.named, *times, *ratios]

    headers = ["loop", "kernel", "named layer", *CONTENDERS]
    headers += ["plain / fused", "tuned / fused", "fused / named", "whole / fused"]
    parts = [f"{report.describe(saved)}. Milliseconds for a float32 training step."]
    for size in saved["sizes"]:
        rows = [row(size, name) for name in saved["loops"]]
        parts += [f"{size}:", report.table(rows, headers, "pipe", left=3)]
    if tracing := saved["tracing"]:
        rows = [[LOOPS[n].title, *(f"{s:.3f}" for s in by.values())] for n, by in tracing.items()]
        headers = ["loop", *next(iter(tracing.values()))]
        parts += ["Seconds that fuse adds to tracing:", report.table(rows, headers, "pipe", left=1)]
    parts += [f"{', '.join(key)}: {r['note']}" for key, r in records.items() if "note" in r]
    return "\n\n".join(parts)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.fused",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    add("--sizes", nargs="+", type=size, metavar="T,B,H", help="default: two that suit the device")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--budget", type=float, help="seconds per figure (default: 0.1 on a GPU, 1 on a CPU)")
    add("--tracing", nargs="*", type=int, default=[16, 16384], metavar="T", help="none: skip it")
    add("--profile", choices=CONTENDERS, help="also list the kernels inside this contender")
    add("--json", type=Path, metavar="FILE", help="save the results here as they come")
    args = parser.parse_args(argv)
    usual = ["128,256,128", "256,64,512"] if timing.on_gpu() else ["128,32,128", "64,16,512"]
    args.sizes = args.sizes or list(map(size, usual))
    return args


def main(argv: list[str]) -> int:
    """Returns 1 if anything failed, disagreed or was not fused."""
    args, start = parse(argv), time.perf_counter()
    saved: Record = {
        "sizes": list(map(str, args.sizes)),
        "loops": args.loops,
        "device_limits": None,
    }
    saved |= {"results": [], "tracing": {}, "profiles": []}

    def save() -> None:
        saved["machine"] = timing.machine()
        if args.json:
            args.json.parent.mkdir(parents=True, exist_ok=True)
            args.json.write_text(json.dumps(saved))

    entries = compile_all(args)
    print(f"Compiled in {time.perf_counter() - start:.0f} s.", file=sys.stderr)
    for record in measure(entries, args):
        print(*record.values(), file=sys.stderr)
        saved["results"].append(record)
        save()
    failed = {record["loop"] for record in saved["results"] if record["status"] == "failed"}
    for name in args.loops if args.tracing else []:
        if name not in failed:
            saved["tracing"][name] = {f"T {t}": tracing_seconds(name, t) for t in args.tracing}
    save()
    print(tables(saved), flush=True)
    # After all timing, because a process that has been profiled can launch more slowly.
    for (size, name, contender), entry in entries.items():
        if contender == args.profile and name not in failed and isinstance(entry, Entry):
            record = {"workload": f"{name} ({size})", "dtype": "float32", "pass": "train"}
            record |= {
                "name": contender,
                "kernels": timing.profile(entry.program.compiled, *entry.args),
            }
            print(f"\n```text\n{report.profile_table(record)}\n```", flush=True)
            saved["profiles"].append(record)
            save()
    return int(any(record["status"] != "ok" for record in saved["results"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
