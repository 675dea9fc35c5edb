"""Reads a scan's body as a step, in the operations of `arrays` and the elementwise ones.

Calls and custom functions are written out, without their rules. Every branch of a `cond` is
computed, and one is selected. An equation that no kernel can run becomes a `Foreign` call, which
`hoisting` may yet move out of the loop.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxrnn._core import hijax, jaxprs
from jaxrnn._rows import arrays, complex_functions, expansions, spelling
from jaxrnn._rows.arrays import Broadcast, Foreign, Reduce, Reshape, Scan, Slice, Windows
from jaxrnn._rows.simplifying import simplified
from jaxrnn._step.operations import ALIASES, OPERATIONS
from jaxrnn._step.step import Step, UnsupportedStep, Value, apply, constant, ordered, rewritten

MOST_VALUES = 20_000  # in a step, with its calls and expansions written out
_CALLS = jaxprs.CALLS | {"custom_jvp_call", "custom_vjp_call"}
_IDENTITIES = {
    "copy", "mesh_cast", "name", "optimization_barrier", "pvary", "reshard", "sharding_constraint",
    "tag",
}  # fmt: skip
_IMMOVABLE = ("ffi_call", "pure_callback", "rng_bit_generator", "rng_uniform", "while")
_NO_MESH = jax.sharding.AbstractMesh((), ())
EquationParams = Mapping[str, Any]


def _type(atom: Var | Literal) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def _port(like: ShapedArray | Value | Array) -> Value:
    return Value("port", (), (None,), like.dtype, tuple(like.shape))


def _ints(numbers: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, numbers))


def call(op: Scan | Foreign, args: Sequence[Value], results: Sequence[Any]) -> list[Value]:
    """The results, like the given arrays or types, of a new call."""
    whole = Value(type(op).__name__.lower(), tuple(args), (op,), np.dtype("void"))
    return [Value("result", (whole,), (i,), r.dtype, tuple(r.shape)) for i, r in enumerate(results)]


def free_values(values: Sequence[Value]) -> set[Value]:
    """Those that are better made where they are read than kept: broadcasts, and patterns."""
    patterns: set[Value] = set()
    for value in values:
        is_light = value.op in OPERATIONS and OPERATIONS[value.op].cost == "cheap"
        is_layout = value.op in ("broadcast", "constant", "iota")
        if (is_light or is_layout) and patterns.issuperset(value.args):
            patterns.add(value)
    return patterns | {value for value in values if value.op == "broadcast"}


def dependents(values: Sequence[Value], sources: Sequence[Value]) -> set[Value]:
    """The sources, and those of the ordered values that need any of them."""
    found = set(sources)
    for value in values:
        if not found.isdisjoint(value.args):
            found.add(value)
    return found


def can_move(eqn: JaxprEqn) -> bool:
    """Whether it does the same for all steps at once, and is harmless in an untaken branch.

    A `while_loop` there might never end. Only threefry draws the same bits under `vmap`.
    """
    dtypes = (str(getattr(v.aval, "dtype", "")) for v in (*eqn.invars, *eqn.outvars))
    has_other_keys = any(name.startswith("key<") and name != "key<fry>" for name in dtypes)
    return not (has_other_keys or eqn.primitive.name in _IMMOVABLE)


class ScanReader:
    def __init__(self, platform: str) -> None:
        self.platform, self.count = platform, 0
        self.literals: dict[Value, Array] = {}  # the arrays that the jaxprs hold, by their ports
        self.varying: set[Value] = set()  # from step to step, of any loop
        self.path: list[JaxprEqn] = []  # the equation that is being read, after those that hold it

    def scan(self, eqn: JaxprEqn, masks: Sequence[int]) -> Scan:
        """The outermost one. Its last constants are the `literals`."""
        first, _ = jaxprs.scan_counts(eqn)
        consts = [_port(_type(v)) for v in eqn.invars[:first]]
        read = [
            converted(apply("ne", const, 0), const.dtype) if k in masks else const
            for k, const in enumerate(consts)
        ]
        inputs, outputs = self._body(eqn, read)
        step = Step({"consts": [*consts, *self.literals], **inputs}, outputs)
        return Scan(step, eqn.params["length"], eqn.params["reverse"])

    def _body(
        self, eqn: JaxprEqn, consts: Sequence[Value]
    ) -> tuple[dict[str, list[Value]], dict[str, list[Value]]]:
        body, (first, count) = eqn.params["jaxpr"], jaxprs.scan_counts(eqn)
        ports = [_port(_type(v)) for v in jaxprs.opened(body)[0].invars[first:]]
        self.varying.update(ports)
        results = self._inline(body, [*consts, *ports])
        inputs = {"carries": ports[:count], "xs": ports[count:]}
        return inputs, {"carries": results[:count], "ys": results[count:]}

    def _inner_scan(self, eqn: JaxprEqn, args: Sequence[Value]) -> list[Value]:
        """What is the same in all of its steps is computed before it, and passed as a constant."""
        first, _ = jaxprs.scan_counts(eqn)
        inputs, outputs = self._body(eqn, args[:first])
        roots = [*outputs["carries"], *outputs["ys"]]
        values = ordered(roots)
        inside = dependents(values, [*inputs["carries"], *inputs["xs"]]) | free_values(values)
        outside = set(values) - inside
        kept = ordered(roots, outside)
        captured = {value: _port(value) for value in kept if value in outside}
        new = rewritten(kept, captured)
        outputs = {name: [new[v] for v in some] for name, some in outputs.items()}
        body = Step({"consts": list(captured.values()), **inputs}, outputs)
        scan = Scan(body, eqn.params["length"], eqn.params["reverse"])
        return call(scan, [*captured, *args[first:]], list(map(_type, eqn.outvars)))

    def _literal(self, array: Any, aval: ShapedArray) -> Value:
        if not aval.shape and not isinstance(array, jax.Array):
            return constant(np.asarray(array, aval.dtype).item(), aval.dtype)
        self.literals[made := _port(aval)] = array
        return made

    def _inline(self, closed: ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
        jaxpr, consts = jaxprs.opened(closed)
        known = dict(zip(jaxpr.invars, args, strict=True))
        for variable, array in zip(jaxpr.constvars, consts, strict=True):
            known[variable] = self._literal(array, _type(variable))

        def read(atom: Var | Literal) -> Value:
            value = (
                self._literal(atom.val, _type(atom)) if isinstance(atom, Literal) else known[atom]
            )
            if value.op not in ("broadcast", "constant"):
                return value
            # Each reader gets a copy, or the value's new axes would tie those of all its readers.
            copy = dataclasses.replace(value)
            self.varying.update([copy] if value in self.varying else [])
            return copy

        for eqn in hijax.equations(jaxpr):
            given = list(map(read, eqn.invars))
            varies = not self.varying.isdisjoint(given)
            self.path.append(eqn)
            results = self._equation(eqn, given, varies)
            self.path.pop()
            self.varying.update(r for r in results if varies and r.op not in ("constant", "port"))
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: JaxprEqn, args: list[Value], varies: bool) -> list[Value]:
        name, params, types = eqn.primitive.name, eqn.params, list(map(_type, eqn.outvars))
        self.count += 1
        if self.count > MOST_VALUES:
            raise UnsupportedStep(f"its step has more than {MOST_VALUES} operations, the limit")
        if name in _CALLS:
            return self._inline(params.get("call_jaxpr") or params["jaxpr"], args)
        if name in _IDENTITIES:
            return args
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            own = [*args[start : start + lengths.solve], *args[sum(lengths) :]]
            return self._inline(params["jaxprs"].solve, own)
        if name == "cond" and (platforms := params.get("branches_platforms")):
            fits = [some is None or self.platform in some for some in platforms]
            return self._inline(params["branches"][fits.index(True)], args[1:])
        if why := self._why_foreign(eqn, varies):
            foreign = Foreign(eqn, why, tuple(self.path[-2::-1]))
            if not all(map(can_move, jaxprs.nested(eqn))):
                raise UnsupportedStep(f"a row kernel cannot compute {foreign}")
            return call(foreign, args, types)
        if types and all(aval.size == 0 for aval in types):
            return [constant(0, aval.dtype, aval.shape) for aval in types]
        if name == "scan":
            return self._inner_scan(eqn, args)
        if name == "cond":
            cases = [self._inline(branch, args[1:]) for branch in params["branches"]]
            return [apply("select_n", args[0], *some) for some in zip(*cases, strict=True)]
        shapes = tuple(jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args)
        if function := expansions.EXPANSIONS.get(name):
            return self._inline(_expanded(function, shapes, tuple(params.items())), args)
        if name in complex_functions.FUNCTIONS and types[0].dtype.kind == "c":
            return self._inline(_expanded(complex_functions.FUNCTIONS[name], shapes, ()), args)
        rule = _RULES.get(name, functools.partial(_elementwise, ALIASES.get(name, name)))
        return [rule(params, types[0], *args)]

    def _why_foreign(self, eqn: JaxprEqn, varies: bool) -> str | None:
        name, params = ALIASES.get(eqn.primitive.name, eqn.primitive.name), eqn.params
        dtypes = [getattr(v.aval, "dtype", None) for v in (*eqn.invars, *eqn.outvars)]
        what = f"`{name}`"
        if odd := [dtype for dtype in dtypes if dtype not in spelling.TYPES]:
            return f"{what} on the type {odd[0]}"
        if name in ("cond", "scan", *expansions.LONG):
            is_empty = params.get("length") == 0
            return what if is_empty or not varies else None
        if name == "bitcast_convert_type" and {d.itemsize for d in dtypes} not in ({4}, {8}):  # type: ignore[union-attr]
            return f"{what} of other than 32 or 64 bits"
        if name == "scatter" and params["update_jaxpr"] is not None:
            return "`.at[].apply`"
        if name in ("dot_general", "gather") and any(_type(v).size == 0 for v in eqn.invars):
            return f"{what} of an empty array"
        if name == "dot_general" and _sums_in_float64(params["precision"]) and dtypes[-1] != "f8":
            return "a product that is to be summed in float64"
        if name == "gather" and params["mode"].name == "ONE_HOT":
            return f"{what} by one-hot vectors"
        is_complex = any(np.dtype(dtype).kind == "c" for dtype in dtypes)
        if name in _RULES or name in expansions.EXPANSIONS:
            can_be_complex = not name.endswith(("max", "min", "_to", "top_k"))
        elif spelling.is_spelled(name):
            can_be_complex = name in spelling.COMPLEX or name in complex_functions.FUNCTIONS
        else:
            return what
        return f"{what} of complex numbers" if is_complex and not can_be_complex else None


def _sums_in_float64(precision: object) -> bool:
    return getattr(precision, "accumulation_type", None) == np.float64


@functools.lru_cache(maxsize=256)
def _expanded(
    function: Callable[..., Any],
    shapes: tuple[jax.ShapeDtypeStruct, ...],
    params: tuple[tuple[str, Any], ...],
) -> ClosedJaxpr:
    with (
        jax.sharding.use_abstract_mesh(_NO_MESH),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        return jax.make_jaxpr(functools.partial(function, **dict(params)))(*shapes)


# From an equation's parameters, its result's type and its operands, to the result.


def converted(x: Value, dtype: np.dtype) -> Value:
    return x if x.dtype == dtype else apply("convert_element_type", x, params=(dtype,))


def _elementwise(name: str, params: EquationParams, aval: ShapedArray, *args: Value) -> Value:
    if name in arrays.LaxFunction.NAMES:
        return arrays.LaxFunction(name).of(args, aval.dtype, aval.shape)
    if name in ("mul", "pow"):  # whose operands may have other types than the result
        args = tuple(converted(arg, aval.dtype) for arg in args)
    kept = tuple(params[key] for key in OPERATIONS[name].parameters)
    return simplified(Value(name, args, kept, aval.dtype, aval.shape))


def broadcast(x: Value, axes: Sequence[int], shape: Sequence[int]) -> Value:
    if x.op == "constant":
        return constant(x.number, x.dtype, tuple(shape))
    if x.op == "broadcast":
        x, axes = x.args[0], [axes[k] for k in x.params[0].axes]
    return Broadcast(_ints(axes)).of([x], x.dtype, shape)


def _transpose(x: Value, order: Sequence[int]) -> Value:
    return broadcast(x, np.argsort(order).tolist(), [x.shape[k] for k in order])


def _reshape(params: EquationParams, aval: ShapedArray, x: Value) -> Value:
    order = params.get("dimensions") if "new_sizes" in params else None
    return Reshape().of([_transpose(x, order) if order else x], x.dtype, aval.shape)


def _slice(params: EquationParams, aval: ShapedArray, x: Value) -> Value:
    strides = params["strides"] or [1] * aval.ndim
    return Slice(_ints(params["start_indices"]), _ints(strides)).of([x], x.dtype, aval.shape)


def _reverse(params: EquationParams, aval: ShapedArray, x: Value) -> Value:
    flipped = [k in params["dimensions"] for k in range(aval.ndim)]
    starts = tuple((n - 1) * flips for n, flips in zip(aval.shape, flipped, strict=True))
    return Slice(starts, tuple(1 - 2 * flips for flips in flipped)).of([x], x.dtype, aval.shape)


def _pad(params: EquationParams, aval: ShapedArray, x: Value, fill: Value) -> Value:
    if 0 in x.shape:
        return broadcast(fill, (), aval.shape)
    widths = tuple((int(a), int(b), int(c)) for a, b, c in params["padding_config"])
    return arrays.Pad(widths).of([x, fill], x.dtype, aval.shape)


def _concatenate(params: EquationParams, aval: ShapedArray, *parts: Value) -> Value:
    kept = [part for part in parts if 0 not in part.shape]
    op = arrays.Concatenate(params["dimension"])
    return op.of(kept, aval.dtype, aval.shape) if len(kept) > 1 else kept[0]


def _reduce(join: str, params: EquationParams, aval: ShapedArray, x: Value) -> Value:
    if 0 in x.shape:
        return constant(spelling.neutral(join, aval.dtype), aval.dtype, aval.shape)
    axes = _ints(sorted(params["axes"]))
    return Reduce(join, axes).of([x], aval.dtype, aval.shape) if axes else x


def _dot(params: EquationParams, aval: ShapedArray, *sides: Value) -> Value:
    summed, batch = ((_ints(a), _ints(b)) for a, b in params["dimension_numbers"])
    return arrays.Dot(summed, batch, params["precision"]).of(sides, aval.dtype, aval.shape)


def _windows(params: EquationParams) -> Windows:
    """XLA clips a gather whose indices were promised to be in bounds, and skips such a scatter."""
    numbers, mode = params["dimension_numbers"], params["mode"]
    is_gather = isinstance(numbers, lax.GatherDimensionNumbers)
    clips = mode != lax.GatherScatterMode.FILL_OR_DROP if is_gather else mode.name == "CLIP"
    inner, dropped, indexed, table_batch, index_batch = map(_ints, numbers)
    return Windows(inner, dropped, indexed, table_batch, index_batch, clips)


def _gather(params: EquationParams, aval: ShapedArray, table: Value, indices: Value) -> Value:
    windows = _windows(params)
    fill = 0 if windows.clips else np.asarray(params["fill_value"]).astype(aval.dtype).item()
    args = [indices, table, constant(fill, aval.dtype)]
    return arrays.Gather(windows).of(args, aval.dtype, aval.shape)


def _scatter(
    join: str | None,
    params: EquationParams,
    aval: ShapedArray,
    table: Value,
    indices: Value,
    new: Value,
) -> Value:
    if 0 in new.shape:
        return table
    return arrays.Scatter(_windows(params), join).of([indices, table, new], aval.dtype, aval.shape)


def _one_window(
    table: Value, sizes: Sequence[int], starts: Sequence[Value]
) -> tuple[Windows, Value]:
    """A dynamic slice as a window and its indices. It cannot move along an axis that it fills."""
    indexed = tuple(k for k, n in enumerate(table.shape) if sizes[k] < n)
    parts = [broadcast(starts[k], (), (1,)) for k in indexed]
    indices = arrays.Concatenate(0).of(parts, parts[0].dtype, (len(parts),))
    return Windows(tuple(range(len(sizes))), (), indexed, (), (), True), indices


def _dynamic_slice(
    params: EquationParams, aval: ShapedArray, table: Value, *starts: Value
) -> Value:
    if table.shape == aval.shape:
        return table
    windows, indices = _one_window(table, aval.shape, starts)
    args = [indices, table, constant(0, aval.dtype)]
    return arrays.Gather(windows).of(args, aval.dtype, aval.shape)


def _dynamic_update(
    params: EquationParams, aval: ShapedArray, table: Value, new: Value, *starts: Value
) -> Value:
    if new.shape == table.shape or 0 in new.shape:
        return table if 0 in new.shape else new
    windows, indices = _one_window(table, new.shape, starts)
    return arrays.Scatter(windows, None).of([indices, table, new], aval.dtype, aval.shape)


_RULES: dict[str, Callable[..., Value]] = {
    "bitcast_convert_type": lambda _, aval, x: arrays.Bitcast().of([x], aval.dtype, aval.shape),
    "broadcast_in_dim": lambda p, aval, x: broadcast(x, p["broadcast_dimensions"], aval.shape),
    "concatenate": _concatenate,
    "convert_element_type": lambda _, aval, x: converted(x, aval.dtype),
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "iota": lambda p, aval: arrays.Iota(int(p["dimension"])).of([], aval.dtype, aval.shape),
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "scatter": functools.partial(_scatter, None),
    "slice": _slice,
    "squeeze": _reshape,
    "transpose": lambda p, _, x: _transpose(x, p["permutation"]),
    **{f"reduce_{name}": functools.partial(_reduce, join) for name, join in Reduce.JOINS.items()},
    **{
        f"scatter-{join}": functools.partial(_scatter, join)
        for join in ("add", "sub", "mul", "min", "max")
    },
}
