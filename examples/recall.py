"""The gallery's matrix states: Mamba and a new rule, which both learn to recall.

A sequence lists pairs of a key and a value, and then asks for the keys again in another order. Each
model is a plain scan. On a GPU, `jaxrnn.fuse` around the loss is all that jaxrnn adds.
"""

import argparse
import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.nn import sigmoid, softplus, standardize

import jaxrnn

BATCH, SYMBOLS, WIDTH, KEYS = 32, 16, 32, 16
Params = dict[str, Array]

# A step takes the parameters, the state [KEYS, WIDTH], a query and a key [KEYS], and a value and a
# gate [WIDTH]. It gives the next state, and what the query reads.


def mamba(p: Params, s: Array, q: Array, k: Array, v: Array, gate: Array) -> tuple[Array, Array]:
    """The selective scan of Gu and Dao 2023."""
    dt = softplus(gate - 1)
    s = jnp.exp(-dt * jnp.exp(p["rates"])) * s + jnp.outer(k, dt * v)
    return s, q @ s


def bounded(p: Params, s: Array, q: Array, k: Array, v: Array, gate: Array) -> tuple[Array, Array]:
    """A delta rule whose memory saturates. With that `tanh`, no chunked form exists."""
    k /= jnp.linalg.norm(k)
    s = jnp.tanh(s + jnp.outer(k, sigmoid(gate) * (v - k @ s)))
    return s, q @ s


RULES = {"mamba": mamba, "bounded": bounded}


def initial(rng: np.random.Generator) -> Params:
    shapes = {
        "symbols": (2 * SYMBOLS, WIDTH),
        "inputs": (2 * WIDTH, 2 * KEYS + 2 * WIDTH),
        "read_out": (WIDTH, SYMBOLS),
    }
    drawn = {name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    drawn["rates"] = rng.uniform(-6, -3, (KEYS, WIDTH))
    return {name: jnp.asarray(array, jnp.float32) for name, array in drawn.items()}


def draw(rng: np.random.Generator, count: int, pairs: int) -> tuple[np.ndarray, np.ndarray]:
    """Sequences [count, 3 * pairs], and the answers to their last `pairs` symbols."""
    keys = rng.random((count, SYMBOLS)).argsort(1)[:, :pairs]
    values, order = rng.integers(SYMBOLS, size=keys.shape), rng.random(keys.shape).argsort(1)
    listed = np.stack([keys, SYMBOLS + values], -1).reshape(count, -1)
    asked, answers = (np.take_along_axis(a, order, 1) for a in (keys, values))
    return np.concatenate([listed, asked], 1), answers


def logits(rule: Callable[..., tuple[Array, Array]], p: Params, sequence: Array) -> Array:
    x = standardize(p["symbols"][sequence])
    x = jnp.concatenate([x, jnp.pad(x[:-1], ((1, 0), (0, 0)))], 1)  # with the symbol before
    xs = jnp.split(x @ p["inputs"], [KEYS, 2 * KEYS, 2 * KEYS + WIDTH], 1)
    _, ys = lax.scan(lambda s, x: rule(p, s, *x), jnp.zeros((KEYS, WIDTH)), xs)
    return standardize(ys[2 * len(ys) // 3 :]) @ p["read_out"]


def train(name: str, steps: int, pairs: int) -> None:
    rng, optimizer = np.random.default_rng(0), optax.adam(1e-2)
    model = jax.vmap(functools.partial(logits, RULES[name]), (None, 0))

    def loss(p: Params, sequences: Array, answers: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(p, sequences), answers).mean()

    # A CPU gets no kernel for a matrix state, since XLA compiles such a loop well there.
    fused = jaxrnn.fuse(loss, implementation="native" if jax.default_backend() == "gpu" else "xla")

    def step(state: tuple[Params, optax.OptState], batch: list[Array]) -> object:
        updates, moments = optimizer.update(jax.grad(fused)(state[0], *batch), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    p = initial(rng)
    batches = [a.reshape(steps, BATCH, -1) for a in draw(rng, steps * BATCH, pairs)]
    arguments = (p, optimizer.init(p)), batches
    run = jax.jit(functools.partial(lax.scan, step)).lower(*arguments).compile()
    start = time.perf_counter()
    (p, _), _ = jax.block_until_ready(run(*arguments))
    ms = 1e3 * (time.perf_counter() - start) / steps
    sequences, answers = draw(rng, 256, pairs)
    recalled = (jax.jit(model)(p, sequences).argmax(-1) == answers).mean()
    print(f"{name:8} recalls {recalled:.1%} of new values, {ms:.2f} ms a step")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--pairs", type=int, default=8, help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error(f"--steps needs a number above 0, not {options.steps}")
    if not 1 <= options.pairs <= SYMBOLS:
        parser.error(f"--pairs needs a number from 1 to {SYMBOLS}, not {options.pairs}")
    for name in options.rules:
        train(name, options.steps, options.pairs)


if __name__ == "__main__":
    main()
