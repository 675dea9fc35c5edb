"""Rewrites an elementwise value as it is read.

XLA makes most of these rewrites too, and programs rely on them: `mask * x` hides a NaN, and
`log(exp(x))` does not overflow. What is finite in the compiled loop must stay so.
"""

import dataclasses

from jaxrnn._rows.arrays import Scatter
from jaxrnn._step.step import Value, apply, constant


def simplified(value: Value) -> Value:
    args = value.args
    if value.op == "add":
        return _added_in_place(*args) or _added_in_place(*args[::-1]) or value
    if not value.is_float:
        return value
    if value.op == "mul" and (selected := _selected(*args) or _selected(*args[::-1])):
        return selected
    return _without_overflow(value) or value


def _added_in_place(table: Value, other: Value) -> Value | None:
    """`table + zeros.at[i].add(g)` as `table.at[i].add(g)`. It is the gradient of `table[i]`."""
    if other.op != "scatter" or other.args[1].number != 0 or table.shape != other.shape:
        return None
    (starts, _, contents), op = other.args, other.params[0]
    if op.join != "add" and (op.join or op.windows.count(starts.shape) > 1):
        return None
    return Scatter(op.windows, "add").of([starts, table, contents], table.dtype, table.shape)


def _as_boolean(mask: Value) -> Value | None:
    """The booleans that the value was converted from, moved as it was."""
    if mask.op == "convert_element_type":
        return mask.args[0] if mask.args[0].dtype == bool else None
    if mask.op in ("broadcast", "reshape", "slice") and (source := _as_boolean(mask.args[0])):
        return dataclasses.replace(mask, args=(source,), dtype=source.dtype)
    return None


def _selected(mask: Value, x: Value) -> Value | None:
    truths = _as_boolean(mask)
    return truths and apply("select_n", truths, constant(0, x.dtype), x)


def _without_overflow(value: Value) -> Value | None:
    pattern, first = (value.op, *(arg.op for arg in value.args)), value.args[0]
    if pattern == ("log", "exp"):
        return first.args[0]
    if pattern in (("mul", "exp", "exp"), ("div", "exp", "exp")):
        exponents = (arg.args[0] for arg in value.args)
        return apply("exp", apply("add" if value.op == "mul" else "sub", *exponents))
    if pattern[:2] == ("pow", "exp"):
        return apply("exp", apply("mul", first.args[0], value.args[1]))
    if pattern == ("sqrt", "mul") and first.args[0] is first.args[1]:
        return apply("abs", first.args[0])
    return None
