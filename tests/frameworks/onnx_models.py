"""Small ONNX models, built by hand."""

import jax
import numpy as np
import pytest
from agreement import normal

onnx = pytest.importorskip("onnx")
helper, from_array = onnx.helper, onnx.numpy_helper.from_array

BATCH, STEPS, INPUTS, HIDDEN = 3, 5, 7, 4
X = normal(BATCH, STEPS, INPUTS)
ROLES = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
OPSET = helper.make_opsetid("", 21)


def recurrent(op, *optional, **attributes):
    """A node called "it", and random values for its inputs but X."""
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    width, state = {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * HIDDEN, (BATCH, HIDDEN)
    shapes = {"W": (width, INPUTS), "R": (width, HIDDEN), "B": (2 * width,), "P": (3 * HIDDEN,)}
    arrays = {
        role: normal(directions, *shapes.get(role, state), seed=seed) / 3
        for seed, role in enumerate(("W", "R", *optional))
    }
    if "sequence_lens" in arrays:
        arrays["sequence_lens"] = np.array([5, 2, 1], np.int32)
    names = [role if role in ("X", *arrays) else "" for role in ROLES[: 8 if op == "LSTM" else 6]]
    outputs = ["Y", "Y_h", "Y_c"][: 3 if op == "LSTM" else 2]
    return helper.make_node(op, names, outputs, "it", hidden_size=HIDDEN, **attributes), arrays


def graph(nodes, arrays=None, inputs=("X",)):
    def values(names):
        shapes = names if isinstance(names, dict) else dict.fromkeys(names)
        types = {"lengths": onnx.TensorProto.INT32}
        return [
            helper.make_tensor_value_info(name, types.get(name, onnx.TensorProto.FLOAT), shape)
            for name, shape in shapes.items()
        ]

    tensors = [from_array(array, name) for name, array in (arrays or {}).items()]
    return helper.make_graph(nodes, "graph", values(inputs), values(nodes[-1].output), tensors)


def model(nodes, arrays=None, inputs=("X",), **fields):
    opsets = [OPSET, helper.make_opsetid("local", 1)]
    return helper.make_model(
        graph(nodes, arrays, inputs), opset_imports=opsets, ir_version=10, **fields
    )


def in_onnx_layout(y, state, layout=0):
    states = jax.tree.leaves(state)
    y = np.reshape(y, (*y.shape[:2], len(states[0]), -1))  # [B, T, D, H]
    if layout:
        return [y, *(np.swapaxes(part, 0, 1) for part in states)]
    return [y.transpose(1, 2, 0, 3), *states]


def run(whole, feeds):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    serialized = whole.SerializeToString()
    return runtime.InferenceSession(serialized, options, ["CPUExecutionProvider"]).run(None, feeds)
