"""Reads and runs jaxprs, in the same way on every supported JAX."""

import contextlib
import functools
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, jaxprs_in_params
from jax.interpreters import partial_eval

from jaxrnn._core import hijax, tuning

T = TypeVar("T")
Arrays = Sequence[Any]  # arrays, or anything with a shape and a dtype; None where one is absent
Dims = tuple[int | None, ...]  # where a `vmap` has its axis in each array, if anywhere
Bind = Callable[[JaxprEqn, Arrays], Arrays]
# (equation, operands, which of its results are used) -> results
Apply = Callable[[JaxprEqn, Arrays, Sequence[bool]], Arrays]
# (reason, the scan's operands) -> all of its results. It runs a loop as written, with a record of
# the reason for `explain`. It neither warns nor raises, so it may be called under any later trace.
Stay = Callable[[str, Arrays], Arrays]

# The primitives that only run the jaxpr that they hold.
CALLS = frozenset({"call", "checkpoint", "closed_call", "core_call", "eval_jaxpr", "jit", "remat2"})
# Those of `jax.experimental.sparse` that multiply a sparse matrix by a dense array.
SPARSE_PRODUCTS = frozenset(
    {"bcoo_dot_general", "bcsr_dot_general", "coo_matmat", "coo_matvec", "csr_matmat", "csr_matvec"}
)
_LIBRARIES = frozenset({"jax", "jaxlib", "jaxrnn", "flax", "haiku", "equinox", "keras"})


class Obstacle(Exception):
    """Why a loop stays as written, in the user's terms."""


class Slower(Obstacle):
    """The kernels could run the loop, but it would take more time or memory than as written."""


class AxisData(Protocol):
    """What JAX tells a batching rule about the mapped axis."""

    name: Hashable
    size: int
    spmd_name: Hashable
    explicit_mesh_axis: Hashable


class Marker(str):
    """A name for `jax.named_scope` that tells `fuse` or `explain` something about the code within.

    It is recognised by identity, so no scope of a user's can be taken for it, whatever its text.
    """


DECIDED = Marker("jaxrnn.fuse")  # a `fuse` has taken or left these loops, so an outer one passes
PASSED_OVER = Marker("jaxrnn.loop")  # not for `fuse`: our own scan, or a noted training loop
REPEAT = Marker("jaxrnn.repeat")  # another part or copy of a loop whose records `explain` has
PAIRED = Marker("jaxrnn.backward")  # a backward loop whose forward loop `fuse` has seen


def is_marked(eqn: JaxprEqn, *markers: Marker) -> bool:
    """Whether the equation was traced in the scope of any of the markers."""
    names = [entry.name for entry in eqn.source_info.name_stack.stack]
    return any(name is marker for name in names for marker in markers)


def summary(error: BaseException) -> str:
    """The error's type and first line."""
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def replaced(values: Arrays, some: Mapping[int, Any]) -> list[Any]:
    return [some.get(*item) for item in enumerate(values)]


def opened(jaxpr: Jaxpr | ClosedJaxpr) -> tuple[Any, Arrays]:
    """An open or closed jaxpr, as its equations and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def nested(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation, and all within it."""
    pending, seen = [eqn], set()
    while pending:
        yield (eqn := pending.pop())
        for inner in jaxprs_in_params(eqn.params):
            if id(inner) not in seen:
                seen.add(id(inner))
                pending += hijax.equations(inner)


def is_defined_by_jax(body: Jaxpr | ClosedJaxpr, *names: str) -> bool:
    """Whether a jaxpr was traced from a function of JAX's own, and of one of any `names` given."""
    name, _, file = opened(body)[0].debug_info.func_src_info.partition(" at ")
    return bool(file.startswith(f"{jax.__path__[0]}{os.sep}")) and (not names or name in names)


def has_effects(owner: JaxprEqn | Jaxpr | ClosedJaxpr) -> bool:
    """Of an equation or a jaxpr. JAX counts the use of a named axis as one; it has no order."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in owner.effects)


def _transformations(eqn: JaxprEqn) -> list[str]:
    """The entries that JAX has put on the name stack, without the text of a user's scopes."""
    stack = eqn.source_info.name_stack.stack
    return [entry.name for entry in stack if type(entry).__name__ == "Transform"]


def is_differentiated(eqn: JaxprEqn) -> bool:
    """Whether the equation belongs to either pass of a derivative."""
    return "jvp" in _transformations(eqn)


def is_transposed(eqn: JaxprEqn) -> bool:
    """Whether the equation belongs to a backward pass: the transpose of a derivative.

    A transpose alone is not one: `jnp.linalg.solve` traces that of its matrix.
    """
    names = _transformations(eqn)
    return "transpose" in names and "jvp" in names[names.index("transpose") :]


def types_of(variables: Sequence[Any]) -> list[ShapedArray]:
    """The types of a jaxpr's variables or literals."""
    return [variable.aval for variable in variables]


def is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.floating)


def known_size(size: int) -> int:
    """The size of an axis, or a typical one if it is symbolic."""
    return tuning.TYPICAL_SIZE if jax.export.is_symbolic_dim(size) else size


def is_inexact(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    if "ft_in" in eqn.params:
        consts, carries, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carries)
    raise Obstacle(f"jax {jax.__version__} writes a scan in a form that this jaxrnn does not know")


