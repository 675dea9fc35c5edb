"""The cells of `lstm`, `gru` and `rnn`. Their inputs are vectors: biases and peepholes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn._cells.cell import Cell, Values
from jaxrnn._cells.maths import sigmoid, tanh


def _sum_biases(bias: Array, recurrent_bias: Array) -> Array:
    return bias + recurrent_bias


class Named(NamedTuple):
    """A cell, and how a layer's weights reach it."""

    cell: Cell
    states: int
    # (bias [G, H], recurrent_bias [G, H]) -> vectors. Any peepholes follow them.
    biases: Callable[[Array, Array], Array] = _sum_biases


def _sums(products: Values, gates: Values, biases: Values) -> list[Array]:
    return [p + x + b for p, x, b in zip(products, gates, biases, strict=False)]


@functools.cache
def lstm(clip: float = math.inf) -> Named:
    def step(products: Values, gates: Values, states: Values, vectors: Values) -> tuple:
        i, f, g, o = _sums(products, gates, vectors)
        c, peepholes = states[1], vectors[4:]
        if peepholes:
            i, f = i + peepholes[0] * c, f + peepholes[1] * c
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        if clip != math.inf:
            c = jnp.where(jnp.abs(c) > clip, jnp.where(c < 0, -clip, clip), c)
        if peepholes:
            o = o + peepholes[2] * c
        h = sigmoid(o) * tanh(c)
        return [h, c], [h]

    return Named(Cell("lstm", 4, step), 2)


def _blend(z: Array, n: Array, h: Array) -> tuple[Values, Values]:
    h = sigmoid(-z) * tanh(n) + sigmoid(z) * h  # 1 - sigmoid(z) would cancel near 1
    return [h], [h]


def _gru(products: Values, gates: Values, states: Values, vectors: Values) -> tuple:
    r, z = _sums(products[:2], gates, vectors)
    return _blend(z, gates[2] + vectors[2] + sigmoid(r) * (products[2] + vectors[3]), states[0])


def _gru_biases(bias: Array, recurrent_bias: Array) -> Array:
    return jnp.concatenate([bias[:2] + recurrent_bias[:2], bias[2:], recurrent_bias[2:]])


def _gru_reset_first(products: Values, gates: Values, states: Values, vectors: Values) -> tuple:
    _, z, n = _sums(products, gates, vectors)
    return _blend(z, n, states[0])


def _reset_h(products: Values, gates: Values, states: Values, vectors: Values) -> Array:
    return sigmoid(_sums(products, gates, vectors)[0]) * states[0]


def _elman(activation: Callable[[Array], Array]) -> Named:
    def step(products: Values, gates: Values, states: Values, vectors: Values) -> tuple:
        h = activation(_sums(products, gates, vectors)[0])
        return [h], [h]

    return Named(Cell("rnn", 1, step), 1)


GRU = Named(Cell("gru", 3, _gru), 1, _gru_biases)
GRU_RESET_FIRST = Named(Cell("gru", 3, _gru_reset_first, last_operand=_reset_h), 1)
RNN = {"tanh": _elman(tanh), "relu": _elman(jax.nn.relu)}


@functools.cache
def with_resets(cell: Cell) -> Cell:
    """`cell` with a last input, which says to zero the states after the step."""

    def step(products: Values, gates: Values, states: Values, inputs: Values) -> tuple:
        states, outputs = cell.step(products, gates, states, inputs[:-1])
        return [jnp.where(inputs[-1], 0, state) for state in states], outputs

    return cell._replace(step=step)
