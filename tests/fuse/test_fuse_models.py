"""Models as people write them, in Flax, Haiku, Equinox, Keras and plain JAX."""

import functools
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused import B, H, I, T, as_written, check, draw

import jaxrnn

KEY = jax.random.key(0)
(X,) = draw((T, B, I))
BATCH_FIRST = X.swapaxes(0, 1)
DONE = np.arange(T * B).reshape(T, B) % 4 == 1


def library(name):
    if name == "keras" and name not in sys.modules:
        os.environ["KERAS_BACKEND"] = "jax"
    return pytest.importorskip(name, exc_type=ImportError)


def filled(shapes):
    """Random parameters, biases too, with no initializer to compile."""
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten(draw(*(leaf.shape for leaf in leaves), seed=3))


def from_linen(module, *inputs, **options):
    variables = filled(jax.eval_shape(functools.partial(module.init, **options), KEY, *inputs))
    return functools.partial(module.apply, **options), variables, *inputs


def from_haiku(make, inputs=X, **options):
    hk = library("haiku")

    @hk.transform
    def model(inputs):
        core = make(hk)
        return hk.dynamic_unroll(core, inputs, core.initial_state(B), **options)

    params = filled(jax.eval_shape(model.init, KEY, inputs))
    return lambda params, inputs: model.apply(params, None, inputs), params, inputs


def from_keras(make, **options):
    layer = make(library("keras").layers)
    layer.build(BATCH_FIRST.shape)
    seeds = [variable.value for variable in layer.non_trainable_variables]
    weights = filled([variable.value for variable in layer.trainable_variables])
    return lambda w, x: layer.stateless_call(w, seeds, x, **options)[0], weights, BATCH_FIRST


def flax_policy():
    nn = library("flax.linen")

    class Memory(nn.Module):
        @nn.compact
        def __call__(self, h, observation, done):
            cell = nn.GRUCell(H)
            fresh = cell.initialize_carry(KEY, observation.shape)
            return cell(jnp.where(done[:, None], fresh, h), observation)

    scanned = nn.scan(Memory, variable_broadcast="params", split_rngs={"params": False})
    return from_linen(scanned(), *draw((B, H)), X, DONE)


def flax_lstm_with_lengths():
    nn = library("flax.linen")
    module = nn.RNN(nn.OptimizedLSTMCell(H), return_carry=True)
    return from_linen(module, BATCH_FIRST, seq_lengths=np.array([T, 1, 4]))


def flax_bidirectional():
    nn = library("flax.linen")
    return from_linen(nn.Bidirectional(nn.RNN(nn.GRUCell(H)), nn.RNN(nn.GRUCell(H))), BATCH_FIRST)


def flax_minimal_gated_unit():
    nn = library("flax.linen")
    return from_linen(nn.RNN(nn.MGUCell(H)), BATCH_FIRST)


def flax_normed_lstm():
    nn = library("flax.linen")

    class Cell(nn.Module):
        @nn.compact
        def __call__(self, state, x):
            gates = nn.Dense(4 * H)(jnp.concatenate([x, state[0]], -1)).reshape(B, 4, H)
            i, f, g, o = jnp.unstack(nn.LayerNorm(feature_axes=(1, 2))(gates), axis=1)
            c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
            h = nn.sigmoid(o) * jnp.tanh(nn.RMSNorm()(c))
            return (h, c), h

    scanned = nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False})
    return from_linen(scanned(), tuple(draw((B, H), (B, H))), X)


def equinox_gru():
    cell = library("equinox").nn.GRUCell(I, H, key=KEY)

    def one_row(cell, xs):
        return jax.lax.scan(lambda h, x: (cell(x, h), h), jnp.zeros(H), xs)

    return jax.vmap(one_row, (None, 0)), cell, BATCH_FIRST


def keras_masked_lstm():
    mask = np.array([[1, 1, 1, 0, 1, 1], [0, 0, 0, 0, 1, 1], [0, 1, 1, 1, 1, 0]], bool)
    return from_keras(lambda layers: layers.LSTM(H, return_sequences=True), mask=mask)


