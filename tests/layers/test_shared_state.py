"""A state of one row starts every row of the batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, make_problem, share_state

import jaxrnn


@pytest.mark.parametrize(
    ("names", "options"),
    [
        ("hc", {"layers": 2, "directions": 2, "lengths": [5, 0, 2]}),
        ("h", {"proj_size": 9, "time_major": True, "resets": True}),
        ("c", {"real": "bfloat16"}),
        ("h", {"layer": "gru"}),
        ("h", {"layer": "rnn", "reverse": True}),
    ],
)
def test_the_gradient_is_the_sum_over_the_rows(names, options):
    problem, expected = share_state(make_problem(**options), names)
    assert_close(problem.run(), expected, problem.bound)


def test_a_16_bit_state_keeps_its_type_and_sums_in_float32():
    problem = make_problem("rnn", batch=1000, steps=0, hidden=2, state=False)

    def total(h0):
        _, h = jaxrnn.rnn(problem.params, problem.x, h0)
        assert (h.shape, h.dtype) == ((1, 1000, 2), jnp.bfloat16)
        return h.astype("f4").sum()

    np.testing.assert_array_equal(jax.grad(total)(np.ones((1, 1, 2), jnp.bfloat16)), 1000)


def test_a_layer_with_a_learned_state_takes_any_batch():
    problem, ((y, h), _) = share_state(make_problem("gru"), "h")
    layer = jaxrnn.Layer(jaxrnn.gru, problem.params, state=problem.state)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 7"), "f4")
    checks = [jax.export.DisabledSafetyCheck.custom_call("jaxrnn_forward")]
    exported = jax.export.export(jax.jit(lambda x: layer(x)), disabled_checks=checks)(x)
    for rows in (1, 3):
        assert_close(exported.call(problem.x[:rows]), (y[:rows], h[:, :rows]), problem.bound)
    assert jax.eval_shape(layer, problem.x[:0])[1].shape == (1, 0, 24)
