"""Each cell's equations. The time loops and every gradient derive from them.

A step has two halves. `mix` joins x·W, h·R and c into the two arrays that the forward pass saves,
and is linear. `update` is pointwise, and its vjp at the saved arrays is the backward step. Biases
and peepholes are `vectors`: K rows of H, which `pack` takes from one direction's weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

Rows = list[Array]  # K arrays that broadcast against [..., H]


def _sum_biases(bias: Array, recurrent_bias: Array, peephole: Array) -> Array:
    return bias + recurrent_bias


def _sum_products(gates: Array, product: Array, c: Any) -> tuple[Array, Any]:
    return gates + product, c


class Cell(NamedTuple):
    name: str  # as the kernels know it
    layer: str  # the public function
    gates: int
    # (saved [..., G*H], extra, h, vectors, clip) -> (h, c)
    update: Callable[[Array, Any, Array, Rows, float], tuple[Array, Any]]
    # (x·W, h·R, c) -> (saved, extra)
    mix: Callable[[Array, Array, Any], tuple[Array, Any]] = _sum_products
    # (bias [G, H], recurrent_bias [G, H], peephole [3, H]) -> vectors [K, H]
    pack: Callable[[Array, Array, Array], Array] = _sum_biases
    has_c: bool = False
    # Whether `mix` keeps part of h·R apart from x·W, so that their gradients differ.
    separate_product: bool = False
    # (x·W, the earlier blocks of h·R, h, vectors) -> what the last block of R multiplies, if not
    # h. That makes two dependent products a step, which no kernel does.
    last_operand: Callable[[Array, Array, Array, Rows], Array] | None = None

    def __repr__(self) -> str:
        return self.name


def _biased(saved: Array, biases: Rows) -> Rows:
    blocks = jnp.split(saved, len(biases), axis=-1)
    return [block + bias for block, bias in zip(blocks, biases, strict=True)]


@jax.custom_jvp
def _squash(c: Array) -> Array:
    """tanh(c). A long memory makes c large, and then the usual slope 1 - tanh² is all rounding."""
    return jnp.tanh(c)


_squash.defjvps(lambda dc, _, c: dc * (4 * sigmoid(2 * c) * sigmoid(-2 * c)))


def _lstm(saved: Array, c: Array, h: Array, vectors: Rows, clip: float) -> tuple[Array, Array]:
    i, f, g, o = _biased(saved, vectors[:4])
    peepholes = vectors[4:]
    if peepholes:
        i, f = i + peepholes[0] * c, f + peepholes[1] * c
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    if clip != float("inf"):
        c = jnp.where(jnp.abs(c) > clip, jnp.sign(c) * clip, c)
    if peepholes:
        o = o + peepholes[2] * c
    return sigmoid(o) * _squash(c), c


def _pack_peepholes(bias: Array, recurrent_bias: Array, peephole: Array) -> Array:
    return jnp.concatenate([bias + recurrent_bias, peephole])


def _blend(z: Array, n: Array, h: Array) -> tuple[Array, None]:
    # sigmoid(-z) is 1 - sigmoid(z) without the cancellation near 1.
    return sigmoid(-z) * jnp.tanh(n) + sigmoid(z) * h, None


def _gru(saved: Array, product: Array, h: Array, vectors: Rows, clip: float) -> tuple[Array, None]:
    r, z, n = _biased(saved, vectors[:3])
    return _blend(z, n + sigmoid(r) * (product + vectors[3]), h)


def _mix_gru(gates: Array, product: Array, c: None) -> tuple[Array, Array]:
    early, last = jnp.split(product, [product.shape[-1] // 3 * 2], axis=-1)
    return gates + jnp.concatenate([early, jnp.zeros_like(last)], axis=-1), last


def _pack_gru(bias: Array, recurrent_bias: Array, peephole: Array) -> Array:
    return jnp.concatenate([bias[:2] + recurrent_bias[:2], bias[2:], recurrent_bias[2:]])


def _gru_reset_first(saved: Array, _: None, h: Array, vectors: Rows, clip: float) -> Any:
    _r, z, n = _biased(saved, vectors)
    return _blend(z, n, h)


def _reset_h(gates: Array, product: Array, h: Array, vectors: Rows) -> Array:
    hidden = h.shape[-1]
    return sigmoid(gates[..., :hidden] + product[..., :hidden] + vectors[0]) * h


def _simple(name: str, activation: Callable[[Array], Array]) -> Cell:
    return Cell(
        name, "rnn", 1, lambda saved, _, h, vectors, clip: (activation(saved + vectors[0]), None)
    )


LSTM = Cell("lstm", "lstm", 4, _lstm, has_c=True)
PEEPHOLE_LSTM = LSTM._replace(name="peephole_lstm", pack=_pack_peepholes)  # and cell_clip
GRU = Cell("gru", "gru", 3, _gru, _mix_gru, _pack_gru, separate_product=True)
GRU_RESET_FIRST = Cell("gru_reset_first", "gru", 3, _gru_reset_first, last_operand=_reset_h)
RNN = {"tanh": _simple("rnn_tanh", jnp.tanh), "relu": _simple("rnn_relu", jax.nn.relu)}
