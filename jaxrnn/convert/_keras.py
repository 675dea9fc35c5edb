"""Keras's recurrent layers, read through their attributes."""

import re
import sys
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn._bound import JAX_FUNCTIONS, Formula, Join, Undecided
from jaxrnn._core import checks
from jaxrnn._core.types import CheckedArray, LayerFunction, PyTree
from jaxrnn.convert import _common
from jaxrnn.convert._common import Direction

KerasLayer: TypeAlias = Any  # Keras is not imported, and tf_keras has classes of its own.

_LAYERS = ("LSTM", "GRU", "SimpleRNN", "RNN")
_FUNCTIONS: dict[str, LayerFunction] = {
    "LSTMCell": jaxrnn.lstm,
    "GRUCell": jaxrnn.gru,
    "SimpleRNNCell": jaxrnn.rnn,
}
_PACKAGES = ("keras", "tf_keras")
_MERGES = {
    "concat": "concat",
    None: "concat",
    "sum": "sum",
    "mul": Join("product"),
    "ave": Join("mean"),
}
# By their names in keras.activations, which are mostly those of jax.nn.
_ACTIVATIONS = JAX_FUNCTIONS | {
    "exponential": Formula("exp"),
    "gelu": Formula("gelu"),
    "hard_shrink": Formula("hard_shrink", (0.5,)),
    "leaky_relu": Formula("leaky_relu", (0.2,)),
    "linear": JAX_FUNCTIONS["identity"],
    "soft_shrink": Formula("soft_shrink", (0.5,)),
    "softsign": Formula("soft_sign"),
    "swish": Formula("silu"),
    "tanh_shrink": Formula("tanh_shrink"),
}
# What a subclass may define anew. Weights are read by attribute, however `build` made them.
_HARMLESS = re.compile(
    r"__(?!call__|getattr).*__|build.*|compute_output_.*|compute_mask|reset_states?"
    r"|(get|from)_(build_)?config|(save|load)_own_variables"
)


def from_keras(layer: KerasLayer, *, time_major: bool | None = None) -> jaxrnn.Layer:
    """Converts a built Keras LSTM, GRU or SimpleRNN, or a Bidirectional of one.

    It may come from Keras 3 or `tf_keras`, or be a subclass that computes the same.

    The `Layer` has its name, computes what Keras does at inference, and returns every
    step and the final state whatever `return_sequences` and `return_state` were.
    `go_backwards` becomes `reverse=True`, whose y stays aligned with x: Keras's is
    `y[:, ::-1]`. With `merge_mode=None`, Keras's two outputs are the halves of y. The state
    that a stateful layer holds now becomes `.state`, unless it is all zeros.

    Args:
        layer: The Keras layer.
        time_major: Bound to the `Layer`, which is batch first by default. From a time-major layer
            of Keras 2, it refuses a batched x until this is given, here or to the call.
    """
    if _kind(layer) == "Bidirectional":
        directions, halves = _both_directions(layer), [layer.forward_layer, layer.backward_layer]
        options: dict[str, Any] = {"merge": _MERGES[layer.merge_mode]}
    else:
        directions, halves = [_read(layer)], [layer]
        options = {"reverse": True} if layer.go_backwards else {}
    function = directions[0].function
    options |= _common.activation_options(function, [d.activations for d in directions])
    options |= directions[0].options | ({} if time_major is None else {"time_major": time_major})
    options |= {"name": layer.name, "state": _state(halves)}
    return _common.build_layer(_what(layer), function, [[d.weights for d in directions]], **options)


def _both_directions(layer: KerasLayer) -> list[Direction]:
    _refuse_overrides(_what(layer), layer)
    if layer.merge_mode not in _MERGES:
        raise ValueError(
            f"{_what(layer)} has merge_mode={layer.merge_mode!r}, but it must be one of "
            f"{list(_MERGES)}."
        )
    forward, backward = _read(layer.forward_layer), _read(layer.backward_layer)
    if layer.forward_layer.go_backwards:
        raise ValueError(f"{_what(layer)} wraps a layer with go_backwards=True.")
    if (forward.function, forward.options) != (backward.function, backward.options):
        raise ValueError(
            f"{_what(layer)} has a backward_layer of another type or with other "
            "options. Convert its forward_layer and its backward_layer separately."
        )
    return [forward, backward]


