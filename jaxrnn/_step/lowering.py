"""Lowers a step to the operations that a program has, on floats of one type, and simplifies it.

The result has the same values, but is not for differentiating: custom rules are dropped, and so is
`stop_gradient`.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxrnn._core import jaxprs
from jaxrnn._step import rounding, tracing
from jaxrnn._step.functions import CUSTOM, Custom, Equation
from jaxrnn._step.operations import BOOL, OPERATIONS
from jaxrnn._step.ranges import Ranges
from jaxrnn._step.step import Step, UnsupportedStep, Value, constant, ordered, port

EXACT = 2**24  # float32 holds every integer up to here
# On a single number, these change nothing.
_PASSING = frozenset(
    {"broadcast_in_dim", "name", "optimization_barrier", "pvary", "reduce_sum", "reshape"}
    | {"squeeze", "transpose"}
)
_OPPOSITE = {"logistic": "complement", "complement": "logistic"}


class Simplifier:
    """Makes the values of a lowered step, simplified, and equal ones only once.

    `simplifier("add", x, 1)` is such a value. Each simplification holds for NaN and infinity too,
    so `0 * x` and `x - x` stay. Sums and products are never regrouped. The forms that avoid
    cancellation, such as `complement` for `1 - logistic(x)`, are the same functions with more
    correct digits.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self._made: dict[Hashable, Value] = {}
        # A zero that stands for no term at all, so that its product with NaN is nothing too.
        self.nothing = constant(0.0, self.dtype)

    def port(self, *label: Hashable) -> Value:
        return self._made.setdefault(("port", label), port(self.dtype, label=label))

    def constant(self, number: float) -> Value:
        with np.errstate(all="ignore"):
            number = float(self.dtype.type(number))
        return self._made.setdefault(number.hex(), constant(number, self.dtype))

    def __call__(self, op: str, *operands: Value | float) -> Value:
        args = [a if isinstance(a, Value) else self.constant(a) for a in operands]
        if OPERATIONS[op].commutes:
            args.sort(key=lambda a: (a.op != "constant", a.serial))
        return self._simplified(op, *args) or self._made.setdefault(
            (op, *args), Value(op, tuple(args), (), self.dtype)
        )

    def lowered(self, roots: Iterable[Value], replaced: Mapping[Value, Value]) -> list[Value]:
        """The roots as values of this simplifier. A port that is not `replaced` keeps its label."""
        roots, ranges = list(roots), Ranges()
        new: dict[Value, Value] = dict(replaced)
        results: dict[Value, list[Value]] = {}  # of each call
        for value in ordered(roots, replaced):
            if value in new:
                continue
            if value.op == "result":
                new[value] = results[value.args[0]][value.params[0]]
            elif value.op == "port":
                new[value] = self.port(*value.label)
            elif value.op == "constant":
                new[value] = self.constant(value.number.real)  # `_check` refuses complex uses
            elif value.op in OPERATIONS:
                _check(value, ranges)
                new[value] = self._operation(value, [new[a] for a in value.args])
            else:
                results[value] = self._call(value, [new[a] for a in value.args])
        return [new[root] for root in roots]

    def rewritten(self, step: Step, replaced: Mapping[Value, Value]) -> Step:
        """The step with its outputs `lowered`, and the inputs that it had."""
        new = dict(zip(step.roots, self.lowered(step.roots, replaced), strict=True))
        return Step(step.inputs, step.read(new))

    def traced(self, function: Callable[..., Array], *args: Value) -> Value:
        """A JAX function of this simplifier's values."""
        own = {port(self.dtype): arg for arg in args}
        return self.lowered([tracing.traced(function, *own)], own)[0]

    def _operation(self, value: Value, args: list[Value]) -> Value:
        if value.op == "convert_element_type" and value.args[0].dtype == BOOL:
            return args[0]
        if expand := OPERATIONS[value.op].expand:
            return expand(self, *args, *value.params)
        of_truths = {"add": "or", "mul": "and"} if value.dtype == BOOL else {}
        return self(of_truths.get(value.op, value.op), *args)

    def _call(self, value: Value, args: list[Value]) -> list[Value]:
        function = value.params[0]
        if isinstance(function, Custom):
            body = function.part("primal")
        elif not isinstance(function, Equation):
            ports = [port(a.dtype, a.shape) for a in value.args]
            body = Step({"arguments": ports}, {"results": tracing.traced(function, ports, None)})
        elif any(math.prod(v.aval.shape) != 1 for v in function.eqn.outvars):  # type: ignore[attr-defined]
            raise UnsupportedStep(f"`{value.op}`, which is not elementwise")
        elif value.op in CUSTOM:
            body = tracing.from_jaxpr(function.eqn.params["call_jaxpr"])
        elif value.op in _PASSING:
            return args
        else:
            raise UnsupportedStep(f"`{value.op}`, which no kernel computes")
        return self.lowered(body.outputs["results"], body.bound({"arguments": args}))

    def _simplified(self, op: str, *args: Value) -> Value | None:
        a, b, fold = args[0], args[-1], OPERATIONS[op].fold
        if self.nothing in args and (simple := self._without_nothing(op, args)):
            return simple
        if fold and all(arg.op == "constant" for arg in args):
            with np.errstate(all="ignore"):
                return self.constant(fold(*(self.dtype.type(arg.number) for arg in args)))
        if op == "select":
            if a.op == "constant" or args[1] is b:
                return args[1] if a.number else b
            return self("select", a.args[0], b, args[1]) if a.op == "not" else None
        if op == "mul" and a.number == 1:
            return b
        if op == "neg" and a.op == "neg":
            return a.args[0]
        return self._without_cancellation(op, a, b)

    def _without_nothing(self, op: str, args: tuple[Value, ...]) -> Value | None:
        a, b, linear = args[0], args[-1], OPERATIONS[op].linear
        if linear == "each" or (a is self.nothing and (linear == "first" or (linear and a is b))):
            return self.nothing
        if op in ("add", "sub"):
            return a if b is self.nothing else b if op == "add" else self("neg", b)
        return self.nothing if linear == "cases" and args[1].number == b.number == 0 else None

    def _without_cancellation(self, op: str, a: Value, b: Value) -> Value | None:
        if op in _OPPOSITE and a.op == "neg":
            return self(_OPPOSITE[op], a.args[0])
        if op == "sub" and a.number == 1 and b.op in _OPPOSITE:
            return self(_OPPOSITE[b.op], b.args[0])
        if op == "sub" and a.number == 1 and b.op == "mul" and b.args[0] is b.args[1]:
            return self("tanh_slope", *b.args[0].args) if b.args[0].op == "tanh" else None
        if op == "mul" and a.number == 4 and b.op == "mul":  # tanh's derivative in `maths`
            first, second = b.args
            if _OPPOSITE.get(first.op) == second.op and first.args == second.args:
                doubled = first.args[0]
                if doubled.op == "add" and doubled.args[0] is doubled.args[1]:
                    return self("tanh_slope", doubled.args[0])
        return None


