"""A choice between ways to compute the same results, made again when `vmap` or `grad` arrives.

The chosen way is traced as ordinary equations, so every transformation treats it as if there had
been no choice. Its results then pass through `reconsider`, an identity that also sees the operands.
That primitive's rules ask for the choice again, for the mapped or differentiated computation. If
the answer is the same they pass the results on. If not, they compute them anew from the operands,
and the first way becomes dead code, which JAX drops.

Example: `vmap(f)` of a loop that `f` runs whole may run it in chunks, since 256 copies do not fit.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxrnn._core import delegating, jaxprs
from jaxrnn._core.delegating import is_zero
from jaxrnn._core.jaxprs import Arrays, AxisData, Dims, known_size
from jaxrnn._core.two_ways import zeros

Function = Callable[..., Arrays]  # from the operands to the results, all flat


class _Mapped(NamedTuple):
    """One `vmap`. Operands and results are known by their numbers before any were dropped."""

    axis: AxisData
    dims: dict[int, int | None]  # of the operands
    result_dims: dict[int, int | None]  # 0 where one is missing

    def of(self, function: Function, use: "Use", size: int) -> Function:
        dims = [self.result_dims.get(i, 0) for i in use.results]

        def mapped(*operands: Array) -> Arrays:
            results = jax.vmap(
                function,
                tuple(self.dims[i] for i in use.operands),
                [dim or 0 for dim in dims] if self.result_dims else 0,
                axis_name=self.axis.name,
                axis_size=size,
                spmd_axis_name=self.axis.spmd_name,
            )(*operands)
            # Another way may have mapped a result that is the same for all copies.
            return [a[0] if None in dims[k : k + 1] else a for k, a in enumerate(results)]

        return mapped


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """How the program uses a computation: which parts of it, and under which transformations."""

    types: Sequence[ShapedArray]  # of all its operands, before any `vmap`
    operands: Sequence[int]  # the numbers of those that are still needed
    results: Sequence[int]  # likewise
    avals: Sequence[ShapedArray]  # of the needed operands, outside every `vmap`
    maps: tuple[_Mapped, ...] = ()  # the innermost first
    with_tangents: tuple[int, ...] | None = None  # which operands have one; None if none has
    outer_maps: tuple[_Mapped, ...] = ()  # around the derivative

    @property
    def key(self) -> Hashable:
        """Equal for uses that must get the same answer."""
        maps = [[(m.dims, m.axis.size) for m in some] for some in (self.maps, self.outer_maps)]
        return repr((self.results, maps, self.with_tangents))

    @property
    def copies(self) -> int:
        return math.prod(known_size(m.axis.size) for m in (*self.maps, *self.outer_maps))

    @property
    def known_avals(self) -> list[ShapedArray]:
        return [aval.update(shape=tuple(map(known_size, aval.shape))) for aval in self.avals]

    def without_derivative(self) -> "Use":
        maps = self.maps + self.outer_maps
        return dataclasses.replace(self, maps=maps, with_tangents=None, outer_maps=())

    def trace(self, function: Function) -> ClosedJaxpr:
        """The function as it is used. With a derivative, that is both passes of a gradient."""
        function = self.mapped(function, known_size)
        if self.with_tangents is not None:
            places = [k for k, i in enumerate(self.operands) if i in self.with_tangents]
            function = functools.partial(_with_gradient, function, places)
        for mapped in self.outer_maps:
            function = mapped.of(function, self, known_size(mapped.axis.size))
        return jax.make_jaxpr(function)(*self.known_avals)

    def mapped(self, function: Function, size: Callable[[int], int] = lambda n: n) -> Function:
        """From the needed operands to the needed results, under the `vmap`s of `maps`."""

        def pruned(*arrays: Array) -> Arrays:
            given = dict(zip(self.operands, arrays, strict=True))
            operands = (given[i] if i in given else zeros(t) for i, t in enumerate(self.types))
            results = function(*operands)
            return [results[i] for i in self.results]

        run: Function = pruned
        for mapped in self.maps:
            run = mapped.of(run, self, size(mapped.axis.size))
        return run


def _with_gradient(function: Function, places: Sequence[int], *operands: Array) -> Arrays:
    def floats(varied: dict[int, Array]) -> list[Array]:
        results = function(*jaxprs.replaced(operands, varied))
        return [result for result in results if jaxprs.is_inexact(result)]

    results, pull_back = jax.vjp(floats, {k: operands[k] for k in places})
    return jax.tree.leaves((results, pull_back(results)))


class Ways(Protocol):
    """Ways to compute the same results, of the same types."""

    @property
    def plain(self) -> ClosedJaxpr:
        """One of them, which says which operands each result needs."""

    def choose(self, use: Use) -> Function:
        """The best one for this use. Equal choices must compare equal."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Decision:
    """The parameter of `reconsider`: the way that was chosen, and for which use."""

    ways: Ways
    use: Use
    chosen: Function

    def __repr__(self) -> str:
        return "choice"

    def bind(self, operands: Arrays, results: Arrays) -> Arrays:
        return _reconsider.bind(*operands, *results, choice=self)


def best_way(ways: Ways, *operands: Array) -> Arrays:
    """The results by the way that `ways` chooses. It must be called while tracing to a jaxpr."""
    types = ways.plain.in_avals
    use = Use(types, range(len(types)), range(len(ways.plain.out_avals)), types)
    chosen = ways.choose(use)
    return _Decision(ways, use, chosen).bind(operands, chosen(*operands))


