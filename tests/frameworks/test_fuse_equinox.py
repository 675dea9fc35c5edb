"""`fuse` of an Equinox module, or of another callable pytree, holds the original's weights."""

import functools
import io
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from fused import H, I, elman, problem
from helpers import assert_close

import jaxrnn

native = functools.partial(jaxrnn.fuse, implementation="native")
W, R, START, X = map(jnp.asarray, problem())


class Elman(eqx.Module):
    w: jax.Array
    r: jax.Array
    name: str = eqx.field(static=True, default="elman")

    def __call__(self, x):
        return self.last(x)

    def last(self, x, scale=1):
        return scale * elman(self.w, self.r, START, x)[0]


class Model(eqx.Module):
    rnn: object

    def __call__(self, x):
        return (self.rnn(x) ** 2).sum()


def test_it_is_a_module_with_the_same_checkpoints():
    plain = Elman(W, R)
    fused = native(plain)
    assert isinstance(fused, Elman)
    assert (type(plain), fused.name) == (Elman, "elman")
    assert jax.tree.structure(fused) == jax.tree.structure(native(Elman(-W, -R)))
    for saved, like in ((plain, native(Elman(-W, -R))), (fused, Elman(-W, -R))):
        eqx.tree_serialise_leaves(file := io.BytesIO(), saved)
        loaded = eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), like)
        assert type(loaded) is type(like)
        assert_close(jax.tree.leaves(loaded), [W, R], 0)
    assert eqx.tree_equal(pickle.loads(pickle.dumps(fused)), fused)
    assert_close(jax.jit(fused)(X), plain(X), 1e-5)


FORMS = {
    "module": lambda m: m,
    "filter_jit": eqx.filter_jit,
    "method": lambda m: m.last,
    "__call__": lambda m: m.__call__,
    "partial": lambda m: functools.partial(m.last, scale=1),
    "Partial": lambda m: jax.tree_util.Partial(Elman.last, m),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_is_trained_as_a_submodule(form):
    @eqx.filter_jit
    def step(model):
        return eqx.apply_updates(model, eqx.filter_grad(lambda model: model(X))(model))

    model = Model(native(FORMS[form](Elman(W, R))))
    assert [r.implementation for r in jaxrnn.explain(step, model)] == ["native"] * 2
    trained = eqx.filter(step(model), eqx.is_array)
    assert_close(jax.tree.leaves(trained), jax.tree.leaves(step(Model(Elman(W, R)))), 1e-5)


def test_a_layer_keeps_its_paths_and_attributes():
    layer = jaxrnn.Layer(jaxrnn.gru, jaxrnn.init_gru(jax.random.key(0), I, H), name="first")
    fused = jax.tree.map(jnp.negative, pickle.loads(pickle.dumps(jaxrnn.fuse(layer))))
    layer = jax.tree.map(jnp.negative, layer)
    assert (
        dict(jax.tree.leaves_with_path(fused)).keys()
        == dict(jax.tree.leaves_with_path(layer)).keys()
    )
    assert fused.name == "first"
    assert_close(jax.jit(fused)(X), layer(X), 1e-6)
