"""Recurrent loops as their users write them: cells by hand, and models of Flax and Equinox."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import hard_sigmoid, sigmoid

import jaxrnn
from examples.gallery import CELLS, Cell, slstm

Forward = Callable[[Any, Array, Array], Array]  # (weights, x [T, B, H], done [T, B]) -> y like x


class Model(NamedTuple):
    weights: Any  # their shapes
    plain: Forward
    tuned: Forward | None = None


class Loop(NamedTuple):
    title: str
    model: Callable[[int], Model]  # from H
    named: str  # the layer to compare with
    spikes: bool = False  # whether a rounding can change a row's whole future


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def by_hand(cell: Cell, layers: int = 1) -> Callable[[int], Model]:
    def tuned(weights: Any, x: Array, _: Array) -> Array:
        rows = (x.shape[1], *cell.heads)
        for w, bias, r, vectors in weights:

            def step(state: Any, drive: Array, r: Array = r, vectors: Any = vectors) -> Any:
                state = cell.step(drive, r, vectors, *state)
                return state, state[0]

            start = (jnp.zeros((*rows, r.shape[-2])),) * cell.states
            drives = (x @ w + bias[None]).reshape(len(x), *rows, -1)
            x = lax.scan(step, start, drives, unroll=8)[1].reshape(x.shape)
        return x

    def plain(weights: Any, x: Array, _: Array) -> Array:
        def step(states: Any, x: Array) -> Any:
            new = []
            for (w, bias, r, vectors), state in zip(weights, states, strict=True):
                new.append(cell.step(x @ w + bias, r, vectors, *state))
                x = new[-1][0]
            return new, x

        if layers == 1:
            return cell(weights[0], x)
        return lax.scan(step, [(jnp.zeros(x.shape[1:]),) * cell.states] * layers, x)[1]

    def model(hidden: int) -> Model:
        w, bias, r, vectors = cell.shapes(hidden, hidden)
        weights = _floats(*w), _floats(*bias), _floats(*r), [_floats(*v) for v in vectors]
        return Model([weights] * layers, plain, tuned)

    return model


def hard_lstm(drive: Array, r: Array, _: Any, h: Array, c: Array) -> tuple[Array, ...]:
    i, f, g, o = jnp.split(drive + h @ r, 4, -1)
    c = hard_sigmoid(f) * c + hard_sigmoid(i) * jnp.tanh(g)
    return hard_sigmoid(o) * jnp.tanh(c), c


def leaky(drive: Array, r: Array, vectors: Any, v: Array) -> tuple[Array, ...]:
    (speed,) = vectors
    return (v + sigmoid(speed) * (drive + jnp.tanh(v) @ r - v),)


def low_rank(drive: Array, r: Array, _: Any, h: Array) -> tuple[Array, ...]:
    down, up = jnp.split(r[:, : len(r) // 4], 2, 1)
    return (jnp.tanh(drive + h @ down @ up.T),)


def mlp(drive: Array, r: Array, _: Any, h: Array) -> tuple[Array, ...]:
    (first, second), (into, out) = jnp.split(drive, 2, 1), jnp.split(r, 2, 1)
    return (jnp.tanh(second + jax.nn.gelu(first + h @ into) @ out),)


def early_gru(drive: Array, r: Array, _: Any, h: Array) -> tuple[Array, ...]:
    split = 2 * h.shape[-1]
    reset, z = jnp.split(sigmoid(drive[:, :split] + h @ r[:, :split]), 2, -1)
    return (z * h + (1 - z) * jnp.tanh(drive[:, split:] + (reset * h) @ r[:, split:]),)


def _linen(module: Any, hidden: int) -> Model:
    example = _floats(2, 1, hidden), jax.ShapeDtypeStruct((2, 1), bool)
    return Model(jax.eval_shape(module.init, jax.random.key(0), *example), module.apply)


def flax_lstm(hidden: int) -> Model:
    from flax import linen

    class Network(linen.Module):
        @linen.compact
        def __call__(self, x: Array, _: Array) -> Any:
            return linen.RNN(linen.OptimizedLSTMCell(hidden), time_major=True)(x)

    return _linen(Network(), hidden)


def flax_policy(hidden: int) -> Model:
    from flax import linen

    def step(cell: Any, h: Array, x: Array, done: Array) -> Any:
        return cell(jnp.where(done[:, None], 0, h), x)

    class Network(linen.Module):
        @linen.compact
        def __call__(self, x: Array, done: Array) -> Any:
            scan = linen.scan(step, variable_broadcast="params", split_rngs={"params": False})
            return scan(linen.GRUCell(hidden), jnp.zeros(x.shape[1:]), x, done)[1]

    return _linen(Network(), hidden)


def equinox_gru(hidden: int) -> Model:
    import equinox

    def forward(cell: Any, x: Array, _: Array) -> Array:
        def one_row(x: Array) -> Array:
            return lax.scan(lambda h, x: (cell(x, h),) * 2, jnp.zeros(hidden), x)[1]

        return jax.vmap(one_row, 1, 1)(x)

    cell = jax.eval_shape(lambda: equinox.nn.GRUCell(hidden, hidden, key=jax.random.key(0)))
    return Model(cell, forward)


def named(name: str, hidden: int) -> Model:
    """`name` is that of a layer, with or without "+resets"."""
    layer, _, resets = name.partition("+")

    def forward(weights: Any, x: Array, done: Array) -> Any:
        function = getattr(jaxrnn, layer)
        return function(weights, x, resets=done if resets else None, time_major=True)[0]

    init = getattr(jaxrnn, f"init_{layer}")
    return Model(jax.eval_shape(lambda: init(jax.random.key(0), hidden, hidden)), forward)


LOOPS = {
    "hard-lstm": Loop("LSTM with hard sigmoids", by_hand(Cell(hard_lstm, 4, 2)), "lstm"),
    "slstm": Loop("sLSTM (four states)", by_hand(Cell(slstm, 4, 4)), "lstm"),
    "leaky": Loop("Leaky rate network", by_hand(Cell(leaky, 1, 1, 1)), "lstm"),
    "spiking": Loop("Spiking, surrogate gradient", by_hand(CELLS["spiking"]), "lstm", spikes=True),
    "normed-lstm": Loop("LSTM with layer norm", by_hand(CELLS["normed-lstm"]), "lstm"),
    "normed-gru": Loop("GRU with layer norm", by_hand(CELLS["normed-gru"]), "gru"),
    "slstm-heads": Loop("sLSTM with four heads", by_hand(CELLS["slstm-heads"]), "lstm"),
    "early-gru": Loop("GRU that resets first", by_hand(Cell(early_gru, 3, 1)), "gru"),
    "low-rank": Loop("Weights of rank H/8", by_hand(Cell(low_rank, 1, 1)), "lstm"),
    "mlp": Loop("An MLP as the cell", by_hand(Cell(mlp, 2, 1)), "lstm"),
    "deep": Loop("Two LSTMs in one body", by_hand(Cell(hard_lstm, 4, 2), layers=2), "lstm"),
    "flax-lstm": Loop("Flax LSTM", flax_lstm, "lstm"),
    "flax-policy": Loop("Flax GRU with resets", flax_policy, "gru+resets"),
    "equinox-gru": Loop("Equinox GRU", equinox_gru, "gru"),
}
