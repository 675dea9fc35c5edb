"""Gates far out in their tails, where a slope formed as 1 - y would be all rounding."""

import pytest
from helpers import assert_close, make_problem, set_weights


@pytest.mark.parametrize(("layer", "bias"), [("rnn", -5), ("rnn", 7), ("lstm", 7), ("gru", -7)])
def test_gradients_keep_their_digits(layer, bias, implementation):
    problem = make_problem(layer, hidden=33, steps=4, inputs=2)
    set_weights(problem, bias=lambda b: 0 * b + bias, recurrent_bias=lambda b: 0 * b).check(
        implementation
    )


@pytest.mark.parametrize("hidden", [33, 200])
@pytest.mark.parametrize(("weight", "precision"), [(1e6, None), (1e12, "highest")])
def test_one_huge_weight_leaves_the_others_their_digits(hidden, weight, precision):
    """On either side of the limit in docs/numerics.md."""

    def with_outlier(recurrent):
        recurrent = recurrent.copy()
        recurrent[1, 2] = weight
        return recurrent

    problem = make_problem(hidden=hidden, steps=20, precision=precision)
    problem = set_weights(problem, recurrent=with_outlier)
    assert_close(problem.infer(), problem.expected()[0], problem.bound)
