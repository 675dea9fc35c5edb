"""PaddlePaddle's state dicts."""

from collections.abc import Mapping
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn.convert import _state_dict


def from_paddle(
    state_dict: Mapping[str, object],
    prefix: str = "",
    **options: Unpack[_state_dict.AllLayerOptions],
) -> jaxrnn.Layer:
    """Converts a Paddle LSTM, GRU or SimpleRNN, one of their cells, or a wrapped cell.

    Args:
        state_dict: Tensors or arrays by name, as from `layer.state_dict()` or
            `paddle.load`. Other layers' keys are ignored.
        prefix: What this layer's keys start with, such as `"encoder.lstm."`.
        **options: Bound to the `Layer`. A state dict does not record a SimpleRNN's
            activation, so pass `activation="relu"` if it had that.
    """
    return _state_dict.read_layer(_FORMAT, state_dict, prefix, dict(options))


def _to_numpy(value: Any) -> np.ndarray:
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    # Paddle hands out and saves bfloat16 as its bits.
    return array.view(jnp.bfloat16) if array.dtype == np.uint16 else array


_FIELD = f"(?P<field>{'|'.join(_state_dict.FIELDS)}|weight_ho)"
_FORMAT = _state_dict.Format(
    caller="from_paddle",
    # A stack stores each weight under both names. With a projection, the flat names
    # point at the wrong tensors.
    namings=(
        rf"((?P<layer>\d+)\.)?cell(_fw|(?P<reverse>_bw))?\.{_FIELD}",
        _FIELD + _state_dict.SUFFIX,
    ),
    projection="weight_ho",
    projection_is_transposed=False,
    to_numpy=_to_numpy,
    how_to_load="paddle.load(path)",
    how_to_restore="Convert the model as it was before weight norm or quantisation.",
)
