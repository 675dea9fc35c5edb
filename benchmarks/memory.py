"""Scratch memory and time of an LSTM's final state over a year of hourly data, and over ten.

    python -m benchmarks.memory

"Whole" is the same call with all its steps in one chunk. It is left out for the longer sequence,
where it takes tens of gigabytes.
"""

import argparse
import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import jaxrnn

BATCH, INPUTS, HIDDEN, CHUNK = 64, 8, 256, 128


def last(chunk_size: int | None, params: Any, x: jax.Array) -> jax.Array:
    total: jax.Array = jaxrnn.lstm(params, x, chunk_size=chunk_size)[1].h.sum()
    return total


def milliseconds(program: Any, arguments: Any, rounds: int) -> float:
    """The least of some rounds, after one that loads the kernels."""
    seconds = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        jax.block_until_ready(program(*arguments))
        seconds.append(time.perf_counter() - start)
    return 1e3 * min(seconds[1:])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8760)
    parser.add_argument("--rounds", type=int, default=3, help="0 compiles, and runs nothing")
    options = parser.parse_args(argv)

    rng, year = np.random.default_rng(0), options.steps
    params = jax.tree.map(
        lambda a: jax.device_put(rng.uniform(-1, 1, a.shape).astype(a.dtype) / HIDDEN**0.5),
        jax.eval_shape(lambda: jaxrnn.init_lstm(jax.random.key(0), INPUTS, HIDDEN)),
    )
    xs = {
        steps: jax.device_put(rng.random((BATCH, steps, INPUTS), np.float32))
        for steps in (year, 10 * year)
    }
    cases: list[tuple[str, int, Any]] = [
        ("Inference, whole", year, functools.partial(last, year)),
        *(("Inference", steps, functools.partial(last, None)) for steps in xs),
        ("Training, whole", year, jax.grad(functools.partial(last, year))),
        *(
            (f"Training, `chunk_size={CHUNK}`", steps, jax.grad(functools.partial(last, CHUNK)))
            for steps in xs
        ),
    ]
    lowered = [jax.jit(function).lower(params, xs[steps]) for _, steps, function in cases]
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda program: program.compile(), lowered))

    print(f"| {jax.devices()[0].device_kind} | T | Scratch, MB | Time, ms |\n|---|--:|--:|--:|")
    for (name, steps, _), program in zip(cases, programs, strict=True):
        analysis: Any = program.memory_analysis()
        taken = options.rounds and milliseconds(program, (params, xs[steps]), options.rounds)
        cells = (
            name,
            steps,
            round(analysis.temp_size_in_bytes / 1e6),
            f"{taken:.1f}" if taken else "",
        )
        print("| {} | {} | {} | {} |".format(*cells), flush=True)


if __name__ == "__main__":
    main()
