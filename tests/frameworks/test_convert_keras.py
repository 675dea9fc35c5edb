"""`from_keras` against Keras 3."""

import os

import jax
import numpy as np
import pytest
from agreement import assert_agree, normal

from jaxrnn.convert import from_keras

os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")
layers = keras.layers

X = normal(3, 5, 7)
# Real initialisers are slow to compile, and `built` replaces their values.
ZEROS = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
ALL = {"return_sequences": True, "return_state": True}


def make(kind, units=4, **options):
    return kind(units, **ALL, **ZEROS, **options)


def built(layer):
    layer.build(X.shape)
    layer.set_weights([normal(*w.shape, seed=n) / 3 for n, w in enumerate(layer.weights)])
    return layer


CASES = {
    "LSTM": lambda: make(layers.LSTM, dropout=0.5, recurrent_dropout=0.5),
    "no_bias": lambda: make(layers.GRU, use_bias=False),
    "GRU": lambda: make(layers.GRU),
    "reset_before": lambda: make(layers.GRU, reset_after=False),
    "relu": lambda: make(layers.SimpleRNN, activation="relu"),
    "go_backwards": lambda: make(layers.SimpleRNN, go_backwards=True),
    "RNN": lambda: layers.RNN(layers.LSTMCell(4, **ZEROS), **ALL),
    "concat": lambda: layers.Bidirectional(make(layers.SimpleRNN)),
    "sum": lambda: layers.Bidirectional(make(layers.GRU), merge_mode="sum"),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_keras(case):
    layer = built(CASES[case]())
    expected, *states = jax.jit(layer)(X)
    y, state = from_keras(layer)(X)
    assert_agree(y[:, ::-1] if case == "go_backwards" else y, expected)
    assert_agree(np.concatenate(jax.tree.leaves(state)), np.stack(states))


def test_a_mixed_precision_policy_is_kept():
    layer = built(make(layers.SimpleRNN, dtype="mixed_bfloat16"))
    y, expected = from_keras(layer)(X)[0], jax.jit(layer)(X)[0]
    assert y.dtype == expected.dtype == "bfloat16"
    assert_agree(y, expected, 2e-2)  # Both sides round to 16 bits.


def tanh(x):
    return 2 * keras.activations.tanh(x)


class LSTM(layers.LSTM):
    pass


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: make(layers.LSTM, recurrent_activation="hard_sigmoid"), "=hard_sigmoid"),
        (lambda: make(layers.GRU, activation="relu"), "activation=relu"),
        (lambda: make(layers.SimpleRNN, activation=tanh), "only Keras's tanh or relu"),
        (lambda: make(LSTM), "needs exactly a Keras LSTM"),
        (lambda: layers.RNN([layers.GRUCell(4, **ZEROS)]), "StackedRNNCells"),
        (lambda: layers.Bidirectional(make(layers.GRU), merge_mode="mul"), "merge_mode='mul'"),
        (lambda: layers.Bidirectional(make(layers.GRU, go_backwards=True)), "go_backwards=True"),
        (
            lambda: layers.Bidirectional(
                make(layers.GRU), backward_layer=make(layers.LSTM, go_backwards=True)
            ),
            "backward_layer of another type",
        ),
    ],
)
def test_refuses_by_name(layer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_keras(built(layer()))


def test_an_unbuilt_layer():
    with pytest.raises(ValueError, match="layer 'encoder' has no weights yet"):
        from_keras(layers.LSTM(4, name="encoder"))