def _shared_results(
    function: Function, axis: AxisData, avals: Sequence[ShapedArray], dims: Dims
) -> list[int]:
    """The numbers of the results that this `vmap` leaves unmapped."""
    found: list[int | None] = []

    def trace(*operands: Array) -> None:
        found.extend(delegating.vmap(function, axis, operands, dims)[1])

    jax.make_jaxpr(trace)(*avals)
    return [k for k, dim in enumerate(found) if dim is None]


def _batch(axis: AxisData, flat: Arrays, dims: Dims, *, choice: _Decision) -> tuple[Arrays, Dims]:
    use, count = choice.use, len(choice.use.operands)
    operands, results, result_dims = flat[:count], list(flat[count:]), list(dims[count:])
    if axis.size == 0:
        return results, dims[count:]
    if any(dim is not None for dim in dims):
        avals = list(map(jax.typeof, operands))
        # A kernel maps all of its results together, even one that no mapped operand reaches.
        plain = use.mapped(jaxpr_as_fun(choice.ways.plain))
        for k in _shared_results(plain, axis, avals, dims[:count]):
            if (dim := result_dims[k]) is not None:
                results[k], result_dims[k] = lax.index_in_dim(results[k], 0, dim, False), None
        mapped = _Mapped(
            axis,
            dict(zip(use.operands, dims, strict=False)),
            dict(zip(use.results, result_dims, strict=True)),
        )
        use = dataclasses.replace(use, avals=avals, maps=(*use.maps, mapped))
        if (chosen := choice.ways.choose(use)) != choice.chosen:
            results = list(use.mapped(chosen)(*operands))
        choice = _Decision(choice.ways, use, chosen)
    return choice.bind(operands, results), tuple(result_dims)


def _jvp(flat: Arrays, tangents: Arrays, *, choice: _Decision) -> tuple[Arrays, Arrays]:
    """The choice is final after this, since the two passes of a gradient must agree on it."""
    use, count = choice.use, len(choice.use.operands)
    operands, results, old = flat[:count], flat[count:], tangents[count:]
    nonzero = [k for k in range(count) if not is_zero(tangents[k])]
    if not nonzero or all(map(is_zero, old)):
        return results, old
    outside = _OuterMaps(use.operands, use.avals)
    _look_outside.bind(*operands, outside=outside)
    differentiated = dataclasses.replace(
        use,
        avals=outside.avals,
        with_tangents=tuple(use.operands[k] for k in nonzero),
        outer_maps=tuple(outside.maps),
    )
    if (chosen := choice.ways.choose(differentiated)) == choice.chosen:
        return results, old
    results, new = delegating.jvp(use.mapped(chosen), operands, tangents[:count])
    return results, [was if is_zero(was) else now for was, now in zip(old, new, strict=True)]


def _transpose(cotangents: Arrays, *flat: object, choice: _Decision) -> Arrays:
    count = len(choice.use.operands)
    pairs = zip(flat[count:], cotangents, strict=True)
    return [None] * count + [c if ad.is_undefined_primal(a) else None for a, c in pairs]


def _drop_unused(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn]:
    """Keeps only the operands that the used results need, as the way's own equations would."""
    choice: _Decision = eqn.params["choice"]
    use, plain = choice.use, choice.ways.plain.jaxpr
    results = list(itertools.compress(use.results, used))
    _, needed = partial_eval.dce_jaxpr(plain, [i in results for i in range(len(plain.outvars))])
    kept = [bool(needed[i]) for i in use.operands]
    if not all(kept + used):
        operands = list(itertools.compress(use.operands, kept))
        avals = list(itertools.compress(use.avals, kept))
        use = dataclasses.replace(use, operands=operands, results=results, avals=avals)
        eqn = eqn.replace(
            invars=list(itertools.compress(eqn.invars, kept + used)),
            outvars=list(itertools.compress(eqn.outvars, used)),
            params={"choice": dataclasses.replace(choice, use=use)},
        )
    return kept + used, eqn


def _results(*flat: object, choice: _Decision) -> Arrays:
    return flat[len(choice.use.operands) :]


_reconsider = Primitive("reconsider")
_reconsider.multiple_results = True
_reconsider.def_impl(_results)
_reconsider.def_abstract_eval(_results)
mlir.register_lowering(_reconsider, lambda _, *flat, choice: _results(*flat, choice=choice))
batching.fancy_primitive_batchers[_reconsider] = _batch
ad.primitive_jvps[_reconsider] = _jvp
ad.primitive_transposes[_reconsider] = _transpose
jaxprs.on_unused_results(_reconsider, _drop_unused)


@dataclasses.dataclass(eq=False, repr=False)
class _OuterMaps:
    """The `vmap`s around a derivative, which reach its operands only after the choice is final.

    `look_outside` has no results. Bound to the operands, it passes through the rule of each
    transformation that is under way, and each `vmap` adds itself here.
    """

    operands: Sequence[int]
    avals: Sequence[ShapedArray]
    maps: list[_Mapped] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        return "outside"


def _note_vmap(axis: AxisData, flat: Arrays, dims: Dims, *, outside: _OuterMaps) -> Arrays:
    if axis.size != 0 and any(dim is not None for dim in dims):
        outside.maps.append(_Mapped(axis, dict(zip(outside.operands, dims, strict=True)), {}))
        outside.avals = list(map(jax.typeof, flat))
    if axis.size != 0:
        _look_outside.bind(*flat, outside=outside)
    return [], []


_look_outside = Primitive("look_outside")
_look_outside.multiple_results = True
_look_outside.def_impl(lambda *_, outside: [])
_look_outside.def_abstract_eval(lambda *_, outside: [])
mlir.register_lowering(_look_outside, lambda *_, outside: [])
batching.fancy_primitive_batchers[_look_outside] = _note_vmap
ad.primitive_jvps[_look_outside] = lambda flat, _, **kw: (_look_outside.bind(*flat, **kw), [])
