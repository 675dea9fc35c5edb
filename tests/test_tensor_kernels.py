"""Every compiled shape of the tensor-core kernels, for every cell and type."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, make_problem, restricted

import jaxrnn
from jaxrnn import _native

pytestmark = pytest.mark.gpu

NO_CLUSTERS = {"clusters": [0] * 17}
ONE_SMALL_TEAM = {**NO_CLUSTERS, "multiprocessors": 20}


def one_cluster(blocks):
    return {"clusters": [int(n == blocks) for n in range(17)], "cooperative": False}


# name: hidden, batch, the device's limits, the kernel, and a pattern for its plan
SHAPES = {
    "small_block": (23, 5, {}, "block", "of 64 units"),
    "block": (101, 7, NO_CLUSTERS, "block", "of 128 units"),
    "cluster": (201, 3, one_cluster(7), "cluster", "of 32 units, 1 tile"),
    "two_tiles": (499, 13, one_cluster(16), "cluster", "of 32 units, 2 tiles"),
    "three_tiles": (131, 11, one_cluster(3), "cluster", "of 64 units, 3 tiles"),
    "grid": (301, 5, ONE_SMALL_TEAM, "grid", "1 tile of 5 rows, 2 waves"),
    "two_crews": (301, 13, ONE_SMALL_TEAM, "grid", "2 tiles"),
    "squads": (301, 61, ONE_SMALL_TEAM, "grid", "[3-8] tiles"),
    "two_slabs": (1061, 3, NO_CLUSTERS, "grid", "1 tile"),
    "squads_two_slabs": (1061, 29, NO_CLUSTERS, "grid", "[3-8] tiles"),
}
CELLS = {
    "lstm": ("lstm", {}),
    "peephole": ("lstm", {"peephole": True}),
    "gru": ("gru", {}),
    "tanh": ("rnn", {}),
    "relu": ("rnn", {"activation": "relu"}),
}


def require(kernel, hidden):
    device = _native.device(_native.platform_of(jax.devices()[0]))
    if not device["tensor_cores"] or (kernel == "cluster" and not device["clusters"][16]):
        pytest.skip(f"this card or build has no {kernel} kernel")
    if hidden > 1024 and device["shared_bytes"] < 200 * 1024:
        pytest.skip("this card has too little shared memory")


def combinations():
    for shape in SHAPES:
        for cell in CELLS:
            for real in ("bfloat16", "float16", "float32"):
                compiled = (cell, real) != ("relu", "float32")
                if compiled and not (cell == "peephole" and shape.startswith("squads")):
                    yield shape, cell, real


@pytest.mark.parametrize(("shape", "cell", "real"), list(combinations()))
def test_every_shape(shape, cell, real):
    hidden, batch, limits, kernel, plan = SHAPES[shape]
    layer, options = CELLS[cell]
    require(kernel, hidden)
    sizes = {"hidden": hidden, "batch": batch, "steps": 7, "directions": 2}
    problem = make_problem(
        layer, real=real, lengths=True, resets=True, time_major=hidden % 4 == 1, **sizes, **options
    )
    with restricted(limits):
        records = jaxrnn.explain(problem.with_gradients(), *problem.arguments, problem.cotangents)
        assert [r.kernel for r in records] == [kernel] * 2
        assert all(re.search(plan, r.reason) for r in records), records
        results, gradients = problem.run()
    expected, expected_gradients = problem.expected()
    assert_close(results, expected, problem.bound)
    # Where rounding flips a ReLU's mask, one gradient is wholly wrong, and about 1 in 500 is.
    assert_close(gradients, expected_gradients, 0.15 if cell == "relu" else problem.bound)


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


@pytest.mark.usefixtures("busy_gpu")
@pytest.mark.parametrize("shape", ["block", "two_tiles", "two_crews", "squads"])
def test_ten_thousand_calls_give_the_same_bits_on_a_busy_gpu(shape):
    hidden, batch, limits, kernel, _ = SHAPES[shape]
    require(kernel, hidden)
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
