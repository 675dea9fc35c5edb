"""Flax NNX modules: whole stacks, and stand-ins for `nnx.RNN` and `nnx.Bidirectional`."""

from __future__ import annotations

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

import jaxrnn
from jaxrnn._core import extras as _extras
from jaxrnn._flax import cells as _flax_cells
from jaxrnn._flax import stack as _flax_stack
from jaxrnn._flax import unroll as _flax_unroll
from jaxrnn._fuse.functions import fuse_quietly as _fuse_quietly
from jaxrnn._layers.option_codec import picklable as _picklable
from jaxrnn._layers.option_codec import shallow_copy as _shallow_copy

with _extras.needs("jaxrnn.nnx", "flax"):
    from flax import nnx
    from flax.nnx.nn import dtypes

    from jaxrnn._flax import tabulate as _tabulate

__all__ = ["GRU", "LSTM", "RNN", "Bidirectional", "SimpleRNN"]


class _Stack(nnx.Module):
    _kind: ClassVar[_flax_stack.Kind]
    # Pickles of format version 1 lack these.
    activation: Any = None
    gate_activation: Any = None
    return_all_states: bool = False
    chunk_size: int | None = None

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_layers: int,
        *,
        bidirectional: bool = False,
        merge: str = "concat",
        bias: bool = True,
        time_major: bool = False,
        reverse: bool = False,
        return_all_states: bool = False,
        chunk_size: int | None = None,
        dropout: float = 0.0,
        deterministic: bool = False,
        rng_collection: str = "dropout",
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: Any = None,
        implementation: str | None = None,
        kernel_init: _flax_stack.Initializer = _flax_stack.lecun_normal,
        recurrent_kernel_init: _flax_stack.Initializer = _flax_stack.orthogonal,
        bias_init: _flax_stack.Initializer = _flax_stack.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = in_features
        self.hidden_features = hidden_features
        self.num_layers = num_layers
        self.bidirectional = bidirectional
        self.merge = merge
        self.bias = bias
        self.time_major = time_major
        self.reverse = reverse
        self.return_all_states = return_all_states
        self.chunk_size = chunk_size
        self.dropout = dropout
        self.deterministic = deterministic
        self.rng_collection = rng_collection
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision
        self.implementation = implementation

        def direction(slots: dict[str, _flax_stack.Slot]) -> nnx.Dict:
            return _tabulate.Dict(
                (field, nnx.Param(init(rngs.params(), shape, param_dtype)))
                for field, (init, shape) in slots.items()
            )

        # Initialisers are not kept: they would make equal models' graphdefs differ.
        inits = (kernel_init, recurrent_kernel_init, bias_init)
        layers = _flax_stack.slots(self._kind, self, in_features, *inits)
        for name, layer in layers.items():
            setattr(self, name, _tabulate.Dict((d, direction(layer[d])) for d in layer))
        self.rngs = nnx.data(rngs[rng_collection].fork() if dropout else None)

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
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> tuple[jax.Array, Any]:
        """Returns `(y, state)`. `deterministic` and `rngs` override the module's."""
        key = None
        if self.dropout and not _flax_unroll.setting(self, "deterministic", deterministic):
            stream = self.rngs if rngs is None else rngs
            if stream is None:
                raise ValueError(
                    f"{type(self).__name__}: dropout was 0 when this module was made, "
                    "so it has no dropout stream. Pass rngs to the call."
                )
            key = stream[self.rng_collection]() if isinstance(stream, nnx.Rngs) else stream()
        y, final = _flax_stack.apply(
            self._kind,
            self,
            vars(self),
            x,
            state,
            key,
            lengths=lengths,
            mask=mask,
            resets=resets,
            reset_state=reset_state,
        )
        return y, _tabulate.printable(self, final)

    def __getstate__(self) -> dict[str, Any]:
        names = {"activation", "gate_activation"} & vars(self).keys()
        return vars(self) | {name: _picklable(getattr(self, name)) for name in names}

    __copy__ = _shallow_copy

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch dropout.

        Args:
          deterministic: True turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic


class LSTM(_Stack):
    """LSTM layers: `y, (h, c) = module(x, state, lengths=, mask=, resets=, reset_state=)`.

    It takes the options of `jaxrnn.init_lstm` (`bidirectional`, `merge`, `bias`), the static
    ones of `jaxrnn.lstm` (`time_major`, `dropout`, `chunk_size` and so on),
    and Flax's `param_dtype`, `kernel_init`, `recurrent_kernel_init`,
    `bias_init`, `deterministic` and `rng_collection`. Parameters are stored as
    `layer_{l}/{forward,backward}/{field}`, with the fields of `jaxrnn.Weights`.
    """

    _kind = _flax_stack.LSTM

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_layers: int = 1,
        *,
        proj_size: int | None = None,
        peephole: bool = False,
        cell_clip: float | None = None,
        activation: Any = None,
        gate_activation: Any = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.proj_size = proj_size
        self.peephole = peephole
        self.cell_clip = cell_clip
        self.activation = activation
        self.gate_activation = gate_activation
        super().__init__(in_features, hidden_features, num_layers, rngs=rngs, **options)


class GRU(_Stack):
    """A stack of GRU layers, `y, h = module(x)`, with the shared options of `LSTM`."""

    _kind = _flax_stack.GRU

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_layers: int = 1,
        *,
        reset_after: bool = True,
        activation: Any = None,
        gate_activation: Any = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.reset_after = reset_after
        self.activation = activation
        self.gate_activation = gate_activation
        super().__init__(in_features, hidden_features, num_layers, rngs=rngs, **options)


