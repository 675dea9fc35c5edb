"""Inputs that other RNN libraries got wrong, on every implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same_bits,
    compile_with,
    launches,
    make_problem,
    run_with,
    set_weights,
)

import jaxrnn

LAYERS = ["lstm", "gru", "rnn"]


def runner(problem, implementation):
    """One compiled program, for this problem and for others with its shapes and options."""
    expected = launches(implementation, len(problem.params))
    both = problem.with_gradients(implementation)
    program = compile_with(expected, both, *problem.arguments, problem.cotangents)
    return lambda p: jax.device_get(program(*p.arguments, p.cotangents))


def counter(**sizes):
    """An LSTM whose final c is the number of steps that the row ran."""
    problem = make_problem(state=False, inputs=1, **sizes)
    zero = np.zeros_like
    return set_weights(
        problem, input=zero, recurrent=zero, recurrent_bias=zero, bias=lambda b: zero(b) + 40
    )


def with_gate_bias(problem, gate, value):
    hidden = problem.params[0][0].recurrent.shape[0]
    return set_weights(
        problem, bias=lambda b: np.where(np.arange(b.size) // hidden == gate, value, b)
    )


@pytest.mark.parametrize(("layer", "proj_size"), [("lstm", None), ("lstm", 9), ("gru", None)])
def test_empty_rows_pass_their_state_through(layer, proj_size, hidden, implementation):
    sizes = {"batch": 2, "steps": 3, "hidden": hidden, "directions": 2, "proj_size": proj_size}
    problem = make_problem(layer, lengths=[3, 0], resets=[[0, 0, 0], [1, 1, 1]], **sizes)
    run = runner(problem, implementation)
    for lengths in ([3, 0], [0, 0]):
        problem = problem.replace(lengths=np.int32(lengths))
        (y, state), (_, _, dstate) = actual = run(problem)
        assert_close(actual, problem.expected(), problem.bound)
        empty = problem.lengths == 0
        assert not y[empty].any()
        passed, given = (state, dstate), (problem.state, problem.cotangents[1])
        assert_same_bits(*jax.tree.map(lambda a, rows=empty: a[:, rows], (passed, given)))


@pytest.mark.parametrize(("batch", "steps"), [(3, 0), (0, 5)])
@pytest.mark.parametrize(("layer", "proj_size"), [("lstm", None), ("lstm", 9), ("gru", None)])
def test_no_steps_or_no_rows(layer, proj_size, batch, steps, implementation):
    sizes = {"batch": batch, "steps": steps, "directions": 2, "proj_size": proj_size}
    problem = make_problem(layer, lengths=True, resets=True, **sizes)
    (y, state), (dparams, dx, dstate) = problem.run(implementation)
    assert (y.shape, dx.shape) == ((batch, steps, 2 * (proj_size or 24)), problem.x.shape)
    assert_same_bits((state, dstate), (problem.state, problem.cotangents[1]))
    assert not any(np.any(a) for a in jax.tree.leaves(jax.device_get(dparams)))


@pytest.mark.parametrize("layer", LAYERS)
def test_rows_of_unequal_length_equal_each_row_alone(layer, hidden, implementation):
    problem = make_problem(layer, hidden=hidden, directions=2, lengths=[5, 2, 1])
    (y, state), (dparams, dx, dstate) = jax.device_get(problem.run(implementation))
    total = jax.tree.map(lambda a: np.zeros(a.shape), dparams)
    for row, length in enumerate(problem.lengths):

        def of_row(states, row=row):
            return jax.tree.map(lambda a: a[:, row], states)

        alone = problem.replace(
            x=problem.x[row, :length],
            state=of_row(problem.state),
            lengths=None,
            cotangents=(problem.cotangents[0][row, :length], of_row(problem.cotangents[1])),
        )
        results, (share, *inputs) = alone.expected()
        actual = (y[row, :length], of_row(state), dx[row, :length], of_row(dstate))
        assert_close(actual, (results, inputs), problem.bound)
        assert not y[row, length:].any()
        assert not dx[row, length:].any()
        total = jax.tree.map(np.add, total, share)
    assert_close(dparams, total, problem.bound)


@pytest.mark.parametrize("real", ["float32", "bfloat16", "float16", "float64"])
def test_rows_keep_their_order(real, hidden, implementation):
    problem = counter(batch=4, steps=7, hidden=hidden, lengths=[2, 7, 1, 5], real=real)
    c = np.asarray(problem.infer(implementation)[1].c)
    np.testing.assert_array_equal(c[0].T, [[2, 7, 1, 5]] * hidden)


def test_a_reversed_row_starts_at_its_own_end(hidden, implementation):
    problem = counter(batch=1, steps=4, hidden=hidden, lengths=[2], reverse=True)
    y = np.asarray(problem.infer(implementation)[0])
    np.testing.assert_allclose(y[0].T, [np.tanh([2, 1, 0, 0])] * hidden, rtol=problem.bound)


def test_padding_is_zero_in_dirty_memory(hidden, implementation):
    problem = make_problem(batch=2, steps=6, hidden=hidden, lengths=[2, 3])
    function = problem.function(implementation)
    into = jax.jit(lambda dirt, *a: function(*a)[0], donate_argnums=0, keep_unused=True)
    dirt = jnp.array(np.full((2, 6, hidden), np.nan, np.float32))
    y = np.asarray(into(dirt, *problem.arguments))
    assert dirt.is_deleted()
    assert not y[0, 2:].any()
    assert not y[1, 3:].any()
    assert_close(y, problem.expected()[0][0], problem.bound)


@pytest.mark.parametrize(("layer", "proj_size"), [("lstm", None), ("gru", None), ("lstm", 9)])
def test_nan_stays_where_it_is(layer, proj_size, hidden, implementation):
    sizes = {"hidden": hidden, "directions": 2, "proj_size": proj_size}
    problem = make_problem(layer, lengths=[5, 2, 0], **sizes)
    run = runner(problem, implementation)
    padding = (np.arange(5) >= problem.lengths[:, None])[..., None]

    def padded_with(value):
        x, dy = (
            np.where(padding, np.float32(value), a) for a in (problem.x, problem.cotangents[0])
        )
        return run(problem.replace(x=x, cotangents=(dy, problem.cotangents[1])))

    clean = padded_with(0)
    assert_close(clean, problem.expected(), problem.bound)
    assert_same_bits(padded_with(np.nan), clean)
    assert_same_bits(padded_with(np.inf), clean)

    x = problem.x.copy()
    x[0, :, 0] = np.nan  # in a row's own steps it spoils that row, and no other
    (y, state), (_, dx, dstate) = run(problem.replace(x=x))
    assert all(np.isnan(a[0]).all() for a in (y, dx))
    assert all(np.isnan(a[:, 0]).all() for a in jax.tree.leaves(state))
    assert_same_bits((y[1:], dx[1:]), (clean[0][0][1:], clean[1][1][1:]))
    states = ((state, dstate), (clean[0][1], clean[1][2]))
    assert_same_bits(*jax.tree.map(lambda a: a[:, 1:], states))


@pytest.mark.parametrize("proj_size", [None, 9])
def test_bad_lengths_raise_or_are_clamped(proj_size, hidden, implementation):
    sizes = {"batch": 2, "steps": 3, "hidden": hidden, "directions": 2, "proj_size": proj_size}
    problem = make_problem(lengths=[3, 2], resets=True, **sizes)
    run = runner(problem, implementation)
    for lengths in ([4, 2], [-1, 2], [2**31 - 1, -(2**31)]):
        bad = problem.replace(lengths=np.int32(lengths))
        with pytest.raises(ValueError, match="lengths"):
            problem.function(implementation)(*bad.arguments)
        expected = problem.replace(lengths=np.clip(lengths, 0, 3)).expected()
        assert_close(run(bad), expected, problem.bound)


@pytest.mark.parametrize(
    ("real", "batch", "steps"),
    [("bfloat16", 1, 3000), ("float16", 1, 3000), ("float32", 1, 65536), ("float32", 128, 513)],
)
def test_the_cell_state_never_stalls(real, batch, steps, hidden, implementation):
    problem = counter(batch=batch, steps=steps, hidden=hidden, real=real)
    assert (np.asarray(problem.infer(implementation)[1].c) == steps).all()


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [128, 200, 520])
def test_more_than_two_billion_gates(hidden, implementation):
    steps = 256
    batch = 2**31 // (steps * 4 * hidden) + 9
    problem = make_problem(batch=1, steps=steps, hidden=hidden, state=False, real="bfloat16")
    gradient = implementation == "native"  # what autodiff saves of a scan this size fills a card

    def ends(params, row, dy):
        def layer(x):
            return jaxrnn.lstm(params, x, implementation=implementation)[0]

        x, dy = jax.lax.optimization_barrier([jnp.tile(a, (batch, 1, 1)) for a in (row, dy)])
        y, pull = jax.vjp(layer, x)
        outputs = jax.lax.optimization_barrier((y, *pull(dy)) if gradient else (y,))
        return [a[:1] for a in outputs], [a[-1:] for a in outputs]

    dy = problem.cotangents[0]
    first, last = run_with(launches(implementation), ends, problem.params, problem.x, dy)
    (y, _), (_, dx, _) = problem.replace(cotangents=(dy, None)).expected()
    assert_close(first, [y, dx][: len(first)], problem.bound)
    assert_same_bits(last, first)


def long_memory(**sizes):
    """A forget bias of 6, a weak recurrence, and a loss on the last of 1000 steps."""
    problem = make_problem(steps=1000, **sizes)
    problem = set_weights(with_gate_bias(problem, 1, 6), recurrent=lambda r: r / 16)
    dy, dstate = problem.cotangents
    dy[:, :-1] = 0
    return problem.replace(cotangents=(dy, jax.tree.map(np.zeros_like, dstate)))


@pytest.mark.parametrize("real", ["float32", "bfloat16", "float16"])
def test_gradients_survive_a_thousand_steps(real, hidden, implementation):
    problem = long_memory(batch=8 if hidden < 100 else 2, hidden=hidden, real=real)
    set_weights(problem, recurrent_bias=np.zeros_like).check(implementation, times=3)


def test_gradients_survive_when_every_cell_saturates(implementation):
    """Here every |c| ends so large that 1 - tanh(c)² has few correct digits in float32."""
    problem = long_memory(batch=2, precision="highest")
    assert np.abs(problem.expected()[0][1][1]).min() > 3
    problem.check(implementation, times=3)


@pytest.mark.parametrize("layer", ["lstm", "gru"])
def test_float32_keeps_its_range(layer, hidden, implementation):
    problem = make_problem(layer, hidden=hidden)
    run = runner(problem, implementation)

    def scaled(tree, factor):
        return jax.tree.map(lambda a: a * np.float32(factor), tree)

    variants = [problem.replace(cotangents=scaled(problem.cotangents, f)) for f in (1e-12, 1e12)]
    state = problem.state
    state = state._replace(h=scaled(state.h, 1e5)) if layer == "lstm" else scaled(state, 1e5)
    variants.append(set_weights(problem, recurrent=lambda r: r * 2.0**-17).replace(state=state))
    for variant in variants:
        assert_close(run(variant), variant.expected(), problem.bound)


def test_relu_states_pass_the_range_of_float16(hidden, implementation):
    problem = make_problem("rnn", hidden=hidden, activation="relu")
    problem = problem.replace(x=problem.x * np.float32(1e7))
    results = problem.infer(implementation)
    assert np.max(np.asarray(results[0])) > 65504
    assert_close(results, problem.expected()[0], problem.bound)


@pytest.mark.parametrize("layer", LAYERS)
def test_every_layer_has_a_bias_gradient(layer, hidden, implementation):
    _, (dparams, _, _) = make_problem(layer, hidden=hidden, layers=3).check(implementation)
    assert all(np.asarray(weights.bias).all() for (weights,) in dparams)


def test_dropout_follows_its_key(implementation):
    problem = make_problem(layers=2)

    def layer(key, **options):
        return jaxrnn.lstm(
            problem.params, problem.x, key=key, implementation=implementation, **options
        )

    a, b = jax.random.key(0), jax.random.key(1)
    first, second, third = (layer(key, dropout=0.5) for key in (a, b, a))
    assert_same_bits(third, first)
    assert not np.array_equal(first[0], second[0])
    assert_same_bits(layer(a, dropout=0), layer(None))


@pytest.mark.parametrize("real", ["float32", "bfloat16"])
def test_repeated_calls_give_the_same_bits(real, hidden, implementation):
    problem = make_problem(batch=19, steps=9, hidden=hidden, lengths=True, state=False, real=real)
    function = problem.function(implementation)

    def vjp():
        return jax.vjp(lambda *a: function(*a, *problem.arguments[2:]), problem.params, problem.x)

    results, pull = vjp()
    gradients = pull(problem.cotangents)
    assert_close(gradients, problem.expected()[1][:2], problem.bound)
    assert_same_bits(pull(problem.cotangents), gradients)
    for _ in range(20):
        again, pull = vjp()
        assert_same_bits((again, pull(problem.cotangents)), (results, gradients))


@pytest.mark.parametrize(("layer", "real"), [("lstm", "float32"), ("gru", "bfloat16")])
@pytest.mark.parametrize("chunk", [1, 50])
def test_chunks_equal_one_long_call(layer, real, chunk, hidden, implementation):
    problem = make_problem(layer, steps=200, hidden=hidden, real=real, state=False, time_major=True)
    problem = with_gate_bias(problem, 1, 6) if layer == "gru" else problem
    function, start = problem.function(implementation), jaxrnn.zero_state(problem.params, 3)
    chunks = problem.x.reshape(-1, chunk, *problem.x.shape[1:])

    def step(state, x):
        return function(problem.params, x, state, None, None)[::-1]

    state, ys = start, []
    for x in chunks:
        state, y = step(state, x)
        ys.append(np.asarray(y))
    expected = problem.expected()[0]
    assert_close((np.concatenate(ys), state), expected, problem.bound)

    once = launches(implementation, gradient=False)
    state, ys = run_with(once, lambda xs: jax.lax.scan(step, start, xs), chunks)
    assert_close((np.concatenate(np.asarray(ys)), state), expected, problem.bound)


def test_the_state_is_ordered_by_layer_then_direction(hidden, implementation):
    problem = make_problem(hidden=hidden, layers=2, directions=2, lengths=[5, 2, 3])
    y, (h, _) = jax.device_get(problem.infer(implementation))
    np.testing.assert_array_equal(h[2], y[np.arange(3), problem.lengths - 1, :hidden])
    np.testing.assert_array_equal(h[3], y[:, 0, hidden:])
