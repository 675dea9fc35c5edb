"""`mask`, `reset_state` and `return_all_states`. test_properties.py mixes them with the rest."""

import jax
import numpy as np
import pytest
from helpers import assert_close, assert_same_bits, make_problem
from oracle import oracle

import jaxrnn

# In front, holes, all, none, and behind. Resets fall on masked, first and later steps.
MASK, RESETS = (
    np.array([list(row) for row in rows.split()]) == "1"
    for rows in (
        "0001111 1010011 1111111 0000000 1101000",
        "0101010 1110010 1001001 1111111 0011101",
    )
)
HARD = {"batch": 5, "steps": 7, "mask": MASK, "resets": RESETS, "reset_state": True}


@pytest.mark.parametrize("reverse", [False, True])
def test_the_oracle_deletes_masked_steps(reverse):
    problem = make_problem(**HARD | {"reset_state": False}, reverse=reverse)
    (y, final), _ = problem.expected()
    (_, every), _ = oracle(
        "lstm", problem.params, problem.x, problem.state,
        mask=MASK, resets=RESETS, reverse=reverse, return_all_states=True,
    )  # fmt: skip
    assert not y[~MASK].any()
    np.testing.assert_array_equal(every[0][0][MASK], y[MASK])
    np.testing.assert_array_equal(every[1][:, :, 0 if reverse else -1], final[1])
    for b, kept in enumerate(MASK):
        start, resets = [part[:, b] for part in problem.state], RESETS[b, kept]
        row, _ = oracle(
            "lstm", problem.params, problem.x[b, kept], start, resets=resets, reverse=reverse
        )
        assert_close((y[b, kept], [part[:, b] for part in final]), row, 1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"return_all_states": True, "peephole": True},
        {"return_all_states": True, "proj_size": 9},
        {"proj_size": 9, "chunk_size": 1},
        {"proj_size": 9, "chunk_size": 1, "reset_state": False, "return_all_states": True},
        {"layer": "gru", "state": False},
    ],
    ids=lambda options: " ".join(options),
)
def test_nan_at_masked_steps_reaches_nothing(options):
    problem = make_problem(**HARD | options, directions=2)
    expected = problem.expected()
    problem.x[~MASK] = problem.cotangents[0][~MASK] = np.nan
    actual = problem.run()
    assert_close(actual, expected, problem.bound)
    assert not np.asarray(actual[0][0])[~MASK].any()
    assert not np.asarray(actual[1][1])[~MASK].any()


def test_a_row_with_no_steps_keeps_its_state_to_the_bit():
    problem = make_problem(batch=5, steps=7, mask=MASK, real="bfloat16")
    problem.state.h[:, 3] = np.nan
    (_, final), (d_params, *_) = problem.run()
    assert_same_bits([part[:, 3] for part in final], [part[:, 3] for part in problem.state])
    assert all(np.isfinite(np.float32(d)).all() for d in jax.tree.leaves(d_params))


def test_one_reset_state_for_every_row():
    problem = make_problem("gru", **HARD)
    one = problem.reset_state[:, :1]
    results, (*others, d_reset) = problem.replace(reset_state=np.repeat(one, 5, 1)).expected()
    expected = results, (*others, d_reset.sum(1, keepdims=True))
    assert_close(problem.replace(reset_state=one).run(), expected, problem.bound)


def test_all_states_come_in_the_container_and_types_of_state():
    problem = make_problem(layers=2, proj_size=9, time_major=True)
    state = [problem.state.h.astype("bfloat16"), problem.state.c]
    layer = jaxrnn.Layer(jaxrnn.lstm, problem.params, time_major=True, return_all_states=True)
    _, every = jax.eval_shape(layer, problem.x, state)
    assert isinstance(every, list)
    assert [(a.shape, a.dtype) for a in every] == [
        ((2, 5, 3, 9), "bfloat16"),
        ((2, 5, 3, 24), "f4"),
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": np.ones((3, 5))}, TypeError, r"mask has dtype float64.*mask.astype\(bool\)"),
        ({"mask": np.ones((5, 3), bool)}, ValueError, r"mask has shape \(5, 3\).*needs \(3, 5\)"),
        ({"reset_state": np.zeros((1, 3, 24))}, TypeError, r"reset_state is .* a pair \(h, c\)"),
        (
            {"reset_state": [np.zeros((3, 24))] * 2},
            ValueError,
            r"reset_state.h has shape \(3, 24\)",
        ),
        ({"return_all_states": 1}, TypeError, "return_all_states is 1, but must be True or False"),
        ({"chunk_size": 0}, ValueError, "chunk_size is 0, but must be at least 1"),
        ({"chunk_size": 2.0}, TypeError, "chunk_size is 2.0, but must be an integer"),
    ],
)
def test_a_wrong_option_is_named(options, error, message):
    problem = make_problem()
    with pytest.raises(error, match=f"^lstm: {message}"):
        jaxrnn.lstm(problem.params, problem.x, **options)
