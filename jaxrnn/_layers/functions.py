"""The public recurrent layers."""

import contextlib
import math
from typing import Any, Literal

from jax import Array, named_scope
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxrnn._core import asked, checks, jaxprs
from jaxrnn._core.sharding import mixing_freely
from jaxrnn._core.types import ActivationFn, ArrayInput, CheckedArray, Implementation, Merge
from jaxrnn._layers import activations, arguments, cells
from jaxrnn._layers.activations import SIGMOID, TANH
from jaxrnn._layers.level import CallOptions
from jaxrnn._layers.params import LSTMState, ParamsLike
from jaxrnn._layers.stack import RowArguments, run_stack


@mixing_freely
def _apply(
    options: CallOptions, params: ParamsLike, rows: RowArguments, key: Array | None
) -> tuple[Array, tuple[Array, ...]]:
    """Checks the arguments that the three layers share, and runs the stack."""
    named, time_major, reverse, merge = options[:4]
    name, implementation, precision = named.name, options.implementation, options.precision
    checks.flags(name, time_major=time_major, reverse=reverse, return_all_states=options.all_states)
    chunk_size = checks.chunk_size(name, options.chunk_size)
    checks.choice(name, "merge", merge, ("concat", "sum"))
    checks.implementation(name, implementation)
    implementation = asked.implementation(implementation)
    if implementation != "xla":  # which ignores the `chunk_size` of a `fuse`
        chunk_size = asked.chunk_size(chunk_size)
    if named.refusal and implementation == "native":
        raise asked.NotFused(
            f'{name}: implementation="native" has no kernel here: {named.refusal}. '
            "implementation=None runs it as plain JAX operations."
        )
    dtype = None if options.dtype is None else checks.float_type(name, options.dtype)
    dropout = checks.number(name, "dropout", options.dropout)
    if not 0 <= dropout < 1:
        raise ValueError(
            f"{name}: dropout is {dropout}, but must be at least 0 and less than 1. "
            "It is the probability of dropping an element."
        )
    if dropout and key is None:
        raise ValueError(
            f"{name}: dropout is {dropout}, but key is None. "
            "Pass key=jax.random.key(seed) to train, or dropout=0 to evaluate."
        )
    if key is not None:
        key = checks.key(name, key)

    stack = arguments.read_params(name, params, name)
    if reverse and stack.directions == 2:
        raise ValueError(
            f"{name}: reverse is True, but params have two directions, and the second already "
            "runs backwards. Leave reverse out."
        )
    x = arguments.read_x(stack, rows.x, merge)
    batch = list(x.shape[:-1])
    steps = batch.pop(0 if time_major else -1)

    def read_state(argument: str, state: ArrayInput) -> tuple[CheckedArray, ...]:
        parts = arguments.read_state(stack, state, tuple(batch), argument)
        return tuple(arguments.for_every_row(part, x, time_major) for part in parts)

    _, state, reset_state, lengths, mask, resets = rows
    rows = RowArguments(
        x,
        None if state is None else read_state("state", state),
        None if reset_state is None else read_state("reset_state", reset_state),
        None if lengths is None else arguments.read_lengths(name, lengths, tuple(batch), steps),
        None if mask is None else arguments.read_flags(name, "mask", mask, x),
        None if resets is None else arguments.read_flags(name, "resets", resets, x),
    )
    options = options._replace(
        time_major=bool(time_major),
        reverse=bool(reverse),
        all_states=bool(options.all_states),
        precision=tuple(precision) if isinstance(precision, list) else precision,
    )
    options = options._replace(
        dropout=dropout, dtype=dtype, chunk_size=chunk_size, implementation=implementation
    )
    # By this scope, a `fuse` with implementation="native" counts the layer as a loop.
    with named_scope(jaxprs.DECIDED) if asked.is_explicit() else contextlib.nullcontext():
        return run_stack(options, stack.params, rows, key if dropout else None)


