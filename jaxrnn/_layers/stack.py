"""Everything around the time loop: input products, directions, projections, dropout, stacking."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn._cells import named as _cells
from jaxrnn._core import checks as _checks
from jaxrnn._core import sharding as _sharding
from jaxrnn._layers.params import Params, Weights
from jaxrnn._recurrence.passes import Settings, recur
from jaxrnn._recurrence.products import contract
from jaxrnn._recurrence.reference import accumulator


class Options(NamedTuple):
    """The static arguments of a call, checked."""

    cell: _cells.Cell
    time_major: bool
    reverse: bool
    merge: str
    dropout: float
    clip: float
    dtype: Any
    precision: Any
    implementation: str | None


class _Schedule(NamedTuple):
    """When each row runs and restarts; the same for every layer. `*` is B and T, in x's order."""

    time_axis: int
    steps: Any
    backwards: tuple[bool, ...]  # per direction
    lengths: Any  # int32 [B], or None
    resets: Any  # bool [*, D], or None: zero the state before this direction takes this position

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
    schedule = _Schedule(time, x.shape[time], (options.reverse, True)[:directions], lengths, None)
    if resets is None:
        return schedule

    def seen_from(backwards: bool) -> Array:
        if not backwards:
            return resets
        # Going back, position t-1 follows the start of a sequence at t, if the row has a step t.
        within = resets & schedule.running()
        return lax.pad(within, False, [(-1, 1, 0) if a == time else (0, 0, 0) for a in range(2)])

    return schedule._replace(resets=jnp.stack(list(map(seen_from, schedule.backwards)), axis=-1))


def _vectors(cell: _cells.Cell, weights: Weights, acc: Any) -> Array:
    hidden = weights.recurrent.shape[1] // cell.gates

    def rows(a: Array | None, count: int) -> Array:
        return (
            jnp.zeros((count, hidden), acc) if a is None else a.astype(acc).reshape(count, hidden)
        )

    bias, recurrent_bias = (rows(a, cell.gates) for a in (weights.bias, weights.recurrent_bias))
    return cell.pack(bias, recurrent_bias, rows(weights.peephole, 3))


def _recur_projected(
    settings: Settings,
    schedule: _Schedule,
    gates: Array,
    recurrent: Array,  # [D, P, G*H]
    projection: Array,  # [D, H, P]
    vectors: Array,
    h0: Any,
    c0: Any,
) -> tuple[Array, Array, Array]:
    """A projected LSTM on the plain loop, which recurs on the output before its projection.

    h·R = (output·projection)·R, so the loop's matrix is projection·R. No output need project to
    h0, so the loop starts from zero, and h0·R joins the gates of each row's first step.
    """
    real, acc = gates.dtype, vectors.dtype
    product = functools.partial(jnp.einsum, precision=settings.precision)
    if h0 is not None:
        positions, last = schedule.positions(), schedule.ends() - 1
        starts = [
            positions == (last if back else jnp.zeros_like(last)) for back in schedule.backwards
        ]
        first = jnp.stack(starts, axis=-1)
        if schedule.resets is not None:
            first &= ~schedule.resets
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
    y, h, c = recur(settings, gates, joined, vectors, None, c0, schedule.lengths, schedule.resets)
    y = contract("ijdh,dhp->ijdp", y, projection, settings.precision)
    if schedule.lengths is not None:  # zeros already; this keeps out a NaN in dy's padding
        y = jnp.where(schedule.running()[..., None, None], y, 0)
    h = product("dbh,dhp->dbp", h, projection.astype(acc))
    if h0 is not None:
        h = jnp.where((schedule.ends() > 0).reshape(1, -1, 1), h, h0)
    return y, h, c


def _layer(
    options: Options, schedule: _Schedule, layer: tuple[Weights, ...], x: Array, h0: Any, c0: Any
) -> tuple[Array, Array, Any]:
    """x [*, I], h0 [D, B, P], c0 [D, B, H] -> y [*, D*P or P], h, c."""
    cell, acc = options.cell, accumulator(x.dtype)
    if options.clip != math.inf or any(w.peephole is not None for w in layer):
        cell = _cells.PEEPHOLE_LSTM
    settings = Settings(
        cell,
        options.time_major,
        options.reverse,
        options.clip,
        options.precision,
        options.implementation,
    )
    inputs = jnp.stack([w.input for w in layer], axis=1)  # one product for both directions
    native = options.implementation != "xla"
    gates = contract("ijk,kdw->ijdw", x, inputs, options.precision, native=native)
    recurrent = jnp.stack([w.recurrent for w in layer])
    vectors = jnp.stack([_vectors(cell, w, acc) for w in layer])
    projections = [w.projection for w in layer if w.projection is not None]
    if projections:
        y, h, c = _recur_projected(
            settings, schedule, gates, recurrent, jnp.stack(projections), vectors, h0, c0
        )
    else:
        y, h, c = recur(
            settings, gates, recurrent, vectors, h0, c0, schedule.lengths, schedule.resets
        )
    if options.merge == "sum" and len(layer) == 2:
        return y.sum(axis=2), h, c
    return y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]), h, c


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
    options = options._replace(precision=_checks.precision(options.cell.layer, options.precision))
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
        h0, c0 = (*(part[i] for part in starts), None, None)[:2]
        x, h, c = _layer(options, schedule, layer, x, h0, c0)
        finals.append((h,) if c is None else (h, c))

    final = tuple(jnp.concatenate(parts) for parts in zip(*finals, strict=True))
    if state is not None:
        final = tuple(new.astype(old.dtype) for new, old in zip(final, state, strict=True))
    return (x, final) if batched else (x[0], tuple(part[:, 0] for part in final))
