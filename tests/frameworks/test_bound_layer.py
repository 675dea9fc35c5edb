"""`jaxrnn.Layer`."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agree
from helpers import assert_close, assert_same_bits, make_problem

import jaxrnn
from jaxrnn._bound import Formula, Join, PerDirection, Undecided

PROBLEM = make_problem("rnn", hidden=4)
PARAMS, X, STATE = PROBLEM.params, PROBLEM.x, PROBLEM.state
BOUND = {
    "activation": PerDirection(Formula("elu", (0.5,), 2.0), Formula("tanh", mirrored=True)),
    "merge": Join("mean"),
}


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


def test_the_name_is_kept_but_never_compared():
    named, plain = (jaxrnn.Layer(jaxrnn.rnn, PARAMS, name=name) for name in ("encoder", None))
    assert repr(named) == "Layer(jaxrnn.rnn, <52 weights>, name='encoder')"
    assert len({jax.tree.structure(named), jax.tree.structure(plain)}) == 1
    assert jax.tree.map(np.add, named, plain).name == "encoder"
    assert jax.tree.map(np.add, plain, named).name is None
    for again in (pickle.loads(pickle.dumps(named)), copy.deepcopy(named)):
        assert repr(again) == repr(named)
        assert_same_bits(again, named)


def test_a_pickle_names_only_public_paths():
    saved = pickle.dumps(jaxrnn.Layer(jaxrnn.rnn, ()), protocol=0)
    assert b"jaxrnn\nLayer" in saved
    assert b"jaxrnn._" not in saved


@jax.jit
def own_activation(x):
    return jnp.sin(x) / 2


@pytest.mark.parametrize(
    "function",
    [
        *(jax.nn.relu, jax.nn.hard_sigmoid, jnp.sin, jax.scipy.special.expit, own_activation),
        functools.partial(jax.nn.leaky_relu, negative_slope=0.2),
        jax.tree_util.Partial(jnp.maximum, 0.1),
    ],
)
def test_a_pickle_keeps_an_activation_that_jax_has_wrapped(function):
    layer = jaxrnn.Layer(jaxrnn.rnn, PARAMS, activation=function, implementation="xla")
    saved = pickle.dumps(layer)
    assert b"jax._src.n" not in saved  # Neither its nn nor its numpy.
    expected = layer(X)
    for again in (pickle.loads(saved), copy.copy(layer), copy.deepcopy(layer)):
        assert_same_bits(jax.tree.leaves(again(X)), jax.tree.leaves(expected))


def test_every_function_of_jax_nn_is_pickled_by_name_wherever_it_stands():
    functions = tuple(f for name, f in vars(jax.nn).items() if callable(f) and name[0] != "_")
    options = {"activation": PerDirection(functions, jnp.sin), "gate_activation": functions}
    layer = jaxrnn.Layer(jaxrnn.lstm, X, **options)
    structure = jax.tree.structure(layer)
    assert jax.tree.structure(pickle.loads(pickle.dumps(layer))) == structure
    assert pickle.loads(pickle.dumps(structure)) == structure


def test_an_undecided_layout_is_refused_wherever_the_layer_has_been():
    options = {"time_major": Undecided("a source"), "implementation": "xla"}
    layer = jaxrnn.Layer(jaxrnn.rnn, PARAMS, **options)
    expected = jaxrnn.rnn(PARAMS, X, time_major=True)
    for again in (
        pickle.loads(pickle.dumps(layer)),
        jax.jit(lambda layer: layer)(layer),
        exported(lambda layer: layer, layer).call(layer),
    ):
        for call in (again, jax.jit(lambda x, again=again: again(x))):
            with pytest.raises(ValueError, match=r"time_major is not given.*from a source"):
                call(X)
        assert_agree(again(X, time_major=True), expected)
        assert_agree(again(X[:, 0])[0], expected[0][:, 0])  # One sequence has one layout.


def test_a_pickle_from_before_names():
    # Layer(jaxrnn.rnn, (), reverse=True), as format version 1 wrote it.
    layer = pickle.loads(
        b"\x80\x02cjaxrnn._layer\nLayer\nq\x00)\x81q\x01}q\x02(X\x06\x00\x00\x00paramsq\x03)X\x05\x00\x00\x00stat"
        b"eq\x04NX\t\x00\x00\x00_functionq\x05cjaxrnn._layers\nrnn\nq\x06X\x08\x00\x00\x00_optionsq"
        b"\x07}q\x08X\x07\x00\x00\x00reverseq\t\x88sub."
    )
    assert layer.name is None
    expected = jaxrnn.Layer(jaxrnn.rnn, (), reverse=True)
    assert jax.tree.structure(layer) == jax.tree.structure(expected)


def test_a_pickle_of_what_the_converters_bind():
    layer = pickle.loads(
        b"\x80\x04\x95\x18\x01\x00\x00\x00\x00\x00\x00\x8c\x06jaxrnn\x94\x8c\x05Layer\x93)\x81"
        b"}(\x8c\x04name\x94N\x8c\x06params)\x8c\x05stateN\x8c\t_functionh\x00\x8c\x03rnn\x93\x8c"
        b"\x08_options}(\x8c\nactivation\x8c\rjaxrnn._bound\x94\x8c\x0cPerDirection\x93)\x81}("
        b"\x8c\x07forwardh\x02\x8c\x07Formula\x93\x94)\x81}(h\x01\x8c\x03elu\x8c\nparameters\x94"
        b"G?\xe0\x00\x00\x00\x00\x00\x00\x85\x8c\x04clip\x94G@\x00\x00\x00\x00\x00\x00\x00\x8c"
        b"\x08mirrored\x94\x89ub\x8c\x08backwardh\x03)\x81}(h\x01\x8c\x04tanhh\x04)h\x05Nh\x06"
        b"\x88ubub\x8c\x05mergeh\x02\x8c\x04Join\x93)\x81}h\x01\x8c\x04meansbuub."
    )
    assert jax.tree.structure(layer) == jax.tree.structure(jaxrnn.Layer(jaxrnn.rnn, (), **BOUND))


def test_unlike_directions_take_a_calls_arguments():
    problem = make_problem("lstm", hidden=4, directions=2, lengths=True, resets=True)
    same = PerDirection(Formula("tanh"), jnp.tanh)
    layer = jaxrnn.Layer(jaxrnn.lstm, problem.params, activation=same)
    given = {"lengths": problem.lengths, "resets": problem.resets}
    assert_close(layer(problem.x, problem.state, **given), problem.expected()[0], 1e-5)
    with pytest.raises(ValueError, match=r"state.h has shape \(1, 3, 4\).* needs \(2, 3, 4\)"):
        layer(problem.x, [part[:1] for part in problem.state])
    with pytest.raises(ValueError, match="params have 1 × 1 layers × directions"):
        jaxrnn.Layer(jaxrnn.rnn, PARAMS, **BOUND)(X)


def test_unlike_directions_take_masks_and_reset_states():
    problem = make_problem("gru", hidden=4, directions=2, resets=True)
    given = {"resets": problem.resets, "mask": problem.x[..., 0] < 0.5, "return_all_states": True}
    given["reset_state"] = problem.state[:, :1]
    same = PerDirection(Formula("tanh"), jnp.tanh)
    layer = jaxrnn.Layer(jaxrnn.gru, problem.params, activation=same)
    assert_agree(layer(problem.x, **given), jaxrnn.gru(problem.params, problem.x, **given))


def exported(function, *arguments):
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*arguments).serialize())


def as_mappings(params):
    return [[{"input": w.input, "recurrent": w.recurrent} for w in layer] for layer in params]


def test_it_is_an_argument_and_a_result_of_an_exported_program():
    options = {"reverse": True, "lengths": (5, 0, 2), "implementation": "xla"}
    layer = jaxrnn.Layer(jaxrnn.rnn, as_mappings(PARAMS), state=STATE, name="it", **options)
    again, result = exported(lambda layer, x: (layer, layer(x)), layer, X).call(layer, X)
    assert again.name == "it"
    assert_agree((again, result), (layer, layer(X)))


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": jnp.bfloat16, "precision": jax.lax.Precision.HIGHEST, "cell_clip": np.inf},
        {"dtype": np.dtype("float16"), "precision": ("high", jax.lax.Precision.DEFAULT)},
        {"dtype": float, "precision": jax.lax.DotAlgorithmPreset.F32_F32_F32},
        {"precision": jax.lax.DotAlgorithm(*[np.float32] * 3), "dropout": np.float32(0.1)},
        {"activation": (jnp.sin, jax.lax.erf), "gate_activation": jax.scipy.special.expit},
        BOUND,
    ],
)
def test_every_kind_of_option_is_serialized(options):
    layer = jaxrnn.Layer(jaxrnn.lstm, X, **options)
    assert exported(lambda a: a, layer).out_tree == jax.tree.structure(layer)


def test_an_option_that_cannot_be_serialized_is_named():
    with pytest.raises(TypeError, match=r"cannot serialize the option lengths=range\(0, 3\)"):
        exported(lambda a: a, jaxrnn.Layer(jaxrnn.rnn, X, lengths=range(3)))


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
        (jaxrnn.rnn, {"name": 1}, "name must be a string or None"),
        (jaxrnn.rnn, {"cell_clip": 1}, "rnn has no option 'cell_clip'. It takes lengths"),
        (jaxrnn.rnn, {"lengths": np.ones(3, int)}, "Pass it with each call"),
    ],
)
def test_bad_arguments(function, options, message):
    with pytest.raises(TypeError, match=message):
        jaxrnn.Layer(function, PARAMS, **options)
