"""A projected LSTM takes a plain loop where joining its two matrices would cost more."""

import jax
import numpy as np
import pytest
from helpers import FORWARD, assert_close, kernels_in, make_problem, run_with

import jaxrnn
from jaxrnn._layers import projected


def shapes(steps, hidden, narrow):
    params = jax.eval_shape(
        lambda: jaxrnn.init_lstm(jax.random.key(0), 8, hidden, proj_size=narrow)
    )
    return params, jax.ShapeDtypeStruct((1, steps, 8), np.float32)


@pytest.mark.parametrize("steps", [1, 8])
def test_a_few_steps_of_a_wide_layer_never_form_the_joined_matrix(steps):
    def layer(implementation):
        return lambda params, x: jaxrnn.lstm(params, x, implementation=implementation)[0].sum()

    arguments = shapes(steps, 2048, 256)
    for implementation in (None, "xla"):
        assert "2048x8192" not in jax.jit(layer(implementation)).lower(*arguments).as_text()
    report = jaxrnn.explain(jax.grad(layer(None)), *arguments)
    assert [r.op for r in report] == ["lstm_forward", "lstm_backward"]
    assert all(r.implementation == "xla" and "in turn cost less" in r.reason for r in report)
    assert kernels_in(layer("native"), *arguments) == {FORWARD}


def test_a_long_loop_of_a_small_layer_keeps_the_kernels():
    assert kernels_in(jaxrnn.lstm, *shapes(200, 32, 16)) == {FORWARD}


@pytest.fixture
def plain(monkeypatch):
    """Small layers take the plain loop too. No other test may meet these sizes, which jit keeps."""
    monkeypatch.setattr(projected, "_is_plain_faster", lambda *_: True)
    return {"hidden": 22, "proj_size": 7}


@pytest.mark.parametrize(
    "options",
    [
        {"directions": 2, "resets": True, "peephole": True, "cell_clip": 0.7},
        {"real": "bfloat16", "time_major": True, "reverse": True, "state": False},
    ],
    ids=["both ways", "bfloat16"],
)
def test_the_plain_loop_is_right(plain, options):
    problem = make_problem(**plain, **options, lengths=[5, 0, 2])
    both = problem.with_gradients(None)
    actual = run_with([], both, *problem.arguments, problem.cotangents)
    assert_close(actual, problem.expected(), problem.bound)


def test_a_state_that_no_step_reads_reaches_no_gradient(plain):
    problem = make_problem(**plain, lengths=[5, 0, 2])
    expected = problem.expected()[1]
    for part in problem.state:
        part[:, 1] = np.nan
    _, gradients = run_with(
        [], problem.with_gradients(None), *problem.arguments, problem.cotangents
    )
    assert_close(gradients, expected, problem.bound)


def test_the_plain_loop_maps_over_weights(plain):
    problems = [make_problem(**plain, seed=seed) for seed in (0, 1)]
    stacked = jax.tree.map(lambda *a: np.stack(a), *(p.arguments for p in problems))
    expected = jax.tree.map(lambda *a: np.stack(a), *(p.expected()[0] for p in problems))
    actual = run_with([], jax.vmap(problems[0].function(None)), *stacked)
    assert_close(actual, expected, problems[0].bound)
