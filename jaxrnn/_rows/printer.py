"""Prints one row's step: a rule for each operation, from `LazyArray`s to a `LazyArray`."""

import collections
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrnn._rows import indices, reductions, spelling, windows
from jaxrnn._rows.arrays import Scan, others
from jaxrnn._rows.carries import CarryStorage
from jaxrnn._rows.code import Code, Indices, LazyArray, Line
from jaxrnn._rows.indices import Index
from jaxrnn._step.step import Value, ordered

_BOOL, _INDEX = np.dtype(bool), np.dtype("int32")
_SMALL = 2**24  # integers up to this size are followed as indices, and no sum of two overflows
_DEEPEST = 40  # operations that are computed on demand, one within the other
_WORTH_KEEPING = 6  # instructions for each element, of an array that has several readers
# Each comparison of a with b, as the least and the most that a - b is where it holds.
_COMPARISONS = {
    "lt": (-math.inf, -1),
    "le": (-math.inf, 0),
    "eq": (0, 0),
    "ge": (0, math.inf),
    "gt": (1, math.inf),
}


def run(code: Code, roots: Sequence[Value], given: Mapping[Value, LazyArray]) -> list[LazyArray]:
    values, known = ordered(roots), dict(given)
    readers = collections.Counter([*roots, *(arg for value in values for arg in value.args)])
    results: dict[Value, list[LazyArray]] = {}
    for value in values:
        rule = code.rules.get(value.op) or _RULES.get(value.op, _elementwise)
        if value.op == "scan":
            results[value] = rule(code, value, *(known[arg] for arg in value.args))
        elif value.op == "result":
            known[value] = results[value.args[0]][value.params[0]]
        elif value.op != "port":
            array = rule(code, value, *(known[arg] for arg in value.args))
            known[value] = _settled(code, value, array, readers[value])
    return [known[root] for root in roots]


def _settled(code: Code, value: Value, array: LazyArray, readers: int) -> LazyArray:
    """The array, kept if its readers would otherwise each compute too much of it again."""
    if array.update and array.update.is_of_buffer:
        return array
    if readers > 1 and code.team > 1 and array.cost >= _WORTH_KEEPING and value.op != "broadcast":
        array = code.held(array)
    return code.keep(array) if array.depth > _DEEPEST else array


# Elementwise operations.


def integer(code: Code, index: Index, dtype: np.dtype) -> str:
    text = f"{spelling.TYPES[dtype]}({index})"
    code.ready[text] = code.when(index)
    is_small = max(-indices.low(index), indices.high(index)) < _SMALL
    if dtype.kind == "i" and dtype.itemsize >= 4 and is_small:
        code.integers[text] = index
    return text


def _constant(code: Code, value: Value) -> LazyArray:
    if value.dtype.kind == "i" and abs(value.number) < _SMALL:
        text = integer(code, int(value.number), value.dtype)
    else:
        text = spelling.literal(value.number, value.dtype)
    return LazyArray(value.shape, value.dtype, lambda _: text)


def _iota(code: Code, value: Value) -> LazyArray:
    def at(index: Indices) -> str:
        return convert(
            code, integer(code, index[value.params[0].axis], _INDEX), _INDEX, value.dtype
        )

    return LazyArray(value.shape, value.dtype, at)


def convert(code: Code, number: str, source: np.dtype, dtype: np.dtype, rounds: bool = True) -> str:
    if number in code.integers and dtype.kind == "i":
        return integer(code, code.integers[number], dtype)
    text = number
    if spelling.TYPES[source] != spelling.TYPES[dtype]:
        text = f"convert<{spelling.TYPES[dtype]}>({text})"
    text = spelling.rounded(text, dtype) if rounds and source != dtype else text
    return number if text == number else code.let(dtype, text, code.when(number) + 8)


def _folded(code: Code, value: Value, numbers: Sequence[str]) -> str | None:
    """Arithmetic on indices is done while printing, so that a mask made of `iota` costs nothing."""
    if len(numbers) != 2 or not all(number in code.integers for number in numbers):
        return None
    a, b = (code.integers[number] for number in numbers)
    if value.op in ("add", "sub"):
        return integer(code, getattr(operator, value.op)(a, b), value.dtype)
    if value.op in _COMPARISONS:
        (least, most), low, high = _COMPARISONS[value.op], indices.low(a - b), indices.high(a - b)
        if least <= low and high <= most:
            return "true"
        if high < least or most < low:
            return "false"
    return None


