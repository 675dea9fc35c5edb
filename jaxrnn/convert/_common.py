"""Steps that every converter takes."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn._core import checks as _checks


def warn(message: str) -> None:
    """Warns at the line that called the converter."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def reorder_gates(array: Any, theirs: str, ours: str) -> Any:
    """Permutes the gate blocks of the last axis; an order is one letter per gate."""
    blocks = np.arange(array.shape[-1]).reshape(len(theirs), -1)
    return array[..., blocks[[theirs.index(gate) for gate in ours]].ravel()]


def check_float(what: str, array: np.ndarray) -> np.ndarray:
    """Returns `array`, unless it is quantised."""
    if array.dtype not in _checks.FLOAT_TYPES:
        raise ValueError(
            f"{what} has type {array.dtype}, but must be bfloat16, float16, float32 or "
            "float64. Convert the model as it was before quantisation."
        )
    return array


def build_layer(
    what: str,
    function: Callable[..., Any],
    layers: Sequence[Sequence[jaxrnn.Weights]],
    **options: Any,
) -> jaxrnn.Layer:
    """A `Layer` that owns copies of the arrays and is known to be callable."""
    params = tuple(tuple(directions) for directions in layers)
    layer = jax.tree.map(jnp.array, jaxrnn.Layer(function, params, **options))
    kernel = params[0][0].input
    x = jax.ShapeDtypeStruct((1, 1, kernel.shape[0]), layer.params[0][0].input.dtype)
    static = options | {"dropout": 0.0, "lengths": None}
    static = {key: value for key, value in static.items() if key not in ("state", "name")}
    try:
        jax.eval_shape(lambda p, x: function(p, x, **static), layer.params, x)
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None
    return layer
