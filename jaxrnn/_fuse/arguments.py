"""Traces a function as `jit` would, but passes in and out what is not an array as it is."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.jaxprs import replaced
from jaxrnn._fuse.containers import Runner


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array) or (
        isinstance(value, np.ndarray) and value.dtype.kind not in "OSUTMm"
    )


def _arrays(leaves: list[Any]) -> dict[int, Any]:
    return {i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}


def call_traced(run: Runner, fn: Callable[..., Any], *arguments: Any) -> Any:
    """`fn(*arguments)`, by `run` on its jaxpr."""
    leaves, structure = jax.tree.flatten(arguments)
    returned: list[Any] = []

    def traced(arrays: dict[int, Any]) -> dict[int, Any]:
        results, tree = jax.tree.flatten(
            fn(*jax.tree.unflatten(structure, replaced(leaves, arrays)))
        )
        own = {i: r for i, r in enumerate(results) if isinstance(r, jax.Array)}
        returned[:] = [tree, replaced(results, dict.fromkeys(own)), list(own)]
        return own

    made = _haiku_parameters()
    closed = jax.make_jaxpr(traced)(_arrays(leaves))
    if _haiku_parameters() != made:
        raise ValueError(
            "fuse: fn made Haiku parameters, but must be pure. "
            "Wrap the transformed function's apply, not code inside hk.transform."
        )
    tree, others, positions = returned
    results = map(jnp.asarray, run(closed, list(_arrays(leaves).values())))
    return tree.unflatten(replaced(others, dict(zip(positions, results, strict=True))))


def _haiku_parameters() -> int:
    """How many the Haiku transform around us has, if there is one."""
    try:
        return len(jax.tree.leaves(sys.modules["haiku"].get_params()))
    except (KeyError, ValueError):
        return 0


def call_with_objects(run: Runner, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`, by `run`. NNX objects among them, `fn` too, keep their updates."""
    nnx = sys.modules.get("flax.nnx")
    stateful = (nnx.Pytree, nnx.Variable) if nnx else ()
    method = inspect.ismethod(fn) and isinstance(fn.__self__, stateful)
    if method:
        fn, args = fn.__func__, (fn.__self__, *args)  # type: ignore[attr-defined]
    elif isinstance(fn, stateful):
        fn, args = type(fn).__call__, (fn, *args)
    leaves, structure = jax.tree.flatten((args, kwargs), lambda x: isinstance(x, stateful))
    objects = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, stateful)}
    if nnx is None or not objects:
        return call_traced(run, lambda args, kwargs: fn(*args, **kwargs), args, kwargs)
    graph, state = nnx.split(objects)

    def pure(state: Any, others: list[Any]) -> tuple[Any, Any]:
        copies = nnx.merge(graph, state, copy=True)
        before = {path: jax.tree.leaves(v) for path, v in nnx.to_flat_state(state)}
        args, kwargs = jax.tree.unflatten(structure, replaced(others, copies))
        result = fn(*args, **kwargs)
        # Only what changed goes back: under `grad`, the rest may not be written to.
        changed = {
            path: v
            for path, v in nnx.to_flat_state(nnx.state(copies))
            if list(map(id, jax.tree.leaves(v))) != list(map(id, before.get(path, ())))
        }
        return result, nnx.from_flat_state(changed)

    result, updates = call_traced(run, pure, state, replaced(leaves, dict.fromkeys(objects)))
    for position, update in updates.items():
        nnx.update(objects[position], update)
    return result