def _elementwise(code: Code, value: Value, *operands: LazyArray) -> LazyArray:
    """A sum absorbs its first product, kept or not, so that every kernel gives it the same bits."""
    name, dtype = spelling.function_of(value), value.dtype
    operands = tuple(code.reused(a, math.prod(value.shape)) for a in operands)
    absorbed = next((a for a in operands if a.factors and name in ("add", "sub")), None)

    def numbers(index: Indices) -> list[str]:
        return [a.at(a.fitted(index)) for a in operands]

    def at(index: Indices) -> str:
        if absorbed and absorbed.factors:
            side = operands.index(absorbed)
            (a, b), other = absorbed.factors(absorbed.fitted(index)), operands[1 - side]
            c = other.at(other.fitted(index))
            if name == "sub":
                a, c = (code.call("neg", dtype, a), c) if side else (a, code.call("neg", dtype, c))
            return code.call("fma", dtype, a, b, c)
        given = numbers(index)
        if name == "convert_element_type":
            return convert(code, given[0], operands[0].dtype, dtype)
        if name == "bitcast":
            text = f"bits_as<{spelling.TYPES[dtype]}>({given[0]})"
            return code.let(dtype, text, code.when(*given), 0)
        return _folded(code, value, given) or code.call(name, dtype, *given)

    array = code.lazy(value.shape, dtype, at, spelling.cost(name, dtype)[1], operands)
    array.factors = numbers if name == "mul" and dtype in spelling.FUSES else None
    return array


def _select(code: Code, value: Value, which: LazyArray, *cases: LazyArray) -> LazyArray:
    which, *reused = (code.reused(a, math.prod(value.shape)) for a in (which, *cases))

    def at(index: Indices) -> str:
        def case(k: int) -> str:
            return reused[k].at(reused[k].fitted(index))

        choice = which.at(which.fitted(index))
        if choice in ("false", "true"):
            return case(min(choice == "true", len(cases) - 1))
        chosen = case(0)
        for k in range(1, len(cases)):
            condition = choice
            if which.dtype != _BOOL:
                condition = code.call("ge", _BOOL, choice, spelling.literal(k, which.dtype))
            chosen = code.select([condition], value.dtype, case(k), chosen)
        return chosen

    return code.lazy(value.shape, value.dtype, at, 1, [which, *reused])


# Operations that only move elements.


def _view(value: Value, x: LazyArray, source: Callable[[Indices], Indices]) -> LazyArray:
    return LazyArray(
        value.shape, value.dtype, lambda index: x.at(source(index)), x.cost, x.depth + 1
    )


def _broadcast(code: Code, value: Value, x: LazyArray) -> LazyArray:
    axes, x = value.params[0].axes, code.reused(x, math.prod(value.shape))
    return _view(value, x, lambda index: x.fitted(tuple(index[k] for k in axes)))


def _reshape(code: Code, value: Value, x: LazyArray) -> LazyArray:
    return _view(value, x, lambda index: indices.reshaped(index, value.shape, x.shape))


def _slice(code: Code, value: Value, x: LazyArray) -> LazyArray:
    spans = list(zip(value.params[0].starts, value.params[0].strides, strict=True))
    return _view(
        value, x, lambda index: tuple(i * by + a for i, (a, by) in zip(index, spans, strict=True))
    )


def _pad(code: Code, value: Value, x: LazyArray, fill: LazyArray) -> LazyArray:
    def at(index: Indices) -> str:
        source, conditions = [], []
        for i, size, (before, _, gap) in zip(index, x.shape, value.params[0].widths, strict=True):
            i -= before
            inside = indices.inside(i, (size - 1) * (gap + 1) + 1)
            if inside is None or (isinstance(i, int) and i % (gap + 1)):
                return fill.at(())
            conditions += inside + [f"{i} % {gap + 1} == 0"] * (gap > 0 and not isinstance(i, int))
            source.append(i // (gap + 1))
        return code.select(conditions, x.dtype, x.at(x.fitted(tuple(source))), fill.at(()))

    return code.lazy(value.shape, value.dtype, at, 1, [x, fill])


def _concatenate(code: Code, value: Value, *parts: LazyArray) -> LazyArray:
    axis = value.params[0].axis
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))

    def at(index: Indices) -> str:
        chosen = None
        for part, start in zip(parts, starts, strict=False):
            i = index[axis] - start
            if indices.inside(i, part.shape[axis]) is not None:
                number = part.at(part.fitted((*index[:axis], i, *index[axis + 1 :])))
                chosen = code.select([f"{i} >= 0"], value.dtype, number, chosen or number)
        return chosen or spelling.literal(0, value.dtype)

    return code.lazy(value.shape, value.dtype, at, 1, parts)


