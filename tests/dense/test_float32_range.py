"""float32 at default precision is as accurate as XLA, row by row and step by step, at any size.

tests/native/spread.h holds each kernel to the same, on the emulator too.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cells import problem_of
from helpers import (
    BACKWARD,
    FORWARD,
    compile_with,
    make_problem,
    restricted,
    run_on_the_cpu,
    set_weights,
    tolerance,
)
from kernel_shapes import EVERY_SHAPE, require

import jaxrnn
from jaxrnn._runtime import native


def worst_row(actual, expected, units=1.0):
    """The largest relative error of a row, with each unit measured against its own magnitude."""
    actual, expected = (np.asarray(a, np.float64) / units for a in (actual, expected))
    errors, sizes = (np.linalg.norm(a, axis=-1) for a in (actual - expected, expected))
    assert not errors[sizes == 0].any()
    return np.max(errors / np.where(sizes > 0, sizes, 1))


def assert_as_accurate(name, ours, xla, expected, units=1.0):
    error, peer = (worst_row(a, expected, units) for a in (ours, xla))
    assert error <= max(3 * peer, tolerance("float32")), f"{name}: {error:.1e}, XLA {peer:.1e}"


def linear(v):
    """Works alike at any scale, as ReLU does, and has no kink at which a gradient could flip."""
    return v


def powers(rng, least, most, *shape):
    return (10 ** rng.uniform(least, most, shape)).astype("f4")


def scaled(problem, x=1.0, state=1.0, dy=1.0, dstate=1.0):
    times = functools.partial(jax.tree.map, lambda factor, a: (a * factor).astype("f4"))
    each = functools.partial(jax.tree.map, tree=problem.state)
    return problem.replace(
        x=times(x, problem.x),
        state=times(each(lambda _: state), problem.state),
        cotangents=(
            times(dy, problem.cotangents[0]),
            times(each(lambda _: dstate), problem.cotangents[1]),
        ),
    )


def spreads(problem, rng):
    """Yields a name, the problem at other magnitudes, and the magnitude of each unit of y."""
    (batch, steps, _), weights = problem.x.shape, problem.params[0][0]
    hidden = len(weights.recurrent)
    gates, unbounded = weights.input.shape[1] // hidden, "activation" in problem.options
    most = 12 if unbounded else 0

    rows, cotangents = powers(rng, -12, most, batch, 1), powers(rng, -12, 12, batch, 1)
    yield "rows", scaled(problem, rows[:, None], rows, cotangents[:, None], cotangents), 1.0
    x, dy = powers(rng, -12, most, batch, steps, 1), powers(rng, -12, 12, batch, steps, 1)
    yield "steps", scaled(problem, x, 0.0, dy), 1.0
    late = np.arange(steps)[:, None] >= rng.integers(steps, size=(batch, 1, 1))
    yield "zeros at first", scaled(problem, 1e-12 * late, 0.0), 1.0
    fading = set_weights(problem, recurrent=lambda r: 1e-3 * r)
    yield "fading", scaled(fading, np.arange(steps)[:, None] < 2), 1.0

    units = powers(rng, -3 if unbounded else -12, most / 4, hidden)
    columns, lines = np.tile(units, gates), units[:, None] if unbounded else 1
    rescaled = set_weights(
        problem, input=lambda w: w * columns, recurrent=lambda r: r * columns / lines
    )
    inverse = 1 / units if unbounded else 1.0
    yield "units", scaled(rescaled, 1.0, units, inverse, inverse), units

    partitions = {f"of {size}": np.arange(hidden) // size for size in (1, 10, 32)}
    partitions |= {"that alternate": np.arange(hidden) % 2, "mingled": rng.integers(3, size=hidden)}
    for name, head in partitions.items():
        units, within = np.where(head % 2, 1e-12, 1), np.tile(head[:, None] == head, gates)
        heads = set_weights(
            problem,
            input=lambda w, units=units: w * np.tile(units, gates),
            recurrent=lambda r, within=within: r * within,
        )
        yield f"heads {name}", scaled(heads, 1.0, units, units, units), units


def check_spreads(cell, hidden, batch, seed):
    layer, options = ("rnn", {"activation": linear}) if cell == "linear" else (cell, {})
    ordinary = make_problem(
        layer, hidden=hidden, batch=batch, steps=7, inputs=32, bias=False, seed=seed, **options
    )
    arguments = (*ordinary.arguments, ordinary.cotangents)
    ours = compile_with([FORWARD, BACKWARD], ordinary.with_gradients(), *arguments)
    xla = compile_with([], ordinary.with_gradients("xla"), *arguments)
    for name, problem, units in spreads(ordinary, np.random.default_rng(seed)):
        results = [run(*problem.arguments, problem.cotangents) for run in (ours, xla)]
        results.append(problem.expected())
        assert_as_accurate(f"y, {name}", *(y for (y, _), _ in results), units)
        assert_as_accurate(f"dx, {name}", *(dx for _, (_, dx, _) in results))
        recurrent = (np.ravel(dparams[0][0].recurrent) for _, (dparams, _, _) in results)
        assert_as_accurate(f"dR, {name}", *recurrent)


@pytest.mark.parametrize("cell", ["gru", "linear"])
def test_a_layer_at_any_magnitudes(cell):
    check_spreads(cell, hidden=72, batch=6, seed=0)


ON_SHAPES = [
    ("small_block", "rnn"),
    ("block_of_pairs", "linear"),
    ("wide", "gru"),
    ("wide", "linear"),
    ("two_tiles", "lstm"),
    ("cluster_of_pairs", "linear"),
    ("grid", "rnn"),
    ("two_crews", "linear"),
    ("squads", "gru"),
    ("bulk", "lstm"),
    ("direct_block", "gru"),
    ("direct_block", "linear"),
    ("direct_two_tiles", "lstm"),
    ("streamed_24", "rnn"),
    ("streamed_32", "linear"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "cell"), ON_SHAPES)
def test_every_family_at_any_magnitudes(shape, cell):
    hidden, batch, limits, _, _ = EVERY_SHAPE[shape]
    require(shape)
    with restricted(limits):
        check_spreads(cell, hidden, min(batch, 64), seed=ON_SHAPES.index((shape, cell)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cell", "hidden", "batch"), [("lstm", 512, 200), ("linear", 1100, 9), ("gru", 128, 2500)]
)
def test_the_tf32_backup_at_any_magnitudes(cell, hidden, batch):
    require("grid")
    problem = problem_of(cell, "float32", backward=False, hidden=hidden, batch=batch)
    assert "backup" in native.modules["plan"].sources(problem, native.device("cuda"))
    check_spreads(cell, hidden, batch, seed=0)


def gru(h, x, r):
    xr, xz, xn = jnp.split(x, 3, -1)
    hr, hz, hn = jnp.split(h @ r, 3, -1)
    z = jax.nn.sigmoid(xz + hz)
    return (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + z * h


def masked_gru(h, x, r):
    return jnp.where(x[:, :1] > -1, gru(h, x, r), h)


def tanh(h, x, r):
    return jnp.tanh(h @ r + x)


def relu(h, x, r):
    return jax.nn.relu(h @ r + x)


def clipped(h, x, r):
    return jnp.clip(h @ r + x, -1000, 1000)


def draw_loop(step, steps, batch, hidden):
    rng, columns = np.random.default_rng(0), hidden * (3 if step in (gru, masked_gru) else 1)
    shapes = (batch, hidden), (steps, batch, columns), (hidden, columns)
    h, x, r = (rng.standard_normal(shape, "f4") for shape in shapes)
    return h, x, r * np.float32(0.6 / hidden**0.5)


def three_ways(step, *args):
    """Every state of the loop: fused, as written, and in float64."""

    def fn(h, x, r):
        return jax.lax.scan(lambda h, x: (step(h, x, r),) * 2, h, x)[1]

    args = [np.asarray(a, "f4") for a in args]
    ours = compile_with([FORWARD], jaxrnn.fuse(fn, implementation="native"), *args)(*args)
    with jax.enable_x64():
        expected = np.asarray(run_on_the_cpu(fn, *(a.astype("f8") for a in args)))
    return ours, jax.jit(fn)(*args), expected


@pytest.mark.parametrize("step", [tanh, gru])
def test_tiny_inputs_and_states(step):
    h, x, r = draw_loop(step, 40, 6, 72)
    assert_as_accurate("h", *three_ways(step, 1e-12 * h, 1e-12 * x, r))


@pytest.mark.parametrize(("step", "steps"), [(gru, 75), (clipped, 41)])
def test_a_state_that_fades_with_no_input(step, steps):
    h, x, r = draw_loop(step, steps, 6, 72)
    x[4:] = 0
    assert_as_accurate("h", *three_ways(step, h, x, r))


def test_units_that_are_rescaled_with_their_weights():
    h, x, r = draw_loop(relu, 40, 6, 72)
    units = np.geomspace(1e-3, 1e3, 72)
    results = three_ways(relu, h * units, x * units, r * units / units[:, None])
    assert_as_accurate("h", *results, units)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_huge_unit_that_feeds_only_itself(dropout):
    h, x, r = draw_loop(relu, 12, 6, 128)
    units = np.where(np.arange(128) == 41, 1e9, 1)
    r *= np.random.default_rng(1).random(r.shape) >= dropout
    r[41] = units > 1
    assert_as_accurate("h", *three_ways(relu, h * units, x * units, r), units)


@pytest.mark.parametrize(
    ("batch", "hidden"), [(6, 72), pytest.param(131, 3001, marks=pytest.mark.gpu)]
)
def test_a_huge_initial_state_under_a_mask(batch, hidden):
    h, x, r = draw_loop(masked_gru, 3, batch, hidden)
    h[:, ::7] *= 1e5
    assert_as_accurate("h", *three_ways(masked_gru, h, x, r))


@pytest.mark.parametrize(("hidden", "weight"), [(200, 1e12), (33, 1e9)])
def test_one_huge_weight(hidden, weight):
    h, x, r = draw_loop(tanh, 40, 6, hidden)
    r[3, 5] = weight
    assert_as_accurate("h", *three_ways(tanh, h, x, r))


@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_one_weight_that_is_not_finite_spoils_only_its_unit(weight):
    h, x, r = draw_loop(tanh, 1, 6, 200)
    r[3, 5] = weight
    results = three_ways(tanh, h, x, r)
    np.testing.assert_array_equal(np.isnan(results[0]), np.isnan(results[2]))
    assert_as_accurate("h", *(np.delete(a, 5, -1) for a in results))


def test_a_faint_unit_outlasts_a_large_one():
    h, r = np.float32([[1, 1e-20]]), np.diag([0.25, 1])
    results = three_ways(lambda h, x, r: h @ r + x, h, np.zeros((50, 1, 2)), r)
    assert_as_accurate("h", *results)


@pytest.mark.gpu
@pytest.mark.parametrize("step", [gru, relu])
@pytest.mark.parametrize("pattern", ["dense", "dropout", "heads"])
def test_ordinary_weights_stay_on_the_tensor_cores(step, pattern):
    """True float32 would be within 1e-6, so a larger error proves that no row was handed over."""
    require("block")
    h, x, r = draw_loop(step, 20, 6, 128)
    lines, columns = np.indices(r.shape)
    kept = {
        "dense": True,
        "dropout": np.random.default_rng(1).random(r.shape) < 0.5,
        "heads": lines // 32 == columns % 128 // 32,
    }
    ours, _, expected = three_ways(step, h, x, r * kept[pattern])
    assert min(worst_row(a, b) for a, b in zip(ours[-1], expected[-1], strict=True)) > 1e-5
    assert worst_row(ours, expected) < tolerance("float32")
