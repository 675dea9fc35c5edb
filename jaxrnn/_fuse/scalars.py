"""Makes the values of a step from the operations of a flat graph.

In a step a boolean is a boolean, and every other number is a float of the accumulator's type. A
cast to a narrower type therefore becomes a rounding. An integer is a float with a known range,
which proves that the float holds it exactly.

An integer that comes from outside, such as a token, may be too large for that. The step then has
the nearest float, and is *inexact* in it. That does for choosing it, for clipping it, and for
comparing it with a small integer: `token == 3` has the same answer either way.
"""

import dataclasses
from collections.abc import Container, Hashable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn._core.jaxprs import Obstacle, is_float
from jaxrnn._fuse.domain import Place
from jaxrnn._fuse.graph import Node, rounds_its_gradient
from jaxrnn._fuse.views import InOperation
from jaxrnn._step.lowering import EXACT
from jaxrnn._step.operations import ALIASES, BOOL, OPERATIONS, Interval, hull
from jaxrnn._step.rounding import narrows
from jaxrnn._step.step import Value, apply, constant, port

REALS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))
_ORDERINGS = frozenset({"clamp", "eq", "ge", "gt", "le", "lt", "max", "min", "ne"})
_MOVES = frozenset({"convert_element_type", "copy", "select_n", "stop_gradient"})
_HUGE = 2**52  # see `as_floats`
_SMALL = EXACT // 2  # an inexact integer has not been rounded if it is as small as this


@dataclasses.dataclass(eq=False)
class TooLarge(InOperation):
    what: str = f"has integers that may not be within ±{EXACT}; use floats"


def _range_of(dtype: np.dtype) -> Interval:
    return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)


def as_floats(array: Array, dtype: np.dtype) -> Array:
    """The array as a step holds it, in the accumulator's type.

    In float64, an integer beyond ±2⁵² stands as one just beyond that, with the same low 32 bits. So
    the step can narrow it exactly, as JAX does an index before a lookup.
    """
    if jnp.issubdtype(array.dtype, jnp.integer) and array.dtype.itemsize == 8:
        clipped = jnp.clip(array, max(jnp.iinfo(array.dtype).min, -_HUGE), _HUGE)
        array = jnp.where(clipped == array, array, clipped + array % 2**32)
    return array.astype(dtype)


