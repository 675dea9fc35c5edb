"""Each kind of operation that a row's step may hold, forward and backward, on each kind of team."""

import itertools
import re

import numpy as np
import pytest
from row_checks import check, normal, team_of
from row_moves import MOVES, loop_of

from jaxrnn._rows import spelling
from jaxrnn._rows.arrays import LaxFunction
from jaxrnn._rows.expansions import EXPANSIONS
from jaxrnn._runtime import native
from jaxrnn._step.operations import OPERATIONS


def arrays_of(seed, size, rows=3, steps=3):
    return normal(seed, (size, size), (rows, size, size), (steps, rows, size, size))


@pytest.mark.parametrize(
    ("name", "team", "size"),
    [
        *((name, 1, 2) for name in [*list(MOVES)[1::3], "buffer", "inner_loop"]),
        *(
            (name, *team)
            for name, team in zip(MOVES, itertools.cycle([(32, 9), (64, 6), (96, 16)]))
        ),
    ],
)
def test_a_move(name, team, size, x64):
    with team_of(team):
        records = check(loop_of(MOVES[name]), arrays_of(0, size))
    assert [record.plan["team"] for record in records] == [team, team]
    assert [record.plan["rows"] % 3 for record in records] == [0, 0]


def test_a_random_loop(row_loop_seed, x64):
    rng = np.random.default_rng(row_loop_seed)
    moves = [MOVES[name] for name in rng.choice(list(MOVES), 2)]
    arrays = arrays_of(row_loop_seed, rng.integers(2, 13), rng.integers(1, 40), rng.integers(2, 7))
    with team_of([None, 32, 64, 160][rng.integers(4)]):
        check(loop_of(*moves, reverse=rng.random() < 0.5), arrays, tolerance=1e-9)


def test_every_operation_of_the_table_that_is_admitted_has_a_function():
    """So one that is added to the table cannot reach a kernel's text unnoticed."""
    header = native.modules["cuda"].headers()["gpu/rows/operations.cuh"]
    defined = set(re.findall(r"(?:op_|SAME\(|ARY\(|OPERATOR\(\w+, )(\w+)", header))
    printed = {"convert_element_type", "copy", "fma", "select_n", "stop_gradient"}
    admitted = set(filter(spelling.is_spelled, [*OPERATIONS, *LaxFunction.NAMES]))
    assert "tanh" in admitted
    assert admitted - defined - printed - set(EXPANSIONS) == set()
