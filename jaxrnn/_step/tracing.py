"""Makes a step of a JAX function or of a jaxpr. Calls are opened, and nothing is merged."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxrnn._core import hijax, jaxprs
from jaxrnn._core.types import PyTree
from jaxrnn._step import maths
from jaxrnn._step.functions import CUSTOM, Custom, Equation, Part, part_of
from jaxrnn._step.operations import ALIASES, OPERATIONS, of_primitive
from jaxrnn._step.step import Step, UnsupportedStep, Value, apply, call, constant, port


@contextlib.contextmanager
def _on_one_device(values: Sequence[Any]) -> Iterator[None]:
    """Traces outside the caller's mesh, and with 64-bit types if any of the values has one."""
    wide = jax.config.values["jax_enable_x64"] or any(v.dtype == np.float64 for v in values)
    with jax.enable_x64(wide), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def traced(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, with trees of values in the place of trees of arrays."""
    values = jax.tree.leaves(arguments)
    types = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype), arguments)
    with _on_one_device(values):
        closed, results = jax.make_jaxpr(function, return_shape=True)(*types)
    return jax.tree.unflatten(jax.tree.structure(results), inline(closed, values))


def from_jaxpr(closed: ClosedJaxpr | Jaxpr) -> Step:
    """A step from the port "arguments" to the port "results"."""
    arguments = [port(v.aval.dtype, v.aval.shape) for v in jaxprs.opened(closed)[0].invars]
    return Step({"arguments": arguments}, {"results": inline(closed, arguments)})


def inline(closed: ClosedJaxpr | Jaxpr, arguments: Sequence[Value]) -> list[Value]:
    """The jaxpr's results, as new values of these arguments."""
    jaxpr, consts = jaxprs.opened(closed)
    known = dict(zip(jaxpr.constvars, map(_constant, jaxpr.constvars, consts), strict=True))
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atoms: Sequence[Var | Literal]) -> list[Value]:
        return [_constant(a, a.val) if isinstance(a, Literal) else known[a] for a in atoms]

    for eqn in hijax.equations(jaxpr):
        if eqn.effects:
            raise UnsupportedStep(f"`{eqn.primitive.name}`, which has an effect")
        known.update(zip(eqn.outvars, _results(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _constant(variable: Any, array: Any) -> Value:
    is_key = not isinstance(variable.aval.dtype, np.dtype)
    if isinstance(array, jax.core.Tracer) or np.size(array) != 1 or is_key:
        raise UnsupportedStep("an array that is not among the step's inputs")
    return constant(np.asarray(array).item(), variable.aval.dtype, variable.aval.shape)


def _results(eqn: JaxprEqn, args: list[Value]) -> list[Value]:
    """One equation as values: an inlined call, an operation of the table, or an opaque call."""
    name = ALIASES.get(eqn.primitive.name, eqn.primitive.name)
    types: list[Any] = [(v.aval.dtype, v.aval.shape) for v in eqn.outvars]  # type: ignore[attr-defined]
    if odd := [dtype for dtype, _ in types if not isinstance(dtype, np.dtype)]:
        raise UnsupportedStep(f"values of type {odd[0]}")
    if name in jaxprs.CALLS or name in CUSTOM:
        (body,) = (p for p in eqn.params.values() if any(jaxprs_in_params({"": p})))
        # From jax 0.12, erf's derivative takes x's bits apart for the last digit of exp(−x²).
        if jaxprs.is_defined_by_jax(body, "exp_neg_sq", "_exp_neg_sq"):
            return [apply("exp", apply("neg", apply("mul", args[0], args[0])))]
        return call(name, _custom(eqn), args, types) if name in CUSTOM else inline(body, args)
    if name == "convert_element_type" and types[0][0] == args[0].dtype:
        return args
    if of_primitive(name) or eqn.primitive in maths.REDUCTIONS:
        value = apply(name, *args, params=tuple(eqn.params[p] for p in OPERATIONS[name].parameters))
        if [(value.dtype, value.shape)] == types:  # not so for the `abs` of a complex number
            return [value]
    return call(f"{name}_p" if name in OPERATIONS else name, Equation(eqn), args, types)


def _custom(eqn: JaxprEqn) -> Custom | Equation:
    if any(v.aval.shape for v in (*eqn.invars, *eqn.outvars)):  # type: ignore[attr-defined]
        return Equation(eqn)
    own = list(enumerate(eqn.invars))[eqn.params.get("num_consts", 0) :]
    differentiated = [i for i, v in own if jaxprs.is_float(v.aval)]

    def read(part: Part) -> Step:
        with _on_one_device([v.aval for v in eqn.invars]):
            return from_jaxpr(part_of(eqn, differentiated, part))

    return Custom(eqn, differentiated, read)
