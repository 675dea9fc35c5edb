"""A converted layer whose two directions differ in their options, or join in another way."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn._bound import Join, PerDirection, for_direction
from jaxrnn._core.types import ArrayInput, LayerFunction, PyTree
from jaxrnn._layers import arguments

_JOINS: dict[str | Join, Callable[[Array, Array], Array]] = {
    "concat": lambda a, b: jnp.concatenate([a, b], axis=-1),
    "sum": jnp.add,
    Join("product"): jnp.multiply,
    Join("mean"): lambda a, b: a / 2 + b / 2,
}


def special(options: dict[str, Any]) -> dict[str, Any]:
    """The options that only `run` can take."""
    return {name: v for name, v in options.items() if isinstance(v, PerDirection | Join)}


def run(
    function: LayerFunction, params: PyTree, x: ArrayInput, state: PyTree, options: dict[str, Any]
) -> tuple[Array, PyTree]:
    name, merge = function.__name__, options.get("merge", "concat")
    params = arguments.read_params(name, params, name).params
    if list(map(len, params)) != [2]:
        raise ValueError(
            f"{name}: params have {len(params)} × {len(params[0])} layers × directions, but "
            f"{special(options)} needs 1 × 2, as the converter gave."
        )
    if isinstance(merge, Join):
        options = options | {"merge": "concat"}
    if not special(options):
        y, final = function(params, x, state, **options)
        return _JOINS[merge](*jnp.split(y, 2, axis=-1)), final

    # So that an error describes the caller's arguments, and not half of them.
    jax.eval_shape(lambda: function(params, x, state, **for_direction(options, 0)))

    def half(direction: int) -> tuple[Array, PyTree]:
        def rows(whole: PyTree) -> PyTree:
            return jax.tree.map(lambda part: part[direction : direction + 1], whole)

        own = for_direction(options, direction) | {"reverse": direction == 1}
        if "reset_state" in own:
            own["reset_state"] = rows(own["reset_state"])
        return function(params[0][direction], x, rows(state), **own)

    ys, finals = zip(half(0), half(1), strict=True)
    return _JOINS[merge](*ys), jax.tree.map(lambda *parts: jnp.concatenate(parts), *finals)
