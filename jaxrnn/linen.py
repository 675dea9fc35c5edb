"""Flax Linen modules: whole stacks, and stand-ins for `nn.RNN` and `nn.Bidirectional`."""

import dataclasses
from collections.abc import Mapping

import jax
from jax.typing import DTypeLike

import jaxrnn
from jaxrnn._core import checks as _checks
from jaxrnn._core import extras as _extras
from jaxrnn._core.types import ArrayInput, Implementation, PyTree
from jaxrnn._flax import cells as _cells
from jaxrnn._flax import stack as _stack
from jaxrnn._flax import unroll as _unroll
from jaxrnn._fuse.fuser import Fuser as _Fuser
from jaxrnn._fuse.linen_methods import call_lifted as _call_lifted

with _extras.needs("jaxrnn.linen", "flax"):
    from flax import linen as nn
    from flax.core.scope import in_filter

__all__ = ["GRU", "LSTM", "RNN", "Bidirectional", "SimpleRNN"]


class _Stack(_stack.StackOptions, nn.Module):
    hidden_features: int
    num_layers: int = 1
    _: dataclasses.KW_ONLY
    deterministic: bool | None = None
    kernel_init: _stack.Initializer = _stack.lecun_normal
    recurrent_kernel_init: _stack.Initializer = _stack.orthogonal
    bias_init: _stack.Initializer = _stack.zeros

    @nn.compact
    def __call__(
        self,
        x: ArrayInput,
        state: ArrayInput | None = None,
        *,
        lengths: ArrayInput | None = None,
        mask: ArrayInput | None = None,
        resets: ArrayInput | None = None,
        reset_state: ArrayInput | None = None,
        deterministic: bool | None = None,
    ) -> tuple[jax.Array, PyTree]:
        """Returns `(y, state)`. With dropout, give `deterministic` here or as a field."""
        inits = (self.kernel_init, self.recurrent_kernel_init, self.bias_init)
        x = _checks.array(self._functions[1].__name__, "x", x)
        # A scalar x gets its error from the layer.
        sizes = x.shape[-1] if x.ndim else 1, self.hidden_features, self.num_layers
        layers = _stack.slots(_stack.shapes(self, sizes), *inits)
        stored = {
            name: _Parameters(layer, self.param_dtype, name=name)()
            for name, layer in layers.items()
        }
        key = None
        if self.dropout and not nn.merge_param("deterministic", self.deterministic, deterministic):
            key = self.make_rng(self.rng_collection)
        arrays = {"lengths": lengths, "mask": mask, "resets": resets, "reset_state": reset_state}
        return _stack.apply(self, stored, key, x=x, state=state, **arrays)


class _Parameters(nn.Module):
    """Declares a nested mapping of `Slot`s under the same names."""

    tree: Mapping[str, PyTree]
    param_dtype: DTypeLike

    @nn.compact
    def __call__(self) -> dict[str, PyTree]:
        return {
            name: self.param(name, node.init, node.shape, self.param_dtype)
            if isinstance(node, _stack.Slot)
            else _Parameters(node, self.param_dtype, name=name)()
            for name, node in self.tree.items()
        }


class LSTM(_Stack, _stack.LSTMOptions):
    """A stack of LSTM layers: `y, (h, c) = module(x)`.

    `LSTM(hidden_features, num_layers=1, ...)` has the options and the parameter tree of
    `jaxrnn.nnx.LSTM`. The input width is read from x.
    """

    _: dataclasses.KW_ONLY  # for the `parent` and `name` that Linen adds


class GRU(_Stack, _stack.GRUOptions):
    """A stack of GRU layers, `y, h = module(x)`, with the shared options of `LSTM`."""

    _: dataclasses.KW_ONLY


class SimpleRNN(_Stack, _stack.SimpleRNNOptions):
    """A stack of Elman layers, `y, h = module(x)`, with the shared options of `LSTM`."""

    _: dataclasses.KW_ONLY


