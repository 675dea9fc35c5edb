"""`fuse` on NNX's modules."""

import functools

import jax.numpy as jnp
import pytest
from flax import nnx
from fused import H, I, as_written, check, elman, problem
from helpers import assert_close

import jaxrnn

native = functools.partial(jaxrnn.fuse, implementation="native")


def test_an_nnx_lstm_is_fused():
    module = nnx.RNN(nnx.LSTMCell(I, H, rngs=nnx.Rngs(0)))
    graph, params, rest = nnx.split(module, nnx.Param, ...)
    model = lambda p, x: nnx.merge(graph, p, rest, copy=True)(x), params, problem()[3]
    check(*model, expected=as_written(*model))


@pytest.mark.parametrize("given_as", ["argument", "module", "method"])
def test_nnx_objects_keep_their_updates(given_as):
    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.weights = nnx.List(map(nnx.Param, map(jnp.asarray, problem()[:3])))
            self.dropout, self.norm = nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(I, rngs=rngs)

        def __call__(self, x):
            last, _ = elman(*(w[...] for w in self.weights), self.dropout(self.norm(x)))
            self.last = nnx.Intermediate(last)
            return last.sum()

    def history(wrap):
        def call(model, x):
            if given_as == "argument":
                return wrap(lambda model, x: model(x))(model, x)
            return wrap(model if given_as == "module" else model.__call__)(x)

        model, x = Model(), problem()[3]
        twice = nnx.jit(lambda model: (call(model, x), nnx.grad(call)(model, x)))(model)
        assert model.dropout.rngs.count[...] == 2
        return twice, nnx.state(model, (nnx.BatchStat, nnx.Intermediate))

    assert_close(history(native), history(lambda fn: fn), 1e-5)
