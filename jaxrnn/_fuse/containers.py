"""Runs an equation that holds jaxprs, with each of them run by a function of our choice."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxrnn._fuse import jaxprs
from jaxrnn._fuse.jaxprs import Arrays

Runner = Callable[[Any, Arrays], list[Any]]  # (jaxpr, operands) -> results

# The parameters that hold the jaxprs of equations which take any with the same types.
_BODIES = {
    "checkpoint": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "cond": ("branches",),
    "eval_jaxpr": ("jaxpr", "call_jaxpr"),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}
KNOWN = frozenset({*_BODIES, "custom_jvp_call", "custom_vjp_call", "shard_map"})


def retraced(body: Any, run: Runner) -> Any:
    """A jaxpr of the same form and types, and with no constants, which a body cannot have."""
    jaxpr, _ = jaxprs.opened(body)
    avals = [variable.aval for variable in jaxpr.invars]

    def function(*operands: Any) -> list[Any]:
        return run(body, operands)

    closed = jax.make_jaxpr(function)(*avals)
    if closed.consts:
        closed = jax.make_jaxpr(jax.jit(function))(*avals)
    return closed if type(closed) is type(body) else closed.jaxpr


def with_bodies(eqn: JaxprEqn, operands: Arrays, replace: Callable[[Any], Any]) -> Arrays:
    params = dict(eqn.params)
    for name in params.keys() & _BODIES[eqn.primitive.name]:
        old = params[name]
        params[name] = tuple(map(replace, old)) if isinstance(old, tuple) else replace(old)
    return jaxprs.bind(eqn.replace(params=params), operands)


def shard_map(eqn: JaxprEqn, operands: Arrays, run: Runner) -> Arrays:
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


def _through(run: Runner, function: Callable[..., Any], *arguments: Any) -> Any:
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return jax.tree.structure(shapes).unflatten(run(closed, jax.tree.leaves(arguments)))


def custom(eqn: JaxprEqn, operands: Arrays, run: Runner, run_jvp: Runner) -> Arrays:
    """A custom function. Its rules hold loops of their own, and those are what `grad` runs."""
    first = eqn.params["num_consts"]
    moving = [i for i, v in enumerate(eqn.invars) if i >= first and jaxprs.is_inexact(v.aval)]

    def primal(*args: Any) -> list[Any]:
        return run(eqn.params["call_jaxpr"], args)

    def of_moving(args: Arrays) -> Callable[..., Any]:
        def original(*moved: Any) -> list[Any]:
            given = dict(zip(moving, moved, strict=True))
            return list(jaxprs.bind(eqn, [given.get(*item) for item in enumerate(args)]))

        return original

    def jvp(args: Arrays, tangents: Arrays) -> Any:
        return jax.jvp(of_moving(args), [args[i] for i in moving], tangents)

    def forward(*args: Any) -> Any:
        return _through(run, lambda a: jax.vjp(of_moving(a), *(a[i] for i in moving)), args)

    def backward(pullback: Any, cotangents: Arrays) -> tuple[Any, ...]:
        floats = {i: c for i, c in enumerate(cotangents) if c.dtype != jax.dtypes.float0}
        found = _through(
            run,
            lambda pull, given: pull([given.get(*item) for item in enumerate(cotangents)]),
            pullback,
            floats,
        )
        return tuple(map(dict(zip(moving, found, strict=True)).get, range(len(eqn.invars))))

    function: Any
    if eqn.primitive.name == "custom_jvp_call":
        function = jax.custom_jvp(primal)
        function.defjvp(lambda args, dots: _through(run_jvp, jvp, args, [dots[i] for i in moving]))
    else:
        (function := jax.custom_vjp(primal)).defvjp(forward, backward)
    return function(*operands)  # type: ignore[no-any-return]
