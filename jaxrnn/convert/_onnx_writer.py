"""Builds the graph around a stack's recurrent nodes: layout, defaults and merging."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper

import jaxrnn
from jaxrnn._bound import Join, Undecided

# Old enough for any onnxruntime that is in use.
_OPSET, _IR_VERSION = 17, 8
_REDUCTIONS: dict[str | Join, str] = {Join("product"): "ReduceProd", Join("mean"): "ReduceMean"}
Attributes = dict[str, Any]
NamedArrays = dict[str, np.ndarray]


class _Builder:
    def __init__(self) -> None:
        self.proto = onnx.GraphProto()

    def __call__(
        self, op_type: str, *inputs: ArrayLike, result: str = "", **attributes: Any
    ) -> str:
        """Adds a node and returns its result's name. An input that is no name is a constant."""
        result = result or f"{op_type}_{len(self.proto.node)}"
        names = [
            a if isinstance(a, str) else self.constant(f"{result}_{index}", a)
            for index, a in enumerate(inputs)
        ]
        self.proto.node.append(helper.make_node(op_type, names, [result], **attributes))
        return result

    def constant(self, name: str, value: ArrayLike) -> str:
        self.proto.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def input(self, name: str, shape: list[int | str], default: np.ndarray | None = None) -> str:
        self.proto.input.append(_declare(name, shape))
        return name if default is None else self.constant(name, default)


def _declare(name: str, shape: list[int | str]) -> onnx.ValueInfoProto:
    kind = onnx.TensorProto.INT32 if name == "lengths" else onnx.TensorProto.FLOAT
    return helper.make_tensor_value_info(name, kind, shape)


def model(
    layer: jaxrnn.Layer,
    attributes: Attributes,
    nodes: list[NamedArrays],
    states: NamedArrays,
    plane: str,
) -> onnx.ModelProto:
    """The model of a checked layer.

    Args:
      layer: Gives the name, the `merge`, the default lengths and which inputs have no default.
      attributes: Of every recurrent node.
      nodes: For each recurrent node, its W, R and perhaps B and P.
      states: The default "h" and perhaps "c", each [L*D, 1 or B, H].
      plane: The first two axes of the model's x and y: "BT" or "TB".
    """
    g, kind, bound = _Builder(), layer._function.__name__, layer._options
    title, merge = layer.name or kind, bound.get("merge", "concat")
    directions, _, features = nodes[0]["W"].shape
    count, _, hidden = states["h"].shape

    x = g.input("x", [*plane, features])
    rows, steps = (g("Shape", x, start=axis, end=axis + 1) for axis in map(plane.index, "BT"))
    # No default can be T or have B rows, so lengths are clamped and states are broadcast.
    fixed = [2**31 - 1] if bound.get("lengths") is None else bound["lengths"]
    default = None if isinstance(fixed, Undecided) else np.array(fixed, np.int32)
    lengths = g.input("lengths", ["lengths_rows"], default)
    lengths = g("Min", lengths, g("Cast", steps, to=onnx.TensorProto.INT32))
    lengths = g("Expand", lengths, rows)
    shape = g("Concat", [count], rows, [hidden], axis=0)
    defaults = {} if isinstance(bound.get("state"), Undecided) else states
    given = (g.input(f"initial_{p}", [count, f"{p}_rows", hidden], defaults.get(p)) for p in states)
    starts = [g("Expand", state, shape) for state in given]

    if plane == "BT":
        x = g("Transpose", x, perm=[1, 0, 2])  # onnxruntime has no layout=1
    ends = []
    for index, arrays in enumerate(nodes):
        name = f"{title}/layer_{index}"
        span = [index * directions], [(index + 1) * directions]
        stored = {role: g.constant(f"{name}/{role}", array) for role, array in arrays.items()}
        inputs = [x, stored["W"], stored["R"], stored.get("B", ""), lengths]
        inputs += [g("Slice", start, *span) for start in starts]
        inputs += [stored["P"]] if "P" in stored else []
        y, *finals = (f"{name}/{role}" for role in ("y", *states))
        label = title if len(nodes) == 1 else name
        node = helper.make_node(kind.upper(), inputs, [y, *finals], label, **attributes)
        g.proto.node.append(node)
        ends.append(finals)
        x = _merge(g, y, directions, hidden, merge)

    if plane == "TB":
        g("Identity", x, result="y")
    else:
        g("Transpose", x, perm=[1, 0, 2], result="y")
    width = hidden * (directions if merge == "concat" else 1)
    g.proto.output.append(_declare("y", [*plane, width]))
    # A row of length 0 keeps its initial state, where onnxruntime gives zeros.
    ran = g("Unsqueeze", g("Greater", lengths, np.int32(0)), [1])
    for part, start, layers in zip(states, starts, zip(*ends, strict=True), strict=True):
        g("Where", ran, g("Concat", *layers, axis=0), start, result=part)
        g.proto.output.append(_declare(part, [count, "B", hidden]))
    g.proto.name = title
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(
        g.proto, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="jaxrnn"
    )


def _merge(g: _Builder, y: str, directions: int, hidden: int, merge: str | Join) -> str:
    """[T, D, B, H] -> [T, B, D*H or H]"""
    if directions == 1:
        return g("Squeeze", y, [1])
    if merge == "concat":
        return g("Reshape", g("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, 2 * hidden])
    if merge == "sum":  # In this operator set, only ReduceSum takes its axes as an input.
        return g("ReduceSum", y, [1], keepdims=0)
    return g(_REDUCTIONS[merge], y, axes=[1], keepdims=0)