class SimpleRNN(_Stack):
    """A stack of Elman layers, `y, h = module(x)`, with the shared options of `LSTM`."""

    _kind = _flax_stack.RNN

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_layers: int = 1,
        *,
        activation: Any = "tanh",
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.activation = activation
        super().__init__(in_features, hidden_features, num_layers, rngs=rngs, **options)


class RNN(nnx.RNN):
    """`nnx.RNN`, with its arguments, carry and state, on jaxrnn's kernels.

    Flax's own LSTM, GRU and simple cells run as our named layers. Any other cell runs as
    Flax's scan under `jaxrnn.fuse`, which takes `implementation`.

    The values are Flax's, also past `seq_lengths`. Beyond Flax, the final carry works with any
    number of batch axes, and `resets` zeroes the carry where a new sequence starts.
    """

    def __init__(
        self,
        cell: nnx.RNNCellBase,
        *,
        implementation: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(cell, **options)
        self.implementation = implementation

    def __call__(
        self,
        inputs: jax.Array,
        *,
        initial_carry: Any = None,
        seq_lengths: Any = None,
        resets: Any = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> Any:
        """Returns the outputs, or `(carry, outputs)` with `return_carry`."""
        return _flax_unroll.run(
            self,
            _runner(self, rngs),
            inputs,
            initial_carry=initial_carry,
            seq_lengths=seq_lengths,
            resets=resets,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
        )


class Bidirectional(nnx.Bidirectional):
    """`nnx.Bidirectional` over two `RNN`s, Flax's or ours, which behave as ours.

    Two fused cells of the same type and size run in one kernel launch.
    """

    def __call__(
        self,
        inputs: jax.Array,
        *,
        initial_carry: Any = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        seq_lengths: Any = None,
        resets: Any = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> Any:
        """As in Flax, `reverse` and `keep_order` are accepted and have no effect."""
        stream = self.rngs if rngs is None else rngs
        if isinstance(stream, nnx.Rngs):
            stream = stream.carry
        return _flax_unroll.run_both_ways(
            self,
            _API,
            inputs,
            (stream, stream),
            initial_carry=initial_carry,
            seq_lengths=seq_lengths,
            resets=resets,
            return_carry=return_carry,
            time_major=time_major,
        )


# Each cell's function, and its sublayers that read x and h, in gate order.
_CELLS: dict[type, tuple[Any, str, str]] = {
    nnx.LSTMCell: (jaxrnn.lstm, "ii if_ ig io", "hi hf hg ho"),
    nnx.OptimizedLSTMCell: (jaxrnn.lstm, "dense_i", "dense_h"),
    nnx.GRUCell: (jaxrnn.gru, "dense_i", "dense_h"),
    nnx.SimpleCell: (jaxrnn.rnn, "dense_i", "dense_h"),
}


def _fused_cell(rnn: nnx.RNN, fuse: Any = _flax_cells.fuse) -> _flax_cells.FusedCell:
    cell: Any = rnn.cell
    function, inputs, recurrents = _flax_cells.look_up(_CELLS, cell)
    if any(isinstance(axis, int) for axis in rnn.state_axes.values()):
        raise _flax_cells.NotFusableError("state_axes scans over its state")
    if rnn.broadcast_rngs is not None and cell.rngs is not None:
        raise _flax_cells.NotFusableError("broadcast_rngs splits its random stream")
    first = getattr(cell, inputs[0])

    def dense(name: str) -> _flax_cells.Dense:
        linear = getattr(cell, name)
        if not (
            type(linear) is nnx.Linear
            and linear.dot_general is jax.lax.dot_general
            and linear.promote_dtype is dtypes.promote_dtype
            and linear.preferred_element_type is None
            and (linear.dtype, linear.precision) == (first.dtype, first.precision)
        ):
            raise _flax_cells.NotFusableError(
                f"its sublayer {name} is not a plain nnx.Linear like the others"
            )
        bias = None if linear.bias is None else linear.bias[...]
        return _flax_cells.Dense(linear.kernel[...], bias)

    blocks = [dense(name) for name in inputs], [dense(name) for name in recurrents]
    return fuse(function, cell, *blocks, dtype=first.dtype, precision=first.precision)


def _runner(rnn: nnx.RNN, rngs: Any) -> _flax_unroll.Runner:
    stream = rnn.rngs if rngs is None else rngs
    if isinstance(stream, nnx.Rngs):
        stream = stream.carry.fork()
    implementation = getattr(rnn, "implementation", None)

    def scan(step: _flax_unroll.Step, carry: Any, inputs: Any) -> Any:
        broadcast: dict[Any, Any] = {nnx.All(nnx.RngState, rnn.broadcast_rngs): None}
        state_axes = nnx.StateAxes(broadcast | dict(rnn.state_axes))
        loop = nnx.compat.scan(
            step,
            in_axes=(state_axes, nnx.Carry, 0),
            out_axes=(nnx.Carry, 0),
            unroll=rnn.unroll,
        )
        fresh_keys = nnx.split_rngs(splits=1, only=rnn.broadcast_rngs, squeeze=True)
        fused = _fuse_quietly(fresh_keys(loop), implementation)
        return fused(rnn.cell, carry, inputs)

    return _flax_unroll.Runner(
        feature_axes=rnn.cell.num_feature_axes,
        implementation=implementation,
        initial_carry=lambda shape: _tabulate.initialize_carry(rnn.cell, shape, stream),
        fused_cell=lambda: _fused_cell(rnn),
        scan=scan,
    )


_API = _flax_unroll.Api(
    rnn_types=(nnx.RNN, RNN),
    runner=_runner,
    random_argument="rngs",
    concatenate=nnx.Bidirectional.merge_fn,
)
