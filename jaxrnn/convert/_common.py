"""Steps that every converter takes."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn._bound import JAX_FUNCTIONS, Formula, PerDirection, Undecided
from jaxrnn._core import checks as _checks
from jaxrnn._core.types import LayerFunction
from jaxrnn._flax.cells import activation_name

_Array = TypeVar("_Array", bound=jax.Array | np.ndarray)


def warn(message: str) -> None:
    """Warns at the line that called the converter."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def reorder_gates(array: _Array, theirs: str, ours: str) -> _Array:
    """Permutes the gate blocks of the last axis; an order is one letter per gate."""
    blocks = np.arange(array.shape[-1]).reshape(len(theirs), -1)
    return cast(_Array, array[..., blocks[[theirs.index(gate) for gate in ours]].ravel()])


def check_float(what: str, array: _Array) -> _Array:
    """Returns `array`, unless it is quantised."""
    if array.dtype not in _checks.FLOAT_TYPES:
        raise ValueError(
            f"{what} has type {array.dtype}, but must be bfloat16, float16, float32 or "
            "float64. Convert the model as it was before quantisation."
        )
    return array


def by_value(function: Any) -> Any:
    """A function of `jax.nn` as its formula, which is stored as data. Any other stays as it is."""
    if type(function) in (tuple, list):
        return tuple(map(by_value, function))
    names = (name for name in JAX_FUNCTIONS if getattr(jax.nn, name) is function)
    return JAX_FUNCTIONS.get(next(names, activation_name(function) or ""), function)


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
    kernel = params[0][0].input
    x = jax.ShapeDtypeStruct((1, 1, kernel.shape[0]), layer.params[0][0].input.dtype)
    static = {key: value for key, value in options.items() if key != "state"}
    static |= {"dropout": 0.0, "lengths": None}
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
