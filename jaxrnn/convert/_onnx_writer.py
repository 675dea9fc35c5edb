"""Builds the graph around a stack's recurrent nodes: layout, defaults and merging."""

from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper

from jaxrnn._bound import Join

# Old enough for any onnxruntime that is in use.
_OPSET, _IR_VERSION = 17, 8
_REDUCTIONS: dict[str | Join, str] = {Join("product"): "ReduceProd", Join("mean"): "ReduceMean"}


class Contents(NamedTuple):
    """All that goes into the model of a stack."""

    name: str
    op_type: str
    attributes: dict[str, Any]
    layers: list[dict[str, np.ndarray]]  # W, R and perhaps B and P
    merge: str | Join
    lengths: tuple[int, ...] | None  # the default, or None
    states: list[np.ndarray]  # the default h and perhaps c, [L*D, 1 or B, H]
    required: list[str]  # "lengths" and "state", if they are to have no default
    time_major: bool  # of the model's x and y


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


def model(stack: Contents) -> onnx.ModelProto:
    g = _Builder()
    directions, _, features = stack.layers[0]["W"].shape
    count, _, hidden = stack.states[0].shape
    parts = "hc"[: len(stack.states)]

    plane = ["T", "B"] if stack.time_major else ["B", "T"]
    x = g.input("x", [*plane, features])
    rows, steps = (g("Shape", x, start=axis, end=axis + 1) for axis in map(plane.index, "BT"))
    # No default can be T or have B rows, so lengths are clamped and states are broadcast.
    default = np.array([2**31 - 1] if stack.lengths is None else stack.lengths, np.int32)
    lengths = g.input("lengths", ["lengths_rows"], None if "lengths" in stack.required else default)
    lengths = g("Min", lengths, g("Cast", steps, to=onnx.TensorProto.INT32))
    lengths = g("Expand", lengths, rows)
    shape = g("Concat", [count], rows, [hidden], axis=0)
    defaults = [None if "state" in stack.required else state for state in stack.states]
    starts = [
        g("Expand", g.input(f"initial_{part}", [count, f"{part}_rows", hidden], state), shape)
        for part, state in zip(parts, defaults, strict=True)
    ]

    if not stack.time_major:
        x = g("Transpose", x, perm=[1, 0, 2])  # onnxruntime has no layout=1
    ends = []
    for index, arrays in enumerate(stack.layers):
        name = f"{stack.name}/layer_{index}"
        span = [index * directions], [(index + 1) * directions]
        stored = {role: g.constant(f"{name}/{role}", array) for role, array in arrays.items()}
        inputs = [x, stored["W"], stored["R"], stored.get("B", ""), lengths]
        inputs += [g("Slice", start, *span) for start in starts]
        inputs += [stored["P"]] if "P" in stored else []
        y, *finals = (f"{name}/{role}" for role in ("y", *parts))
        label = stack.name if len(stack.layers) == 1 else name
        node = helper.make_node(stack.op_type, inputs, [y, *finals], label, **stack.attributes)
        g.proto.node.append(node)
        ends.append(finals)
        x = _merge(g, y, directions, hidden, stack.merge)

    if stack.time_major:
        g("Identity", x, result="y")
    else:
        g("Transpose", x, perm=[1, 0, 2], result="y")
    width = hidden * (directions if stack.merge == "concat" else 1)
    g.proto.output.append(_declare("y", [*plane, width]))
    # A row of length 0 keeps its initial state, where onnxruntime gives zeros.
    ran = g("Unsqueeze", g("Greater", lengths, np.int32(0)), [1])
    for part, start, layers in zip(parts, starts, zip(*ends, strict=True), strict=True):
        g("Where", ran, g("Concat", *layers, axis=0), start, result=part)
        g.proto.output.append(_declare(part, [count, "B", hidden]))
    g.proto.name = stack.name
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