def lstm(
    params: ParamsLike,
    x: ArrayInput,
    state: ArrayInput | None = None,
    *,
    lengths: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    resets: ArrayInput | None = None,
    reset_state: ArrayInput | None = None,
    return_all_states: bool = False,
    chunk_size: int | None = None,
    time_major: bool = False,
    reverse: bool = False,
    merge: Merge = "concat",
    dropout: float = 0.0,
    key: Array | None = None,
    cell_clip: float | None = None,
    activation: ActivationFn | tuple[ActivationFn, ActivationFn] | None = None,
    gate_activation: ActivationFn | tuple[ActivationFn, ActivationFn, ActivationFn] | None = None,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, LSTMState]:
    """A stack of L LSTM layers with D directions each, over T steps of B rows.

        i, f, g, o = x·input + h·recurrent + bias + recurrent_bias
        c' = clip(σ(f + peephole[1]·c)·c + σ(i + peephole[0]·c)·tanh(g))
        h' = (σ(o + peephole[2]·c')·tanh(c'))·projection

    Args:
      params: A tuple of L layers, each a tuple of D `Weights` (forward, then backward), as from
        `init_lstm`. Lists, and mappings with the keys of `Weights`, work too. A lone `Weights` is
        one layer with one direction.
      x: `[B, T, I]`, or `[T, B, I]` with `time_major`, or `[T, I]` with no batch. One step of a
        batch is `x[:, None]`.
      state: A pair of h `[L*D, B, P]` and c `[L*D, B, H]`, row `layer*D + direction`, with no B
        if x has none. Zeros by default. With 1 in place of B, every row starts from that h or c,
        and the final state has all B rows.
      lengths: `[B]` integers from 0 to T. Past a row's length y is 0, the state stands still and
        x is ignored, even if it is NaN. A value out of range raises if it is concrete, and is
        clamped if it is traced.
      mask: Booleans shaped like x without its last axis. A row runs as if its False steps, and
        their resets, were deleted: there y is 0, the state stands still and x is ignored.
      resets: Booleans shaped like x without its last axis. True at t: step t starts a new
        sequence, so the forward direction zeroes its state before t, and the backward direction
        before t-1.
      reset_state: Shaped like `state`: what a reset gives in place of zeros.
      return_all_states: Return the state after every position in place of the final one:
        `[L*D, B, T, P]`, with B and T as in x.
      chunk_size: Keep one state for every so many steps, and recompute the rest for the gradient.
      time_major: Whether time comes before the batch in x, y, `mask` and `resets`.
      reverse: Run a one-direction stack backwards, from each row's last step. y stays aligned
        with x.
      merge: "concat" or "sum": how each layer joins its two directions.
      dropout: The probability, a static number, of dropping an output of any layer but the last.
      key: The PRNG key for `dropout`.
      cell_clip: Clamp c to plus or minus this after each update.
      activation: An elementwise JAX function in place of tanh, or a pair: for g, and for c'.
      gate_activation: One in place of σ, or three: for i, f and o.
      dtype: The type of the computation and of y; by default the promotion of x and `params`.
        Sums and the carried state are at least float32.
      precision: As in `jnp.dot`. On a GPU, float32 is TF32-class unless this is "highest".
      implementation: None for the fastest that applies, "native" for jaxrnn's kernels or an error,
        "xla" for plain JAX operations. Within `fuse`, None follows the choice made there.

    Returns:
      y, shaped like x but `D*P` wide (P with `merge="sum"`), and the final state in the container
      and dtypes of `state`; by default an `LSTMState` of at least float32.
    """
    clip = math.inf if cell_clip is None else checks.number("lstm", "cell_clip", cell_clip)
    if not clip > 0:
        raise ValueError(
            f"lstm: cell_clip is {cell_clip}, but must be positive. None turns it off."
        )
    cell = cells.LSTMCell(
        clip,
        activations.read_each("lstm", "activation", activation, TANH, ("g", "c")),
        activations.read_each("lstm", "gate_activation", gate_activation, SIGMOID, (*"ifo",)),
    )
    rows = RowArguments(x, state, reset_state, lengths, mask, resets)
    shared = time_major, reverse, merge, dropout, dtype, precision, implementation
    options = CallOptions(cell, *shared, all_states=return_all_states, chunk_size=chunk_size)
    y, final = _apply(options, params, rows, key)
    container: Any = LSTMState if state is None else type(state)
    return y, getattr(container, "_make", container)(final)


