"""Times `sequence_expand` and its gradient beside `jnp.repeat`, and against a plain copy.

    python -m benchmarks.sequence_expand

Rows are float32 and the repeats are traced. "Of copy" is the bytes of the input and the output
over the time of a whole call, as a share of the rate at which this device copies a large array.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import jaxrnn
from benchmarks import timing

# name -> (rows, width, the most repeats of a row). In "skew" only one row is repeated.
CASES = {
    "beam": (4096, 1024, 15),
    "frames": (65536, 256, 11),
    "narrow": (1048576, 4, 15),
    "skew": (4096, 512, 200000),
}
COPY_ELEMENTS = 2**27

Expand = Callable[[jax.Array, jax.Array, int], jax.Array]
CONTENDERS: dict[str, Expand] = {
    "jaxrnn": lambda x, n, total: jaxrnn.sequence_expand(
        x, n, total_rows=total, implementation="native"
    ),
    "jnp.repeat": lambda x, n, total: jnp.repeat(x, n, axis=0, total_repeat_length=total),
}


def draw_repeats(case: str, shrink: int) -> np.ndarray:
    rows, _, most = CASES[case]
    if case == "skew":
        return np.where(np.arange(rows // shrink) == rows // shrink // 2, most // shrink, 1)
    return np.random.default_rng(0).integers(0, most + 1, rows // shrink)


def forward(expand: Expand, total: int, x: jax.Array, repeats: jax.Array) -> jax.Array:
    return expand(x, repeats, total)


def gradient(expand: Expand, total: int, dy: jax.Array, repeats: jax.Array) -> jax.Array:
    x = jnp.zeros((len(repeats), dy.shape[1]), dy.dtype)
    return jax.vjp(lambda x: expand(x, repeats, total), x)[1](dy)[0]


def random_rows(rows: int, width: int) -> jax.Array:
    """Small whole numbers, whose sums are exact in any order."""
    values = np.random.default_rng(1).integers(-8, 9, 100_003).astype(np.float32)
    return jax.device_put(np.resize(values, (rows, width)))


def copy_rate(shrink: int, budget: float | None) -> float:
    """Bytes read and written per millisecond, by the faster of a copy and an elementwise kernel."""
    x = jnp.zeros(COPY_ELEMENTS // shrink, jnp.float32)
    times = []
    for function in (jax.jit(jnp.copy), jax.jit(jnp.negative)):
        function(x).block_until_ready()
        times.append(timing.time_jax(function, x, budget=budget))
    return 2 * x.nbytes / min(times)


def measure(cases: list[str], shrink: int, budget: float | None, profile: bool) -> dict[str, Any]:
    jobs = []
    with ThreadPoolExecutor() as pool:
        for case in cases:
            repeats, width = draw_repeats(case, shrink), CASES[case][1]
            rows, total = len(repeats), int(repeats.sum())
            for side, size in ((forward, rows), (gradient, total)):
                shape = jax.ShapeDtypeStruct((size, width), jnp.float32)
                programs = {
                    name: timing.Program.start(
                        pool, functools.partial(side, expand, total), shape, repeats
                    )
                    for name, expand in CONTENDERS.items()
                }
                jobs.append((case, side.__name__, shape, repeats, programs))

    rate, results, profiled = copy_rate(shrink, budget), [], []
    for case, name, shape, repeats, programs in jobs:
        arguments = random_rows(*shape.shape), jax.device_put(repeats)
        ours, theirs = (program.compiled(*arguments) for program in programs.values())
        record = {"case": case, "pass": name, "equal": bool(jnp.array_equal(ours, theirs))}
        floor = (arguments[0].nbytes + ours.nbytes) / rate
        del ours, theirs
        times = {
            n: timing.time_jax(p.compiled, *arguments, budget=budget) for n, p in programs.items()
        }
        record["floor ms"] = floor
        record |= {f"{n} ms": ms for n, ms in times.items()}
        record["speed-up"] = times["jnp.repeat"] / times["jaxrnn"]
        record["of copy"] = floor / times["jaxrnn"]
        results.append(record)
        if profile:
            profiled.append((f"{case} {name}", programs["jaxrnn"].compiled, arguments))
    return {
        "machine": timing.machine(),
        "copy_gb_per_s": rate / 1e6,
        "results": results,
        # After all timing, because a process that has been profiled can launch more slowly.
        "profiles": {name: timing.profile(call, *args) for name, call, args in profiled},
    }


def main(argv: list[str]) -> int:
    """Returns 1 if jaxrnn and `jnp.repeat` disagree anywhere."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks.sequence_expand",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--shrink", type=int, choices=(1, 16, 256), default=1, help="divide the rows by this")
    add("--budget", type=float, help="seconds per figure (default: 0.1 on a GPU, 1 on a CPU)")
    add("--profile", action="store_true", help="also list the kernels inside each jaxrnn call")
    add("--json", type=Path, metavar="FILE", help="save the results here")
    args = parser.parse_args(argv)

    saved = measure(args.cases, args.shrink, args.budget, args.profile)
    print(f"{saved['machine']['device']} copies {saved['copy_gb_per_s']:.0f} GB/s.\n")
    formats = ("", "", "", ".3f", ".3f", ".3f", ".2f", ".0%")
    print(tabulate(saved["results"], "keys", floatfmt=formats))
    for name, kernels in saved["profiles"].items():
        print(f"\n{name}\n{tabulate(kernels, 'keys', floatfmt='.1f')}")
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(saved))
    return int(not all(record["equal"] for record in saved["results"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