LIBRARY_MODELS = {
    "flax policy": (flax_policy, 1),
    "flax lstm with lengths": (flax_lstm_with_lengths, 1),
    "flax bidirectional": (flax_bidirectional, 2),
    "flax minimal gated unit": (flax_minimal_gated_unit, 1),
    "equinox gru": (equinox_gru, 1),
    "haiku lstm with resets": (
        lambda: from_haiku(lambda hk: hk.ResetCore(hk.LSTM(H)), (X, DONE), reverse=True),
        1,
    ),
    "haiku deep": (
        lambda: from_haiku(lambda hk: hk.DeepRNN([hk.LSTM(H), jnp.sin, hk.LSTM(H)])),
        2,
    ),
    "haiku gru": (lambda: from_haiku(lambda hk: hk.GRU(H)), 1),
    "flax lstm with layer norm": (flax_normed_lstm, 1),
    "keras masked lstm": (keras_masked_lstm, 1),
    "keras recurrent dropout": (
        lambda: from_keras(lambda L: L.LSTM(H, recurrent_dropout=0.3, seed=2), training=True),
        1,
    ),
    "keras gru": (lambda: from_keras(lambda L: L.GRU(H, recurrent_activation="hard_sigmoid")), 1),
}


@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_a_librarys_model_is_fused(name):
    make, loops = LIBRARY_MODELS[name]
    model = make()
    check(*model, loops=loops, expected=as_written(*model))  # their carries are always float32


@jax.custom_vjp
def fire(v):
    return (v > 0).astype(v.dtype)


fire.defvjp(
    lambda v: (fire(v), v), lambda v, g: (g * jax.nn.sigmoid(4 * v) * jax.nn.sigmoid(-4 * v),)
)


def rate_network(w, r, speed, state, x):
    (v,) = state
    v = v + jax.nn.sigmoid(speed) * (jnp.tanh(v) @ r + x @ w - v)
    return (v,), jnp.tanh(v) @ w.T


def spiking_network(w, r, leak, state, x):
    spikes, v = state
    v = jnp.exp(-jax.nn.softplus(leak)) * v - 0.3 * spikes + spikes @ r + 2 * (x @ w)
    return (fire(v - 0.3), v), spikes


def exponential_gates(w, r, bias, state, x):
    h, c, n, m = state
    i, f, z, o = jnp.split(jnp.concatenate([h, x], 1) @ jnp.vstack([r, w]), 4, 1)
    kept = m + jax.nn.log_sigmoid(f + bias)
    top = jnp.maximum(i, kept)
    i, f = jnp.exp(i - top), jnp.exp(kept - top)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    return (jax.nn.sigmoid(o) * c / n, c, n, top), (h, c)


def normed(w, r, bias, state, x):
    (h,) = state
    z, n = jnp.split(jax.nn.standardize(x @ w + h @ r), 2, 1)
    return (h + jax.nn.sigmoid(z + bias) * (jnp.tanh(n) - h),), h


def plain(step, gates, states):
    def model(weights, x):
        zeros = (jnp.zeros((B, H), x.dtype),) * states
        return jax.lax.scan(functools.partial(step, *weights), zeros, x)

    return model, draw((I, gates * H), (H, gates * H), (H,)), X


@pytest.mark.parametrize(
    ("step", "gates", "states"),
    [(rate_network, 1, 1), (spiking_network, 1, 2), (exponential_gates, 4, 4), (normed, 2, 1)],
)
def test_a_cell_with_no_name_is_fused(step, gates, states):
    check(*plain(step, gates, states))


@pytest.mark.parametrize("name", ["flax policy", "haiku lstm with resets", "equinox gru"])
def test_the_inputs_of_all_gates_are_one_product_and_nothing_is_joined_after_it(name):
    fn, *args = LIBRARY_MODELS[name][0]()
    fused = jaxrnn.fuse(fn, implementation="native")
    equations = jax.make_jaxpr(fused)(*args).eqns
    results = [(e.primitive.name, v.aval) for e in equations for v in e.outvars[:1]]
    names = [name for name, aval in results if T in aval.shape and aval.size >= T * B * H]
    assert names.count("dot_general") == 1
    assert not {"concatenate", "add"} & set(names)
    (record,) = jaxrnn.explain(fused, *args)
    assert record.source.startswith(f"{__file__}:")
