"""Bad input raises an error that names the function, the argument and what is needed."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_problem

import jaxrnn

LSTM = make_problem(layers=2)  # batch 3, 5 steps, 7 inputs, hidden 24
GRU, BOTH_WAYS = make_problem("gru"), make_problem(layers=2, directions=2)
(FIRST,), (SECOND,) = LSTM.params
H, C = LSTM.state
KEY = np.array([0, 1], np.uint32)


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


def raises(kind, start, *parts):
    return pytest.raises(kind, match="^" + ".*".join(map(re.escape, (start, *parts))))


VALUE_ERRORS = [
    ({"x": zeros(7)}, "x has shape (7,)", "[time, features]"),
    ({"x": zeros(2, 3, 5, 7)}, "x has shape (2, 3, 5, 7)", "vmap"),
    ({"x": zeros(3, 7, 5)}, "x has shape (3, 7, 5)", "needs 7 features"),
    ({"state": (H, C[..., :9])}, "state.c has shape (2, 3, 9)", "needs (2, 3, 24)"),
    ({"state": (H[:, :2], C)}, "state.h has shape (2, 2, 24)", "batch 3"),
    ({"state": (H, C[:1, :1])}, "state.c has shape (1, 1, 24)", "every row is (2, 1, 24)"),
    ({"x": zeros(3, 7), "state": (H, C)}, "state.h has shape (2, 3, 24)", "rank 2"),
    ({"lengths": [5, 5]}, "lengths has shape (2,)", "needs (3,)"),
    ({"lengths": 5}, "lengths has shape ()", "needs (3,)"),
    ({"lengths": [1, 6, 2]}, "lengths holds 6", "from 0 to 5"),
    ({"lengths": np.array([1, 2**32, 2])}, "lengths holds 4294967296", "from 0 to 5"),
    ({"lengths": [1, 2, 3], "time_major": True}, "lengths has shape (3,)", "time_major"),
    ({"resets": zeros(5, 3, dtype=bool)}, "resets has shape (5, 3)", "needs (3, 5)"),
    ({"merge": "mean"}, "merge is 'mean'", "'concat' or 'sum'"),
    ({"implementation": "cudnn"}, "implementation is 'cudnn'", "None, 'native' or 'xla'"),
    ({"precision": "best"}, "precision is 'best'", "highest"),
    ({"dtype": "float64"}, "dtype is float64", "jax_enable_x64"),
    ({"dropout": 0.1}, "dropout is 0.1, but key is None", "key="),
    ({"dropout": 1, "key": KEY}, "dropout is 1.0", "less than 1"),
    ({"dropout": -0.1, "key": KEY}, "dropout is -0.1", "at least 0"),
    ({"dropout": np.nan, "key": KEY}, "dropout is nan", "at least 0"),
    ({"cell_clip": 0}, "cell_clip is 0", "positive"),
    ({"cell_clip": np.nan}, "cell_clip is nan", "positive"),
    ({"params": BOTH_WAYS.params, "reverse": True}, "reverse is True", "two directions"),
    ({"params": BOTH_WAYS.params, "merge": "sum"}, "params[1][0].input has shape", "same merge"),
    ({"params": GRU.params}, "params[0][0].recurrent has shape (24, 72)", "jaxrnn.gru"),
    ({"params": [[FIRST], [FIRST]]}, "params[1][0].input has shape (7, 96)", "24 features"),
    ({"params": [[FIRST] * 3]}, "params[0] has 3 directions", "1 or 2"),
    ({"params": [[FIRST], [SECOND] * 2]}, "params[1] has 2 directions", "same number"),
    ({"params": [[FIRST, SECOND]]}, "params[0][1].input has shape (24, 96)", "needs (7, 96)"),
    ({"params": {"weight_ih": FIRST.input}}, "params has the fields ['weight_ih']", "convert"),
    ({"params": {**FIRST._asdict(), "b": FIRST.bias}}, "params has the fields", "may add only"),
    ({"params": FIRST._replace(recurrent=zeros(96, 24))}, "params[0][0].recurrent", "transposed"),
    ({"params": FIRST._replace(recurrent=zeros(2, 24, 96))}, "params[0][0].recurrent", "vmap"),
    ({"params": FIRST._replace(bias=zeros(24))}, "params[0][0].bias has shape (24,)", "(96,)"),
    ({"params": FIRST._replace(peephole=zeros(72))}, "params[0][0].peephole", "needs (3, 24)"),
    ({"params": FIRST._replace(projection=zeros(24, 9))}, "params[0][0].projection", "(24, 24)"),
    ({"params": [[FIRST], [SECOND._replace(projection=zeros(24, 24))]]}, "only one of", "or none"),
]
TYPE_ERRORS = [
    ({"x": zeros(3, 5, 7, dtype="i4")}, "x has dtype int32", "Embed"),
    ({"x": zeros(3, 5, 7, dtype="c8")}, "x has dtype complex64", "float32"),
    ({"x": None}, "x is None", "an array"),
    ({"x": [zeros(2, 7), zeros(3, 7)]}, "x is a list of length 2", "an array"),
    ({"state": H}, "state is an array of shape (2, 3, 24)", "a pair (h, c)"),
    ({"state": collections.namedtuple("Carry", "c h")(C, H)}, "state has the fields", "(h, c)"),
    ({"state": (H, None)}, "state.c is None", "an array"),
    ({"state": (H.astype("i4"), C)}, "state.h has dtype int32", "astype"),
    ({"lengths": [1.0, 2.0, 3.0]}, "lengths has dtype float64", "integers"),
    ({"lengths": zeros(3, 5, dtype=bool)}, "lengths has dtype bool", "mask.sum"),
    ({"resets": zeros(3, 5)}, "resets has dtype float32", "astype(bool)"),
    ({"resets": zeros(3, 5, dtype="i4")}, "resets has dtype int32", "booleans"),
    ({"time_major": "yes"}, "time_major is 'yes'", "True or False"),
    ({"dtype": jnp.int32}, "dtype is int32", "bfloat16"),
    ({"dtype": "bf16"}, "dtype is 'bf16'", "bfloat16"),
    ({"dropout": "0.1"}, "dropout is '0.1'", "a static number"),
    ({"dropout": 0.1, "key": 0}, "key is 0", "jax.random.key"),
    ({"params": LSTM.x}, "params is an array of shape (3, 5, 7)", "first argument"),
    ({"params": ()}, "params is a tuple of length 0", "init_lstm"),
    ({"params": (FIRST, SECOND)}, "params[0] is a bare Weights", "((forward, backward),)"),
    ({"params": [[tuple(FIRST)]]}, "params[0][0] is a tuple of length 6", "a Weights"),
    ({"params": FIRST._replace(bias=zeros(96, dtype="i1"))}, "params.bias has dtype int8", "float"),
]


@pytest.mark.parametrize(
    ("kind", "arguments", "came", "needed"),
    [
        pytest.param(kind, *case, id=case[1])
        for kind, cases in [(ValueError, VALUE_ERRORS), (TypeError, TYPE_ERRORS)]
        for case in cases
    ],
)
def test_a_bad_argument(kind, arguments, came, needed):
    with raises(kind, f"lstm: {came}", needed):
        jaxrnn.lstm(**{"params": LSTM.params, "x": LSTM.x, **arguments})


def test_a_whole_message():
    with pytest.raises(ValueError, match=r"state\.h") as caught:
        jaxrnn.lstm(LSTM.params, LSTM.x, (H[0], C))
    assert str(caught.value) == (
        "lstm: state.h has shape (3, 24), but 2 layers × 1 direction × batch 3 × hidden 24 "
        "needs (2, 3, 24). The first axis is layers × directions."
    )


def test_bad_arguments_of_the_other_cells():
    ((weights,),) = GRU.params
    with raises(TypeError, "gru: state is a tuple of length 2", "one array"):
        jaxrnn.gru(GRU.params, GRU.x, LSTM.state)
    with raises(ValueError, "gru: params[0][0].peephole is set", "only an LSTM"):
        jaxrnn.gru(weights._replace(peephole=zeros(3, 24)), GRU.x)
    with raises(ValueError, "rnn: activation is 'gelu'", "'tanh' or 'relu'"):
        jaxrnn.rnn(GRU.params, GRU.x, activation="gelu")


def test_concrete_lengths_are_checked_under_jit():
    for lengths in (np.array([1, -1, 2]), jnp.array([1, -1, 2])):
        with raises(ValueError, "lstm: lengths holds -1"):
            jax.jit(lambda x, n=lengths: jaxrnn.lstm(LSTM.params, x, lengths=n))(LSTM.x)


@pytest.mark.parametrize(
    ("option", "value"), [("dropout", 0.1), ("cell_clip", 1.0), ("reverse", True)]
)
def test_a_traced_option(option, value):
    with raises(TypeError, f"lstm: {option} is a traced array", "static_argnames"):
        jax.jit(jaxrnn.lstm)(LSTM.params, LSTM.x, key=KEY, **{option: value})


@pytest.mark.parametrize(
    ("kind", "arguments", "came"),
    [
        (TypeError, {"key": 0}, "key is 0"),
        (ValueError, {"hidden_size": 0}, "hidden_size is 0"),
        (TypeError, {"hidden_size": 4.0}, "hidden_size is 4.0"),
        (ValueError, {"input_size": -1}, "input_size is -1"),
        (ValueError, {"num_layers": 0}, "num_layers is 0"),
        (ValueError, {"proj_size": -2}, "proj_size is -2"),
        (ValueError, {"merge": "add"}, "merge is 'add'"),
        (TypeError, {"dtype": int}, "dtype is int"),
    ],
)
def test_a_bad_argument_of_init(kind, arguments, came):
    with raises(kind, f"init_lstm: {came}", "must be"):
        jaxrnn.init_lstm(**{"key": KEY, "input_size": 3, "hidden_size": 4, **arguments})


def test_bad_arguments_of_the_helpers():
    with raises(ValueError, "zero_state: batch_size is -1"):
        jaxrnn.zero_state(LSTM.params, -1)
    with raises(ValueError, "zero_state: params[0][0].recurrent has shape (3, 6)"):
        jaxrnn.zero_state(jaxrnn.Weights(zeros(2, 6), zeros(3, 6)))
    with raises(TypeError, "explain: fn is of type tuple", "explain(fn, *args)"):
        jaxrnn.explain(LSTM.params)
