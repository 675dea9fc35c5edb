"""`LSTM`, `GRU` and `SimpleRNN` against the functions that they wrap."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agree, normal
from flax_apis import HIDDEN, INPUTS, Linen, Nnx, each_api, linen, nnx, random_like

import jaxrnn

X = normal(3, 5, INPUTS)


def as_params(stored):
    layers = [stored[f"layer_{index}"] for index in range(len(stored))]
    return [
        [jaxrnn.Weights(**layer[name]) for name in ("forward", "backward") if name in layer]
        for layer in layers
    ]


@each_api
@pytest.mark.parametrize(
    ("name", "function", "sizes", "options"),
    [
        (
            "LSTM",
            "lstm",
            {"bidirectional": True, "merge": "sum", "proj_size": 2, "peephole": True},
            {"merge": "sum", "cell_clip": 0.2},
        ),
        ("GRU", "gru", {}, {"reset_after": False, "reverse": True, "implementation": "xla"}),
        ("SimpleRNN", "rnn", {"bias": False}, {"activation": "relu", "dtype": jnp.bfloat16}),
    ],
    ids=["LSTM", "GRU", "SimpleRNN"],
)
def test_a_module_computes_its_function(api, name, function, sizes, options):
    model = api.model(api.module(getattr(api.ours, name), HIDDEN, 2, **(sizes | options)), X)
    params, init = as_params(model.params), getattr(jaxrnn, f"init_{function}")
    drawn = jax.eval_shape(lambda: init(jax.random.key(0), INPUTS, HIDDEN, 2, **sizes))
    assert [a.shape for a in jax.tree.leaves(params)] == [a.shape for a in jax.tree.leaves(drawn)]

    state = random_like(jaxrnn.zero_state(params, 3))
    rows = {"lengths": np.array([5, 0, 2]), "resets": normal(3, 5) > 1}
    expected = getattr(jaxrnn, function)(params, X, state, **rows, **options)
    y, final = model.apply(model.params, X, state, **rows)
    assert y.dtype == expected[0].dtype
    assert_agree((y, final), expected, 0)


@each_api
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_masks_states_chunks_and_activations(api, name):
    options = {"return_all_states": True, "chunk_size": 1}
    options |= {"activation": jax.nn.soft_sign, "gate_activation": jax.nn.hard_sigmoid}
    model = api.model(api.module(getattr(api.ours, name), **options), X)
    params = as_params(model.params)
    rows = {"mask": X[..., 0] > 0, "resets": X[..., 1] > 0}
    rows["reset_state"] = random_like(jaxrnn.zero_state(params, 1))
    expected = getattr(jaxrnn, name.lower())(params, X, **rows, **options)
    assert_agree(model.apply(model.params, X, **rows), expected, 0)


@each_api
def test_time_major(api):
    model = api.model(api.module(api.ours.SimpleRNN, time_major=True), X)
    assert_agree(
        model.apply(model.params, X), jaxrnn.rnn(as_params(model.params), X, time_major=True), 0
    )


def test_initialisers_and_param_dtype():
    constant, spec = jax.nn.initializers.constant, jax.ShapeDtypeStruct(X.shape, X.dtype)
    options = {"kernel_init": constant(1), "bias_init": constant(2), "param_dtype": jnp.bfloat16}
    for stored in (
        nnx.to_pure_dict(nnx.state(jaxrnn.nnx.GRU(INPUTS, HIDDEN, rngs=nnx.Rngs(0), **options))),
        jaxrnn.linen.GRU(HIDDEN, **options).lazy_init(jax.random.key(0), spec)["params"],
    ):
        weights = stored["layer_0"]["forward"]
        assert {array.dtype.name for array in weights.values()} == {"bfloat16"}
        values = [np.unique(weights[field]) for field in ("input", "bias", "recurrent_bias")]
        assert values == [1, 2, 2]
        recurrent = np.asarray(weights["recurrent"], np.float32)
        assert_agree(recurrent @ recurrent.T, np.eye(HIDDEN), 1e-2)


def test_nnx_dropout_follows_train_eval_and_view():
    module = Nnx.module(
        jaxrnn.nnx.SimpleRNN, HIDDEN, 2, dropout=0.5, kernel_init=nnx.initializers.ones
    )
    params = as_params(nnx.to_pure_dict(nnx.state(module, nnx.Param)))
    plain, _ = jaxrnn.rnn(params, X)
    assert not np.array_equal(module(X)[0], module(X)[0])
    keyed, _ = jaxrnn.rnn(params, X, dropout=0.5, key=nnx.Rngs(dropout=7).dropout())
    assert_agree(module(X, rngs=nnx.Rngs(dropout=7))[0], keyed, 0)
    assert_agree(module(X, deterministic=True)[0], plain, 0)
    assert_agree(nnx.view(module, deterministic=True)(X)[0], plain, 0)
    module.eval()
    assert_agree(module(X)[0], plain, 0)
    module.train()
    assert not np.array_equal(module(X)[0], plain)


def test_linen_dropout_follows_deterministic_and_its_stream():
    model = Linen.model(jaxrnn.linen.SimpleRNN(HIDDEN, 2, dropout=0.5), X, deterministic=True)

    def train(seed):
        rngs = {"dropout": jax.random.key(seed)}
        return model.apply(model.params, X, deterministic=False, rngs=rngs)[0]

    assert_agree(train(0), train(0), 0)
    assert not np.array_equal(train(0), train(1))
    plain = jaxrnn.rnn(as_params(model.params), X)
    assert_agree(model.apply(model.params, X, deterministic=True), plain, 0)
    with pytest.raises(ValueError, match="deterministic"):
        model.apply(model.params, X)


def test_nnx_trains_under_its_transforms():
    optax = pytest.importorskip("optax")

    @nnx.jit
    def train(key):
        module = jaxrnn.nnx.LSTM(INPUTS, HIDDEN, rngs=nnx.Rngs(key))
        optimizer = nnx.Optimizer(module, optax.sgd(1.0), wrt=nnx.Param)

        @nnx.scan(length=50, in_axes=nnx.Carry, out_axes=(nnx.Carry, 0))
        def steps(state):
            module, optimizer = state
            loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(X)[0] - 0.5) ** 2))(module)
            optimizer.update(module, grads)
            return state, loss

        return steps((module, optimizer))[1]

    losses = train(jax.random.key(0))
    assert losses[-1] < losses[0] / 2


def test_equal_nnx_modules_share_a_graphdef():
    def graphdef():
        init = nnx.initializers.constant(1)  # A new function each time.
        return nnx.graphdef(Nnx.module(jaxrnn.nnx.LSTM, bias_init=init))

    assert graphdef() == graphdef()


def test_partitioning_metadata_is_kept():
    init = linen.with_partitioning(linen.initializers.ones, (None, "model"))
    module = jaxrnn.linen.LSTM(HIDDEN, kernel_init=init)
    specs = linen.get_partition_spec(jax.eval_shape(module.init, jax.random.key(0), X))
    assert specs["params"]["layer_0"]["forward"]["input"] == jax.P(None, "model")


@each_api
def test_bad_options(api):
    with pytest.raises(ValueError, match="num_layers is 0"):
        api.model(api.module(api.ours.LSTM, HIDDEN, 0), X)
    with pytest.raises(TypeError, match="cell_clip"):
        api.module(api.ours.GRU, cell_clip=1.0)


def test_an_nnx_stack_pickles_with_activations_that_jax_has_wrapped():
    options = {"activation": (jax.nn.relu, jnp.sin), "gate_activation": jax.nn.hard_sigmoid}
    stack = Nnx.module(jaxrnn.nnx.LSTM, **options)
    for again in (pickle.loads(pickle.dumps(stack)), copy.copy(stack)):
        assert {name: getattr(again, name) for name in options} == options
        assert_agree(nnx.state(again), nnx.state(stack), 0)
