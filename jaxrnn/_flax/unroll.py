"""What the stand-ins `RNN` and `Bidirectional` do, for NNX and Linen alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxrnn
from jaxrnn._core import checks as _checks
from jaxrnn._flax.batch import Batch, checked_batch
from jaxrnn._flax.cells import FusedCell, NotFusableError

Carry = Any
Step = Callable[[Any, Carry, Any], tuple[Carry, Any]]


class Runner(NamedTuple):
    """The parts of an `RNN` module that differ between the two APIs."""

    feature_axes: int
    implementation: str | None
    # The shape of one step's input -> the default carry.
    initial_carry: Callable[[tuple[int, ...]], Carry]
    # Raises `NotFusableError` for a cell that we do not know in full.
    fused_cell: Callable[[], FusedCell]
    # (step, carry, inputs, time axis) -> (carry, outputs), by Flax's own scan under `fuse`.
    scan: Callable[[Step, Carry, Any, int], tuple[Carry, Any]]


class Api(NamedTuple):
    """What `Bidirectional` needs to know of NNX or Linen."""

    rnn_types: tuple[type, ...]
    # (RNN, its random argument) -> Runner
    runner: Callable[[Any, Any], Runner]
    random_argument: str
    # The default `merge_fn`.
    concatenate: Any


def setting(module: Any, name: str, override: bool | None) -> bool:
    """A flag of the call, or else the module's."""
    return getattr(module, name) if override is None else override


def run(
    module: Any,
    runner: Runner,
    inputs: jax.Array,
    *,
    initial_carry: Carry,
    seq_lengths: Any,
    resets: Any,
    return_carry: bool | None,
    time_major: bool | None,
    reverse: bool | None,
    keep_order: bool | None,
) -> Any:
    """`RNN.__call__`."""
    time_major = setting(module, "time_major", time_major)
    reverse = setting(module, "reverse", reverse)
    batch = checked_batch(inputs, seq_lengths, resets, runner.feature_axes, time_major)
    direction = _prepare(runner, batch, initial_carry)
    carry, outputs = _run_direction(direction, batch, reverse)
    if reverse and not setting(module, "keep_order", keep_order):
        outputs = jax.tree.map(batch.flip, outputs)
    return (carry, outputs) if setting(module, "return_carry", return_carry) else outputs


def run_both_ways(
    module: Any,
    api: Api,
    inputs: jax.Array,
    randoms: Sequence[Any],
    *,
    initial_carry: Any,
    seq_lengths: Any,
    resets: Any,
    return_carry: bool | None,
    time_major: bool | None,
) -> Any:
    """`Bidirectional.__call__`; `randoms` seeds each direction's default carry."""
    time_major = setting(module, "time_major", time_major)
    carries = (None, None) if initial_carry is None else initial_carry
    if len(carries) != 2:
        raise ValueError(
            f"Bidirectional: initial_carry has {len(carries)} entries, but must be a "
            "pair (forward carry, backward carry)."
        )
    rnns = (module.forward_rnn, module.backward_rnn)
    if all(type(rnn) in api.rnn_types for rnn in rnns):
        runners = list(map(api.runner, rnns, randoms))
        feature_axes = runners[0].feature_axes
        batch = checked_batch(inputs, seq_lengths, resets, feature_axes, time_major)
        forward, backward = map(_prepare, runners, (batch, batch), carries)
        carries, outputs = _run_pair(forward, backward, batch, module.merge_fn, api)
    else:
        # Other modules follow only the protocol of Flax's RNN, which has no resets.
        shared = {} if resets is None else {"resets": resets}
        shared |= {"seq_lengths": seq_lengths, "time_major": time_major}
        orders = ({"reverse": False}, {"reverse": True, "keep_order": True})

        def call(rnn: Any, carry: Carry, random: Any, order: dict[str, Any]) -> Any:
            arguments = {api.random_argument: random, **order, **shared}
            return rnn(inputs, initial_carry=carry, return_carry=True, **arguments)

        carries, halves = zip(*map(call, rnns, carries, randoms, orders), strict=True)
        outputs = jax.tree.map(module.merge_fn, *halves)
    return (carries, outputs) if setting(module, "return_carry", return_carry) else outputs


class _Direction(NamedTuple):
    runner: Runner
    carry: Carry
    cell: FusedCell | None  # None: no named layer computes it


def _prepare(runner: Runner, batch: Batch, carry: Carry) -> _Direction:
    _checks.implementation("RNN", runner.implementation)
    if carry is None:
        carry = runner.initial_carry(batch.step_shape)
    carry = jax.tree.map(_read_carry, carry)
    try:
        cell = runner.fused_cell()
        h = _states(cell, carry, batch)[0]
        dtype = cell.options["dtype"]
        if dtype is None:
            dtype = jnp.result_type(batch.x, h, *jax.tree.leaves(cell.weights))
        if not {jnp.dtype(dtype), h.dtype} <= set(_checks.FLOAT_TYPES):
            return _Direction(runner, carry, None)
    except NotFusableError:
        return _Direction(runner, carry, None)
    options = cell.options | {
        "dtype": jax.dtypes.canonicalize_dtype(dtype),
        "implementation": runner.implementation,
    }
    return _Direction(runner, carry, cell._replace(options=options))


def _read_carry(leaf: Any) -> Any:
    # A Python number keeps its weak type.
    return _checks.array("RNN", "initial_carry", leaf) if hasattr(leaf, "shape") else leaf


