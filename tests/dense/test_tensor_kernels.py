"""Every shape of the tensor-core kernels, with every cell and every type."""

import itertools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cards import CARDS
from cells import problem_of
from helpers import assert_close, assert_same_bits, make_problem, restricted
from kernel_shapes import DIRECT, DIRECT_SHAPES, EVERY_SHAPE, SHAPES, require
from kinks import clear_of_kinks

import jaxrnn
from jaxrnn._runtime import native as _native

CELLS = {
    "lstm": ("lstm", {}),
    "peephole": ("lstm", {"peephole": True}),
    "gru": ("gru", {}),
    "tanh": ("rnn", {}),
    "relu": ("rnn", {"activation": "relu"}),
}
REALS = ("bfloat16", "float16", "float32")
STREAMED_CASES = [
    ("streamed_16", "lstm", "bfloat16"),
    ("streamed_24", "gru", "float32"),
    ("streamed_32", "lstm", "float16"),
    ("streamed_32_tall", "relu", "float32"),
    ("streamed_64", "peephole", "bfloat16"),
]


def combinations():
    for shape, cell, real in itertools.product(SHAPES | DIRECT, CELLS, REALS):
        if shape in DIRECT and (cell, real) == ("relu", "float32") and DIRECT[shape][3] != "block":
            continue  # only a lone block takes an operand with no bound
        if shape.startswith("bulk") and cell not in ("lstm", "peephole", "gru"):
            continue
        if (
            shape.startswith(("wide", "squads", "bulk_short", "direct_second"))
            and cell == "peephole"
        ):
            continue
        yield shape, cell, real


@pytest.mark.parametrize("shape", EVERY_SHAPE)
def test_the_limits_lead_to_the_shape_that_they_are_meant_for(shape):
    """So that a change to the cost model cannot leave a kernel untested."""
    hidden, batch, limits, kernel, pattern = EVERY_SHAPE[shape]
    sizes = {"groups": 2, "batch": batch, "steps": 7, "hidden": hidden}
    cases = [*combinations(), *STREAMED_CASES]
    for (name, cell, real), backward in itertools.product(cases, (False, True)):
        if name == shape:
            problem = problem_of(cell, real, backward=backward, **sizes)
            plan = _native.modules["plan"].plan(problem, "cuda", CARDS["h100"] | limits)
            assert plan["kernel"] == kernel, (cell, real, backward)
            assert re.search(pattern, plan["detail"]), (cell, real, backward)
            assert ("direct" in plan["detail"]) == (shape in DIRECT), (cell, real, backward)


def test_every_direct_shape_is_among_them():
    def shape_of(hidden, batch, limits, *_, backward):
        problem = problem_of(backward=backward, groups=2, batch=batch, hidden=hidden)
        figures = _native.modules["plan"].plan(problem, "cuda", CARDS["h100"] | limits)["figures"]
        return figures["shape"]

    assert {shape_of(*s, backward=False) for s in DIRECT.values()} == {*DIRECT_SHAPES}
    assert {shape_of(*s, backward=True) for s in DIRECT.values()} == {
        DIRECT_SHAPES[n] for n in (0, 1, 3, 4)
    }


def problem_for(shape, cell, real):
    hidden, batch, *_ = EVERY_SHAPE[shape]
    layer, options = CELLS[cell]
    sizes = {"hidden": hidden, "batch": batch, "steps": 7, "directions": 2}
    problem = make_problem(
        layer, real=real, lengths=True, resets=True, time_major=hidden % 4 == 1, **sizes, **options
    )
    return clear_of_kinks(problem) if cell == "relu" else problem


def in_turns():
    """The LSTM in every type, and the other cells with the types taking turns.

    `tests/native/gpu/run.sh plain` runs every combination.
    """
    for shape, cell, real in combinations():
        turn = list(EVERY_SHAPE).index(shape) + list(CELLS).index(cell)
        if cell == "lstm" or real == REALS[turn % 3]:
            yield shape, cell, real


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "cell", "real"), [*in_turns(), *STREAMED_CASES])
def test_every_shape(shape, cell, real):
    _, _, limits, kernel, plan = EVERY_SHAPE[shape]
    require(shape)
    problem = problem_for(shape, cell, real)
    with restricted(limits):
        records = jaxrnn.explain(problem.with_gradients(), *problem.arguments, problem.cotangents)
        assert [r.kernel for r in records] == [kernel] * 2
        assert all(re.search(plan, r.reason) for r in records), records
        problem.check()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", DIRECT)
def test_the_ring_of_a_direct_kernel_goes_round(shape):
    """It holds up to 16 steps."""
    hidden, batch, limits, _, _ = DIRECT[shape]
    require(shape)
    problem = make_problem(hidden=hidden, batch=batch, steps=41, directions=2, lengths=True)
    with restricted(limits):
        records = jaxrnn.explain(problem.with_gradients(), *problem.arguments, problem.cotangents)
        assert all("direct" in r.reason for r in records), records
        problem.check()


