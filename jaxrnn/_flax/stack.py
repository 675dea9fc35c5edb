"""What `LSTM`, `GRU` and `SimpleRNN` share between NNX and Linen.

A module of either API holds its options as attributes of the same names.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import initializers

import jaxrnn

Initializer = Callable[..., Any]

_DIRECTIONS = ("forward", "backward")
_ACTIVATIONS = ("activation", "gate_activation")
_SHARED_INIT_OPTIONS = ("bidirectional", "merge", "bias")
_SHARED_CALL_OPTIONS = (
    "time_major",
    "reverse",
    "merge",
    "dtype",
    "precision",
    "implementation",
    "return_all_states",
    "chunk_size",
)


class Kind(NamedTuple):
    """A cell's two functions, and the options that it alone passes to each."""

    init: Callable[..., Any]
    apply: Callable[..., Any]
    init_options: tuple[str, ...]
    call_options: tuple[str, ...]


LSTM = Kind(jaxrnn.init_lstm, jaxrnn.lstm, ("proj_size", "peephole"), ("cell_clip", *_ACTIVATIONS))
GRU = Kind(jaxrnn.init_gru, jaxrnn.gru, (), ("reset_after", *_ACTIVATIONS))
RNN = Kind(jaxrnn.init_rnn, jaxrnn.rnn, (), ("activation",))


class Slot(NamedTuple):
    """How to make one parameter."""

    init: Initializer
    shape: tuple[int, ...]


def orthogonal(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """`initializers.orthogonal()` for every float type: there is no 16-bit QR."""
    wide = jnp.promote_types(dtype, jnp.float32)
    return initializers.orthogonal()(key, shape, wide).astype(dtype)


lecun_normal = initializers.lecun_normal()
zeros = initializers.zeros


def slots(
    kind: Kind,
    module: Any,
    in_features: int,
    kernel_init: Initializer,
    recurrent_kernel_init: Initializer,
    bias_init: Initializer,
) -> dict[str, dict[str, dict[str, Slot]]]:
    """The stored tree, `layer_{l}/{forward,backward}/{field}`."""
    options = _attributes(module, _SHARED_INIT_OPTIONS + kind.init_options)
    sizes = (in_features, module.hidden_features, module.num_layers)
    shapes = jax.eval_shape(lambda: kind.init(jax.random.key(0), *sizes, **options))
    init = {
        "input": kernel_init,
        "recurrent": recurrent_kernel_init,
        "bias": bias_init,
        "recurrent_bias": bias_init,
        "peephole": zeros,
        "projection": kernel_init,
    }
    return {
        f"layer_{index}": {
            direction: {
                field: Slot(init[field], array.shape)
                for field, array in weights._asdict().items()
                if array is not None
            }
            for direction, weights in zip(_DIRECTIONS, layer, strict=False)
        }
        for index, layer in enumerate(shapes)
    }


def apply(
    kind: Kind,
    module: Any,
    stored: Mapping[str, Any],
    x: Any,
    state: Any,
    key: jax.Array | None,
    **arrays: Any,
) -> tuple[jax.Array, Any]:
    """Runs the stack on the `stored` tree. No `key` means no dropout."""
    layers = [stored[f"layer_{index}"] for index in range(module.num_layers)]
    params = tuple(tuple(_weights(layer[d]) for d in _DIRECTIONS if d in layer) for layer in layers)
    options = call_options(kind, module)
    if key is not None:
        options |= {"dropout": module.dropout, "key": key}
    return kind.apply(params, x, state, **arrays, **options)


def call_options(kind: Kind, module: Any) -> dict[str, Any]:
    return _attributes(module, _SHARED_CALL_OPTIONS + kind.call_options)


def _weights(stored: Mapping[str, Any]) -> jaxrnn.Weights:
    # By name, since `nnx.tabulate` adds a key of its own.
    return jaxrnn.Weights(**{f: stored[f][...] for f in jaxrnn.Weights._fields if f in stored})


def _attributes(module: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}
