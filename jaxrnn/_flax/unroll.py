"""What the stand-ins `RNN` and `Bidirectional` do, for NNX and Linen alike."""

import abc
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

import jaxrnn
from jaxrnn._core import checks
from jaxrnn._core.types import ArrayInput, Implementation, PyTree
from jaxrnn._flax.batch import Batch, checked_batch
from jaxrnn._flax.cells import FusedCell, NotFusableError, named_options

Carry: TypeAlias = PyTree
Module: TypeAlias = Any  # of NNX or Linen, which share no base
Random: TypeAlias = Any  # what seeds a default carry: NNX's stream, or Linen's key
ScanBody = Callable[[Module, Carry, PyTree], tuple[Carry, PyTree]]
MergeFunction = Callable[[jax.Array, jax.Array], jax.Array]


class Runner(abc.ABC):
    """An `RNN` module during one call. NNX and Linen each have a subclass."""

    rnn_types: ClassVar[tuple[type, ...]]  # Flax's `RNN` and ours
    random_argument: ClassVar[str]  # the keyword by which those take `random`
    concatenate: ClassVar[MergeFunction]  # the default `merge_fn` of `Bidirectional`

    def __init__(self, rnn: Module, random: Random) -> None:
        self.rnn, self.random = rnn, random
        self.implementation: Implementation = getattr(rnn, "implementation", None)

    @abc.abstractmethod
    def initial_carry(self, shape: tuple[int, ...]) -> Carry:
        """The default carry, for one step's input of this shape."""

    @abc.abstractmethod
    def read_cell(self) -> FusedCell:
        """The cell, but for its activations. Raises `NotFusableError` if it is not all known."""

    @abc.abstractmethod
    def scan(self, step: ScanBody, carry: Carry, inputs: PyTree) -> tuple[Carry, PyTree]:
        """Flax's own scan under `fuse`. The inputs and the outputs are time major."""


class Args(NamedTuple):
    """The arguments that `RNN.__call__` and `Bidirectional.__call__` share."""

    inputs: ArrayInput
    initial_carry: Carry
    seq_lengths: ArrayInput | None
    resets: ArrayInput | None
    return_carry: bool | None
    time_major: bool | None


def setting(module: Module, name: str, override: bool | None) -> bool:
    """A flag of the call, or else the module's."""
    return getattr(module, name) if override is None else override


def run(runner: Runner, call: Args, reverse: bool | None, keep_order: bool | None) -> PyTree:
    """`RNN.__call__`."""
    module, feature_axes = runner.rnn, runner.rnn.cell.num_feature_axes
    time_major = setting(module, "time_major", call.time_major)
    reverse = setting(module, "reverse", reverse)
    keep_order = setting(module, "keep_order", keep_order)
    return_carry = setting(module, "return_carry", call.return_carry)
    lengths = call.seq_lengths if reverse or return_carry else None  # Flax reads them only then.
    batch = checked_batch(call.inputs, lengths, call.resets, feature_axes, time_major)
    direction = _prepare(runner, batch, call.initial_carry, return_carry)
    carry, outputs = _run_direction(direction, batch, reverse, keep_order)
    return (carry, outputs) if return_carry else outputs


def run_both_ways(module: Module, api: type[Runner], call: Args, randoms: list[Random]) -> PyTree:
    """`Bidirectional.__call__`; `randoms` seeds each direction's default carry."""
    inputs, initial_carry, seq_lengths, resets, return_carry, time_major = call
    time_major = setting(module, "time_major", time_major)
    return_carry = setting(module, "return_carry", return_carry)
    carries = (None, None) if initial_carry is None else initial_carry
    if len(carries) != 2:
        raise ValueError(
            f"Bidirectional: initial_carry has {len(carries)} entries, but must be a "
            "pair (forward carry, backward carry)."
        )
    rnns = (module.forward_rnn, module.backward_rnn)
    if all(type(rnn) in api.rnn_types for rnn in rnns):
        runners = list(map(api, rnns, randoms))
        feature_axes = rnns[0].cell.num_feature_axes
        batch = checked_batch(inputs, seq_lengths, resets, feature_axes, time_major)
        forward = _prepare(runners[0], batch, carries[0], return_carry)
        backward = _prepare(runners[1], batch, carries[1], return_carry)
        carries, outputs = _run_pair(forward, backward, batch, module.merge_fn)
    else:
        # Other modules follow only the protocol of Flax's RNN, which has no resets.
        shared: dict[str, object] = {} if resets is None else {"resets": resets}
        shared |= {"seq_lengths": seq_lengths, "time_major": time_major}
        orders = ({"reverse": False}, {"reverse": True, "keep_order": True})

        def one(rnn: Module, carry: Carry, random: Random, order: dict[str, bool]) -> PyTree:
            arguments = {api.random_argument: random, **order, **shared}
            return rnn(inputs, initial_carry=carry, return_carry=True, **arguments)

        carries, halves = zip(*map(one, rnns, carries, randoms, orders), strict=True)
        outputs = jax.tree.map(module.merge_fn, *halves)
    return (carries, outputs) if return_carry else outputs


