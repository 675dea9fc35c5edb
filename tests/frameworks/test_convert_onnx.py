"""`from_onnx` against onnx's node cases, and against onnxruntime on random weights."""

import warnings

import jax
import numpy as np
import pytest
from agreement import assert_agree, normal
from helpers import assert_close, assert_same_bits

from jaxrnn.convert import from_onnx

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
        return [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in names]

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


def test_onnxs_node_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    cases = [case for case in cases if {"lstm", "gru", "rnn"} & set(case.name.split("_"))]
    if any(case.model is None for case in cases):
        pytest.skip("needs an onnx that generates its node cases")
    assert len(cases) >= 18
    for case in cases:
        (node,), ((inputs, expected),) = case.model.graph.node, case.data_sets
        arrays = dict(zip(filter(None, node.input), inputs, strict=True))
        x = arrays.pop("X")
        (layer,) = from_onnx(model([node], arrays))
        layout = any(a.name == "layout" and a.i for a in node.attribute)
        outputs = in_onnx_layout(*layer(x if layout else x.swapaxes(0, 1)), layout)
        assert_close([a for a, n in zip(outputs, node.output, strict=False) if n], expected, 1e-5)


@pytest.mark.parametrize(
    ("op", "optional", "attributes"),
    [
        ("LSTM", ROLES[3:], {"direction": "bidirectional"}),
        ("LSTM", ("initial_c",), {"activations": ["Sigmoid", "Tanh", "Tanh"]}),
        ("GRU", ("B", "sequence_lens"), {"direction": "reverse"}),
        ("GRU", ("B", "initial_h"), {"direction": "bidirectional", "linear_before_reset": 1}),
        ("RNN", ("B",), {"activations": ["Relu"]}),
    ],
)
def test_random_weights_match_onnxruntime(op, optional, attributes, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    node, arrays = recurrent(op, *optional, **attributes)
    whole = model([node], arrays)
    session = runtime.InferenceSession(
        whole.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    expected = session.run(None, {"X": X.swapaxes(0, 1)})
    onnx.save(whole, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    (layer,) = from_onnx(tmp_path / "m.onnx")
    assert_agree(in_onnx_layout(*layer(X)), expected)


def converted(node, arrays):
    (layer,) = from_onnx(model([node], arrays))
    return layer


def test_a_stored_state_follows_the_layout_and_zeros_are_not_bound():
    node, arrays = recurrent("RNN", "initial_h")
    batch_first = recurrent("RNN", "initial_h", layout=1)[0]
    transposed = arrays | {"initial_h": arrays["initial_h"].swapaxes(0, 1)}
    assert_same_bits(converted(batch_first, transposed), converted(node, arrays))
    zeros = arrays | {"initial_h": np.zeros((1, 1, HIDDEN), np.float32)}
    assert converted(node, zeros)(X)[1].shape == (1, BATCH, HIDDEN)


def test_nodes_in_subgraphs_and_functions_come_in_order():
    node, arrays = recurrent("GRU")
    scaled = [{name: array * n for name, array in arrays.items()} for n in (2, 3)]
    loop = helper.make_node("Loop", ["X", ""], ["Z"], body=graph([node], scaled[1], ()))
    branch = helper.make_node(
        "If",
        ["X"],
        ["Z"],
        else_branch=graph([node], scaled[0], ()),
        then_branch=graph([loop], inputs=()),
    )
    function = helper.make_function("local", "f", ["X", "W", "R"], ["Y"], [node], [OPSET])
    call = helper.make_node("f", ["X", "W", "R"], ["out"], domain="local")
    layers = from_onnx(model([branch, call], arrays, functions=[function]))
    assert_same_bits(layers, [converted(node, weights) for weights in (*scaled, arrays)])


def test_weights_computed_in_an_outer_graph():
    node, arrays = recurrent("RNN")
    codes, scale = (arrays["R"] * 64).astype(np.int8), np.array(1 / 64, np.float32)
    nodes = [
        helper.make_node("Constant", [], ["WT"], value=from_array(arrays["W"].swapaxes(1, 2))),
        helper.make_node("Transpose", ["WT"], ["W"], perm=[0, 2, 1]),
        helper.make_node("DequantizeLinear", ["codes", "scale"], ["R"]),
        helper.make_node("Loop", ["X", ""], ["Z"], body=graph([node], inputs=())),
    ]
    layers = from_onnx(model(nodes, {"codes": codes, "scale": scale}))
    assert_same_bits(layers, converted(node, arrays | {"R": codes * scale}))


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("LSTM", {"clip": 3.0}, "LSTM node 'it' has clip=3.0"),
        ("LSTM", {"input_forget": 1}, "input_forget=1"),
        ("GRU", {"activations": ["HardSigmoid", "Tanh"]}, "HardSigmoid"),
        ("RNN", {"activations": ["Tanh", "Relu"], "direction": "bidirectional"}, "activations="),
        ("RNN", {"direction": "up"}, "unknown direction 'up'"),
    ],
)
def test_refuses_attributes_by_name(op, attributes, message):
    with pytest.raises(ValueError, match=message):
        converted(*recurrent(op, **attributes))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (helper.make_node("Identity", ["X"], ["W"]), "its W, 'W', is not a constant"),
        (helper.make_node("RandomNormalLike", ["R"], ["W"]), "its W, 'W', is not a constant"),
        (helper.make_node("Mystery", ["R"], ["W"], domain="local"), "evaluate the Mystery node"),
        (helper.make_node("Concat", ["R", "R"], ["W"], axis=0), r"its W has shape \(2, 4, 4\)"),
        (helper.make_node("Cast", ["R"], ["W"], to=onnx.TensorProto.INT8), "its W has type int8"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_refuses_weights_by_name(source, message):
    node, arrays = recurrent("RNN")
    with pytest.raises(ValueError, match=f"RNN node 'it'.*{message}"):
        from_onnx(model([source, node], {"R": arrays["R"]}))


def test_a_loops_input_hides_a_constant_of_the_same_name():
    node, arrays = recurrent("RNN")
    loop = helper.make_node("Loop", ["X", ""], ["Z"], body=graph([node], inputs=("W",)))
    with pytest.raises(ValueError, match="is not a constant"):
        from_onnx(model([loop], arrays))


def test_refuses_a_quantised_node():
    node, arrays = recurrent("LSTM")
    node.op_type, node.domain = "DynamicQuantizeLSTM", "com.microsoft"
    with pytest.raises(ValueError, match=r"DynamicQuantizeLSTM node 'it' .* quantised"):
        converted(node, arrays)


def test_bad_files(tmp_path):
    path = tmp_path / "model.onnx"
    for content in (b"", b"version https, a pointer in place of the model"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is not an ONNX model"):
            from_onnx(path)
    node, arrays = recurrent("RNN")
    onnx.save(model([node], arrays), path, save_as_external_data=True, size_threshold=0)
    with pytest.raises(ValueError, match="external data of 'W' is not loaded"):
        from_onnx(onnx.load(path, load_external_data=False))
    with pytest.raises(TypeError, match="but got a dict"):
        from_onnx({})
