"""Turns a cell's JAX function into nodes of a `Graph`."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params

from jaxrnn._cells.graph import Graph, Node, UnsupportedCell
from jaxrnn._core import hijax, jaxprs
from jaxrnn._step import rounding

_Rule = Callable[..., Node]  # (graph, the equation's parameters, *operands)


def _as(op: str, *, swapped: bool = False) -> _Rule:
    return lambda g, _, *args: g(op, *(reversed(args) if swapped else args))


def _differ(g: Graph, _: Any, a: Node, b: Node) -> Node:
    return g("not", g("equal", a, b))


def _select(g: Graph, _: Any, which: Node, *cases: Node) -> Node:
    chosen = cases[0]
    for i, case in enumerate(cases[1:], 1):
        chosen = g("select", which if len(cases) == 2 else g("equal", which, i), case, chosen)
    return chosen


def _sign(g: Graph, _: Any, x: Node) -> Node:
    return g("select", g("less", 0, x), 1, g("select", g("less", x, 0), -1, x))


def _integer_power(g: Graph, params: Any, x: Node) -> Node:
    power = g.constant(1)
    for bit in f"{abs(params['y']):b}":
        power = g("multiply", power, power)
        power = g("multiply", power, x) if bit == "1" else power
    return power if params["y"] >= 0 else g("divide", 1, power)


def _round(g: Graph, params: Any, x: Node) -> Node:
    return g(
        "rint" if params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN else "round", x
    )


def _reduce_precision(g: Graph, params: Mapping[str, int], x: Node) -> Node:
    """As XLA does it: the mantissa is rounded first, and there are no subnormal numbers."""
    own, mantissa, exponent = np.finfo(g.dtype), params["mantissa_bits"], params["exponent_bits"]
    if mantissa < own.nmant:
        x = g("shorten", x, 1 + 2.0**-mantissa)
    if exponent >= own.nexp:
        return x
    bias, size = 2 ** (exponent - 1) - 1, g("abs", x)
    inside = g("select", g("less", size, 2.0 ** (1 - bias)), g("multiply", x, 0), x)
    return g("select", g("less", size, 2.0 ** (bias + 1)), inside, g("multiply", x, math.inf))


def _rounded(g: Graph, params: Mapping[str, np.dtype], x: Node) -> Node:
    function = functools.partial(rounding.by_arithmetic, dtype=params["dtype"])
    result: Node = trace(g, function, [x], [g.dtype])
    return result


def _multiply_add(g: Graph, _: Any, a: Node, b: Node, c: Node) -> Node:
    return g("add", g("multiply", a, b), c)


def _polynomial(g: Graph, _: Any, x: Node, *coefficients: Node) -> Node:
    return functools.reduce(lambda rest, c: _multiply_add(g, _, x, rest, c), coefficients[::-1])


_SAME_NAME = (
    "add abs min max not and or tanh exp sqrt log log1p expm1 exp2 pow cbrt sin cos tan asin acos "
    "atan atan2 sinh cosh asinh acosh atanh erf erfc floor ceil"
)
_RENAMED = {
    "add_any": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "neg": "negate",
    "lt": "less",
    "le": "less_equal",
    "eq": "equal",
    "logistic": "sigmoid",
    "rem": "fmod",
    "unit_sum": "sum",
    "largest": "largest",
}
_RULES: dict[str, _Rule] = {
    **{name: _as(name) for name in _SAME_NAME.split()},
    **{name: _as(op) for name, op in _RENAMED.items()},
    "gt": _as("less", swapped=True),
    "ge": _as("less_equal", swapped=True),
    "ne": _differ,
    "xor": _differ,
    "select_n": _select,
    "sign": _sign,
    "integer_pow": _integer_power,
    "round": _round,
    "reduce_precision": _reduce_precision,
    "rounded": _rounded,
    "fma": _multiply_add,
    "fmuladd": _multiply_add,
    "polynomial": _polynomial,
    "clamp": lambda g, _, low, x, high: g("min", g("max", x, low), high),
    "is_finite": lambda g, _, x: g("less", g("abs", x), math.inf),
    "log2": lambda g, _, x: g("multiply", g("log", x), 1 / math.log(2)),
    "one_minus_square": lambda g, _, x: (
        g("tanh_slope", *x.args)
        if x.op == "tanh"
        else g("multiply", g("add", 1, x), g("subtract", 1, x))
    ),
    "rsqrt": lambda g, _, x: g("divide", 1, g("sqrt", x)),
    "square": lambda g, _, x: g("multiply", x, x),
}
PRIMITIVES = frozenset({*_RULES, "convert_element_type", "stop_gradient", "copy"})

# On one number, these change nothing.
_PASSING = (
    "stop_gradient copy name optimization_barrier broadcast_in_dim reshape squeeze transpose "
    "reduce_sum pvary"
)
_CALLS = "jit closed_call call checkpoint remat remat2 custom_jvp_call custom_vjp_call"

# A program has only floats, which hold integers up to this size exactly.
_EXACT = 2**24
_INTEGER_LIMITS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("add", "sub"), lambda a, b: a + b),
    **dict.fromkeys(("neg", "abs", "sign", "min", "max", "clamp"), lambda *limits: max(limits)),
    "mul": lambda a, b: a * b,
    "select_n": lambda _, *cases: max(cases),
}


class _Value(NamedTuple):
    node: Node
    limit: float  # on an integer's magnitude


def _is_integer(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def _largest(dtype: Any) -> float:
    return jnp.iinfo(dtype).max + 1 if _is_integer(dtype) else 1


def _inexact(name: str) -> UnsupportedCell:
    return UnsupportedCell(f"`{name}` on integers whose values may not fit a float exactly")


def _convert(g: Graph, x: _Value, source: Any, target: Any) -> _Value:
    if target == np.bool_:
        return _Value(x.node if source == np.bool_ else _differ(g, None, x.node, g.constant(0)), 1)
    if _is_integer(target):
        unsigned = jnp.iinfo(target).min == 0 and source != np.bool_
        if jnp.issubdtype(source, jnp.floating) or x.limit > _largest(target) or unsigned:
            raise _inexact("astype")
    elif not jnp.issubdtype(target, jnp.floating):
        raise UnsupportedCell(f"numbers of type {target}")
    elif source != np.bool_ and rounding.narrows(g.dtype, target):
        if target not in rounding.ROUNDABLE:
            raise UnsupportedCell(f"numbers of type {target}")
        return _Value(_rounded(g, {"dtype": target}, x.node), 1)
    return x


def _is_slope_of_erf(body: Any) -> bool:
    """From jax 0.12 its exp(−x²) takes x's bits apart, for the last digit, which no program can."""
    return jaxprs.is_defined_by_jax(body, "exp_neg_sq", "_exp_neg_sq")


