"""Runs a step on arrays. Under a JAX transformation, this is how a step becomes a jaxpr."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array, lax

from jaxrnn._step.operations import OPERATIONS
from jaxrnn._step.step import Step, Value


def evaluate(
    step: Step, arguments: Mapping[str, Sequence[Array]], like: Array | None = None
) -> dict[str, list[Array]]:
    """The arrays of each output port, from those of each input port.

    With `like`, the step runs once for each element of that array: every argument and result has
    its shape before the port's own, and constants take its sharding. The units of a row, over which
    `unit_sum` and its kind run, are the last axis of `like`.
    """
    known: dict[Value, Any] = step.bound(arguments)
    for value in step.values:
        if value not in known:
            known[value] = _computed(value, [known[a] for a in value.args], like)
    return step.read(known)


def _computed(value: Value, args: list[Any], like: Array | None) -> Any:
    if value.op == "result":
        return args[0][value.params[0]]
    if value.op == "constant":
        if like is None:
            return lax.full(value.shape, value.number, value.dtype)
        shape = (*like.shape, *value.shape) if value.shape else None
        return lax.full_like(like, value.number, value.dtype, shape)
    if value.op not in OPERATIONS:
        return value.params[0](args, like)

    def function(*args: Array) -> Array:
        return OPERATIONS[value.op].evaluate(*args, *value.params)

    for _ in range(like.ndim if like is not None and value.shape else 0):
        function = jax.vmap(function)
    return function(*args)