@pytest.mark.gpu
@pytest.mark.parametrize(("cell", "real"), [("lstm", "bfloat16"), ("relu", "float32")])
@pytest.mark.parametrize("shape", [s for s in SHAPES if not s.startswith(("bulk", "wide"))])
def test_every_shape_with_both_roles_in_the_same_warps(shape, cell, real):
    """As on every card but Hopper."""
    require(shape)
    with restricted(EVERY_SHAPE[shape][2] | {"roles_apart": False}):
        problem_for(shape, cell, real).check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        "block",
        "block_of_pairs",
        "wide",
        "two_tiles",
        "two_crews",
        "two_panels",
        "streamed_32",
        "direct_block",
    ],
)
def test_relu_states_of_any_size_keep_their_digits(shape):
    hidden, batch, limits, _, _ = EVERY_SHAPE[shape]
    require(shape)
    problem = make_problem("rnn", hidden=hidden, batch=batch, bias=False, activation="relu")
    scales = np.resize(np.float32([1e-20, 1, 1e20]), batch)
    problem = problem.replace(
        x=problem.x * scales[:, None, None], state=problem.state * scales[:, None]
    )
    (expected, _), _ = problem.expected()
    with restricted(limits):
        y, _ = problem.infer()
    assert_close(list(np.asarray(y)), list(expected), problem.bound)


@pytest.mark.parametrize("real", ["bfloat16", "float16"])
def test_relu_gradients_meet_the_table_clear_of_the_kink(real):
    """On any back end, so that the inputs above are proved without a GPU."""
    (y, _), _ = problem_for("block", "relu", real).check()
    y = np.asarray(y, np.float32)
    assert not ((y > 0) & (y < 0.04)).any()
    assert ((y > 0).any((0, 1)) & (y == 0).any((0, 1))).mean() > 0.9  # units switch on and off


MANY_ROWS = ["block_of_pairs", "two_tiles", "two_large_blocks", "squads", "bulk", "bulk_odd"]
MANY_ROWS += ["direct_block", "direct_cluster_of_pairs", "direct_two_tiles"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "layer"),
    [*itertools.product(MANY_ROWS, ["lstm", "gru"]), ("wide", "lstm"), ("streamed_24", "lstm")],
)
def test_the_rows_of_a_tile_keep_their_own_scales_and_their_own_nan(shape, layer):
    hidden, batch, limits, _, _ = EVERY_SHAPE[shape]
    require(shape)
    problem = make_problem(layer, hidden=hidden, batch=batch, directions=2)
    scales = np.resize(np.float32([1e-12, 1, 1e12]), batch)
    dy, dstate = problem.cotangents
    dstate = jax.tree.map(lambda a: a * scales[:, None], dstate)
    problem = problem.replace(cotangents=(dy * scales[:, None, None], dstate))
    (expected_y, _), (_, expected_dx, _) = problem.expected()
    x = problem.x.copy()
    x[1, 0, 0] = x[1, -1, 0] = np.nan
    with restricted(limits):
        (y, _), (_, dx, _) = problem.replace(x=x).run()
        inferred, _ = problem.infer()
    assert_close(inferred, expected_y, problem.bound)
    assert np.isnan(y[1]).all()
    assert np.isnan(dx[1]).all()
    for first in (0, 2, 4):  # the rows of one scale, without row 1
        actual = np.asarray(y)[first::3], np.asarray(dx)[first::3]
        assert_close(actual, (expected_y[first::3], expected_dx[first::3]), problem.bound)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("real", "hidden", "batch", "steps"), [("bfloat16", 330, 700, 60), ("float32", 2048, 64, 24)]
)
def test_a_full_card_stays_in_step(real, hidden, batch, steps):
    """In the first, a block's product runs ahead of its cells. The second has a short ring."""
    problem = make_problem(hidden=hidden, batch=batch, steps=steps, real=real, time_major=True)
    first = problem.check()
    assert_same_bits(problem.run(), first)


LOAD = """
import select, sys, jax, jax.numpy as jnp
square = jax.jit(lambda a: a @ a / 2048)
a = square(jnp.ones((2048, 2048), jnp.bfloat16)).block_until_ready()
print("ready", flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    a = square(a).block_until_ready()
"""


@pytest.fixture(scope="module")
def busy_gpu():
    """Another process keeps the same GPU at work, until its standard input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LOAD], **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        yield
        assert process.poll() is None
        process.communicate(timeout=60)


@pytest.mark.gpu
@pytest.mark.usefixtures("busy_gpu")
@pytest.mark.parametrize(
    "shape",
    [
        "block",
        "two_tiles",
        "two_crews",
        "squads",
        "bulk",
        "streamed_24",
        "streamed_32",
        "wide",
        "direct_block",
        "direct_two_tiles",
    ],
)
def test_ten_thousand_calls_give_the_same_bits_on_a_busy_gpu(shape):
    hidden, batch, limits, _, _ = EVERY_SHAPE[shape]
    require(shape)
    problem = make_problem(hidden=hidden, batch=batch, steps=6, real="bfloat16", lengths=True)
    both = problem.with_gradients()

    @jax.jit
    def count_changes(*arguments):
        def call(_, carry):
            arguments, last, changes = carry
            # The barrier keeps XLA from seeing that every call is the same.
            arguments = jax.lax.optimization_barrier(arguments)
            new = jax.tree.leaves(both(*arguments))
            changed = jnp.stack([(a != b).any() for a, b in zip(new, last, strict=True)]).any()
            return arguments, new, changes + changed

        shapes = jax.tree.leaves(jax.eval_shape(both, *arguments))
        start = (arguments, [jnp.zeros(s.shape, s.dtype) for s in shapes], 0)
        return jax.lax.fori_loop(0, 10_000, call, start)[2]

    with restricted(limits):
        program = count_changes.lower(*problem.arguments, problem.cotangents).compile()
        calls = re.findall(
            r'custom_call_target="jaxrnn_\w+".*op_name="[^"]*while/body', program.as_text()
        )
        assert len(calls) == 2
        assert program(*problem.arguments, problem.cotangents) == 1  # from the zeros to the first
