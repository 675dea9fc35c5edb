"""Holds a fused float32 LSTM to `fuse`'s promise of time, on values that float16 cannot hold.

    python -m benchmarks.unusual_values

It tries weights with a third of their columns at 1e-12 of the others; NaN that enters all rows but
one, at once or later; inputs of size 100, which saturate the gates; and numbers that each have a
size of their own, over thirty decades. "Slowest" is the longest of those times. "Native" is
`implementation="native"` on ordinary values, which gives up nothing for the others' sake.

Times are microseconds for one step. The exit status is 1 if a row breaks the promise.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import sigmoid
from tabulate import tabulate

import jaxrnn
from benchmarks import timing
from benchmarks.accuracy import NUMERICS, worst_error
from jaxrnn._core.types import PyTree

# Rows, units and features. With no features, the scan is given x·W, and gains least.
SIZES = ["64,512,512", "512,1024,1024", "64,2048,2048", "4096,64,64"]
SIZES += ["64,2048,0", "512,512,0", "4096,512,0", "512,2048,0"]
_TURNS = 3  # that the programs take, since a host's speed varies from one second to the next
Pass = Callable[..., PyTree]
Arguments = tuple[Array, Array, Array]


def lstm(w: Array, r: Array, xs: Array) -> Array:
    def step(state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        h, c = state
        i, f, g, o = jnp.split((x @ w if len(w) else x) + h @ r, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return lax.scan(step, (jnp.zeros((xs.shape[1], len(r))),) * 2, xs)[1]


def trained(fn: Pass) -> Pass:
    return jax.value_and_grad(lambda *arrays: (fn(*arrays) ** 2).sum(), (0, 1, 2))


def draw(size: str, steps: int) -> Arguments:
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
    return w, r, jnp.cos(jnp.arange(steps))[:, None, None] * x


def unusual(w: Array, r: Array, xs: Array) -> Iterator[Arguments]:
    def spread(a: Array) -> Array:
        return a * 10 ** jax.random.uniform(jax.random.key(0), a.shape[-2:], minval=-30, maxval=0)

    yield w.at[:, ::3].multiply(1e-12), r.at[:, ::3].multiply(1e-12), xs
    for share in (0, 0.3, 0.6):
        yield w, r, xs.at[int(share * len(xs)), 1:].set(jnp.nan)
    yield w, r, 100 * xs
    yield spread(w), spread(r), spread(xs)


class Figures(NamedTuple):
    """The microseconds of one pass, for all steps."""

    plain: float
    native: float
    fused: float
    slowest: float

    @property
    def keeps_the_promise(self) -> bool:
        return max(self.fused, self.slowest) <= 1.1 * self.plain + 20


def compiled(arguments: Arguments, around: Callable[[Pass], Pass]) -> list[Pass]:
    """The pass as written, under "native" and fused, once the last has proved right."""
    ways = lstm, jaxrnn.fuse(lstm, implementation="native"), jaxrnn.fuse(lstm)
    programs: list[Pass] = [jax.jit(around(fn)).lower(*arguments).compile() for fn in ways]
    uneven = next(unusual(*arguments))
    plain, _, fused = (jax.tree.leaves(f(*uneven))[-1] for f in programs)  # y, or x's gradient
    if not (error := float(worst_error(fused, plain))) < NUMERICS["float32"].tolerance:
        sys.exit(f"At {arguments[2].shape}, the fused loop differs from the plain scan by {error}.")
    return programs


def measure(programs: list[Pass], arguments: Arguments, budget: float | None) -> Figures:
    calls = [(f, arguments) for f in programs] + [(programs[-1], a) for a in unusual(*arguments)]
    turns = [[timing.time_jax(f, *a, budget=budget) for f, a in calls] for _ in range(_TURNS)]
    plain, native, fused, *others = 1e3 * np.median(turns, axis=0)
    return Figures(plain, native, fused, max(others))


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.unusual_values",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--sizes", nargs="+", default=SIZES, metavar="B,H,I")
    parser.add_argument("--steps", type=int, default=128, help="default: %(default)s")
    parser.add_argument("--budget", type=float, help="seconds per figure and turn")
    options = parser.parse_args(argv)
    rows, kept = [], True
    for size in options.sizes:
        arguments = draw(size, options.steps)
        passes = (compiled(arguments, around) for around in (lambda fn: fn, trained))
        both = [measure(programs, arguments, options.budget) for programs in passes]
        rows.append([size, *(time / options.steps for figures in both for time in figures)])
        kept &= all(figures.keeps_the_promise for figures in both)
    headers = [
        "B,H,I",
        "forward: plain",
        *Figures._fields[1:],
        "training: plain",
        *Figures._fields[1:],
    ]
    print(f"{jax.devices()[0].device_kind}, float32, T {options.steps}.\n")
    print(tabulate(rows, headers, "pipe", floatfmt=".1f", disable_numparse=[0]))
    return int(not kept)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
