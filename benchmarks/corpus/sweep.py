"""Ordinary and odd cells at random sizes, to which `benchmarks.fit_rates` fits the estimate.

The tiny sizes suit a CPU, and the real ones a GPU.
"""

import functools
import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid

from benchmarks.corpus.parts import Case, Draw, Problem, Size, Table, Tree, lstm, pick

SIZES_PER_CELL = 7
_STEPS = (2, 4, 10, 30, 100, 400, 2000)
_ROWS = (1, 1, 2, 4, 4, 16, 64, 256, 2048)
_UNITS = (1, 3, 8, 16, 32, 32, 64, 128, 256, 512, 1024, 2048)
# The rows and units at which a scan's time is that of its products, for a CPU and for a GPU.
_WIDE = ((4, 16, 64), (256, 384, 512)), ((4, 32, 128, 512, 2048), (512, 1024, 1536, 2048, 3072))


class Cell(NamedTuple):
    """`step(weights, x, *states)` gives the next states and then the step's output."""

    step: Callable[..., Tree]
    weights: str = ""  # their shapes: "h4" is [H, 4·H], "bhh" is [B, H, H], and "w" is 16·H
    states: str = "bh"
    x: str = "bh"  # one step's input
    unroll: int = 1


def _twice(h: Array) -> Tree:
    return h, h


def _lstm(p: Tree, x: Array, h: Array, c: Array) -> Tree:
    h, c = lstm(x @ p[0] + h @ p[1], c)
    return h, c, h


def _gru(p: Tree, x: Array, h: Array) -> Tree:
    a, b = jnp.split(x @ p[0], 3, -1), jnp.split(h @ p[1], 3, -1)
    return _twice(h + sigmoid(a[0] + b[0]) * (jnp.tanh(a[1] + sigmoid(a[2] + b[2]) * b[1]) - h))


def _two_layers(p: Tree, x: Array, h: Array, g: Array) -> Tree:
    h = jnp.tanh(x + h @ p[0])
    return h, *_twice(jnp.tanh(h @ p[1] + g @ p[2]))


def _filter(p: Tree, x: Array, belief: Array) -> Tree:
    belief = (belief + 0.1) @ p[0] ** 2 * sigmoid(x)
    total = belief.sum(-1, keepdims=True)
    return belief / total, jnp.log(total)


def _transcendental(h: Array, x: Array) -> Array:
    return 0.3 * (jnp.sin(h + x) + jax.nn.softplus(h) * jnp.exp(-(h**2)) + (1 + h**2) ** -0.7)


def _polynomial(h: Array, x: Array) -> Array:
    for k in range(12):
        h = jnp.clip(0.5 * h + 0.01 * k * h * h + 0.1 * x, -1, 1)
    return h


def _read_out(p: Tree, x: Array, h: Array) -> Tree:
    h = jnp.tanh(x + h @ p[0])
    return h, jax.nn.logsumexp(h @ p[1], -1)


def _branch(p: Tree, x: Array, h: Array) -> Tree:
    x = lax.cond(x[0, 0] > 2, lambda: jnp.tanh(x @ p[1]) @ p[1].T, lambda: x)
    return _twice(jnp.tanh(x + h @ p[0]))


def _noisy(p: Tree, x: Array, h: Array, key: Array) -> Tree:
    key, own = jax.random.split(key)
    h = jnp.tanh(x + h @ p[0] + 0.1 * jax.random.normal(own, h.shape, h.dtype))
    return h, key, h


def _memory(p: Tree, x: Array, s: Array) -> Tree:
    s = sigmoid(x)[..., None] * s + x[..., None] * jnp.tanh(x)[:, None]
    return s, jnp.einsum("bk,bkv->bv", x, s)


def _delta(p: Tree, x: Array, s: Array) -> Tree:
    key = x / x.shape[-1] ** 0.5
    s = 0.9 * s + 0.1 * (x - (s * key[:, None]).sum(-1))[..., None] * key[:, None]
    return s, (s * x[:, None]).sum(-1)


