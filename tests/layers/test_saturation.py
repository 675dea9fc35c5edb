"""Gates far out in their tails, where a slope formed as 1 - y would be all rounding."""

import pytest
from helpers import make_problem, set_weights


@pytest.mark.parametrize(("layer", "bias"), [("rnn", -5), ("rnn", 7), ("lstm", 7), ("gru", -7)])
def test_gradients_keep_their_digits(layer, bias, implementation):
    problem = make_problem(layer, hidden=33, steps=4, inputs=2)
    set_weights(problem, bias=lambda b: 0 * b + bias, recurrent_bias=lambda b: 0 * b).check(implementation)
