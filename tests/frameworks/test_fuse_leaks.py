"""A library's state that is made or changed under `fuse`'s trace gets an error with the fix."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn import fuse

os.environ.setdefault("KERAS_BACKEND", "jax")
KEY, X = jax.random.key(0), np.ones((2, 3), np.float32)


def library(name):
    return pytest.importorskip(name, exc_type=ImportError)


def test_an_attribute_of_any_object():
    class Sampler:
        def run(self, x):
            self.samples = {"a": [x + 1], 0: None}

    for call in (fuse(Sampler().run), lambda x: fuse(Sampler.run)(Sampler(), x)):
        with pytest.raises(ValueError, match=r"fuse: fn stores an array in Sampler\.samples"):
            call(X)
        jax.eval_shape(call, X)  # under a trace, `fuse` changes nothing about it


def test_haiku():
    hk = library("haiku")
    for leak in (
        lambda x: hk.Linear(2)(x),
        lambda x: hk.set_state("last", x + 1),
        lambda x: hk.dropout(hk.next_rng_key(), 0.5, x),
    ):
        model = hk.transform_with_state(fuse(leak))
        with pytest.raises(ValueError, match=r"fuse: fn made Haiku.*transform\(f\).apply"):
            jax.eval_shape(model.init, KEY, X)
    pure = hk.transform(lambda x: fuse(jnp.tanh)(hk.Linear(2)(x)))
    assert jax.eval_shape(pure.init, KEY, X)["linear"]["w"].shape == (3, 2)


def test_linen():
    nn = library("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, wrap, train):
            return wrap(lambda x: nn.BatchNorm(not train)(x))(x)

    variables = Model().init(KEY, X, lambda fn: fn, True)
    with pytest.raises(ValueError, match=r"fuse: fn made or changed .*Linen.*fuse\(model.apply\)"):
        Model().init(KEY, X, fuse, False)
    with pytest.raises(ValueError, match="Linen"):
        Model().apply(variables, X, fuse, True, mutable="batch_stats")
    assert Model().apply(variables, X, fuse, False, mutable="batch_stats")[0].shape == X.shape


def test_nnx():
    nnx = library("flax.nnx")
    rngs = nnx.Rngs(0)
    for model in (nnx.BatchNorm(3, rngs=rngs), nnx.RNN(nnx.SimpleCell(3, 2, rngs=rngs))):
        with pytest.raises(ValueError, match=r"fuse: .*NNX object.*fuse\(fn\)\(model, x\)"):
            fuse(lambda x, model=model: model(x))(X)


def test_keras():
    keras = library("keras")
    norm, dense = keras.layers.BatchNormalization(), keras.layers.Dense(2)
    norm.build(X.shape)
    leak = r"fuse: fn made or changed a Keras.*stateless_call"
    for fn in (
        lambda x: norm(x, training=True),
        lambda x: dense(x),
        lambda x: norm.add_loss(x.sum()),
    ):
        with pytest.raises(ValueError, match=leak):
            fuse(fn)(X)
    with keras.StatelessScope(), pytest.raises(ValueError, match=leak):  # as within `fit`
        fuse(lambda x: norm(x, training=True))(X)
    # Neither layer is spoilt, and one that changes nothing may be closed over.
    assert not norm.moving_mean.numpy().any()
    np.testing.assert_allclose(fuse(lambda x: dense(norm(x)))(X), dense(norm(X)), 1e-5)


def test_numpyro():
    numpyro = library("numpyro")
    util = library("numpyro.infer.util")

    def model():
        return numpyro.sample("z", numpyro.distributions.Normal(jnp.zeros(()), 1))

    with pytest.raises(ValueError, match=r"fuse: fn has NumPyro sites.*fuse\(log_density\)"):
        util.log_density(fuse(model), (), {}, {"z": 1.0})
    with pytest.raises(ValueError, match="NumPyro"):
        numpyro.handlers.seed(fuse(model), 0)()
    density, _ = fuse(util.log_density)(model, (), {}, {"z": 1.0})
    assert density == pytest.approx(-0.5 - np.log(2 * np.pi) / 2)


def test_a_distribution_of_distrax_does_not_leak():
    distrax = library("distrax")

    def policy(x):
        return distrax.MultivariateNormalDiag(2 * x, jnp.exp(x))

    def slope(policy):
        return jax.jit(jax.grad(lambda x: policy(x).log_prob(X).sum()))(X)

    np.testing.assert_allclose(slope(fuse(policy)), slope(policy), 1e-6)
