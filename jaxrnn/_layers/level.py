"""One layer of a stack: its input product, its cell with the call's options, and its time loop."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrnn._core.types import Implementation, Merge
from jaxrnn._dense import factors
from jaxrnn._dense.arrays import Operands, Recurrence
from jaxrnn._dense.cell import TypedCell, accumulator
from jaxrnn._dense.passes import recur
from jaxrnn._dense.products import contract
from jaxrnn._layers import cells
from jaxrnn._layers.params import Weights
from jaxrnn._layers.projected import recur_projected
from jaxrnn._layers.schedule import Schedule


class CallOptions(NamedTuple):
    """The static arguments of a call, checked."""

    named: cells.Named
    time_major: bool
    reverse: bool
    merge: Merge
    dropout: float
    dtype: Any  # None until the arrays' types have settled it
    precision: lax.PrecisionLike
    implementation: Implementation
    all_states: bool
    chunk_size: int | None


def run_level(
    options: CallOptions,
    schedule: Schedule,
    layer: tuple[Weights, ...],
    x: Array,
    states: list[Array | None],
    reset_states: list[Array | None],
) -> tuple[Array, list[Array], list[Array]]:
    """Runs one layer, in all its directions, on x [*, I], where `*` is B and T in some order.

    States are [D, B, P or H], or None for zeros. Returns y [*, D, P], the final states, and with
    `all_states` the states at each position, [*, D, P or H].
    """
    named, native = options.named, options.implementation != "xla"
    inputs = _by_product(named, jnp.stack([w.input for w in layer], axis=1))
    gates = [contract("ijk,kdw->ijdw", x, w, options.precision, native=native) for w in inputs]
    recurrent = _by_product(named, jnp.stack([w.recurrent for w in layer]))
    vectors = _vectors(named, layer, accumulator(x.dtype))
    operands = Operands(gates, recurrent, vectors, schedule.lengths, states, inputs=[])
    cell = named.cell(gates[0].dtype, vectors.shape[1])
    configure = functools.partial(_configured, options, schedule)
    if projections := [w.projection for w in layer if w.projection is not None]:
        (y, *every), final = recur_projected(
            configure, cell, schedule, operands, jnp.stack(projections), reset_states
        )
    else:
        settings, others = configure(cell, reset_states)
        operands = factors.offered(settings, operands._replace(inputs=others), x, inputs[0])
        (y, *every), final = recur(settings, operands)
    if every and schedule.lengths is not None:
        every = [_filled(schedule, *parts) for parts in zip(every, states, final, strict=True)]
    return y, final, every


def _by_product(named: cells.Named, weights: Array) -> list[Array]:
    """Splits the columns of the weights among the cell's products."""
    hidden = weights.shape[-1] // named.gates
    sizes = [product.gates * hidden for product in named.products]
    return list(lax.split(weights, sizes, weights.ndim - 1)) if len(sizes) > 1 else [weights]


def _vectors(named: cells.Named, layer: tuple[Weights, ...], acc: DTypeLike) -> Array:
    """The biases and any peepholes, as the cell's vectors [D, K, H]. Absent ones are zeros."""
    gates = named.gates
    hidden = layer[0].recurrent.shape[1] // gates

    def rows(a: Array | None, count: int) -> Array:
        shape = count, hidden
        return jnp.zeros(shape, acc) if a is None else a.astype(acc).reshape(shape)

    def of(w: Weights) -> Array:
        biases = named.biases(rows(w.bias, gates), rows(w.recurrent_bias, gates))
        peepholes = any(other.peephole is not None for other in layer)
        return jnp.concatenate([biases, rows(w.peephole, 3)]) if peepholes else biases

    return jnp.stack(list(map(of, layer)))


def _configured(
    options: CallOptions, schedule: Schedule, cell: TypedCell, reset_states: list[Array | None]
) -> tuple[Recurrence, list[Array]]:
    """The loop's settings, and the inputs that the options add to its cell."""
    inputs = []
    if schedule.mask is not None:
        cell = cells.with_mask(cell)
        inputs += [jnp.stack([schedule.mask] * len(schedule.backwards), axis=-1)]
    if options.all_states:
        cell = cells.with_states(cell)
    if schedule.restarts is not None:
        held = [state for state in reset_states if state is not None]
        cell = cells.with_resets(cell, len(held))
        inputs += [*held, schedule.restarts]
    settings = Recurrence(
        cell=cell,
        time_major=options.time_major,
        reverse=schedule.backwards[0],
        precision=options.precision,
        implementation=options.implementation,
    )
    return settings, inputs


def _filled(schedule: Schedule, every: Array, start: Array | None, final: Array) -> Array:
    """Fills `every` past a row's length: forwards with its final state, backwards its first."""
    start = jnp.zeros_like(final) if start is None else start
    standing = [(start if back else final)[d] for d, back in enumerate(schedule.backwards)]
    past = jnp.expand_dims(jnp.stack(standing, axis=1), schedule.time_axis)
    return jnp.where(schedule.running()[..., None, None], every, past)