def _states(cell: FusedCell, carry: Carry, batch: Batch) -> list[Any]:
    """Flax's carry, `(c, h)` or `h`, as `[h, c]` or `[h]`."""
    is_lstm = cell.function is jaxrnn.lstm
    is_pair = isinstance(carry, tuple | list)
    states = list(reversed(carry)) if is_pair else [carry]
    shape = (*batch.shape, cell.weights.recurrent.shape[0])
    shapes = [getattr(state, "shape", None) for state in states]
    if is_pair != is_lstm or shapes != [shape] * (2 if is_lstm else 1):
        raise ValueError(
            f"RNN: initial_carry has shape {jax.tree.map(jnp.shape, carry)}, but this "
            f"cell needs {'a pair (c, h), each' if is_lstm else 'one array'} of shape "
            f"{shape}: the batch axes of inputs, then the hidden features."
        )
    return states


def _signature(direction: _Direction) -> Any:
    """Equal for two directions that one call of a layer can run."""
    if direction.cell is None:
        return None
    function, weights, options = direction.cell
    arrays, structure = jax.tree.flatten((weights, direction.carry))
    return function, options, structure, [(a.shape, a.dtype) for a in arrays]


def _run_pair(
    forward: _Direction, backward: _Direction, batch: Batch, merge_fn: Any, api: Api
) -> tuple[tuple[Carry, ...], Any]:
    if forward.cell is not None and _signature(forward) == _signature(backward):
        carries, outputs = _run_fused((forward, backward), batch, reverse=False)
        if merge_fn is not api.concatenate:
            outputs = merge_fn(*jnp.split(outputs, 2, axis=-1))
        return carries, outputs
    carries, halves = zip(
        _run_direction(forward, batch, reverse=False),
        _run_direction(backward, batch, reverse=True),
        strict=True,
    )
    return carries, jax.tree.map(merge_fn, *halves)


def _run_direction(direction: _Direction, batch: Batch, reverse: bool) -> tuple[Carry, Any]:
    """Returns the final carry, and the outputs aligned with the inputs."""
    if direction.cell is not None:
        (carry,), outputs = _run_fused((direction,), batch, reverse)
        return carry, outputs
    if not reverse:
        return _scan(direction, batch)
    # Flipping, as Flax does, gives each step the same random keys and variables.
    carry, outputs = _scan(direction, batch.flipped())
    return carry, jax.tree.map(batch.flip, outputs)


def _run_fused(
    directions: Sequence[_Direction], batch: Batch, reverse: bool
) -> tuple[tuple[Carry, ...], jax.Array]:
    cells = [direction.cell for direction in directions if direction.cell]
    function, weights, options = cells[0]
    rows, hidden = math.prod(batch.shape), weights.recurrent.shape[0]
    states = [_states(cells[0], direction.carry, batch) for direction in directions]
    stacked = tuple(
        jnp.stack([part.reshape(rows, hidden) for part in parts])
        for parts in zip(*states, strict=True)
    )
    is_lstm = function is jaxrnn.lstm
    flat = (batch.steps, rows) if batch.time_major else (rows, batch.steps)
    y, state = function(
        (tuple(cell.weights for cell in cells),),
        batch.x.reshape(*flat, batch.x.shape[-1]).astype(options["dtype"]),
        stacked if is_lstm else stacked[0],
        lengths=None if batch.lengths is None else batch.lengths.reshape(rows),
        resets=None if batch.resets is None else batch.resets.reshape(flat),
        time_major=bool(batch.time_major),
        reverse=reverse,
        **options,
    )
    if function is not jaxrnn.rnn:
        # Flax's gated cells mix the carry into their output, which promotes it.
        y = y.astype(jnp.promote_types(y.dtype, stacked[-1].dtype))

    def carry(index: int) -> Carry:
        def unstack(part: jax.Array) -> jax.Array:
            return part[index].reshape(*batch.shape, hidden)

        return (unstack(state[1]), unstack(state[0])) if is_lstm else unstack(state)

    carries = tuple(carry(index) for index in range(len(directions)))
    return carries, y.reshape(*batch.x.shape[:-1], y.shape[-1])


def _scan(direction: _Direction, batch: Batch) -> tuple[Carry, Any]:
    def per_row(leaf: Any) -> bool:
        return jnp.shape(leaf)[: len(batch.shape)] == batch.shape

    if batch.resets is not None and not all(map(per_row, jax.tree.leaves(direction.carry))):
        raise ValueError(
            "RNN: resets needs every array of the carry to start with the batch axes "
            f"{batch.shape}, but got {jax.tree.map(jnp.shape, direction.carry)}."
        )

    def step(cell: Any, carry: Carry, inputs: Any) -> tuple[Carry, Any]:
        x, valid, reset = inputs

        def hold(new: Any, old: Any) -> Any:
            return _select(valid, new, old) if per_row(new) else new

        seen = carry if reset is None else _keep(~reset, carry)
        if valid is None:
            return cell(seen, x)
        new_carry, y = cell(seen, _keep(valid, x))
        return jax.tree.map(hold, new_carry, carry), _keep(valid, y)

    inputs = (batch.x, batch.valid(), batch.resets)
    return direction.runner.scan(step, direction.carry, inputs, batch.time_axis)


def _select(rows: jax.Array, chosen: Any, other: Any) -> jax.Array:
    trailing = range(rows.ndim, jnp.ndim(chosen))
    return jnp.where(jnp.expand_dims(rows, tuple(trailing)), chosen, other)


def _keep(rows: jax.Array, tree: Any) -> Any:
    return jax.tree.map(lambda leaf: _select(rows, leaf, jnp.zeros_like(leaf)), tree)
