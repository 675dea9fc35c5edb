"""What a GPU does so that a batch of short rows costs less than a full one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cards import CARDS
from cells import problem_of
from helpers import assert_close, assert_same_bits, make_problem, restricted
from kernel_shapes import DIRECT_SHAPES

import jaxrnn
from jaxrnn._dense import passes
from jaxrnn._layers import joining
from jaxrnn._runtime import native

SPARE = "for short rows, clusters"
WITH_SPARES = [(256, {}), (512, {"barred": DIRECT_SHAPES})]  # first two tiles, and first a grid


@pytest.mark.parametrize(
    ("changes", "spare"),
    [
        ({}, True),
        ({"ragged": False}, False),
        ({"batch": 64}, False),  # all its teams run at once
        ({"hidden": 1024}, False),  # no cluster holds it
        ({"steps": 4}, False),
    ],
)
@pytest.mark.parametrize(("batch", "limits"), WITH_SPARES)
def test_only_a_long_call_of_many_rows_has_a_spare_plan(batch, limits, changes, spare):
    problem = problem_of(hidden=256, batch=batch, steps=256, ragged=True) | changes
    plan = native.modules["plan"].plan(problem, "cuda", CARDS["h100"] | limits)
    assert (SPARE in plan["detail"]) == spare


@pytest.mark.parametrize(
    "options",
    [
        {"hidden": 13, "layers": 2, "directions": 2},
        {"hidden": 14, "layers": 2, "chunk_size": 2, "reverse": True},
        {"hidden": 15, "proj_size": 4, "directions": 2, "resets": True, "reset_state": True},
        {"hidden": 17, "proj_size": 4, "directions": 2, "resets": True, "mask": True},
    ],
)
def test_the_gates_are_zeros_past_the_lengths(monkeypatch, options):
    """A GPU kernel leaves them there, as their gradient. No other test may meet these sizes."""
    padding = []

    def note(gates, lengths):
        padding.extend(gates[0, row, max(n, 0) :].ravel() for row, n in enumerate(lengths[0]))

    def noting(settings, problem, workspace, a, shapes, kernel=passes.forward.by_kernel):
        jax.debug.callback(note, a.gates[0], a.lengths)
        return kernel(settings, problem, workspace, a, shapes)

    problem = make_problem(lengths=[5, 0, 2], **options)
    problem.x[1], problem.x[2, 2:] = np.nan, np.nan
    monkeypatch.setattr(joining, "joins", lambda *_: True)
    monkeypatch.setattr(passes.forward, "by_kernel", noting)
    jax.block_until_ready(jax.jit(problem.function("native"))(*problem.arguments))
    jax.effects_barrier()
    assert np.concatenate(padding).size
    assert not np.concatenate(padding).any()


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "limits"), WITH_SPARES)
def test_either_plan_is_right_and_repeats_its_bits(batch, limits):
    steps, shares = 64 * 512 // batch, np.random.default_rng(0).random(batch)
    problem = make_problem(hidden=256, batch=batch, steps=steps, real="float32", lengths=True)
    with restricted(limits):
        records = jaxrnn.explain(problem.with_gradients(), *problem.arguments, problem.cotangents)
        if not any(SPARE in record.reason for record in records):
            pytest.skip("this card has no spare plan here")
        for lengths in (steps * shares**2.3 + 0.5, steps + 0.9 - shares):
            ragged = problem.replace(lengths=lengths.astype(np.int32))
            assert_same_bits(ragged.check(), ragged.run())


@pytest.mark.gpu
def test_the_gates_padding_is_cleared_where_xla_does_not_write_them_in_place():
    """It pads this x·W to 152 rows, and then fuses the slice with our call and drops the alias."""
    problem = make_problem(batch=21, steps=7, directions=2, real="bfloat16", lengths=True)
    arguments = jax.device_put((*problem.arguments, problem.cotangents))
    options = {"xla_gpu_enable_triton_gemm": False}
    program = jax.jit(problem.with_gradients()).lower(*arguments).compile(options)
    size = program.memory_analysis().temp_size_in_bytes
    for _ in range(3):  # its scratch then holds NaN
        jax.block_until_ready([jnp.full(size, 255, jnp.uint8) for _ in range(3)])
        assert_close(program(*arguments), problem.expected(), problem.bound)
