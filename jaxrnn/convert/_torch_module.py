"""Reads a live PyTorch module: which weights and options it would really compute with."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.nn import Module
from torch.nn.parallel import DataParallel, DistributedDataParallel

from jaxrnn._bound import Undecided

_MODULES = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell")
_METHODS = ("forward", "__call__", "_call_impl", "permute_hidden")
_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
# PyTorch's own hooks that compute a weight anew before each call.
_WEIGHT_HOOKS = [f"torch.nn.utils.{name}" for name in ("prune", "spectral_norm", "weight_norm")]
_SCRIPTED = re.compile(
    r"__torch__\.torch\.nn\.modules\.rnn\.(___torch_mangle_\d+\.)?(LSTM|GRU|RNN)(Cell)?"
)
# What a trace of a plain module holds. Anything more is the work of a hook.
_UNCOUNTED = (
    "size",
    "Int",
    "zeros",
    "squeeze",
    "unsqueeze",
    "select",
    "index_select",
    "_weight_norm",
)
_TRACED = {
    "LSTM": Counter(lstm=1),
    "GRU": Counter(gru=1),
    "RNN": Counter(rnn_tanh=1),
    "LSTMCell": Counter(linear=2, add=2, unsafe_chunk=1, sigmoid=3, tanh=2, mul=3),
    "GRUCell": Counter(linear=2, add=4, unsafe_chunk=2, sigmoid=2, tanh=1, mul=2, sub=1),
    "RNNCell": Counter(linear=2, add=1, tanh=1),
}
_OTHERWISE = "If it computes the same as a plain one, pass its state_dict()."
_TIME_MAJOR = Undecided("a PyTorch module with batch_first=False")
_NOT_TRACED = Undecided("a PyTorch trace that does not record batch_first")


def read(root: Module, prefix: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    """A state dict, the layer's prefix in it, and its options."""
    modules = dict(root.named_modules(remove_duplicate=False))
    path = _find(modules, prefix)
    module, start = modules[path], f"{path}." if path else ""
    what = f"from_torch: the {_class_name(module)} at prefix {prefix!r}"
    if isinstance(module, torch.jit.ScriptModule):
        weights, options = module.state_dict(), _scripted_options(what, module)
    else:
        weights, options = _weights(what, module), _options(module)
    state_dict = {start + name: weight for name, weight in weights.items()}
    # Weight drop keeps the true weight beside the dropped one, or in a wrapper.
    for owner in {path, path.rpartition(".")[0]}:
        for name, weight in modules[owner].named_parameters(recurse=False):
            if name.endswith("_raw") and name.removesuffix("_raw") in weights:
                state_dict[f"{owner}.{name}" if owner else name] = weight
    return state_dict, start, options


def _find(modules: dict[str, Module], prefix: str) -> str:
    def unwrapped(path: str) -> str:
        """Past the wrappers that change nothing of what is computed."""
        parallel = isinstance(modules.get(path), DataParallel | DistributedDataParallel)
        inner = f"{path}.{'module' if parallel else '_orig_mod'}".lstrip(".")
        return unwrapped(inner) if inner in modules else path

    path = prefix.removesuffix(".")
    if path not in modules:
        steps, path = path.split("."), ""
        for step in steps:
            path = f"{unwrapped(path)}.{step}".lstrip(".")
    path = unwrapped(path)
    if path in modules and _is_plain(modules[path]):
        return path
    found = f"a {_class_name(modules[path])}" if path in modules else "nothing"
    plain = [f"{name}." if name else "" for name, m in modules.items() if _is_plain(m)]
    if ".quantiz" in found:
        hint = "Convert the model as it was before quantisation."
    elif plain:
        hint = f"The prefixes that exist are {', '.join(map(repr, plain))}."
    else:
        hint = _OTHERWISE if modules[""].state_dict() else "If it is frozen, pass the original."
    raise ValueError(
        f"from_torch: prefix {prefix!r} names {found}, but must name one of "
        f"torch.nn's {', '.join(_MODULES)}, with its forward unchanged. {hint}"
    )


def _class_name(module: Module) -> str:
    if hasattr(module, "original_name"):
        return f"TorchScript {module._c.qualified_name.removeprefix('__torch__.')}"
    return f"{type(module).__module__}.{type(module).__name__}"


