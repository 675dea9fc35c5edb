"""A `Layer`'s options as they are stored: by `jax.export`, and in a pickle.

`encode` and `decode` use JSON values which, unlike a pickle, run no code.
"""

import dataclasses
import functools
import pkgutil
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.scipy import special

from jaxrnn import _bound

T = TypeVar("T")

_ENUMS = {"Precision": lax.Precision, "DotAlgorithmPreset": lax.DotAlgorithmPreset}
_BOUND = {
    cls.__name__: cls
    for cls in (_bound.Formula, _bound.PerDirection, _bound.Join, _bound.Undecided)
}
# JAX's public functions, by module and name. These paths outlast the private ones in `__module__`.
_FUNCTIONS = {
    module.__name__: {name: f for name, f in vars(module).items() if callable(f) and name[0] != "_"}
    for module in (nn, jnp, lax, special)
}


def _public_path(function: object) -> tuple[str, str] | None:
    """For example ("jax.nn", "relu"). None for what is not one of JAX's functions."""
    paths = ((module, name) for module, named in _FUNCTIONS.items() for name in named)
    return next(((m, name) for m, name in paths if _FUNCTIONS[m][name] is function), None)


def encode(option: str, value: Any) -> Any:
    """A plain value as it is, and any other as `[kind, content]`."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _ENUMS.values():
        return [type(value).__name__, value.name]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple):
        kind = "DotAlgorithm" if isinstance(value, lax.DotAlgorithm) else "tuple"
        return [kind, [encode(option, item) for item in value]]
    if type(value) in _BOUND.values():
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return [type(value).__name__, [encode(option, field) for field in fields]]
    if value is float:  # Its width depends on jax_enable_x64.
        return ["float", None]
    if isinstance(value, np.dtype | type):
        return ["dtype", jnp.dtype(value).name]
    if path := _public_path(value):
        return list(path)
    raise TypeError(
        f"Layer: jax.export cannot serialize the option {option}={value!r}. Close over the "
        f"layer, or pass the option in the call: layer(x, {option}=...)."
    )


def decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind == "tuple":
        return tuple(map(decode, content))
    if kind == "DotAlgorithm":
        return lax.DotAlgorithm(*map(decode, content))
    if kind in _BOUND:
        return _BOUND[kind](*map(decode, content))
    if kind in _FUNCTIONS:
        return _FUNCTIONS[kind][content]
    if kind in _ENUMS:
        return _ENUMS[kind][content]
    return float if kind == "float" else jnp.dtype(content)


class _Recipe:
    """A placeholder that is pickled, or deeply copied, as `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._recipe = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._recipe


def picklable(value: Any) -> Any:
    """`value` with each function of a module replaced by a placeholder for its name.

    Pickle stores a plain function by name, but takes apart a wrapper such as `jit` or `custom_jvp`.
    It then fails on the function within, whose name now belongs to the wrapper. `jax.nn.relu` and
    `jnp.sin` are such wrappers.
    """
    if type(value) is tuple:
        return tuple(map(picklable, value))
    if type(value) is dict:
        return {name: picklable(item) for name, item in value.items()}
    if type(value) is _bound.PerDirection:
        return _bound.PerDirection(picklable(value.forward), picklable(value.backward))
    if type(value) in (functools.partial, jax.tree_util.Partial):
        function, arguments, keywords = picklable((value.func, value.args, value.keywords))
        return _Recipe(functools.partial(value.__class__, **keywords), function, *arguments)
    if callable(value) and (path := _public_path(value) or _path_of_wrapper(value)):
        return _Recipe(pkgutil.resolve_name, ":".join(path))
    return value


def shallow_copy(owner: T) -> T:
    """The `__copy__` of a class whose `__getstate__` has placeholders, which a copy would keep."""
    other = object.__new__(type(owner))
    vars(other).update(vars(owner))
    return other


def _path_of_wrapper(function: object) -> tuple[str, str] | None:
    """The module and name of a user's decorated function, if it is found there."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    is_there = getattr(sys.modules.get(module), name, None) is function
    return (module, name) if is_there and not isinstance(function, FunctionType | type) else None
