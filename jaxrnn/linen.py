"""Flax Linen modules: whole stacks, and stand-ins for `nn.RNN` and `nn.Bidirectional`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

import jaxrnn
from jaxrnn._core import checks as _checks
from jaxrnn._core import extras as _extras
from jaxrnn._flax import cells as _flax_cells
from jaxrnn._flax import stack as _flax_stack
from jaxrnn._flax import unroll as _flax_unroll
from jaxrnn._fuse.functions import fuse_quietly as _fuse_quietly

with _extras.needs("jaxrnn.linen", "flax"):
    from flax import linen as nn
    from flax.core import lift
    from flax.core.scope import in_filter

__all__ = ["GRU", "LSTM", "RNN", "Bidirectional", "SimpleRNN"]


class _Stack(nn.Module):
    hidden_features: int
    num_layers: int = 1
    _: dataclasses.KW_ONLY
    bidirectional: bool = False
    merge: str = "concat"
    bias: bool = True
    time_major: bool = False
    reverse: bool = False
    return_all_states: bool = False
    chunk_size: int | None = None
    dropout: float = 0.0
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    implementation: str | None = None
    kernel_init: _flax_stack.Initializer = _flax_stack.lecun_normal
    recurrent_kernel_init: _flax_stack.Initializer = _flax_stack.orthogonal
    bias_init: _flax_stack.Initializer = _flax_stack.zeros

    _kind: ClassVar[_flax_stack.Kind]

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        state: Any = None,
        *,
        lengths: Any = None,
        mask: Any = None,
        resets: Any = None,
        reset_state: Any = None,
        deterministic: bool | None = None,
    ) -> tuple[jax.Array, Any]:
        """Returns `(y, state)`. With dropout, give `deterministic` here or as a field."""
        inits = (self.kernel_init, self.recurrent_kernel_init, self.bias_init)
        x = _checks.array(self._kind.apply.__name__, "x", x)
        # A scalar x gets its error from the layer.
        in_features = x.shape[-1] if x.ndim else 1
        layers = _flax_stack.slots(self._kind, self, in_features, *inits)
        stored = {
            name: _Parameters(layer, self.param_dtype, name=name)()
            for name, layer in layers.items()
        }
        key = None
        if self.dropout and not nn.merge_param("deterministic", self.deterministic, deterministic):
            key = self.make_rng(self.rng_collection)
        return _flax_stack.apply(
            self._kind,
            self,
            stored,
            x,
            state,
            key,
            lengths=lengths,
            mask=mask,
            resets=resets,
            reset_state=reset_state,
        )


class _Parameters(nn.Module):
    """Declares a nested mapping of `Slot`s under the same names."""

    tree: Mapping[str, Any]
    param_dtype: Any

    @nn.compact
    def __call__(self) -> dict[str, Any]:
        return {
            name: self.param(name, node.init, node.shape, self.param_dtype)
            if isinstance(node, _flax_stack.Slot)
            else _Parameters(node, self.param_dtype, name=name)()
            for name, node in self.tree.items()
        }


class LSTM(_Stack):
    """LSTM layers: `y, (h, c) = module(x, state, lengths=, mask=, resets=, reset_state=)`.

    `LSTM(hidden_features, num_layers=1, ...)` has the options and the parameter tree
    of `jaxrnn.nnx.LSTM`. The input width is read from x.
    """

    _: dataclasses.KW_ONLY
    proj_size: int | None = None
    peephole: bool = False
    cell_clip: float | None = None
    activation: Any = None
    gate_activation: Any = None

    _kind = _flax_stack.LSTM


class GRU(_Stack):
    """A stack of GRU layers, `y, h = module(x)`, with the shared options of `LSTM`."""

    _: dataclasses.KW_ONLY
    reset_after: bool = True
    activation: Any = None
    gate_activation: Any = None

    _kind = _flax_stack.GRU


class SimpleRNN(_Stack):
    """A stack of Elman layers, `y, h = module(x)`, with the shared options of `LSTM`."""

    _: dataclasses.KW_ONLY
    activation: Any = "tanh"

    _kind = _flax_stack.RNN


class RNN(nn.RNN):
    """`nn.RNN`, with its arguments, carry and parameters, on jaxrnn's kernels.

    It fuses the same cells as `jaxrnn.nnx.RNN`, and goes beyond Flax in the same ways.
    """

    _: dataclasses.KW_ONLY
    implementation: str | None = None

    def __call__(
        self,
        inputs: jax.Array,
        *,
        initial_carry: Any = None,
        init_key: Any = None,
        seq_lengths: Any = None,
        resets: Any = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> Any:
        """Returns the outputs, or `(carry, outputs)` with `return_carry`."""
        return _flax_unroll.run(
            self,
            _runner(self, init_key),
            inputs,
            initial_carry=initial_carry,
            seq_lengths=seq_lengths,
            resets=resets,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
        )


class Bidirectional(nn.Bidirectional):
    """`nn.Bidirectional` over two `RNN`s, Flax's or ours, which behave as ours.

    Two fused cells of the same type and size run in one kernel launch.
    """

    def __call__(
        self,
        inputs: jax.Array,
        *,
        initial_carry: Any = None,
        init_key: Any = None,
        seq_lengths: Any = None,
        resets: Any = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> Any:
        """As in Flax, `reverse` and `keep_order` are accepted and have no effect."""
        return _flax_unroll.run_both_ways(
            self,
            _API,
            inputs,
            (None, None) if init_key is None else tuple(jax.random.split(init_key)),
            initial_carry=initial_carry,
            seq_lengths=seq_lengths,
            resets=resets,
            return_carry=return_carry,
            time_major=time_major,
        )


# Each cell's function, and its sublayers that read x and h, in gate order.
_CELLS: dict[type, tuple[Any, str, str]] = {
    nn.LSTMCell: (jaxrnn.lstm, "ii if ig io", "hi hf hg ho"),
    nn.OptimizedLSTMCell: (jaxrnn.lstm, "ii if ig io", "hi hf hg ho"),
    nn.GRUCell: (jaxrnn.gru, "ir iz in", "hr hz hn"),
    nn.SimpleCell: (jaxrnn.rnn, "i", "h"),
}


def _fused_cell(rnn: nn.RNN, fuse: Any = _flax_cells.fuse) -> _flax_cells.FusedCell:
    cell: Any = rnn.cell
    function, inputs, recurrents = _flax_cells.look_up(_CELLS, cell)
    if rnn.variable_axes or not in_filter(rnn.variable_broadcast, "params"):
        raise _flax_cells.NotFusableError("its variables differ from step to step")
    # Linen adapts and quantises sublayers by interception, which has no public query.
    if nn.module._global_interceptor_stack:
        raise _flax_cells.NotFusableError("nn.intercept_methods may change it")
    params = nn.meta.unbox(cell.variables.get("params", {}))
    if not all(name in params for name in inputs + recurrents):
        raise _flax_cells.NotFusableError("its parameters are missing")

    def dense(name: str) -> _flax_cells.Dense:
        return _flax_cells.Dense(params[name]["kernel"], params[name].get("bias"))

    blocks = [dense(name) for name in inputs], [dense(name) for name in recurrents]
    return fuse(function, cell, *blocks, dtype=cell.dtype)


def _lifted_fuse(fn: Any, implementation: Any) -> Any:
    """`fuse` of a function of scopes, whose variables and random streams become its arguments."""

    def packed(enter: Any, leave: Any, *arguments: Any) -> Any:
        def pure(variables: Any, streams: Any, *arguments: Any) -> Any:
            scopes = enter(variables, streams)
            return fn(scopes, *arguments), leave(scopes)

        return _fuse_quietly(pure, implementation)(*arguments)

    return lift.pack(packed, (True,), (True,), (True,))


def _runner(rnn: nn.RNN, init_key: Any) -> _flax_unroll.Runner:
    implementation = getattr(rnn, "implementation", None)

    def initial_carry(shape: tuple[int, ...]) -> Any:
        key = jax.random.key(0) if init_key is None else init_key
        return rnn.cell.initialize_carry(key, shape)

    def scan(step: _flax_unroll.Step, carry: Any, inputs: Any) -> Any:
        loop = nn.scan(
            step,
            unroll=rnn.unroll,
            variable_axes=rnn.variable_axes,
            variable_broadcast=rnn.variable_broadcast,
            variable_carry=rnn.variable_carry,
            split_rngs=rnn.split_rngs,
        )
        if rnn.is_initializing():
            return loop(rnn.cell, carry, inputs)
        fused = nn.transforms.lift_transform(_lifted_fuse, loop, implementation)
        return fused(rnn.cell, carry, inputs)

    # `init` finds no parameters and so takes Flax's scan, which draws Flax's values.
    return _flax_unroll.Runner(
        feature_axes=rnn.cell.num_feature_axes,
        implementation=implementation,
        initial_carry=initial_carry,
        fused_cell=lambda: _fused_cell(rnn),
        scan=scan,
    )


_API = _flax_unroll.Api(
    rnn_types=(nn.RNN, RNN),
    runner=_runner,
    random_argument="init_key",
    concatenate=nn.Bidirectional.merge_fn,
)
