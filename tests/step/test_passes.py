"""Each pass gives a sound step with the same meaning, on random steps and on the tested cells."""

import cells
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cells import trace
from lowered import lower_and_run, run

from jaxrnn._dense.derivation import derive
from jaxrnn._dense.operand import operand_first
from jaxrnn._layers import cells as named
from jaxrnn._step.derivative import differentiate, factored
from jaxrnn._step.lowering import Simplifier, lower
from jaxrnn._step.ranges import Ranges
from jaxrnn._step.step import Step, apply, port

pytestmark = pytest.mark.usefixtures("x64")
UNITS, H = 5, 1e-6

# Each takes NumPy or JAX's NumPy first. They favour the forms that the simplifier looks for.
PARTS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b,
    lambda xp, a, b: a * b,
    lambda xp, a, b: -a,
    lambda xp, a, b: 1 - a,
    lambda xp, a, b: 1 * a + 0.5 * b,
    lambda xp, a, b: a / (2 + b * b),
    lambda xp, a, b: xp.tanh(a),
    lambda xp, a, b: 1 - xp.square(xp.tanh(a)),
    lambda xp, a, b: jax.nn.sigmoid(a) if xp is jnp else 1 / (1 + np.exp(-a)),
    lambda xp, a, b: jax.nn.softplus(a) if xp is jnp else np.logaddexp(a, 0),
    lambda xp, a, b: xp.where(~(a > 0.1), b, a),
    lambda xp, a, b: xp.maximum(a, 0.2),
    lambda xp, a, b: xp.sin(a) * b,
]


def drawn(rng):
    plan = [(PARTS[rng.integers(len(PARTS))], *rng.integers(-3, 0, 2)) for _ in range(12)]

    def function(xp, x):
        for part, a, b in plan:
            x = [*x, part(xp, x[a], x[b])]
        return x[-2:]

    return function


def differences(function, arguments, name, i, cotangents):
    """The gradient of one argument by central differences. The units may meet, so each is apart."""

    def loss(shift):
        moved = [x + shift * (k == i) for k, x in enumerate(arguments[name])]
        results = function(**arguments | {name: moved})
        return sum(np.sum(np.multiply(results[n], d)) for n, d in cotangents.items())

    return [(loss(shift) - loss(-shift)) / (2 * H) for shift in H * np.eye(UNITS)]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_step_keeps_its_values_and_gradients_through_every_pass(seed):
    rng = np.random.default_rng(seed)
    function, (x, d_y) = drawn(rng), np.split(rng.normal(size=(5, UNITS)), [3])
    step = trace(lambda x: {"y": function(jnp, x)}, x=[port("float64") for _ in x])
    copied = Step(step.inputs, step.copy({}))
    np.testing.assert_allclose(lower_and_run(copied, x=x)["y"], function(np, x), 1e-9, 1e-12)

    both, s = differentiate(step, {"x": [True, False, True]}, ["y"]), Simplifier("float64")
    both.verify()
    lowered = lower(both, s)
    expected = [
        differences(lambda x: {"y": function(np, x)}, {"x": x}, "x", i, {"y": d_y}) for i in (0, 2)
    ]
    for version in (lowered, factored(lowered, lowered.inputs["d_y"], s)):
        np.testing.assert_allclose(run(version, x=x, d_y=d_y)["d_x"], expected, 1e-5, 1e-7)

    ranges, every = Ranges(), lowered.replace(every=lowered.values)
    for value, actual in zip(lowered.values, run(every, x=x, d_y=d_y)["every"], strict=True):
        assert ranges[value][0] <= actual.min() <= actual.max() <= ranges[value][1]


def arguments_of(step, rng):
    def draw(value):
        return rng.normal(size=UNITS) if value.is_float else np.float64(rng.random(UNITS) > 0.5)

    return {name: list(map(draw, some)) for name, some in step.inputs.items()}