def scan_parts(eqn: JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """Something for each of a scan's operands, as its constants, its carries and its sequences."""
    (first, count), some = scan_counts(eqn), list(operands)
    return some[:first], some[first : first + count], some[first + count :]


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """What is traced within has the equation's line, names and settings."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: JaxprEqn, operands: Arrays) -> Arrays:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def derivative(eqn: JaxprEqn) -> ClosedJaxpr:
    """The equation's results and the cotangents of its floats, with custom rules written out."""

    def both(operands: list[Array], cotangents: list[Array]) -> object:
        def floats(some: dict[int, Array]) -> list[Array]:
            results = bind(eqn, replaced(operands, some))
            return list(filter(is_inexact, results))

        first = eqn.params.get("num_consts", 0)  # what a custom function closes over
        moving = {i: x for i, x in enumerate(operands) if i >= first and is_inexact(x)}
        results, pullback = jax.vjp(floats, moving)
        return results, pullback(cotangents)

    outputs = [v.aval for v in eqn.outvars if is_inexact(v.aval)]
    return jax.make_jaxpr(both)([v.aval for v in eqn.invars], outputs)


def evaluate(
    closed: ClosedJaxpr, operands: Arrays, apply: Apply, keep_dead: bool = False
) -> list[Array]:
    """Runs what the results need, by `apply(equation, operands, which results are used)`.

    An equation is dead if it has no effect and the results do not need it, as in JAX's own
    elimination, so dropping it changes no value and no derivative. It does hide the equation from
    `checkify`; with `keep_dead` it is bound as it is, and `apply` must return unused results too.
    """
    jaxpr, consts = opened(closed)
    live = {v for v in jaxpr.outvars if not isinstance(v, Literal)}
    read_later, steps = set(live), []
    for eqn in reversed(hijax.equations(jaxpr)):
        used = [v in live for v in eqn.outvars]
        inputs = {v for v in eqn.invars if not isinstance(v, Literal)}
        if is_live := any(used) or has_effects(eqn):
            live |= inputs
        if is_live or keep_dead:
            steps.append((eqn, used if is_live else None, inputs - read_later))
            read_later |= inputs
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))

    def read(atoms: Arrays) -> list[Any]:
        return [a.val if isinstance(a, Literal) else known[a] for a in atoms]

    for eqn, wanted, last_uses in reversed(steps):
        with context_of(eqn):
            given = read(eqn.invars)
            results = bind(eqn, given) if wanted is None else apply(eqn, given, wanted)
        known.update(zip(eqn.outvars, results, strict=True))
        del given, results
        for variable in last_uses:  # outside `jit`, this frees the array
            del known[variable]
    return read(jaxpr.outvars)


def on_unused_results(
    primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn]]
) -> None:
    """Sets how JAX prunes an equation of the primitive, on every supported JAX.

    `rule(which results are used, equation)` gives which operands are needed, and the new equation.
    It is not asked about an equation that is wholly dead.
    """

    def adapted(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        if not any(used) and not rest[-1].effects:
            return [False] * len(rest[-1].invars), None
        return rule(list(map(bool, used)), rest[-1])

    partial_eval.dce_rules[primitive] = adapted


def conform(array: Array, aval: ShapedArray) -> Array:
    """`array` with all of `aval`'s type: dtype, weakness, sharding and varying mesh axes."""
    has = jax.typeof(array)
    if (has.dtype, has.weak_type) != (aval.dtype, aval.weak_type):
        array = lax.convert_element_type_p.bind(
            array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
    if missing := aval.mat.varying - has.mat.varying:
        array = lax.pcast(array, tuple(sorted(missing)), to="varying")
    if aval.sharding.mesh.explicit_axes and has.sharding != aval.sharding:
        array = jax.sharding.reshard(array, aval.sharding)
    has = jax.typeof(array)
    if (has.shape, has.mat) != (aval.shape, aval.mat):
        raise Obstacle(f"a value of type {aval} would become {has}")
    return array


@functools.cache
def _is_the_users(file: str) -> bool:
    path = Path(file)
    if {"site-packages", "dist-packages"} & set(path.parts):
        return not _LIBRARIES.intersection(path.parts)
    folders = (
        Path(__file__).parents[1],
        Path(jax.__file__).parent,
        Path(sysconfig.get_path("stdlib")),
    )
    return not (any(map(path.is_relative_to, folders)) or file.startswith("<frozen"))


def _lines(eqn: JaxprEqn) -> Iterator[tuple[str, int]]:
    """The calls that led to the equation since its jaxpr began, innermost first."""
    stack: Any = eqn.source_info.traceback
    return ((frame.file_name, frame.line_num) for frame in (stack.frames if stack else ()))


def _users(lines: Iterator[tuple[str, int]]) -> str | None:
    return next((f"{file}:{line}" for file, line in lines if _is_the_users(file)), None)


def source(eqn: JaxprEqn) -> str | None:
    """The user's innermost line that led to the equation; None if a library made all its jaxpr."""
    return _users(_lines(eqn))


def caller() -> str | None:
    """The user's innermost line that led here."""
    return _users((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))


def warn_the_caller(message: str) -> None:
    """Issues a `UserWarning` that points at the user's innermost line."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((level for level, file in enumerate(files, 1) if _is_the_users(file)), 2)
    warnings.warn(message, stacklevel=level)
