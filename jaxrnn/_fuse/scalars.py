"""Makes the values of a step from the operations of a flat graph.

In a step a boolean is a boolean, and every other number is a float of the accumulator's type. A
cast to a narrower type therefore becomes a rounding. An integer is a float with a known range,
which proves that the float holds it exactly.
"""

from collections.abc import Container, Hashable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxrnn._core.jaxprs import Obstacle, is_float
from jaxrnn._fuse.domain import Place
from jaxrnn._fuse.graph import Node, rounds_its_gradient
from jaxrnn._fuse.views import InOperation
from jaxrnn._step.lowering import EXACT
from jaxrnn._step.operations import ALIASES, BOOL, OPERATIONS, Interval, hull
from jaxrnn._step.rounding import narrows
from jaxrnn._step.step import Value, apply, constant, port

REALS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))


def _range_of(dtype: np.dtype) -> Interval:
    return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)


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
        is_integer = jnp.issubdtype(dtype, jnp.integer)
        return self.ranged(self.port(label, dtype), _range_of(dtype) if is_integer else None)

    def number(self, number: float | np.generic) -> Value:
        dtype = self.type_for(np.asarray(number).dtype)
        plain = bool(number) if dtype == BOOL else float(number)
        value = self._made.setdefault(repr(plain), constant(plain, dtype))  # -0.0 is not 0.0
        return self.ranged(value, (plain, plain) if isinstance(number, np.integer) else None)

    def ranged(self, value: Value, interval: Interval | None) -> Value:
        """The value, now known to hold integers within the interval, if there is one."""
        if interval:
            if not -EXACT <= interval[0] <= interval[1] <= EXACT:
                raise InOperation(f"has integers that may not be within ±{EXACT}; use floats")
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
        count = most - least + 1.0
        turns = self("floor", self("div", self("sub", value, float(least)), count))
        return self.ranged(self("sub", value, self("mul", turns, count)), (least, most))

    def operation(self, node: Node, args: Sequence[Value], result: Place) -> Value:
        """One element of an elementwise node's result, from those of its inputs."""
        name, dtype, interval = ALIASES.get(node.name, node.name), result.tensor.dtype, None
        op = OPERATIONS[name]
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
        value = self("add", value, 0.0) if low < 0 else value  # an integer has no -0.0
        digits_fit = max(-low, high) <= 2 ** (jnp.finfo(target).nmant + 1)
        return value if digits_fit else self._rounded(value, target)
