"""`jaxrnn.Layer`."""

import jax
import numpy as np
import pytest
from agreement import assert_agree
from helpers import make_problem

import jaxrnn

PROBLEM = make_problem("rnn", hidden=4)
PARAMS, X, STATE = PROBLEM.params, PROBLEM.x, PROBLEM.state


def test_options_are_bound_and_a_call_overrides_them():
    layer = jaxrnn.Layer(jaxrnn.rnn, PARAMS, activation="relu", reverse=True)
    assert layer.params is PARAMS
    expected = jaxrnn.rnn(PARAMS, X, STATE, activation="relu", lengths=[5, 0, 2])
    assert_agree(layer(X, STATE, reverse=False, lengths=[5, 0, 2]), expected, 0)
    assert repr(layer) == "Layer(jaxrnn.rnn, <52 weights>, activation='relu', reverse=True)"


def test_it_is_a_pytree_of_its_weights_and_learned_state():
    def loss(call):
        return call(X)[0].sum()

    layer = jaxrnn.Layer(jaxrnn.rnn, PARAMS, state=STATE, reverse=True)
    gradient = jax.jit(jax.grad(loss))(layer)
    expected = jax.grad(lambda p, s: jaxrnn.rnn(p, X, s, reverse=True)[0].sum(), (0, 1))
    assert jax.tree.structure(gradient) == jax.tree.structure(layer)
    assert jax.tree.structure(layer) != jax.tree.structure(
        jaxrnn.Layer(jaxrnn.rnn, PARAMS, state=STATE)
    )
    assert_agree(jax.tree.leaves(gradient), jax.tree.leaves(jax.jit(expected)(PARAMS, STATE)))


def test_it_is_a_field_of_an_equinox_module():
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        layer: jaxrnn.Layer

    model = Model(jaxrnn.Layer(jaxrnn.rnn, PARAMS))
    doubled = jax.tree.map(lambda a: 2 * a, PARAMS)
    model = eqx.tree_at(lambda m: m.layer.params, model, doubled)
    y = eqx.filter_jit(lambda m: jax.vmap(m.layer)(X)[0])(model)
    assert_agree(y, jaxrnn.rnn(doubled, X)[0])


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("rnn", {}, "function must be jaxrnn.lstm"),
        (jaxrnn.rnn, {"cell_clip": 1}, "rnn has no option 'cell_clip'. It takes lengths"),
        (jaxrnn.rnn, {"lengths": np.ones(3, int)}, "Pass it with each call"),
    ],
)
def test_bad_arguments(function, options, message):
    with pytest.raises(TypeError, match=message):
        jaxrnn.Layer(function, PARAMS, **options)
