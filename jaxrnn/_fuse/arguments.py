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
Placed = dict[int, jax.Array]  # the arrays among some leaves, by their places
Objects = dict[int, object]  # the NNX objects among the arguments, by their places

_KERAS_MASKING = "keras.src.backend.common.masking"
_IS_TRACED = (
    "jaxrnn.fuse traces its function as jax.jit does, so no array has a value there. Wrap a "
    "smaller function that holds the loop, and pass sizes and flags as Python numbers."
)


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

    # JAX's errors give this function's name as that of what was being traced.
    def fn_under_fuse(tracers: Placed) -> tuple[Placed, Placed]:
        _set_keras_masks(tracers, _keras_masks(arrays))
        results, tree = flatten(fn(*rebuild(iter(replaced(leaves, tracers)))))
        own = {i: r for i, r in enumerate(results) if isinstance(r, jax.Array)}
        returned[:] = [tree, replaced(results, dict.fromkeys(own))]
        return own, _keras_masks(own)

    try:
        with leaks.refused():
            closed, shapes = jax.make_jaxpr(fn_under_fuse, return_shape=True)(arrays)
    except jax.errors.JAXTypeError as error:  # such as `float(x)` of a tracer
        if _IS_TRACED not in getattr(error, "__notes__", ()):
            error.add_note(_IS_TRACED)
        raise
    outputs = map(jnp.asarray, run(closed, list(arrays.values())))
    own, masks = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    _set_keras_masks(own, masks)
    tree, others = returned
    return tree(iter(replaced(others, own)))


def _keras_masks(arrays: Placed) -> Placed:
    """Keras hangs a padding mask on the array object itself, so a new tracer for it has none."""
    if (masking := sys.modules.get(_KERAS_MASKING)) is None:
        return {}
    return {i: m for i, a in arrays.items() if (m := masking.get_keras_mask(a)) is not None}


def _set_keras_masks(arrays: Placed, masks: Placed) -> None:
    for i, mask in masks.items():
        sys.modules[_KERAS_MASKING].set_keras_mask(arrays[i], mask)


def call_with_objects(
    run: RunJaxpr, fn: Callable[..., PyTree], args: object, kwargs: object
) -> PyTree:
    """`fn(*args, **kwargs)`, by `run`. NNX objects among the arguments keep their updates."""
    leaves, rebuild = flatten((args, kwargs), is_nnx_object)
    objects = {i: leaf for i, leaf in enumerate(leaves) if is_nnx_object(leaf)}
    if not objects:
        return call_traced(run, lambda args, kwargs: fn(*args, **kwargs), args, kwargs)

    def of_objects(objects: Objects, others: list[object]) -> PyTree:
        args, kwargs = rebuild(iter(replaced(others, objects)))
        return fn(*args, **kwargs)

    return _call_on_copies(run, of_objects, objects, replaced(leaves, dict.fromkeys(objects)))


@dataclasses.dataclass(frozen=True)
class _Own:
    """Stands among the results for an NNX object that is an argument, or a part of one."""

    path: tuple[object, ...]


def _call_on_copies(
    run: RunJaxpr, fn: Callable[..., PyTree], objects: Objects, others: list[object]
) -> PyTree:
    """Traces `fn` on copies of the NNX objects, and then does to the originals what it did."""
    nnx, tag = sys.modules["flax.nnx"], object()
    static: dict[str, Any] = {}  # what the trace finds beside its arrays

    def pure(values: PyTree, others: list[object]) -> PyTree:
        with nnx.merge_context(tag, True) as inner:
            copies = inner.unflatten(graph, values)  # `merge` would copy a variable's `jax.Ref` too
        structure = nnx.graphdef(copies)
        before = {path: jax.tree.leaves(v) for path, v in nnx.to_flat_state(nnx.state(copies))}
        results, static["tree"] = flatten(fn(copies, others), is_nnx_object)
        if any(map(is_nnx_object, results)):
            own = {id(x): _Own(path) for path, x in nnx.iter_graph(copies) if is_nnx_object(x)}
            results = [own.get(id(result), result) for result in results]
        if nnx.graphdef(copies) != structure:  # as after `model.eval()`, `sow` or `nnx.pop`
            with nnx.split_context(tag) as inner:
                static["graph"], whole = inner.flatten(copies, with_paths=False)
            return results, whole
        # Only what changed goes back: under `grad`, the rest may not be written to.
        changed = {
            path: v
            for path, v in nnx.to_flat_state(nnx.state(copies))
            if list(map(id, jax.tree.leaves(v))) != list(map(id, before[path]))
        }
        return results, nnx.from_flat_state(changed)

    with nnx.update_context(tag):
        with nnx.split_context(tag) as outer:
            graph, values = outer.flatten(objects, with_paths=False)
        results, updates = call_traced(run, pure, values, others)
        if "graph" in static:
            with nnx.merge_context(tag, False) as outer:
                outer.unflatten(static["graph"], updates)  # into the originals
        else:
            for position, update in updates.items():
                nnx.update(objects[position], update)
    if any(isinstance(result, _Own) for result in results):
        parts = dict(nnx.iter_graph(objects))
        results = [parts[r.path] if isinstance(r, _Own) else r for r in results]
    return static["tree"](iter(results))
