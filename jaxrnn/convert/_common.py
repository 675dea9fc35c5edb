"""Steps that every converter takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn._core import checks as _checks


def reorder_gates(array: np.ndarray, theirs: str, ours: str) -> np.ndarray:
    """Permutes the gate blocks of the last axis; an order is one letter per gate."""
    blocks = dict(zip(theirs, np.split(array, len(theirs), axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in ours], axis=-1)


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
    static.pop("state", None)
    try:
        jax.eval_shape(lambda p, x: function(p, x, **static), layer.params, x)
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None
    return layer
