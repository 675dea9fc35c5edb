"""Everything around the time loop: input products, directions, projections, dropout, stacking."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn._cells import named as _cells
from jaxrnn._cells.cell import Form, Input, Kind, accumulator
from jaxrnn._core import checks as _checks
from jaxrnn._core import sharding as _sharding
from jaxrnn._layers.params import Params, Weights
from jaxrnn._layers.projected import recur_projected
from jaxrnn._layers.schedule import Schedule, schedule_of
from jaxrnn._recurrence.arrays import Operands
from jaxrnn._recurrence.passes import Settings, recur
from jaxrnn._recurrence.products import contract


class Options(NamedTuple):
    """The static arguments of a call, checked."""

    named: _cells.Named
    time_major: bool
    reverse: bool
    merge: str
    dropout: float
    dtype: Any
    precision: Any
    implementation: str | None


def _vectors(named: _cells.Named, layer: tuple[Weights, ...], acc: Any) -> Array:
    """[D, K, H]"""
    gates = named.cell.gates
    hidden = layer[0].recurrent.shape[1] // gates

    def rows(a: Array | None, count: int) -> Array:
        return (
            jnp.zeros((count, hidden), acc) if a is None else a.astype(acc).reshape(count, hidden)
        )

    def of(w: Weights) -> Array:
        biases = named.biases(rows(w.bias, gates), rows(w.recurrent_bias, gates))
        peepholes = any(other.peephole is not None for other in layer)
        return jnp.concatenate([biases, rows(w.peephole, 3)]) if peepholes else biases

    return jnp.stack(list(map(of, layer)))


def _recur(
    options: Options,
    schedule: Schedule,
    gates: Array,
    recurrent: Array,
    projections: list[Array],
    vectors: Array,
    states: list[Any],
) -> tuple[Array, list[Array]]:
    cell, real, flags = options.named.cell, gates.dtype, []
    if schedule.restarts is not None:
        cell, flags = _cells.with_resets(cell), [schedule.restarts]
    inputs = tuple(Input(Kind.ROW, flag.dtype) for flag in flags)
    form = Form(cell, real, len(states), vectors.shape[1], inputs, (real,))
    settings = Settings(
        form,
        options.time_major,
        options.reverse,
        options.precision,
        implementation=options.implementation,
    )
    operands = Operands(gates, recurrent, vectors, schedule.lengths, states, flags)
    if projections:
        return recur_projected(settings, schedule, operands, jnp.stack(projections))
    (y,), states = recur(settings, operands)
    return y, states


def _layer(
    options: Options, schedule: Schedule, layer: tuple[Weights, ...], x: Array, states: list[Any]
) -> tuple[Array, list[Array]]:
    """x [*, I] and the states, [D, B, P or H] or None -> y [*, D*P or P] and the final states."""
    inputs = jnp.stack([w.input for w in layer], axis=1)  # one product for both directions
    native = options.implementation != "xla"
    gates = contract("ijk,kdw->ijdw", x, inputs, options.precision, native=native)
    recurrent = jnp.stack([w.recurrent for w in layer])
    vectors = _vectors(options.named, layer, accumulator(x.dtype))
    if schedule.fresh is not None:
        states = jax.tree.map(lambda state: jnp.where(schedule.fresh, 0, state), states)
    projections = [w.projection for w in layer if w.projection is not None]
    y, states = _recur(options, schedule, gates, recurrent, projections, vectors, states)
    if options.merge == "sum" and len(layer) == 2:
        return y.sum(axis=2), states
    return y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]), states


def _drop(y: Array, rate: float, key: Array) -> Array:
    sharding = jax.typeof(y).sharding
    placed = sharding if sharding.mesh.explicit_axes else None
    keep = jax.random.bernoulli(key, np.float32(1 - rate), y.shape, out_sharding=placed)
    return jnp.where(keep, y.astype(accumulator(y.dtype)) / (1 - rate), 0).astype(y.dtype)


def _shard_by_rows(
    options: Options, x: Array, state: Any, lengths: Any, resets: Any, params: Params
) -> Any:
    """In an Explicit mesh, splits the batch of every argument as x's is, and nothing else."""
    plane = (None, "rows") if options.time_major else ("rows", None)
    groups = (x, state, lengths, resets, params)
    leading = (plane, (None, "rows"), ("rows",), plane, ())
    axes = [
        (*labels, *[None] * (a.ndim - len(labels)))
        for group, labels in zip(groups, leading, strict=True)
        for a in jax.tree.leaves(group)
    ]
    arrays, structure = jax.tree.flatten(groups)
    return jax.tree.unflatten(structure, _sharding.align(arrays, axes))


@functools.partial(jax.jit, static_argnums=0)
def run_stack(
    options: Options, params: Params, x: Array, state: Any, lengths: Any, resets: Any, key: Any
) -> tuple[Array, tuple[Array, ...]]:
    """y and the parts of the final state, from checked arguments. `state` is its parts, or None."""
    options = options._replace(
        precision=_checks.precision(options.named.cell.name, options.precision)
    )
    batched = x.ndim == 3
    if not batched:
        options = options._replace(time_major=False)
        x, lengths, resets = jax.tree.map(lambda a: a[None], (x, lengths, resets))
        state = jax.tree.map(lambda a: a[:, None], state)
    real = options.dtype or jnp.result_type(x, *jax.tree.leaves(params))
    x, params = jax.tree.map(lambda a: a.astype(real), (x, params))
    x, state, lengths, resets, params = _shard_by_rows(options, x, state, lengths, resets, params)

    backwards = (options.reverse, True)[: len(params[0])]
    schedule = schedule_of(x, 0 if options.time_major else 1, backwards, lengths, resets)
    if lengths is not None:
        # The loop skips the padding, but in xᵀ·d_gates a NaN there would survive its zero factor.
        x = jnp.where(schedule.running()[..., None], x, 0)
    starts = [jnp.split(part.astype(accumulator(real)), len(params)) for part in state or ()]
    finals = []
    for i, layer in enumerate(params):
        if i and options.dropout:
            x = _drop(x, options.dropout, jax.random.fold_in(key, i))
        given = [part[i] for part in starts] or [None] * options.named.states
        x, ends = _layer(options, schedule, layer, x, given)
        finals.append(ends)

    final = tuple(jnp.concatenate(parts) for parts in zip(*finals, strict=True))
    if state is not None:
        final = tuple(new.astype(old.dtype) for new, old in zip(final, state, strict=True))
    return (x, final) if batched else (x[0], tuple(part[:, 0] for part in final))
