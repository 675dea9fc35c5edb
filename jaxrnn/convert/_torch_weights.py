"""PyTorch's tensors, and the weights that a state dict stores in several parts."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

# Only what the keys alone determine. They do not say which parametrization a module had.
_PART = re.compile(
    r"(?P<owner>(.*\.)?)(?P<name>(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?(_[gv])?)"
    r"_(?P<part>raw|mask|g)"
)


def to_numpy(value: Any) -> np.ndarray:
    if not hasattr(value, "detach"):
        return np.asarray(value)
    torch = sys.modules["torch"]
    tensor = value.detach().cpu().to_dense()
    if tensor.is_quantized:
        return tensor.int_repr().numpy()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


def effective(state_dict: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """The state dict without pruning, weight norm by hook, or a wrapper's weight drop."""
    parts = [match for key in state_dict if (match := _PART.fullmatch(str(key)))]
    if not parts:
        return state_dict  # A lazy mapping then loads only the layer's own arrays.
    result = dict(state_dict)
    # The longest first: a part may itself be stored in parts.
    for match in sorted(parts, key=lambda match: -len(match[0])):
        key, inner = match["owner"] + match["name"], match["owner"] + "module."
        if match["part"] == "mask" and f"{key}_orig" in result:
            weight, mask = (to_numpy(result[f"{key}_{part}"]) for part in ("orig", "mask"))
            if weight.shape == mask.shape:
                result[key] = weight * mask.astype(weight.dtype)
                del result[f"{key}_orig"], result[f"{key}_mask"]
        elif match["part"] == "g" and f"{key}_v" in result:
            g, v = (to_numpy(result[f"{key}_{part}"]) for part in "gv")
            if (normed := _weight_norm(g, v)) is not None:
                result[key] = normed
                del result[f"{key}_g"], result[f"{key}_v"]
        elif match["part"] == "raw" and any(str(other).startswith(inner) for other in result):
            result[inner + match["name"]] = result.pop(match[0])
    return result


def _weight_norm(g: np.ndarray, v: np.ndarray) -> np.ndarray | None:
    """g has the shape of v's norm, and so tells along which axes that was taken."""
    sizes = g.shape or (1,) * v.ndim
    if len(sizes) != v.ndim or any(a not in (1, b) for a, b in zip(sizes, v.shape, strict=True)):
        return None
    wide = v.astype(np.float64)
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    return (wide * g / np.sqrt((wide**2).sum(axes, keepdims=True))).astype(v.dtype)
