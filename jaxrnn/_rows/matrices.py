"""Prepares a scan whose state is a matrix, much larger than a step's inputs and outputs.

Example: `s = sigmoid(g)[:, None] * s + outer(k, v)`, with the output `tanh(q @ s)`.

A block of threads holds such a matrix in tiles, so many threads read each element of a vector. Work
on vectors would be repeated by all of them. `with_only_matrices` therefore gives XLA the `sigmoid`
before the loop and the `tanh` after it, along with any projections and norms in the step.

`in_chunks` makes the loop a scan over chunks of a few steps. A kernel loads the inputs of a whole
chunk at once. The gradient saves only the state at the start of each chunk, and computes the
chunk's other states again.

Both work on JAX's own equations, so JAX can differentiate what they give.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays
from jaxrnn._rows.reading import can_move

_CHUNKS = (8, 7, 6, 10, 9, 5)  # steps, best first. One that divides the loop leaves no remainder.
_LEAST_STATE = 128  # numbers
_MOVES = {"broadcast_in_dim", "copy", "reshape", "slice", "squeeze", "transpose"}
# Each costs a thread one instruction at the most, which is less than a pass over memory.
_LIGHT = {
    "add", "and", "broadcast_in_dim", "copy", "eq", "iota", "mul", "ne", "neg", "not", "or",
    "pvary", "select_n", "squeeze", "stop_gradient", "sub", "transpose",
}  # fmt: skip


def _size(variable: Var | Literal) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _variables(atoms: Iterable[Var | Literal]) -> set[Var]:
    return {atom for atom in atoms if isinstance(atom, Var)}


def _state(scan: JaxprEqn) -> int:
    """The numbers in its largest carry."""
    carries = scan.outvars[: jaxprs.scan_counts(scan)[1]]
    return max((_size(v) for v in carries if jaxprs.is_inexact(v.aval)), default=0)


def has_inner_scan(scan: JaxprEqn) -> bool:
    return sum(eqn.primitive.name == "scan" for eqn in jaxprs.nested(scan)) > 1


def may_have_matrix_state(scan: JaxprEqn) -> bool:
    """By the sizes alone. `tiles` looks at the flow of data."""
    sizes = (n for v in (*scan.invars, *scan.outvars) for n in getattr(v.aval, "shape", ()))
    if any(map(jax.export.is_symbolic_dim, sizes)) or has_inner_scan(scan):
        return False
    xs, count = jaxprs.scan_parts(scan, scan.invars)[2], jaxprs.scan_counts(scan)[1]
    largest = max(map(_size, (*xs, *scan.outvars[count:])), default=0)
    return _state(scan) >= _LEAST_STATE and 0 < 2 * largest <= _state(scan) * scan.params["length"]


def _flat(body: ClosedJaxpr) -> ClosedJaxpr:
    """With its calls written out, and with the casts that a product of two float types implies."""

    def apply(eqn: JaxprEqn, operands: Arrays, used: Sequence[bool]) -> Arrays:
        if eqn.primitive.name in jaxprs.CALLS:
            inner = eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]
            return jaxprs.evaluate(inner, operands, apply)
        types = jaxprs.types_of([*eqn.invars, *eqn.outvars])
        if eqn.primitive.name == "dot_general" and all(map(jaxprs.is_float, types)):
            wide = types[-1].dtype
            if wide.itemsize == max(aval.dtype.itemsize for aval in types[:2]) > 2:
                operands = [lax.convert_element_type(a, wide) for a in operands]
        return jaxprs.bind(eqn, operands)

    avals = jaxprs.types_of(jaxprs.opened(body)[0].invars)
    return jax.make_jaxpr(lambda *operands: jaxprs.evaluate(body, operands, apply))(*avals)


def _is_light(eqn: JaxprEqn) -> bool:
    types = jaxprs.types_of([*eqn.invars, *eqn.outvars])
    if eqn.primitive.name == "convert_element_type":  # whose gradient would round a partial sum
        return not all(map(jaxprs.is_float, types)) or types[0].dtype == types[1].dtype
    if eqn.primitive.name == "reshape":
        return len({tuple(n for n in aval.shape if n != 1) for aval in types}) == 1
    return eqn.primitive.name in _LIGHT


class _FlatBody:
    """Which of a step's equations run before the loop, and which after it."""

    def __init__(self, scan: JaxprEqn) -> None:
        self.jaxpr, literals = jaxprs.opened(_flat(scan.params["jaxpr"]))
        self.literals = dict(zip(self.jaxpr.constvars, literals, strict=True))
        self.consts, self.carries, self.xs = jaxprs.scan_parts(scan, self.jaxpr.invars)
        self.nexts = self.jaxpr.outvars[: len(self.carries)]
        self.ys = self.jaxpr.outvars[len(self.carries) :]
        self.varying = self._dependents([*self.carries, *self.xs])
        self.large = {v for v in self.varying if 2 * _size(v) > _state(scan)}
        fixed = (eqn for eqn in self.jaxpr.eqns if not all(map(can_move, jaxprs.nested(eqn))))
        self.large.update(v for eqn in fixed for v in eqn.outvars)
        self.inside = self._dependents([*self.carries, *self.large])

    def _dependents(self, sources: Iterable[Var]) -> set[Var]:
        found = set(sources)
        for eqn in self.jaxpr.eqns:
            found.update(eqn.outvars if found & _variables(eqn.invars) else ())
        return found

    def _needed(self, wanted: Iterable[Var | Literal], known: Iterable[Var] = ()) -> list[JaxprEqn]:
        given, eqns = set(known), []
        missing = _variables(wanted) - given
        for eqn in reversed(self.jaxpr.eqns):
            if missing.intersection(eqn.outvars):
                eqns.append(eqn)
                missing |= _variables(eqn.invars) - given
        return eqns[::-1]

    def compute(self, wanted: Sequence[Var | Literal], known: Mapping[Var, Array]) -> list[Array]:
        known = {**self.literals, **known}

        def read(atoms: Iterable[Var | Literal]) -> list[Array]:
            return [a.val if isinstance(a, Literal) else known[a] for a in atoms]

        for eqn in self._needed(wanted, known):
            with jaxprs.context_of(eqn):
                known.update(zip(eqn.outvars, jaxprs.bind(eqn, read(eqn.invars)), strict=True))
        return read(wanted)

    def _rewritten_with_readers(self) -> set[Var]:
        """What `simplifying` must see beside its reader: a mask, or `exp(a)` times `exp(b)`."""
        masks, powers, found = set[Var](), set[Var](), set[Var]()
        for eqn in self.jaxpr.eqns:
            name, read = eqn.primitive.name, _variables(eqn.invars)
            if name in (*_MOVES, "convert_element_type") and (
                read & masks or eqn.invars[0].aval.dtype == bool  # type: ignore[attr-defined]
            ):
                masks.update(v for v in eqn.outvars if jaxprs.is_float(v.aval))
            powers.update(eqn.outvars if name == "exp" else ())
            if name == "pow" or (name in ("div", "mul") and powers.issuperset(read)):
                found |= read & powers
        return masks | found

    def early(self) -> list[Var]:
        """The results of costly work on vectors that does not depend on the state."""
        kept = self.inside | self._rewritten_with_readers()
        costly = (eqn for eqn in self.jaxpr.eqns if not _is_light(eqn))
        return [v for eqn in costly for v in eqn.outvars if v not in kept]

    def written(self) -> list[Var | Literal]:
        """The vectors from which XLA makes the outputs, or the outputs if that is little work."""
        on_matrices = (e for e in self.jaxpr.eqns if self.large & _variables(e.invars))
        core = self._needed(
            [*self.nexts, *self.large, *(v for e in on_matrices for v in e.outvars)]
        )
        made = {*self.carries, *(v for eqn in core for v in eqn.outvars)}
        late = self._needed(self.ys, made)
        if all(_is_light(eqn) for eqn in late if self.inside.intersection(eqn.outvars)):
            return list(self.ys)
        read = [*(v for eqn in late for v in eqn.invars), *self.ys]
        return list(dict.fromkeys(v for v in read if _variables([v]) & made & self.inside))


