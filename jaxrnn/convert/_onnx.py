"""ONNX's LSTM, GRU and RNN nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import jaxrnn
from jaxrnn._core import extras as _extras
from jaxrnn.convert._common import build_layer, check_float, reorder_gates

if TYPE_CHECKING:
    from jaxrnn.convert._onnx_graph import Node


class _Operator(NamedTuple):
    function: Callable[..., Any]
    their_gates: str
    our_gates: str
    # Each list of activations that we have for one direction, the default first.
    activations: tuple[tuple[str, ...], ...]


_OPERATORS = {
    "LSTM": _Operator(jaxrnn.lstm, "iofg", "ifgo", (("sigmoid", "tanh", "tanh"),)),
    "GRU": _Operator(jaxrnn.gru, "zrn", "rzn", (("sigmoid", "tanh"),)),
    "RNN": _Operator(jaxrnn.rnn, "h", "h", (("tanh",), ("relu",))),
}
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


def from_onnx(model_or_path: Any) -> list[jaxrnn.Layer]:
    """Converts each LSTM, GRU and RNN node of a model, in graph order.

    That includes nodes within `If`, `Loop`, `Scan` and the model's functions, and
    weights that are computed from constants. A node that cannot be converted raises.
    The list is empty if the exporter spelled the cells out as separate operations.

    Each `Layer` is batch first, with a `[D, B, H]` state, whatever the node's `layout`.
    An initial state or `sequence_lens` that is a constant of the model is bound as the
    default; one that depends on the model's inputs is for the caller to pass.

    Args:
        model_or_path: An `onnx.ModelProto`, or the path of an ONNX file.
    """
    with _extras.needs("from_onnx", "onnx"):
        from jaxrnn.convert import _onnx_graph

    layers = []
    for node in _onnx_graph.walk(_onnx_graph.load(model_or_path)):
        if node.is_standard and node.op_type in _OPERATORS:
            layers.append(_convert(node))
        elif any(name in node.op_type for name in _OPERATORS):
            raise ValueError(
                f"{node} is not one of ONNX's own LSTM, GRU and RNN. If it is "
                "quantised, convert the model as it was before quantisation."
            )
    return layers


def _convert(node: Node) -> jaxrnn.Layer:
    operator = _OPERATORS[node.op_type]
    direction = node.attributes.get("direction", "forward")
    if direction not in ("forward", "reverse", "bidirectional"):
        raise ValueError(f"{node} has the unknown direction {direction!r}.")
    directions = 2 if direction == "bidirectional" else 1
    options = _options(node, operator, directions)
    if direction == "reverse":
        options["reverse"] = True
    inputs = {k: name for k, name in zip(_INPUTS, node.inputs, strict=False) if name}
    weights = _weights(node, operator, inputs, directions)
    options |= _bound_inputs(node, inputs)
    return build_layer(str(node), operator.function, [weights], **options)


def _options(node: Node, operator: _Operator, directions: int) -> dict[str, Any]:
    attributes = node.attributes
    if "clip" in attributes:
        raise ValueError(
            f"{node} has clip={attributes['clip']}, which clamps the input of every "
            "activation. That does not exist here; cell_clip clamps only c."
        )
    if attributes.get("input_forget", 0):
        raise ValueError(f"{node} has input_forget=1, which does not exist here.")

    default = operator.activations[0]
    names = attributes.get("activations", default * directions)
    # RNN's default lists two activations even for one direction.
    used = tuple(name.lower() for name in names[: len(default) * directions])
    if used not in [known * directions for known in operator.activations]:
        supported = " or ".join(str(list(known)) for known in operator.activations)
        raise ValueError(
            f"{node} has activations={names}, but only {supported} exists here, the "
            "same for each direction."
        )
    if operator.function is jaxrnn.rnn:
        return {"activation": used[0]}
    if operator.function is jaxrnn.gru:
        return {"reset_after": bool(attributes.get("linear_before_reset", 0))}
    return {}


def _weights(
    node: Node, operator: _Operator, inputs: dict[str, str], directions: int
) -> list[jaxrnn.Weights]:
    arrays = {}
    for role in ("W", "R", "B", "P"):
        if role in inputs:
            array = node.constant(inputs[role])
            if array is None:
                raise ValueError(
                    f"{node}: its {role}, {inputs[role]!r}, is not a constant of the "
                    "model. Store the weights as initializers."
                )
            arrays[role] = check_float(f"{node}: its {role}", array)
        elif role in ("W", "R"):
            raise ValueError(f"{node} has no input {role}.")

    hidden = node.attributes.get("hidden_size") or arrays["R"].shape[-1]
    width = len(operator.our_gates) * hidden
    shapes = {
        "W": (directions, width, arrays["W"].shape[-1]),
        "R": (directions, width, hidden),
        "B": (directions, 2 * width),
        "P": (directions, 3 * hidden),
    }
    for role, array in arrays.items():
        if array.shape != shapes[role]:
            raise ValueError(
                f"{node}: its {role} has shape {array.shape}, but its direction and "
                f"hidden_size {hidden} need {shapes[role]}."
            )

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


def _bound_inputs(node: Node, inputs: dict[str, str]) -> dict[str, Any]:
    """The `lengths` and `state` that the model itself fixes."""
    lengths, h, c = (
        node.constant(inputs[role]) if role in inputs else None
        for role in ("sequence_lens", "initial_h", "initial_c")
    )
    bound: dict[str, Any] = {}
    if lengths is not None:
        bound["lengths"] = tuple(lengths.tolist())
    # Exporters write zeros for the traced batch size, which must not tie the layer to it.
    learned = [part for part in (h, c) if part is not None and part.any()]
    if learned:
        h, c = (np.zeros_like(learned[0]) if p is None else p for p in (h, c))
        if node.attributes.get("layout", 0):
            h, c = h.swapaxes(0, 1), c.swapaxes(0, 1)
        state: Any = (h, c)
        bound["state"] = jaxrnn.LSTMState(*state) if node.op_type == "LSTM" else h
    return bound
