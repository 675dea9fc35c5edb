"""Tests that test_fuse_hijax.py runs in a process of their own, with the options that it sets."""

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import pytest
from fused import B, H, T, check, decide, draw, reasons
from helpers import assert_close, launches, make_problem, run_with, scratch

import jaxrnn


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.3, 0.3),))


def loop(activation=jnp.tanh, around_step=lambda step: step):
    def run(r, h, xs):
        return jax.lax.scan(around_step(lambda h, x: (activation(h @ r + x),) * 2), h, xs)[1]

    return run


def with_doubled_tangent(function):
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda args, tangents: (custom(*args), 2 * jax.jvp(function, args, tangents)[1]))
    return custom


def named(a):
    return jnp.tanh(jax.ad_checkpoint.checkpoint_name(a, "sum"))


LOOPS = {
    "relu": loop(jax.nn.relu),
    "own_jvp": loop(with_doubled_tangent(jnp.tanh)),
    "own_vjp": loop(lambda a: clipped_gradient(jnp.tanh(a))),
    "mapped_rule": loop(jax.vmap(jax.nn.relu)),
    "checkpoint_inside": loop(named, jax.checkpoint),
    "checkpoint_around": jax.checkpoint(loop(jax.nn.softplus)),
}
ARGUMENTS = draw((H, H), (B, H), (T, B, H))


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_fused(name):
    (record,) = jaxrnn.explain(jaxrnn.fuse(LOOPS[name], implementation="native"), *ARGUMENTS)
    assert record.implementation == "native"
    check(LOOPS[name], *ARGUMENTS, loops=None if "checkpoint" in name else 1)


def test_chunk_size_still_bounds_the_memory_of_a_gradient():
    shapes = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((H, H), (B, H), (4096, B, H))]

    def kept_bytes(**options):
        fused = jaxrnn.fuse(LOOPS["relu"], implementation="native", **options)
        kept = jax.eval_shape(lambda *arguments: jax.vjp(fused, *arguments)[1], *shapes)
        return sum(4 * a.size for a in jax.tree.leaves(kept))

    inputs = 4 * shapes[-1].size  # which the chunks run on again
    assert kept_bytes(chunk_size=64) < 1.1 * inputs < kept_bytes()


def test_a_loop_that_is_left_for_its_gradient_keeps_its_checkpoints(monkeypatch):
    decide(monkeypatch, lambda use: T if use.with_tangents is None else 0)

    def of_gradient(fn):
        return scratch(jax.grad(lambda *arguments: fn(*arguments).sum()), *ARGUMENTS)

    fn = loop(lambda a: jnp.tanh(jnp.sin(a)), jax.checkpoint)
    assert of_gradient(jaxrnn.fuse(fn)) == of_gradient(fn)


def test_a_loop_with_a_cond_and_a_custom_function_can_stay(monkeypatch):
    decide(monkeypatch, lambda use: 0)

    def fn(r, h, xs):
        def step(h, x):
            return (jax.nn.relu(h @ r + jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x)),) * 2

        return jax.lax.scan(jax.checkpoint(step), h, xs)[1]

    assert_close(jaxrnn.fuse(fn)(*ARGUMENTS), fn(*ARGUMENTS), 1e-6)


def test_a_loop_that_is_left_within_a_checkpoint_has_its_record():
    (reason,) = reasons(jax.checkpoint(loop(lambda a: jnp.cumsum(a, -1))), *ARGUMENTS)
    assert "cumsum" in reason


def test_a_named_layer():
    problem = make_problem("rnn", activation="relu")
    given = *problem.arguments, problem.cotangents
    actual = run_with(launches("native"), problem.with_gradients("native"), *given)
    assert_close(actual, problem.expected(), problem.bound)
    layer = jaxrnn.Layer(jaxrnn.rnn, problem.params, activation=jax.nn.softplus)
    (record,) = jaxrnn.explain(jax.checkpoint(lambda x: layer(x)), problem.x)
    assert record.implementation == "native"


def test_the_options_took_effect():
    (equation,) = jax.make_jaxpr(jax.checkpoint(jnp.sin))(1.0).eqns
    assert equation.primitive.name == "call_hi_primitive"
