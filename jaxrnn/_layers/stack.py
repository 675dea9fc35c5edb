"""Everything around the time loop: input products, directions, projections, dropout, stacking."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn._cells import named as _cells
from jaxrnn._cells.cell import Form, Input, Kind, accumulator
from jaxrnn._core import checks as _checks
from jaxrnn._core import sharding as _sharding
from jaxrnn._layers.params import Params, Weights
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


class _Schedule(NamedTuple):
    """When each row runs and restarts; the same for every layer. `*` is B and T, in x's order."""

    time_axis: int
    steps: Any
    backwards: tuple[bool, ...]  # per direction
    lengths: Any  # int32 [B], or None
    restarts: Any  # bool [*, D], or None: zero the state after this direction takes this position
    fresh: Any  # bool [D, B, 1], or None: zero the state before the first step

    def positions(self) -> Array:
        return jnp.expand_dims(lax.iota(jnp.int32, self.steps), 1 - self.time_axis)

    def ends(self) -> Array:
        """Each row's length, to broadcast against [*]."""
        steps = jnp.asarray(self.steps).astype(jnp.int32)
        if self.lengths is None:
            return steps.reshape(1, 1)
        return jnp.expand_dims(jnp.minimum(self.lengths, steps), self.time_axis)

    def running(self) -> Array:
        return self.positions() < self.ends()


def _schedule(options: Options, x: Array, directions: int, lengths: Any, resets: Any) -> _Schedule:
    time = 0 if options.time_major else 1
    if lengths is not None:
        if np.iinfo(lengths.dtype).max > np.iinfo(np.int32).max:
            lengths = jnp.clip(lengths, 0, np.iinfo(np.int32).max)  # so that the cast cannot wrap
        lengths = lengths.astype(jnp.int32)
    schedule = _Schedule(
        time, x.shape[time], (options.reverse, True)[:directions], lengths, None, None
    )
    if resets is None:
        return schedule

    # A sequence that starts at t follows position t-1 going forwards, and t itself going back.
    starts = resets & schedule.running()
    ahead = lax.pad(starts, False, [(-1, 1, 0) if a == time else (0, 0, 0) for a in range(2)])
    at_first = schedule.positions() == 0
    first = (starts & at_first).any(time)
    backwards = schedule.backwards
    return schedule._replace(
        restarts=jnp.stack([starts & ~at_first if back else ahead for back in backwards], axis=-1),
        fresh=jnp.stack([first & (not back) for back in backwards])[..., None],
    )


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
    schedule: _Schedule,
    gates: Array,
    recurrent: Array,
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
    (y,), states = recur(
        settings, Operands(gates, recurrent, vectors, schedule.lengths, states, flags)
    )
    return y, states


def _recur_projected(
    options: Options,
    schedule: _Schedule,
    gates: Array,
    recurrent: Array,  # [D, P, G*H]
    projection: Array,  # [D, H, P]
    vectors: Array,
    states: list[Any],
) -> tuple[Array, list[Array]]:
    """A projected LSTM on the plain loop, which recurs on the output before its projection.

    h·R = (output·projection)·R, so the loop's matrix is projection·R. No output need project to
    h0, so the loop starts from zero, and h0·R joins the gates of each row's first step.
    """
    real, acc, (h0, c0) = gates.dtype, vectors.dtype, states
    product = functools.partial(jnp.einsum, precision=options.precision)
    if h0 is not None:
        positions, last = schedule.positions(), schedule.ends() - 1
        starts = [
            positions == (last if back else jnp.zeros_like(last)) for back in schedule.backwards
        ]
        first = jnp.stack(starts, axis=-1)
        # A state that no step reads must reach no gradient, even if it is NaN.
        read = (first & (last >= 0)[..., None]).any(schedule.time_axis).T[..., None]
        h_read = jnp.where(read, h0, 0).astype(real)
        start = product("dbp,dpw->dbw", h_read, recurrent, preferred_element_type=acc)
        start = jnp.expand_dims(start.swapaxes(0, 1), schedule.time_axis)
        gates = (gates.astype(acc) + jnp.where(first[..., None], start, 0)).astype(real)
    if isinstance(schedule.steps, int) and schedule.steps == 1:  # it would multiply only zeros
        joined = jnp.zeros((*projection.shape[:2], recurrent.shape[2]), real)
    else:
        joined = contract("dhp,dpw->dhw", projection, recurrent, lax.Precision.HIGHEST)
    y, (h, c) = _recur(options, schedule, gates, joined, vectors, [None, c0])
    y = contract("ijdh,dhp->ijdp", y, projection, options.precision)
    if schedule.lengths is not None:  # zeros already; this keeps out a NaN in dy's padding
        y = jnp.where(schedule.running()[..., None, None], y, 0)
    h = product("dbh,dhp->dbp", h, projection.astype(acc))
    if h0 is not None:
        h = jnp.where((schedule.ends() > 0).reshape(1, -1, 1), h, h0)
    return y, [h, c]


def _layer(
    options: Options, schedule: _Schedule, layer: tuple[Weights, ...], x: Array, states: list[Any]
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
    if projections:
        y, states = _recur_projected(
            options, schedule, gates, recurrent, jnp.stack(projections), vectors, states
        )
    else:
        y, states = _recur(options, schedule, gates, recurrent, vectors, states)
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

    schedule = _schedule(options, x, len(params[0]), lengths, resets)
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