CELLS = {
    "elman": Cell(lambda p, x, h: _twice(jnp.tanh(x + h @ p[0])), "hh"),
    "projected": Cell(lambda p, x, h: _twice(jnp.tanh(x @ p[0] + h @ p[1])), "hh hh"),
    "lstm": Cell(_lstm, "h4 h4", "bh bh"),
    "checkpointed": Cell(jax.checkpoint(_lstm), "h4 h4", "bh bh"),
    "gru": Cell(_gru, "h3 h3"),
    "mlp": Cell(lambda p, x, h: _twice(jnp.tanh(jax.nn.gelu(x + h @ p[0]) @ p[1])), "hh hh"),
    "two_layers": Cell(_two_layers, "hh hh hh", "bh bh"),
    "normed": Cell(
        lambda p, x, h: _twice(jnp.tanh(jax.nn.standardize(x + h @ p[0], epsilon=1))), "hh"
    ),
    "filter": Cell(_filter, "hh"),
    "own_weights": Cell(
        lambda p, x, h: _twice(jnp.tanh(x + jnp.einsum("bi,bio->bo", h, p[0]))), "bhh"
    ),
    "shared_input": Cell(lambda p, x, h: (jnp.tanh(x + h @ p[0]), None), "hh", x="h"),
    "dense_maths": Cell(lambda p, x, h: _twice(_transcendental(h @ p[0], x)), "hh"),
    "read_out": Cell(_read_out, "hh hw"),
    "branch": Cell(_branch, "hh hw"),
    "noisy": Cell(_noisy, "hh", "bh key"),
    "average": Cell(lambda p, x, h: _twice(0.9 * h + 0.1 * x)),
    "last_average": Cell(lambda p, x, h: (0.9 * h + 0.1 * x, None), x="h"),
    "min_gru": Cell(lambda p, x, h: _twice(h + sigmoid(x) * (jnp.tanh(x) - h))),
    "maths": Cell(lambda p, x, h: _twice(_transcendental(h, x))),
    "polynomial": Cell(lambda p, x, h: _twice(_polynomial(h, x))),
    "softmax": Cell(lambda p, x, h: _twice(jax.nn.softmax(h + x))),
    "memory": Cell(_memory, states="bhh"),
    "delta": Cell(_delta, states="bhh"),
}
CELLS |= {f"unrolled_{name}": CELLS[name]._replace(unroll=8) for name in ("elman", "lstm", "gru")}


def _problem(cell: Cell, sizes: tuple[int, ...], dtype: str, _: Size, d: Draw) -> Problem:
    (T, B, H), d.dtype = sizes, jnp.dtype(dtype)
    lengths = {"b": B, "h": H, "3": 3 * H, "4": 4 * H, "w": 16 * H}

    def shape(letters: str) -> list[int]:
        return [lengths[letter] for letter in letters]

    def fn(moving: Tree, starts: Tree) -> Tree:
        def step(states: Tree, x: Array) -> Tree:
            *states, y = cell.step(moving[0], x, *states)
            return states, y

        states, ys = lax.scan(step, starts, moving[1], unroll=cell.unroll)
        return states[0] if ys is None else ys

    weights = [d.normal(*shape(w), scale=0.6 * H**-0.5) for w in cell.weights.split()]
    starts = [d.key() if s == "key" else d.uniform(*shape(s)) for s in cell.states.split()]
    return fn, ((weights, d.normal(T, *shape(cell.x))), starts)


def _fitting(cell: Cell, numbers: range, products: float) -> list[tuple[int, ...]]:
    """The sizes at which the largest array has so many numbers, and the multiplications are few."""

    def fits(T: int, B: int, H: int) -> bool:
        width = H if "bhh" in cell.states else 16 if "w" in cell.weights else 1
        largest = B * H * max(T * width, H * ("bhh" in cell.weights))
        return largest in numbers and T * max(B, 4) * H * H * width * bool(cell.weights) <= products

    return [sizes for sizes in itertools.product(_STEPS, _ROWS, _UNITS) if fits(*sizes)]


def table(size: Size, seed: int = 0) -> Table:
    """Each cell at a few sizes, of which the first is in float64 and the last is large.

    Three wide layers of each cell with shared weights follow, one in bfloat16.
    """
    found, (rng, rng_of_large, rng_of_wide) = Table(), (random.Random(seed) for _ in range(3))
    most, products = pick(size, (3 * 10**6, 3e8), (6 * 10**7, 2e11))
    for name, cell in CELLS.items():
        usual = rng.sample(_fitting(cell, range(most + 1), products), SIZES_PER_CELL)
        large = rng_of_large.choice(_fitting(cell, range(most + 1, 6 * most), 5 * products))
        drawn = [(sizes, "float32" if k else "float64") for k, sizes in enumerate([*usual, large])]
        if cell.weights.startswith("h") and "w" not in cell.weights:
            wide = rng_of_wide.sample([*itertools.product([30], *pick(size, *_WIDE))], 3)
            drawn += zip(wide, ("float32", "float32", "bfloat16"), strict=True)
        for sizes, dtype in drawn:
            make = functools.partial(_problem, cell, sizes, dtype)
            found[f"{name}:{'x'.join(map(str, sizes))}:{dtype}"] = Case(
                make, float64=dtype == "float64"
            )
    return found
