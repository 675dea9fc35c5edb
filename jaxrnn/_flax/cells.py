"""One of Flax's cells, of either API, restated in terms of our layers."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn._core import checks
from jaxrnn._core.types import LayerFunction
from jaxrnn._layers.activations import name_of

# For each type of cell: its function, and its sublayers that read x and h, in gate order.
Table = dict[type, tuple[LayerFunction, str, str]]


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


def named_options(function: LayerFunction, cell: Any) -> dict[str, object] | None:
    """The options for the activations of Flax's `cell`; None if our layer has no name for them."""
    activation = name_of(cell.activation_fn)
    if function is jaxrnn.rnn:
        is_plain = activation in ("tanh", "relu") and not cell.residual
        return {"activation": activation} if is_plain else None
    return {} if (name_of(cell.gate_fn), activation) == ("sigmoid", "tanh") else None


def joined(inputs: Iterable[Dense], recurrents: Iterable[Dense]) -> jaxrnn.Weights:
    """Joins the sublayers that read x and those that read h, each in gate order."""
    (kernel, bias), (recurrent, recurrent_bias) = _join([*inputs]), _join([*recurrents])
    return jaxrnn.Weights(kernel, recurrent, bias, recurrent_bias)


def _join(blocks: Sequence[Dense]) -> Dense:
    for array in (array for block in blocks for array in block if array is not None):
        if not isinstance(array, jax.Array | np.ndarray) or array.dtype not in checks.FLOAT_TYPES:
            raise NotFusableError("its parameters are not plain floating-point arrays")
    kernel = jnp.concatenate([block.kernel for block in blocks], axis=1)
    if all(block.bias is None for block in blocks):
        return Dense(kernel)
    biases = [
        jnp.zeros(block.kernel.shape[1], kernel.dtype) if block.bias is None else block.bias
        for block in blocks
    ]
    return Dense(kernel, jnp.concatenate(biases))
