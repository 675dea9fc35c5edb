"""`explain`: which implementation each jaxrnn operation in a function would use."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxrnn._core import hijax
from jaxrnn._core.jaxprs import REPEAT, is_marked
from jaxrnn._runtime import native as _native


class Figures(Mapping[str, int]):
    """A mapping that cannot change, so that records stay hashable."""

    def __init__(self, figures: Mapping[str, int]) -> None:
        self._figures = dict(figures)

    def __getitem__(self, name: str) -> int:
        return self._figures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def __hash__(self) -> int:
        return hash(frozenset(self._figures.items()))

    def __repr__(self) -> str:
        return repr(self._figures)


@dataclasses.dataclass(frozen=True)
class Record:
    """One operation of a traced function."""

    op: str
    implementation: str  # "native" or "xla"
    kernel: str
    reason: str
    reserve_bytes: int  # kept for the backward pass
    workspace_bytes: int
    plan: Mapping[str, int] = Figures({})  # the figures in a kernel's `reason`
    source: str | None = None  # a loop's file and line, under `fuse`
    step: str | None = dataclasses.field(default=None, repr=False)  # that a kernel runs, as text


class Report(list[Record]):
    """A list of records that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no jaxrnn operations"
        names = ["op", "implementation", "kernel", "reserve_bytes", "workspace_bytes", "reason"]
        if any(record.source for record in self):
            names.insert(1, "source")
        cells = ([getattr(record, name) for name in names] for record in self)
        rows = [names, *(["" if c is None else str(c) for c in row] for row in cells)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = [">" if name.endswith("bytes") else "<" for name in names]
        return "\n".join(
            "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True)).rstrip()
            for row in rows
        )


# For each of our primitives: (equation, platform) -> its record, if it has one, or else the jaxpr
# that it stands for.
DESCRIBERS: dict[Primitive, Callable[[JaxprEqn, str], Record | Jaxpr | None]] = {}

Note = Callable[[Any], Record] | None  # from the type of the tagged array
_tag = Primitive("tag")


def tag(x: Any, note: Note, transposed: Note) -> Any:
    """`x`, with a note for `explain`; `transposed` becomes the note of its cotangent.

    It is the identity for every type and value, passes tangents on as they are, symbolic zeros
    included, and compiles to nothing. `vmap` puts its axes first.
    """
    return _tag.bind(x, note=note, transposed=transposed)


def _describe_tag(equation: JaxprEqn, platform: str) -> Record | None:
    note: Note = equation.params["note"]
    return None if note is None else note(equation.invars[0].aval)


_tag.def_impl(lambda x, **_: x)
_tag.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_tag, lambda context, x, **_: [x])
batching.primitive_batchers[_tag] = lambda xs, dims, **notes: (
    tag(jnp.moveaxis(xs[0], dims[0], 0), **notes),
    0,
)
ad.primitive_jvps[_tag] = lambda xs, tangents, **notes: (tag(xs[0], **notes), tangents[0])
ad.primitive_transposes[_tag] = lambda cotangent, x, *, note, transposed: [
    None if type(cotangent) is ad.Zero else tag(cotangent, transposed, note)
]
DESCRIBERS[_tag] = _describe_tag


def _records(outermost: Jaxpr, platform: str) -> list[Record]:
    @functools.cache  # a jitted function that is called many times is read once
    def within(jaxpr: Jaxpr) -> list[Record]:
        records = []
        for equation in hijax.equations(jaxpr):
            if is_marked(equation, REPEAT):
                continue
            if describe := DESCRIBERS.get(equation.primitive):
                if found := describe(equation, platform):
                    records += [found] if isinstance(found, Record) else within(found)
            else:
                for inner in jaxprs_in_params(equation.params):
                    records += within(inner)
        return records

    return within(outermost)


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Traces `fn(*args, **kwargs)` without running it, and says what would run.

    Arrays among the arguments are traced, and may be `jax.ShapeDtypeStruct`s; anything else is
    passed as it is. The answer is for the default device.

    Returns:
      A list with one record per jaxrnn operation that the results depend on, gradients included;
      it prints as a table. A record has `op`, `implementation` ("native" or "xla"), `kernel`,
      `reason`, `plan` (a mapping of the figures in a kernel's `reason`), `source` (the file and
      line of a loop under `fuse`), `step` (what a time loop's kernel computes for one unit, as
      text), `reserve_bytes` (kept for the backward pass) and `workspace_bytes`. An operation in the
      body of a loop has one record.
    """
    if not callable(fn):
        raise TypeError(
            f"explain: fn is of type {type(fn).__name__}, but must be callable. "
            "Pass the function and its arguments apart: explain(fn, *args)."
        )
    leaves, structure = jax.tree.flatten((args, kwargs))

    def traced(arrays: dict[int, Any]) -> list[Any]:
        args, kwargs = jax.tree.unflatten(
            structure, [arrays.get(*item) for item in enumerate(leaves)]
        )
        # An NNX module may change itself, and must be a copy to do so under a trace.
        owner = jax.tree.map(lambda leaf: leaf, fn.__self__ if inspect.ismethod(fn) else fn)
        own = types.MethodType(fn.__func__, owner) if inspect.ismethod(fn) else owner
        # An NNX training step updates its arguments in place, so they count as results.
        results = (own(*args, **kwargs), owner, args, kwargs)
        return list(filter(_is_array, jax.tree.leaves(results)))

    jaxpr = jax.make_jaxpr(traced)({i: a for i, a in enumerate(leaves) if _is_array(a)}).jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return Report(_records(live, _native.platform_of(_native.default_device())))
