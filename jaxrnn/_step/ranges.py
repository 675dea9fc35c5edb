"""The least and the most that each value of a step can be, whatever its inputs hold."""

from collections.abc import Mapping

import jax.numpy as jnp

from jaxrnn._step.operations import BOOL, OPERATIONS, UNBOUNDED, Interval, hull
from jaxrnn._step.step import Value, depth_first


class Ranges:
    """`ranges[value]` is its interval. Example: that of `3 * tanh(x) + 1` is (-2, 4).

    An integer's is what it would be if nothing wrapped around, so it shows whether anything can.
    `known` gives the intervals of some values, in the place of what would follow for them.
    """

    def __init__(self, known: Mapping[Value, Interval] | None = None) -> None:
        self._known = dict(known or {})

    def __getitem__(self, root: Value) -> Interval:
        for value in depth_first([root], self._known):
            if value not in self._known:
                self._known[value] = self._interval(value)
        return self._known[root]

    def magnitude(self, value: Value) -> float:
        return max(map(abs, self[value]))

    def _interval(self, value: Value) -> Interval:
        if value.op == "constant":
            return hull(value.number.real)
        if value.dtype == BOOL:
            return 0, 1
        is_integer, op = jnp.issubdtype(value.dtype, jnp.integer), OPERATIONS.get(value.op)
        if op and (op.on_integers or not is_integer):
            return op.range(*(self._known[a] for a in value.args))
        return (jnp.iinfo(value.dtype).min, jnp.iinfo(value.dtype).max) if is_integer else UNBOUNDED
