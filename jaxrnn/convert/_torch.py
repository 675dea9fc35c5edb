"""PyTorch's modules and state dicts, in both directions."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn._bound import Formula
from jaxrnn._layers import arguments
from jaxrnn._layers.params import ParamsLike
from jaxrnn.convert import _state_dict, _torch_weights
from jaxrnn.convert._common import by_value, with_zeros

if TYPE_CHECKING:
    from torch import nn

# Options that PyTorch's layers have at one value only.
_FIXED_OPTIONS = {
    "merge": "concat",
    "reverse": False,
    "cell_clip": None,
    "reset_after": True,
}


def from_torch(
    source: nn.Module | Mapping[str, object],
    prefix: str = "",
    **options: Unpack[_state_dict.AllLayerOptions],
) -> jaxrnn.Layer:
    """Converts a `torch.nn` LSTM, GRU or RNN, one of their cells, or a state dict.

    The `Layer` is batch first. From a module with `batch_first=False`, PyTorch's default, it
    refuses a batched x until `time_major` is given, here or to the call: True keeps PyTorch's
    layout, and False is batch first.

    A module also gives its `nonlinearity`, and its `dropout` if it is in training mode. It may be
    scripted or traced. Its weights are those that it would use in evaluation mode, after any
    pruning, normalisation or parametrization. The `Layer`'s `name` is the prefix.

    Args:
        source: A module, or tensors or arrays by name. Other layers' keys are ignored.
        prefix: Where the layer is within `source`, such as `"encoder.lstm."`. The
            `module.` and `_orig_mod.` that wrappers add to keys may be left out.
        **options: Bound to the `Layer`. A state dict does not record an RNN's
            nonlinearity, so pass `activation="relu"` if it had that.
    """
    if not isinstance(prefix, str):
        raise TypeError(f"from_torch: prefix must be a string, but got {prefix!r}.")
    bound = {"name": prefix or None, **options}
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.nn.Module):
        from jaxrnn.convert import _torch_module  # which imports PyTorch

        source, prefix, recorded = _torch_module.read(source, prefix)
        bound = recorded | bound
    if isinstance(source, Mapping):
        source = _torch_weights.effective(source)
    return _state_dict.read_layer(_FORMAT, source, prefix, bound)


def to_torch(layer_or_params: jaxrnn.Layer | ParamsLike, *, prefix: str = "") -> dict[str, Any]:
    """The state dict of the `torch.nn` LSTM, GRU or RNN that has these weights.

    The values are CPU tensors, ready for `load_state_dict`, or NumPy arrays where
    PyTorch is not installed. A layer with one bias gets zeros for the other.

    Args:
        layer_or_params: A `Layer`, or the `params` of `lstm`, `gru` or `rnn`.
        prefix: Put before each key, such as `"encoder.lstm."`.
    """
    params = layer_or_params
    if isinstance(layer_or_params, jaxrnn.Layer):
        params = layer_or_params.params
        _check_options(layer_or_params)
    stack = arguments.read_params("to_torch", params)
    layers = with_zeros(stack.params)
    if layers[0][0].peephole is not None:
        raise ValueError("to_torch: torch.nn.LSTM has no peephole weights.")
    if any(layer[0].input.shape[0] != stack.directions * stack.output for layer in layers[1:]):
        raise ValueError(
            "to_torch: the later layers' inputs do not fit merge='concat', and PyTorch's layers "
            "compute only that."
        )

    names = _state_dict.FIELDS | {_FORMAT.projection: "projection"}
    arrays = {}
    for index, layer in enumerate(layers):
        for suffix, weights in zip(("", "_reverse"), layer, strict=False):
            for name, field in names.items():
                if (array := getattr(weights, field)) is not None:
                    key = f"{prefix}{name}_l{index}{suffix}"
                    arrays[key] = np.array(np.asarray(array).T, order="C")
    if importlib.util.find_spec("torch") is None:
        return arrays
    return {key: _to_tensor(array) for key, array in arrays.items()}


def _check_options(layer: jaxrnn.Layer) -> None:
    for name, fixed in _FIXED_OPTIONS.items():
        value = layer._options.get(name, fixed)
        if value != fixed:
            raise ValueError(
                f"to_torch: the layer has {name}={value!r}, but PyTorch's layers "
                f"compute only {name}={fixed!r}."
            )
    activations = ("tanh", "relu") if layer._function is jaxrnn.rnn else ("tanh",)
    for name, known in {"activation": activations, "gate_activation": ("sigmoid",)}.items():
        value = by_value(layer._options.get(name))
        parts = value if type(value) is tuple else [value]
        if any(part not in (None, *known, *map(Formula, known)) for part in parts):
            raise ValueError(
                f"to_torch: the layer has {name}={value!r}, but PyTorch's layer has only "
                f"{' or '.join(known)} there."
            )
    if layer.state is not None:
        raise ValueError(
            "to_torch: the layer has a learned initial state, and PyTorch's layers have "
            "no place for it. Pass layer.params to convert the weights alone."
        )


def _to_tensor(array: np.ndarray) -> Any:
    torch = importlib.import_module("torch")
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


_FORMAT = _state_dict.Format(
    caller="from_torch",
    namings=(f"(?P<field>{'|'.join(_state_dict.FIELDS)}|weight_hr){_state_dict.SUFFIX}",),
    projection="weight_hr",
    projection_is_transposed=True,
    to_numpy=_torch_weights.to_numpy,
    how_to_load="torch.load(path, weights_only=True)",
    how_to_restore=(
        "For a parametrization or spectral norm, load the weights and pass the module. For weight "
        "drop, pass a state dict with the raw weight under the plain name. Convert a quantised "
        "model as it was before."
    ),
)
