"""Every compiled shape of the tensor-core kernels, for every cell and type."""

import itertools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cards import CARDS
from helpers import assert_close, assert_same_bits, make_problem, restricted
from kinks import clear_of_kinks

import jaxrnn
from jaxrnn._runtime import native as _native

NO_CLUSTERS = {"clusters": [0] * 17}
NOT_HOPPER = {**NO_CLUSTERS, "warpgroups": False}
ONE_SMALL_TEAM = {**NOT_HOPPER, "multiprocessors": 20}
RTX = {**NOT_HOPPER, "shared_bytes": 99 * 1024}


def few_blocks(count):
    return {**NO_CLUSTERS, "multiprocessors": count}


def one_cluster(blocks):
    return {"clusters": [int(n == blocks) for n in range(17)], "cooperative": False}


TALL = r"tiles? of \d\d rows"

# name: hidden, batch, the device's limits, the kernel, and a pattern for its plan
SHAPES = {
    "small_block": (23, 5, {}, "block", "of 64 units"),
    "small_block_of_pairs": (45, 7, few_blocks(2), "block", "of 64 units, 1 tile of 7 rows"),
    "block": (101, 7, NO_CLUSTERS, "block", "of 128 units"),
    "block_of_pairs": (101, 7, few_blocks(2), "block", "of 128 units, 1 tile of 4 rows"),
    "cluster": (201, 3, one_cluster(7), "cluster", "of 32 units, 1 tile"),
    "two_tiles": (499, 13, one_cluster(16), "cluster", "of 32 units, 2 tiles"),
    "cluster_of_pairs": (131, 7, one_cluster(3), "cluster", "of 64 units, 1 tile of 7 rows"),
    "cluster_two_slabs": (421, 7, one_cluster(7), "cluster", "of 64 units"),
    "two_large_blocks": (233, 7, one_cluster(2), "cluster", "of 128 units"),
    "grid": (301, 5, ONE_SMALL_TEAM, "grid", "1 tile of 5 rows, 2 waves"),
    "two_crews": (301, 13, ONE_SMALL_TEAM, "grid", "2 tiles"),
    "squads": (301, 61, ONE_SMALL_TEAM, "grid", "[3-8] tiles"),
    "two_slabs": (1333, 3, RTX, "grid", "1 tile"),
    "squads_two_slabs": (1189, 21, RTX, "grid", "[3-8] tiles"),
    "bulk": (330, 235, few_blocks(24), "grid", TALL + ", 4 waves"),
    "bulk_odd": (717, 63, few_blocks(96), "grid", TALL),
    "bulk_short_ring": (2046, 61, {}, "grid", "2 " + TALL),
}
CELLS = {
    "lstm": ("lstm", {}),
    "peephole": ("lstm", {"peephole": True}),
    "gru": ("gru", {}),
    "tanh": ("rnn", {}),
    "relu": ("rnn", {"activation": "relu"}),
}


def require(shape):
    hidden, _, limits, kernel, _ = SHAPES[shape]
    device = _native.device(_native.platform_of(jax.devices()[0]))
    cluster = limits["clusters"].index(1) if kernel == "cluster" else 0
    if not device["tensor_cores"] or (cluster and not device["clusters"][cluster]):
        pytest.skip(f"this card or build has no such {kernel} kernel")
    if shape.startswith("bulk") and not device["warpgroups"]:
        pytest.skip("this card or build has no warpgroup MMA")
    if kernel == "grid" and device["multiprocessors"] < (hidden + 63) // 64 * 4:
        pytest.skip("this card has too few multiprocessors")
    whole_second_slab = shape in ("cluster_two_slabs", "two_large_blocks", "bulk_short_ring")
    if whole_second_slab and device["shared_bytes"] < 200 * 1024:
        pytest.skip("this card has too little shared memory")


def combinations():
    for shape, cell, real in itertools.product(SHAPES, CELLS, ("bfloat16", "float16", "float32")):
        if shape.startswith("bulk") and cell not in ("lstm", "peephole", "gru"):
            continue
        if shape.startswith(("squads", "bulk_short")) and cell == "peephole":
            continue
        if (cell, real) != ("relu", "float32"):
            yield shape, cell, real


@pytest.mark.parametrize("shape", SHAPES)
def test_the_limits_lead_to_the_shape_that_they_are_meant_for(shape):
    """So that a change to the cost model cannot leave a kernel untested."""
    hidden, batch, limits, kernel, pattern = SHAPES[shape]
    names = {"peephole": "peephole_lstm", "tanh": "rnn_tanh", "relu": "rnn_relu"}
    sizes = {"groups": 2, "batch": batch, "steps": 7, "hidden": hidden, "exact": False}
    for (name, cell, real), backward in itertools.product(combinations(), (False, True)):
        if name == shape:
            problem = sizes | {"cell": names.get(cell, cell), "dtype": real, "backward": backward}
            plan = _native.modules["plan"].plan(problem, "cuda", CARDS["h100"] | limits)
            assert plan["kernel"] == kernel, problem
            assert re.search(pattern, plan["detail"]), problem


def problem_for(shape, cell, real):
    hidden, batch, *_ = SHAPES[shape]
    layer, options = CELLS[cell]
    sizes = {"hidden": hidden, "batch": batch, "steps": 7, "directions": 2}
    problem = make_problem(
        layer, real=real, lengths=True, resets=True, time_major=hidden % 4 == 1, **sizes, **options
    )
    return clear_of_kinks(problem) if cell == "relu" else problem


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "cell", "real"), list(combinations()))
def test_every_shape(shape, cell, real):
    _, _, limits, kernel, plan = SHAPES[shape]
    require(shape)
    problem = problem_for(shape, cell, real)
    with restricted(limits):
        records = jaxrnn.explain(problem.with_gradients(), *problem.arguments, problem.cotangents)
        assert [r.kernel for r in records] == [kernel] * 2
        assert all(re.search(plan, r.reason) for r in records), records
        problem.check()


@pytest.mark.parametrize("real", ["bfloat16", "float16"])
def test_relu_gradients_meet_the_table_clear_of_the_kink(real):
    """On any back end, so that the inputs above are proved without a GPU."""
    (y, _), _ = problem_for("block", "relu", real).check()
    y = np.asarray(y, np.float32)
    assert not ((y > 0) & (y < 0.04)).any()
    assert ((y > 0).any((0, 1)) & (y == 0).any((0, 1))).mean() > 0.9  # units switch on and off


MANY_ROWS = ["block_of_pairs", "two_tiles", "two_large_blocks", "squads", "bulk", "bulk_odd"]


@pytest.mark.gpu
@pytest.mark.parametrize("layer", ["lstm", "gru"])
@pytest.mark.parametrize("shape", MANY_ROWS)
def test_the_rows_of_a_tile_keep_their_own_scales_and_their_own_nan(shape, layer):
    hidden, batch, limits, _, _ = SHAPES[shape]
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


@pytest.fixture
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
@pytest.mark.parametrize("shape", ["block", "two_tiles", "two_crews", "squads", "bulk"])
def test_ten_thousand_calls_give_the_same_bits_on_a_busy_gpu(shape):
    hidden, batch, limits, _, _ = SHAPES[shape]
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
