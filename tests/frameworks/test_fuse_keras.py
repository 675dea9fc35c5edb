"""`fuse` in Keras."""

import os

import numpy as np
import pytest
from fused import H, problem
from helpers import assert_close

import jaxrnn

os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")


def test_a_layer_is_refused_with_the_fix():
    with pytest.raises(TypeError, match=r"Keras LSTM.*fuse\(layer.stateless_call\)"):
        jaxrnn.fuse(keras.layers.LSTM(4))
    with pytest.raises(TypeError, match=r"Keras's fit.*fuse\(model.stateless_call\)"):
        jaxrnn.fuse(keras.Sequential().fit)


@pytest.mark.filterwarnings("ignore:.*input with a mask attached")  # though the layer obeys it
def test_a_padding_mask_passes_in_and_out():
    embed, rnn = keras.layers.Embedding(3, 2, mask_zero=True), keras.layers.SimpleRNN(H)
    tokens = np.array([[1, 2, 0, 0], [2, 2, 1, 0]])
    expected = rnn(embed(tokens))
    assert not np.allclose(expected, rnn(embed(tokens) + 0))
    embedded = jaxrnn.fuse(lambda tokens: embed(tokens))(tokens)
    assert_close(jaxrnn.fuse(lambda x: rnn(x), implementation="native")(embedded), expected, 1e-5)


def test_fit_runs_the_fused_stateless_call_and_the_model_is_saved(tmp_path):
    x, traced = problem()[3], []

    def fitted(wrap):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.SimpleRNN(H, dropout=0.5)])
        model.stateless_call = wrap(model.stateless_call)
        model.compile("sgd", "mse")
        model.fit(x, np.ones((len(x), H)), shuffle=False, verbose=0)
        return model

    def native(fn):
        fused = jaxrnn.fuse(fn, implementation="native")  # raises unless it takes the loop
        return lambda *args, **kwargs: traced.append(kwargs["training"]) or fused(*args, **kwargs)

    fitted(native).save(tmp_path / "model.keras")
    assert True in traced
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.get_weights(), fitted(lambda fn: fn).get_weights(), 1e-5)