# Reductions and products.


def _reduce(code: Code, value: Value, x: LazyArray) -> LazyArray:
    op = value.params[0]
    kept = others(len(x.shape), op.axes)
    order = np.argsort([*kept, *op.axes])
    over = tuple(x.shape[k] for k in op.axes)

    def source(index: Indices, within: Indices) -> Indices:
        both = index + within
        return tuple(both[k] for k in order)

    if math.prod(over) == 1:
        return _view(value, x, lambda index: source(index, (0,) * len(over)))

    def term(index: Indices, within: Indices) -> Sequence[str]:
        if x.factors and x.cost and op.join == "add":  # and the product is not kept
            return x.factors(source(index, within))
        return [x.at(source(index, within))]

    return reductions.reduced(code, value.shape, value.dtype, over, op.join, term)


def _dot(code: Code, value: Value, *sides: LazyArray) -> LazyArray:
    groups, dtype = list(value.params[0].groups(value)), value.dtype
    over = tuple(sides[0].shape[group[0][1]] for group in groups[len(value.shape) :])
    place = {member: k for k, group in enumerate(groups) for member in group}
    sides = tuple(code.reused(x, math.prod(value.shape + over)) for x in sides)

    def factors(index: Indices, within: Indices = ()) -> list[str]:
        both = index + (within or (0,) * len(over))
        numbers = (
            x.at(tuple(both[place[side, k]] for k in range(len(x.shape))))
            for side, x in enumerate(sides)
        )
        pairs = zip(numbers, sides, strict=True)
        return [convert(code, number, x.dtype, dtype, rounds=False) for number, x in pairs]

    if math.prod(over) > 1:
        return reductions.reduced(code, value.shape, dtype, over, "add", factors)
    array = code.lazy(value.shape, dtype, lambda i: code.call("mul", dtype, *factors(i)), 1, sides)
    array.factors = factors if dtype in spelling.FUSES else None
    return array


# Loops.


def inner_scan(
    code: Code,
    scan: Scan,
    operands: Sequence[LazyArray],
    unrolled: int = 1,
    drain: Callable[[Index, dict[int, LazyArray]], None] | None = None,
) -> list[LazyArray]:
    """`drain` is called in each step, with its index and its results."""
    consts, first, xs = (operands[part] for part in scan.apart(operands))
    consts, xs = [code.held(a) for a in consts], [code.held(a) for a in xs]
    carries, counter, last = CarryStorage(code, scan, first), code.name("j"), scan.length - 1
    stacks = [code.memory((scan.length, *y.shape), y.dtype) for y in scan.body.outputs["ys"]]
    code.inner_words = max(code.inner_words, carries.words)
    opening = Line(
        f"#pragma unroll {unrolled}\nfor (int {counter} = 0; {counter} <= {last}; ++{counter}) {{",
        True,
    )
    with carries.loop(opening, scan.length) as state:
        time = indices.variable(counter, 0, last, code.latest)
        time = last - time if scan.reverse else time

        def now(x: LazyArray) -> LazyArray:
            return LazyArray(x.shape[1:], x.dtype, lambda i: x.at((time, *i)), x.cost, x.depth + 1)

        given = dict(zip(scan.ports, [*consts, *state, *map(now, xs)], strict=True))
        results = run(code, scan.outputs, given)
        for stack, y in zip(stacks, results[len(first) :], strict=True):
            code.fill(stack, y, time)
        if drain:
            drain(time, dict(enumerate(results)))
        carries.write(results[: len(first)])
    ys = zip(stacks, scan.body.outputs["ys"], strict=True)
    return [*carries.read(), *(code.reader(stack, (scan.length, *y.shape)) for stack, y in ys)]


_RULES: dict[str, Callable[..., Any]] = {
    "broadcast": _broadcast,
    "concatenate": _concatenate,
    "constant": _constant,
    "dot": _dot,
    "gather": windows.gather,
    "iota": _iota,
    "pad": _pad,
    "reduce": _reduce,
    "reshape": _reshape,
    "scan": lambda code, value, *operands: inner_scan(code, value.params[0], operands),
    "scatter": windows.scatter,
    "select_n": _select,
    "slice": _slice,
    "stop_gradient": lambda code, value, x: _view(value, x, lambda index: index),
}
