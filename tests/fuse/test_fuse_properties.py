"""Random loops against themselves unfused, in float64. `--loops` sets how many."""

import jax
import numpy as np
from bodies import draw_body
from fused import with_gradients
from helpers import BACKWARD, FORWARD, kernels

import jaxrnn


def test_a_random_loop_is_right_and_fused_if_in_scope(loop_seed, x64):
    body = draw_body(loop_seed)
    print(body.description)
    try:
        fused = jax.jit(with_gradients(jaxrnn.fuse(body.function, implementation="native")))
        program = fused.lower(*body.arguments).compile()
        assert set(kernels(program)) == {FORWARD, BACKWARD}
    except ValueError as error:
        if body.in_scope or "cannot take the loop" not in str(error):
            raise
        program = jax.jit(with_gradients(jaxrnn.fuse(body.function)))
    actual = program(*body.arguments)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(with_gradients(body.function))(*body.arguments)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(a) == jax.typeof(e)
        np.testing.assert_allclose(a, e, rtol=1e-11, atol=1e-12)
