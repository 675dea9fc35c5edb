"""Flax's modules and our stacks, of either API, and the stacks' parameter tree."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

import jaxrnn
from jaxrnn._core.checks import describe
from jaxrnn._core.types import PyTree
from jaxrnn._flax import stack as _flax_stack
from jaxrnn._layers import arguments, halves, holders
from jaxrnn._layers.params import Params, ParamsLike
from jaxrnn.convert import _flax_cells
from jaxrnn.convert._common import build_layer, by_value, with_zeros

if TYPE_CHECKING:
    import flax.linen
    import flax.nnx


def from_flax(
    module: flax.nnx.Module | flax.linen.Module, variables: Mapping[str, PyTree] | None = None
) -> jaxrnn.Layer:
    """Converts Flax's LSTM, GRU or simple cell, an `RNN` or `Bidirectional` of one, or our stack.

    The `Layer` runs whole sequences, keeps the module's `time_major`, and returns every step and
    the final state, `(h, c)` where Flax's carry is `(c, h)`. A stack whose dropout is on brings
    it, so calls then need a `key`.

    Args:
        module: An NNX or Linen module.
        variables: For Linen, what the module's `init` returns, or its "params". A bound module
            has its own.
    """
    what = f"from_flax: the {type(module).__name__}"
    nnx, linen = sys.modules.get("flax.nnx"), sys.modules.get("flax.linen")
    if nnx and isinstance(module, nnx.Module):
        if variables is not None:
            raise TypeError(
                f"{what} is an NNX module, which holds its own weights, but variables were given. "
                "Load them with nnx.update(module, state) first."
            )
        api = _flax_cells.Api(nnx, jaxrnn.nnx)
    elif linen and isinstance(module, linen.Module):
        api, module = _flax_cells.Api(linen, jaxrnn.linen), _bind(what, module, variables)
    else:
        raise TypeError(f"from_flax: needs an NNX or Linen module, but got {describe(module)}.")
    if type(module) in (api.ours.LSTM, api.ours.GRU, api.ours.SimpleRNN):
        function = module._functions[1]
        params, options = _read_stack(what, module, is_nnx=api.flax is nnx)
    else:
        function, params, options = _flax_cells.read(what, api, module)
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default  # By type too, since NumPy's float64 equals None.
        if name in options and type(options[name]) is type(default) and options[name] == default:
            del options[name]
    return build_layer(what, function, params, **options)


def _bind(what: str, module: Any, variables: Mapping[str, PyTree] | None) -> Any:
    if variables is None and module.scope is not None:
        return module
    if not isinstance(variables, Mapping):
        raise TypeError(
            f"{what} is a Linen module, which holds no weights, but variables is "
            f"{describe(variables)}. Pass what its init returns."
        )
    variables = variables if "params" in variables else {"params": variables}
    bound = module.bind(variables)
    if isinstance(bound, sys.modules["flax.linen"].RNN) and not bound.cell.variables.get("params"):
        # A cell that is made in a compact method keeps its parameters outside the RNN's.
        return module.clone(cell=module.cell.bind(variables))
    return bound


def _read_stack(what: str, module: Any, is_nnx: bool) -> tuple[Params, dict[str, Any]]:
    source = module if is_nnx else module.variables
    params = arguments.read_params(what, holders.read(what, source)[0]).params
    if not is_nnx:
        sizes = params[0][0].input.shape[0], module.hidden_features, module.num_layers
        both = _flax_stack.shapes(module, sizes), params
        needed, found = (_flax_stack.as_tree(p, lambda _, array: array.shape) for p in both)
        if found != needed:
            raise ValueError(f"{what} needs parameters of the shapes {needed}, but got {found}.")
    options = _flax_stack.call_options(module)
    for name in {"activation", "gate_activation"} & set(options):
        options[name] = by_value(options[name])
    # In Linen, None leaves it to the call.
    if module.deterministic is not None and not module.deterministic and len(params) > 1:
        options["dropout"] = module.dropout
    return params, options


def to_flax(layer_or_params: jaxrnn.Layer | ParamsLike) -> dict[str, PyTree]:
    """The parameter tree of our stacks, `layer_{l}/{forward,backward}/{field}`.

    It is ready for `nnx.update(stack, tree)` and for `stack.apply({"params": tree}, x)`. An LSTM's
    or RNN's two biases become their sum, and a GRU with one gets zeros for the other. The tree
    holds no options: give the stack those that the layer's `repr` shows.

    Args:
        layer_or_params: A `Layer`, or the `params` of `lstm`, `gru` or `rnn`.
    """
    if isinstance(layer := layer_or_params, jaxrnn.Layer):
        lost = list(halves.special(layer._options).items())
        if lost or layer.state is not None:
            came = "{}={}".format(*lost[0]) if lost else "a learned initial state"
            raise ValueError(
                f"to_flax: the layer has {came}, and the stacks have no place for it. Pass "
                "layer.params to convert the weights alone."
            )
    stack = arguments.read_params("to_flax", holders.read("to_flax", layer_or_params)[0])

    def stored(w: PyTree) -> jaxrnn.Weights:
        if w.bias is not None and stack.layer != "gru":
            w = w._replace(bias=w.bias + w.recurrent_bias, recurrent_bias=None)
        return jax.tree.map(jnp.array, w)

    params = tuple(tuple(map(stored, directions)) for directions in with_zeros(stack.params))
    return _flax_stack.as_tree(params, lambda _, array: array)
