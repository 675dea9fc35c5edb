"""The portable kernel: its plans anywhere, and its results under AMD's limits."""

import itertools

import jax
import pytest
from cards import AMD, T4, amd_card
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


MATRIX = "on matrix cores"
WITH_MATRIX_CORES = {
    "t4": T4,
    "mi210": amd_card("gfx90a:sramecc+:xnack-", 104),
    "mi300": amd_card("gfx942", 304),
    "rx_7900": amd_card("gfx1100", 48),
    "rx_9070": amd_card("gfx1201", 32),
}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", WITH_MATRIX_CORES)
def test_16_bits_take_matrix_cores_within_the_cards_limits(name, backward):
    card = WITH_MATRIX_CORES[name]
    sizes = itertools.product((96, 128, 200, 333, 512, 650, 1024), ((1, 1), (2, 7), (1, 5000)))
    for cell, (hidden, (groups, batch)) in itertools.product(("lstm", "gru", "tanh"), sizes):
        options = {"cell": cell, "backward": backward, "groups": groups, "batch": batch}
        chosen = plan(hidden, dtype="float16", **options, **card)
        figures = chosen["figures"]
        assert MATRIX in chosen["detail"], (cell, hidden, batch)
        assert figures["shared_bytes"] <= card["shared_bytes"]
        assert figures["blocks"] * figures["units"] >= hidden
        assert (
            figures["blocks"] == 1
            or figures["teams"] * figures["blocks"] <= card["multiprocessors"]
        )


def test_matrix_cores_are_used_only_where_the_card_has_them_for_the_type():
    def uses_them(card, dtype):
        return MATRIX in plan(256, dtype=dtype, **card)["detail"]

    for name, card in WITH_MATRIX_CORES.items():
        assert uses_them(card, "bfloat16") == (name != "t4")
        assert not uses_them(card, "float32")
    for architecture in ("gfx908", "gfx1030", "gfx1250"):
        assert not uses_them(amd_card(architecture, 60), "float16")


FEW, ALONE = {"multiprocessors": 9}, {"cooperative": False}
VECTOR = {"matrix_cores": "None"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "options", "limits", "detail"),
    [
        ("lstm", {"hidden": 5, "batch": 300}, FEW, "on 1 block, weights in registers"),
        ("rnn", {"hidden": 100, "real": "float16"}, ALONE, MATRIX),
        (
            "gru",
            {"hidden": 112, "real": "bfloat16"},
            ALONE | VECTOR,
            "in registers and shared memory",
        ),
        ("lstm", {"hidden": 200, "real": "bfloat16"}, ALONE, f"streamed, {MATRIX}"),
        ("gru", {"hidden": 333, "batch": 45, "real": "float16"}, FEW, MATRIX),
        ("lstm", {"hidden": 650, "batch": 20, "real": "bfloat16"}, {}, MATRIX),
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
