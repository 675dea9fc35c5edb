"""`from_onnx` against onnx's node cases, and against onnxruntime on random weights."""

import warnings

import jax
import numpy as np
import pytest
from agreement import assert_agree
from helpers import assert_close, assert_same_bits
from onnx_models import (
    BATCH,
    HIDDEN,
    OPSET,
    ROLES,
    X,
    from_array,
    graph,
    helper,
    in_onnx_layout,
    model,
    onnx,
    recurrent,
    run,
)

from jaxrnn.convert import from_onnx, to_onnx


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
        ("LSTM", ("B", "P"), {"input_forget": 1}),
        ("GRU", (), {"activations": ["HardSigmoid", "Tanh"]}),
        ("RNN", (), {"activations": ["Tanh", "Relu"], "direction": "bidirectional"}),
    ],
)
def test_random_weights_match_onnxruntime(op, optional, attributes, tmp_path):
    node, arrays = recurrent(op, *optional, **attributes)
    whole = model([node], arrays)
    expected = run(whole, {"X": X.swapaxes(0, 1)})
    onnx.save(whole, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    (layer,) = from_onnx(tmp_path / "m.onnx")
    assert_agree(in_onnx_layout(*layer(X)), expected)


ACTIVATIONS = (
    *("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus", "LeakyRelu", "ThresholdedRelu", "Elu"),
    *("Affine", "ScaledTanh", "HardSigmoid"),
)


@pytest.mark.parametrize("seed", range(11))
def test_random_attributes_match_onnxruntime_and_export_again(seed):
    rng, op = np.random.default_rng(seed), ("LSTM", "GRU", "LSTM", "RNN")[seed % 4]
    direction = str(rng.choice(["forward", "reverse", "bidirectional", "bidirectional"]))
    count = {"LSTM": 3, "GRU": 2, "RNN": 1}[op] * (2 if direction == "bidirectional" else 1)
    attributes = {
        "clip": 0.8,
        # Too few of these leave the rest at their defaults.
        "activation_alpha": rng.uniform(0.2, 0.9, rng.integers(1, count + 1)).tolist(),
        "activation_beta": rng.uniform(0.2, 0.9, rng.integers(1, count + 1)).tolist(),
    } | {"LSTM": {"input_forget": 1}, "GRU": {"linear_before_reset": 1}, "RNN": {}}[op]
    attributes = {name: value for name, value in attributes.items() if rng.random() < 0.65}
    names = [ACTIVATIONS[seed % len(ACTIVATIONS)], *map(str, rng.choice(ACTIVATIONS, count - 1))]
    optional = ROLES[3:] if op == "LSTM" else ROLES[3:6]
    node, arrays = recurrent(op, *optional, direction=direction, activations=names, **attributes)
    arrays["W"] /= 2  # Unbounded gates must not overflow.
    expected = run(model([node], arrays), {"X": X.swapaxes(0, 1)})
    layer = converted(node, arrays)
    implementation = "native" if op != "GRU" or "linear_before_reset" in attributes else None
    results = jax.jit(lambda layer: layer(X, implementation=implementation))(layer)
    assert_agree(in_onnx_layout(*results), expected)
    y, *state = run(to_onnx(layer), {"x": X})
    assert_agree(in_onnx_layout(y, state), expected)


def test_clip_leaves_c_alone_as_in_onnxruntime():
    node, arrays = recurrent("LSTM", "initial_c", clip=0.5)
    arrays["initial_c"] *= 10
    expected = run(model([node], arrays), {"X": X.swapaxes(0, 1)})
    assert np.abs(expected[0]).max() > 0.63 * np.tanh(0.5)  # the most, were c clipped
    assert_agree(in_onnx_layout(*converted(node, arrays)(X)), expected)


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
        ("LSTM", {"clip": -3.0}, "LSTM node 'it' has clip=-3.0"),
        ("GRU", {"activations": ["Gelu", "Tanh"]}, "the activation 'Gelu'"),
        ("RNN", {"activations": ["Tanh"], "direction": "bidirectional"}, "activations=.*needs 2"),
        ("RNN", {"direction": "up"}, "unknown direction 'up'"),
        ("RNN", {"layout": 2}, "layout=2"),
        ("LSTM", {"linear_before_reset": 1}, "linear_before_reset=1, which ONNX's LSTM does not"),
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


@pytest.mark.parametrize(
    ("role", "array", "message"),
    [
        ("initial_c", np.zeros((1, 3, 5), np.float32), r"\(1, 3, 5\).* need \(1, any, 4\)"),
        ("initial_h", np.ones((3, 4), np.float32), r"initial_h has shape \(3, 4\)"),
        ("initial_h", np.ones((1, 2, 4), np.float32), "differ in their batch size"),
        ("initial_h", np.ones((1, 3, 4), np.int8), "initial_h has type int8"),
        ("sequence_lens", np.ones(2, np.int32), "differ in their batch size"),
        ("sequence_lens", np.array([1, -1, 1], np.int32), r"sequence_lens is \[1, -1, 1\]"),
        ("sequence_lens", np.array(3, np.int32), "sequence_lens is 3"),
        ("B", np.ones((1, 16), np.float32), r"B has shape \(1, 16\)"),
        ("P", np.ones((1, 16), np.float32), r"P has shape \(1, 16\)"),
    ],
)
def test_every_input_is_checked(role, array, message):
    node, arrays = recurrent("LSTM", *ROLES[3:])
    with pytest.raises(ValueError, match=message):
        converted(node, arrays | {role: array})


@pytest.mark.parametrize("role", ["X", "initial_h"])
def test_a_declared_shape_is_checked(role):
    node, arrays = recurrent("GRU", "initial_h")
    del arrays["initial_h"]
    whole = model([node], arrays, {"X": None, "initial_h": None} | {role: (1, "B", 9)})
    with pytest.raises(ValueError, match=rf"its {role} has shape \(1, any, 9\)"):
        from_onnx(whole)


def test_the_name_is_the_nodes():
    node, arrays = recurrent("RNN")
    assert converted(node, arrays).name == "it"
    node.name = ""
    assert converted(node, arrays).name is None


def test_a_model_without_a_recurrent_node_warns():
    with pytest.warns(UserWarning, match="no LSTM, GRU or RNN node.*separate operations") as seen:
        assert from_onnx(model([helper.make_node("Tanh", ["X"], ["Y"])])) == []
    assert seen[0].filename == __file__


def test_a_functions_attribute_and_its_default():
    node, arrays = recurrent("GRU")
    node.attribute.add(name="linear_before_reset", ref_attr_name="after", type="INT")
    default = helper.make_attribute("after", 1)
    function = helper.make_function(
        "local", "f", ["X", "W", "R"], ["Y"], [node], [OPSET], attribute_protos=[default]
    )
    calls = [
        helper.make_node("f", ["X", "W", "R"], [output], domain="local", **given)
        for output, given in (("a", {"after": 0}), ("b", {}))
    ]
    given, left_out = from_onnx(model(calls, arrays, functions=[function]))
    assert "reset_after=False" in repr(given)
    assert "reset_after=True" in repr(left_out)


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
