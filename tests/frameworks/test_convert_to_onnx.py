"""`to_onnx` on onnxruntime, and back through `from_onnx`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agree
from helpers import assert_close, make_problem, tolerance
from onnx_models import X, model, onnx, recurrent, run

import jaxrnn
from jaxrnn._bound import Join, Undecided
from jaxrnn.convert import from_onnx, to_onnx

LENGTHS = np.array([5, 0, 2, 1], np.int32)
CELLS = [
    ("lstm", {}),
    ("gru", {}),
    ("lstm", {"peephole": True}),
    ("rnn", {}),
    ("gru", {"reset_after": False}),
    ("rnn", {"activation": "relu"}),
    (
        "lstm",
        {"activation": (jax.nn.elu, jax.nn.soft_sign), "gate_activation": jax.nn.hard_sigmoid},
    ),
]
SHAPES = [
    {},
    {"directions": 2, "layers": 2},
    {"reverse": True, "layers": 3},
    {"directions": 2, "layers": 2, "merge": "sum"},
    {"directions": 2},
]


@pytest.mark.parametrize("seed", range(10))
def test_random_layers(seed):
    """Every 35 seeds pair each cell with each shape."""
    rng, (name, cell) = np.random.default_rng(seed), CELLS[seed % len(CELLS)]
    real = rng.choice(["float32", "float32", "float16", "bfloat16"])
    options = cell | SHAPES[seed % len(SHAPES)] | {"bias": rng.random() < 0.8}
    problem = make_problem(name, batch=4, hidden=6, real=str(real), seed=seed, **options)
    learned = jax.tree.map(lambda a: a[:, :1], problem.state) if seed % 3 else None
    layer = jaxrnn.Layer(getattr(jaxrnn, name), problem.params, state=learned, **problem.options)
    exported = to_onnx(layer)
    onnx.checker.check_model(exported, full_check=True)

    x = problem.x.astype(np.float32)
    x[np.arange(5) >= LENGTHS[:, None]] = np.nan
    given = dict(zip(("initial_h", "initial_c"), jax.tree.leaves(problem.state), strict=False))
    default = jaxrnn.zero_state(layer, 1) if learned is None else learned
    default = jax.tree.map(lambda a: np.repeat(np.asarray(a), 4, axis=1), default)
    for feeds, state in ((given, problem.state), ({}, default)):
        y, *final = jax.tree.leaves(layer(x, state, lengths=LENGTHS))
        assert_close(run(exported, {"x": x, "lengths": LENGTHS} | feeds), [y, *final], 1e-5)
    # Other sizes, with x alone.
    y, final = np.asarray(y), list(map(np.asarray, final))
    for row, length in enumerate(LENGTHS):
        expected = [y[[row] * 2, :length], *(part[:, [row] * 2] for part in final)]
        assert_close(run(exported, {"x": x[[row] * 2, :length]}), expected, 1e-5)

    finals = []
    for node in from_onnx(exported):
        x, state = node(x, lengths=LENGTHS, merge=options.get("merge", "concat"))
        finals.append(jax.tree.leaves(state))
    assert_close([x, *map(np.concatenate, zip(*finals, strict=True))], [y, *final], 1e-5)


GRU = make_problem("gru", hidden=4, directions=2)


def test_the_interface():
    exported = to_onnx(jaxrnn.Layer(jaxrnn.lstm, make_problem(hidden=4).params, name="encoder"))
    graph = exported.graph
    assert [value.name for value in graph.input] == ["x", "lengths", "initial_h", "initial_c"]
    assert [value.name for value in graph.output] == ["y", "h", "c"]
    assert [layer.name for layer in from_onnx(exported)] == ["encoder"]


@pytest.mark.parametrize(
    "options",
    [
        {"merge": Join("product"), "state": GRU.state, "lengths": (5, 0, 2)},
        {"merge": Join("mean"), "time_major": True, "dropout": 0.5, "precision": "highest"},
        {"dtype": jnp.bfloat16},
    ],
)
def test_bound_options(options):
    layer = jaxrnn.Layer(jaxrnn.gru, GRU.params, **options)
    expected = layer(X, time_major=False, dropout=0)
    actual = run(to_onnx(layer, time_major=False), {"x": X})
    assert_close(actual, expected, tolerance(options.get("dtype", X.dtype)))


@pytest.mark.parametrize("bound", [False, True, Undecided("a time-major source")], ids=str)
def test_either_layout_is_written_and_a_time_major_layer_must_choose(bound):
    layer = jaxrnn.Layer(jaxrnn.gru, GRU.params, time_major=bound)
    if bound:
        with pytest.raises(ValueError, match=r"to_onnx: the layer .*time.major.* is not given"):
            to_onnx(layer)
    for time_major in (False, True):
        x, lengths = X.swapaxes(0, int(time_major)), LENGTHS[:3]
        exported = to_onnx(layer, time_major=time_major)
        onnx.checker.check_model(exported, full_check=True)
        for given in ({}, {"lengths": lengths}):
            expected = layer(x, time_major=time_major, **given)
            assert_close(run(exported, {"x": x} | given), expected, 1e-5)
    with pytest.raises((TypeError, ValueError), match="to_onnx: time_major"):
        to_onnx(layer, time_major="yes")


@pytest.mark.parametrize(
    "function",
    [
        *(jnp.tanh, jax.nn.sigmoid, jax.nn.relu, jax.nn.softplus, jax.nn.leaky_relu),
        functools.partial(jax.nn.leaky_relu, negative_slope=0.3),
        lambda x: x,
        lambda x: jax.nn.elu(x, 0.4),
        lambda x: jnp.clip(0.2 * x + 0.5, 0, 1),
        lambda x: 1.7 * jnp.tanh(x * 0.6),
        lambda x: jnp.where(x > 0.3, x, 0),
    ],
)
def test_a_function_is_known_by_its_operations(function):
    identity = jaxrnn.Weights(np.eye(7, dtype=np.float32), np.zeros((7, 7), np.float32))
    exported = to_onnx(jaxrnn.Layer(jaxrnn.rnn, identity, activation=function))
    assert_agree(run(exported, {"x": 3 * X})[0], function(3 * X))


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        ({"proj_size": 2}, {}, "have a projection"),
        ({}, {"cell_clip": 1.0}, "cell_clip=1.0, which ONNX's LSTM cannot"),
        ({}, {"resets": ((True,),)}, "resets="),
        ({}, {"activation": jax.nn.gelu}, "activation=gelu, but ONNX's nodes have only"),
        ({}, {"activation": lambda x: jnp.clip(jax.nn.relu(x), 0, 1e6)}, "activation=<lambda>"),
        ({}, {"gate_activation": (jnp.tanh, jax.nn.relu, jnp.tanh)}, "one for all three gates"),
        ({}, {"state": [np.zeros((2, 1, 4), np.float32)] * 2}, r"state.h has shape \(2, 1, 4\)"),
        ({"directions": 2}, {"reverse": True}, "reverse is True"),
        ({"directions": 2, "layers": 2}, {"merge": "sum"}, "Pass the same merge"),
        ({"real": "float64"}, {}, "computes in float64"),
    ],
)
def test_refuses_by_name(problem, options, message, x64):
    with pytest.raises(ValueError, match=f"to_onnx: .*{message}"):
        to_onnx(jaxrnn.Layer(jaxrnn.lstm, make_problem(hidden=4, **problem).params, **options))


def test_refuses_bare_params():
    with pytest.raises(TypeError, match=r"needs a jaxrnn\.Layer, but got a tuple"):
        to_onnx(GRU.params)


def test_refuses_input_forget_once_training_has_parted_the_gates():
    node, arrays = recurrent("LSTM", input_forget=1, activations=["Softplus", "Tanh", "Tanh"])
    (layer,) = from_onnx(model([node], arrays))
    with pytest.raises(ValueError, match="no longer the input gate's"):
        to_onnx(jax.tree.map(lambda a: np.asarray(a) + 0.1, layer))
