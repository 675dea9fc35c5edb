"""Whether a projected LSTM is faster with its two matrices joined, on the default device."""

from collections.abc import Callable

import jax
from jax import Array, lax

from jaxrnn._core import tuning
from jaxrnn._cost.estimate import estimate
from jaxrnn._cost.rates import Machine
from jaxrnn._dense import arrays, passes
from jaxrnn._dense.arrays import Operands, Recurrence
from jaxrnn._dense.products import contract

RecurrenceCall = tuple[Recurrence, Operands]


def joins(plain: RecurrenceCall, apart: RecurrenceCall) -> bool:
    """Compares the estimates of the two forward passes.

    `plain` is the loop of the cell without its projection, and `apart` that of two products a step.
    """
    machine, (settings, _) = Machine.default(), plain

    def joined(a: Operands, recurrent: Array, projection: Array) -> object:
        matrix = contract("dhp,dpw->dhw", projection, recurrent, lax.Precision.HIGHEST)
        if a.gates[0].shape[not settings.time_major] == 1:  # a single step needs no matrix
            matrix = lax.full_like(matrix, 0)
        (y, *_), states = passes.recur(settings, a._replace(recurrent=[matrix], states=[None] * 2))
        return contract("ijdh,dhp->ijdp", y, projection, settings.precision), states

    def nanoseconds(way: Callable[..., object], *shapes: object) -> float:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            work = estimate(jax.make_jaxpr(way)(*shapes), machine).work
        # This rate was fitted to small weights. On large ones it is several times their reading.
        return machine.nanoseconds({**work, "factor_byte": 0})

    of_plain, of_apart = (_typical(*call, machine) for call in (plain, apart))
    in_turn = nanoseconds(lambda a: passes.recur(apart[0], a), of_apart)
    return nanoseconds(joined, of_plain, *of_apart.recurrent) < in_turn


def _typical(settings: Recurrence, a: Operands, machine: Machine) -> Operands:
    """The operands' shapes, with a typical size in place of each symbolic one.

    On a GPU that goes for a single row too, which a `vmap` may yet make many.
    """

    def shape(layout: str, array: Array | None) -> jax.ShapeDtypeStruct | None:
        if array is None:
            return None
        pairs = zip(settings.letters(layout)[1:], array.shape, strict=True)
        known = [isinstance(n, int) and (machine.is_cpu or (c, n) != ("b", 1)) for c, n in pairs]
        sizes = [n if k else tuning.TYPICAL_SIZE for n, k in zip(array.shape, known, strict=True)]
        return jax.ShapeDtypeStruct(sizes, array.dtype)

    typical: Operands = jax.tree.map(shape, arrays.forward_layouts(settings.cell)[0], a)
    return typical