def lower(step: Step, simplifier: Simplifier) -> Step:
    """The step in the simplifier's values. Each port has its name and its position for a label."""
    inputs = {n: [simplifier.port(n, i) for i in range(len(v))] for n, v in step.inputs.items()}
    return Step(inputs, simplifier.rewritten(step, step.bound(inputs)).outputs)


def _check(value: Value, ranges: Ranges) -> None:
    """Raises unless a kernel, which holds every number as a float, gives the value exactly."""
    op, source, is_cast = OPERATIONS[value.op], value.args[-1], value.op == "convert_element_type"
    if math.prod(value.shape) != 1:
        raise UnsupportedStep(f"`{value.op}`, which is not elementwise")
    if not op.runs_on_kernels:
        raise UnsupportedStep(f"`{value.op}`, which no kernel computes")
    if jnp.issubdtype(value.dtype, jnp.integer):
        (low, high), own = ranges[value], jnp.iinfo(value.dtype)
        only_moves = is_cast or value.op in ("select_n", "stop_gradient", "copy")
        fits = own.min <= low and high <= own.max and (only_moves or max(-low, high) < EXACT)
        is_exact = op.on_integers and fits and not jaxprs.is_float(source)
    elif value.dtype == BOOL:  # a comparison is exact if one side is
        compares_integers = jnp.issubdtype(source.dtype, jnp.integer) and not is_cast
        is_exact = not compares_integers or min(map(ranges.magnitude, value.args)) < EXACT
    elif value.dtype in rounding.ROUNDABLE or value.dtype == np.float64:
        return
    else:
        raise UnsupportedStep(f"numbers of type {value.dtype}")
    if not is_exact:
        name = "astype" if is_cast else value.op
        raise UnsupportedStep(f"`{name}` on integers whose values may not fit a float exactly")
