"""`fuse` of a Keras layer."""

import os

import pytest

import jaxrnn

os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")


def test_a_layer_is_refused_with_the_fix():
    with pytest.raises(TypeError, match=r"Keras LSTM.*fuse\(layer.stateless_call\)"):
        jaxrnn.fuse(keras.layers.LSTM(4))
