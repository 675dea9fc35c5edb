"""The bound on memory holds in the programs that XLA compiles for an H200."""

import jax
import jax.numpy as jnp
import pytest
from described_h200 import as_a_user_compiles, compiled

import jaxrnn
from benchmarks.corpus import sweep
from benchmarks.corpus.cells import CELLS
from benchmarks.corpus.measure import Job
from benchmarks.corpus.parts import Draw
from benchmarks.loops import LOOPS
from jaxrnn._cost.estimate import estimate
from jaxrnn._cost.rates import Machine


@pytest.fixture(autouse=True)
def h200(exact):
    with as_a_user_compiles():
        yield


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes


def last_state(name, sizes):
    """The sum of a cell's last state, where all rows read one input, and its arguments.

    Those are small beside what a gradient saves, so the bound is twice the plain loop's scratch.
    """

    def step(weights, x, h, *others):
        return *CELLS[name].step(weights, jnp.broadcast_to(x, h.shape), h, *others)[:-1], None

    cell = CELLS[name]._replace(step=step, x="h")
    loop, arguments = sweep.problem(cell, sizes, "float32", "real", Draw(shapes_only=True))
    return lambda *arrays: loop(*arrays).sum(), arguments


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("elman", (1000, 16, 1536)),
        ("own_weights", (1000, 256, 64)),
        ("own_weights", (1000, 64, 1024)),
    ],
)
def test_a_gradient_takes_at_most_twice_the_plain_scratch(name, sizes):
    loss, arguments = last_state(name, sizes)
    plain, fused = (compiled(jax.grad(f), arguments) for f in (loss, jaxrnn.fuse(loss)))
    assert "jaxrnn_backward" in fused.as_text()
    assert scratch(fused) <= 2 * scratch(plain)


def test_so_it_does_with_fuse_around_grad():
    """The residuals are then operands of a loop, but they are not the user's own arrays."""
    loss, arguments = last_state("checkpointed", (100, 256, 2048))
    plain, fused = (compiled(f, arguments) for f in (jax.grad(loss), jaxrnn.fuse(jax.grad(loss))))
    assert "jaxrnn_" in fused.as_text()
    assert scratch(fused) <= 2 * scratch(plain)


@pytest.mark.parametrize("name", ["leaky", "spiking", "low-rank", "flax-policy"])
def test_the_benchmarks_training_steps_need_no_chunks(name):
    model, x = LOOPS[name].model(512), jax.ShapeDtypeStruct((256, 64, 512), jnp.float32)

    def train(weights, x, done, dy):
        y, pull_back = jax.vjp(lambda weights, x: model.plain(weights, x, done), weights, x)
        return y, pull_back(dy)

    arguments = model.weights, x, jax.ShapeDtypeStruct(x.shape[:2], bool), x
    fused = compiled(jaxrnn.fuse(train), arguments).as_text()
    assert "jaxrnn_backward" in fused
    assert " while(" not in fused


@pytest.mark.parametrize("name", ["elman", "lstm", "own_weights"])
@pytest.mark.parametrize("sizes", [(10, 4, 2048), (1000, 64, 128)], ids=["weights", "sequences"])
def test_the_plain_scratch_is_not_overestimated(name, sizes):
    """That would raise the bound on the fused loop."""
    loss, arguments = last_state(name, sizes)
    estimated = estimate(jax.make_jaxpr(jax.grad(loss))(*arguments), Machine.default())
    assert estimated.bytes <= 1.1 * scratch(compiled(jax.grad(loss), arguments)) + 2**20


def test_a_loop_that_fits_runs_whole_though_its_product_copies_both_operands():
    plain, fused, arguments, _ = Job("others", "complex_dense", "real", 0, True, None).programs()
    plain, fused = (compiled(program, arguments) for program in (plain, fused))
    assert "jaxrnn_rows" in fused.as_text()
    assert " while(" not in fused.as_text()
    assert scratch(fused) <= 2 * scratch(plain)
