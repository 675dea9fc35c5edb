"""Makes a cell's first operand its first state, which is how the time loops know it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._cells.cell import Cell, Stepped, Values
from jaxrnn._cells.graph import Graph, ordered
from jaxrnn._cells.tracing import trace
from jaxrnn._core.jaxprs import is_float

_FINITE_SLOPES = (
    "add subtract multiply negate abs min max select sigmoid complement tanh sum "
    "less less_equal equal not and or"
)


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


def operand_first(
    cell: Cell, states: Values, inputs: Values, steps: Any, reverse: bool
) -> Arranged:
    """Takes arrays as `run_cell` does.

    Unless the operand is a state already, each step works out the next one's as a new state. For
    that it gets the next step's inputs too.
    """
    operand, acc, count = cell.operand, states[0].dtype, len(inputs)
    if operand is None:
        return _moved_to_front(cell, states, inputs, 0)
    types = [acc] * len(states), [acc if is_float(x) else x.dtype for x in inputs]
    jaxpr = jax.make_jaxpr(operand)(
        *jax.tree.map(lambda t: jax.ShapeDtypeStruct((), t), types)
    ).jaxpr
    for s, state in enumerate(jaxpr.invars[: len(states)]):
        if jaxpr.outvars[0] is state:
            return _moved_to_front(cell, states, inputs, s)

    read = {id(v) for v in (*jaxpr.outvars, *(v for e in jaxpr.eqns for v in e.invars))}
    variables = enumerate(jaxpr.invars[len(states) :])
    ahead = [i for i, v in variables if id(v) in read and varies(inputs[i].shape[0])]
    edges = [(1, -1, 0) if reverse else (-1, 1, 0), (0, 0, 0), (0, 0, 0)]
    later = [lax.pad(inputs[i], jnp.zeros((), inputs[i].dtype), edges) for i in ahead]

    # Nothing uses the last step's operand, so its cotangent is zero. A slope that is not finite
    # there must not turn that into NaN.
    g = Graph(acc)
    leaves = tuple(
        [g.leaf(name, i) for i in range(len(t))] for name, t in zip("si", types, strict=True)
    )
    nodes = ordered([trace(g, operand, leaves, types)])
    guarded = any(node.op not in _FINITE_SLOPES.split() for node in nodes if node.args)
    if guarded:
        last = 0 if reverse else steps - 1
        later.append(lax.broadcasted_iota(jnp.int32, (steps, 1, 1), 0) == last)

    def step(products: Values, gates: Values, states: Values, inputs: Values) -> Stepped:
        new = cell.run(products, gates, states[1:], inputs[:count])
        following = dict(zip(ahead, inputs[count:], strict=False))
        seen = [*new.states], [following.get(i, inputs[i]) for i in range(count)]
        if guarded:
            seen = jax.tree.map(lambda x: jnp.where(inputs[-1], lax.stop_gradient(x), x), seen)
        return new._replace(states=[operand(*seen), *new.states])

    at_first = [
        jnp.broadcast_to(x[-1 if reverse else 0].astype(dtype), states[0].shape)
        for x, dtype in zip(inputs, types[1], strict=True)
    ]
    return Arranged(
        cell._replace(step=step, operand=None),
        [operand(states, at_first).astype(acc), *states],
        [*inputs, *later],
        list(range(1, 1 + len(states))),
    )
