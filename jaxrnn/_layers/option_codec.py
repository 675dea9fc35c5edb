"""A `Layer`'s options as JSON values, for `jax.export`. Unlike a pickle, they run no code."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from jaxrnn import _bound

_ENUMS = {"Precision": lax.Precision, "DotAlgorithmPreset": lax.DotAlgorithmPreset}
_BOUND = {cls.__name__: cls for cls in (_bound.Formula, _bound.PerDirection, _bound.Join)}
_FUNCTIONS = {name: f for name, f in vars(nn).items() if callable(f)}


def encode(option: str, value: Any) -> Any:
    """A plain value as it is, and any other as `[kind, content]`."""
    if isinstance(value, np.generic):
        value = value.item()
    for kind, enum in _ENUMS.items():
        if isinstance(value, enum):
            return [kind, value.name]  # type: ignore[attr-defined]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple):
        kind = "DotAlgorithm" if isinstance(value, lax.DotAlgorithm) else "tuple"
        return [kind, [encode(option, item) for item in value]]
    if type(value) in _BOUND.values():
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return [type(value).__name__, [encode(option, field) for field in fields]]
    if value is float:  # Its width depends on jax_enable_x64.
        return ["float", None]
    if isinstance(value, np.dtype | type):
        return ["dtype", jnp.dtype(value).name]
    for name, function in _FUNCTIONS.items():
        if value is function:
            return ["jax.nn", name]
    raise TypeError(
        f"Layer: jax.export cannot serialize the option {option}={value!r}. Close over the "
        f"layer, or pass the option in the call: layer(x, {option}=...)."
    )


def decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind == "tuple":
        return tuple(map(decode, content))
    if kind == "DotAlgorithm":
        return lax.DotAlgorithm(*map(decode, content))
    if kind in _BOUND:
        return _BOUND[kind](*map(decode, content))
    if kind == "jax.nn":
        return _FUNCTIONS[content]
    if kind in _ENUMS:
        return _ENUMS[kind][content]
    return float if kind == "float" else jnp.dtype(content)
