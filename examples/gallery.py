"""Trains four cells that cuDNN cannot run, each a plain scan, to predict the next character.

The text is Python's reference manual. `jaxrnn.fuse` around the loss is all that jaxrnn adds.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.nn import log_sigmoid, sigmoid, standardize

import jaxrnn

BATCH, WINDOW, HEADS = 32, 64, 4

# A step takes x·W + b, the recurrent weights, some vectors and the states. The first state is y.


def normed_lstm(drive: Array, r: Array, vectors: Any, h: Array, c: Array) -> tuple[Array, ...]:
    """Ba et al. 2016: layer norm on h·R and on c. Small first gains keep it from being chaotic."""
    *gains, gain, shift = vectors
    i, f, g, o = jnp.split(drive + jnp.concatenate(gains, -1) * standardize(h @ r), 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh((1 + gain) * standardize(c) + shift), c


def slstm(drive: Array, r: Array, _: Any, *state: Array) -> tuple[Array, ...]:
    """Beck et al. 2024: exponential gates, with a normaliser n and a running maximum m."""
    h, c, n, m = state
    i, f, z, o = jnp.split(drive + jnp.einsum("b...h,...hk->b...k", h, r), 4, -1)
    kept = log_sigmoid(f) + m
    m = jnp.maximum(kept, i)
    write, keep = jnp.exp(i - m), jnp.exp(kept - m)
    c, n = keep * c + write * jnp.tanh(z), keep * n + write
    return sigmoid(o) * c / n, c, n, m


def normed_gru(drive: Array, r: Array, _: Any, h: Array) -> tuple[Array, ...]:
    """Hafner et al. 2021: one layer norm over all three gates."""
    reset, new, update = jnp.split(standardize(drive + h @ r), 3, -1)
    return (h + sigmoid(update - 1) * (jnp.tanh(sigmoid(reset) * new) - h),)


@jax.custom_vjp
def spike(excess: Array) -> Array:
    return jnp.where(excess > 0, 1, 0).astype(excess.dtype)


spike.defvjp(lambda e: (spike(e), e), lambda e, d: (d / (1 + 10 * jnp.abs(e)) ** 2,))


def spiking(drive: Array, r: Array, vectors: Any, fired: Array, v: Array) -> tuple[Array, ...]:
    """Leaky integrate-and-fire units, with the surrogate gradient of Zenke and Ganguli 2018."""
    (memory,) = vectors
    v = sigmoid(memory + 2) * v + drive + fired @ r - fired
    return spike(v - 1), v


class Cell(NamedTuple):
    step: Callable[..., tuple[Array, ...]]
    gates: int
    states: int
    vectors: int = 0
    heads: tuple[int, ...] = ()  # an axis of them, if there is one

    def shapes(self, inputs: int, hidden: int) -> Any:
        """Of W, b, R and the vectors."""
        units, width = hidden // int(np.prod(self.heads)), self.gates * hidden
        r = (*self.heads, units, self.gates * units)
        return (inputs, width), (1, width), r, [(1, *self.heads, units)] * self.vectors

    def __call__(self, weights: Any, x: Array) -> Array:
        """[T, B, I] -> [T, B, H]"""
        w, bias, r, vectors = weights
        rows = (x.shape[1], *self.heads)

        def body(state: tuple[Array, ...], x: Array) -> tuple[Any, Array]:
            state = self.step((x @ w + bias).reshape(*rows, -1), r, vectors, *state)
            return state, state[0].reshape(len(x), -1)

        return lax.scan(body, (jnp.zeros((*rows, r.shape[-2])),) * self.states, x)[1]


CELLS = {
    "normed-lstm": Cell(normed_lstm, gates=4, states=2, vectors=6),
    "slstm-heads": Cell(slstm, gates=4, states=4, heads=(HEADS,)),
    "normed-gru": Cell(normed_gru, gates=3, states=1),
    "spiking": Cell(spiking, gates=1, states=2, vectors=1),
}


def initial(cell: Cell, alphabet: int, hidden: int) -> Any:
    rng = np.random.default_rng(0)

    def draw(shape: tuple[int, ...], scale: float = hidden**-0.5) -> Array:
        return jnp.asarray(rng.normal(0, scale, shape), jnp.float32)

    w, bias, r, vectors = cell.shapes(hidden, hidden)
    weights = draw(w), draw(bias), draw(r), list(map(draw, vectors))
    return draw((alphabet, hidden), 1), weights, draw((hidden, alphabet))


def bits_per_character(cell: Cell, params: Any, text: Array) -> Array:
    embedding, weights, read_out = params
    logits = cell(weights, embedding[text[:-1]]) @ read_out
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[1:]).mean() / jnp.log(2)


def train(loss: Callable[..., Array], params: Any, batches: np.ndarray) -> tuple[Any, float]:
    """The trained parameters, and the milliseconds of a step."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-3))

    def step(carry: Any, text: Array) -> Any:
        params, moments = carry
        updates, moments = optimizer.update(jax.grad(loss)(params, text), moments)
        return (optax.apply_updates(params, updates), moments), None

    arguments = (params, optimizer.init(params)), batches
    run = jax.jit(functools.partial(lax.scan, step)).lower(*arguments).compile()
    start = time.perf_counter()
    (params, _), _ = jax.block_until_ready(run(*arguments))
    return params, 1e3 * (time.perf_counter() - start) / len(batches)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    add("--steps", type=int, default=300, help="default: %(default)s")
    add("--hidden", type=int, default=256, help="default: %(default)s")
    add("--compare", action="store_true", help="also train without fuse")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error(f"--steps needs a number above 0, not {options.steps}")
    if options.hidden < 1 or options.hidden % HEADS:
        parser.error(f"--hidden needs a positive multiple of {HEADS}, not {options.hidden}")

    # The manual repeats paragraphs across topics, which would leak into the held-out part.
    manual = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    alphabet, text = np.unique(list(manual), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(text.astype(np.int32), WINDOW + 1)
    split = len(windows) * 9 // 10
    starts = np.random.default_rng(0).integers(split - WINDOW, size=(options.steps, BATCH))
    batches, held_out = windows[starts].swapaxes(1, 2), windows[split::WINDOW].T

    for name in options.cells:
        plain = functools.partial(bits_per_character, CELLS[name])
        losses: dict[str, Any] = {
            "fused": jaxrnn.fuse(plain, implementation="native"),
            "plain": plain,
        }
        for way in losses if options.compare else ["fused"]:
            params, ms = train(
                losses[way], initial(CELLS[name], len(alphabet), options.hidden), batches
            )
            bits = jax.jit(plain)(params, held_out)
            print(f"{name:12} {way}: {bits:.3f} bits per held-out character, {ms:.2f} ms a step")


if __name__ == "__main__":
    main()
