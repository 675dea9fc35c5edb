"""Derivatives that the user defines, kinks, and numbers that are not finite."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused import B, H, T, as_written, check, check_left, draw, looped, problem, with_gradients
from helpers import assert_close, tolerance
from jax import lax
from jax.custom_derivatives import SymbolicZero

import jaxrnn


@jax.custom_vjp
def straight_through(x):
    return jnp.sign(x)


straight_through.defvjp(lambda x: (straight_through(x), None), lambda _, g: (g,))


@jax.custom_jvp
def steeper(x):
    return jnp.tanh(x)


steeper.defjvp(lambda x, dx: (steeper(*x), 1.5 * dx[0] * (1 - steeper(*x) ** 2)))


@jax.custom_jvp
def scaled(x, by):
    return jnp.sin(x) * by


@functools.partial(scaled.defjvp, symbolic_zeros=True)
def _(primals, tangents):
    assert isinstance(tangents[1], SymbolicZero)
    return scaled(*primals), tangents[0] * 0.25


@jax.custom_vjp
def halved(x):
    return jnp.tanh(x)


halved.defvjp(lambda x: (jnp.tanh(x.value), None), lambda _, g: (g / 2,), symbolic_zeros=True)


@jax.custom_vjp
def clipped(limit, x):
    return x


clipped.defvjp(lambda limit, x: (x, limit), lambda limit, g: (None, jnp.clip(g, -limit, limit)))


@jax.custom_vjp
def both_ways(x):
    return jnp.tanh(x), x > 0


both_ways.defvjp(lambda x: ((jnp.tanh(x), x > 0), x), lambda x, g: (g[0] * jnp.cos(x),))

RULES = {
    "custom_vjp": straight_through,
    "custom_jvp": steeper,
    "symbolic zeros of a jvp": lambda z: scaled(z, 0.5),
    "symbolic zeros of a vjp": halved,
    "stop_gradient": lambda z: z / 2 + lax.stop_gradient(jnp.tanh(z) - z / 2),
    "clipped gradient": lambda z: clipped(0.3, jnp.tanh(z)),
    "two results": lambda z: jnp.where(*both_ways(z)[::-1], -0.5 * z),
}


@pytest.mark.parametrize("name", RULES)
def test_the_gradient_is_the_users(name):
    _, gradients = check(looped(lambda w, r, h, x: RULES[name](h @ r + x @ w)), *problem())
    assert all(np.any(g) for g in jax.tree.leaves(gradients))


def test_a_rule_holds_in_a_loop_with_no_product():
    def fn(h, x):
        return lax.scan(lambda h, x: (straight_through(h + x), None), h, x)[0]

    _, gradients = check(fn, *draw((H,), (T, H)))
    assert np.any(gradients[0][1])


def test_a_shared_argument_gets_the_sum_that_its_rule_gives():
    @jax.custom_vjp
    def above(v, threshold):
        return jnp.tanh(v - threshold)

    above.defvjp(lambda v, t: (above(v, t), v - t), lambda d, g: (g * d, -(g * d * d).sum(0)))

    def fn(threshold, *args):
        return looped(lambda w, r, h, x: above(h @ r + x @ w, threshold))(*args)

    check(fn, *draw((H,)), *problem())


def test_a_rule_that_is_not_pointwise_leaves_the_loop():
    @jax.custom_vjp
    def normalised(x):
        return x

    normalised.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))
    fn = looped(lambda w, r, h, x: normalised(jnp.tanh(h @ r + x @ w)))
    check_left(fn, *problem(), reason="rule of a custom function")


def test_a_clipped_gradient_is_never_clipped_in_parts():
    def shared(w, r, h, x):
        h = clipped(0.3, h)
        return h + jnp.tanh(h @ r + x @ w)

    check(looped(shared), *problem())
    of_weights = looped(lambda w, r, h, x: jnp.tanh(h @ clipped(0.1, r) + x @ w))
    check_left(of_weights, *problem(), reason="differ from step to step")
    check(looped(lambda w, r, h, x: jnp.tanh(h @ r + x @ w + clipped(0.1, w[0]))), *problem())


def test_weights_with_a_linear_rule_are_shared():
    check(looped(lambda w, r, h, x: jnp.tanh(h @ (straight_through(r) / 8) + x @ w)), *problem())


def test_second_derivatives_use_a_rule_that_calls_its_own_function():
    fn, (w, r, h, x) = looped(lambda w, r, h, x: steeper(h @ r + x @ w)), problem()

    def unrolled(w, r, h, x):  # in a scan, JAX forgets the rule at the second derivative
        return [functools.reduce(lambda h, x: steeper(h @ r + x @ w), x, h)]

    def curvature(fn):
        slope = jax.grad(lambda r: fn(w, r, h, x)[0].sum())
        return jax.jit(jax.grad(lambda r: (slope(r) ** 2).sum()))(r)

    assert_close(curvature(jaxrnn.fuse(fn, implementation="native")), curvature(unrolled), 1e-5)


def test_a_loop_within_a_custom_vjp_is_fused_in_its_rules_too():
    inner = looped(lambda w, r, h, x: jnp.tanh(h @ r + x @ w))
    fn = jax.custom_vjp(lambda *args: inner(*args))
    fn.defvjp(
        lambda *args: (inner(*args), args),
        lambda args, g: (*(2 * a for a in args[:3]), g[1][..., :5]),
    )
    check(fn, *problem(), loops=None)
    report = jaxrnn.explain(with_gradients(jaxrnn.fuse(fn, implementation="native")), *problem())
    assert [record.implementation for record in report] == ["native"]


@pytest.mark.filterwarnings("ignore:fuse. no loop was fused")
def test_a_loop_within_a_custom_jvp_keeps_its_rule():
    inner = looped(lambda w, r, h, x: jnp.tanh(h @ r + x @ w))
    fn = jax.custom_jvp(lambda *args: inner(*args))
    fn.defjvp(lambda args, dots: jax.jvp(inner, args, tuple(2 * dot for dot in dots)))
    check(fn, *problem(), loops=0, implementation=None)
    (record,) = jaxrnn.explain(jaxrnn.fuse(fn, implementation="native"), *problem())
    assert record.implementation == "native"


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (jax.nn.relu, 0),
        (lambda z: jnp.maximum(z, 0), 0.5),
        (jnp.abs, 1),
        (lambda z: jnp.clip(z, 0, 1), None),
    ],
)
def test_the_slope_at_a_kink_is_jaxs(function, slope):
    def last(r, x):
        step = lambda h, x: (function(h @ r + x), None)  # noqa: E731
        return jaxrnn.scan(step, jnp.zeros((B, H)), x, implementation="native")[0].sum()

    found = jax.jit(jax.grad(last, 1))(*draw((H, H)), jnp.zeros((2, B, H)))
    np.testing.assert_array_equal(found[-1], jax.grad(function)(0.0) if slope is None else slope)


def same_numbers(fn, *args):
    """NaN and infinity where the loop as written has them, and nowhere else."""
    actual = jax.jit(with_gradients(jaxrnn.fuse(fn, implementation="native")))(*args)
    for a, e in zip(*map(jax.tree.leaves, (actual, as_written(fn, *args))), strict=True):
        np.testing.assert_allclose(a, e, rtol=0, atol=50 * tolerance("float32", "highest"))
    return actual


def test_a_nan_that_is_reset_stays_away():
    def fn(w, r, h, x):
        def step(h, inputs):
            return (jnp.tanh(jnp.where(inputs[1][:, None], 0, h) @ r + inputs[0] @ w),) * 2

        return lax.scan(step, h, (x, jnp.arange(T * B).reshape(T, B) % 5 == 0))

    w, r, h, x = problem()
    h[0] = np.nan
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(same_numbers(fn, w, r, h, x)))


def test_an_overflow_in_a_branch_not_taken_gives_the_same_nans():
    def step(w, r, h, x):
        z = h @ r + x @ w + jnp.array([[200.0], [0], [0]])
        return jnp.where(z > 100, 0.5, jnp.tanh(jnp.exp(z)))

    (_, ys), _ = same_numbers(looped(step), *problem())
    assert np.isfinite(ys).all()


def test_a_cond_keeps_the_nans_of_its_other_branch_from_the_gradient():
    def step(w, r, h, x):
        z = jnp.tanh(h @ r + x @ w)
        z = lax.cond(x[0, 0] > 2, lambda z: jnp.sqrt(z - 5), lambda z: z / 2, z)
        return z + lax.cond(x[0, 0] > 2, lambda x: jnp.sqrt(x - 5), jnp.sin, x[:, :1])

    check(looped(step), *problem())


def test_a_step_that_a_cond_skips_may_have_nans_in_its_input():
    def step(w, r, h, x):
        run = lambda: jnp.sqrt(jax.nn.sigmoid(jnp.hstack([h, x]) @ jnp.vstack([r, w]) + w[0]))  # noqa: E731
        return lax.cond(jnp.isnan(x).any(), lambda: h, run)

    w, r, h, x = problem()
    x[[0, 3]] = np.nan
    check(looped(step), w, r, h, x)


def test_literals_that_are_not_ordinary_numbers():
    def step(w, r, h, x):
        z = jnp.tanh(h @ r + x @ w)
        z = jnp.minimum(jnp.where(z > 2, jnp.nan, z), jnp.inf) + jnp.exp(
            jnp.where(z < 2, -jnp.inf, 1)
        )
        return z + jnp.tanh(1 / jnp.where(z < 2, -0.0, 0.0)) / 4

    check(looped(step), *problem())


def test_a_result_with_no_cotangent_adds_no_nan():
    def fn(w, r, h, x):
        def step(carry, x):
            h = jnp.tanh(carry[0] @ r + x @ w)
            return (h, carry[1] / 2 + jnp.sqrt(h - h)), jnp.sqrt(h - h)

        return lax.scan(step, (h, h), x)

    def first(*args):
        return jaxrnn.fuse(fn, implementation="native")(*args)[0][0]

    assert_close(
        jax.jit(with_gradients(first))(*problem()),
        as_written(lambda *args: fn(*args)[0][0], *problem()),
        tolerance("float32", "highest"),
    )
