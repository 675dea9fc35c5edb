"""The gradients of W and R, which XLA would make one product."""

import jax
import jax.numpy as jnp
import pytest
from helpers import make_problem

import jaxrnn
from jaxrnn._recurrence import products


def lowered(dtype, positions, hidden):
    params = jax.eval_shape(
        lambda: jaxrnn.init_lstm(jax.random.key(0), hidden, hidden, dtype=dtype)
    )
    x = jax.ShapeDtypeStruct((16, positions // 16, hidden), dtype)

    def loss(params, x):
        return jnp.sum(jaxrnn.lstm(params, x)[0].astype(jnp.float32) ** 2)

    return jax.jit(jax.grad(loss)).lower(params, x)


@pytest.mark.parametrize(
    ("positions", "hidden", "apart"), [(2048, 512, True), (1024, 512, False), (2048, 256, False)]
)
def test_only_a_large_layer_keeps_them_apart(positions, hidden, apart):
    assert ("optimization_barrier" in lowered("bfloat16", positions, hidden).as_text()) == apart


@pytest.mark.gpu
def test_a_large_layer_does_not_copy_x_and_h_together():
    assert "concatenate" not in lowered("bfloat16", 2048, 512).compile().as_text()


def test_kept_apart_they_are_right(monkeypatch):
    monkeypatch.setattr(products, "_DEEP", 1)
    monkeypatch.setattr(products, "_MANY_POSITIONS", 1)
    problem = make_problem(real="bfloat16", hidden=19, batch=3, steps=5)
    gradients, operands = problem.with_gradients(), (*problem.arguments, problem.cotangents)
    assert "optimization_barrier" in str(jax.make_jaxpr(gradients)(*operands))
    problem.check()
