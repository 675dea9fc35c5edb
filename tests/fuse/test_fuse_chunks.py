"""The memory of fused loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BACKWARD, FORWARD, assert_close, random_like, run_with, scratch, tolerance
from jax import lax

import jaxrnn

MB = 10**6


def shapes(steps, *rows, hidden=256):
    sizes = (8, 4 * hidden), (hidden, 4 * hidden), (steps, *rows, 8)
    return [jax.ShapeDtypeStruct(size, jnp.float32) for size in sizes]


def lstm(w, r, xs, keep=1, scan=lax.scan):
    """The last h, and every c. It counts its steps."""

    def step(carry, x):
        h, c, t = carry
        i, f, g, o = jnp.split(x @ w + (h * keep) @ r, 4, axis=-1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g + t.astype(c.dtype) / 8)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c, t + 1), c

    zeros = jnp.zeros((*xs.shape[1:-1], len(r)), r.dtype)
    (h, *_), cs = scan(step, (zeros, zeros, jnp.int32(0)), xs)
    return h, cs


def last(*arguments):
    return lstm(*arguments)[0].sum()


def in_float64(function, *arguments):
    with jax.enable_x64():
        return jax.jit(function)(*(a.astype(np.float64) for a in arguments))


def test_inference_bounds_its_scratch():
    assert scratch(jaxrnn.fuse(last, implementation="native"), *shapes(8760, 64)) <= 150 * MB


def test_chunk_size_bounds_the_scratch_of_training():
    fused = jaxrnn.fuse(last, implementation="native", chunk_size=128)
    assert scratch(jax.grad(fused, (0, 1)), *shapes(8760, 64)) <= 200 * MB


@pytest.mark.parametrize("reverse", [False, True])
def test_chunks_keep_the_results(reverse):
    def both(scan, *arguments):
        results, pull = jax.vjp(
            lambda *a: lstm(*a, 1, functools.partial(scan, reverse=reverse)), *arguments
        )
        return results, pull(results)

    arguments = random_like(shapes(7, 3, hidden=16), np.random.default_rng(0), 0.5)
    scan = functools.partial(jaxrnn.scan, implementation="native", chunk_size=3)
    actual = run_with([FORWARD] * 4 + [BACKWARD] * 2, functools.partial(both, scan), *arguments)
    assert_close(
        actual, in_float64(functools.partial(both, lax.scan), *arguments), tolerance("float32")
    )


def test_chunk_size_reaches_an_inner_scan_and_is_checked():
    inner = functools.partial(lstm, scan=functools.partial(jaxrnn.scan, implementation="native"))
    text = jax.jit(jaxrnn.fuse(inner, chunk_size=3)).lower(*shapes(7, 3, hidden=16)).as_text()
    assert "stablehlo.while" in text
    assert "7x3x1x64" not in text
    with pytest.raises(ValueError, match="fuse: chunk_size is 0, but must be at least 1"):
        jaxrnn.fuse(lstm, chunk_size=0)


def test_a_locked_dropout_mask_under_vmap_copies_no_weights():
    mapped = functools.partial(jax.vmap, in_axes=(None, None, 1, 0))

    def gradient(function):
        return jax.grad(lambda *a: mapped(function)(*a).sum(), (0, 1, 3))

    fused = gradient(jaxrnn.fuse(last, implementation="native"))
    rows = 256  # enough for the copies to dwarf the 32 MiB that XLA may reserve for cuBLAS
    w, r, xs = shapes(4, rows)
    keep = jax.ShapeDtypeStruct((rows, 256), "f4")
    assert scratch(fused, w, r, xs, keep) < rows / 4 * r.size * 4

    small = [*shapes(4, 3, hidden=16), jax.ShapeDtypeStruct((3, 16), "f4")]
    arguments = random_like(small, np.random.default_rng(0), 0.5)
    actual = run_with([FORWARD, BACKWARD], fused, *arguments)
    assert_close(actual, in_float64(gradient(last), *arguments), tolerance("float32"))


def leaky(r, xs):
    """Its state changes by less than bfloat16 can tell in one step."""

    def step(h, x):
        return h + (jnp.tanh(h @ r + x) - h) / 512, None

    return lax.scan(step, jnp.ones(xs.shape[1:], xs.dtype), xs)[0]


def in_bfloat16(steps):
    sizes = [jax.ShapeDtypeStruct(size, jnp.float32) for size in [(8, 8), (steps, 2, 8)]]
    return [a.astype(jnp.bfloat16) for a in random_like(sizes, np.random.default_rng(0), 0.3)]


def test_a_16_bit_carry_is_not_rounded_between_chunks():
    arguments = in_bfloat16(200)
    chunked = jaxrnn.fuse(leaky, implementation="native", chunk_size=1)
    actual = run_with([FORWARD], chunked, *arguments)
    assert actual.dtype == jnp.bfloat16
    assert_close(actual, in_float64(leaky, *arguments), 4e-3)


def test_a_16_bit_weight_sums_its_gradient_over_chunks_in_float32():
    def total(r, xs):
        ys = lax.scan(lambda h, x: (jnp.tanh(h @ r + x + 1),) * 2, xs[0], xs)[1]
        return ys.sum(dtype=jnp.promote_types(ys.dtype, jnp.float32))

    arguments = in_bfloat16(1000)  # a sum in bfloat16 stops growing after 256 like terms
    chunked = jax.grad(jaxrnn.fuse(total, implementation="native", chunk_size=1))
    actual = run_with([FORWARD] * 2 + [BACKWARD], chunked, *arguments)
    assert_close(actual, in_float64(jax.grad(total), *arguments), tolerance("bfloat16"))


@pytest.mark.parametrize("stopped", [False, True])
def test_a_metric_that_is_nan_leaves_the_gradient_of_chunks_alone(stopped):
    def loss(r, xs):
        def step(carry, x):
            h = jnp.tanh(carry[0] @ r + x)
            seen = lax.stop_gradient(h) if stopped else h
            return (h, 0.9 * carry[1] + seen * jnp.nan), None

        h, metric = lax.scan(step, (xs[0], xs[0]), xs)[0]
        return h.sum(), metric if stopped else None

    def python_loop(r, xs):
        return functools.reduce(lambda h, x: jnp.tanh(h @ r + x), xs, xs[0]).sum()

    arguments = [a.astype(np.float32) for a in in_bfloat16(7)]
    chunked = jaxrnn.fuse(loss, implementation="native", chunk_size=3)
    assert "native" in {r.implementation for r in jaxrnn.explain(chunked, *arguments)}
    actual, _ = jax.jit(jax.grad(chunked, has_aux=True))(*arguments)
    assert_close(actual, in_float64(jax.grad(python_loop), *arguments), tolerance("float32"))
