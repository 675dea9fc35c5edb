"""Which loops `fuse` gives to a row kernel on an H100, and what it says of the others."""

import jax
import jax.numpy as jnp
import pytest
from cards import CARDS, as_if_on
from jax import lax

import jaxrnn
from benchmarks.corpus import rows
from benchmarks.corpus.measure import Job
from jaxrnn._rows import operation
from jaxrnn._runtime import native


@pytest.fixture
def h100():
    with as_if_on(CARDS["h100"]):
        yield


def records_of(table, loop, training):
    job = Job(table, loop, "real", 0, training, None)
    with job.settings():
        _, fused, shapes, _ = job.programs()
        return [record for record in jaxrnn.explain(fused, *shapes) if record.op != "matmul"]


@pytest.mark.parametrize("loop", rows.TABLE)
def test_the_benchmarks_loops_are_taken(loop, h100):
    trains = rows.TABLE[loop].trains
    assert [record.kernel for record in records_of("rows", loop, trains)] == ["rows"] * (1 + trains)


@pytest.mark.parametrize("chunk_size", [None, 10])
def test_a_loop_with_large_weights_is_not(chunk_size, h100):
    def fn(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(jnp.sort(h) @ w + x),) * 2, xs[0], xs)

    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((1024, 1024), (100, 512, 1024)))
    (record,) = jaxrnn.explain(jaxrnn.fuse(fn, chunk_size=chunk_size), *shapes)
    assert record.kernel == "as written"
    assert "would not be clearly faster" in record.reason


def test_another_kernel_is_replaced_only_for_a_clear_gain(h100):
    assert [record.kernel for record in records_of("matrices", "matrix_memory", True)] == [
        "rows"
    ] * 2
    records = records_of("sweep", "average:2000x256x64:float32", True)
    assert [record.kernel for record in records] == ["pointwise"] * 2


def sorted_loop(size, extra=lambda h: h):
    def fn(h):
        return lax.scan(lambda h, _: (extra(jnp.cumsum(h)), None), h, length=9)[0]

    return fn, jax.ShapeDtypeStruct((size,), "float32")


@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        (sorted_loop(40_000), "40,000 numbers of its state depend on each other.* at most 32,768"),
        (sorted_loop(30_000), "its step needs .* which is past what one block of a GPU has"),
        (
            sorted_loop(8, lambda h: jnp.fft.fft(h).real),
            r"cannot compute `fft` \(at .*choice.py:\d+\)",
        ),
        (sorted_loop(8, lambda h: h + lax.while_loop(jnp.isnan, jnp.sin, 1.0)), "compute `while`"),
        (sorted_loop(8, lambda h: h * (1j * h).max().real), "`reduce_max` of complex numbers"),
        (sorted_loop(8, lambda h: h * jnp.dot(h, h, precision="F64_F64_F64")), "summed in float64"),
        (
            sorted_loop(8, lambda h: h * jax.random.uniform(jax.random.key(0, impl="rbg"), (8,))),
            "on the type key<rbg>",
        ),
    ],
)
def test_a_limit_is_the_reason(loop, reason, h100):
    with pytest.raises(jaxrnn.NotFused, match=reason):
        jaxrnn.explain(jaxrnn.fuse(loop[0], implementation="native"), loop[1])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about the CPU")
def test_a_cpu_gets_no_row_kernel(monkeypatch):
    monkeypatch.setattr(operation, "PLATFORMS", native.GPU_PLATFORMS)
    with pytest.warns(UserWarning, match="no loop was fused"):
        (record,) = jaxrnn.explain(jaxrnn.fuse(sorted_loop(8)[0]), sorted_loop(8)[1])
    assert "row kernel" not in record.reason


def test_of_loops_that_are_deeply_nested_only_the_innermost_are_offered(h100):
    def nested(depth, h):
        if not depth:
            return jnp.tanh(jnp.roll(h, 1))
        return lax.scan(lambda h, _: (nested(depth - 1, h), None), h, length=2)[0]

    h = jax.ShapeDtypeStruct((8,), "float32")
    records = jaxrnn.explain(jaxrnn.fuse(lambda h: nested(20, h)), h)
    assert [record.kernel for record in records] == ["as written"] * 15 + ["rows"]
