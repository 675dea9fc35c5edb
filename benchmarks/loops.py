"""Recurrent loops as their users write them: cells by hand, and models of Flax and Equinox."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import hard_sigmoid, log_sigmoid, sigmoid, standardize

import jaxrnn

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


def by_hand(
    cell: Callable[..., tuple[Array, ...]], gates: int, states: int, vectors: int = 0
) -> Callable[[int], Model]:
    """`cell(x·W + b, R, vectors [1, H] each, *states)` gives the next states; the first is y."""

    def forward(tuned: bool, weights: Any, x: Array, _: Array) -> Array:
        w, bias, r, own = weights

        def step(state: tuple[Array, ...], x: Array) -> tuple[Any, Array]:
            state = cell(x if tuned else x @ w + bias, r, own, *state)
            return state, state[0]

        start = (jnp.zeros(x.shape[1:]),) * states
        if tuned:
            return lax.scan(step, start, x @ w + bias[None], unroll=8)[1]
        return lax.scan(step, start, x)[1]

    def model(hidden: int) -> Model:
        matrix = _floats(hidden, gates * hidden)
        weights = matrix, _floats(1, gates * hidden), matrix, [_floats(1, hidden)] * vectors
        return Model(weights, functools.partial(forward, False), functools.partial(forward, True))

    return model


def hard_lstm(drive: Array, r: Array, _: Any, h: Array, c: Array) -> tuple[Array, ...]:
    i, f, g, o = jnp.split(drive + h @ r, 4, -1)
    c = hard_sigmoid(f) * c + hard_sigmoid(i) * jnp.tanh(g)
    return hard_sigmoid(o) * jnp.tanh(c), c


def slstm(drive: Array, r: Array, _: Any, *state: Array) -> tuple[Array, ...]:
    """Beck et al. 2024: exponential gates, with a normaliser n and a running maximum m."""
    h, c, n, m = state
    i, f, z, o = jnp.split(drive + h @ r, 4, -1)
    kept = log_sigmoid(f) + m
    m = jnp.maximum(kept, i)
    write, keep = jnp.exp(i - m), jnp.exp(kept - m)
    c, n = keep * c + write * jnp.tanh(z), keep * n + write
    return sigmoid(o) * c / n, c, n, m


def leaky(drive: Array, r: Array, vectors: Any, v: Array) -> tuple[Array, ...]:
    (speed,) = vectors
    return (v + sigmoid(speed) * (drive + jnp.tanh(v) @ r - v),)


@jax.custom_vjp
def spike(excess: Array) -> Array:
    return jnp.where(excess > 0, 1, 0).astype(excess.dtype)


spike.defvjp(lambda e: (spike(e), e), lambda e, d: (d / (1 + 10 * jnp.abs(e)) ** 2,))


def spiking(drive: Array, r: Array, vectors: Any, fired: Array, v: Array) -> tuple[Array, ...]:
    (memory,) = vectors
    v = sigmoid(memory + 2) * v + drive + fired @ r - fired
    return spike(v - 1), v


def normed_lstm(drive: Array, r: Array, vectors: Any, h: Array, c: Array) -> tuple[Array, ...]:
    gain, shift = vectors
    i, f, g, o = jnp.split(drive + standardize(h @ r), 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(gain * standardize(c) + shift), c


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
    "hard-lstm": Loop("LSTM with hard sigmoids", by_hand(hard_lstm, 4, 2), "lstm"),
    "slstm": Loop("sLSTM (four states)", by_hand(slstm, 4, 4), "lstm"),
    "leaky": Loop("Leaky rate network", by_hand(leaky, 1, 1, 1), "lstm"),
    "spiking": Loop("Spiking, surrogate gradient", by_hand(spiking, 1, 2, 1), "lstm", spikes=True),
    "flax-lstm": Loop("Flax LSTM", flax_lstm, "lstm"),
    "flax-policy": Loop("Flax GRU with resets", flax_policy, "gru+resets"),
    "equinox-gru": Loop("Equinox GRU", equinox_gru, "gru"),
    "normed-lstm": Loop("LSTM with layer norm", by_hand(normed_lstm, 4, 2, 2), "lstm"),
    "early-gru": Loop("GRU that resets first", by_hand(early_gru, 3, 1), "lstm"),
}
BEYOND_FUSE = ("normed-lstm", "early-gru")  # run only when asked for