# The others hold a `stop_gradient`, which differences do not see.
@pytest.mark.parametrize(
    "name",
    [*cells.NAMED, "adaptive", "minimal", "six_gates", "bottleneck", "projected", "balanced"],
)
def test_a_cells_derivative_reads_only_its_residuals_and_is_right(name):
    cell, rng = cells.cell_of(name, "float64"), np.random.default_rng(0)
    plain = lower(cell.step.replace(operands=cell.step.outputs["operands"][1:]), Simplifier("f8"))
    step, joined, residuals, _ = derive(cell, cell.floats)
    given = arguments_of(cell.step, rng)
    cotangents = {
        n: rng.normal(size=(len(step.outputs[n]), UNITS)) for n in ("states", "outputs", "operands")
    }

    def saved(port):
        pairs = zip(given[port], getattr(residuals, port), strict=True)
        return [x if stream else x * np.nan for x, stream in pairs]

    gates = [x + p * j for x, p, j in zip(given["gates"], given["products"], joined, strict=True)]
    backward = given | {"gates": gates, "products": saved("products"), "states": saved("states")}
    actual = run(step, **backward, **{f"d_{n}": d for n, d in cotangents.items()})
    for port_name, values in cell.step.inputs.items():
        floats = [i for i, value in enumerate(values) if value.is_float]
        for i, gradient in zip(floats, actual[f"d_{port_name}"], strict=True):
            some = {n: d for n, d in cotangents.items() if len(d)}
            expected = differences(lambda **a: run(plain, **a), given, port_name, i, some)
            np.testing.assert_allclose(gradient, expected, 1e-5, 1e-7, err_msg=f"{port_name} {i}")


def test_masks_and_resets_select_among_the_states():
    cell, rng = cells.cell_of("lstm", "float64", False), np.random.default_rng(0)
    whole = named.with_resets(named.with_states(named.with_mask(cell)), given=1)
    given = arguments_of(whole.step, rng)
    (mask, held, resets), new = given["inputs"], lower_and_run(cell.step, **given | {"inputs": []})
    actual, kept = (
        lower_and_run(whole.step, **given),
        np.where(mask, new["states"], given["states"]),
    )
    np.testing.assert_array_equal(actual["outputs"], [new["states"][0] * mask, *kept])
    np.testing.assert_array_equal(actual["states"], np.where(resets, [0 * held, held], kept))


@pytest.mark.parametrize(
    ("operand", "states", "inputs"),
    [
        (lambda h, c, x: c, 2, 1),
        (lambda h, c, x: apply("mul", 2, h), 3, 1),
        (lambda h, c, x: h + x, 3, 2),  # and the next step's x
        (lambda h, c, x: apply("sqrt", h), 3, 2),  # and a flag for the last step
    ],
)
def test_the_operand_becomes_the_first_state(operand, states, inputs):
    p, g, h, c, x = (port("float64") for _ in range(5))
    ports = {"products": [p], "gates": [g], "states": [h, c], "inputs": [x]}
    step = Step(ports, {"states": [p + g, c + x], "operands": [operand(h, c, x)]})
    new = arranged(step)
    assert (len(new.inputs["states"]), len(new.inputs["inputs"])) == (states, inputs)
    assert new.outputs["operands"] == new.inputs["states"][:1]


def test_a_value_whose_gradient_is_not_linear_is_computed_once():
    p, g, h, x = (port("float64") for _ in range(4))
    rounded = apply("rounded", h, params=(np.dtype("float16"), True), once=True)
    ports = {"products": [p], "gates": [g], "states": [h], "inputs": [x]}
    new = arranged(Step(ports, {"states": [p + g + rounded], "operands": [rounded + rounded]}))
    assert [value.op for value in new.values].count("rounded") == 1


def arranged(step):
    found = []
    states = [jax.ShapeDtypeStruct((2, 3), "float64")] * len(step.inputs["states"])
    inputs = [jax.ShapeDtypeStruct((4, 2, 3), "float64")]
    jax.eval_shape(lambda *a: found.append(operand_first(step, *a, 4, False).step), states, inputs)
    found[0].verify()
    return found[0]