def gru(
    params: ParamsLike,
    x: ArrayInput,
    state: ArrayInput | None = None,
    *,
    lengths: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    resets: ArrayInput | None = None,
    reset_state: ArrayInput | None = None,
    return_all_states: bool = False,
    chunk_size: int | None = None,
    time_major: bool = False,
    reverse: bool = False,
    merge: Merge = "concat",
    dropout: float = 0.0,
    key: Array | None = None,
    reset_after: bool = True,
    activation: ActivationFn | None = None,
    gate_activation: ActivationFn | None = None,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """A stack of GRU layers. `state` is h alone, `[L*D, B, H]`; `lstm` describes the rest.

        r, z = σ(x·input + bias + h·recurrent + recurrent_bias)
        n = tanh(x·input + bias + r·(h·recurrent + recurrent_bias))     if reset_after
        n = tanh(x·input + bias + (r·h)·recurrent + recurrent_bias)     otherwise
        h' = (1 - z)·n + z·h

    `reset_after=True` is the form of cuDNN, PyTorch and Flax. False is ONNX's default, and
    takes two products a step. `lengths` out of range raise if concrete, and are clamped if traced.

    Returns:
      y and the final h.
    """
    checks.flags("gru", reset_after=reset_after)
    cell = cells.GRUCell(
        bool(reset_after),
        TANH if activation is None else activations.read("gru", "activation", activation),
        SIGMOID
        if gate_activation is None
        else activations.read("gru", "gate_activation", gate_activation),
    )
    rows = RowArguments(x, state, reset_state, lengths, mask, resets)
    shared = time_major, reverse, merge, dropout, dtype, precision, implementation
    options = CallOptions(cell, *shared, all_states=return_all_states, chunk_size=chunk_size)
    y, (h,) = _apply(options, params, rows, key)
    return y, h


def rnn(
    params: ParamsLike,
    x: ArrayInput,
    state: ArrayInput | None = None,
    *,
    lengths: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    resets: ArrayInput | None = None,
    reset_state: ArrayInput | None = None,
    return_all_states: bool = False,
    chunk_size: int | None = None,
    time_major: bool = False,
    reverse: bool = False,
    merge: Merge = "concat",
    dropout: float = 0.0,
    key: Array | None = None,
    activation: Literal["tanh", "relu"] | ActivationFn = "tanh",
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """A stack of Elman layers. `state` is h alone, `[L*D, B, H]`; `lstm` describes the rest.

        h' = activation(x·input + bias + h·recurrent + recurrent_bias)

    `activation` is "tanh", "relu" or an elementwise JAX function. `lengths` out of range raise if
    concrete, and are clamped if traced.

    Returns:
      y and the final h.
    """
    if callable(activation):
        cell = cells.ElmanCell(activations.read("rnn", "activation", activation))
    elif isinstance(activation, str) and activation in cells.RNN:
        cell = cells.RNN[activation]
    else:
        raise ValueError(
            f"rnn: activation is {checks.describe(activation)}, but must be 'tanh' or 'relu', or "
            "an elementwise function such as jax.nn.gelu."
        )
    rows = RowArguments(x, state, reset_state, lengths, mask, resets)
    shared = time_major, reverse, merge, dropout, dtype, precision, implementation
    options = CallOptions(cell, *shared, all_states=return_all_states, chunk_size=chunk_size)
    y, (h,) = _apply(options, params, rows, key)
    return y, h
