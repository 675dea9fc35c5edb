"""`from_torch` and `to_torch` against PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agree, normal
from helpers import assert_same_bits, make_problem

import jaxrnn
from jaxrnn.convert import from_torch, to_torch

torch = pytest.importorskip("torch")
nn = torch.nn

X = normal(3, 5, 7)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def run(module, x=X):
    """In float64, batch first."""
    x = torch.tensor(x, dtype=torch.float64)
    y, state = module.double()(x if module.batch_first else x.transpose(0, 1))
    y = y if module.batch_first else y.transpose(0, 1)
    y, state = jax.tree.map(lambda tensor: tensor.detach().numpy(), (y, state))
    return y, jaxrnn.LSTMState(*state) if isinstance(state, tuple) else state


def model():
    return nn.ModuleDict(
        {"embed": nn.Linear(2, 7), "lstm": nn.LSTM(7, 4), "lstm_2": nn.GRU(4, 4, bias=False)}
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(7, 4, 2, bidirectional=True, proj_size=1),
        lambda: nn.LSTM(7, 4, bias=False, batch_first=True),
        lambda: nn.GRU(7, 4, 2, bidirectional=True, dropout=0.5).eval(),
        lambda: nn.RNN(7, 4, 11, nonlinearity="relu"),  # Layer 10 sorts before layer 2.
    ],
    ids=["projection", "no_bias", "gru", "relu"],
)
def test_a_module_there_and_back(make):
    module = make()
    layer = from_torch(module)
    torch.testing.assert_close(to_torch(layer), dict(module.state_dict()), rtol=0, atol=0)
    assert_agree(layer(X, time_major=False), run(module))


def test_a_time_major_module_takes_no_batch_until_the_layout_is_given():
    module, steps_first = nn.LSTM(7, 4), X.swapaxes(0, 1)
    layer = from_torch(module)
    with pytest.raises(ValueError, match=r"not given.*batch_first=False.*time_major=True"):
        layer(steps_first)
    assert to_torch(layer).keys() == module.state_dict().keys()

    bound = {flag: from_torch(module, time_major=flag) for flag in (False, True)}
    from_weights, (y, state) = from_torch(module.state_dict()), run(module)
    for result in (layer(steps_first, time_major=True), bound[True](steps_first)):
        assert_agree(result, (y.swapaxes(0, 1), state))
    for result in (bound[False](X), from_weights(X), jax.vmap(layer, out_axes=(0, 1))(X)):
        assert_agree(result, (y, state))


def test_a_batch_first_module_needs_no_layout():
    module = nn.GRU(7, 4, batch_first=True)
    assert_agree(from_torch(module)(X), run(module))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind):
    cell, state = kind(7, 4), None
    _, final = from_torch(cell)(X)
    for step in torch.tensor(X).unbind(1):
        state = cell(step, state)
    assert_agree(jax.tree.leaves(final), [s.detach().numpy()[None] for s in jax.tree.leaves(state)])


@pytest.mark.parametrize("wrapper", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize("prefix", ["lstm.", "lstm", "{}lstm."])
def test_a_state_dict_among_other_keys(wrapper, prefix):
    whole = model()
    state_dict = {wrapper + key: value for key, value in whole.state_dict().items()}
    assert_same_bits(from_torch(state_dict, prefix.format(wrapper)), from_torch(whole, "lstm."))


def test_arrays_and_options():
    module = nn.RNN(7, 4, nonlinearity="relu")
    arrays = {key: value.numpy() for key, value in module.state_dict().items()}
    assert_agree(from_torch(arrays, activation="relu")(X), run(module))


def test_bfloat16_keeps_its_type_and_bits():
    module = nn.GRU(7, 4).bfloat16()
    layer = from_torch(dict(module.named_parameters()))
    assert layer.params[0][0].input.dtype == jnp.bfloat16
    torch.testing.assert_close(to_torch(layer), dict(module.state_dict()), rtol=0, atol=0)
    assert_agree(layer(X), run(module))


def test_the_layer_does_not_share_the_modules_memory():
    module = nn.RNN(1, 64)
    layer = from_torch(module)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.zero_()
    assert all(leaf.any() for leaf in jax.device_get(jax.tree.leaves(layer)))


def test_dropout_is_kept_in_training_mode():
    with pytest.raises(ValueError, match=r"dropout is 0\.25, but key is None"):
        from_torch(nn.GRU(7, 4, 2, dropout=0.25, batch_first=True))(X)


def test_our_parameters_load_into_a_model():
    weights = make_problem("lstm", hidden=4).params[0][0]._replace(recurrent_bias=None)
    whole = nn.ModuleDict({"lstm": nn.LSTM(7, 4)})
    whole.load_state_dict(to_torch(weights, prefix="lstm."))
    assert_agree(jaxrnn.lstm(weights, X), run(whole["lstm"]))


@pytest.mark.parametrize("source", [model, lambda: model().state_dict()], ids=["module", "dict"])
@pytest.mark.parametrize("prefix", ["", "rnn.", "embed."])
def test_a_wrong_prefix_lists_the_ones_that_exist(source, prefix):
    with pytest.raises(ValueError, match=r"prefixes that exist are 'lstm\.', 'lstm_2\.'"):
        from_torch(source(), prefix)


def changed(**changes):
    state_dict = nn.LSTM(7, 4, 2).state_dict() | changes
    return {key: value for key, value in state_dict.items() if value is not None}


class Residual(nn.GRU):
    def forward(self, x):
        return x + super().forward(x)[0]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (lambda: "model.pt", TypeError, "unpickles nothing: pass torch.load"),
        (lambda: {"model": model().state_dict()}, ValueError, r"pass its \['model'\]"),
        (lambda: Residual(4, 4), ValueError, "Residual, but must name"),
        (lambda: changed(bias_hh_l1=None), ValueError, "lacks bias_hh for .* layer 1"),
        (lambda: changed(weight_ih_l1=torch.ones(16, 3)), ValueError, r"from_torch: .*\(3, 16\)"),
        (lambda: changed(bias_ih_l0=torch.ones(16).char()), ValueError, "'bias_ih_l0' has type"),
        (lambda: changed(weight_hh_l0_raw=torch.ones(1)), ValueError, "'weight_hh_l0_raw' is not"),
        (
            lambda: nn.utils.parametrizations.weight_norm(
                nn.GRU(7, 4), "weight_hh_l0"
            ).state_dict(),
            ValueError,
            "'parametrizations.weight_hh_l0.original0' is not",
        ),
    ],
)
def test_from_torch_refuses_by_name(source, error, message):
    with pytest.raises(error, match=message):
        from_torch(source())


@pytest.mark.parametrize(
    ("layer", "sizes", "options", "message"),
    [
        ("lstm", {"peephole": True}, {}, "peephole"),
        ("lstm", {}, {"cell_clip": 1.0}, "cell_clip=1.0"),
        ("gru", {}, {"reset_after": False}, "reset_after=False"),
        ("rnn", {}, {"reverse": True}, "reverse=True"),
        ("lstm", {}, {"activation": (jnp.tanh, jax.nn.relu)}, r"activation=\(tanh, relu\)"),
        ("gru", {}, {"gate_activation": jax.nn.hard_sigmoid}, "gate_activation=hard_sigmoid"),
        ("rnn", {}, {"activation": jax.nn.elu}, "has only tanh or relu"),
        ("rnn", {}, {"state": np.ones((1, 3, 24))}, "learned initial state"),
        ("rnn", {"layers": 2, "directions": 2, "merge": "sum"}, {}, "merge='concat'"),
    ],
)
def test_to_torch_refuses_by_name(layer, sizes, options, message):
    params = make_problem(layer, **sizes).params
    with pytest.raises(ValueError, match=message):
        to_torch(jaxrnn.Layer(getattr(jaxrnn, layer), params, **options))
