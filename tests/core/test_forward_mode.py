"""Forward mode needs no option, and what is transposed still runs on the kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BACKWARD,
    FORWARD,
    assert_close,
    difference,
    launches,
    make_problem,
    random_like,
    run_with,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrnn

pytestmark = pytest.mark.usefixtures("x64")


def along(problem, implementation=None, seed=1):
    """The layer as a function of (params, x, state); that point; a direction; the true tangents."""
    point, function = problem.arguments[:3], problem.function(implementation)
    direction = random_like(point, np.random.default_rng(seed))
    expected = difference(problem, direction)[0]
    return lambda *a: function(*a, *problem.arguments[3:]), point, direction, expected


def tangents_of(function):
    return lambda point, direction: jax.jvp(function, point, direction)[1]


def small(layer="gru", **options):
    return make_problem(layer, real="float64", hidden=5, **options)


@pytest.mark.parametrize("layer", ["lstm", "gru", "rnn"])
def test_jvp(layer, implementation):
    problem = small(layer, directions=2, lengths=True, resets=True)
    function, point, direction, expected = along(problem, implementation)
    kernels = launches(implementation, gradient=False)
    assert_close(run_with(kernels, tangents_of(function), point, direction), expected, 1e-7)


@pytest.mark.parametrize("real", ["float32", "bfloat16", "float16"])
def test_narrow_types(real):
    problem = make_problem(real=real)
    function, point, direction, _ = along(problem, "native")
    wide = jax.tree.map(lambda a: a.astype(np.float64), (point, direction))
    expected = difference(
        problem.replace(params=wide[0][0], x=wide[0][1], state=wide[0][2]), wide[1]
    )
    actual = run_with([FORWARD], tangents_of(function), point, direction)
    assert_close(actual, expected[0], problem.bound)


def in_a_scan(function):
    def once(*point):
        results = jax.lax.scan(lambda point, _: (point, function(*point)), point, length=1)[1]
        return jax.tree.map(lambda a: a[0], results)

    return once


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, in_a_scan])
def test_without_jit(wrap):
    function, point, direction, expected = along(small())
    assert_close(tangents_of(wrap(function))(point, direction), expected, 1e-7)


def test_a_linearized_layer_transposes_to_the_kernel():
    problem = small("lstm", proj_size=3)
    function, point, direction, expected = along(problem, "native")

    def every_way(point, direction, cotangents):
        linear = jax.linearize(function, *point)[1]
        twice = jax.tree.map(lambda a: jnp.stack([a, a]), (direction[1], cotangents))
        mapped = jax.vmap(linear, (None, 0, None))
        return (
            linear(*direction),
            jax.vjp(linear, *direction)[1](cotangents),
            jax.linear_transpose(mapped, direction[0], twice[0], direction[2])(twice[1])[0],
        )

    actual = run_with(
        [FORWARD, BACKWARD, BACKWARD], every_way, point, direction, problem.cotangents
    )
    gradients = problem.expected()[1]
    assert_close(actual, (expected, gradients, jax.tree.map(lambda a: 2 * a, gradients[0])), 1e-7)


def test_jacfwd_runs_the_layer_once():
    problem = small(inputs=2, steps=3, batch=None)
    function, (params, x, state), _, _ = along(problem, "native")
    still = jax.tree.map(np.zeros_like, (params, state))
    units = np.eye(x.size).reshape(-1, *x.shape)
    columns = np.stack([difference(problem, (still[0], u, still[1]))[0][0] for u in units], -1)
    jacobian = jax.jacfwd(lambda x: function(params, x, state)[0])
    assert_close(run_with([FORWARD], jacobian, x), columns.reshape(3, 5, *x.shape), 1e-7)
    forward, tangent = jaxrnn.explain(jacobian, x)
    assert (forward.op, forward.implementation) == ("gru_forward", "native")
    assert (tangent.op, tangent.implementation) == ("jvp(gru_forward)", "xla")
    assert "forward-mode" in tangent.reason


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.grad])
def test_derivatives_of_a_tangent(outer):
    problem = small("lstm", inputs=2, steps=3, batch=None)
    function, (params, x, state), (_, dx, _), _ = along(problem)

    def loss(x):
        products = jax.tree.map(jnp.vdot, function(params, x, state), problem.cotangents)
        return sum(jax.tree.leaves(products))

    still = jax.tree.map(np.zeros_like, (params, state))
    actual = run_with([], outer(lambda x: jax.jvp(loss, (x,), (dx,))[1]), x)
    assert_close(actual, difference(problem, (still[0], dx, still[1]))[1][1], 1e-7)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_meshes(kind):
    if len(jax.devices("cpu")) < 2:
        pytest.skip("needs two CPU devices")
    function, point, direction, expected = along(small(batch=4), "native")
    types = (AxisType.Auto if kind == "Auto" else AxisType.Explicit,)
    mesh = jax.make_mesh((2,), ("data",), types, devices=jax.devices("cpu")[:2])
    specs = P(), P("data"), P(None, "data")
    if kind == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[1:])
    placed = tuple(NamedSharding(mesh, spec) for spec in specs)
    with jax.set_mesh(mesh):
        arguments = [jax.device_put(side, placed) for side in (point, direction)]
        assert_close(run_with([FORWARD], tangents_of(function), *arguments), expected, 1e-7)