def with_only_matrices(
    scan: JaxprEqn, operands: Arrays, run: Callable[[ClosedJaxpr, Arrays], Arrays]
) -> Arrays:
    """The scan's results. `run` gets a jaxpr with a smaller scan, and its operands."""
    body, length = _FlatBody(scan), scan.params["length"]
    consts, first, xs = jaxprs.scan_parts(scan, operands)
    fixed, sequences = (
        dict(zip(body.consts, consts, strict=True)),
        dict(zip(body.xs, xs, strict=True)),
    )

    def at_every_step(wanted: Sequence[Var | Literal]) -> list[Array]:
        step = jax.vmap(
            lambda xs: body.compute(wanted, fixed | dict(zip(sequences, xs, strict=True))),
            axis_size=length,
        )
        return step(list(sequences.values()))

    once, early = ([v for v in body.early() if (v in body.varying) == b] for b in (False, True))
    fixed |= zip(once, body.compute(once, fixed), strict=True)
    sequences |= zip(early, at_every_step(early), strict=True)
    written = body.written()

    def loop(consts: list[Array], first: list[Array], xs: list[Array]) -> Arrays:
        def step(carries: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            ports = zip([*fixed, *body.carries, *sequences], [*consts, *carries, *xs], strict=True)
            results = body.compute([*body.nexts, *written], dict(ports))
            return results[: len(carries)], results[len(carries) :]

        return lax.scan(step, first, xs, length, scan.params["reverse"])

    given = list(fixed.values()), first, list(sequences.values())
    results = run(jax.make_jaxpr(loop)(*given), jax.tree.leaves(given))
    if written == body.ys:
        return results
    sequences |= zip(written, results[len(first) :], strict=True)  # type: ignore[arg-type]
    return [*results[: len(first)], *at_every_step(body.ys)]


def in_chunks(scan: JaxprEqn, body: Callable[..., Arrays], *operands: Array) -> Arrays:
    """The scan with that body, as a scan over whole chunks, and one over any shorter chunk."""
    length, reverse = scan.params["length"], scan.params["reverse"]
    consts, first, xs = jaxprs.scan_parts(scan, operands)

    def step(carries: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        results = body(*consts, *carries, *xs)
        return list(results[: len(carries)]), list(results[len(carries) :])

    size = next((n for n in _CHUNKS if length % n == 0), _CHUNKS[0])
    whole = length // size * size
    spans = [(a, b, min(size, b - a)) for a, b in ((0, whole), (whole, length)) if a < b]
    carries, parts = first, {}
    for start, end, steps in spans[:: -1 if reverse else 1]:

        def chunk(carries: list[Array], xs: list[Array], steps: int = steps) -> object:
            return lax.scan(step, carries, xs, steps, reverse)

        count = (end - start) // steps
        own = [lax.slice_in_dim(x, start, end).reshape(count, steps, *x.shape[1:]) for x in xs]
        carries, ys = lax.scan(
            jax.checkpoint(chunk, prevent_cse=False), carries, own, count, reverse
        )
        parts[start] = [y.reshape(end - start, *y.shape[2:]) for y in ys]
    in_order = (parts[start] for start in sorted(parts))
    return [*carries, *(lax.concatenate(some, 0) for some in zip(*in_order, strict=True))]