class RNN(nn.RNN):
    """`nn.RNN`, with its arguments, carry and parameters, on jaxrnn's kernels.

    It fuses the same cells as `jaxrnn.nnx.RNN`, and goes beyond Flax in the same ways.
    """

    _: dataclasses.KW_ONLY
    implementation: Implementation = None

    def __call__(
        self,
        inputs: ArrayInput,
        *,
        initial_carry: PyTree = None,
        init_key: jax.Array | None = None,
        seq_lengths: ArrayInput | None = None,
        resets: ArrayInput | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> PyTree:
        """Returns the outputs, or `(carry, outputs)` with `return_carry`."""
        call = _unroll.Args(inputs, initial_carry, seq_lengths, resets, return_carry, time_major)
        return _unroll.run(_Runner(self, init_key), call, reverse, keep_order)


class Bidirectional(nn.Bidirectional):
    """`nn.Bidirectional` over two `RNN`s, Flax's or ours, which behave as ours.

    Two fused cells of the same type and size run in one kernel launch.
    """

    def __call__(
        self,
        inputs: ArrayInput,
        *,
        initial_carry: PyTree = None,
        init_key: jax.Array | None = None,
        seq_lengths: ArrayInput | None = None,
        resets: ArrayInput | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> PyTree:
        """As in Flax, `reverse` and `keep_order` are accepted and have no effect."""
        call = _unroll.Args(inputs, initial_carry, seq_lengths, resets, return_carry, time_major)
        keys = [None, None] if init_key is None else list(jax.random.split(init_key))
        return _unroll.run_both_ways(self, _Runner, call, keys)


_CELLS: _cells.Table = {
    nn.LSTMCell: (jaxrnn.lstm, "ii if ig io", "hi hf hg ho"),
    nn.OptimizedLSTMCell: (jaxrnn.lstm, "ii if ig io", "hi hf hg ho"),
    nn.GRUCell: (jaxrnn.gru, "ir iz in", "hr hz hn"),
    nn.SimpleCell: (jaxrnn.rnn, "i", "h"),
}


class _Runner(_unroll.Runner):
    rnn_types = (nn.RNN, RNN)
    random_argument = "init_key"
    concatenate = nn.Bidirectional.merge_fn

    def initial_carry(self, shape: tuple[int, ...]) -> PyTree:
        key = jax.random.key(0) if self.random is None else self.random
        return self.rnn.cell.initialize_carry(key, shape)

    def read_cell(self) -> _cells.FusedCell:
        rnn, cell = self.rnn, self.rnn.cell
        function, inputs, recurrents = _cells.look_up(_CELLS, cell)
        if rnn.variable_axes or not in_filter(rnn.variable_broadcast, "params"):
            raise _cells.NotFusableError("its variables differ from step to step")
        # Linen adapts and quantises sublayers by interception, which has no public query.
        if nn.module._global_interceptor_stack:
            raise _cells.NotFusableError("nn.intercept_methods may change it")
        # `init` finds no parameters and so takes Flax's scan, which draws Flax's values.
        params = nn.meta.unbox(cell.variables.get("params", {}))
        if not all(name in params for name in inputs + recurrents):
            raise _cells.NotFusableError("its parameters are missing")

        def dense(name: str) -> _cells.Dense:
            return _cells.Dense(params[name]["kernel"], params[name].get("bias"))

        weights = _cells.joined(map(dense, inputs), map(dense, recurrents))
        return _cells.FusedCell(function, weights, {"dtype": cell.dtype})

    def scan(self, step: _unroll.ScanBody, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        names = "unroll", "variable_axes", "variable_broadcast", "variable_carry", "split_rngs"
        loop = nn.scan(step, **{name: getattr(self.rnn, name) for name in names})
        if self.rnn.is_initializing():
            return loop(self.rnn.cell, carry, inputs)
        fuser = _Fuser(self.implementation, None, quiet=True)
        return _call_lifted(fuser, loop, self.rnn.cell, carry, inputs)
