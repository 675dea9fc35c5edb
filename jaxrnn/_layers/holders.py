"""Finds the parameters in what holds them: a `Layer`, an NNX stack or a stack's tree."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
from jax.typing import DTypeLike

from jaxrnn._core.types import PyTree
from jaxrnn._layers.layer import Layer
from jaxrnn._layers.params import Params, Weights

DIRECTIONS = ("forward", "backward")


def read(name: str, source: Any) -> tuple[object, DTypeLike | None]:
    """The `params` in `source`, or else `source` itself, unchecked; and the `dtype` option."""
    if isinstance(source, Layer):
        return source.params, source._options.get("dtype")
    nnx, linen = sys.modules.get("flax.nnx"), sys.modules.get("flax.linen")
    if nnx and isinstance(source, nnx.Module) and hasattr(source, "layer_0"):
        return from_tree(name, vars(source)), getattr(source, "dtype", None)
    if any(api and isinstance(source, getattr(api, "Module", ())) for api in (nnx, linen)):
        raise TypeError(
            f"{name}: got a {type(source).__module__}.{type(source).__name__}, but the only "
            "modules that hold a stack's parameters are jaxrnn.nnx's LSTM, GRU and SimpleRNN. "
            "Pass a Linen stack's variables, or what convert.from_flax makes of another module."
        )
    if isinstance(source, Mapping) and isinstance(source.get("params"), Mapping):
        source = source["params"]
    if isinstance(source, Mapping) and "layer_0" in source:
        return from_tree(name, source), None
    return source, None


def from_tree(name: str, tree: Mapping[str, PyTree]) -> Params:
    """Reads `layer_{l}/{forward,backward}/{field}`, and ignores what is beside the layers."""
    count = sum(str(key).removeprefix("layer_").isdigit() for key in tree)
    layers = []
    for key in (f"layer_{index}" for index in range(count)):
        layer: Any = tree.get(key)
        names = [d for d in DIRECTIONS if d in layer] if isinstance(layer, Mapping) else []
        stored = [layer[d] for d in names]
        if "forward" not in names or not all(map(_has_weights, stored)):
            raise ValueError(
                f"{name}: the tree has no {key}/forward/input and {key}/forward/recurrent, or a "
                "backward direction without them. A stack stores "
                "layer_{l}/{forward,backward}/{field}, with l from 0."
            )
        layers.append(tuple(map(_weights, stored)))
    return tuple(layers)


def _has_weights(stored: object) -> bool:
    return isinstance(stored, Mapping) and "input" in stored and "recurrent" in stored


def _weights(stored: Mapping[str, PyTree]) -> Weights:
    # By name, since `nnx.tabulate` adds a key of its own; and not by `get`, which it would list.
    return Weights(**{name: _unboxed(stored[name]) for name in Weights._fields if name in stored})


def _unboxed(value: PyTree) -> PyTree:
    if hasattr(value, "get_value"):  # NNX's `Param`
        return value[...]
    leaves = jax.tree.leaves(value)  # Linen's `Partitioned`, or a checkpoint's {"value": array}
    return leaves[0] if len(leaves) == 1 else value
