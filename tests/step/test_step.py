"""A step as a value: how it prints, compares and verifies, and its way to and from a jaxpr."""

import dataclasses
import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cells import trace

from jaxrnn._step import step as module
from jaxrnn._step.evaluation import evaluate
from jaxrnn._step.step import Step, UnsupportedStep, Value, apply, port
from jaxrnn._step.tracing import from_jaxpr


def step_of(function, dtype="float32"):
    step = trace(lambda x: {"y": [function(*x)]}, x=[port(dtype)])
    step.verify()
    return step


def with_derivative(derivative):
    """The identity, with a derivative of its own."""
    function = jax.custom_jvp(lambda x: x)
    function.defjvps(lambda dx, _, x: derivative(x) * dx)
    return function


def with_backward(backward):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, d: (backward(d),))
    return function


def test_the_example_prints_as_shown():
    assert doctest.testmod(module) == (0, 3)


def test_a_call_prints_its_name():
    assert str(step_of(lambda x: jax.nn.relu(x) > 2)).splitlines() == [
        "step(x: f32)",
        "  v0 = custom_jvp_call(x[0], relu)",
        "  v1: bool = gt(v0[0], 2)",
        "  return y: v1",
    ]


FUNCTIONS = [
    lambda x: x + 0.0,
    lambda x: x + -0.0,
    lambda x: x + np.nan,
    lambda x: 0.0 + x,
    lambda x: x**2,
    lambda x: x**3,
    lambda x: x.astype(jnp.float16),
    lambda x: x.astype(jnp.bfloat16),
    lambda x: jnp.maximum(x, 0),
    lambda x: jax.nn.relu(x),
    lambda x: with_derivative(jnp.sin)(x),
    lambda x: with_derivative(jnp.cos)(x),
    # These two differ only in the second derivative.
    lambda x: with_derivative(with_derivative(jnp.sin))(x),
    lambda x: with_derivative(with_derivative(jnp.cos))(x),
    lambda x: with_backward(lambda d: jnp.clip(d, -1, 1))(x),
    lambda x: with_backward(lambda d: jnp.clip(d, -2, 2))(x),
    lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y * y, x),
    lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y + y, x),
]


def test_steps_are_equal_if_they_compute_and_differentiate_alike():
    first, second = (list(map(step_of, FUNCTIONS)) for _ in range(2))
    assert first == second
    assert len({*first, *second}) == len(FUNCTIONS)


def test_ports_count_by_name_position_and_type_but_not_by_label():
    def difference(dtype="float32", name="x", order=1, label=None):
        ports = [port(dtype, label=label) for _ in range(2)]
        return Step({name: ports[::order]}, {"y": [apply("sub", *ports)]})

    assert difference() == difference(label="anything")
    assert difference() not in [difference("float16"), difference(name="z"), difference(order=-1)]


def test_a_step_cannot_be_changed():
    step = step_of(jnp.tanh)
    with pytest.raises(TypeError):
        step.outputs["y"] = ()
    with pytest.raises(dataclasses.FrozenInstanceError):
        step.values[-1].op = "sin"


X = port("float32")


@pytest.mark.parametrize(
    "output",
    [
        port("float32"),
        Value("lt", (X, X), (), X.dtype),
        Value("neg", (X,), (), X.dtype, (3,)),
        Value("add", (X, apply("lt", X, 0)), (), X.dtype),
        Value("result", (X,), (0,), X.dtype),
        Value("unknown", (X,), (), X.dtype),
    ],
    ids=["no input", "type", "shape", "mixed types", "no call", "no operation"],
)
def test_the_verifier_refuses(output):
    with pytest.raises(TypeError):
        Step({"x": [X]}, {"y": [output]}).verify()


def test_a_value_may_have_any_shape_and_type():
    def row(matrix, index):
        total, _ = jax.lax.scan(lambda total, x: (total + x, None), matrix[index], matrix)
        return 2 * total, index + 1

    types = jax.ShapeDtypeStruct((4, 3), "float32"), jax.ShapeDtypeStruct((), "int32")
    step = from_jaxpr(jax.make_jaxpr(row)(*types))
    step.verify()
    assert [value.type for value in step.outputs["results"]] == ["f32[3]", "i32"]
    assert "scan" in [value.op for value in step.values]

    def for_each_row(matrix, index):
        return evaluate(step, {"arguments": [matrix, index]}, like=index)["results"]

    rows = [jax.ShapeDtypeStruct((5, 2, *t.shape), t.dtype) for t in types]
    assert [y.shape for y in jax.eval_shape(for_each_row, *rows)] == [(5, 2, 3), (5, 2)]


@pytest.mark.parametrize("function", [jax.nn.softplus, with_backward(jnp.sign), jax.nn.elu])
def test_evaluating_a_step_and_tracing_that_gives_the_same_operations(function):
    step = step_of(function)
    again = trace(lambda **arguments: evaluate(step, arguments), **step.inputs)
    again.verify()
    assert [(v.op, v.type) for v in again.values] == [(v.op, v.type) for v in step.values]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (jax.debug.print("{}", x), x)[1], "has an effect"),
        (lambda x: (x * np.arange(3, dtype=np.float32)).sum(), "an array that is not among"),
    ],
)
def test_what_no_step_holds_is_named(function, message):
    with pytest.raises(UnsupportedStep, match=message):
        step_of(function)


def test_a_random_key_is_no_value():
    with pytest.raises(UnsupportedStep, match="values of type key"):
        step_of(lambda x: x + jax.random.normal(jax.random.key(0)))


def test_a_primitive_that_breaks_the_tables_type_rule_stays_whole():
    assert [value.op for value in step_of(jnp.abs, "complex64").values] == [
        "port",
        "abs_p",
        "result",
    ]
