"""The time of the scan that XLA would run in the place of a dense time loop's kernel.

The native planner estimates only its kernels. A pass goes to XLA where this time is the shorter.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrnn._core import tuning
from jaxrnn._cost.estimate import estimate
from jaxrnn._cost.rates import Machine
from jaxrnn._dense import arrays, passes
from jaxrnn._dense.arrays import Operands, Recurrence

_STEPS = 100  # at which the scan is estimated. Its time is taken as proportional to its length.


@functools.lru_cache(maxsize=64)
def microseconds(
    settings: Recurrence, sizes: tuple[int, int, int, int], ragged: bool, machine: Machine
) -> float:
    """The estimate for either pass, at these counts of groups, rows, steps and units.

    The backward pass counts as much as the forward pass that saves its residuals, whose products
    and sequences are as large. Its own jaxpr would be overrated several times: XLA makes one kernel
    of its many results, and `fusion` makes a kernel of each.
    """
    settings = settings.replace(set_axes=1, row_axes=1, time_major=True)
    groups, rows, steps, hidden = sizes
    operands = _operands(settings, (groups, rows, _STEPS, hidden), ragged)
    # The scan that backs up a fused loop is priced as that loop is.
    rates = {} if settings.caution.backup_unroll else dict(tuning.LAYER_RATES)
    if settings.exact or settings.cell.real == jnp.float64:
        rates.pop("multiply_add", None)
    machine = dataclasses.replace(machine, own_rates=tuple(rates.items()))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        scan = jax.make_jaxpr(functools.partial(passes.forward.reference, settings))
        step = estimate(scan(*arrays.flat(operands)), machine).nanoseconds / _STEPS
    return step / 1e3 * steps


def _operands(
    settings: Recurrence, sizes: tuple[int, int, int, int], ragged: bool
) -> Operands[jax.ShapeDtypeStruct]:
    """The types of the forward pass's operands, with a weight set for each group."""
    cell, hidden = settings.cell, sizes[-1]
    size = dict(zip("vbth", sizes, strict=True), d=1, k=cell.vectors)
    for number, (gates, depth, width) in enumerate(cell.products):
        lengths = gates * hidden, depth or hidden, gates * (width or hidden)
        size.update(zip(arrays.letters_of(number), lengths, strict=True))

    def typed(layout: str | None, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        assert layout is not None
        return jax.ShapeDtypeStruct([size[c] for c in settings.letters(layout)], dtype)

    layouts, _ = arrays.forward_layouts(cell)
    return Operands(
        gates=[typed(layout, cell.real) for layout in layouts.gates],
        recurrent=[typed(layout, cell.real) for layout in layouts.recurrent],
        vectors=typed(layouts.vectors, cell.acc) if cell.vectors else None,
        lengths=typed(layouts.lengths, jnp.int32) if ragged else None,
        states=[typed(layout, cell.acc) for layout in layouts.states],
        inputs=[typed(kind.value, dtype) for kind, dtype in cell.inputs],
    )
