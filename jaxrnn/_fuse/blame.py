"""Tells an error in jaxrnn from one that a user's operation raises whoever transforms it."""

import re
from collections.abc import Callable

import jax
from jax import Array, lax

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import summary
from jaxrnn._fuse.graph import Node, ancestors
from jaxrnn._fuse.loop import Loop


def obstacle_behind(error: Exception, loop: Loop) -> str | None:
    """The reason to leave the loop, if one of its operations raises this error on its own.

    Taking a loop does two things that running it does not: it maps operations over time, and it
    reads their derivatives. A primitive with no batching rule, or a `custom_vjp` whose rule raises,
    fails there through no fault of jaxrnn. So each operation is tried alone, on its own types.
    """

    def kind(error: Exception) -> str:
        return re.sub(r"[\d, ]+", "", summary(error))  # the shapes in it may differ

    trials: dict[str, Callable[[Node], object]] = {
        "vmap": _map_over_steps,
        "differentiate": lambda node: jaxprs.derivative(node.eqn),
    }
    for node in ancestors([*loop.nexts, *loop.ys]):
        for verb, trial in trials.items():
            try:
                trial(node)
            except Exception as own:
                if kind(own) == kind(error):
                    return f"JAX cannot {verb} `{node.name}`{node.where}: {summary(error)}"
    return None


def _map_over_steps(node: Node) -> None:
    def mapped(*operands: Array) -> None:
        steps = {i: lax.broadcast(operands[i], [2]) for i, v in enumerate(node.inputs) if v.varying}
        jax.vmap(lambda s: jaxprs.bind(node.eqn, jaxprs.replaced(operands, s)), axis_size=2)(steps)

    jax.make_jaxpr(mapped)(*(value.aval for value in node.inputs))
