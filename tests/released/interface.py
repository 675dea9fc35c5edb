"""The public interface as plain data."""

import dataclasses
import importlib
import inspect

import numpy as np

import jaxrnn

MODULES = ("jaxrnn", "jaxrnn.compat", "jaxrnn.convert", "jaxrnn.linen", "jaxrnn.nnx")


def _parameter(p):
    """Such as "KEYWORD_ONLY merge='concat'"."""
    if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
        return p.kind.name
    if p.default is p.empty:
        return f"{p.kind.name} {p.name}"
    if p.default is None or isinstance(p.default, int | float | str):
        return f"{p.kind.name} {p.name}={p.default!r}"
    return f"{p.kind.name} {p.name}={getattr(p.default, '__name__', type(p.default).__name__)}"


def _parameters(function):
    return [_parameter(p) for p in inspect.signature(function).parameters.values()]


def _signatures(name, value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return {name: []}
    if not inspect.isclass(value) or issubclass(value, tuple):
        return {name: _parameters(value)}
    ours = [vars(base) for base in value.__mro__ if base.__module__.startswith("jaxrnn")]
    methods = [m for m in ("__init__", "__call__", "set_view") if any(m in own for own in ours)]
    found = {f"{name}.{method}": _parameters(getattr(value, method)) for method in methods}
    # A constructor's **options go to its base's.
    for base in ours[1:]:
        if "VAR_KEYWORD" in found.get(f"{name}.__init__", ()) and "__init__" in base:
            own = found[f"{name}.__init__"]
            own += [
                p for p in _parameters(base["__init__"]) if "KEYWORD_ONLY" in p and p not in own
            ]
    return found


def describe(module_name):
    """Each public function and method of the module, with its parameters."""
    module = importlib.import_module(module_name)
    found = (_signatures(name, getattr(module, name)) for name in module.__all__)
    return {name: parameters for signatures in found for name, parameters in signatures.items()}


def describe_record():
    """The fields of an `explain` record and their types, in order."""
    (record,) = jaxrnn.explain(jaxrnn.sequence_expand, np.ones(1, "f4"), 2)
    return [
        f"{f.name}: {type(getattr(record, f.name)).__name__}" for f in dataclasses.fields(record)
    ]
