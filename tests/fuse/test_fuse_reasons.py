"""A reason names the user's operation and its line, whatever the sizes are."""

import re
import time

import jax
import jax.numpy as jnp
import optax
import pytest
from answers import loop, obstacle
from jax.extend.core import Primitive

import jaxrnn

HERE = f"(at {__file__}:"


@pytest.mark.parametrize("hidden", [20, 32, 100])
def test_a_roll_is_not_counted_as_states(hidden):
    step = lambda h, x, r: jnp.tanh(jnp.roll(h, 1, 1) @ r + x + jnp.roll(h, 1, 1))  # noqa: E731
    reason = obstacle(*loop(step, hidden=hidden, dtype="float32"))
    assert f"in `roll_static` {HERE}" in reason
    assert "between units" in reason


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda h, x, r: (h * 1j + x).astype(h.dtype), f"complex numbers, in `mul` {HERE}"),
        (lambda h, x, r: h @ r + x, f"complex numbers, in `dot_general` {HERE}"),
    ],
)
def test_a_complex_carry(step, reason):
    assert reason in obstacle(*loop(step, dtype="complex64"))


def test_an_operation_that_no_kernel_has():
    step = lambda h, x, r: jax.lax.lgamma(3 + jnp.tanh(h @ r + x))  # noqa: E731
    assert f"`lgamma` {HERE}" in obstacle(*loop(step, dtype="float32"))


def test_the_reason_for_ctc_does_not_change_with_the_size():
    def reason(steps, rows, labels):
        shapes = (rows, steps, 6), (rows, steps), (rows, labels), (rows, labels)
        args = map(jax.ShapeDtypeStruct, shapes, ("f4", "f4", "i4", "f4"))
        return obstacle(optax.ctc_loss, *args)

    (only,) = {reason(70, 2, 32), reason(500, 32, 256), reason(40, 3, 20)}
    assert "`concatenate` (at " in only


def test_the_time_to_split_a_product_grows_in_step_with_the_operations_before_it():
    def step(h, x, r):
        v = jnp.hstack([x, h])
        for _ in range(6):
            v = jnp.where(v > 0, v, v * v)
        return jnp.tanh(v @ jnp.vstack([r, r]))

    fn, *args = loop(step, dtype="float32")
    jaxrnn.explain(jaxrnn.fuse(loop(lambda h, x, r: jnp.tanh(h @ r + x))[0]), *args)  # warms JAX
    start = time.process_time()
    (record,) = jaxrnn.explain(jaxrnn.fuse(fn, implementation="native"), *args)
    assert record.implementation == "native"
    assert time.process_time() - start < 1.5


def many_obstacles(h, x, r):
    h = jax.lax.lgamma(h @ r + x)
    h = jax.nn.standardize(h, axis=0)
    h = jnp.sort(h)
    h = jnp.roll(h, 1, 1)
    jax.debug.print("{}", h)
    h = jnp.cumsum(h, 1)
    return h @ (r * x[0])


def test_a_reason_gives_every_obstacle_once_with_its_line():
    reason = obstacle(*loop(many_obstacles, rows=6, dtype="float32"))
    given = re.split(r"\(\d\) ", reason)[1:]
    first = many_obstacles.__code__.co_firstlineno
    words = ("`lgamma`", "over rows", "`sort`", "roll", "effects", "`cumsum`", "step to step")
    for line, word in enumerate(words, first + 1):
        (own,) = (one for one in given if word in one)
        assert f"{HERE}{line})" in own
    assert len(given) == len(words)
    assert "mask the operand" in reason


def test_the_obstacles_of_two_layers_are_both_given():
    def fn(r, h, xs):
        def step(carries, x):
            low = jax.lax.lgamma(carries[0] @ r + x)
            return (low, jax.lax.digamma(carries[1] @ r + low)), None

        return jax.lax.scan(step, (h, h), xs)

    reason = obstacle(fn, *loop(None, dtype="float32")[1:])
    assert re.search(r"\(1\) .*`lgamma`.* \(2\) .*`digamma`", reason)


def test_another_librarys_primitive_is_not_taken_for_an_operation_of_its_name():
    own = Primitive("same")
    own.def_abstract_eval(lambda x: x)
    assert "`same`" in obstacle(*loop(lambda h, x, r: own.bind(h @ r + x), dtype="float32"))


def test_what_lies_behind_an_obstacle_is_looked_at_only_once():
    def fn(r, h, xs):
        def step(h, x):
            v = h @ r[:, :5]
            for _ in range(40):
                v = jnp.sin(v) + jnp.cos(v)
            return jnp.tanh(x + r[v.argsort(1)[:, 0]]), v

        return jax.lax.scan(step, h, xs)

    start = time.process_time()
    assert "`sort`" in obstacle(fn, *loop(None, dtype="float32")[1:])
    assert time.process_time() - start < 5
