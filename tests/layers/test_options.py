"""Parameters, state, types and dropout: the parts of the interface that random problems skip."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_same_bits, make_problem
from oracle import oracle

import jaxrnn

KEY = np.array([0, 1], np.uint32)


def shapes(tree):
    return jax.tree.map(lambda a: a.shape, tree)


@pytest.mark.parametrize(
    ("init", "options", "first", "second_input"),
    [
        (jaxrnn.init_lstm, {}, [(3, 20), (5, 20), (20,)], (10, 20)),
        (jaxrnn.init_gru, {"merge": "sum"}, [(3, 15), (5, 15), (15,), (15,)], (5, 15)),
        (jaxrnn.init_gru, {"bias": False}, [(3, 15), (5, 15)], (10, 15)),
        (jaxrnn.init_rnn, {"dtype": jnp.bfloat16}, [(3, 5), (5, 5), (5,)], (10, 5)),
        (
            jaxrnn.init_lstm,
            {"proj_size": 2, "peephole": True},
            [(3, 20), (2, 20), (20,), None, (3, 5), (5, 2)],
            (4, 20),
        ),
    ],
)
def test_init_makes_the_stored_tree(init, options, first, second_input):
    params = jax.eval_shape(lambda: init(KEY, 3, 5, 2, bidirectional=True, **options))
    first = jaxrnn.Weights(*first)
    assert shapes(params) == ((first,) * 2, (first._replace(input=second_input),) * 2)
    assert {a.dtype for a in jax.tree.leaves(params)} == {jnp.dtype(options.get("dtype", "f4"))}


def test_the_stored_fields_never_change():
    fields = ("input", "recurrent", "bias", "recurrent_bias", "peephole", "projection")
    assert jaxrnn.Weights._fields == fields
    assert jaxrnn.LSTMState._fields == ("h", "c")


def test_init_draws_every_array_uniformly_and_apart():
    params = jaxrnn.init_gru(jax.random.key(0), 100, 100, bidirectional=True)
    arrays = jax.tree.leaves(jax.device_get(params))
    for a in arrays:
        assert np.abs(a).max() <= 0.1
        assert (a.mean(), a.std()) == pytest.approx((0, 0.1 / 3**0.5), abs=0.015)
    assert len({a.flat[0] for a in arrays}) == len(arrays)


@pytest.mark.parametrize("batch", [3, None])
@pytest.mark.parametrize(("layer", "proj_size"), [("lstm", 9), ("gru", None), ("rnn", None)])
def test_zero_state_is_the_default(layer, proj_size, batch):
    problem = make_problem(layer, batch=batch, layers=2, proj_size=proj_size, real="bfloat16")
    zeros = jaxrnn.zero_state(problem.params, batch)
    assert_same_bits(zeros, jax.tree.map(np.zeros_like, problem.state))
    _, final = jax.eval_shape(problem.function(), *problem.replace(state=None).arguments)
    assert final == jax.eval_shape(lambda: zeros)
    assert isinstance(final, jaxrnn.LSTMState) == (layer == "lstm")


def test_other_containers_of_parameters():
    problem = make_problem(state=False)
    ((weights,),) = problem.params
    sparse = {k: a for k, a in weights._asdict().items() if a is not None}
    for params in (weights, [[weights]], [[weights._asdict()]], ((sparse,),), sparse):
        assert_close(jaxrnn.lstm(params, problem.x), problem.expected()[0], problem.bound)


@pytest.mark.parametrize("pair", [tuple, list, collections.namedtuple("Carry", "a b")._make])
def test_the_state_comes_back_as_it_came(pair):
    problem = make_problem()
    state = pair([problem.state.h.astype(jnp.bfloat16), problem.state.c.astype(np.float16)])
    _, final = jax.eval_shape(jaxrnn.lstm, problem.params, problem.x, state)
    assert type(final) is type(state)
    assert final == jax.eval_shape(lambda: state)


@pytest.mark.parametrize(
    ("x", "params", "dtype", "y"),
    [
        ("bfloat16", "float32", None, "float32"),
        ("float32", "float16", None, "float32"),
        ("float16", "bfloat16", None, "float32"),
        ("float32", "float32", "float16", "float16"),
        ("float64", "float32", None, "float32"),  # NumPy's default, with x64 off
    ],
)
def test_the_type_of_y(x, params, dtype, y):
    problem = make_problem("gru", real=params)
    results = jax.eval_shape(lambda: jaxrnn.gru(problem.params, problem.x.astype(x), dtype=dtype))
    assert [a.dtype for a in results] == [jnp.dtype(y), jnp.float32]


@pytest.mark.parametrize("form", [list, np.uint8, np.int64, np.uint64, jnp.array])
def test_lengths_of_any_integer_type(form):
    problem = make_problem("rnn", steps=300, lengths=[200, 0, 3], reverse=True)
    arguments = problem.replace(lengths=form([200, 0, 3])).arguments
    assert_close(problem.function()(*arguments), problem.expected()[0], problem.bound)


@pytest.mark.parametrize(
    ("precision", "default", "exact"),
    [
        (None, None, False),
        ("highest", None, True),
        ("high", None, False),
        (jax.lax.Precision.HIGHEST, "bfloat16", True),
        (("default", "highest"), None, True),
        (jax.lax.DotAlgorithmPreset.F32_F32_F32, None, True),
        (None, "highest", True),
        (None, "float32", True),
        (None, "tensorfloat32", False),
        (None, "TF32_TF32_F32", False),
        (None, "F32_F32_F32", True),
        ("default", "highest", False),
    ],
    ids=str,
)
def test_precision_reaches_the_kernels(precision, default, exact):
    """By one rule for a layer and for a fused loop."""

    def loop(r, x):
        def step(h, x):
            return jnp.tanh(jnp.dot(h, r, precision=precision) + x), None

        return jaxrnn.scan(step, x[0], x, implementation="native")[0].sum()

    problem, ones = make_problem(precision=precision), np.ones((8, 8, 8), "f4")
    with jax.default_matmul_precision(default):
        layer = jax.jit(problem.with_gradients()).trace(*problem.arguments, problem.cotangents)
        fused = jax.jit(jax.grad(loop)).trace(ones[0], ones)
    for traced in (layer, fused):  # The problem's second field says so.
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert re.findall(r"problem = dense<\[\d, (\d)", text) == [str(int(exact))] * 2


def test_dropout_masks_between_layers_alike_on_every_implementation(implementation):
    problem = make_problem("gru", batch=9, steps=11, layers=2, dropout=0.25, key=KEY)
    # Two layers that pass ones through show the mask itself.
    identity = jaxrnn.Weights(np.eye(24, dtype="f4"), np.zeros((24, 24), "f4"))
    options = {"activation": "relu", "precision": "highest", "implementation": "xla"}
    ones = np.ones((9, 11, 24), "f4")
    scale = np.asarray(jaxrnn.rnn([[identity]] * 2, ones, dropout=0.25, key=KEY, **options)[0])
    np.testing.assert_allclose(np.unique(scale), [0, 4 / 3], rtol=1e-6)
    assert (scale == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert len({mask.tobytes() for mask in scale.reshape(-1, 24)}) > 90  # per row and step
    assert_close(problem.run(implementation), problem.expected(scales={1: scale}), problem.bound)


@pytest.mark.parametrize(("layer", "proj_size"), [("lstm", 9), ("gru", None)])
def test_packed_sequences_equal_each_alone(layer, proj_size, hidden, implementation):
    """Three sequences in a row of 9 steps, then padding. Only the last one sees any state."""
    resets = np.isin(np.arange(11), [0, 3, 4, 9])
    sizes = {"batch": None, "steps": 11, "hidden": hidden, "proj_size": proj_size}
    problem = make_problem(layer, directions=2, lengths=9, resets=resets, **sizes)
    y, state = jax.device_get(problem.infer(implementation))
    backward_only = jax.tree.map(lambda a: a * [[0], [1]], problem.state)
    finals = []
    for part, start in [(np.s_[:3], None), (np.s_[3:4], None), (np.s_[4:9], backward_only)]:
        alone, final = oracle(layer, problem.params, problem.x[part], start)[0]
        assert_close(y[part], alone, problem.bound)
        finals.append(final)
    expected = jax.tree.map(lambda last, first: np.stack([last[0], first[1]]), finals[2], finals[0])
    assert_close(state, expected, problem.bound)
    assert not y[9:].any()
