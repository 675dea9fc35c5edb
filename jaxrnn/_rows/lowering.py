"""Turns one scan into a call of its row kernel, and the plain operations around that."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays, Obstacle
from jaxrnn._core.primitive import count_bytes
from jaxrnn._core.sharding import mixing_freely
from jaxrnn._rows import axes, hoisting, operation, reading, spelling
from jaxrnn._rows.arrays import Scan


@dataclasses.dataclass(frozen=True)
class RowOptions:
    platform: str
    implementation: str | None
    source: str | None
    name: str = "scan"  # in `explain`
    outputs: int | None = None  # how many results are the user's, if the rest are for the gradient
    masks: tuple[int, ...] = ()  # the operands that are booleans, converted to floats


@mixing_freely
def lowered(eqn: JaxprEqn, options: RowOptions) -> ClosedJaxpr:
    """It has lost the user's custom rules. Raises an `Obstacle` if there is no kernel."""
    types = jaxprs.types_of(eqn.outvars)
    sizes = (n for aval in (*jaxprs.types_of(eqn.invars), *types) for n in aval.shape)
    if any(map(jax.export.is_symbolic_dim, sizes)):
        raise Obstacle("its shapes are symbolic")
    reserve = 0 if options.outputs is None else count_bytes(types[options.outputs :])
    reader = reading.ScanReader(options.platform)
    scan, first = reader.scan(eqn, options.masks), jaxprs.scan_counts(eqn)[0]

    def run(*operands: Array) -> list[Array]:
        given = [*operands[:first], *map(jnp.asarray, reader.literals.values()), *operands[first:]]
        return hoisting.with_less_inside(scan, given, functools.partial(_by_rows, options, reserve))

    def typed(*operands: Array) -> list[Array]:
        mesh, placed = jax.sharding.get_abstract_mesh(), run
        if mesh.explicit_axes:  # a step has no shardings, so XLA infers them
            shardings = [aval.sharding.update(mesh=mesh) for aval in types]
            placed = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
        return list(map(jaxprs.conform, placed(*operands), types))

    with jax.numpy_rank_promotion("allow"):
        return jax.make_jaxpr(typed)(*jaxprs.types_of(eqn.invars))


def _by_rows(options: RowOptions, reserve: int, scan: Scan, operands: Sequence[Array]) -> Arrays:
    if not scan.outputs:
        return []
    for value in (*scan.ports, *scan.outputs):
        if value.dtype not in spelling.TYPES:
            raise Obstacle(f"a row kernel cannot hold the type {value.dtype}")
        if 0 in value.shape:
            raise Obstacle("one of its arrays is empty")
    rows = axes.find_rows(scan)
    consts, carries, xs = (operands[part] for part in scan.apart(operands))

    def in_first_row(carry: Array, shares: Sequence[str]) -> Array:
        widths = [(0, rows.sizes[label] - 1, 0) for label in shares] + [(0, 0, 0)] * carry.ndim
        return lax.pad(carry[(None,) * len(shares)], jnp.zeros((), carry.dtype), widths)

    numbers = [lax.iota(axes.ROW_NUMBER, size) for size in rows.sizes.values()]
    carries = [
        in_first_row(a, own) if own else a for a, own in zip(carries, rows.shares, strict=False)
    ]
    given = [*numbers, *consts, *carries, *xs]
    operation.kernel_for(rows.row, options.platform, given)  # which meets any obstacle that is left
    settings = operation.RowSettings(
        rows.row, options.name, options.implementation, options.source, reserve
    )
    results = operation.row_scan(settings, *given)
    for k, shares in enumerate(rows.shares):
        if shares:
            first = int(k >= len(carries))
            results[k] = results[k].sum(range(first, first + len(shares))).astype(results[k].dtype)
    return results
