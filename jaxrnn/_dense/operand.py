"""Makes a cell's first operand its first state, which is how the time loops know it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._cells.cell import Cell, Stepped, Values
from jaxrnn._cells.graph import Graph, ordered
from jaxrnn._cells.tracing import trace
from jaxrnn._core import hijax, jaxprs

# With finite numbers for slopes, whatever their arguments are.
_PIECEWISE_LINEAR = "add subtract negate abs min max select sum less less_equal equal not and or"


class Arranged(NamedTuple):
    cell: Cell
    states: list[Array]
    inputs: list[Array]
    places: list[int]  # of the old states among the new


def varies(size: Any) -> bool:
    """Whether an input's axis of this size, which may be symbolic, is more than a broadcast."""
    return not isinstance(size, int) or size != 1


def _moved_to_front(cell: Cell, states: Values, inputs: Values, first: int) -> Arranged:
    order = sorted(range(len(states)), key=lambda s: s != first)
    places = [order.index(s) for s in range(len(states))]

    def step(products: Values, gates: Values, states: Values, inputs: Values) -> Stepped:
        new = cell.run(products, gates, [states[p] for p in places], inputs)
        return new._replace(states=[new.states[s] for s in order])

    moved = cell._replace(step=step, operand=None)
    return Arranged(moved, [states[s] for s in order], [*inputs], places)


def _keeps_a_zero_cotangent(operand: Callable[..., Values], types: tuple[list[Any], ...]) -> bool:
    """Whether a cotangent of zero gives gradients of zero, even where the arguments are NaN."""
    scalars = jax.tree.map(lambda dtype: jax.ShapeDtypeStruct((), dtype), types)
    outermost = hijax.equations(jax.make_jaxpr(operand)(*scalars).jaxpr)
    equations = (e for top in outermost for e in jaxprs.nested(top))
    if any(e.primitive.name in ("custom_jvp_call", "custom_vjp_call") for e in equations):
        return False
    g = Graph(types[0][0])
    leaves = tuple(
        [g.leaf(name, i) for i in range(len(t))] for name, t in zip("si", types, strict=True)
    )
    return all(
        node.op in _PIECEWISE_LINEAR.split()
        or (
            node.op == "multiply"
            and node.args[0].op == "constant"
            and math.isfinite(node.args[0].data)
        )
        for node in ordered(trace(g, operand, leaves, types))
        if node.args
    )


def operand_first(
    cell: Cell, states: Values, inputs: Values, steps: Any, reverse: bool
) -> Arranged:
    """Takes arrays as `run_cell` does.

    Unless the operand is a state already, each step works out the next one's as a new state. For
    that it gets the next step's inputs too. Example: `h = f((h * mask[t]) @ R)` becomes
    `h = f(u @ R); u = h * mask[t + 1]`, and the first u is computed before the loop.
    """
    if (given := cell.operand) is None:
        return _moved_to_front(cell, states, inputs, 0)

    def operand(states: Values, inputs: Values) -> Values:
        return jax.tree.leaves(given(states, inputs))

    acc, count = states[0].dtype, len(inputs)
    types = [acc] * len(states), [acc if jaxprs.is_float(x) else x.dtype for x in inputs]
    scalars = jax.tree.map(lambda dtype: jax.ShapeDtypeStruct((), dtype), types)
    jaxpr = jax.make_jaxpr(operand)(*scalars).jaxpr
    for s, state in enumerate(jaxpr.invars[: len(states)]):
        if jaxpr.outvars[0] is state:
            return _moved_to_front(cell, states, inputs, s)

    added = len(jaxpr.outvars)
    read = {id(v) for v in (*jaxpr.outvars, *(v for e in jaxpr.eqns for v in e.invars))}
    variables = enumerate(jaxpr.invars[len(states) :])
    ahead = [i for i, v in variables if id(v) in read and varies(inputs[i].shape[0])]
    edges = [(1, -1, 0) if reverse else (-1, 1, 0), (0, 0, 0), (0, 0, 0)]
    later = [lax.pad(inputs[i], jnp.zeros((), inputs[i].dtype), edges) for i in ahead]

    # The last step works out an operand that the user's loop never has. Its cotangent is zero, and
    # neither a slope that is NaN nor a rule that adds a penalty may make a gradient of that.
    guarded = not _keeps_a_zero_cotangent(operand, types)
    if guarded:
        last = 0 if reverse else steps - 1
        later.append(lax.broadcasted_iota(jnp.int32, (steps, 1, 1), 0) == last)

    def step(products: Values, gates: Values, states: Values, inputs: Values) -> Stepped:
        new = cell.run(products, gates, [*states[added:], *states[1:added]], inputs[:count])
        following = dict(zip(ahead, inputs[count:], strict=False))
        seen = [*new.states], [following.get(i, inputs[i]) for i in range(count)]
        if guarded:
            seen = jax.tree.map(lambda x: jnp.where(inputs[-1], lax.stop_gradient(x), x), seen)
        return new._replace(states=[*operand(*seen), *new.states])

    at_first = [
        jnp.broadcast_to(x[-1 if reverse else 0].astype(dtype), states[0].shape)
        for x, dtype in zip(inputs, types[1], strict=True)
    ]
    return Arranged(
        cell._replace(step=step, operand=None),
        [*(value.astype(acc) for value in operand(states, at_first)), *states],
        [*inputs, *later],
        list(range(added, added + len(states))),
    )
