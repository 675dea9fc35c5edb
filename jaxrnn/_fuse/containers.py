"""Runs an equation that holds jaxprs, with each of them run by a function of our choice."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays
from jaxrnn._core.types import PyTree

RunJaxpr = Callable[[ClosedJaxpr, Arrays], list[Array]]  # (jaxpr, operands) -> results

# A custom_vjp's linear map, as a pytree of its residuals, and which operands it has tangents of.
_Linear = tuple[Callable[[dict[int, Array]], Arrays], dict[int, None]]
_FILLS = frozenset({"broadcast_in_dim", "convert_element_type", "pvary"})  # how JAX makes zeros

# The parameters that hold the jaxprs of equations which take any with the same types.
BODIES = {
    "checkpoint": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "cond": ("branches",),
    "eval_jaxpr": ("jaxpr", "call_jaxpr"),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}


def retraced(body: ClosedJaxpr, run: RunJaxpr) -> ClosedJaxpr:
    """A jaxpr of the same form and types, and with no constants, which a body cannot have."""
    jaxpr, _ = jaxprs.opened(body)
    avals = [variable.aval for variable in jaxpr.invars]

    def function(*operands: Array) -> list[Array]:
        return run(body, operands)

    closed = jax.make_jaxpr(function)(*avals)
    if closed.consts:
        closed = jax.make_jaxpr(jax.jit(function))(*avals)
    return closed if type(closed) is type(body) else closed.jaxpr


def replace_bodies(eqn: JaxprEqn, replace: Callable[[ClosedJaxpr], ClosedJaxpr]) -> JaxprEqn:
    """The equation with other jaxprs of the same types. All its other parameters stay."""
    params = dict(eqn.params)
    for name in params.keys() & BODIES[eqn.primitive.name]:
        old = params[name]
        params[name] = tuple(map(replace, old)) if isinstance(old, tuple) else replace(old)
    return eqn.replace(params=params)


def shard_map(eqn: JaxprEqn, operands: Arrays, run: RunJaxpr) -> Arrays:
    """The same map of the same shards. A loop sees one shard, and keeps its varying axes."""
    params = eqn.params
    mapped = jax.shard_map(
        lambda *shards: tuple(run(params["jaxpr"], shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return mapped(*operands)  # type: ignore[no-any-return]


def _through(run: RunJaxpr, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)` by `run`, and a like tree of which results are constant zeros."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    tree, results = jax.tree.structure(shapes), run(closed, jax.tree.leaves(arguments))
    return jax.tree.unflatten(tree, results), jax.tree.unflatten(tree, _are_zeros(closed.jaxpr))


def _are_zeros(jaxpr: Jaxpr) -> list[bool]:
    fills = {e.outvars[0]: e.invars[0] for e in jaxpr.eqns if e.primitive.name in _FILLS}

    def is_zero(atom: Var | Literal) -> bool:
        while isinstance(atom, Var) and atom in fills:
            atom = fills[atom]
        return isinstance(atom, Literal) and jaxprs.is_inexact(atom.aval) and not np.any(atom.val)

    return list(map(is_zero, jaxpr.outvars))


def custom(eqn: JaxprEqn, operands: Arrays, run: RunJaxpr, run_rule: RunJaxpr) -> Arrays:
    """A custom function. Its rules hold loops of their own, and those are what `grad` runs.

    The user's rule is called once, on the same values and types. What JAX knows to be zero must
    stay symbolic on its way in and out, such as the None that a backward rule returns: an array of
    zeros would meet the infinite derivative of a `sqrt` at 0, and give NaN. A rule's own constant
    zeros cannot be told from those, so they too become symbolic.
    """

    def primal(*args: Array) -> Arrays:
        return run(eqn.params["call_jaxpr"], args)

    def original(args: Arrays, moved: dict[int, Array]) -> list[Array]:
        return list(jaxprs.bind(eqn, jaxprs.replaced(args, moved)))

    def push(args: Arrays, tangents: dict[int, Array]) -> tuple[Arrays, Arrays]:
        moved = {i: args[i] for i in tangents}
        return jax.jvp(functools.partial(original, args), (moved,), (tangents,))

    def jvp(args: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        (results, pushed), (_, zeros) = _through(run_rule, push, args, _nonzero(tangents))
        symbolic = {i: SymbolicZero(jax.typeof(t)) for i, t in enumerate(pushed) if zeros[i]}
        return results, jaxprs.replaced(pushed, symbolic)

    def linearize(args: Arrays, perturbed: dict[int, None]) -> tuple[Arrays, _Linear]:
        results, linear = jax.linearize(
            functools.partial(original, args), {i: args[i] for i in perturbed}
        )
        return results, (linear, perturbed)

    def forward(*args: CustomVJPPrimal) -> tuple[Arrays, _Linear]:
        perturbed = dict.fromkeys(i for i, arg in enumerate(args) if arg.perturbed)
        return _through(run_rule, linearize, [arg.value for arg in args], perturbed)[0]

    def pull(residuals: _Linear, given: dict[int, Array]) -> dict[int, Array]:
        linear, perturbed = residuals

        def chosen(tangents: dict[int, Array]) -> dict[int, Array]:
            return {i: t for i, t in enumerate(linear(tangents)) if i in given}

        types = {i: eqn.invars[i].aval for i in perturbed}
        return jax.linear_transpose(chosen, types)(given)[0]

    def backward(residuals: _Linear, cotangents: Arrays) -> tuple[Array | None, ...]:
        found, zeros = _through(run_rule, pull, residuals, _nonzero(cotangents))
        return tuple(None if zeros.get(i, True) else found[i] for i in range(len(eqn.invars)))

    function: Any
    if eqn.primitive.name == "custom_jvp_call":
        (function := jax.custom_jvp(primal)).defjvp(jvp, symbolic_zeros=True)
    else:
        (function := jax.custom_vjp(primal)).defvjp(forward, backward, symbolic_zeros=True)
    return function(*operands)  # type: ignore[no-any-return]


def _nonzero(tangents: Arrays) -> dict[int, Array]:
    return {
        i: t
        for i, t in enumerate(tangents)
        if not isinstance(t, SymbolicZero) and jaxprs.is_inexact(t)
    }
