"""On a GPU, a float32 loop gives up as much of its speed as its slowest values need."""

import dataclasses

import jax
import numpy as np
import pytest
from cards import CARDS, as_if_on
from helpers import FORWARD, assert_close, kernels, run_on_the_cpu, tolerance

import jaxrnn
from benchmarks.corpus.measure import Job
from benchmarks.unusual_values import draw, lstm, trained, unusual
from jaxrnn._cost.estimate import estimate
from jaxrnn._cost.rates import Machine


@pytest.fixture(autouse=True)
def exact():
    """In the place of this folder's fixture: true float32 never goes by way of float16."""


def on_an_h100(fn, rows, units, features, steps=128, dtype="float32"):
    """The first loop's record, and whether any product around the loops runs as float16."""
    shapes = (features, 4 * units), (units, 4 * units), (steps, rows, features or 4 * units)
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    with as_if_on(CARDS["h100"]):
        at_worst = dataclasses.replace(Machine.default(), worst_values=True)
        work = estimate(jax.make_jaxpr(fn)(*arguments), at_worst).work
        return jaxrnn.explain(fn, *arguments)[0], work["redone_multiply_add"] > 0


@pytest.mark.parametrize(
    ("sizes", "windows", "float16"),
    [
        ((32, 128, 32), False, False),
        ((16, 512, 512), False, True),
        ((64, 2048, 2048), False, False),
        ((512, 512, 0), True, False),
        ((256, 512, 32), True, False),
        ((512, 1024, 1024), True, False),
    ],
)
def test_inference(sizes, windows, float16):
    record, has_float16 = on_an_h100(jaxrnn.fuse(lstm), *sizes)
    assert record.implementation == "native"
    assert ("XLA's scan is the backup" in record.reason, has_float16) == (windows, float16)


@pytest.mark.parametrize(("sizes", "float16"), [((64, 512, 512), True), ((512, 1024, 1024), False)])
def test_training(sizes, float16):
    record, has_float16 = on_an_h100(trained(jaxrnn.fuse(lstm)), *sizes)
    assert (record.implementation, has_float16) == ("native", float16)
    assert "backup" not in record.reason


@pytest.mark.parametrize("loop", ["sampled_decoder", "frame_feedback_decoder", "sparse_reservoir"])
def test_the_benchmarks_decoders_are_taken(loop):
    with as_if_on(CARDS["h100"]):
        _, fused, arguments, _ = Job("dense", loop, "real", 0, False, None).programs()
        assert {r.implementation for r in jaxrnn.explain(fused, *arguments)} == {"native"}


def test_native_gives_up_nothing():
    record, has_float16 = on_an_h100(jaxrnn.fuse(lstm, implementation="native"), 512, 1024, 1024)
    assert has_float16
    assert "backup" not in record.reason


def test_a_loop_too_short_to_pay_for_asking_the_host_stays():
    record, _ = on_an_h100(jaxrnn.fuse(lstm), 512, 512, 0, steps=16)
    assert record.kernel == "as written"
    assert "values that float16 cannot hold" in record.reason


@pytest.mark.gpu
def test_a_large_layer_in_windows_is_right_on_any_values():
    """The first row meets no NaN, and is held to float64."""
    ordinary = draw("512,512,0", 128)
    program = jax.jit(jaxrnn.fuse(lstm)).lower(*ordinary).compile()
    if not kernels(program):
        pytest.skip("on this card the loop stays")
    assert len(kernels(program)) > 1
    assert set(kernels(program)) == {FORWARD}
    for w, r, xs in (ordinary, *unusual(*ordinary)):
        with jax.enable_x64():
            expected = np.asarray(run_on_the_cpu(lstm, *map(np.float64, (w, r, xs[:, :2]))))
        actual = np.asarray(program(w, r, xs)[:, :2])
        assert (np.isnan(actual) == np.isnan(expected)).all()
        assert_close(*map(np.nan_to_num, (actual, expected)), tolerance("float32"))
