"""Traces a function as `jit` would, but passes in and out what is not an array as it is."""

import collections
import copy
import functools
import inspect
import sys
import types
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

_JAX_VALUES = (jax.Array, jax.Ref, jax.core.Tracer)
_DEEPEST_OBJECT = 32  # objects within objects, in a result
_KERAS_MASKING = "keras.src.backend.common.masking"
_IS_TRACED = (
    "jaxrnn.fuse traces its function as jax.jit does, so no array has a value there. Wrap a "
    "smaller function that holds the loop, and pass sizes and flags as Python numbers."
)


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


def _flatten_result(result: object, closed: set[int], depth: int = 0) -> tuple[list[Any], Rebuild]:
    """As `flatten`, but it also opens an object that is no pytree and holds a tracer.

    `fn` may return a plain dataclass or a policy's distribution, whose tracers would otherwise
    outlive the trace. Distrax's objects are opened so too: as pytrees, they keep bound methods, and
    the tracers behind those, among their static data. `closed` has the identities of the objects
    that are left as they are, and gains those that hold no tracer.
    """
    distrax = sys.modules.get("distrax")
    opened = (distrax.Distribution, distrax.Bijector) if distrax else ()
    nodes, rebuild = flatten(result, lambda node: isinstance(node, opened))
    leaves: list[Any] = []
    parts: list[Rebuild] = []
    for node in nodes:
        some = [node]
        part: Rebuild = next
        if depth < _DEEPEST_OBJECT and id(node) not in closed and (held := _held_by(node)):
            closed.add(id(node))  # it may hold itself
            inner, contents = _flatten_result(held, closed, depth + 1)
            if any(isinstance(leaf, jax.core.Tracer) for leaf in inner):
                some, part = inner, functools.partial(_copy_with, node, contents)
                closed.remove(id(node))
        leaves += some
        parts.append(part)
    return leaves, lambda given: rebuild(iter([part(given) for part in parts]))


def _held_by(value: object) -> dict[str, object]:
    """The attributes of an object in which it may keep arrays."""
    if inspect.ismethod(value):
        return {"__self__": value.__self__}
    is_code = inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value)
    return {} if is_code or isinstance(value, _JAX_VALUES) else getattr(value, "__dict__", {})


def _copy_with(original: object, contents: Rebuild, leaves: Iterator[object]) -> object:
    if inspect.ismethod(original):
        return types.MethodType(original.__func__, contents(leaves)["__self__"])
    twin = copy.copy(original)
    vars(twin).update(contents(leaves))
    return twin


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
        result = fn(*rebuild(iter(replaced(leaves, tracers))))
        results, tree = _flatten_result(result, set(map(id, leaves)))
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