def _read(layer: KerasLayer) -> Direction:
    if _kind(layer) not in _LAYERS:
        raise TypeError(
            "from_keras: needs a Keras LSTM, GRU or SimpleRNN, or a "
            f"Bidirectional of one, but got a {type(layer).__module__}.{type(layer).__name__}. "
            "From a model, pass model.get_layer(name)."
        )
    what, cell = _what(layer), layer.cell
    function = _FUNCTIONS.get(_kind(cell))
    if function is None:
        raise ValueError(
            f"{what} has a {type(cell).__name__}, but only Keras's "
            f"{', '.join(_FUNCTIONS)} exist here."
        )
    _refuse_overrides(what, layer)
    _refuse_overrides(what, cell)
    if not cell.built:
        raise ValueError(f"{what} has no weights yet. Build it or load them first.")

    gate = None if function is jaxrnn.rnn else _activation(what, cell, "recurrent_activation")
    activations = _activation(what, cell, "activation"), gate
    options: dict[str, Any] = {}
    if getattr(layer, "time_major", False):
        options["time_major"] = Undecided("a Keras layer with time_major=True")
    for part in (layer, cell):
        if part.compute_dtype != part.variable_dtype:
            options["dtype"] = jnp.dtype(part.compute_dtype)

    names = ("kernel", "recurrent_kernel", "bias")[: 3 if cell.use_bias else 2]
    arrays: list[Any] = [_common.check_float(what, _array(getattr(cell, name))) for name in names]
    if function is jaxrnn.gru:
        options["reset_after"] = bool(cell.reset_after)
        arrays = [_common.reorder_gates(array, "zrn", "rzn") for array in arrays]
        if cell.use_bias and cell.reset_after:
            arrays[2:] = arrays[2]  # [2, 3H]: the input's bias, then the recurrent one
    return Direction(function, options, jaxrnn.Weights(*arrays), activations)


def _state(layers: list[KerasLayer]) -> PyTree:
    """What Keras's next call would start from. Zeros are None, which fits any batch size."""
    states = [layer.states if layer.stateful else None for layer in layers]  # h, and perhaps c
    directions = [[_array(part) for part in own or () if part is not None] for own in states]
    arrays = jax.tree.leaves(directions)
    if not any(isinstance(a, jax.core.Tracer) or checks.known_values(a).any() for a in arrays):
        return None
    zeros = [jnp.zeros_like(part) for part in max(directions, key=len)]
    parts = list(map(jnp.stack, zip(*(held or zeros for held in directions), strict=True)))
    return jaxrnn.LSTMState(*parts) if len(parts) == 2 else parts[0]


def _array(weight: Any) -> CheckedArray:
    """A JAX array stays one, since it is traced under `grad` and Keras's `StatelessScope`."""
    value = getattr(weight, "value", weight)
    if isinstance(value, jax.Array | np.ndarray):
        return value
    return np.asarray(weight.numpy())


def _kind(layer: KerasLayer) -> str:
    """The name of the nearest of Keras's own classes that it derives from."""
    return next(filter(None, map(_keras_name, type(layer).__mro__)), "")


def _refuse_overrides(what: str, layer: KerasLayer) -> None:
    classes = type(layer).__mro__
    base = next(filter(_keras_name, classes))
    subclasses = classes[: classes.index(base)]
    names = [
        name
        for cls in subclasses
        for name, member in vars(cls).items()
        if (callable(member) or hasattr(member, "__get__")) and not _HARMLESS.fullmatch(name)
    ]
    names += [name for name in ("call", "inner_loop", "get_initial_state") if name in vars(layer)]
    if changed := [name for name in names if hasattr(base, name)]:
        raise TypeError(
            f"{what} has a {type(layer).__name__} that overrides {', '.join(changed)} of Keras's "
            f"{base.__name__}. If it computes the same, copy its weights into a plain one."
        )


def _activation(what: str, cell: KerasLayer, attribute: str) -> Formula:
    activation = getattr(cell, attribute)
    name = _keras_name(activation)
    modules = activation.__module__.split(".") if name else []
    # Elsewhere in Keras a name may have another formula, as keras.ops.gelu does.
    sure = "activations" in modules or name in ("sigmoid", "tanh", "relu")
    if not sure or name not in _ACTIVATIONS:
        raise ValueError(
            f"{what} has {attribute}={getattr(activation, '__name__', activation)}, but only the "
            "elementwise functions of keras.activations are known here. Convert it with one of "
            "those, and pass a JAX function as the call's activation or gate_activation."
        )
    if name == "hard_sigmoid" and (
        modules[0] == "tf_keras" or sys.modules["keras"].__version__.startswith("2.")
    ):
        return Formula(name, (0.2, 0.5))  # Keras 3's slope is 1/6.
    return _ACTIVATIONS[name]


def _keras_name(definition: object) -> str:
    """The name of one of Keras's own classes or functions, and "" for any other."""
    package = (getattr(definition, "__module__", None) or "").partition(".")[0]
    return getattr(definition, "__name__", "") if package in _PACKAGES else ""


def _what(layer: KerasLayer) -> str:
    return f"from_keras: layer {layer.name!r}"
