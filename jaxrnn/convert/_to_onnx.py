"""A `Layer` as an ONNX model."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxrnn
from jaxrnn._bound import Undecided
from jaxrnn._core import checks, extras
from jaxrnn._layers import arguments
from jaxrnn._layers.params import Params
from jaxrnn.convert import _onnx_activations
from jaxrnn.convert._common import reorder_gates, with_zeros
from jaxrnn.convert._onnx_operators import OPERATORS, Operator

if TYPE_CHECKING:
    import onnx

_EXPRESSED = (
    *("activation", "gate_activation", "reset_after"),
    *("dtype", "lengths", "merge", "reverse", "time_major"),
)
# These change nothing of the result at inference.
_IGNORED = ("chunk_size", "dropout", "implementation", "key", "precision")


def to_onnx(layer: jaxrnn.Layer, *, time_major: bool | None = None) -> onnx.ModelProto:
    """An `onnx.ModelProto` that computes the layer at inference, with one standard node per layer.

    The model is in float32, with free B and T. Its inputs are `x`, `lengths` (int32),
    `initial_h` and, for an LSTM, `initial_c`. All but `x` may be left out, and default to the
    layer's own, unless the layer too refuses a call without them. Its outputs are `y`, `h` and,
    for an LSTM, `c`.

    Args:
        layer: What the model computes.
        time_major: Whether time comes before the batch in the model's `x` and `y`. It may be left
            out for a batch-first layer, whose model is then batch first too.
    """
    if not isinstance(layer, jaxrnn.Layer):
        raise TypeError(
            f"to_onnx: needs a jaxrnn.Layer, but got {checks.describe(layer)}. Make one with "
            "Layer(jaxrnn.lstm, params), or with a converter such as from_flax."
        )
    with extras.needs("to_onnx", "onnx"):
        from jaxrnn.convert import _onnx_writer

    name, bound = layer._function.__name__, layer._options
    required = [key for key in ("lengths", "state") if isinstance(bound.get(key), Undecided)]
    options = {key: value for key, value in bound.items() if key not in required}
    if time_major is not None:
        checks.flags("to_onnx", time_major=time_major)
    elif layout := options.get("time_major"):
        came = f"comes from {layout.source}" if isinstance(layout, Undecided) else "is time major"
        raise ValueError(
            f"to_onnx: the layer {came}, but time_major is not given for the model. Pass "
            "to_onnx(layer, time_major=True) for an x of [time, batch, features], or "
            "time_major=False for [batch, time, features]."
        )
    for option, value in options.items():
        if option not in _EXPRESSED + _IGNORED and value is not None and value is not False:
            raise ValueError(
                f"to_onnx: the layer has {option}={value!r}, which ONNX's {name.upper()} cannot "
                "express. Make a Layer without it."
            )
    stack = arguments.read_params("to_onnx", layer.params, name)
    if stack.params[0][0].projection is not None:
        raise ValueError("to_onnx: the weights have a projection, which ONNX's LSTM does not have.")
    states = _states(layer, stack, options.get("lengths"))

    operator = OPERATORS[name.upper()]
    attributes = _onnx_activations.write(operator, options, stack.directions)
    attributes["hidden_size"] = stack.hidden
    if stack.directions == 2 or options.get("reverse"):
        attributes["direction"] = "bidirectional" if stack.directions == 2 else "reverse"
    if name == "gru":
        attributes["linear_before_reset"] = int(options.get("reset_after", True))
    params = _in_float32(stack.params, options.get("dtype"))
    if attributes.get("input_forget"):
        coupled = [list(map(_onnx_activations.coupled, directions)) for directions in params]
        if not all(map(np.array_equal, jax.tree.leaves(coupled), jax.tree.leaves(params))):
            raise ValueError(
                f"to_onnx: the layer has gate_activation={options['gate_activation']}, which ONNX "
                "expresses only as input_forget, but its forget gate's weights are no longer the "
                "input gate's, negated."
            )
    nodes = [_arrays(operator, directions) for directions in params]
    return _onnx_writer.model(layer, attributes, nodes, states, "TB" if time_major else "BT")


def _states(
    layer: jaxrnn.Layer, stack: arguments.CheckedParams, bound: tuple[int, ...] | None
) -> dict[str, np.ndarray]:
    """The default h and c, `[L*D, 1 or B, H]`, once a trial call has checked the whole layer."""
    state = jaxrnn.zero_state(stack.params, 1) if layer.state is None else layer.state
    parts = [np.asarray(part, np.float32) for part in jax.tree.leaves(state)]
    parts = [part[:, None] if part.ndim == 2 else part for part in parts]  # for an x with no batch
    lengths = np.ravel(bound or ())
    rows = max([*(part.shape[1] for part in parts if part.ndim == 3), len(lengths), 1])
    shape = (rows, int(lengths.max(initial=1)), stack.params[0][0].input.shape[0])
    given = parts if stack.layer == "lstm" else parts[0] if len(parts) == 1 else state
    trial = functools.partial(layer, dropout=0, time_major=False, implementation="xla")
    x = jax.ShapeDtypeStruct(shape, np.float32)
    try:
        jax.eval_shape(lambda x: trial(x, given, lengths=bound), x)
    except ValueError as error:
        raise ValueError(f"to_onnx: {error}") from None
    return dict(zip("hc", parts, strict=False))


def _in_float32(params: Params, dtype: DTypeLike | None) -> Params:
    """The values that the layer computes with. onnxruntime's nodes have no other type."""
    types = {a.dtype for a in jax.tree.leaves(params)} if dtype is None else {jnp.dtype(dtype)}
    if np.dtype(np.float64) in map(jax.dtypes.canonicalize_dtype, types):
        raise ValueError(
            "to_onnx: the layer computes in float64, but onnxruntime runs these nodes only in "
            "float32. Cast the weights, or make a Layer with dtype=jnp.float32."
        )
    return jax.tree.map(lambda a: np.asarray(a).astype(dtype or a.dtype).astype(np.float32), params)


def _arrays(operator: Operator, layer: tuple[jaxrnn.Weights, ...]) -> dict[str, np.ndarray]:
    """A node's W and R, and its B and P if it needs them."""
    (layer,) = with_zeros((layer,))

    def stacked(field: str) -> np.ndarray:
        return np.stack([getattr(weights, field) for weights in layer])

    def gates(field: str) -> np.ndarray:
        return reorder_gates(stacked(field), operator.our_gates, operator.their_gates)

    arrays = {"W": gates("input").swapaxes(1, 2), "R": gates("recurrent").swapaxes(1, 2)}
    if layer[0].bias is not None:
        arrays["B"] = np.concatenate([gates("bias"), gates("recurrent_bias")], axis=1)
    if layer[0].peephole is not None:
        arrays["P"] = reorder_gates(stacked("peephole").reshape(len(layer), -1), "ifo", "iof")
    return arrays
