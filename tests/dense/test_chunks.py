"""Memory that does not grow with T. test_properties.py checks the results of `chunk_size`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FORWARD, assert_close, make_problem, run_with, scratch

import jaxrnn
from jaxrnn._core import tuning

MB = 10**6


def year(layers=1, steps=8760, inputs=8):
    params = jax.eval_shape(lambda: jaxrnn.init_lstm(jax.random.key(0), inputs, 256, layers))
    return params, jax.ShapeDtypeStruct((64, steps, inputs), jnp.float32)


def last(params, x, **options):
    return jaxrnn.lstm(params, x, implementation="native", **options)[1].h.sum()


def masked(function):
    return lambda params, x: function(params, x, mask=x[..., 0] > 0, reverse=True)


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (last, {}),
        (last, {"steps": 87_601}),
        (last, {"layers": 3}),
        (masked(last), {}),
    ],
    ids=["year", "ten years", "stack", "masked"],
)
def test_inference_bounds_its_scratch(function, sizes):
    assert scratch(function, *year(**sizes)) <= 150 * MB


def test_chunks_shrink_for_the_rows_of_a_vmap():
    """On a CPU, XLA forms this narrow x·W and copies it."""
    assert scratch(jax.vmap(last, (None, 0)), *year()) <= 2 * 150 * MB


def test_chunk_size_bounds_the_scratch_of_training():
    assert scratch(jax.grad(functools.partial(last, chunk_size=128)), *year()) <= 200 * MB


def test_narrow_inputs_take_no_more_scratch_than_wide_ones():
    narrow, wide = (scratch(jax.grad(last), *year(steps=512, inputs=i)) for i in (8, 16))
    assert narrow <= 1.05 * wide


def test_explain_has_a_record_for_each_loop():
    def ops(function):
        report = jaxrnn.explain(function, *year(steps=8761))
        return [(r.op, r.reserve_bytes // (64 * 6 * 256 * 4)) for r in report if r.op != "matmul"]

    forward, backward = "lstm_forward", ("lstm_backward", 0)
    assert ops(last) == [(forward, 0)]
    assert ops(jax.grad(last)) == [(forward, 8761), backward]
    chunked = jax.grad(functools.partial(last, chunk_size=128))
    assert ops(chunked) == [(forward, 0), (forward, 128), backward]


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in {
        "CHUNK_FEWEST_STEPS": 4,
        "CHUNK_MOST_STEPS": 4,
        "UNCHUNKED_BYTES": 0,
    }.items():
        monkeypatch.setattr(tuning, name, value)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "options",
    [
        {"layers": 2, "mask": True, "reset_state": True, "return_all_states": True},
        {"reverse": True, "time_major": True, "state": False, "proj_size": 9},
    ],
    ids=["forward", "reverse"],
)
def test_inference_takes_chunks_and_training_does_not(options):
    problem = make_problem(steps=23, hidden=19, batch=6, lengths=True, resets=True, **options)
    results = run_with([FORWARD] * 2 * len(problem.params), problem.function(), *problem.arguments)
    assert_close(results, problem.expected()[0], problem.bound)
    problem.check()


def test_dropout_does_not_depend_on_chunk_size():
    key = np.asarray(jax.random.key_data(jax.random.key(0)))
    problem = make_problem("gru", layers=2, directions=2, steps=6, dropout=0.4, key=key)
    chunked = problem.replace(options=problem.options | {"chunk_size": 3})
    assert_close(chunked.run(), problem.run(), problem.bound)


def test_many_chunks_sum_a_16_bit_gradient_widely():
    make_problem("gru", steps=600, real="bfloat16", chunk_size=1).check()


def test_vmap_inside_a_gradient():
    problem = make_problem(lengths=True, resets=True, chunk_size=2)
    rows = functools.partial(jax.vmap, in_axes=(None, 0, 1, 0, 0), out_axes=(0, 1))
    actual = jax.jit(problem.with_gradients("native", rows))(*problem.arguments, problem.cotangents)
    assert_close(actual, problem.expected(), problem.bound)


def test_forward_mode():
    problem = make_problem("gru", chunk_size=2, precision="highest")
    tangent = np.float32(np.cos(problem.x * 7))

    def function(x):
        return (
            problem.function(None)(problem.params, x, *problem.arguments[2:])[1]
            * problem.cotangents[1]
        ).sum()

    _, (_, dx, _) = problem.replace(
        cotangents=(0 * problem.cotangents[0], problem.cotangents[1])
    ).expected()
    assert_close(jax.jvp(function, (problem.x,), (tangent,))[1], (dx * tangent).sum(), 1e-4)


@pytest.mark.parametrize("shape", ["b, 5, 7", "3, t, 7"])
def test_export_with_a_symbolic_size(shape):
    problem = make_problem("gru", state=False, mask=True, resets=True, reverse=True, chunk_size=2)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    flags = jax.ShapeDtypeStruct(x.shape[:2], bool)
    function = jax.jit(lambda x, r, m: problem.function("xla")(problem.params, x, None, None, r, m))
    exported = jax.export.export(function)(x, flags, flags)
    results = exported.call(problem.x, problem.resets, problem.mask)
    assert_close(results, problem.expected()[0], problem.bound)