class Scalars:
    """`scalars("add", x, 1.0)` is a value of a step. Equal values are made only once.

    Args:
      dtype: The accumulator's type.
      rounds: The types in which every result must be rounded, and may not be kept wider.
    """

    def __init__(self, dtype: np.dtype, rounds: Container[np.dtype] = ()) -> None:
        self.dtype, self._rounds = dtype, rounds
        self.ranges: dict[Value, Interval] = {}  # of the values that stand for integers
        self._made: dict[Hashable, Value] = {}

    def __call__(
        self, op: str, *operands: Value | float, params: tuple[object, ...] = (), use: object = None
    ) -> Value:
        """If its gradient is not linear, it is equal only to a value with the same `use`."""
        args = [a if isinstance(a, Value) else self.number(a) for a in operands]
        new = apply(op, *args, params=params, once=use is not None)
        return self._made.setdefault((op, *args, params, use), new)

    def type_for(self, dtype: np.dtype) -> np.dtype:
        """The type that stands in a step for one of the user's."""
        return BOOL if dtype == BOOL else self.dtype

    def port(self, label: Hashable, dtype: np.dtype) -> Value:
        return self._made.setdefault(("port", label), port(self.type_for(dtype), label=label))

    def input(self, label: Hashable, dtype: np.dtype) -> Value:
        """A port that is read. If it holds integers, they may be any of their type."""
        value = self.port(label, dtype)
        if jnp.issubdtype(dtype, jnp.integer):
            self.ranges[value] = _range_of(dtype)
        return value

    def is_exact(self, value: Value, limit: float = EXACT) -> bool:
        """False for an integer that may be beyond the limit."""
        return max(map(abs, self.ranges.get(value, [0]))) <= limit

    def require_exact(self, *values: Value) -> None:
        if not all(map(self.is_exact, values)):
            raise TooLarge

    def from_the_end(self, index: Value, size: int) -> Value:
        """`index + size if index < 0 else index`, as JAX writes before each lookup."""
        value = self("select_n", self("lt", index, 0.0), index, self("add", index, float(size)))
        low, high = self.ranges[index]
        self.ranges[value] = min(low + size, 0), max(high, size)
        return value

    def number(self, number: float | np.generic) -> Value:
        dtype = self.type_for(np.asarray(number).dtype)
        plain = bool(number) if dtype == BOOL else float(number)
        value = self._made.setdefault(repr(plain), constant(plain, dtype))  # -0.0 is not 0.0
        return self.ranged(value, (plain, plain) if isinstance(number, np.integer) else None)

    def ranged(self, value: Value, interval: Interval | None) -> Value:
        """The value, now known to hold integers within the interval, if there is one."""
        if interval:
            if not -EXACT <= interval[0] <= interval[1] <= EXACT:
                raise TooLarge
            self.ranges[value] = interval
        return value

    def as_float(self, value: Value) -> Value:
        if value.dtype != BOOL:
            return value
        return self.ranged(self("convert_element_type", value, params=(self.dtype,)), (0, 1))

    def wrapped(self, value: Value, dtype: np.dtype) -> Value:
        """An integer brought into its type's range, as 300 becomes 44 in uint8."""
        (low, high), (least, most) = self.ranges[value], _range_of(dtype)
        if least <= low and high <= most:
            return value
        if not self.is_exact(value) and self.dtype != np.float64:  # see `as_floats`
            raise InOperation(
                f"narrows integers that may not be within ±{EXACT}; make them {dtype}"
            )
        if most > _HUGE:
            raise TooLarge
        count = most - least + 1.0
        turns = self("floor", self("div", self("sub", value, float(least)), count))
        wrapped = self("sub", value, self("mul", turns, count))
        self.ranges[wrapped] = least, most
        return wrapped

    def operation(self, node: Node, args: Sequence[Value], result: Place) -> Value:
        """One element of an elementwise node's result, from those of its inputs."""
        name, dtype, interval = ALIASES.get(node.name, node.name), result.tensor.dtype, None
        op, is_inexact = OPERATIONS[name], not all(map(self.is_exact, args))
        compares = name in _ORDERINGS and sum(not self.is_exact(a, _SMALL) for a in args) == 1
        if is_inexact and not (compares or name in _MOVES):
            raise TooLarge
        if jnp.issubdtype(dtype, jnp.integer) and name in ("integer_pow", "square"):
            interval = hull(0, *(end ** node.params.get("y", 2) for end in self.ranges[args[0]]))
        elif jnp.issubdtype(dtype, jnp.integer):
            if not op.on_integers or any(is_float(v.aval) for v in node.inputs):
                raise InOperation("gives integers in a way that no kernel does; keep them floats")
            interval = op.range(*((0, 1) if a.dtype == BOOL else self.ranges[a] for a in args))
        elif dtype != BOOL and dtype not in REALS:
            raise Obstacle(f"the carry passes through numbers of type {dtype}, in {node.operation}")
        if name == "convert_element_type":
            return self._cast(self.as_float(args[0]), node.inputs[0].dtype, dtype)
        if name == "select_n" and args[0].dtype != BOOL:
            value = args[1]
            for index, case in enumerate(args[2:], 1):
                value = self("select_n", self("ge", args[0], float(index)), value, case)
        else:
            use = result if rounds_its_gradient(node.eqn) else None
            value = self(name, *args, params=tuple(node.params[p] for p in op.parameters), use=use)
        if interval and is_inexact:
            self.ranges[value] = interval
            return value
        if interval:
            return self.wrapped(self.ranged(value, interval), dtype)
        return self._rounded(value, dtype) if dtype in self._rounds and not op.selects else value

    def _rounded(self, value: Value, dtype: np.dtype) -> Value:
        return self("rounded", value, params=(dtype, False))

    def _cast(self, value: Value, source: np.dtype, target: np.dtype) -> Value:
        if target == BOOL:
            return self("ne", value, 0.0)
        if jnp.issubdtype(target, jnp.integer):
            return self.wrapped(value, target)
        if jnp.issubdtype(source, jnp.floating):
            if narrows(source, target):
                return self._rounded(value, target)
            # No sum is regrouped across a cast, so a sum in float32 is never saved in 16 bits.
            return self("same", value) if source.itemsize < min(target.itemsize, 4) else value
        low, high = self.ranges[value]
        if not self.is_exact(value, _HUGE):
            raise TooLarge
        # An integer has no -0.0. And an inexact one is no longer so, as a float.
        value = self("add", value, 0.0) if low < 0 or high > EXACT else value
        digits_fit = max(-low, high) <= 2 ** (jnp.finfo(target).nmant + 1)
        return value if digits_fit else self._rounded(value, target)
