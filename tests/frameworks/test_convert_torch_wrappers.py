"""`from_torch` on whatever can stand between a module's parameters and its result."""

import io
import warnings

import jax
import numpy as np
import pytest
from agreement import assert_agree, normal
from helpers import assert_same_bits

from jaxrnn.convert import from_torch

torch = pytest.importorskip("torch")
prune = pytest.importorskip("torch.nn.utils.prune")
nn, utils = torch.nn, torch.nn.utils

X, HH = torch.tensor(normal(4, 3, 2)), "weight_hh_l0"


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    torch.manual_seed(0)
    with warnings.catch_warnings():  # TorchScript, weight_norm and torch.ao are deprecated.
        warnings.filterwarnings("ignore", "(?s).*(deprecated|oneDNN)")
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        yield


def check(layer, module):
    assert_agree(layer(X.numpy(), time_major=True)[0], module.eval()(X)[0].detach().numpy())


def updated(module):
    """After a step of training, the attribute that a hook last set is stale."""
    module(X)[0].sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    return module


def pruned(module, name=HH):
    prune.random_unstructured(module, name, 0.3)
    prune.l1_unstructured(module, name, 0.3)
    return module


def parametrized(module, function):
    return utils.parametrize.register_parametrization(module, HH, function)


# Whether the state dict alone determines the weight, or else the key that is refused.
WRAPPERS = {
    "weight_norm": (lambda m: utils.weight_norm(m, HH), None),
    "by_column": (lambda m: utils.weight_norm(m, HH, dim=1), None),
    "as_a_whole": (lambda m: utils.weight_norm(m, HH, dim=None), None),
    "of_a_bias": (lambda m: utils.weight_norm(m, "bias_ih_l0"), None),
    "pruned": (pruned, None),
    "spectral_norm": (lambda m: utils.spectral_norm(m, HH), "weight_hh_l0_orig"),
    "new_weight_norm": (lambda m: utils.parametrizations.weight_norm(m, HH), "original0"),
    "new_spectral_norm": (lambda m: utils.parametrizations.spectral_norm(m, HH), "original"),
    "orthogonal": (lambda m: utils.parametrizations.orthogonal(m, HH), "original"),
    "dropped": (lambda m: parametrized(m, nn.Dropout(0.5)), "original"),
}


@pytest.mark.parametrize("case", WRAPPERS)
def test_the_effective_weight_after_an_update(case):
    wrap, refused = WRAPPERS[case]
    module = updated(wrap(nn.LSTM(2, 3)))
    saved = {key: value.clone() for key, value in module.state_dict().items()}
    layer = from_torch(module)
    assert all(part.training for part in module.modules())
    torch.testing.assert_close(dict(module.state_dict()), saved, rtol=0, atol=0)
    check(layer, module)
    if refused:
        with pytest.raises(ValueError, match=f"{refused}' is not a weight.*pass the module"):
            from_torch(saved)
    else:
        check(from_torch(saved), module)


