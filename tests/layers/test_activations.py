"""`activation` and `gate_activation`. test_properties.py mixes them with the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, make_problem, run_with

import jaxrnn

TABLE = np.linspace(-2, 2, 5, dtype=np.float32)


@pytest.mark.parametrize("layer", ["lstm", "gru"])
def test_hard_sigmoid_gates(layer):
    problem = make_problem(layer, gate_activation=jax.nn.hard_sigmoid, precision="highest")
    problem.replace(x=problem.x * 15).check()  # some gates saturate


@pytest.mark.parametrize(
    ("layer", "options", "default"),
    [
        ("lstm", {"activation": jnp.tanh, "gate_activation": jax.nn.sigmoid}, {}),
        ("gru", {"activation": jax.lax.tanh, "gate_activation": jax.lax.logistic}, {}),
        ("rnn", {"activation": jax.nn.relu}, {"activation": "relu"}),
    ],
)
def test_the_usual_functions_give_the_usual_program(layer, options, default):
    problems = [make_problem(layer, **given) for given in (options, default)]
    texts = [jax.jit(p.function()).lower(*p.arguments).as_text() for p in problems]
    assert texts[0] == texts[1]


def test_a_function_is_compiled_for_its_first_call_alone(caplog):
    problem = make_problem("rnn", activation=lambda x: jax.nn.relu6(x) / 2)
    problem.function()(*problem.arguments)
    with jax.log_compiles():
        problem.function()(*problem.arguments)
    assert "Compiling" not in caplog.text


def test_a_function_is_run_as_it_is_now(implementation):
    """Its value reads one changing number, and only its derivative reads the other."""
    numbers = {}

    @jax.custom_vjp
    def scaled(x):
        return numbers["value"] * x

    scaled.defvjp(lambda x: (scaled(x), None), lambda _, dy: (numbers["derivative"] * dy,))
    one = jaxrnn.Weights(np.ones((1, 1), "f4"), np.zeros((1, 1), "f4"))

    def output(x):
        return jaxrnn.rnn(one, x, activation=scaled, implementation=implementation)[0].sum()

    for value, derivative in [(2, 3), (4, 3), (4, 5), (2, 3)]:
        numbers.update(value=value, derivative=derivative)
        assert jax.value_and_grad(output)(np.ones((1, 1), "f4")) == (value, derivative)


def test_a_function_that_no_kernel_runs_says_why():
    def sin(x):  # by this name the oracle knows it
        return jnp.sin(x) * jnp.exp(jax.lax.lgamma(jnp.ones_like(x)))

    problem = make_problem("gru", activation=sin, lengths=True)
    both, arguments = problem.with_gradients(None), (*problem.arguments, problem.cotangents)
    assert_close(run_with([], both, *arguments), problem.expected(), problem.bound)
    reason = "activation holds `lgamma`, which no kernel computes"
    assert [r.reason for r in jaxrnn.explain(both, *arguments)] == [reason] * 2
    with pytest.raises(ValueError, match=reason):
        problem.run("native")


def test_a_look_up_is_elementwise():
    problem = make_problem("rnn", steps=1, state=False, bias=False, precision="highest")
    problem.options["activation"] = lambda x: jnp.interp(x, TABLE, TABLE**2)
    y, _ = problem.function(None)(*problem.arguments)
    assert_close(y, np.interp(problem.x @ problem.params[0][0].input, TABLE, TABLE**2), 1e-5)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        ("relu", TypeError, "is 'relu', but must be an elementwise function"),
        ((jnp.tanh,) * 3, ValueError, r"is a tuple of length 3, .* each of \(g, c\)"),
        (np.tanh, TypeError, "fails on a traced array"),
        (jax.nn.softmax, TypeError, "fails on a traced array"),
        (lambda x: x - x.mean(), ValueError, "gives a number another result in an array"),
        (lambda x: x / x.size, ValueError, "gives a number another result in an array"),
        (lambda x: x * np.ones(24), ValueError, r"turns floats of shape \(\) into"),
        (jax.tree_util.Partial(jax.nn.elu, alpha=jnp.ones(())), TypeError, "holds .* arrays"),
    ],
)
def test_a_wrong_function_is_named(function, error, message):
    problem = make_problem()
    with pytest.raises(error, match=f"^lstm: activation {message}"):
        jax.jit(lambda x: jaxrnn.lstm(problem.params, x, activation=function))(problem.x)


def test_a_function_of_a_tracer_is_refused():
    problem = make_problem("rnn")

    def loss(slope):
        return jaxrnn.rnn(problem.params, problem.x, activation=lambda x: slope * x)[1].sum()

    with pytest.raises(TypeError, match=r"activation holds traced .* jaxrnn.scan"):
        jax.grad(loss)(1.0)