def _is_plain(module: Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return bool(_SCRIPTED.fullmatch(module._c.qualified_name))

    def method(owner: object, name: str) -> object:
        found = getattr(owner, name, None)
        return getattr(found, "__func__", found)

    return any(
        all(method(module, name) is method(getattr(torch.nn, kind), name) for name in _METHODS)
        for kind in _MODULES
    )


def _options(module: Module) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if not getattr(module, "batch_first", True):  # A cell has no time axis, and no such option.
        options["time_major"] = _TIME_MAJOR
    if hasattr(module, "nonlinearity"):  # A stack computes by its mode.
        options["activation"] = getattr(module, "mode", module.nonlinearity)[-4:].lower()
    if module.training and getattr(module, "dropout", 0) and module.num_layers > 1:
        options["dropout"] = module.dropout
    return options


def _scripted_options(what: str, module: Module) -> dict[str, Any]:
    if hooks := (*module._c._get_forward_pre_hooks(), *module._c._get_forward_hooks()):
        raise ValueError(f"{what} has the compiled hook {hooks[0].name}. {_OTHERWISE}")
    if hasattr(module, "hidden_size"):
        return _options(module)

    # A trace keeps no attributes, only the operations that ran.
    if not module._c._has_method("forward"):
        raise ValueError(f"{what} never ran in the trace. {_OTHERWISE}")
    nodes = [node for node in module.inlined_graph.nodes() if node.kind().startswith("aten::")]
    kinds = [node.kind().removeprefix("aten::").rstrip("_") for node in nodes]
    counts = Counter(kind.replace("relu", "tanh") for kind in kinds if kind not in _UNCOUNTED)
    if extra := counts - _TRACED[module.original_name]:
        raise ValueError(f"{what} was traced with an extra {', '.join(extra)}. {_OTHERWISE}")
    options: dict[str, Any] = {}
    if module.original_name.startswith("RNN"):
        options["activation"] = "relu" if {"relu", "rnn_relu"} & set(kinds) else "tanh"
    for kind, node in zip(kinds, nodes, strict=True):
        if kind not in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            continue
        # Its constant arguments are has_biases, num_layers, dropout, train, bidirectional and,
        # unless it ran on a PackedSequence, batch_first.
        given = [i.toIValue() for i in node.inputs() if i.node().kind() == "prim::Constant"]
        layers, dropout, training = given[1:4]
        if training and dropout and layers > 1:
            options["dropout"] = dropout
        if "batch_first" not in node.schema():
            options["time_major"] = _NOT_TRACED
        elif not given[-1]:
            options["time_major"] = _TIME_MAJOR
    return options


def _current(module: Module) -> dict[str, torch.Tensor]:
    names = getattr(module, "_flat_weights_names", _CELL_WEIGHTS)
    weights = {name: getattr(module, name, None) for name in names}
    return {name: weight for name, weight in weights.items() if weight is not None}


def _weights(what: str, module: Module) -> dict[str, torch.Tensor]:
    """As a call in evaluation mode would find them: after its hooks and parametrizations."""
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        every = torch.nn.modules.module  # It keeps the hooks of all modules.
        others = []
        for key, hook in (every._global_forward_pre_hooks | module._forward_pre_hooks).items():
            if any(cls.__module__ in _WEIGHT_HOOKS for cls in type(hook).__mro__):
                hook(module, ())
            else:
                others.append((hook, key in module._forward_pre_hooks_with_kwargs, False))
        by_name = every._global_forward_hooks_with_kwargs | module._forward_hooks_with_kwargs
        for key, hook in (every._global_forward_hooks | module._forward_hooks).items():
            others.append((hook, key in by_name, True))
        for hook, with_kwargs, after in others:
            _check_observer(what, module, hook, with_kwargs=with_kwargs, after=after)
        return _current(module)
    finally:
        for part, training in modes.items():
            part.training = training


@torch.no_grad()
def _check_observer(
    what: str, module: Module, hook: Callable[..., object], *, with_kwargs: bool, after: bool
) -> None:
    """Calls a hook once, and refuses it if it replaces or alters anything that it can see."""
    like = next(iter(_current(module).values()))
    shape = (1, -1) if isinstance(module, torch.nn.RNNCellBase) else (1, 1, -1)
    x = torch.linspace(-1, 2, module.input_size).to(like).reshape(shape)
    output = module.forward(x)
    arguments = [module, (x,)] + [{}] * with_kwargs + [output] * after

    def visible() -> list[torch.Tensor]:
        return jax.tree.leaves((x, output, _current(module)))

    tensors = visible()
    before = [tensor.clone() for tensor in tensors]
    problem = f"{what} has the hook {getattr(hook, '__name__', type(hook).__name__)}, which"
    fix = "Remove it, and apply it outside the converted layer."
    try:
        result = hook(*arguments)
    except Exception as error:
        raise ValueError(f"{problem} fails on a trial input. {fix}") from error
    kept = result is None or result is arguments[-1]
    if not kept or not all(map(torch.equal, before, visible())):
        for tensor, original in zip(tensors, before, strict=True):
            tensor.data.copy_(original)
        raise ValueError(f"{problem} changes the input, the weights or the result. {fix}")
