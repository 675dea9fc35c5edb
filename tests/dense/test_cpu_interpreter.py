"""What the CPU's interpreter adds to a cell: its own functions, its places, and its memory."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cells import traced_cell
from helpers import FORWARD, assert_same_bits, compile_with, make_problem
from test_cpu_kernels import instruction_set, on_cpu  # noqa: F401

import jaxrnn
from jaxrnn._dense.general import run_cell
from jaxrnn._step.maths import sigmoid, tanh

pytestmark = pytest.mark.usefixtures("instruction_set")

FUNCTIONS = {  # in a cell, and in NumPy
    "complement": (lambda x: sigmoid(-x), lambda x: 1 / (1 + np.exp(x))),
    "tanh_slope": (lambda x: jax.jvp(tanh, [x], [jnp.ones_like(x)])[1], lambda x: np.cosh(x) ** -2),
    "exp": (jnp.exp, np.exp),
    "expm1": (jnp.expm1, np.expm1),
    "log": (jnp.log, np.log),
    "log1p": (jnp.log1p, np.log1p),
    "sqrt": (jnp.sqrt, np.sqrt),
    "sin": (jnp.sin, np.sin),
    "erf": (jax.lax.erf, np.vectorize(math.erf)),
    "min": (lambda x: jnp.minimum(x, 1), lambda x: np.minimum(x, 1)),
    "max": (lambda x: jnp.maximum(1, x), lambda x: np.maximum(1, x)),
}


@functools.cache
def evaluator(real):
    """Arguments of every size, and a program that gives each function of them."""
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 997), np.linspace(0, 750, 3000)])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan, -1, 88.72, 709.78]]).astype(real)

    def step(products, gates, states, inputs):
        return [products[0] + gates[0]], [f(inputs[0]) for f, _ in FUNCTIONS.values()]

    def run(x):
        zeros, types = jnp.zeros_like(x), [x.dtype] * len(FUNCTIONS)
        arguments = ([jnp.zeros((5, 5), real)], [zeros], [zeros[0]], [x])
        cell = traced_cell(step, 1, 1, [real], real)
        options = {"steps": len(x), "real": real, "implementation": "native"}
        return run_cell(cell, *arguments, output_dtypes=types, **options)[1]

    x = x.reshape(2, -1, 5)
    return x, compile_with([FORWARD], run, x)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_functions_keep_their_digits_over_the_whole_range(real):
    with jax.enable_x64(real == np.float64):
        x, program = evaluator(real)
        results = program(x)
    limits = np.finfo(real)
    for (name, (_, exact)), actual in zip(FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = exact(x.astype(np.longdouble)).astype(real)
        np.testing.assert_allclose(actual, expected, 4 * limits.eps, 8 * limits.tiny, err_msg=name)


@functools.partial(jax.jit, static_argnums=0)
def rotate(steps, states):
    def step(products, gates, states, inputs):
        a, b, c = states
        return [b, c, a + a + products[0] + gates[0]], [a]

    rows, hidden = states[0].shape
    arguments = ([jnp.zeros((hidden, hidden))], [jnp.zeros((steps, rows, hidden))], states, [])
    options = {"output_dtypes": [jnp.dtype("float32")], "implementation": "native"}
    return run_cell(traced_cell(step, 1, 3), *arguments, steps=steps, real="float32", **options)


def test_states_may_trade_places():
    a, b, c = np.random.default_rng(0).random((3, 4, 83), np.float32)
    assert_same_bits(rotate(4, [a, b, c]), ([2 * b, 2 * c, 4 * a], [np.stack([a, b, c, 2 * a])]))


@functools.cache
def narrow_layer():
    problem = make_problem(batch=50, hidden=5, state=False)
    weights = problem.params[0][0]._replace(input=np.eye(7, 20, dtype=np.float32))  # x·W is exact
    layer = functools.partial(jaxrnn.lstm, weights, implementation="native")
    return problem.x, compile_with([FORWARD], lambda x: layer(x)[0], problem.x)


def test_rows_that_share_a_vector_do_not_meet():
    x, program = narrow_layer()
    others = np.full_like(x, np.nan)
    others[30] = x[3]
    assert_same_bits(program(others)[30], program(x)[3])
