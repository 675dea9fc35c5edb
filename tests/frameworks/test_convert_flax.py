"""`from_flax`, `to_flax` and `zero_state` against Flax's modules and our stacks."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agree, normal
from flax_apis import HIDDEN, INPUTS, Linen, Nnx, each_api, linen, nnx
from helpers import FORWARD, assert_close, assert_same_bits, kernels_in, make_problem

import jaxrnn
from jaxrnn._bound import Join
from jaxrnn.convert import from_flax, to_flax

X = normal(2, 5, INPUTS)


def convert(api, module, params):
    if api is Linen:
        return from_flax(module, {"params": params})
    nnx.update(module, params)
    return from_flax(module)


def rnn(api, cell, flags=None, **options):
    return api.flax.RNN(api.module(getattr(api.flax, cell), **options), **flags or {})


def both(api, cell="SimpleCell", backward=None, **options):
    return api.flax.Bidirectional(rnn(api, cell), rnn(api, cell, **backward or {}), **options)


CASES = {
    "lstm": lambda api: rnn(api, "LSTMCell"),
    "optimized": lambda api: rnn(api, "OptimizedLSTMCell", gate_fn=jax.nn.hard_sigmoid),
    "gru": lambda api: rnn(api, "GRUCell", gate_fn=jax.nn.soft_sign, activation_fn=jnp.sin),
    "residual": lambda api: rnn(api, "SimpleCell", {"time_major": True}, residual=True),
    "reverse": lambda api: rnn(api, "SimpleCell", {"reverse": True, "keep_order": True}),
    "concat": lambda api: both(api, "GRUCell", {"flags": {"time_major": True, "reverse": True}}),
    "sum": lambda api: both(api, merge_fn=lambda a, b: b + a, time_major=True),
    "unlike": lambda api: both(api, backward={"activation_fn": jax.nn.relu}, merge_fn=jnp.multiply),
}


@each_api
@pytest.mark.parametrize("case", CASES)
def test_matches_flax(api, case):
    module = CASES[case](api)
    model = api.model(module, X)
    carry, expected = jax.jit(lambda p: model.apply(p, X, return_carry=True))(model.params)
    layer = convert(api, module, model.params)
    assert kernels_in(layer, X) == {FORWARD}
    y, state = jax.jit(lambda layer: layer(X))(layer)
    state = (state.c, state.h) if isinstance(state, tuple) else (state,)
    assert_close((y, np.concatenate(state)), (expected, np.stack(jax.tree.leaves(carry))), 1e-5)


@each_api
def test_a_cell_and_a_stand_in_give_the_same_layer(api):
    module = rnn(api, "GRUCell", activation_fn=jax.nn.elu, dtype=jnp.bfloat16)
    params = api.model(module, X).params
    expected = convert(api, module, params)
    assert "activation=elu(1), dtype=<class 'jax.numpy.bfloat16'>" in repr(expected)
    layers = [convert(api, module.cell, params["cell"]), pickle.loads(pickle.dumps(expected))]
    layers.append(convert(api, api.ours.RNN(module.cell), params))
    if api is Linen:
        layers += [from_flax(module, params), from_flax(module, params["cell"])]
        layers.append(from_flax(module.bind({"params": params})))
    for layer in layers:
        assert_agree(layer, expected, 0)


@each_api
def test_merges_are_known_by_their_operations(api):
    params = api.model(both(api), X).params
    for merge_fn, merge in [
        (lambda a, b: jnp.concatenate((a, b), -1), "concat"),
        (lambda a, b: 0.5 * (a + b), Join("mean")),
    ]:
        layer = convert(api, both(api, merge_fn=merge_fn), params)
        assert layer._options.get("merge", "concat") == merge


def subclass(base):
    return type("Mine", (base,), {})


REFUSED = {
    "keep_order=False": lambda api: rnn(api, "SimpleCell", {"reverse": True}),
    "merge_fn=maximum": lambda api: both(api, merge_fn=jnp.maximum),
    "merge_fn=<lambda>": lambda api: both(api, merge_fn=lambda a, b: jnp.concatenate([b, a], -1)),
    "with other options": lambda api: both(api, "GRUCell", {"dtype": jnp.float16}),
    "residual=True": lambda api: rnn(api, "SimpleCell", residual=True, dtype=jnp.bfloat16),
    "carry_init": lambda api: rnn(api, "SimpleCell", carry_init=jax.nn.initializers.ones),
    "PReLU, as its activation_fn": lambda api: rnn(api, "GRUCell", activation_fn=api.flax.PReLU()),
    "must be (an )?elementwise": lambda api: rnn(api, "SimpleCell", activation_fn=jax.nn.softmax),
    "Mine is not one of Flax's": lambda api: api.flax.RNN(api.module(subclass(api.flax.GRUCell))),
    "Mine, but needs": lambda api: subclass(api.flax.RNN)(api.module(api.flax.GRUCell)),
    "A subclass may": lambda api: api.module(subclass(api.ours.GRU)),
}


@each_api
@pytest.mark.parametrize("message", REFUSED)
@pytest.mark.filterwarnings("ignore:carry_init is provided")
def test_refuses_by_name(api, message):
    module = REFUSED[message](api)
    arguments = [] if api is Nnx else [Linen.model(module, X).params]
    with pytest.raises((TypeError, ValueError), match=message):
        from_flax(module, *arguments)


def test_bad_arguments():
    stack = jaxrnn.linen.GRU(HIDDEN)
    params = Linen.model(stack, X).params
    for arguments, message in [
        ((params,), "needs an NNX or Linen module, but got a dict"),
        ((stack,), "variables is None"),
        ((rnn(Nnx, "GRUCell"), params), "variables were given"),
        ((rnn(Linen, "GRUCell"), params), "parameters are missing. Pass this module's own"),
        ((stack, {"params": {"GRU_0": params}}), "GRU_0"),
        ((stack.clone(num_layers=2), params), "needs parameters of the shapes .*layer_1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            from_flax(*arguments)


STACKS = {
    "LSTM": {"bidirectional": True, "merge": "sum", "proj_size": 2, "peephole": True},
    "GRU": {"reset_after": False, "time_major": True, "gate_activation": jax.nn.hard_sigmoid},
    "SimpleRNN": {"reverse": True, "activation": "relu", "bias": False},
}


@each_api
@pytest.mark.parametrize("kind", STACKS)
def test_a_stack_there_and_back(api, kind):
    module = api.module(getattr(api.ours, kind), HIDDEN, 2, **STACKS[kind])
    model = api.model(module, X)
    layer = convert(api, module, model.params)
    assert_agree(layer(X), model.apply(model.params, X))
    assert_agree(to_flax(layer), model.params, 0)

    expected = jaxrnn.zero_state(layer.params, 3)
    holders = [layer, model.params, {"params": model.params}]
    holders += [module, nnx.state(module)] if api is Nnx else []
    for holder in holders:
        assert_agree(jaxrnn.zero_state(holder, 3), expected, 0)


@each_api
def test_dropout_comes_along_while_it_is_on(api):
    params = api.model(api.module(api.ours.GRU, HIDDEN, 2), X).params
    for deterministic in (True, False):
        module = api.module(api.ours.GRU, HIDDEN, 2, dropout=0.5, deterministic=deterministic)
        assert ("dropout=0.5" in repr(convert(api, module, params))) != deterministic


def test_a_copied_module_keeps_its_default_activations():
    module = rnn(Nnx, "LSTMCell")
    assert_agree(from_flax(copy.deepcopy(module)), from_flax(module), 0)


@each_api
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_to_flax_gives_the_biases_that_the_stacks_have(api, kind):
    ((forward, backward),) = make_problem(kind.lower(), inputs=3, hidden=4, directions=2).params
    layer = jaxrnn.Layer(getattr(jaxrnn, kind.lower()), ((forward, backward._replace(bias=None)),))
    model = api.model(api.module(getattr(api.ours, kind), bidirectional=True), X)
    assert jax.tree.structure(to_flax(layer)) == jax.tree.structure(model.params)
    assert_agree(model.apply(to_flax(layer), X), layer(X))
    assert_same_bits(to_flax(layer.params), to_flax(layer))


def test_to_flax_refuses_what_would_be_lost():
    problem = make_problem("gru", directions=2)
    with pytest.raises(ValueError, match="a learned initial state"):
        to_flax(jaxrnn.Layer(jaxrnn.gru, problem.params, state=problem.state))
    with pytest.raises(ValueError, match="merge=Join"):
        to_flax(jaxrnn.Layer(jaxrnn.gru, problem.params, merge=Join("mean")))


def test_zero_state_reads_boxes_and_the_dtype(x64):
    params = make_problem("gru", hidden=4).params
    boxed = jax.tree.map(lambda a: linen.Partitioned(a, (None,) * a.ndim), to_flax(params))
    assert_same_bits(jaxrnn.zero_state(boxed, 2), np.zeros((1, 2, 4), np.float32))
    wide = jaxrnn.Layer(jaxrnn.gru, params, dtype=jnp.float64)
    assert jaxrnn.zero_state(wide).dtype == jax.eval_shape(wide, normal(2, 7))[1].dtype == "float64"
    with pytest.raises(ValueError, match="no layer_1/forward/input"):
        jaxrnn.zero_state(boxed | {"layer_2": boxed["layer_0"]})
    for module in (jaxrnn.linen.GRU(4), rnn(Nnx, "GRUCell")):
        with pytest.raises(TypeError, match="Pass a Linen stack's variables"):
            jaxrnn.zero_state(module)
