"""One of Flax's cells, of either API, restated in terms of our layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn._core import checks as _checks
from jaxrnn._core.types import (
    LayerFunction,
)

# For each type of cell: its function, and its sublayers that read x and h, in gate order.
Table = dict[type, tuple[LayerFunction, str, str]]

_ACTIVATIONS = {
    "sigmoid": (jax.nn.sigmoid, jax.lax.logistic),
    "tanh": (jax.nn.tanh, jnp.tanh, jax.lax.tanh),
    "relu": (jax.nn.relu,),
}


class NotFusableError(Exception):
    """The cell may compute something that our layers do not; the text says why."""


class Dense(NamedTuple):
    """The arrays of one sublayer, which holds one or more gate blocks."""

    kernel: jax.Array
    bias: jax.Array | None = None


class FusedCell(NamedTuple):
    """`function(weights, x, state, **options)` computes what the cell does."""

    function: LayerFunction
    weights: jaxrnn.Weights
    options: dict[str, Any]


def look_up(cells: Table, cell: object) -> tuple[LayerFunction, list[str], list[str]]:
    """The entry for exactly `cell`'s type, since a subclass may compute anything."""
    if type(cell) not in cells:
        names = ", ".join(known.__name__ for known in cells)
        raise NotFusableError(f"{type(cell).__name__} is not one of Flax's {names}")
    function, inputs, recurrents = cells[type(cell)]
    return function, inputs.split(), recurrents.split()


def fuse(
    function: LayerFunction,
    cell: Any,
    inputs: Sequence[Dense],
    recurrents: Sequence[Dense],
    **options: object,
) -> FusedCell:
    """Joins the sublayers that read x and those that read h, each in gate order."""
    activation = activation_name(cell.activation_fn)
    if function is jaxrnn.rnn:
        if cell.residual:
            raise NotFusableError("it has residual=True")
        if activation not in ("tanh", "relu"):
            raise NotFusableError("its activation_fn is neither tanh nor relu")
        options["activation"] = activation
    elif (activation_name(cell.gate_fn), activation) != ("sigmoid", "tanh"):
        raise NotFusableError("its gate_fn and activation_fn are not sigmoid and tanh")
    return FusedCell(function, joined(inputs, recurrents), options)


def joined(inputs: Sequence[Dense], recurrents: Sequence[Dense]) -> jaxrnn.Weights:
    for dense in (*inputs, *recurrents):
        if not all(_is_real(array) for array in dense if array is not None):
            raise NotFusableError("its parameters are not plain floating-point arrays")
    (input_kernel, bias), (recurrent, recurrent_bias) = _join(inputs), _join(recurrents)
    return jaxrnn.Weights(input_kernel, recurrent, bias, recurrent_bias)


def _is_real(array: object) -> bool:
    return isinstance(array, jax.Array | np.ndarray) and array.dtype in _checks.FLOAT_TYPES


def activation_name(activation: object) -> str | None:
    for name, spellings in _ACTIVATIONS.items():
        if any(_identity(activation) is _identity(spelling) for spelling in spellings):
            return name
    return None


def _identity(function: object) -> object:
    """The plain function within JAX's wrappers, which `copy.deepcopy` of a model replaces."""
    if type(function) is jax.custom_jvp:
        return function.jvp or function
    if type(function) is type(jnp.tanh):
        state: Any = function.__getstate__()
        return state.get("fun", function)
    return function


def _join(blocks: Sequence[Dense]) -> Dense:
    kernel = jnp.concatenate([block.kernel for block in blocks], axis=1)
    if all(block.bias is None for block in blocks):
        return Dense(kernel)
    biases = [
        jnp.zeros(block.kernel.shape[1], kernel.dtype) if block.bias is None else block.bias
        for block in blocks
    ]
    return Dense(kernel, jnp.concatenate(biases))
