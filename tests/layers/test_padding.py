"""The padding of x is cleared on the way in, and its gradient needs no such pass."""

import re

import jax
import numpy as np
from helpers import assert_close, make_problem

import jaxrnn


def test_only_a_mask_costs_the_gradient_a_pass():
    def selects(mask):
        problem = make_problem(lengths=True, mask=mask)
        traced = jax.jit(problem.with_gradients()).trace(*problem.arguments, problem.cotangents)
        return len(re.findall(r"f32\[3,5,7\]\S* select\(", traced.lower().compile().as_text()))

    unmasked = selects(None)
    assert selects(True) - 1 == unmasked > 0
    if jax.default_backend() == "cpu":  # On a GPU, XLA may clear x once for each of its readers.
        assert unmasked == 1


def test_nan_in_the_padding_of_a_tangent_reaches_no_second_derivative():
    problem = make_problem("rnn", lengths=[5, 2, 0], state=False)

    @jax.jit
    def curvature(x):
        def loss(params, x):
            return jaxrnn.rnn(params, x, lengths=problem.lengths, implementation="native")[0].sum()

        return jax.jvp(lambda x: jax.grad(loss, (0, 1))(problem.params, x), (x,), (x,))

    padding = np.arange(5)[:, None] >= problem.lengths[:, None, None]
    spoilt = curvature(np.where(padding, np.float32("nan"), problem.x))
    assert_close(spoilt, curvature(problem.x), 0)
    assert not any(np.where(padding, dx, 0).any() for _, dx in spoilt)
