"""ONNX's LSTM, GRU and RNN nodes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import jaxrnn
from jaxrnn._core import extras
from jaxrnn._core.jaxprs import warn_the_caller
from jaxrnn.convert import _onnx_activations
from jaxrnn.convert._common import build_layer, check_float, reorder_gates
from jaxrnn.convert._onnx_operators import OPERATORS, Operator

if TYPE_CHECKING:
    import os

    import onnx

    from jaxrnn.convert._onnx_graph import OnnxNode
    from jaxrnn.convert._onnx_inputs import Inputs

# Of every operator. output_sequence only says whether Y is needed.
_ATTRIBUTES = (
    *("activations", "clip", "direction", "hidden_size", "layout"),
    *("activation_alpha", "activation_beta", "output_sequence"),
)


def from_onnx(model_or_path: onnx.ModelProto | str | os.PathLike[str]) -> list[jaxrnn.Layer]:
    """Converts each LSTM, GRU and RNN node of a model, in graph order.

    That includes nodes within `If`, `Loop`, `Scan` and the model's functions, and
    weights that are computed from constants. A node that cannot be converted raises.
    If the exporter spelled the cells out as separate operations, it warns and returns `[]`.

    Each `Layer` is batch first, with a `[D, B, H]` state, whatever the node's `layout`.
    Its `name` is the node's. An initial state or `sequence_lens` that is a constant of the
    model is bound as the default, and a learned state that the model widens to the batch
    is bound as `[D, 1, H]`. One that depends on the model's inputs is for the caller to pass.
    If the model's own numbers or sizes go into it too, a call without it is refused.

    Args:
        model_or_path: An `onnx.ModelProto`, or the path of an ONNX file.
    """
    with extras.needs("from_onnx", "onnx"):
        from jaxrnn.convert import _onnx_graph, _onnx_inputs

    layers = []
    for node in _onnx_graph.walk(_onnx_graph.load(model_or_path)):
        if node.is_standard and node.op_type in OPERATORS:
            layers.append(_convert(node, _onnx_inputs.Inputs(node)))
        elif any(name in node.op_type for name in OPERATORS):
            raise ValueError(
                f"{node} is not one of ONNX's own LSTM, GRU and RNN. If it is "
                "quantised, convert the model as it was before quantisation."
            )
    if not layers:
        warn_the_caller(
            "from_onnx: the model has no LSTM, GRU or RNN node, so there is nothing to convert. "
            "Exporters spell out some layers as separate operations, such as PyTorch's cells "
            "and Keras's loops. Convert the original with from_torch or from_keras."
        )
    return layers


def _convert(node: OnnxNode, inputs: Inputs) -> jaxrnn.Layer:
    operator = OPERATORS[node.op_type]
    direction = node.attributes.get("direction", "forward")
    if direction not in ("forward", "reverse", "bidirectional"):
        raise ValueError(f"{node} has the unknown direction {direction!r}.")
    directions = 2 if direction == "bidirectional" else 1
    options = _options(node, operator, directions)
    if direction == "reverse":
        options["reverse"] = True
    weights = _weights(node, operator, inputs, directions)
    if node.attributes.get("input_forget"):
        weights = list(map(_onnx_activations.coupled, weights))
    options |= inputs.bound(directions, weights[0].input.shape[0], weights[0].recurrent.shape[0])
    name = node.proto.name or None
    return build_layer(str(node), operator.function, [weights], name=name, **options)


def _options(node: OnnxNode, operator: Operator, directions: int) -> dict[str, Any]:
    attributes = node.attributes
    for name, value in attributes.items():
        if name not in _ATTRIBUTES + operator.attributes:
            raise ValueError(
                f"{node} has {name}={value!r}, which ONNX's {node.op_type} does not define."
            )
    if attributes.get("layout", 0) not in (0, 1):
        raise ValueError(f"{node} has layout={attributes['layout']!r}, but it must be 0 or 1.")
    options = _onnx_activations.read(str(node), operator, attributes, directions)
    if operator.function is jaxrnn.gru:
        options["reset_after"] = bool(attributes.get("linear_before_reset", 0))
    return options


def _weights(
    node: OnnxNode, operator: Operator, inputs: Inputs, directions: int
) -> list[jaxrnn.Weights]:
    arrays: dict[str, np.ndarray] = {}
    for role in ("W", "R", "B", "P"):
        if role in inputs.values:
            array = inputs.constant(role)
            if array is None:
                raise ValueError(
                    f"{node}: its {role}, {inputs.values[role].name!r}, is not a constant of the "
                    "model. Store the weights as initializers."
                )
            arrays[role] = check_float(f"{node}: its {role}", array)
        elif role in ("W", "R"):
            raise ValueError(f"{node} has no input {role}.")

    features, columns = (np.atleast_1d(arrays[role]).shape[-1] for role in "WR")
    hidden = node.attributes.get("hidden_size") or columns
    width = len(operator.our_gates) * hidden
    shapes = {
        "W": (directions, width, features),
        "R": (directions, width, hidden),
        "B": (directions, 2 * width),
        "P": (directions, 3 * hidden),
    }
    for role, array in arrays.items():
        inputs.check_shape(role, array.shape, shapes[role], hidden)

    def one(direction: int) -> jaxrnn.Weights:
        fields = [arrays["W"][direction].T, arrays["R"][direction].T]
        if "B" in arrays:
            fields += np.split(arrays["B"][direction], 2)
        orders = operator.their_gates, operator.our_gates
        ours: list[Any] = [reorder_gates(field, *orders) for field in fields]
        if "P" not in arrays:
            return jaxrnn.Weights(*ours)
        peephole: Any = reorder_gates(arrays["P"][direction], "iof", "ifo")
        return jaxrnn.Weights(*ours)._replace(peephole=peephole.reshape(3, hidden))

    return [one(direction) for direction in range(directions)]
