"""Memory, and loops far larger than real ones."""

import functools
import re
import time

import jax
import jax.numpy as jnp
import pytest
from fused import (
    B,
    H,
    T,
    as_written,
    check,
    draw,
    elman,
    in_float64,
    looped,
    problem,
    reasons,
    with_gradients,
)
from helpers import assert_close, scratch, tolerance
from jax import lax

import jaxrnn
from jaxrnn._core import jaxprs
from jaxrnn._fuse import memory

native = functools.partial(jaxrnn.fuse, implementation="native")


def shapes(*sizes):
    return [jax.ShapeDtypeStruct(size, jnp.float32) for size in sizes]


def language_model(r, out, h, x):
    def step(carry, x):
        h = jnp.tanh(carry[0] @ r + x)
        return (h, carry[1] + jax.nn.log_softmax(h @ out)[:, 0].mean()), None

    return lax.scan(step, (h, jnp.zeros((), h.dtype)), x)[0][1]


def noisy(r, h, steps):
    def step(carry, _):
        key, own = jax.random.split(carry[1])
        return (jnp.tanh(carry[0] @ r + jax.random.normal(own, h.shape)), key), None

    return lax.scan(step, (h, jax.random.key(0)), length=steps)[0][0]


def test_a_large_read_out_moves_in_chunks():
    args = shapes((H, H), (H, 32_000), (32, H), (1000, 32, H))
    assert scratch(native(language_model), *args) < memory.ALWAYS_ALLOWED


def test_noise_is_drawn_in_chunks():
    fn = native(functools.partial(noisy, steps=100_000))
    assert scratch(fn, *shapes((H, H), (4096, H))) < memory.ALWAYS_ALLOWED


def test_a_training_loop_around_it_takes_no_more():
    def train(r, out, h, xs):
        slope = jax.grad(native(language_model))
        return lax.scan(lambda r, x: (r - slope(r, out, h, x), None), r, xs)[0]

    few, many = (shapes((H, H), (H, 1000), (B, H), (n, T, B, H)) for n in (2, 1000))
    assert scratch(jaxrnn.fuse(train), *many) < 2 * scratch(jaxrnn.fuse(train), *few)


def test_one_step_that_is_too_large_leaves_the_loop():
    (reason,) = reasons(language_model, *shapes((H, H), (H, 32_000), (4096, H), (T, 4096, H)))
    assert re.search(r"estimated [\d,]+ MB of scratch memory, and the loop as written", reason)


@pytest.mark.parametrize("reverse", [False, True])
def test_chunks_that_do_not_divide_the_steps_give_the_same_results(monkeypatch, reverse):
    def fn(w, r, h, x):
        def step(carry, x):
            h = jnp.tanh(carry[0] @ r + x @ w + carry[1] / 20)
            return (h, carry[1] + 1, carry[0]), h + carry[2]

        return lax.scan(step, (h, 0, h), x, reverse=reverse)

    monkeypatch.setattr(memory, "steps_at_once", lambda *_: 3)
    check(fn, *problem(steps=8), loops=2, expected=as_written(fn, *problem(steps=8)))


def chain(x, count):
    for _ in range(count):
        x = lax.sin(x)
    return x


def many_carries(w, r, h, x):
    def step(states, x):
        first = jnp.tanh(sum(states) @ r + x @ w)
        return [first, *(a / 2 + b for a, b in zip(states[1:], states, strict=False))], None

    return lax.scan(step, [h] * 100, x)[0]


def nested(depth):
    def fn(w, r, h, x):
        inner = nested(depth - 1)
        return lax.scan(lambda h, _: (inner(w, r, h, x)[0], None), h, length=1)

    return fn if depth else elman


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (looped(lambda w, r, h, x: chain(h @ r + x @ w, 10_000)), "the limit is 5000"),
        (looped(lambda w, r, h, x: chain(h @ r + x @ w, 2000)), "the limit is 1000"),
        (looped(lambda w, r, h, x: jnp.tanh(h @ r + chain(x, 2000) @ w)), None),
        (many_carries, "limit"),
        (nested(20), None),
        (nested(40), "more than 32 loops"),
    ],
)
@pytest.mark.filterwarnings("ignore:fuse. no loop was fused")
@pytest.mark.usefixtures("no_row_kernels")
def test_a_huge_loop_is_fused_or_left_with_its_limit_in_seconds(fn, reason):
    start = time.process_time()
    report = jaxrnn.explain(native(fn) if reason is None else jaxrnn.fuse(fn), *problem())
    assert time.process_time() - start < 20
    assert report[-1].implementation == ("native" if reason is None else "xla")
    assert reason is None or reason in report[-1].reason


def crowded(products=1, gates=1, states=1, vectors=1, sequences=1):
    """A loop with so many of each, all on one cycle, and its arguments."""

    def fn(matrices, biases, first, xs):
        def step(hs, x):
            h = sum(hs) / states
            for r in matrices:
                h = jnp.tanh(sum(map(jnp.sin, jnp.split(h @ r, gates, -1))) / gates + h)
            for term in (*biases, *x):
                h = jnp.tanh(h + term / 4)
            return [jnp.tanh(h + old) for old in hs], h

        return lax.scan(step, first, xs)

    sizes = (
        [(H, gates * H)] * products,
        [(H,)] * vectors,
        [(B, H)] * states,
        [(T, B, H)] * sequences,
    )
    return fn, *(draw(*some, seed=k) for k, some in enumerate(sizes))


@pytest.mark.parametrize(
    "counts",
    [{"products": 16}, {"products": 3, "gates": 16}, {"states": 20}, {"vectors": 40}],
    ids=str,
)
def test_a_loop_near_the_limits_has_the_right_gradient(counts):
    check(*crowded(**counts))


def test_so_it_has_with_the_most_products_under_vmap():
    fn, matrices, biases, first, xs = crowded(products=16)
    axes = None, None, 0, None
    mapped = jax.vmap(native(fn), axes), jax.vmap(fn, axes)
    arguments = matrices, biases, [jnp.stack([first[0], -first[0]])], xs
    actual = jax.jit(with_gradients(mapped[0]))(*arguments)
    assert_close(actual, in_float64(mapped[1], *arguments), tolerance("float32"))


def test_the_program_does_not_grow_with_the_steps():
    def size(steps):
        jaxpr = jax.make_jaxpr(native(elman))(*problem(steps=steps))
        return sum(1 for eqn in jaxpr.eqns for _ in jaxprs.nested(eqn))

    assert size(10) == size(500) == size(10_000) - 1  # one more, which chooses the chunks
    assert size(200_000) == size(400_000)
