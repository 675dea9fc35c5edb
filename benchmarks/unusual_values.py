"""Times a fused float32 LSTM on values that a GPU's fast way cannot take, against the plain scan.

    python -m benchmarks.unusual_values

The unusual weights have a third of R's columns at 1e-12 of the others, so every step of both passes
goes to the backup. The large inputs, of size 100, saturate the gates, so parts of the gradients'
products are multiplied twice. Times are microseconds for one step.
"""

import argparse
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import sigmoid
from tabulate import tabulate

import jaxrnn
from benchmarks import timing
from benchmarks.accuracy import NUMERICS, worst_error

# Rows, units and features. With no features, the scan is given x·W, and gains least.
SIZES = ["64,512,512", "64,2048,2048", "4096,64,64", "64,2048,0", "512,512,0", "4096,512,0"]
SIZES += ["512,2048,0", "131,3001,0"]
Pass = Callable[..., object]


def lstm(w: Array, r: Array, xs: Array) -> Array:
    def step(state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        h, c = state
        i, f, g, o = jnp.split((x @ w if len(w) else x) + h @ r, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return lax.scan(step, (jnp.zeros((xs.shape[1], len(r))),) * 2, xs)[1]


def trained(fn: Callable[..., Array]) -> Pass:
    return jax.value_and_grad(lambda *arrays: (fn(*arrays) ** 2).sum(), (0, 1, 2))


def measure(size: str, steps: int, budget: float | None) -> list[float]:
    """For each pass: the plain scan, and the fused one on ordinary and on unusual values."""
    rows, units, features = map(int, size.split(","))
    rng = np.random.default_rng(0)
    w, r, x = (
        jnp.asarray(scale * rng.standard_normal(shape, np.float32))
        for shape, scale in [
            ((features, 4 * units), 0.6 * max(features, 1) ** -0.5),
            ((units, 4 * units), 0.6 * units**-0.5),
            ((rows, features or 4 * units), 1.0),
        ]
    )
    xs = jnp.cos(jnp.arange(steps))[:, None, None] * x
    ordinary, uneven, large = (w, r, xs), (w, r.at[:, ::3].multiply(1e-12), xs), (w, r, 100 * xs)
    passes: list[tuple[Pass, Pass, list[tuple[Array, ...]]]] = [
        (lstm, jaxrnn.fuse(lstm), [ordinary, uneven]),
        (trained(lstm), trained(jaxrnn.fuse(lstm)), [ordinary, uneven, large]),
    ]
    times = []
    for as_written, with_fuse, values in passes:
        plain, fused = (jax.jit(f).lower(*ordinary).compile() for f in (as_written, with_fuse))
        # The last result is y, or the gradient of x.
        error = float(worst_error(*(jax.tree.leaves(f(*uneven))[-1] for f in (fused, plain))))
        if not error < NUMERICS["float32"].tolerance:
            sys.exit(f"At {size}, the fused loop differs from the plain scan by {error}.")
        times.append(timing.time_jax(plain, *ordinary, budget=budget))
        times += [timing.time_jax(fused, *arrays, budget=budget) for arrays in values]
    return [1e3 * milliseconds / steps for milliseconds in times]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.unusual_values", description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=SIZES, metavar="B,H,I")
    parser.add_argument("--steps", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--budget", type=float, help="seconds per figure")
    options = parser.parse_args(argv)
    rows = [[size, *measure(size, options.steps, options.budget)] for size in options.sizes]
    both = ["fused", "unusual weights"]
    headers = ["B,H,I", "forward: plain", *both, "training: plain", *both, "large inputs"]
    print(f"{jax.devices()[0].device_kind}, float32, T {options.steps}.\n")
    print(tabulate(rows, headers, "pipe", floatfmt=".1f", disable_numparse=[0]))


if __name__ == "__main__":
    main(sys.argv[1:])