class _Prepared(NamedTuple):
    """One direction of a call, ready to run."""

    runner: Runner
    carry: Carry
    cell: FusedCell | None  # None: no named layer computes it
    # Whether to return the carry at each row's own last step, which takes keeping every step's.
    picks_carry: bool


def _prepare(runner: Runner, batch: Batch, carry: Carry, return_carry: bool) -> _Prepared:
    checks.implementation("RNN", runner.implementation)
    if carry is None:
        carry = runner.initial_carry(batch.step_shape)
    carry = jax.tree.map(_read_carry, carry)
    scanned = _Prepared(runner, carry, None, return_carry and batch.lengths is not None)
    try:
        cell = runner.read_cell()
    except NotFusableError:
        return scanned
    if (options := named_options(cell.function, runner.rnn.cell)) is None:
        return scanned
    h, dtype = _states(cell, carry, batch)[0], cell.options["dtype"]
    if dtype is None:
        dtype = jnp.result_type(batch.x, h, *jax.tree.leaves(cell.weights))
    if not {jnp.dtype(dtype), h.dtype} <= set(checks.FLOAT_TYPES):
        return scanned
    options["dtype"] = jax.dtypes.canonicalize_dtype(dtype)
    options["implementation"] = runner.implementation
    return scanned._replace(cell=cell._replace(options=cell.options | options))


def _read_carry(leaf: ArrayInput) -> ArrayInput:
    # A Python number keeps its weak type.
    return checks.array("RNN", "initial_carry", leaf) if hasattr(leaf, "shape") else leaf


def _states(cell: FusedCell, carry: Carry, batch: Batch) -> list[jax.Array]:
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


def _signature(direction: _Prepared) -> object:
    """Equal for two directions that one call of a layer can run."""
    if direction.cell is None:
        return None
    function, weights, options = direction.cell
    arrays, structure = jax.tree.flatten((weights, direction.carry))
    return function, options, structure, [(a.shape, a.dtype) for a in arrays]


def _run_pair(
    forward: _Prepared, backward: _Prepared, batch: Batch, merge_fn: MergeFunction
) -> tuple[tuple[Carry, ...], PyTree]:
    carries: tuple[Carry, ...]
    halves: Sequence[PyTree]
    if forward.cell is None or _signature(forward) != _signature(backward):
        carries, halves = zip(
            _run_direction(forward, batch, reverse=False, keep_order=True),
            _run_direction(backward, batch, reverse=True, keep_order=True),
            strict=True,
        )
    elif batch.lengths is not None:
        carries, halves = _run_side_by_side(forward, backward, batch)
    else:
        carries, outputs = _run_fused((forward, backward), batch, reverse=False)
        if merge_fn is type(forward.runner).concatenate:
            return carries, outputs
        halves = jnp.split(outputs, 2, axis=-1)
    return carries, jax.tree.map(merge_fn, *halves)


def _run_side_by_side(
    forward: _Prepared, backward: _Prepared, batch: Batch
) -> tuple[tuple[Carry, ...], tuple[jax.Array, ...]]:
    """Both directions in one launch, where each row has its own order of steps going backwards.

    The backward direction becomes a forward run over the flipped batch. A `vmap` over the two sets
    of weights then gives the kernel the same two groups of rows that two directions would.
    """
    cell, other = forward.cell, backward.cell
    assert cell is not None
    assert other is not None

    def run_one(
        weights: jaxrnn.Weights, carry: Carry, x: jax.Array, resets: jax.Array | None
    ) -> PyTree:
        direction = forward._replace(cell=cell._replace(weights=weights), carry=carry)
        return _run_fused((direction,), batch._replace(x=x, resets=resets), reverse=False)

    flipped = batch.flipped()
    both = jax.tree.map(
        lambda *pair: jnp.stack(pair),
        (cell.weights, forward.carry, batch.x, batch.resets),
        (other.weights, backward.carry, flipped.x, flipped.resets),
    )
    (carry,), outputs = jax.vmap(run_one)(*both)
    carries = tuple(jax.tree.map(operator.itemgetter(index), carry) for index in range(2))
    ahead, behind = jnp.unstack(outputs)
    return carries, (ahead, batch.flip(behind))


