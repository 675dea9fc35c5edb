"""Passes NNX objects through a trace, so that they keep their updates as under `nnx.jit`."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxrnn._core.jaxprs import replaced
from jaxrnn._core.types import PyTree
from jaxrnn._fuse.arguments import call_traced, flatten
from jaxrnn._fuse.containers import RunJaxpr

Objects = dict[int, object]  # the NNX objects among the arguments, by their places


def is_nnx_object(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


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
