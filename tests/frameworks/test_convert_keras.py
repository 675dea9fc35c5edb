"""`from_keras` against Keras 3."""

import os
import re

import jax
import numpy as np
import pytest
from agreement import assert_agree, normal
from helpers import FORWARD, assert_same_bits, kernels_in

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


@keras.saving.register_keras_serializable("tests")
class Encoder(layers.GRU):
    def __init__(self, **options):
        super().__init__(4, **ALL | ZEROS | options)

    def get_config(self):
        return {"go_backwards": self.go_backwards}


class TiedCell(layers.SimpleRNNCell):
    """It has more weights than Keras's, and other ones in their place."""

    def build(self, shape):
        super().build(shape)
        self.kernel = self.add_weight(self.kernel.shape, "zeros")


CASES = {
    "subclass": Encoder,
    "subclass_in_Bidirectional": lambda: layers.Bidirectional(Encoder()),
    "cell_subclass": lambda: layers.RNN(TiedCell(4, **ZEROS), **ALL),
    "LSTM": lambda: make(layers.LSTM, dropout=0.5, recurrent_dropout=0.5),
    "no_bias": lambda: make(layers.GRU, use_bias=False),
    "GRU": lambda: make(layers.GRU),
    "reset_before": lambda: make(layers.GRU, reset_after=False),
    "relu": lambda: make(layers.SimpleRNN, activation="relu"),
    "go_backwards": lambda: make(layers.SimpleRNN, go_backwards=True),
    "RNN": lambda: layers.RNN(layers.LSTMCell(4, **ZEROS), **ALL),
    "concat": lambda: layers.Bidirectional(make(layers.SimpleRNN)),
    "sum": lambda: layers.Bidirectional(make(layers.GRU), merge_mode="sum"),
    "mul": lambda: layers.Bidirectional(make(layers.GRU), merge_mode="mul"),
    "ave": lambda: layers.Bidirectional(make(layers.SimpleRNN), merge_mode="ave"),
    "activations": lambda: make(layers.GRU, activation="relu", recurrent_activation="hard_sigmoid"),
    "unlike_directions": lambda: layers.Bidirectional(
        make(layers.SimpleRNN, activation="elu"),
        backward_layer=make(layers.SimpleRNN, activation=None, go_backwards=True),
        merge_mode="mul",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_keras(case):
    layer = built(CASES[case]())
    expected, *states = jax.jit(layer)(X)
    y, state = from_keras(layer)(X)
    assert_agree(y[:, ::-1] if case == "go_backwards" else y, expected)
    assert_agree(np.concatenate(jax.tree.leaves(state)), np.stack(states))


def test_every_elementwise_activation():
    others = {"serialize", "deserialize", "get", "glu", "threshold", "tanh", "relu"}
    names = [n for n in dir(keras.activations) if n not in others and not re.search("^_|max", n)]
    assert len(names) >= 25
    layer, points = built(make(layers.SimpleRNN)), np.linspace(-7, 7, 100, dtype=np.float32)
    pairs = {}
    for name in names:
        layer.cell.activation = keras.activations.get(name)
        pairs[name] = from_keras(layer), layer.cell.activation
        assert kernels_in(pairs[name][0], X) == {FORWARD}, name

    def values(points):
        ours = {name: pair[0]._options["activation"](points) for name, pair in pairs.items()}
        return ours, {name: pair[1](points) for name, pair in pairs.items()}

    assert_agree(*jax.jit(values)(points))


@pytest.mark.parametrize("package", ["tf_keras", "keras"])
def test_keras_2s_hard_sigmoid(package, monkeypatch):
    def hard_sigmoid(x):
        return jax.numpy.clip(0.2 * x + 0.5, 0, 1)

    hard_sigmoid.__module__ = f"{package}.src.activations"
    layer = built(make(layers.LSTM, recurrent_activation=hard_sigmoid))
    expected = jax.jit(layer)(X)[0]
    if package == "keras":
        monkeypatch.setattr(keras, "__version__", "2.15.0")
    assert_agree(from_keras(layer)(X)[0], expected)


def test_no_merge_gives_both_halves_and_the_name_is_kept():
    layer = built(layers.Bidirectional(make(layers.SimpleRNN), merge_mode=None, name="both"))
    converted = from_keras(layer)
    assert converted.name == "both"
    assert_agree(np.split(converted(X)[0], 2, -1), list(jax.jit(layer)(X)[:2]))


def test_under_grad():
    layer = built(make(layers.GRU))

    def loss(weights, x, convert):
        with keras.StatelessScope(list(zip(layer.weights, weights, strict=True))):
            return convert(layer)(x)[0].sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)
    expected = gradient(layer.get_weights(), X, lambda layer: layer)
    assert_agree(gradient(layer.get_weights(), X, from_keras), expected)
    assert_agree(jax.grad(lambda x: from_keras(layer)(x)[0].sum())(X), expected[1])


def test_lengths_are_a_mask_with_padding_at_the_end():
    layer, lengths = built(make(layers.SimpleRNN)), np.array([5, 2, 1])
    mask = np.arange(5) < lengths[:, None]
    expected, state = jax.jit(layer.call)(X, mask=mask)
    y, h = from_keras(layer)(X, lengths=lengths)
    assert_agree((y, h[0]), (expected * mask[..., None], state))
    assert_agree(expected[:, -1], state)  # Keras repeats the last output.


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_front_padded_model_with_hard_sigmoids():
    hard = {"recurrent_activation": "hard_sigmoid", "return_sequences": True, **ZEROS}
    embed = layers.Embedding(9, 7, mask_zero=True, embeddings_initializer="zeros")
    first, second = layers.Bidirectional(layers.GRU(4, **hard)), layers.LSTM(4, **hard)
    inputs = keras.Input((5,), dtype="int32")
    # Not every release of Keras hands the mask on from one recurrent layer to the next.
    model = keras.Model(inputs, second(first(embed(inputs)), mask=keras.ops.not_equal(inputs, 0)))
    model.set_weights([normal(*w.shape, seed=n) for n, w in enumerate(model.weights)])
    tokens = np.array([[0, 0, 3, 1, 8], [2, 0, 0, 5, 0], [0, 0, 0, 0, 0], [4, 7, 1, 1, 6]])
    expected, mask = jax.jit(model)(tokens), tokens != 0
    given = {"mask": mask, "implementation": "native"}
    between, _ = from_keras(first)(embed.get_weights()[0][tokens], **given)
    y, (h, _) = from_keras(second)(between, **given)
    assert_agree(y, expected * mask[..., None])
    assert_agree(h[0], expected[:, -1])
    # At a masked step Keras repeats its last output, which is the state that stands there.
    assert_agree(from_keras(second)(between, **given, return_all_states=True)[1].h[0], expected)


@pytest.mark.parametrize("case", ["GRU", "concat"])
def test_a_time_major_layer_takes_no_batch_until_the_layout_is_given(case):
    original = built(CASES[case]())
    y = np.asarray(original(X)[0])
    for name in ("forward_layer", "backward_layer"):
        getattr(original, name, original).time_major = True  # as Keras 2 stores it
    layer, steps_first = from_keras(original), X.swapaxes(0, 1)
    with pytest.raises(ValueError, match="a Keras layer with time_major=True"):
        layer(steps_first)
    assert_agree(layer(steps_first, time_major=True)[0], y.swapaxes(0, 1))
    assert_agree(from_keras(original, time_major=True)(steps_first)[0], y.swapaxes(0, 1))
    assert_agree(from_keras(original, time_major=False)(X)[0], y)


def test_a_layer_of_tf_keras(monkeypatch):
    """Keras 2 has the same attributes in classes of another package, which needs TensorFlow."""
    layer = built(make(layers.LSTM))
    expected = from_keras(layer)
    for definition in (layers.LSTM, layers.LSTMCell, keras.activations.tanh):
        monkeypatch.setattr(definition, "__module__", f"tf_{definition.__module__}")
    assert_same_bits(from_keras(layer), expected)


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: make(layers.SimpleRNN, stateful=True),
        lambda: layers.Bidirectional(make(layers.LSTM, stateful=True)),
    ],
    ids=["SimpleRNN", "Bidirectional"],
)
def test_a_stateful_layer_carries_on_from_the_state_that_it_holds(make_layer):
    original = built(make_layer())
    assert from_keras(original).state is None
    original(X)
    layer = from_keras(original)
    assert_agree(layer(X)[0], original(X)[0])


