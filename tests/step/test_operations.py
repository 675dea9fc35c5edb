"""Holds each entry of the table of operations to what it claims."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cells import trace
from jax import lax
from lowered import lower_and_run, spelled

from jaxrnn._runtime import native
from jaxrnn._step.derivative import differentiate
from jaxrnn._step.operations import OPERATIONS, of_primitive
from jaxrnn._step.step import Step, UnsupportedStep, apply, port

pytestmark = pytest.mark.usefixtures("x64")
NUMBERS = [-np.inf, -70000.0, -2.5, -1.0, -0.3, -0.0, 0.0, 1e-6, 0.5, 1.0, 1.5, 7.0, np.inf, np.nan]
SPELLED = {name: op for name, op in OPERATIONS.items() if op.spelling}


def grid(count, numbers=NUMBERS):
    return list(np.array(list(itertools.product(numbers, repeat=count))).T)


def results_of(function, *arrays, dtype="float64"):
    step = trace(lambda x: {"y": [function(*x)]}, x=[port(dtype) for _ in arrays])
    return lower_and_run(step, x=arrays)["y"][0]


def test_the_spellings_are_the_kernels_operations():
    leaves = {"constant", "input", "vector", "state", "product"}
    spellings = [op.spelling for op in SPELLED.values()]
    assert sorted([*spellings, *leaves, "copysign"]) == sorted(native.modules["plan"].operations)


def _narrowed(dtype):
    return lambda x: x.astype(np.float32).astype(dtype).astype(np.float64)


EXPANSIONS = {  # in JAX, and in NumPy
    "clamp": (lax.clamp, lambda low, x, high: np.minimum(np.maximum(x, low), high), 3),
    "sign": (lax.sign, np.sign, 1),
    "square": (lax.square, np.square, 1),
    "integer_pow": (lambda x: x**5 + x**-2, lambda x: x**5 + x**-2.0, 1),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), 1),
    "log2": (jnp.log2, np.log2, 1),
    "is_finite": (lax.is_finite, np.isfinite, 1),
    "round": (jnp.round, np.round, 1),
    "select_n": (lambda a, b: jnp.where(a > 0, a, b), lambda a, b: np.where(a > 0, a, b), 2),
    "xor": (lambda a, b: (a > 0) ^ (b > 0), lambda a, b: (a > 0) ^ (b > 0), 2),
    "to bool": (lambda x: x.astype(bool), lambda x: x != 0, 1),
    **{t: (_narrowed(t), _narrowed(t), 1) for t in (jnp.float16, jnp.bfloat16, jnp.float8_e5m2)},
    **{
        name: (getattr(jnp, name), getattr(np, name), 2)
        for name in ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
    },
}


@pytest.mark.parametrize("name", EXPANSIONS)
def test_an_expansion_keeps_the_value(name):
    ours, exact, count = EXPANSIONS[name]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(results_of(ours, *grid(count)), exact(*grid(count)), 1e-15)


TWO = "add sub mul div min max and or rem pow atan2 less less_equal equal shorten"
ARITY = dict.fromkeys(SPELLED, 1) | dict.fromkeys(TWO.split(), 2) | {"select": 3}


@pytest.mark.parametrize("name", [name for name, op in SPELLED.items() if not op.across_units])
def test_what_is_said_of_the_values_holds(name):
    op, args = SPELLED[name], grid(ARITY[name])
    y = spelled(op.spelling, *args)
    for interval in [(-np.inf, np.inf), (-2.5, 1.0), (0.5, 7.0)]:
        inside = np.all([(interval[0] <= a) & (a <= interval[1]) for a in args], 0) & ~np.isnan(y)
        low, high = op.range(*[interval] * len(args))
        assert np.all((low <= y[inside]) & (y[inside] <= high))
    if op.selects:
        assert np.all(np.isnan(y) | np.any(np.abs(args) == np.abs(y), 0))
    if op.commutes:
        np.testing.assert_array_equal(spelled(op.spelling, *args[::-1]), y)
    if op.fold:
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(list(map(op.fold, *args)), y)
    if op.linear:
        scaled = {"all": (0, 1), "each": (1,), "first": (0,), "cases": (1, 2)}[op.linear]
        doubled = [2 * a if i in scaled else a for i, a in enumerate(args)]
        np.testing.assert_array_equal(spelled(op.spelling, *doubled), 2 * y)


@pytest.mark.parametrize(
    "name", [n for n, op in SPELLED.items() if of_primitive(n) and n not in ("and", "not", "or")]
)
def test_what_is_said_of_the_derivative_holds(name):
    op, ports = SPELLED[name], [port("float64") for _ in range(ARITY[name])]
    step = Step({"x": ports}, {"y": [apply(name, *ports)]})
    both = differentiate(step, {"x": [True] * len(ports)}, ["y"])

    args = grid(len(ports))
    if op.derivative != "any":
        gradients = lower_and_run(both, x=args, d_y=[np.ones_like(args[0])])["d_x"]
        assert np.all(
            np.isfinite(gradients) if op.derivative == "finite" else np.equal(gradients, 0)
        )

    args = [np.array([0.3, 0.6]) + (name == "acosh"), np.array([0.7, 0.25])][: len(ports)]
    for i, actual in enumerate(lower_and_run(both, x=args, d_y=[np.ones(2)])["d_x"]):
        up, down = (
            spelled(op.spelling, *[a + h * (k == i) for k, a in enumerate(args)])
            for h in (1e-6, -1e-6)
        )
        np.testing.assert_allclose(actual, (up - down) / 2e-6, 1e-7, 1e-9)


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (jax.nn.sigmoid, lambda x: np.exp(-x)),
        (jnp.tanh, lambda x: 4 * np.exp(-2 * x)),
    ],
)
def test_a_saturated_gate_keeps_the_digits_of_its_derivative(function, exact):
    step = trace(lambda x: {"y": [function(*x)]}, x=[port("float64")])
    x = np.array([50.0, 200.0])
    (actual,) = lower_and_run(differentiate(step, {"x": [True]}, ["y"]), x=[x], d_y=[x / x])["d_x"]
    np.testing.assert_allclose(actual, exact(x), 1e-12)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda n: n > 3, "int32"),
        (lambda n: n.clip(0, 9) * 7 + 1, "int16"),
        (lambda n: n.astype("int32") * 3 - 1, "int16"),
    ],
)
def test_floats_stand_in_for_integers_where_that_is_exact(function, dtype):
    n = np.array([-32768, -1, 0, 4, 32767], dtype)
    np.testing.assert_array_equal(results_of(function, np.float64(n), dtype=dtype), function(n))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda n: n + 1, "int32"),  # past 2**24
        (lambda n: n > n, "int32"),
        (lambda n: n + n, "int8"),  # it may wrap around
        (lambda n: n.astype("uint8"), "int8"),
        (lambda n: n & 3, "int8"),
        (lambda n: lax.div(n, n), "int8"),
    ],
)
def test_other_work_on_integers_is_refused(function, dtype):
    with pytest.raises(UnsupportedStep, match="on integers"):
        results_of(function, np.zeros(1), dtype=dtype)