def _apply(g: Graph, equation: Any, operands: list[_Value]) -> list[_Value]:
    name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
    if any(math.prod(v.aval.shape) != 1 for v in equation.outvars):
        raise UnsupportedCell(f"`{name}`, which is not elementwise")
    if name in _PASSING.split():
        return operands
    if name in _CALLS.split():
        (inner,) = (p for p in equation.params.values() if any(jaxprs_in_params({"": p})))
        if _is_slope_of_erf(inner):
            x = operands[0].node
            return [_Value(g("exp", g("negate", g("multiply", x, x))), 1)]
        return _walk(g, inner, operands)
    source = equation.invars[-1].aval.dtype if operands else dtype
    if name == "convert_element_type":
        return [_convert(g, operands[0], source, dtype)]
    if name not in _RULES:
        raise UnsupportedCell(f"`{name}`, which no kernel computes")
    limit, limits = 1.0, [v.limit for v in operands]
    if _is_integer(dtype):
        limit = _INTEGER_LIMITS.get(name, lambda *_: math.inf)(*limits)
        wraps = jnp.iinfo(dtype).min == 0 and name in ("sub", "neg")
        if wraps or (limit >= min(_EXACT, _largest(dtype)) and name != "select_n"):
            raise _inexact(name)
    elif _is_integer(source) and dtype == np.bool_ and min(limits) >= _EXACT:
        raise _inexact(name)
    elif dtype == np.bool_ and name in ("add", "mul"):
        name = {"add": "or", "mul": "and"}[name]
    return [_Value(_RULES[name](g, equation.params, *(v.node for v in operands)), limit)]


def _walk(g: Graph, closed: Any, arguments: Sequence[_Value]) -> list[_Value]:
    def constant(value: Any) -> _Value:
        if isinstance(value, jax.core.Tracer) or np.size(value) != 1:
            raise UnsupportedCell("an array that is not among the cell's inputs")
        number = np.asarray(value).item()
        return _Value(g.constant(number), abs(number))

    def read(v: Any) -> _Value:
        return constant(v.val) if isinstance(v, Literal) else known[v]

    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.constvars, map(constant, getattr(closed, "consts", ())), strict=True))
    known.update(zip(jaxpr.invars, arguments, strict=True))
    for equation in hijax.equations(jaxpr):
        if equation.effects:
            raise UnsupportedCell(f"`{equation.primitive.name}`, which has an effect")
        results = _apply(g, equation, list(map(read, equation.invars))) if equation.outvars else []
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def trace(g: Graph, function: Callable[..., Any], leaves: Any, dtypes: Any) -> Any:
    """`function(*leaves)`, for a tree of nodes and a tree of the types that they stand for."""
    scalars = jax.tree.map(functools.partial(jax.ShapeDtypeStruct, ()), dtypes)
    wide = jax.config.values["jax_enable_x64"] or np.float64 in jax.tree.leaves(dtypes)
    with jax.enable_x64(wide), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*scalars)
    arguments = map(_Value, jax.tree.leaves(leaves), map(_largest, jax.tree.leaves(dtypes)))
    nodes = [v.node for v in _walk(g, closed, list(arguments))]
    return jax.tree.unflatten(jax.tree.structure(shapes), nodes)
