"""Turns one scan into a call of its row kernel, and the plain operations around that."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays, Obstacle
from jaxrnn._core.primitive import count_bytes
from jaxrnn._core.sharding import mixing_freely
from jaxrnn._rows import axes, hoisting, keys, matrices, operation, reading, spelling, tiles
from jaxrnn._rows.arrays import Scan


@dataclasses.dataclass(frozen=True)
class RowOptions:
    platform: str
    implementation: str | None
    source: str | None
    name: str = "scan"  # in `explain`
    outputs: int | None = None  # how many results are the user's, if the rest are for the gradient
    masks: tuple[int, ...] = ()  # the operands that are booleans, converted to floats
    is_tiled: bool = False  # the state is a matrix, as `matrices` has prepared it


@mixing_freely
def lowered(eqn: JaxprEqn, options: RowOptions) -> ClosedJaxpr:
    """It has lost the user's custom rules. Raises an `Obstacle` if there is no kernel."""
    if options.is_tiled and not matrices.has_inner_scan(eqn):
        body = jaxpr_as_fun(eqn.params["jaxpr"])

        def in_chunks(*operands: Array) -> Arrays:
            chunks = functools.partial(matrices.in_chunks, eqn, body)
            return _with_scans_lowered(chunks, dataclasses.replace(options, masks=()), operands)

        return jax.make_jaxpr(in_chunks)(*jaxprs.types_of(eqn.invars))
    types = jaxprs.types_of(eqn.outvars)
    sizes = (n for aval in (*jaxprs.types_of(eqn.invars), *types) for n in aval.shape)
    if any(map(jax.export.is_symbolic_dim, sizes)):
        raise Obstacle("its shapes are symbolic")
    reserve = 0 if options.outputs is None else count_bytes(types[options.outputs :])
    reader = reading.ScanReader(options.platform)
    scan, first = reader.scan(eqn, options.masks), jaxprs.scan_counts(eqn)[0]

    by_rows = functools.partial(_by_rows, options, reserve)
    hoisted = functools.partial(hoisting.with_less_inside, run=by_rows)

    def run(*operands: Array) -> Sequence[Array]:
        given = [*operands[:first], *map(jnp.asarray, reader.literals.values()), *operands[first:]]
        return keys.with_keys_ahead(scan, given, functools.partial(_of_keys, options), hoisted)

    def typed(*operands: Array) -> list[Array]:
        mesh, placed = jax.sharding.get_abstract_mesh(), run
        if mesh.explicit_axes:  # a step has no shardings, so XLA infers them
            shardings = [aval.sharding.update(mesh=mesh) for aval in types]
            placed = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
        return list(map(jaxprs.conform, placed(*operands), types))

    with jax.numpy_rank_promotion("allow"):
        return jax.make_jaxpr(typed)(*jaxprs.types_of(eqn.invars))


def _of_keys(options: RowOptions, scan: Scan, operands: Sequence[Array]) -> Arrays:
    own = RowOptions(
        options.platform, options.implementation, options.source, f"keys({options.name})"
    )

    return _with_scans_lowered(scan, own, operands)


def _with_scans_lowered(
    function: Callable[..., Arrays], options: RowOptions, operands: Arrays
) -> Arrays:
    def apply(eqn: JaxprEqn, operands: Arrays, used: Sequence[bool]) -> Arrays:
        if eqn.primitive.name != "scan":
            return jaxprs.bind(eqn, operands)
        return list(jaxpr_as_fun(lowered(eqn, options))(*operands))

    return jaxprs.evaluate(jax.make_jaxpr(function)(*operands), operands, apply)


def _by_rows(options: RowOptions, reserve: int, scan: Scan, operands: Sequence[Array]) -> Arrays:
    if not scan.outputs:
        return []
    for value in (*scan.ports, *scan.outputs):
        if value.dtype not in spelling.TYPES:
            raise Obstacle(f"a row kernel cannot hold the type {value.dtype}")
        if 0 in value.shape:
            raise Obstacle("one of its arrays is empty")
    if options.is_tiled:
        rows = tiles.find_rows(scan, operation.multiprocessors(options.platform))
    else:
        rows = axes.find_rows(scan)
    consts, carries, xs = (operands[part] for part in scan.apart(operands))

    def in_first_row(carry: Array, shares: Sequence[str]) -> Array:
        widths = [(0, rows.sizes[label] - 1, 0) for label in shares] + [(0, 0, 0)] * carry.ndim
        return lax.pad(carry[(None,) * len(shares)], jnp.zeros((), carry.dtype), widths)

    numbers = [lax.iota(axes.ROW_NUMBER, size) for size in rows.sizes.values()]
    carries = [
        in_first_row(a, own) if own else a for a, own in zip(carries, rows.shares, strict=False)
    ]
    pairs = zip([*numbers, *consts, *carries, *xs], rows.row.operands, strict=True)
    given = [jnp.reshape(array, rows.row.shape(layout, rows.sizes)) for array, layout in pairs]
    operation.check(rows.row, given)
    settings = operation.RowSettings(
        rows.row, options.name, options.implementation, options.source, reserve
    )
    results = operation.row_scan(settings, *given)
    for k, shares in enumerate(rows.shares):
        first = int(k >= len(carries))
        if shares:
            results[k] = results[k].sum(range(first, first + len(shares))).astype(results[k].dtype)
        results[k] = results[k].reshape((scan.length,) * first + scan.outputs[k].shape)
    return results
