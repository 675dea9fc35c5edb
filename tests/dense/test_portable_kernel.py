"""The kernel without tensor cores: its plans anywhere, and its results under AMD's limits."""

import jax
import pytest
from cards import AMD
from cells import problem_of
from helpers import assert_same_bits, make_problem, restricted

import jaxrnn
from jaxrnn._runtime import native as _native

GENERAL = "state in global memory"


def plan(hidden, *, cell="lstm", dtype="float32", backward=False, groups=1, batch=32, **limits):
    sizes = {"groups": groups, "batch": batch, "steps": 100, "hidden": hidden}
    problem = problem_of(cell, dtype, backward=backward, exact=True, **sizes)
    return _native.modules["plan"].plan(problem, "rocm", AMD | limits)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_every_size_up_to_1024_keeps_its_state_on_chip(cell, dtype, backward):
    options = {"cell": cell, "dtype": dtype, "backward": backward}
    for groups, batch in [(1, 1), (2, 7), (1, 5000), (300, 2)]:
        details = {
            h: plan(h, groups=groups, batch=batch, **options)["detail"] for h in range(1, 1026)
        }
        assert [h for h, detail in details.items() if GENERAL in detail] == [1025]


FEW, ALONE = {"multiprocessors": 9}, {"cooperative": False}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "options", "limits", "detail"),
    [
        ("lstm", {"hidden": 5, "batch": 300}, FEW, "on 1 block, weights in registers"),
        ("rnn", {"hidden": 100, "real": "float16"}, ALONE, "on 1 block, weights in registers"),
        ("gru", {"hidden": 112, "real": "bfloat16"}, ALONE, "in registers and shared memory"),
        ("lstm", {"hidden": 201, "time_major": True}, ALONE, "on 1 block, weights on chip and"),
        ("lstm", {"hidden": 256, "batch": 32}, {}, "blocks"),
        ("gru", {"hidden": 333, "batch": 45}, FEW, "blocks"),  # each team takes several tiles
        ("lstm", {"hidden": 130, "real": "float64", "peephole": True}, {}, "blocks"),
        ("rnn", {"hidden": 1000, "activation": "relu", "real": "float64"}, {}, "blocks"),
        ("lstm", {"hidden": 300, "real": "float64"}, ALONE, GENERAL),
        ("gru", {"hidden": 1030}, {}, GENERAL),
    ],
)
def test_results_under_amd_limits(layer, options, limits, detail):
    options = {"batch": 7, "steps": 9, "directions": 2, "precision": "highest", **options}
    problem = make_problem(layer, lengths=True, resets=True, **options)
    with restricted(AMD | limits), jax.enable_x64(problem.x.dtype == "float64"):
        records = jaxrnn.explain(problem.with_gradients(), *problem.arguments, problem.cotangents)
        assert [(r.kernel, detail in r.reason) for r in records] == [("portable", True)] * 2
        (results, (_, _, d_state)) = problem.check()
        (again, (_, _, d_state_again)) = problem.run()
    assert_same_bits((again, d_state_again), (results, d_state))
