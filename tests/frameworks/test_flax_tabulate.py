"""Flax's summary tables of our modules."""

import re

import jax
import numpy as np
import pytest
from flax_apis import HIDDEN, INPUTS, Linen, Nnx, linen, nnx

import jaxrnn

X = np.ones((2, 5, INPUTS), np.float32)
MODULES = {
    "gru": (lambda api: api.module(api.ours.GRU), 108),
    "lstm": (lambda api: api.module(api.ours.LSTM, HIDDEN, 2, bidirectional=True), 672),
    "rnn": (lambda api: api.module(api.ours.SimpleRNN, bias=False), 28),
    "stand_in": (lambda api: api.ours.RNN(api.module(api.flax.LSTMCell)), 128),
    "scanned": (lambda api: api.ours.RNN(api.module(api.flax.SimpleCell, residual=True)), 32),
    "both_ways": (
        lambda api: api.ours.Bidirectional(
            *(api.flax.RNN(api.module(api.flax.LSTMCell)) for _ in range(2))
        ),
        256,
    ),
}
PLAIN = {"console_kwargs": {"force_terminal": False, "width": 200}}


def total(table):
    return int(re.search(r"Total Parameters: (\d+)", table)[1])


@pytest.mark.parametrize("name", MODULES)
def test_nnx(name):
    make, parameters = MODULES[name]
    module = make(Nnx)
    streams = sum(a.size for a in jax.tree.leaves(nnx.state(module, nnx.RngState)))
    assert total(nnx.tabulate(module, X, **PLAIN)) == parameters + streams


@pytest.mark.parametrize("name", ["gru", "lstm", "rnn", "stand_in", "scanned"])
def test_linen(name):
    make, parameters = MODULES[name]
    assert total(linen.tabulate(make(Linen), jax.random.key(0), **PLAIN)(X)) == parameters


def test_a_model_that_reads_the_state_by_name():
    class Classifier(nnx.Module):
        def __init__(self):
            self.lstm = Nnx.module(jaxrnn.nnx.LSTM)

        def __call__(self, x):
            return self.lstm(x)[1].h[-1]

    model = Classifier()
    assert total(nnx.tabulate(model, X, **PLAIN)) == 128
    assert type(jax.eval_shape(model.lstm, X)[1]) is jaxrnn.LSTMState
    assert sorted(model.lstm.layer_0["forward"]) == ["bias", "input", "recurrent"]