def test_a_mixed_precision_policy_is_kept():
    layer = built(make(layers.SimpleRNN, dtype="mixed_bfloat16"))
    y, expected = from_keras(layer)(X)[0], jax.jit(layer)(X)[0]
    assert y.dtype == expected.dtype == "bfloat16"
    assert_agree(y, expected, 2e-2)  # Both sides round to 16 bits.


def tanh(x):
    return 2 * keras.activations.tanh(x)


def overriding(base, method):
    return type("Mine", (base,), {method: lambda self, inputs, states=None: inputs})


def patched(layer):
    layer.call = lambda sequences: sequences
    return layer


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: make(layers.LSTM, recurrent_activation="softmax"), "_activation=softmax"),
        (lambda: make(layers.GRU, activation=keras.ops.gelu), "activation=gelu"),
        (
            lambda: make(layers.SimpleRNN, activation=tanh),
            "only the elementwise functions of keras",
        ),
        (lambda: make(overriding(layers.LSTM, "call")), "Mine that overrides call of Keras's LSTM"),
        (lambda: make(overriding(layers.GRU, "get_initial_state")), "overrides get_initial_state"),
        (lambda: make(overriding(layers.GRU, "__call__")), "overrides __call__"),
        (lambda: layers.RNN(overriding(layers.GRUCell, "call")(4, **ZEROS)), "of Keras's GRUCell"),
        (lambda: overriding(layers.Bidirectional, "call")(make(layers.GRU)), "overrides call"),
        (lambda: patched(make(layers.GRU)), "overrides call"),
        (lambda: layers.Identity(), r"needs a Keras LSTM.* got a keras\..*Identity"),
        (lambda: layers.RNN([layers.GRUCell(4, **ZEROS)]), "StackedRNNCells"),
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
