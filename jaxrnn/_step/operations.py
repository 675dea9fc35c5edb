"""The table of all that is known of each operation that a step can hold.

A new elementwise operation is one entry here. If `expand` cannot make it of the others, it also
needs a `spelling`, which is a line in native/program/operations.h.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn._step import maths, rounding

if TYPE_CHECKING:
    from jaxrnn._step.lowering import Simplifier
    from jaxrnn._step.step import Value

Interval = tuple[float, float]  # the least and the most that a number can be, NaN apart
UNBOUNDED = (-math.inf, math.inf)
BOOL = np.dtype(bool)


def _alike(dtypes: Sequence[np.dtype], *params: object) -> np.dtype:
    if len(set(dtypes)) != 1:
        raise TypeError(f"Operands of one type were needed, but they are {dtypes}.")
    return dtypes[0]


def _boolean(dtypes: Sequence[np.dtype]) -> np.dtype:
    _alike(dtypes)
    return BOOL


@dataclasses.dataclass(frozen=True)
class Op:
    """An operation. Each of its functions takes its operands, and then its parameters.

    Attributes:
      evaluate: Runs it on arrays of one shape. Its derivative is what JAX makes of this function.
      spelling: Its name in a program, if it has one. See native/program/operations.h.
      expand: Makes it of operations that have a spelling. It takes a `Simplifier` first.
      parameters: The names, in a jaxpr's equation, of those that it keeps.
      type_rule: The result's dtype, from a list of the operands'. Raises `TypeError` on a misfit.
      range: The result's interval, from those of the operands alone.
      linear: In which operands it is linear: in "all" together, as a sum is; in "each" alone, as a
        product is; in the "first"; or in the "cases" after the first.
      derivative: "zero" if no gradient passes it, "finite" if the derivative is finite even where
        an operand is NaN, and else "any". Only "any" can turn a cotangent of zero into NaN.
      cost: "cheap" as an addition is, a "quotient" or a root, a "curve" that is a polynomial on
        vectors, or a call of "libm" for each number.
      selects: Its result is one of its operands, but for the sign, and so needs no rounding.
      magnifies: It can make a tiny operand into a result of ordinary size.
      jumps: A change in an operand's last bit can change the result by far more.
      any_type: It is the same function in every float type.
      on_integers: Floats that hold integers give the same result as the integers would.
      commutes: Its operands may change places.
      fold: Runs it on NumPy scalars, with the same bits as a kernel gives.
      across_units: It is not elementwise, but reads or differentiates to all the units of a row.
    """

    evaluate: Callable[..., Array]
    spelling: str | None = None
    expand: Callable[..., Value] | None = None
    parameters: tuple[str, ...] = ()
    type_rule: Callable[..., np.dtype] = _alike
    range: Callable[..., Interval] = lambda *_: UNBOUNDED
    linear: Literal["all", "each", "first", "cases"] | None = None
    derivative: Literal["zero", "finite", "any"] = "any"
    cost: Literal["cheap", "quotient", "curve", "libm"] = "cheap"
    selects: bool = False
    magnifies: bool = False
    jumps: bool = False
    any_type: bool = True
    on_integers: bool = False
    commutes: bool = False
    fold: Callable[..., Any] | None = None
    across_units: bool = False

    @property
    def runs_on_kernels(self) -> bool:
        return bool(self.spelling or self.expand)


def hull(*numbers: float) -> Interval:
    """The smallest interval that holds the numbers."""
    return UNBOUNDED if any(map(math.isnan, numbers)) else (min(numbers), max(numbers))


def _corners(function: Callable[[float, float], float]) -> Callable[..., Interval]:
    """The range of a function that is monotonic in each operand."""
    return lambda a, b: hull(*(function(x, y) for x in a for y in b))


def _within(low: float, high: float) -> Callable[..., Interval]:
    return lambda *_: (low, high)


# The longer expansions. In a program a truth value is a float, 0 or 1.


def _differ(s: Simplifier, a: Value, b: Value | float) -> Value:
    return s("not", s("equal", a, b))


def _convert(s: Simplifier, x: Value, dtype: np.dtype) -> Value:
    return _differ(s, x, 0) if dtype == BOOL else _rounded(s, x, dtype)


def _rounded(s: Simplifier, x: Value, dtype: np.dtype, gradient_too: bool = False) -> Value:
    by_arithmetic = functools.partial(rounding.by_arithmetic, dtype=dtype)
    return s.traced(by_arithmetic, x) if rounding.narrows(s.dtype, dtype) else x


def _select_n(s: Simplifier, which: Value, chosen: Value, *others: Value) -> Value:
    for i, case in enumerate(others, 1):
        chosen = s("select", which if len(others) == 1 else s("equal", which, i), case, chosen)
    return chosen


def _sign(s: Simplifier, x: Value) -> Value:
    return s("select", s("less", 0, x), 1, s("select", s("less", x, 0), -1, x))


def _integer_power(s: Simplifier, x: Value, exponent: int) -> Value:
    power = s.constant(1)
    for bit in f"{abs(exponent):b}":
        power = s("mul", power, power)
        power = s("mul", power, x) if bit == "1" else power
    return power if exponent >= 0 else s("div", 1, power)


def _reduce_precision(s: Simplifier, x: Value, exponent: int, mantissa: int) -> Value:
    """As XLA does it: the mantissa is rounded first, and there are no subnormal numbers."""
    own = np.finfo(s.dtype)
    if mantissa < own.nmant:
        x = s("shorten", x, 1 + 2.0**-mantissa)
    if exponent >= own.nexp:
        return x
    bias, size = 2 ** (exponent - 1) - 1, s("abs", x)
    inside = s("select", s("less", size, 2.0 ** (1 - bias)), s("mul", x, 0), x)
    return s("select", s("less", size, 2.0 ** (bias + 1)), inside, s("mul", x, math.inf))


def _one_minus_square(s: Simplifier, x: Value) -> Value:
    if x.op == "tanh":
        return s("tanh_slope", *x.args)
    return s("mul", s("add", 1, x), s("sub", 1, x))


def _polynomial(s: Simplifier, x: Value, *coefficients: Value) -> Value:
    return functools.reduce(lambda rest, c: s("add", s("mul", x, rest), c), coefficients[::-1])


def _not_for_xla(*_: object) -> Array:
    raise TypeError("This operation exists only on the way to a program, and XLA cannot run it.")


# What the entries of each family have in common.
_exact = functools.partial(Op, derivative="finite", on_integers=True)
_selecting = functools.partial(_exact, selects=True)
_identity = functools.partial(
    _selecting, expand=lambda s, x, *_: x, range=lambda x: x, linear="all"
)
_truth = functools.partial(Op, range=_within(0, 1), derivative="zero")
_comparison = functools.partial(_truth, type_rule=_boolean)
_stepwise = functools.partial(Op, derivative="zero", jumps=True)
_curve, _libm = functools.partial(Op, cost="curve"), functools.partial(Op, cost="libm")
_UNIT, _SIGNED, _TWO = _within(0, 1), _within(-1, 1), _within(-2, 2)

# fmt: off
_PRIMITIVES: dict[str, Op] = {
    # Arithmetic
    "add": _exact(lax.add, "add", range=lambda a, b: hull(a[0] + b[0], a[1] + b[1]), linear="all",
                  commutes=True, fold=operator.add),
    "sub": _exact(lax.sub, "subtract", range=lambda a, b: hull(a[0] - b[1], a[1] - b[0]),
                  linear="all", fold=operator.sub),
    "mul": Op(lax.mul, "multiply", range=_corners(operator.mul), linear="each", on_integers=True,
              commutes=True, fold=operator.mul),
    "div": Op(lax.div, "divide", linear="first", cost="quotient", fold=operator.truediv,
              range=lambda a, b: _corners(operator.truediv)(a, b) if b[0] > 0 else UNBOUNDED),
    "neg": _selecting(lax.neg, "negate", range=lambda a: (-a[1], -a[0]), linear="all",
                      fold=operator.neg),
    "abs": _selecting(lax.abs, "abs", range=lambda a: (0, max(-a[0], a[1]))),
    "min": _selecting(lax.min, "min", range=_corners(min)),
    "max": _selecting(lax.max, "max", range=_corners(max)),
    "clamp": _selecting(lax.clamp, expand=lambda s, low, x, high: s("min", s("max", x, low), high),
                        range=lambda low, x, high: _corners(min)(_corners(max)(x, low), high)),
    "sign": _selecting(lax.sign, expand=_sign, range=_SIGNED, derivative="zero", jumps=True),
    "select_n": _selecting(lax.select_n, expand=_select_n, linear="cases",
                           type_rule=lambda dtypes: _alike(dtypes[1:]),
                           range=lambda _, *cases: hull(*(end for c in cases for end in c))),
    "square": Op(lax.square, expand=lambda s, x: s("mul", x, x)),
    "integer_pow": Op(lax.integer_pow, expand=_integer_power, parameters=("y",)),
    "one_minus_square": Op(lambda x: (1 + x) * (1 - x), expand=_one_minus_square),
    "polynomial": Op(lambda x, *cs: functools.reduce(lambda rest, c: c + x * rest, cs[::-1]),
                     expand=_polynomial),
    "fma": Op(lambda a, b, c: a * b + c, expand=lambda s, a, b, c: s("add", s("mul", a, b), c)),

    # Truth values
    "lt": _comparison(lax.lt, expand=lambda s, a, b: s("less", a, b)),
    "le": _comparison(lax.le, expand=lambda s, a, b: s("less_equal", a, b)),
    "gt": _comparison(lax.gt, expand=lambda s, a, b: s("less", b, a)),
    "ge": _comparison(lax.ge, expand=lambda s, a, b: s("less_equal", b, a)),
    "eq": _comparison(lax.eq, expand=lambda s, a, b: s("equal", a, b)),
    "ne": _comparison(lax.ne, expand=_differ),
    "is_finite": _comparison(lax.is_finite, expand=lambda s, x: s("less", s("abs", x), math.inf)),
    "not": _truth(lax.bitwise_not, "not", fold=operator.not_),
    "and": _truth(lax.bitwise_and, "and", commutes=True),
    "or": _truth(lax.bitwise_or, "or", commutes=True),
    "xor": _truth(lax.bitwise_xor, expand=_differ),

    # Types and rounding
    "convert_element_type": _exact(lax.convert_element_type, expand=_convert, linear="all",
                                   parameters=("new_dtype",), type_rule=lambda _, dtype: dtype,
                                   range=lambda x: x),
    "rounded": Op(lambda x, dtype, both: rounding.rounded(x, dtype, gradient_too=both),
                  expand=_rounded, parameters=("dtype", "gradient_too")),
    "reduce_precision": Op(lax.reduce_precision, expand=_reduce_precision, jumps=True,
                           parameters=("exponent_bits", "mantissa_bits")),
    "round": _stepwise(lax.round, parameters=("rounding_method",), expand=lambda s, x, method: s(
        "rint" if method == lax.RoundingMethod.TO_NEAREST_EVEN else "round_away", x)),
    "floor": _stepwise(lax.floor, "floor"),
    "ceil": _stepwise(lax.ceil, "ceil"),
    "rem": _libm(lax.rem, "fmod", jumps=True),

    # Roots, exponentials and logarithms
    "sqrt": Op(lax.sqrt, "sqrt", cost="quotient", magnifies=True),
    "rsqrt": Op(lax.rsqrt, expand=lambda s, x: s("div", 1, s("sqrt", x)), cost="quotient",
                magnifies=True),
    "cbrt": _libm(lax.cbrt, "cbrt", magnifies=True),
    "pow": _libm(lax.pow, "pow", type_rule=lambda dtypes: dtypes[0], magnifies=True),
    "exp": _curve(lax.exp, "exp"),
    "exp2": _curve(lax.exp2, "exp2"),
    "expm1": _curve(lax.expm1, "expm1"),
    "log": _curve(lax.log, "log", magnifies=True),
    "log2": _curve(jnp.log2, expand=lambda s, x: s("mul", s("log", x), 1 / math.log(2)),
                   magnifies=True),
    "log1p": _libm(lax.log1p, "log1p"),
    "logistic": _curve(maths.sigmoid, "sigmoid", range=_UNIT),
    "tanh": _curve(maths.tanh, "tanh", range=_SIGNED),
    "erf": _curve(lax.erf, "erf", range=_SIGNED),
    "erfc": _libm(lax.erfc, "erfc", range=_TWO),
    "sin": _libm(lax.sin, "sin", range=_SIGNED),
    "cos": _libm(lax.cos, "cos", range=_SIGNED),
    "asin": _libm(lax.asin, "asin", range=_TWO),
    "atan": _libm(lax.atan, "atan", range=_TWO),
    **{name: _libm(getattr(lax, name), name)
       for name in ("tan", "acos", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh")},

    # Elementwise, but no kernel computes them
    "nextafter": Op(lax.nextafter, any_type=False),
    **{name: _libm(getattr(lax, name))
       for name in ("bessel_i0e", "bessel_i1e", "digamma", "erf_inv", "lgamma", "polygamma",
                    "igamma", "igammac", "zeta")},

    # The operand, unchanged. A "copy" is saved on its own.
    "stop_gradient": _identity(lax.stop_gradient, derivative="zero", linear=None),
    "copy": _identity(jnp.copy),
}
# These are no primitives of JAX's, so another library's primitive of such a name is not one.
OPERATIONS = _PRIMITIVES | {
    "same": _identity(lambda x: x),  # no sum is regrouped across it

    # Only while `fuse` reads a step: see `_fuse.step_passes`, which replaces them
    "product": Op(_not_for_xla, linear="all", across_units=True),
    "within": Op(_not_for_xla, across_units=True),

    # Over the units of a row: see `maths`
    "unit_sum": Op(maths.unit_sum, "sum", linear="all", derivative="finite", across_units=True),
    "unit_max": Op(maths.unit_max, across_units=True, expand=lambda s, *parts: s(
        "largest", functools.reduce(functools.partial(s, "max"), parts))),
    "largest": Op(maths.unit_max, "largest", across_units=True),  # the primitive within it
    "largest_of_few": Op(maths.largest_of_few, "largest_of_few", across_units=True,
                         derivative="zero"),
    "gather_gradient": _identity(maths.gather_gradient, across_units=True),
    "share_gradient": _identity(maths.share_gradient, across_units=True),

    # Only in lowered steps, where a truth value is a float
    "less": _truth(_not_for_xla, "less", fold=operator.lt),
    "less_equal": _truth(_not_for_xla, "less_equal", fold=operator.le),
    "equal": _truth(_not_for_xla, "equal", commutes=True, fold=operator.eq),
    "select": _selecting(_not_for_xla, "select",
                         range=lambda _, a, b: hull(*a, *b), linear="cases"),
    "complement": _curve(_not_for_xla, "complement", range=_UNIT),
    "tanh_slope": _curve(_not_for_xla, "tanh_slope", range=_UNIT),
    "rint": _stepwise(_not_for_xla, "rint"),
    "round_away": _stepwise(_not_for_xla, "round"),
    "shorten": Op(_not_for_xla, "shorten"),
}
# fmt: on

# Primitives of JAX that are another operation here.
ALIASES = {"add_any": "add", "fmuladd": "fma"}


def of_primitive(name: str) -> Op | None:
    """The table's entry for one of JAX's primitives."""
    return _PRIMITIVES.get(ALIASES.get(name, name))
