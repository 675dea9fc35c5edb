"""Flax NNX modules: whole stacks, and stand-ins for `nnx.RNN` and `nnx.Bidirectional`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

import jax

import jaxrnn
from jaxrnn._core import extras as _extras
from jaxrnn._core.types import ArrayInput, Implementation, PyTree
from jaxrnn._flax import cells as _cells
from jaxrnn._flax import stack as _stack
from jaxrnn._flax import unroll as _unroll
from jaxrnn._fuse.functions import fuse_quietly as _fuse_quietly
from jaxrnn._layers import option_codec as _codec

with _extras.needs("jaxrnn.nnx", "flax"):
    from flax import nnx
    from flax.nnx.nn import dtypes

    from jaxrnn._flax import tabulate as _tabulate

__all__ = ["GRU", "LSTM", "RNN", "Bidirectional", "SimpleRNN"]


@dataclasses.dataclass(eq=False, repr=False)
class _Stack(_stack.StackOptions, nnx.Module):
    in_features: int
    hidden_features: int
    num_layers: int = 1
    _: dataclasses.KW_ONLY
    deterministic: bool = False
    # Initialisers are not kept: they would make equal models' graphdefs differ.
    kernel_init: dataclasses.InitVar[_stack.Initializer] = _stack.lecun_normal
    recurrent_kernel_init: dataclasses.InitVar[_stack.Initializer] = _stack.orthogonal
    bias_init: dataclasses.InitVar[_stack.Initializer] = _stack.zeros
    rngs: dataclasses.InitVar[nnx.Rngs]

    def __post_init__(self, *given: Any) -> None:
        *inits, rngs = given

        def direction(slots: dict[str, _stack.Slot]) -> nnx.Dict:
            return _tabulate.Dict(
                (field, nnx.Param(init(rngs.params(), shape, self.param_dtype)))
                for field, (init, shape) in slots.items()
            )

        sizes = self.in_features, self.hidden_features, self.num_layers
        for name, layer in _stack.slots(_stack.shapes(self, sizes), *inits).items():
            setattr(self, name, _tabulate.Dict((d, direction(layer[d])) for d in layer))
        stream = rngs[self.rng_collection].fork() if self.dropout else None
        self.rngs = nnx.data(stream)  # type: ignore[attr-defined]  # mypy knows only the InitVar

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
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> tuple[jax.Array, PyTree]:
        """Returns `(y, state)` like `lstm`. `deterministic` and `rngs` override the module's."""
        key = None
        if self.dropout and not _unroll.setting(self, "deterministic", deterministic):
            stream = vars(self)["rngs"] if rngs is None else rngs
            if stream is None:
                raise ValueError(
                    f"{type(self).__name__}: dropout was 0 when this module was made, "
                    "so it has no dropout stream. Pass rngs to the call."
                )
            key = stream[self.rng_collection]() if isinstance(stream, nnx.Rngs) else stream()
        arrays = {"lengths": lengths, "mask": mask, "resets": resets, "reset_state": reset_state}
        y, final = _stack.apply(self, vars(self), key, x=x, state=state, **arrays)
        return y, _tabulate.printable(self, final)

    def __getstate__(self) -> dict[str, object]:
        names = {"activation", "gate_activation"} & vars(self).keys()
        return vars(self) | {name: _codec.picklable(getattr(self, name)) for name in names}

    __copy__ = _codec.shallow_copy

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch dropout.

        Args:
          deterministic: True turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic


@dataclasses.dataclass(eq=False, repr=False)
class LSTM(_Stack, _stack.LSTMOptions):
    """A stack of LSTM layers: `y, (h, c) = module(x)`.

    Most options are those of `jaxrnn.init_lstm` and `jaxrnn.lstm`. `param_dtype`, the three
    initialisers, `deterministic` and `rng_collection` mean what they do in Flax. Parameters are
    stored as `layer_{l}/{forward,backward}/{field}`, with the fields of `jaxrnn.Weights`.
    """


@dataclasses.dataclass(eq=False, repr=False)
class GRU(_Stack, _stack.GRUOptions):
    """A stack of GRU layers, `y, h = module(x)`, with the shared options of `LSTM`."""


@dataclasses.dataclass(eq=False, repr=False)
class SimpleRNN(_Stack, _stack.SimpleRNNOptions):
    """A stack of Elman layers, `y, h = module(x)`, with the shared options of `LSTM`."""


