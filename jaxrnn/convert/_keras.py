"""Keras's recurrent layers, read through their attributes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn.convert._common import build_layer, check_float, reorder_gates

_LAYERS = ("LSTM", "GRU", "SimpleRNN", "RNN")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "LSTMCell": jaxrnn.lstm,
    "GRUCell": jaxrnn.gru,
    "SimpleRNNCell": jaxrnn.rnn,
}


class _Direction(NamedTuple):
    function: Callable[..., Any]
    options: dict[str, Any]
    weights: jaxrnn.Weights


def from_keras(layer: Any) -> jaxrnn.Layer:
    """Converts a built Keras LSTM, GRU or SimpleRNN, or a Bidirectional of one.

    The `Layer` computes what Keras does at inference, and returns every step and the
    final state whatever `return_sequences` and `return_state` were. `go_backwards`
    becomes `reverse=True`, whose y stays aligned with x: Keras's is `y[:, ::-1]`.
    """
    if _keras_name(type(layer)) != "Bidirectional":
        function, options, weights = _read(layer)
        if layer.go_backwards:
            options["reverse"] = True
        return build_layer(_what(layer), function, [[weights]], **options)

    if layer.merge_mode not in ("concat", "sum"):
        raise ValueError(
            f"{_what(layer)} has merge_mode={layer.merge_mode!r}, but only 'concat' "
            "and 'sum' exist here. Convert it with 'concat' and join the halves of y."
        )
    forward, backward = _read(layer.forward_layer), _read(layer.backward_layer)
    if layer.forward_layer.go_backwards:
        raise ValueError(f"{_what(layer)} wraps a layer with go_backwards=True.")
    if (forward.function, forward.options) != (backward.function, backward.options):
        raise ValueError(
            f"{_what(layer)} has a backward_layer of another type or with other "
            "options. Convert its forward_layer and its backward_layer separately."
        )
    return build_layer(
        _what(layer),
        forward.function,
        [[forward.weights, backward.weights]],
        merge=layer.merge_mode,
        **forward.options,
    )


def _read(layer: Any) -> _Direction:
    if _keras_name(type(layer)) not in _LAYERS:
        raise TypeError(
            "from_keras: needs exactly a Keras LSTM, GRU or SimpleRNN, or a "
            f"Bidirectional of one, but got a {type(layer).__name__}. "
            "From a model, pass model.get_layer(name)."
        )
    what, cell = _what(layer), layer.cell
    function = _FUNCTIONS.get(_keras_name(type(cell)))
    if function is None:
        raise ValueError(
            f"{what} has a {type(cell).__name__}, but only Keras's "
            f"{', '.join(_FUNCTIONS)} exist here."
        )
    if not cell.built:
        raise ValueError(f"{what} has no weights yet. Build it or load them first.")

    options: dict[str, Any] = {}
    if function is jaxrnn.rnn:
        options["activation"] = _activation(what, cell, "activation", "tanh", "relu")
    else:
        _activation(what, cell, "activation", "tanh")
        _activation(what, cell, "recurrent_activation", "sigmoid")
    if layer.compute_dtype != layer.variable_dtype:
        options["dtype"] = jnp.dtype(layer.compute_dtype)

    arrays: list[Any] = [check_float(what, np.asarray(w)) for w in cell.get_weights()]
    if function is jaxrnn.gru:
        options["reset_after"] = bool(cell.reset_after)
        arrays = [reorder_gates(array, "zrn", "rzn") for array in arrays]
        if cell.use_bias and cell.reset_after:
            arrays[2:] = arrays[2]  # [2, 3H]: the input's bias, then the recurrent one
    return _Direction(function, options, jaxrnn.Weights(*arrays))


def _activation(what: str, cell: Any, attribute: str, *supported: str) -> str:
    activation = getattr(cell, attribute)
    if _keras_name(activation) not in supported:
        raise ValueError(
            f"{what} has {attribute}={getattr(activation, '__name__', activation)}, but "
            f"only Keras's {' or '.join(supported)} exists here."
        )
    return _keras_name(activation)


def _keras_name(definition: Any) -> str:
    """The name of one of Keras's own classes or functions, and "" for any other."""
    package = (getattr(definition, "__module__", None) or "").partition(".")[0]
    return getattr(definition, "__name__", "") if package == "keras" else ""


def _what(layer: Any) -> str:
    return f"from_keras: layer {layer.name!r}"
