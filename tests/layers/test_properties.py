"""Seeded random problems: any cell, options, shape and type meets the accuracy table.

`pytest tests/layers/test_properties.py --draws 1000` looks further than the default.
"""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BACKWARD, FORWARD, assert_close, make_problem, run_with, soft_gate
from kinks import clear_of_kinks

from jaxrnn._runtime import native as _native

CELLS = [
    ("lstm", {}),
    ("gru", {}),
    ("lstm", {"peephole": True}),
    ("rnn", {"activation": "tanh"}),
    ("lstm", {"cell_clip": 0.4}),
    ("rnn", {"activation": "relu"}),
    ("gru", {"reset_after": False}),
]
TYPES = [
    {"real": "float64"},
    {"real": "bfloat16"},
    {"real": "float32", "precision": "highest"},
    {"real": "float16"},
    {"real": "float32"},
    {"real": "float32", "dtype": "bfloat16"},
]


def is_exact(problem):
    return problem.bound <= 1e-5


def rare_options(rng, layer, options):
    def pick(*options):
        return options[rng.integers(len(options))]

    rare = {
        "mask": pick(True, None),
        "reset_state": pick(True, False),
        "return_all_states": pick(True, False, False),
        "chunk_size": pick(None, None, None, 1, 2, 5, 16),
    }
    smooth = (jax.nn.soft_sign, jax.nn.silu, jnp.sin)
    if layer != "rnn":
        several = layer == "lstm"
        rare["activation"] = pick(None, None, pick(*smooth), *[smooth[:2]] * several)
        gates = (soft_gate, jax.nn.sigmoid, soft_gate)
        rare["gate_activation"] = pick(None, None, soft_gate, *[gates] * several)
    elif options["activation"] == "tanh":
        options["activation"] = pick("tanh", pick(*smooth))
    return rare


def draw(seed):
    """Every 42 seeds pair each cell with each type; the rest is random."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    layer, options = CELLS[seed % len(CELLS)]
    options = {**options, **TYPES[seed % len(TYPES)]}
    # The relative error of a handful of rounded numbers is unbounded, since one sum can cancel.
    # So widths of 1 to 3 go with the types whose rounding is far below their bound.
    tiny = (1, 2, 3) if options["real"] == "float64" or "precision" in options else ()
    large = (100, 128, 200, 257, 520) if jax.default_backend() == "gpu" else ()
    directions = pick(1, 2)
    if layer == "lstm":
        options["proj_size"] = pick(None, None, None, pick(*tiny, 19))
    problem = make_problem(
        layer,
        **rare_options(np.random.default_rng([seed, 1]), layer, options),
        batch=pick(None, 0, 1, 2, 3, 7, 9, 17, 33),
        steps=pick(0, 1, 1, 2, 3, 5, 7, 12, 13, 37),
        inputs=pick(*tiny, 17, 32),
        hidden=pick(*tiny, *large, 17, 32, 45, 64),
        layers=pick(1, 1, 1, 2),
        directions=directions,
        state=pick(True, False),
        lengths=pick(True, None),
        resets=pick(True, None),
        bias=pick(True, True, False),
        time_major=pick(True, False),
        reverse=directions == 1 and pick(True, False),
        merge=pick("concat", "sum"),
        seed=seed,
        **options,
    )
    return clear_of_kinks(problem) if rounds_at_a_kink(problem) and can_clear(problem) else problem


def rounds_at_a_kink(problem):
    kinked = "cell_clip" in problem.options or problem.options.get("activation") == "relu"
    return kinked and not is_exact(problem)


def can_clear(problem):
    """A second layer's inputs cannot be chosen, so the table is silent on such gradients."""
    return len(problem.params) == 1


def check(problem, actual):
    expected = problem.expected()
    assert_close(actual[0], expected[0], problem.bound)
    if can_clear(problem) or not rounds_at_a_kink(problem):
        assert_close(actual[1], expected[1], problem.bound)
    assert actual[0][0].dtype == problem.cotangents[0].dtype


def test_any_problem_meets_the_table(draw_on, draw_seed):
    problem = draw(draw_seed)
    check(problem, problem.run(draw_on))


@pytest.mark.parametrize("kept", [[], [FORWARD], [BACKWARD]], ids=["none", "forward", "backward"])
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("lstm", {"peephole": True, "cell_clip": 0.4, "precision": "highest", "directions": 2}),
        ("gru", {"real": "bfloat16", "time_major": True, "reverse": True, "steps": 35}),
        ("rnn", {"real": "float16", "steps": 1, "batch": 9}),
    ],
    ids=["lstm", "gru", "rnn"],
)
def test_the_default_mixes_kernels_and_scans(layer, options, kept, monkeypatch):
    """The planner decides each pass alone, so both must read and write the same residuals."""
    planner = _native.modules["plan"]

    def plan(problem, *target):
        is_backward = problem["program"][1]
        preferred = (BACKWARD if is_backward else FORWARD) in kept
        found = planner.plan(problem, *target)
        found.pop("microseconds", None)  # which a GPU would weigh against the scan's
        return found | {"preferred": preferred}

    biased = types.SimpleNamespace(**vars(planner) | {"plan": plan})
    monkeypatch.setitem(_native.modules, "plan", biased)
    problem = make_problem(layer, lengths=True, resets=True, **options)
    both = problem.with_gradients(None)
    check(problem, run_with(kept, both, *problem.arguments, problem.cotangents))
