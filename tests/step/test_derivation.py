"""What is derived from a cell: its saved values, its operand's bound, and its refusals."""

import jax
import jax.numpy as jnp
import pytest
from cells import GENERAL, NAMED, cell_of, program_of, typed_cell

from jaxrnn._dense import program
from jaxrnn._dense.bounds import operand_bound
from jaxrnn._dense.cell import Input, Kind
from jaxrnn._dense.derivation import derive
from jaxrnn._runtime import native
from jaxrnn._step.lowering import Simplifier
from jaxrnn._step.step import UnsupportedStep, port
from jaxrnn._step.tracing import traced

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
    derived = derive(cell_of(name, "float32"), (False,))
    assert derived.joined == joined
    assert tuple(map(bool, derived.residuals.products)) == products
    assert tuple(map(bool, derived.residuals.states)) == states


@pytest.mark.parametrize("name", NAMED + GENERAL)
def test_every_tested_cell_has_sound_steps_and_programs_that_the_planner_reads(name):
    cell = cell_of(name, "float32")
    for step in (cell.step, derive(cell, None).step, derive(cell, cell.floats).step):
        step.verify()
    sizes = {"dtype": "float32", "exact": False, "groups": 1, "batch": 2, "steps": 3, "hidden": 16}
    for options in ({"inference": True}, {}, {"backward": True}):
        problem = sizes | {"program": program_of(name, "float32", **options)}
        assert len(native.modules["plan"].work(problem, None)["matrices"]) == len(cell.products)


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
    s, ports = Simplifier(FLOAT), [port(FLOAT), port(FLOAT), port(bool)]
    leaves = s.port("states", 0), s.port("products", 0), s.port("inputs", 1, 0)
    states = s.lowered([traced(new, *ports)], dict(zip(ports, leaves, strict=True)))
    bound = operand_bound(s, states, leaves[2:], leaves[2:])
    assert bound.states == (() if limit is None else (0,))
    if limit is not None:
        expected = {"always": s.constant(1), "never": s.constant(0), "done": leaves[2]}[restart]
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
    def step(products, gates, states, inputs):
        return [function(products[0] + gates[0], inputs[0])], []

    cell = typed_cell(step, 1, 1, FLOAT, inputs=(Input(Kind.ROW, jnp.dtype("int32")),), outputs=0)
    with pytest.raises(UnsupportedStep, match=message):
        program.forward(cell, None, ())