class _RNNOptions(TypedDict, total=False):
    """Those of `nnx.RNN`."""

    time_major: bool
    return_carry: bool
    reverse: bool
    keep_order: bool
    unroll: int
    state_axes: Mapping[Any, int | type[nnx.Carry] | None] | None
    broadcast_rngs: nnx.filterlib.Filter
    rngs: nnx.Rngs | nnx.RngStream | bool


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
        implementation: Implementation = None,
        **options: Unpack[_RNNOptions],
    ) -> None:
        super().__init__(cell, **options)
        self.implementation = implementation

    def __call__(
        self,
        inputs: ArrayInput,
        *,
        initial_carry: PyTree = None,
        seq_lengths: ArrayInput | None = None,
        resets: ArrayInput | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> PyTree:
        """Returns the outputs, or `(carry, outputs)` with `return_carry`."""
        call = _unroll.Args(inputs, initial_carry, seq_lengths, resets, return_carry, time_major)
        return _unroll.run(_Runner(self, rngs), call, reverse, keep_order)


class Bidirectional(nnx.Bidirectional):
    """`nnx.Bidirectional` over two `RNN`s, Flax's or ours, which behave as ours.

    Two fused cells of the same type and size run in one kernel launch.
    """

    def __call__(
        self,
        inputs: ArrayInput,
        *,
        initial_carry: PyTree = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        seq_lengths: ArrayInput | None = None,
        resets: ArrayInput | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> PyTree:
        """As in Flax, `reverse` and `keep_order` are accepted and have no effect."""
        stream = self.rngs if rngs is None else rngs
        if isinstance(stream, nnx.Rngs):
            stream = stream.carry
        call = _unroll.Args(inputs, initial_carry, seq_lengths, resets, return_carry, time_major)
        return _unroll.run_both_ways(self, _Runner, call, [stream, stream])


_CELLS: _cells.Table = {
    nnx.LSTMCell: (jaxrnn.lstm, "ii if_ ig io", "hi hf hg ho"),
    nnx.OptimizedLSTMCell: (jaxrnn.lstm, "dense_i", "dense_h"),
    nnx.GRUCell: (jaxrnn.gru, "dense_i", "dense_h"),
    nnx.SimpleCell: (jaxrnn.rnn, "dense_i", "dense_h"),
}


class _Runner(_unroll.Runner):
    rnn_types = (nnx.RNN, RNN)
    random_argument = "rngs"
    concatenate = nnx.Bidirectional.merge_fn

    def __init__(self, rnn: nnx.RNN, rngs: nnx.Rngs | nnx.RngStream | None) -> None:
        stream = rnn.rngs if rngs is None else rngs
        super().__init__(rnn, stream.carry.fork() if isinstance(stream, nnx.Rngs) else stream)

    def initial_carry(self, shape: tuple[int, ...]) -> PyTree:
        return _tabulate.initialize_carry(self.rnn.cell, shape, self.random)

    def read_cell(self) -> _cells.FusedCell:
        rnn, cell = self.rnn, self.rnn.cell
        function, inputs, recurrents = _cells.look_up(_CELLS, cell)
        if any(isinstance(axis, int) for axis in rnn.state_axes.values()):
            raise _cells.NotFusableError("state_axes scans over its state")
        if rnn.broadcast_rngs is not None and cell.rngs is not None:
            raise _cells.NotFusableError("broadcast_rngs splits its random stream")
        first = getattr(cell, inputs[0])

        def dense(name: str) -> _cells.Dense:
            linear = getattr(cell, name)
            if not (
                type(linear) is nnx.Linear
                and linear.dot_general is jax.lax.dot_general
                and linear.promote_dtype is dtypes.promote_dtype
                and linear.preferred_element_type is None
                and (linear.dtype, linear.precision) == (first.dtype, first.precision)
            ):
                raise _cells.NotFusableError(
                    f"its sublayer {name} is not a plain nnx.Linear like the others"
                )
            bias = None if linear.bias is None else linear.bias[...]
            return _cells.Dense(linear.kernel[...], bias)

        weights = _cells.joined(map(dense, inputs), map(dense, recurrents))
        options = {"dtype": first.dtype, "precision": first.precision}
        return _cells.FusedCell(function, weights, options)

    def scan(self, step: _unroll.ScanBody, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        rnn = self.rnn
        broadcast: dict[Any, Any] = {nnx.All(nnx.RngState, rnn.broadcast_rngs): None}
        in_axes = nnx.StateAxes(broadcast | dict(rnn.state_axes)), nnx.Carry, 0
        loop = nnx.compat.scan(step, in_axes=in_axes, out_axes=(nnx.Carry, 0), unroll=rnn.unroll)
        fresh_keys = nnx.split_rngs(splits=1, only=rnn.broadcast_rngs, squeeze=True)
        return _fuse_quietly(fresh_keys(loop), self.implementation)(rnn.cell, carry, inputs)
