"""The cells of `lstm`, `gru` and `rnn`. Their inputs are vectors: biases and peepholes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrnn._cells.activations import RELU, SIGMOID, TANH, Activation
from jaxrnn._cells.cell import Cell, Product, Stepped, Values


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


def _refusal(*activations: Activation) -> str | None:
    return next((a.refusal for a in activations if a.refusal), None)


@functools.lru_cache(maxsize=256)
def lstm(
    clip: float = math.inf,
    activations: tuple[Activation, ...] = (TANH, TANH),
    gate_activations: tuple[Activation, ...] = (SIGMOID,) * 3,
) -> Named:
    (of_g, of_c), (of_i, of_f, of_o) = activations, gate_activations

    def step(products: Values, gates: Values, states: Values, vectors: Values) -> tuple:
        i, f, g, o = _sums(products, gates, vectors)
        c, peepholes = states[1], vectors[4:]
        if peepholes:
            i, f = i + peepholes[0] * c, f + peepholes[1] * c
        c = of_f(f) * c + of_i(i) * of_g(g)
        if clip != math.inf:
            c = jnp.where(jnp.abs(c) > clip, jnp.where(c < 0, -clip, clip), c)
        if peepholes:
            o = o + peepholes[2] * c
        h = of_o(o) * of_c(c)
        return [h, c], [h]

    return Named(Cell("lstm", 4, step, refusal=_refusal(*activations, *gate_activations)), 2)


def _gru_biases(bias: Array, recurrent_bias: Array) -> Array:
    return jnp.concatenate([bias[:2] + recurrent_bias[:2], bias[2:], recurrent_bias[2:]])


@functools.lru_cache(maxsize=256)
def gru(
    reset_after: bool = True, activation: Activation = TANH, gate: Activation = SIGMOID
) -> Named:
    def blend(z: Array, n: Array, h: Array) -> tuple[Values, Values]:
        rest = gate(-z) if gate == SIGMOID else 1 - gate(z)  # 1 - sigmoid(z) would cancel near 1
        h = rest * activation(n) + gate(z) * h
        return [h], [h]

    def step(products: Values, gates: Values, states: Values, vectors: Values) -> tuple:
        r, z = _sums(products[:2], gates, vectors)
        return blend(z, gates[2] + vectors[2] + gate(r) * (products[2] + vectors[3]), states[0])

    def reset_first(products: Values, gates: Values, states: Values, vectors: Values) -> tuple:
        r, z, n = _sums(products, gates, vectors)
        return *blend(z, n, states[0]), [gate(r) * states[0]]

    refusal = _refusal(activation, gate)
    if reset_after:
        return Named(Cell("gru", 3, step, refusal=refusal), 1, _gru_biases)
    return Named(Cell("gru", 3, reset_first, shapes=(Product(2), Product(1)), refusal=refusal), 1)


@functools.lru_cache(maxsize=256)
def rnn(activation: Activation) -> Named:
    def step(products: Values, gates: Values, states: Values, vectors: Values) -> tuple:
        h = activation(_sums(products, gates, vectors)[0])
        return [h], [h]

    return Named(Cell("rnn", 1, step, refusal=activation.refusal), 1)


GRU = gru()
RNN = {"tanh": rnn(TANH), "relu": rnn(RELU)}


@functools.lru_cache(maxsize=256)
def with_projection(cell: Cell, narrow: int) -> Cell:
    """An LSTM whose h is a second product, of its output, and has only `narrow` units."""

    def step(products: Values, gates: Values, states: Values, inputs: Values) -> Stepped:
        (output, c), _ = cell.step(products[:-1], gates[:-1], states, inputs)
        h = products[-1] + gates[-1]
        return Stepped([h, c], [h], [output])

    shapes = Product(cell.gates, depth=narrow), Product(1, width=narrow)
    return cell._replace(gates=cell.gates + 1, step=step, shapes=shapes)


@functools.lru_cache(maxsize=256)
def with_mask(cell: Cell) -> Cell:
    """`cell` with a last input. Where it is False, the states stand still and the outputs are 0."""

    def step(products: Values, gates: Values, states: Values, inputs: Values) -> Stepped:
        new = cell.run(products, gates, states, inputs[:-1])
        return new._replace(
            states=[jnp.where(inputs[-1], *pair) for pair in zip(new.states, states, strict=True)],
            outputs=[jnp.where(inputs[-1], output, 0) for output in new.outputs],
        )

    return cell._replace(step=step)


@functools.lru_cache(maxsize=256)
def with_states(cell: Cell) -> Cell:
    """`cell` with its new states as last outputs."""

    def step(*arguments: Values) -> Stepped:
        new = cell.run(*arguments)
        return new._replace(outputs=[*new.outputs, *new.states])

    return cell._replace(step=step)


@functools.lru_cache(maxsize=256)
def with_resets(cell: Cell, given: int = 0) -> Cell:
    """`cell` with a last input, which says to reset the states after the step.

    The `given` inputs before it are the values of as many last states. The others become 0.
    """

    def step(products: Values, gates: Values, states: Values, inputs: Values) -> Stepped:
        new = cell.run(products, gates, states, inputs[: -1 - given])
        values: list[Any] = [*[0] * (len(states) - given), *inputs[-1 - given : -1]]
        pairs = zip(values, new.states, strict=True)
        return new._replace(states=[jnp.where(inputs[-1], *pair) for pair in pairs])

    return cell._replace(step=step)
