"""A projected LSTM takes two products a step, or joins their matrices where that costs less."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cards import CARDS
from helpers import BACKWARD, FORWARD, assert_close, kernels_in, make_problem, run_with

import jaxrnn
from jaxrnn._layers import joining
from jaxrnn._runtime import native


def shapes(steps, hidden, narrow):
    params = jax.eval_shape(
        lambda: jaxrnn.init_lstm(jax.random.key(0), 8, hidden, proj_size=narrow)
    )
    return params, jax.ShapeDtypeStruct((1, steps, 8), np.float32)


@pytest.mark.parametrize("steps", [1, 8])
def test_a_few_steps_of_a_wide_layer_never_form_the_joined_matrix(steps):
    def layer(implementation):
        return lambda params, x: jaxrnn.lstm(params, x, implementation=implementation)[0].sum()

    arguments = shapes(steps, 2048, 256)
    for implementation in (None, "native", "xla"):
        text = jax.jit(jax.grad(layer(implementation))).lower(*arguments).as_text()
        assert "2048x8192" not in text
    assert kernels_in(layer("native"), *arguments) == {FORWARD}


def test_the_options_never_form_it_either():
    def layer(params, x):
        flags = x[..., 0] > 0
        state = jaxrnn.LSTMState(np.ones((1, 1, 256), "f"), np.ones((1, 1, 2048), "f"))
        return jaxrnn.lstm(
            params, x, mask=flags, resets=flags, reset_state=state, return_all_states=True
        )

    assert "2048x8192" not in jax.jit(layer).lower(*shapes(8, 2048, 256)).as_text()


def test_a_long_loop_of_a_small_layer_keeps_the_kernels():
    assert kernels_in(jaxrnn.lstm, *shapes(200, 32, 16)) == {FORWARD}


@pytest.mark.parametrize(
    ("card", "steps", "rows", "hidden", "joined"),
    [
        ("h100", 200, 16, 1024, True),  # one exchange a step is faster than two
        ("h100", 200, 64, 2048, True),  # only one product has a kernel for many rows
        ("h100", 100, 8, 2048, False),  # all its weights are in registers
        ("rtx_4090", 200, 16, 2048, False),  # the joined matrix does not fit the chip
    ],
)
def test_a_gpu_takes_the_way_that_its_planner_expects_to_be_faster(
    monkeypatch, card, steps, rows, hidden, joined
):
    monkeypatch.setattr(native, "platform_of", lambda _: "cuda")
    monkeypatch.setattr(native, "device", lambda _: CARDS[card])
    monkeypatch.setattr(native, "why_unavailable", lambda _: None)
    params, _ = shapes(steps, hidden, hidden // 4)
    x = jax.ShapeDtypeStruct((rows, steps, 8), np.float32)
    text = str(jax.make_jaxpr(jaxrnn.lstm)(params, x))
    assert (f"{hidden},{4 * hidden}]" in text) == joined


@pytest.fixture(params=[False, True], ids=["in turn", "joined"])
def sizes(request, monkeypatch):
    """No other test may meet these, since jit keeps the way that it took."""
    monkeypatch.setattr(joining, "joins", lambda *_: request.param)
    return {"hidden": 22, "proj_size": 7 + 2 * request.param}


@pytest.mark.parametrize(
    "options",
    [
        {"directions": 2, "resets": True, "peephole": True, "cell_clip": 0.7},
        {"real": "bfloat16", "time_major": True, "reverse": True, "state": False},
        {
            "directions": 2,
            "resets": True,
            "mask": True,
            "reset_state": True,
            "return_all_states": True,
        },
    ],
    ids=["both ways", "bfloat16", "mask and states"],
)
def test_either_way_is_right(sizes, options):
    problem = make_problem(**sizes, **options, lengths=[5, 0, 2])
    both = problem.with_gradients("native")
    actual = run_with([FORWARD, BACKWARD], both, *problem.arguments, problem.cotangents)
    assert_close(actual, problem.expected(), problem.bound)


def test_a_state_that_no_step_reads_reaches_no_gradient(sizes):
    problem = make_problem(**sizes, lengths=[5, 0, 2])
    expected = problem.expected()[1]
    for part in problem.state:
        part[:, 1] = np.nan
    _, gradients = run_with(
        [FORWARD, BACKWARD],
        problem.with_gradients("native"),
        *problem.arguments,
        problem.cotangents,
    )
    assert_close(gradients, expected, problem.bound)


def test_either_way_maps_over_weights(sizes):
    problems = [make_problem(**sizes, seed=seed) for seed in (0, 1)]
    stacked = jax.tree.map(lambda *a: np.stack(a), *(p.arguments for p in problems))
    expected = jax.tree.map(lambda *a: np.stack(a), *(p.expected()[0] for p in problems))
    actual = run_with([FORWARD], jax.vmap(problems[0].function("native")), *stacked)
    assert_close(actual, expected, problems[0].bound)


def test_either_way_has_forward_mode_and_second_derivatives(sizes):
    problem = make_problem(**sizes, state=False)
    params, x, along = problem.params, problem.x, make_problem(**sizes, seed=1).params

    def by_hand(params):
        ((w,),) = params

        def step(state, x):
            gates = x @ w.input + state[0] @ w.recurrent + w.bias + w.recurrent_bias
            i, f, g, o = jnp.split(gates, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = (jax.nn.sigmoid(o) * jnp.tanh(c)) @ w.projection
            return (h, c), h

        start = tuple(jnp.zeros((len(x), n)) for n in w.projection.shape[::-1])
        return jax.lax.scan(step, start, x.swapaxes(0, 1))[1]

    def derivatives(layer, params, along):
        def slope(params):
            return jax.jvp(lambda p: (layer(p) ** 2).sum(), (params,), (along,))[1]

        gradient = jax.grad(lambda p: (layer(p) ** 2).sum())
        return jax.value_and_grad(slope)(params), jax.jvp(gradient, (params,), (along,))[1]

    actual = jax.jit(derivatives, static_argnums=0)(lambda p: jaxrnn.lstm(p, x)[0], params, along)
    with jax.enable_x64():
        wide = jax.tree.map(np.float64, (params, along))
        expected = jax.device_get(jax.jit(derivatives, static_argnums=0)(by_hand, *wide))
    assert_close(actual, expected, problem.bound)
