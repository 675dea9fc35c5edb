"""Cells whose products must keep the whole range of float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from answers import loop, normal
from fused import check
from jax import lax

import jaxrnn
from jaxrnn._core import jaxprs
from jaxrnn._dense import passes


@pytest.fixture(autouse=True)
def exact():
    """In place of the folder's own, which asks for true float32."""


def runs_in_true_float32(fn, *args):
    closed = jax.make_jaxpr(jaxrnn.fuse(fn, implementation="native"))(*args)
    equations = (eqn for top in closed.eqns for eqn in jaxprs.nested(top))
    (eqn,) = (eqn for eqn in equations if eqn.primitive is passes.forward.primitive)
    return eqn.params["call"].settings.exact


def normalised(v):
    return v / v.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("step", "needs_the_range"),
    [
        (lambda h, x, r: normalised((h @ r) * jnp.exp(x)), True),
        (lambda h, x, r: normalised(h * jnp.exp(x)) @ r, True),
        (lambda h, x, r: jnp.tanh(h + x) @ r, False),
        (lambda h, x, r: (h @ r + h @ r.T / 2) * x, True),
        (lambda h, x, r: jnp.log(jnp.exp(h) @ r + 1e-30) + x, True),
        (lambda h, x, r: jnp.tanh(h @ r + x), False),
        (lambda h, x, r: jnp.tanh((z := h @ r) / jnp.linalg.norm(z, axis=1)[:, None] + x), False),
        (lambda h, x, r: jnp.tanh(x + jax.nn.sigmoid(x) * (h @ r)), False),
        (lambda h, x, r: jnp.tanh(jax.nn.standardize(h @ r) + x), False),
        (lambda h, x, r: jnp.tanh((h @ r) * r[0] / 8 + x), False),
        (lambda h, x, r: jnp.tanh(h @ r[:, :8] @ r[:8] + x), False),
    ],
)
def test_only_a_product_whose_small_results_grow_again_runs_in_true_float32(step, needs_the_range):
    assert runs_in_true_float32(*loop(step, dtype="float32")) == needs_the_range


def test_a_left_to_right_hidden_markov_model():
    steps, rows, states = 120, 5, 40

    def fn(moves, evidence):
        def step(p, x):
            return (normalised((p @ moves) * jnp.exp(x)),) * 2

        start = jnp.zeros((rows, states), moves.dtype).at[:, 0].set(1)
        return jnp.log(lax.scan(step, start, evidence)[1][-20:, :, 20:])

    moves = (0.7 * np.eye(states) + 0.3 * np.eye(states, k=1)).astype("f4")
    evidence = normal(steps, rows, states, dtype="f4") / 2
    check(lambda x: fn(jnp.asarray(moves, x.dtype), x), evidence, bound=1e-4)
