"""Two older calling conventions: `jax.experimental.rnn`'s and Paddle's.

`lstm` takes cuDNN's flat weight vector. It holds `W_ih` `[4H, I]` and `W_hh` `[4H, H]`
for each direction of each layer in turn, and then `b_ih` and `b_hh` `[4H]` likewise.
"""

import itertools
import math
from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxrnn
from jaxrnn._core import checks as _checks
from jaxrnn._core.types import ArrayInput, Implementation
from jaxrnn._sequence.paddle import sequence_expand, sequence_expand_as

__all__ = [
    "get_num_params_in_lstm",
    "init_lstm_weight",
    "lstm",
    "lstm_ref",
    "sequence_expand",
    "sequence_expand_as",
    "swap_lstm_gates",
    "unpack_lstm_weights",
]

_T = TypeVar("_T")
_ByLayer = dict[int, jax.Array]


def lstm(
    x: ArrayInput,
    h_0: ArrayLike,
    c_0: ArrayLike,
    weights: ArrayInput,
    seq_lengths: ArrayInput,
    input_size: int,
    hidden_size: int,
    num_layers: int,
    dropout: float,
    bidirectional: bool,
    precision: jax.lax.PrecisionLike = None,
    *,
    key: jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`jax.experimental.rnn.lstm`, on every platform and in every float type.

    x is `[B, T, I]`, the states are `[L*D, B, H]`, and the result is `(y, h_n, c_n)`.
    A `dropout` above 0 needs a `key`, as in `jaxrnn.lstm`.
    """
    arrays = unpack_lstm_weights(weights, input_size, hidden_size, num_layers, bidirectional)
    y, (h_n, c_n) = jaxrnn.lstm(
        _params(arrays, bidirectional),
        x,
        (h_0, c_0),
        lengths=seq_lengths,
        dropout=float(dropout),
        key=key,
        precision=precision,
        implementation=implementation,
    )
    return y, h_n, c_n


def lstm_ref(
    x: ArrayInput,
    h_0: ArrayLike,
    c_0: ArrayLike,
    W_ih: _ByLayer,
    W_hh: _ByLayer,
    b_ih: _ByLayer,
    b_hh: _ByLayer,
    seq_lengths: ArrayInput,
    input_size: int,
    hidden_size: int,
    num_layers: int,
    dropout: float,
    bidirectional: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`lstm` on the results of `unpack_lstm_weights`, as plain JAX operations, with no dropout."""
    if dropout != 0:
        raise NotImplementedError(
            f"lstm_ref: dropout is {dropout}, but must be 0. compat.lstm takes dropout, with a key."
        )
    shapes = _shapes(input_size, hidden_size, num_layers, bidirectional)
    given = {"W_ih": W_ih, "W_hh": W_hh, "b_ih": b_ih, "b_hh": b_hh}
    for (name, arrays), needed in zip(given.items(), _by_kind(shapes), strict=True):
        keyed = arrays if isinstance(arrays, Mapping) else dict(enumerate(arrays))
        if (found := {n: jnp.shape(a) for n, a in keyed.items()}) != needed:
            raise ValueError(
                f"lstm_ref: {name} has the shapes {found}, but {input_size=}, {hidden_size=}, "
                f"{num_layers=} and {bidirectional=} need {needed}, as from unpack_lstm_weights."
            )
    params = _params((W_ih, W_hh, b_ih, b_hh), bidirectional)
    y, (h_n, c_n) = jaxrnn.lstm(params, x, (h_0, c_0), lengths=seq_lengths, implementation="xla")
    return y, h_n, c_n


def get_num_params_in_lstm(
    input_size: int, hidden_size: int, num_layers: int, bidirectional: bool
) -> int:
    """The length of the flat weight vector."""
    shapes = _shapes(input_size, hidden_size, num_layers, bidirectional)
    return sum(map(math.prod, shapes))


def init_lstm_weight(
    rng: jax.Array, input_size: int, hidden_size: int, num_layers: int, bidirectional: bool
) -> jax.Array:
    """A flat float32 weight vector, uniform in ±1/√H."""
    size = get_num_params_in_lstm(input_size, hidden_size, num_layers, bidirectional)
    bound = hidden_size**-0.5
    return jax.random.uniform(rng, (size,), jnp.float32, -bound, bound)


def unpack_lstm_weights(
    weights: ArrayInput, input_size: int, hidden_size: int, num_layers: int, bidirectional: bool
) -> tuple[_ByLayer, _ByLayer, _ByLayer, _ByLayer]:
    """`(W_ih, W_hh, b_ih, b_hh)`, each keyed by `layer * D + direction`."""
    return _by_kind(_split(weights, input_size, hidden_size, num_layers, bidirectional))


def swap_lstm_gates(
    weights: ArrayInput, input_size: int, hidden_size: int, num_layers: int, bidirectional: bool
) -> jax.Array:
    """Converts between cuDNN's gate order, i f g o, and MIOpen's, i f o g.

    `lstm` takes cuDNN's order on every platform.
    """
    blocks = []
    for array in _split(weights, input_size, hidden_size, num_layers, bidirectional):
        i, f, g, o = jnp.split(array.ravel(), 4)
        blocks += [i, f, o, g]
    return jnp.concatenate(blocks)


def _by_kind(flat: list[_T]) -> tuple[dict[int, _T], dict[int, _T], dict[int, _T], dict[int, _T]]:
    half = len(flat) // 2
    kinds = flat[0:half:2], flat[1:half:2], flat[half::2], flat[half + 1 :: 2]
    w_ih, w_hh, b_ih, b_hh = (dict(enumerate(kind)) for kind in kinds)
    return w_ih, w_hh, b_ih, b_hh


def _params(arrays: tuple[_ByLayer, ...], bidirectional: bool) -> list[list[jaxrnn.Weights]]:
    (w_ih, w_hh, b_ih, b_hh), directions = arrays, 2 if bidirectional else 1
    every = [jaxrnn.Weights(w_ih[n].T, w_hh[n].T, b_ih[n], b_hh[n]) for n in range(len(w_ih))]
    return [every[n : n + directions] for n in range(0, len(every), directions)]


def _shapes(
    input_size: int, hidden_size: int, num_layers: int, bidirectional: bool
) -> list[tuple[int, ...]]:
    if min(input_size, hidden_size, num_layers) < 1:
        raise ValueError(
            "compat: input_size, hidden_size and num_layers must be positive, "
            f"but are {input_size}, {hidden_size} and {num_layers}."
        )
    directions, gates = 2 if bidirectional else 1, 4 * hidden_size
    shapes: list[tuple[int, ...]] = []
    for layer in range(num_layers):
        width = directions * hidden_size if layer else input_size
        shapes += [(gates, width), (gates, hidden_size)] * directions
    return shapes + [(gates,)] * len(shapes)


def _split(
    weights: ArrayInput, input_size: int, hidden_size: int, num_layers: int, bidirectional: bool
) -> list[jax.Array]:
    shapes = _shapes(input_size, hidden_size, num_layers, bidirectional)
    *cuts, size = itertools.accumulate(map(math.prod, shapes))
    weights = _checks.array("compat", "weights", weights)
    if jnp.shape(weights) != (size,):
        raise ValueError(
            f"compat: weights has shape {jnp.shape(weights)}, but {input_size=}, "
            f"{hidden_size=}, {num_layers=} and {bidirectional=} need ({size},). "
            "Pass the sizes that init_lstm_weight was given."
        )
    pieces = jnp.split(weights, cuts)
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
