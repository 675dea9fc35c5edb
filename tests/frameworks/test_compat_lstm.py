"""`jaxrnn.compat.lstm` against `jax.experimental.rnn`."""

import inspect

import jax
import numpy as np
import pytest
from agreement import assert_agree, normal
from helpers import FORWARD, kernels_in

from jaxrnn import compat

experimental = pytest.importorskip("jax.experimental.rnn")

BATCH, STEPS, INPUTS, HIDDEN, LAYERS = 3, 5, 6, 8, 2
LENGTHS = np.array([5, 2, 4], np.int32)
each_direction = pytest.mark.parametrize("bidirectional", [False, True])


def arguments(bidirectional):
    size = experimental.get_num_params_in_lstm(INPUTS, HIDDEN, LAYERS, bidirectional)
    h, c = normal(2, LAYERS * (1 + bidirectional), BATCH, HIDDEN, seed=1)
    return normal(BATCH, STEPS, INPUTS), h, c, normal(size, seed=2) / 5


def with_gradients(lstm, bidirectional, lengths=LENGTHS):
    def function(*arrays):
        return lstm(*arrays, lengths, INPUTS, HIDDEN, LAYERS, 0.0, bidirectional)

    @jax.jit
    def both(*arrays):
        results, pull_back = jax.vjp(function, *arrays)
        return results, pull_back(tuple(normal(*a.shape, seed=3, dtype=a.dtype) for a in results))

    dtype = jax.dtypes.canonicalize_dtype(float)
    return both(*(array.astype(dtype) for array in arguments(bidirectional)))


def reference(x, h, c, weights, lengths, inputs, hidden, layers, dropout, bidirectional):
    unpacked = experimental.unpack_lstm_weights(weights, inputs, hidden, layers, bidirectional)
    sizes = (inputs, hidden, layers, dropout, bidirectional)
    return experimental.lstm_ref(x, h, c, *unpacked, lengths, *sizes)


@each_direction
def test_matches_the_reference_in_float64(bidirectional):
    with jax.enable_x64(True):
        expected = with_gradients(reference, bidirectional)
    assert_agree(with_gradients(compat.lstm, bidirectional), expected)


@each_direction
def test_lstm_ref(bidirectional):
    x, h, c, weights = arguments(bidirectional)
    unpacked = experimental.unpack_lstm_weights(weights, INPUTS, HIDDEN, LAYERS, bidirectional)

    def call(module, unpacked=unpacked, dropout=0.0, hidden=HIDDEN):
        sizes = (INPUTS, hidden, LAYERS, dropout, bidirectional)
        return module.lstm_ref(x, h, c, *unpacked, LENGTHS, *sizes)

    assert_agree(call(compat), jax.jit(call, static_argnums=0)(experimental))
    assert not kernels_in(lambda unpacked: call(compat, unpacked), unpacked)
    with pytest.raises(NotImplementedError, match=r"dropout is 0\.5"):
        call(compat, dropout=0.5)
    with pytest.raises(ValueError, match=r"W_ih has the shapes \{0: \(32, 6\).* need \{0: \(36, 6"):
        call(compat, hidden=9)


@pytest.mark.gpu
@each_direction
def test_matches_cudnn(bidirectional):
    if "cuda" not in jax.devices()[0].client.platform_version.lower():
        pytest.skip("needs cuDNN")
    expected = with_gradients(experimental.lstm, bidirectional)
    assert_agree(with_gradients(compat.lstm, bidirectional), expected)


def test_runs_on_the_kernels():
    def run(*arrays):
        return compat.lstm(
            *arrays, LENGTHS, INPUTS, HIDDEN, LAYERS, False, False, implementation="native"
        )

    assert kernels_in(run, *arguments(False)) == {FORWARD}


@each_direction
@pytest.mark.parametrize("name", ["init_lstm_weight", "unpack_lstm_weights", "swap_lstm_gates"])
def test_weight_helpers_give_the_same_bits(name, bidirectional):
    first = jax.random.key(0) if name == "init_lstm_weight" else arguments(bidirectional)[-1]
    ours, theirs = (
        jax.jit(getattr(module, name), static_argnums=(1, 2, 3, 4))(
            first, INPUTS, HIDDEN, LAYERS, bidirectional
        )
        for module in (compat, experimental)
    )
    assert_agree(ours, theirs, 0)


@pytest.mark.parametrize("name", [name for name in compat.__all__ if "lstm" in name])
def test_signatures_match(name):
    def positional(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    assert positional(compat) == positional(experimental)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"weights has shape \(1088,\), .* need \(2688,\)"):
        compat.lstm(*arguments(False), LENGTHS, INPUTS, HIDDEN, LAYERS, 0.0, True)
    with pytest.raises(ValueError, match=r"dropout is 0\.5, but key is None"):
        compat.lstm(*arguments(False), LENGTHS, INPUTS, HIDDEN, LAYERS, 0.5, False)
