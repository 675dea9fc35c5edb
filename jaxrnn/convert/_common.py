"""Steps that every converter takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn._bound import JAX_FUNCTIONS, Formula, PerDirection, Undecided
from jaxrnn._core import checks
from jaxrnn._core.types import LayerFunction
from jaxrnn._layers.activations import name_of
from jaxrnn._layers.params import Params

_SameArray = TypeVar("_SameArray", bound=jax.Array | np.ndarray)


class Direction(NamedTuple):
    """What a converter has read of one direction of a layer."""

    function: LayerFunction
    options: dict[str, Any]
    weights: jaxrnn.Weights
    activations: tuple[object, object]  # its `activation` and its `gate_activation`


def reorder_gates(array: _SameArray, theirs: str, ours: str) -> _SameArray:
    """Permutes the gate blocks of the last axis; an order is one letter per gate."""
    blocks = np.arange(array.shape[-1]).reshape(len(theirs), -1)
    return cast(_SameArray, array[..., blocks[[theirs.index(gate) for gate in ours]].ravel()])


def check_float(what: str, array: _SameArray) -> _SameArray:
    """Returns `array`, unless it is quantised."""
    if array.dtype not in checks.FLOAT_TYPES:
        raise ValueError(
            f"{what} has type {array.dtype}, but must be bfloat16, float16, float32 or "
            "float64. Convert the model as it was before quantisation."
        )
    return array


def with_zeros(layers: Params) -> Params:
    """Gives every direction both biases if any direction has one, and likewise the peepholes."""
    every = [weights for layer in layers for weights in layer]
    has_bias = any(w.bias is not None or w.recurrent_bias is not None for w in every)
    shapes = {name: every[0].input.shape[1:] for name in ("bias", "recurrent_bias") if has_bias}
    if peepholes := [w.peephole for w in every if w.peephole is not None]:
        shapes["peephole"] = peepholes[0].shape

    def filled(w: jaxrnn.Weights) -> jaxrnn.Weights:
        zeros: Any = {name: np.zeros(shape, w.input.dtype) for name, shape in shapes.items()}
        return w._replace(**{name: a for name, a in zeros.items() if getattr(w, name) is None})

    return tuple(tuple(map(filled, layer)) for layer in layers)


def by_value(function: Any) -> Any:
    """A function of `jax.nn` as its formula, which is stored as data. Any other stays as it is."""
    if type(function) in (tuple, list):
        return tuple(map(by_value, function))
    names = (name for name in JAX_FUNCTIONS if getattr(jax.nn, name) is function)
    return JAX_FUNCTIONS.get(next(names, name_of(function) or ""), function)


def activation_options(
    function: LayerFunction, directions: Sequence[tuple[object, object]]
) -> dict[str, Any]:
    """From each direction's activation and gate activation, the options that need binding."""
    activations, gates = map(list, zip(*directions, strict=True))
    if function is jaxrnn.rnn:
        strings = {Formula(name): name for name in ("tanh", "relu")}
        return {"activation": _either([strings.get(a, a) for a in activations])}
    options = {"activation": _either(activations), "gate_activation": _either(gates)}
    defaults = {"activation": Formula("tanh"), "gate_activation": Formula("sigmoid")}
    return {name: value for name, value in options.items() if value != defaults[name]}


def _either(values: list[object]) -> object:
    return values[0] if values[0] == values[-1] else PerDirection(*values)


def build_layer(
    what: str,
    function: LayerFunction,
    layers: Sequence[Sequence[jaxrnn.Weights]],
    open_state: Undecided | None = None,
    **options: Any,
) -> jaxrnn.Layer:
    """A `Layer` that owns copies of the arrays and is known to be callable.

    With `open_state`, it refuses a call that passes no state.
    """
    params = tuple(tuple(directions) for directions in layers)
    layer = jax.tree.map(jnp.array, jaxrnn.Layer(function, params, **options))
    kernel = layer.params[0][0].input
    x = jax.ShapeDtypeStruct((1, 1, kernel.shape[0]), kernel.dtype)
    static: dict[str, Any] = options | {"state": None, "dropout": 0.0, "lengths": None}
    if isinstance(static.get("time_major"), Undecided):
        static["time_major"] = False
    trial = jaxrnn.Layer(function, layer.params, **static)
    try:
        jax.eval_shape(lambda trial, x: trial(x), trial, x)
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None
    if open_state:
        layer._options["state"] = open_state
    return layer
