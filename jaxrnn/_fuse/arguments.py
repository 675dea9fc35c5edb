"""Traces a function as `jit` would, but passes in and out what is not an array as it is."""

import collections
import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.jaxprs import replaced
from jaxrnn._core.types import PyTree
from jaxrnn._fuse import leaks
from jaxrnn._fuse.containers import RunJaxpr

Rebuild = Callable[[Iterator[object]], PyTree]  # a tree, from its leaves


def is_nnx_object(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def flatten(
    tree: object, is_leaf: Callable[[object], bool] = lambda _: False
) -> tuple[list[Any], Rebuild]:
    """As `jax.tree.flatten`, but a dict keeps the order of its keys, where JAX would sort them.

    Otherwise `fuse` would change the answer of `jnp.concatenate(list(features.values()))`.
    """

    def is_dict(node: object) -> bool:
        return type(node) in (dict, collections.defaultdict)

    nodes, structure = jax.tree.flatten(tree, lambda node: is_dict(node) or is_leaf(node))
    leaves: list[Any] = []
    parts: list[Rebuild] = []
    for node in nodes:
        some, part = _flatten_dict(node, is_leaf) if is_dict(node) else ([node], next)
        leaves += some
        parts.append(part)
    return leaves, lambda given: jax.tree.unflatten(structure, [part(given) for part in parts])


def _flatten_dict(
    node: dict[object, object], is_leaf: Callable[[object], bool]
) -> tuple[list[Any], Rebuild]:
    leaves, values = flatten(list(node.values()), is_leaf)
    keys, empty = list(node), copy.copy(node)
    empty.clear()
    return leaves, lambda given: empty | dict(zip(keys, values(given), strict=True))


def is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OSUTMm"
    return isinstance(value, jax.Array)


def call_traced(run: RunJaxpr, fn: Callable[..., PyTree], *arguments: object) -> PyTree:
    """`fn(*arguments)`, by `run` on its jaxpr.

    An array keeps its dtype and its weak type, and a NumPy array is converted as `jit` converts it.
    Python's and NumPy's scalars are not traced, so they promote exactly as they do in `fn`.
    """
    leaves, rebuild = flatten(arguments)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if is_array(leaf)}
    returned: list[Any] = []

    def traced(arrays: dict[int, jax.Array]) -> dict[int, jax.Array]:
        results, tree = flatten(fn(*rebuild(iter(replaced(leaves, arrays)))))
        own = {i: r for i, r in enumerate(results) if isinstance(r, jax.Array)}
        returned[:] = [tree, replaced(results, dict.fromkeys(own)), list(own)]
        return own

    with leaks.refused():
        closed = jax.make_jaxpr(traced)(arrays)
    tree, others, positions = returned
    results = map(jnp.asarray, run(closed, list(arrays.values())))
    return tree(iter(replaced(others, dict(zip(positions, results, strict=True)))))


def call_with_objects(
    run: RunJaxpr, fn: Callable[..., PyTree], args: object, kwargs: object
) -> PyTree:
    """`fn(*args, **kwargs)`, by `run`. NNX objects among the arguments keep their updates."""
    leaves, rebuild = flatten((args, kwargs), is_nnx_object)
    objects = {i: leaf for i, leaf in enumerate(leaves) if is_nnx_object(leaf)}
    if not objects:
        return call_traced(run, lambda args, kwargs: fn(*args, **kwargs), args, kwargs)
    nnx, tag = sys.modules["flax.nnx"], object()

    def pure(state: PyTree, others: list[object]) -> PyTree:
        with nnx.merge_context(tag, True) as inner:
            copies = inner.merge(graph, state)
        structure = nnx.graphdef(copies)
        before = {path: jax.tree.leaves(v) for path, v in nnx.to_flat_state(nnx.state(copies))}
        args, kwargs = rebuild(iter(replaced(others, copies)))
        results, tree = flatten(fn(*args, **kwargs), is_nnx_object)
        # An argument that is returned stays the caller's own object.
        originals = {id(own): _Opaque(objects[position]) for position, own in copies.items()}
        results = [originals.get(id(result), result) for result in results]
        if nnx.graphdef(copies) != structure:  # as after `model.eval()`, `sow` or `nnx.pop`
            with nnx.split_context(tag) as inner:
                new_graph, new_state = inner.split(copies)
            return results, _Opaque((tree, new_graph)), new_state
        # Only what changed goes back: under `grad`, the rest may not be written to.
        changed = {
            path: v
            for path, v in nnx.to_flat_state(nnx.state(copies))
            if list(map(id, jax.tree.leaves(v))) != list(map(id, before[path]))
        }
        return results, _Opaque((tree, None)), nnx.from_flat_state(changed)

    with nnx.update_context(tag):
        with nnx.split_context(tag) as outer:
            graph, state = outer.split(objects)
        others = replaced(leaves, dict.fromkeys(objects))
        results, static, updates = call_traced(run, pure, state, others)
        tree, new_graph = static.value
        if new_graph is None:
            for position, update in updates.items():
                nnx.update(objects[position], update)
        else:
            with nnx.merge_context(tag, False) as outer:
                outer.merge(new_graph, updates)  # into the caller's objects
    return tree(r.value if isinstance(r, _Opaque) else r for r in results)


@dataclasses.dataclass(frozen=True)
class _Opaque:
    """Passes a value out of a trace as one leaf, even if it is a pytree."""

    value: Any
