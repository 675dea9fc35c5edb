"""What is derived from a cell: its saved values, its operand's bound, and its refusals."""

import jax
import jax.numpy as jnp
import pytest
from cells import form_of

from jaxrnn._cells import program
from jaxrnn._cells.bounds import operand_bound
from jaxrnn._cells.cell import Cell, Form, Input, Kind
from jaxrnn._cells.derivation import derive
from jaxrnn._cells.graph import Graph, UnsupportedCell
from jaxrnn._cells.tracing import trace

FLOAT = jnp.dtype("float32")


@pytest.mark.parametrize(
    ("name", "joined", "products", "states"),
    [
        ("lstm", (True,) * 4, (False,) * 4, (True, True)),
        ("gru", (True, True, False), (False, False, True), (True,)),
        ("tanh", (True,), (False,), (True,)),
    ],
)
def test_only_what_the_backward_pass_needs_is_saved(name, joined, products, states):
    step = derive(form_of(name, "float32"), (False,))
    assert (step.joined, step.kept) == (joined, (products, states, ()))


def blend(z, a, b):
    return (1 - jax.nn.sigmoid(z)) * a + jax.nn.sigmoid(z) * b


@pytest.mark.parametrize(
    ("new", "limit", "restart"),
    [
        (lambda h, x, done: 3 * jnp.tanh(x + h), 3, "always"),
        (lambda h, x, done: jnp.clip(x + h, 0, 6), 6, "always"),
        (lambda h, x, done: blend(x, jnp.tanh(x), h), 1, "never"),
        (lambda h, x, done: jnp.tanh(x) + jax.nn.sigmoid(x) * (h - jnp.tanh(x)), 1, "never"),
        (lambda h, x, done: 0.75 * h + jnp.tanh(x), 4, "never"),
        (lambda h, x, done: blend(x, jnp.tanh(x), jnp.where(done, 0, h)), 1, "done"),
        (lambda h, x, done: jax.nn.relu(x + h), None, None),
        (lambda h, x, done: h + jnp.tanh(x), None, None),
        (lambda h, x, done: jax.nn.sigmoid(x) * h + jnp.tanh(x), None, None),
        (lambda h, x, done: blend(x, x, h), None, None),
        (lambda h, x, done: 0.5 * h * h, None, None),
        (lambda h, x, done: 4 * jax.nn.sigmoid(x) * (jax.nn.sigmoid(-x) * 2 * h), None, None),
    ],
)
def test_the_bound_on_the_operand(new, limit, restart):
    g = Graph(FLOAT)
    leaves = (g.leaf("state", 0), g.leaf("product", 0), g.leaf("input", (1, 0)))
    node = trace(g, new, leaves, (FLOAT, FLOAT, jnp.dtype(bool)))
    bound = operand_bound(g, [node], leaves[2:], leaves[2:])
    assert bound.states == (() if limit is None else (0,))
    if limit is not None:
        expected = {"always": g.constant(1), "never": g.constant(0), "done": leaves[2]}[restart]
        assert (bound.limit, bound.restart) == (limit, expected)


def long_chain(x, n):
    for i in range(2500):
        x = x * (2 + i)
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, n: jax.lax.lgamma(x), "`lgamma`, which no kernel computes"),
        (lambda x, n: x * (n + 1), "`add` on integers"),
        (lambda x, n: x.astype(jnp.int32) * x, "`astype` on integers"),
        (lambda x, n: (x * jnp.ones(3))[0], "not elementwise"),
        (long_chain, "more operations than the limit, 4096"),
    ],
)
def test_what_no_kernel_can_run_is_named(function, message):
    cell = Cell("odd", 1, lambda p, x, s, i: ([function(p[0] + x[0], i[0])], []))
    form = Form(cell, FLOAT, 1, 0, (Input(Kind.ROW, jnp.dtype("int32")),), ())
    with pytest.raises(UnsupportedCell, match=message):
        program.forward(form, None, ())