def _run_direction(
    direction: _Prepared, batch: Batch, reverse: bool, keep_order: bool
) -> tuple[Carry, PyTree]:
    """The carry and the outputs of one `RNN`."""
    # A named layer can run backwards in place, if all rows take the same order. Otherwise we flip
    # the inputs as Flax does, which also gives each step the same random keys and variables.
    in_place = direction.cell is not None and batch.lengths is None
    ordered = batch.flipped() if reverse and not in_place else batch
    if direction.cell is None:
        carry, outputs = _scan(direction, ordered)
    else:
        (carry,), outputs = _run_fused((direction,), ordered, reverse and in_place)
    if reverse and bool(keep_order) != in_place:
        outputs = jax.tree.map(batch.flip, outputs)
    return carry, outputs


def _run_fused(
    directions: Sequence[_Prepared], batch: Batch, reverse: bool
) -> tuple[tuple[Carry, ...], jax.Array]:
    """One call of a named layer over all steps: each direction's carry, and the joined outputs."""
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
    picks_carry = directions[0].picks_carry
    y_is_h = options["dtype"] == stacked[0].dtype  # Otherwise y is rounded.
    y, state = function(
        (tuple(cell.weights for cell in cells),),
        batch.x.reshape(*flat, batch.x.shape[-1]).astype(options["dtype"]),
        stacked if is_lstm else stacked[0],
        resets=None if batch.resets is None else batch.resets.reshape(flat),
        time_major=bool(batch.time_major),
        reverse=bool(reverse),
        return_all_states=picks_carry and (is_lstm or not y_is_h),
        **options,
    )
    if function is not jaxrnn.rnn:
        # Flax's gated cells mix the carry into their output, which promotes it.
        y = y.astype(jnp.promote_types(y.dtype, stacked[-1].dtype))
    parts = list(state) if is_lstm else [state]
    if picks_carry and y_is_h:
        parts[0] = y[None].astype(stacked[0].dtype)  # The kernel need not write h a second time.

    def final(part: jax.Array) -> jax.Array:
        if not picks_carry:
            return part.reshape(*batch.shape, hidden)
        return batch.at_last_step(part.reshape(*batch.x.shape[:-1], hidden), batch.time_axis)

    by_direction = ([final(part[d]) for part in parts] for d in range(len(directions)))
    carries = tuple((*c, h) if is_lstm else h for h, *c in by_direction)
    return carries, y.reshape(*batch.x.shape[:-1], y.shape[-1])


def _scan(direction: _Prepared, batch: Batch) -> tuple[Carry, PyTree]:
    def per_row(leaf: jax.Array) -> bool:
        return jnp.shape(leaf)[: len(batch.shape)] == batch.shape

    if batch.resets is not None and not all(map(per_row, jax.tree.leaves(direction.carry))):
        raise ValueError(
            "RNN: resets needs every array of the carry to start with the batch axes "
            f"{batch.shape}, but got {jax.tree.map(jnp.shape, direction.carry)}."
        )

    def step(cell: Module, carry: Carry, inputs: PyTree) -> tuple[Carry, PyTree]:
        x, reset = inputs
        if reset is not None:
            carry = jax.tree.map(functools.partial(_zeroed, reset), carry)
        carry, y = cell(carry, x)
        return carry, (y, carry if direction.picks_carry else None)

    def picked(final: jax.Array, history: jax.Array) -> jax.Array:
        return batch.at_last_step(history, 0) if per_row(final) else final

    inputs = jax.tree.map(lambda a: jnp.moveaxis(a, batch.time_axis, 0), (batch.x, batch.resets))
    carry, (outputs, history) = direction.runner.scan(step, direction.carry, inputs)
    if direction.picks_carry:
        carry = jax.tree.map(picked, carry, history)
    return carry, jax.tree.map(lambda a: jnp.moveaxis(a, 0, batch.time_axis), outputs)


def _zeroed(rows: jax.Array, leaf: jax.Array) -> jax.Array:
    trailing = range(rows.ndim, jnp.ndim(leaf))
    return jnp.where(jnp.expand_dims(rows, tuple(trailing)), jnp.zeros_like(leaf), leaf)
