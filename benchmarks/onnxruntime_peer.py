"""onnxruntime's CPU inference, on bare time-major nodes with constant weights."""

import os
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.accuracy import NUMERICS, PEER_SLACK, verdict, worst_error
from benchmarks.contenders import NotApplicable
from benchmarks.timing import on_gpu, time_calls
from benchmarks.workloads import Tensors, Workload

_ORDERS = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}  # ONNX's gates, among ours


def measure(
    workload: Workload, dtype: str, train: bool, inputs: Tensors, reference: Tensors, budget: float
) -> dict[str, Any]:
    if train or on_gpu() or NUMERICS[dtype].dtype != "float32":
        raise NotApplicable("float32 inference on a CPU only")
    if workload.members or workload.resets:
        raise NotApplicable("no vmap or resets")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(_model(workload, inputs.params), options)
    feed = {"x0": np.asarray(inputs.x)}
    error = float(worst_error(session.run(None, feed)[0], reference.y))
    ms = time_calls(lambda: session.run(None, feed), lambda _: None, budget)
    return verdict(error, PEER_SLACK * NUMERICS[dtype].tolerance) | {"ms": ms}


def _model(w: Workload, params: Any) -> bytes:
    def ordered(layer: Any, name: str) -> np.ndarray:
        """[D, G*H, ...]"""
        arrays = np.stack([np.asarray(d.get(name, 0 * d["bias"])).T for d in layer])
        blocks = np.split(arrays, len(_ORDERS[w.cell]), 1)
        return np.concatenate([blocks[gate] for gate in _ORDERS[w.cell]], 1)

    constants = {"shape": np.array([w.steps, w.batch, -1], np.int64)}
    attributes: dict[str, Any] = {"hidden_size": w.hidden}
    attributes |= {"direction": "bidirectional"} if w.directions == 2 else {}
    attributes |= {"linear_before_reset": 1} if w.cell == "gru" else {}
    nodes = []
    for i, layer in enumerate(params):
        biases = np.concatenate([ordered(layer, "bias"), ordered(layer, "recurrent_bias")], 1)
        own = {f"W{i}": ordered(layer, "input"), f"R{i}": ordered(layer, "recurrent")}
        constants |= (own := own | {f"B{i}": biases})
        nodes.append(helper.make_node(w.cell.upper(), [f"x{i}", *own], [f"y{i}"], **attributes))
        if w.directions == 2:
            nodes.append(helper.make_node("Transpose", [f"y{i}"], [f"z{i}"], perm=[0, 2, 1, 3]))
        nodes.append(helper.make_node("Reshape", [nodes[-1].output[0], "shape"], [f"x{i + 1}"]))
    x, y = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [w.steps, w.batch, None])
        for i in (0, w.layers)
    )
    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, w.name, [x], [y], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())
