"""Times `jaxrnn.fuse` on loops with no matrix product, against the plain scan and a copy.

    python -m benchmarks.no_product

The rate counts each input read once and each output written once. The copy is XLA's `x + 1`.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from tabulate import tabulate

import jaxrnn
from benchmarks import timing


def advantages(reward: Array, value: Array) -> Array:
    def step(carry: Any, inputs: Any) -> Any:
        (advantage, following), (reward, value) = carry, inputs
        advantage = reward + 0.99 * (following + 0.95 * advantage) - value
        return (advantage, value), advantage

    return lax.scan(step, (0 * value[0], value[-1]), (reward, value), reverse=True)[1]


def average(x: Array) -> Array:
    return lax.scan(lambda mean, x: (0.9 * mean + 0.1 * x,) * 2, x[0], x)[1]


def min_gru(gate: Array, new: Array) -> Array:
    def step(h: Array, inputs: Any) -> Any:
        gate, new = inputs
        return (h + jax.nn.sigmoid(gate) * (new - h),) * 2

    return lax.scan(step, 0 * new[0], (gate, new))[1]


def ind_rnn(x: Array) -> Array:
    weights = jnp.linspace(0, 0.9, x[0].size).reshape(x.shape[1:])
    return lax.scan(lambda h, x: (jax.nn.relu(x + weights * h),) * 2, 0 * x[0], x)[1]


# The title, the loop, and the shape of each of its inputs.
CASES: list[tuple[str, Callable[..., Array], tuple[int, ...]]] = [
    ("Advantages", advantages, (256, 65536)),
    ("Advantages", advantages, (2048, 8192)),
    ("Moving average", average, (1024, 16384)),
    ("minGRU", min_gru, (1024, 64, 512)),
    ("IndRNN", ind_rnn, (256, 256, 512)),
    ("Moving average", average, (1_000_000,)),
]


def measure(loop: Callable[..., Array], shape: tuple[int, ...], budget: float) -> list[float]:
    """Milliseconds for the plain scan and the fused one, and its share of a copy's rate."""
    rng = np.random.default_rng(0)
    count = loop.__code__.co_argcount
    inputs = [jax.device_put(rng.random(shape, np.float32)) for _ in range(count)]
    plain, fused, copy = (
        jax.jit(f).lower(*inputs).compile()
        for f in (loop, jaxrnn.fuse(loop, implementation="native"), lambda x, *_: x + 1)
    )
    start = time.perf_counter()
    expected = plain(*inputs).block_until_ready()
    slow = time.perf_counter() - start
    error = float(np.abs(np.asarray(fused(*inputs)) - np.asarray(expected)).max())
    if not error < 1e-4:
        sys.exit(f"{loop.__name__} differs from the plain scan by {error}.")
    copy(*inputs)
    ours, copying = (timing.time_jax(f, *inputs, budget=budget) for f in (fused, copy))
    theirs = 1e3 * slow if slow > 1 else timing.time_jax(plain, *inputs, budget=budget)
    return [theirs, ours, 100 * copying * (count + 1) / 2 / ours]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.no_product", description=__doc__)
    parser.add_argument("--steps", type=int, default=sys.maxsize, help="the most in a loop")
    parser.add_argument("--budget", type=float, help="seconds per figure")
    options = parser.parse_args(argv)
    rows = []
    for title, loop, (steps, *units) in CASES:
        shape = (min(steps, options.steps), *units)
        rows.append([title, " × ".join(map(str, shape)), *measure(loop, shape, options.budget)])
    headers = ["loop", "T × units", "plain, ms", "fused, ms", "% of the copy rate"]
    print(f"{jax.devices()[0].device_kind}, float32, forward.\n")
    print(tabulate(rows, headers, "pipe", floatfmt=".3g"))


if __name__ == "__main__":
    main(sys.argv[1:])
