"""A decoder on the kernels with shared weights leaves its chain of keys to a row kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FORWARD, kernels_in
from jax import lax

import jaxrnn


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_decoder_that_splits_its_key_draws_the_same_tokens(make_key):
    def fn(table, r, key):
        def step(carry, _):
            h, token, key = carry
            key, own = jax.random.split(key)
            h = jnp.tanh(table[token] + h @ r)
            token = jax.random.categorical(own, h)
            return (h, token, key), token

        (*_, key), tokens = lax.scan(step, (table[:3], jnp.arange(3), key), length=9)
        return tokens, jax.random.key_data(key)

    args = *np.random.default_rng(0).normal(size=(2, 20, 20)).astype("f4") / 4, make_key(1)
    fused = jaxrnn.fuse(fn, implementation="native")
    assert kernels_in(fused, *args) == {FORWARD, "jaxrnn_rows"}
    jax.tree.map(np.testing.assert_array_equal, jax.jit(fused)(*args), jax.jit(fn)(*args))
