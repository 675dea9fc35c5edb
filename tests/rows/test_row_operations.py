"""Each kind of operation that a row's step may hold, forward and backward, on each kind of team."""

import itertools
import os
import re
import subprocess
import sys
from unittest import mock

import emulated_rows
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from row_checks import check, fused, normal, team_of, trained
from row_moves import MOVES, loop_of

from jaxrnn._rows import complex_functions, spelling
from jaxrnn._rows.arrays import LaxFunction
from jaxrnn._rows.code import Code
from jaxrnn._rows.expansions import EXPANSIONS
from jaxrnn._runtime import native
from jaxrnn._step.operations import OPERATIONS

TOLERANCES = {"float64": 1e-9, "float32": 2e-3, "float16": 3e-2, "bfloat16": 0.15}
# These turn a last bit of a product into another integer.
ROUNDING = ("integers", "indices_out_of_range")
# In 16 bits, states often tie for a maximum, and JAX has no linear algebra or complex numbers.
SMOOTH = (
    "shifts", "strides_and_pads", "stacks", "reshapes", "log_space", "products", "slices_that_vary",
    "buffer", "fixed_indices", "inner_scan", "inner_loop", "branches",
)  # fmt: skip


def arrays_of(seed, size, rows=3, steps=3):
    return normal(seed, (size, size), (rows, size, size), (steps, rows, size, size))


@pytest.mark.parametrize(
    ("name", "team", "size"),
    [
        *((name, 1, 2) for name in [*list(MOVES)[1::3], "buffer", "inner_loop"]),
        ("inner_scan", 1, 3),  # it reads a thread's own array from the end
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


@pytest.mark.parametrize("team", [1, 32])
def test_an_inner_loop_that_counts_down_an_array(team, x64):
    def count_down(h, x, w):
        def step(k, line):
            return jnp.tanh(line * w[0] + (h * x)[len(h) - 1 - k])

        return 0.5 * h + lax.fori_loop(0, len(h), step, x[0])

    with team_of(team):
        check(loop_of(count_down), arrays_of(0, 3))


def test_a_random_loop(row_loop_seed, x64):
    rng = np.random.default_rng(row_loop_seed)
    dtype = jnp.dtype(rng.choice(list(TOLERANCES), p=[0.55, 0.25, 0.1, 0.1]))
    names = {2: SMOOTH, 4: [n for n in MOVES if n not in ROUNDING], 8: list(MOVES)}[dtype.itemsize]
    moves = [MOVES[name] for name in rng.choice(names, 2)]
    rows = rng.choice(["vmap inside", "vmap outside", "first axis", "last axis", "none"])
    arrays = arrays_of(row_loop_seed, rng.integers(2, 13), rng.integers(1, 40), rng.integers(2, 7))
    w, h, xs = (a.astype(dtype) for a in arrays)
    fn = loop_of(*moves, reverse=rng.random() < 0.5, rows=rows)
    arrays = {"none": [w, h[0], xs[:, 0]], "last axis": [w, h.T, np.moveaxis(xs, 1, -1)]}

    def around(fn):
        return trained(jax.vmap(fn, ([None, 0, 1],)) if rows == "vmap outside" else fn)

    with team_of([None, 32, 64, 160][rng.integers(4)]):
        check(fn, arrays.get(rows, [w, h, xs]), around=around, tolerance=TOLERANCES[dtype.name])


def test_every_function_of_complex_numbers(x64):
    def step(h, z):
        functions = (getattr(lax, name) for name in complex_functions.FUNCTIONS if name != "pow")
        return jnp.roll(h, 1) + z, [z**1.5, z**z, *(function(z) for function in functions)]

    real, imaginary = normal(0, (4, 9), (4, 9))
    z = (real + 1j * imaginary) * np.array([[1e-6], [0.3], [1], [9]])
    with team_of(32):
        check(lambda z: lax.scan(lambda h, x: step(h, x + 0 * h), z[0], z), z, around=lambda f: f)


def test_the_emulator_finds_a_missing_barrier():
    if jax.default_backend() == "gpu" or emulated_rows.ADDRESSES:
        pytest.skip("needs the emulator's check for races")
    arrays, child = arrays_of(0, 5), f"{__file__}::test_the_emulator_finds_a_missing_barrier"
    if "WITHOUT_BARRIERS" in os.environ:
        with team_of(32), mock.patch.object(Code, "synchronize"):
            jax.block_until_ready(fused(loop_of(MOVES["shifts"]))(arrays))
        return
    command = [sys.executable, "-m", "pytest", "-s", child]
    ran = subprocess.run(command, env=os.environ | {"WITHOUT_BARRIERS": "1"}, capture_output=True)
    assert b"a race" in ran.stdout


def test_every_operation_of_the_table_that_is_admitted_has_a_function():
    """So one that is added to the table cannot reach a kernel's text unnoticed."""
    header = native.modules["cuda"].headers()["gpu/rows/operations.cuh"]
    defined = set(re.findall(r"(?:op_|SAME\(|ARY\(|OPERATOR\(\w+, )(\w+)", header))
    printed = {"convert_element_type", "copy", "fma", "select_n", "stop_gradient"}
    admitted = set(filter(spelling.is_spelled, [*OPERATIONS, *LaxFunction.NAMES]))
    assert "tanh" in admitted
    assert admitted - defined - printed - set(EXPANSIONS) == set()
