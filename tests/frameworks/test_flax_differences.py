"""Where the stand-ins go beyond Flax, which must hold for named and scanned cells alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agree, normal
from flax_apis import HIDDEN, INPUTS, each_api

import jaxrnn

X = normal(3, 5, INPUTS)
each_path = pytest.mark.parametrize("fused", [True, False], ids=["named", "scanned"])


def rnn(api, fused=True, lib=None, **fields):
    """The same cell on either path: a tanh in disguise goes through `fuse`."""
    activation = jnp.tanh if fused else lambda x: jnp.tanh(x)
    cell = api.module(api.flax.OptimizedLSTMCell, activation_fn=activation)
    return (lib or api.ours).RNN(cell, **fields)


def both_ways(api, fused, lib=None, **fields):
    rnns = rnn(api, fused, lib), rnn(api, fused, lib)
    return api.model((lib or api.ours).Bidirectional(*rnns, return_carry=True, **fields), X)


def carries(*batch):
    c1, h1, c2, h2 = normal(4, *batch, HIDDEN, seed=3)
    return (c1, h1), (c2, h2)


@each_api
@each_path
@pytest.mark.parametrize("time_major", [False, True])
def test_any_number_of_batch_axes(api, fused, time_major):
    model = api.model(rnn(api, fused, reverse=True, return_carry=True), X)
    x, lengths = normal(2, 3, 5, INPUTS), np.array([[5, 2, 0], [1, 4, 3]])
    resets = normal(2, 3, 5) > 0.5

    def run(x, lengths, resets, time_major=False):
        return model.apply(
            model.params, x, seq_lengths=lengths, resets=resets, time_major=time_major
        )

    carry, y = jax.jit(jax.vmap(jax.vmap(run)))(x, lengths, resets)  # Each row has no batch axis.
    if time_major:
        x, y, resets = (np.moveaxis(a, 2, 0) for a in (x, y, resets))
    assert_agree(jax.jit(run, static_argnums=3)(x, lengths, resets, time_major), (carry, y))


@each_api
@each_path
def test_resets_run_each_sequence_as_flax_runs_it_alone(api, fused):
    ours, theirs = both_ways(api, fused), both_ways(api, fused, api.flax)
    # Two sequences of two steps, then a step of padding whose reset changes no step before it.
    resets = np.tile([True, False, True, False, True], (3, 1))
    (forward, backward), zeros = carries(3), jax.tree.map(np.zeros_like, carries(3)[0])
    carry, y = jax.jit(ours.apply)(
        ours.params, X, initial_carry=(forward, backward), seq_lengths=np.full(3, 4), resets=resets
    )
    alone = jax.jit(theirs.apply)
    (_, last_backward), first = alone(ours.params, X[:, :2], initial_carry=(zeros, zeros))
    (last_forward, _), second = alone(ours.params, X[:, 2:4], initial_carry=(zeros, backward))
    assert_agree(y[:, :4], np.concatenate([first, second], axis=1))
    assert_agree(carry, (last_forward, last_backward))


@each_api
@each_path
def test_no_steps(api, fused):
    model = both_ways(api, fused)
    carry, y = jax.jit(model.apply)(
        model.params, X[:, :0], initial_carry=carries(3), seq_lengths=np.zeros(3, int)
    )
    assert y.shape == (3, 0, 2 * HIDDEN)
    assert_agree(carry, carries(3), 0)


@each_api
@each_path
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seq_lengths": np.ones(5, int)}, r"seq_lengths .* of shape \(3,\)"),
        ({"seq_lengths": np.ones(3)}, "seq_lengths .* must be integers"),
        ({"resets": np.ones((3, 5))}, "resets .* must be booleans"),
        ({"resets": np.ones((5, 3), bool)}, r"resets .* of shape \(3, 5\)"),
    ],
)
def test_bad_arguments(api, fused, arguments, message):
    model = api.model(rnn(api, fused, return_carry=True), X)
    with pytest.raises(ValueError, match=message):
        model.apply(model.params, X, **arguments)


@each_api
def test_bad_shapes(api):
    model = api.model(rnn(api), X)
    with pytest.raises(ValueError, match="needs a time axis"):
        model.apply(model.params, X[0, 0])
    for carry in (carries(2)[0], carries(3)[0][0]):
        with pytest.raises(ValueError, match=r"initial_carry .* a pair \(c, h\), each of shape"):
            model.apply(model.params, X, initial_carry=carry)


def beyond_fuse(api, **fields):
    cell = api.module(api.flax.SimpleCell, activation_fn=lambda x: jnp.cumsum(x, -1))
    return api.ours.RNN(cell, **fields)


@each_api
def test_native_says_why_a_cell_is_not_fused(api):
    model = api.model(beyond_fuse(api, implementation="native"), X)
    with pytest.raises(ValueError, match=r"native.* cannot take the loop .*cumsum"):
        model.apply(model.params, X)


@each_api
@pytest.mark.parametrize("used", [0, 1], ids=["carry", "outputs"])
def test_explain_says_why_a_cell_is_not_fused(api, used):
    model = api.model(beyond_fuse(api, return_carry=True, reverse=True), X)

    def loss(params, x):
        return jax.tree.leaves(model.apply(params, x)[used])[0].sum()

    mapped = jax.vmap(lambda params, x: loss(params, x[None]), (None, 0))
    for function in (loss, jax.jit(jax.grad(loss, (0, 1))), mapped):
        (record,) = jaxrnn.explain(function, model.params, X)
        assert (record.op, record.implementation) == ("scan", "xla")
        assert "cumsum" in record.reason


@each_api
@each_path
def test_forward_mode(api, fused, implementation):
    def tangent(module):
        model = api.model(module, X)
        return jax.jit(lambda x: jax.jvp(lambda x: model.apply(model.params, x), (x,), (x,)))(X)

    ours = rnn(api, fused, implementation=implementation)
    assert_agree(tangent(ours), tangent(rnn(api, lib=api.flax)))


@each_api
def test_an_explicit_mesh_shards_the_default_carry_as_the_batch(api):
    if jax.device_count() < 3:
        pytest.skip("needs three devices")
    model, lengths = api.model(rnn(api, reverse=True, return_carry=True), X), np.array([3, 0, 5])
    both = both_ways(api, True)

    @jax.jit
    def run(x, lengths):
        def apply(x):
            return [m.apply(m.params, x, seq_lengths=lengths) for m in (model, both)]

        results, pull_back = jax.vjp(apply, x)
        return results, pull_back(results)

    with jax.set_mesh(jax.make_mesh((3,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        sharded = run(*jax.device_put((X, lengths), jax.P("rows")))
    assert {leaf.sharding.spec[0] for leaf in jax.tree.leaves(sharded)} == {"rows"}
    assert_agree(sharded, run(X, lengths))