class WeightDrop(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.plain = from_torch(inner := nn.LSTM(2, 3))
        self.weight_hh_l0_raw = nn.Parameter(inner.weight_hh_l0.detach().clone())
        inner.weight_hh_l0.data[::2] = 0
        self.add_module(child, inner)


def test_weight_drop_gives_the_raw_weight():
    whole = nn.ModuleDict({"rnn": WeightDrop("module")})
    saved = whole.state_dict()
    without_copy = {key: value for key, value in saved.items() if key != f"rnn.module.{HH}"}
    for source, prefix in [(whole, "rnn.module"), (saved, "rnn.module."), (without_copy, "rnn")]:
        assert_same_bits(from_torch(source, prefix), whole["rnn"].plain)


def test_a_raw_weight_that_may_be_anothers_is_named():
    wrapper, inner = WeightDrop("lstm"), nn.LSTM(2, 3)
    for source in (wrapper, wrapper.state_dict()):
        with pytest.raises(ValueError, match=f"'{HH}_raw' differs from 'lstm.{HH}'"):
            from_torch(source, "lstm.")
    inner.weight_hh_l0_raw = wrapper.weight_hh_l0_raw
    with pytest.raises(ValueError, match=f"'{HH}_raw' is not a weight"):
        from_torch(inner)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(2, 3, 2, nonlinearity="relu", dropout=0.25)
        self.lstm = nn.LSTM(3, 3, bidirectional=True, proj_size=1)
        self.gru = nn.GRU(2, 3, bias=False)
        self.relu_cell, self.tanh_cell = nn.RNNCell(3, 3, nonlinearity="relu"), nn.RNNCell(3, 3)
        self.gru_cell, self.lstm_cell = nn.GRUCell(3, 3), nn.LSTMCell(3, 3)

    def forward(self, x):
        y = self.gru(self.lstm(self.rnn(x)[0])[0])[0][0]
        return self.lstm_cell(self.gru_cell(self.tanh_cell(self.relu_cell(y))))[0]


def trace(module, x=X):
    return torch.jit.trace(module, x, check_trace=False)


def reloaded(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("compile_", [torch.jit.script, trace], ids=["script", "trace"])
def test_torchscript_keeps_weights_and_options(compile_):
    model = Model()
    scripted = compile_(model)
    for source in (scripted, reloaded(scripted)):
        for name, _ in model.named_children():
            layer, expected = from_torch(source, name), from_torch(model, name)
            assert repr(layer) == repr(expected)
            assert_same_bits(layer, expected)
    check(from_torch(compile_(model.rnn.eval())), model.rnn)


@pytest.mark.parametrize("compile_", [torch.jit.script, trace], ids=["script", "trace"])
def test_torchscript_keeps_batch_first(compile_):
    with pytest.raises(ValueError, match="batch_first=False"):
        from_torch(compile_(nn.GRU(2, 3)))(X.numpy())
    module = nn.GRU(2, 3, batch_first=True)
    assert_agree(from_torch(compile_(module))(X.numpy())[0], module(X)[0].detach().numpy())


def test_a_trace_of_packed_sequences_and_weight_norm():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = utils.weight_norm(nn.GRU(2, 3), HH)

        def forward(self, x):
            lengths = (x[..., 0] < 9).sum(0)
            return self.gru(utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[1]

    model = Packed()
    check(layer := from_torch(trace(model), "gru"), model.gru)
    with pytest.raises(ValueError, match="does not record batch_first"):
        layer(X.numpy())


def test_wrappers_may_be_left_out_and_the_name_is_the_prefix():
    model = nn.ModuleDict({"gru": torch.compile(gru := nn.GRU(2, 3), backend="eager")})
    whole = nn.DataParallel(model)
    for prefix in ("gru.", "module.gru", "module.gru._orig_mod."):
        assert_same_bits(from_torch(whole, prefix), from_torch(gru))
        assert from_torch(whole.state_dict(), "gru.").name == "gru."
        assert from_torch(whole, prefix).name == prefix
    assert from_torch(model["gru"]).name is None


def test_hooks_that_only_watch_are_no_obstacle():
    module, seen = nn.LSTM(2, 3), []
    module.register_forward_pre_hook(lambda _, args, kwargs: None, with_kwargs=True)
    module.register_forward_hook(lambda _, args, output: seen.append(output))
    check(from_torch(module), module)


def hooked(before=None, after=None, kind=nn.GRU):
    module = kind(2, 3)
    module.register_forward_pre_hook(before) if before else module.register_forward_hook(after)
    return module


def clamp(module, args, output):
    return jax.tree.map(lambda tensor: tensor.clamp(-9, 9), output)


def shrink(module, args):
    module.weight_hh_l0.data *= 0.9


def double(module, args, output):
    output.mul_(2)


def scale(module, args: tuple[torch.Tensor, torch.Tensor | None], output: torch.Tensor):
    return output * 2


def test_a_refused_hook_leaves_the_weights_alone():
    module = nn.GRU(2, 3)
    expected = from_torch(module)
    on_every_module = nn.modules.module.register_module_forward_pre_hook(shrink)
    with on_every_module, pytest.raises(ValueError, match="hook shrink"):
        from_torch(module)
    assert_same_bits(from_torch(module), expected)


def patched():
    module = nn.GRU(2, 3)
    module.forward = lambda x: nn.GRU.forward(module, 2 * x)
    return module


class Residual(nn.RNNCell):
    def forward(self, x):
        return x


def quantised():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(2, 3)), {nn.LSTM})[0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: hooked(after=clamp), "hook clamp, which changes"),
        (lambda: hooked(shrink), "hook shrink, which changes"),
        (lambda: hooked(lambda _, args: 2 * args[0]), "hook <lambda>, which changes"),
        (lambda: hooked(lambda _, args: args[1]), "fails on a trial input"),
        (lambda: hooked(after=double, kind=nn.GRUCell), "hook double, which changes"),
        (lambda: trace(hooked(after=clamp)), "traced with an extra clamp"),
        (lambda: trace(hooked(after=scale, kind=nn.GRUCell), X[0]), "an extra mul"),
        (lambda: torch.jit.script(hooked(after=scale, kind=nn.GRUCell)), "compiled hook scale"),
        (lambda: torch.jit.script(Residual(2, 2)), "TorchScript .*Residual, but must"),
        (lambda: torch.jit.freeze(trace(nn.Sequential(nn.GRU(2, 3)).eval())), "is frozen"),
        (patched, "with its forward unchanged"),
        (quantised, "quantized.*before quantisation"),
        (lambda: quantised().state_dict(), "_all_weight_values.*quantised"),
        (lambda: nn.GRU(2, 3, device="meta"), "'weight_ih_l0' cannot be read"),
        (lambda: {f"raw_{HH}": np.ones(1), **nn.GRU(2, 3).state_dict()}, f"'raw_{HH}' is not"),
    ],
)
def test_refuses_by_name(source, message):
    source = source()
    with pytest.raises(ValueError, match=message):
        from_torch(source)
