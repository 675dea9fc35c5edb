"""`fuse` of a method of a Linen module."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from fused import H, elman, problem
from helpers import assert_close

import jaxrnn

native = functools.partial(jaxrnn.fuse, implementation="native")


def body(self, x, *, train):
    """It has parameters, statistics, a random stream and a sown value."""
    x = nn.Dropout(0.5, deterministic=not train)(nn.BatchNorm(not train)(x))
    w = self.param("w", nn.initializers.normal(), (x.shape[-1], H))
    y = elman(w, jnp.eye(H), jnp.zeros((x.shape[1], H)), x)[1]
    self.sow("intermediates", "last", y[-1])
    return y


def copy(function):
    """`nn.compact` marks the very function that it is given."""
    return lambda self, x, *, train: function(self, x, train=train)


@functools.cache
def history(decorate):
    inner = type("Inner", (nn.Module,), {"__call__": decorate(copy(body))})

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = inner()
            return layer(x, train=True) + layer(-x, train=True)

    def run(x):
        variables = Model().init(jax.random.key(0), x)
        options = {"rngs": jax.random.key(1), "mutable": True, "capture_intermediates": True}
        return variables, Model().apply(variables, x, **options)

    return jax.jit(run)(problem()[3]), jaxrnn.explain(run, problem()[3])


@pytest.mark.parametrize(
    "decorate", [lambda f: native(nn.compact(f)), lambda f: nn.compact(native(f))]
)
def test_a_decorated_method_has_the_same_variables_and_draws(decorate):
    (actual, records), (expected, _) = history(decorate), history(nn.compact)
    assert {record.implementation for record in records} == {"native"}
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_close(actual, expected, 1e-5)


def test_a_bound_method_is_lifted_too():
    class Model(nn.Module):
        def setup(self):
            self.rnn = nn.RNN(nn.SimpleCell(H))

        def encode(self, x):
            return self.rnn(x)

        def __call__(self, x):
            return native(self.encode)(x)

    def run(x):
        return Model().apply(Model().init(jax.random.key(0), x), x)

    assert [record.implementation for record in jaxrnn.explain(run, problem()[3])] == ["native"]
