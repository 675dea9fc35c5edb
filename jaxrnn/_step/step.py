"""A step is an immutable graph of typed values, from named input ports to named output ports.

    >>> h, x = port("float32"), port("float32")
    >>> new = apply("tanh", apply("add", apply("mul", 0.5, h), x))
    >>> print(Step({"states": [h], "inputs": [x]}, {"states": [new]}))
    step(states: f32; inputs: f32)
      v0: f32 = mul(0.5, states[0])
      v1: f32 = add(v0, inputs[0])
      v2: f32 = tanh(v1)
      return states: v2

Operations have the names of JAX's primitives, and a step converts to and from a jaxpr (`evaluation`
and `tracing`). It is no jaxpr itself, since that is tied to the shapes and the mesh in which it was
traced. One step must run on a unit in a kernel, and on arrays of any shape and sharding in XLA.
"""

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrnn._core.jaxprs import Obstacle
from jaxrnn._step.operations import OPERATIONS

Shape = tuple[int, ...]
_SEVERAL = np.dtype("void")  # the type of a call, whose results have their own


class UnsupportedStep(Obstacle):
    """No kernel can run this step. The message says what in it is the cause."""


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """The result of one operation. A value is equal only to itself.

    `op` is a key of `OPERATIONS`, or one of these, with these `params`:

        "port"      (label,), which is for its maker's use, and no part of the step's meaning
        "constant"  (number,), which every element is
        "result"    (index,), among the results of the call that is its argument
        any other   (function,), which it calls: see `functions`
    """

    op: str
    args: tuple["Value", ...] = dataclasses.field(repr=False)
    params: tuple[Any, ...]
    dtype: np.dtype
    shape: Shape = ()
    # Its gradient is not linear, as where a rule clips. Merging it with an equal value, or
    # computing it twice, would then change the gradient.
    once: bool = False
    # Greater than that of any argument. A step runs its values in this order.
    serial: int = dataclasses.field(default_factory=itertools.count().__next__, init=False)

    def __add__(self, other: "Value") -> "Value":
        return apply("add", self, other)

    def __mul__(self, other: "Value") -> "Value":
        return apply("mul", self, other)

    @property
    def number(self) -> Any:
        """The number, if this is a constant; otherwise None."""
        return self.params[0] if self.op == "constant" else None

    @property
    def label(self) -> Any:
        """The label, if this is a port; otherwise None."""
        return self.params[0] if self.op == "port" else None

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def type(self) -> str:
        """As it is printed, such as `f32` or `i32[4,4]`."""
        name = self.dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i")
        return name + (f"[{','.join(map(str, self.shape))}]" if self.shape else "")


Ports = Mapping[str, Sequence[Value]]


def port(dtype: DTypeLike, shape: Shape = (), label: Hashable = None) -> Value:
    """A new input."""
    return Value("port", (), (label,), np.dtype(dtype), shape)


def constant(number: complex, dtype: DTypeLike, shape: Shape = ()) -> Value:
    return Value("constant", (), (number,), np.dtype(dtype), shape)


def _typed(op: str, args: Sequence[Value], params: Sequence[Any]) -> tuple[np.dtype, Shape]:
    dtype = OPERATIONS[op].type_rule([a.dtype for a in args], *params)
    return dtype, np.broadcast_shapes(*(a.shape for a in args))


def apply(
    op: str, *operands: Value | float, params: tuple[Any, ...] = (), once: bool = False
) -> Value:
    """A new value of one of the `OPERATIONS`. A number takes the type of the last other operand."""
    dtype = [a for a in operands if isinstance(a, Value)][-1].dtype
    args = tuple(a if isinstance(a, Value) else constant(a, dtype) for a in operands)
    return Value(op, args, params, *_typed(op, args, params), once)


def cast(value: Value, dtype: np.dtype) -> Value:
    return value if value.dtype == dtype else apply("convert_element_type", value, params=(dtype,))


def call(
    name: str,
    function: Callable[..., Any],
    args: Sequence[Value],
    results: Iterable[tuple[DTypeLike, Shape]],
    once: bool = False,
) -> list[Value]:
    """The results, of the given types, of a call of one of `functions`."""
    whole = Value(name, tuple(args), (function,), _SEVERAL, once=once)
    return [Value("result", (whole,), (i,), np.dtype(t), s) for i, (t, s) in enumerate(results)]


def depth_first(roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """The roots and all that they need, each after its arguments; a `known` value needs nothing."""
    done: dict[Value, None] = {}
    pending = list(roots)[::-1]
    while pending:
        value = pending[-1]
        if value not in known and (missing := [a for a in value.args if a not in done]):
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def ordered(roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """The roots and all that they need, as in `depth_first`, but in the order of their making."""
    return sorted(depth_first(roots, known), key=lambda value: value.serial)


def rewritten(
    values: Iterable[Value],
    replaced: Mapping[Value, Value],
    rule: Callable[[Value, tuple[Value, ...]], Value | None] = lambda value, args: None,
) -> dict[Value, Value]:
    """What each of the values, which come after their arguments, becomes.

    That is its entry in `replaced`, or else `rule(value, its new arguments)`. Where the rule gives
    None, a port stays itself, and any other value is copied.
    """
    new = dict(replaced)
    for value in values:
        if value not in new:
            args = tuple(new[a] for a in value.args)
            new[value] = rule(value, args) or (
                value if value.op == "port" else dataclasses.replace(value, args=args)
            )
    return new


class Step:
    """Two steps are equal if they have the same ports, and do the same in the same order."""

    def __init__(self, inputs: Ports, outputs: Ports) -> None:
        self.inputs, self.outputs = (
            types.MappingProxyType({name: tuple(some) for name, some in side.items()})
            for side in (inputs, outputs)
        )

    def replace(self, **outputs: Sequence[Value]) -> "Step":
        return Step(self.inputs, {**self.outputs, **outputs})

    def with_inputs(self, **more: Sequence[Value]) -> "Step":
        """The step with more values at the ends of some input ports."""
        return Step({n: [*own, *more.get(n, ())] for n, own in self.inputs.items()}, self.outputs)

    @property
    def roots(self) -> list[Value]:
        """The values of all the output ports."""
        return list(itertools.chain(*self.outputs.values()))

    @functools.cached_property
    def values(self) -> tuple[Value, ...]:
        """All that the outputs need, in the order in which they run."""
        return tuple(ordered(self.roots))

    def bound(self, arguments: Mapping[str, Sequence[Any]]) -> dict[Value, Any]:
        """Maps each input to its argument: `{"x": [a]}` gives `{inputs["x"][0]: a}`."""
        pairs = (zip(some, arguments[name], strict=True) for name, some in self.inputs.items())
        return dict(itertools.chain(*pairs))

    def read(self, known: Mapping[Value, Any]) -> dict[str, list[Any]]:
        """Looks up each output in `known`, as in `{"y": [known[outputs["y"][0]]]}`."""
        return {name: [known[v] for v in some] for name, some in self.outputs.items()}

    def copy(self, replaced: Mapping[Value, Value]) -> dict[str, list[Value]]:
        """The outputs of a copy in which some values, such as its inputs, are `replaced`.

        The copy runs depth first from the outputs, so it shows no trace of how the step was made.
        """
        return self.read(rewritten(depth_first(self.roots, replaced), replaced))

    def verify(self) -> None:
        """Raises `TypeError` if it reads what is no input, or if a type breaks its rule."""
        ports = list(itertools.chain(*self.inputs.values()))
        if len(set(ports)) < len(ports) or any(value.op != "port" for value in ports):
            raise TypeError(f"The inputs of a step must be distinct ports: {ports}")
        for value in self.values:
            if value.op == "port":
                is_sound = value in ports
            elif value.op in OPERATIONS:
                is_sound = (value.dtype, value.shape) == _typed(value.op, value.args, value.params)
            elif value.op == "result":
                is_sound = value.args[0].dtype == _SEVERAL
            else:
                is_sound = value.op == "constant" or any(map(callable, value.params))
            if not is_sound:
                raise TypeError(f"A step holds {value}, which does not fit {value.args}.")

    @functools.cached_property
    def _key(self) -> tuple[int, Hashable]:
        """Its hash, and all that it is made of, with positions in the place of values."""
        inner = (value for value in self.values if value.op != "port")
        at = {v: i for i, v in enumerate(itertools.chain(*self.inputs.values(), inner))}

        def params(v: Value) -> Hashable:  # `repr` tells -0.0 from 0.0, and makes NaN equal NaN
            return () if v.op == "port" else repr(v.number) if v.op == "constant" else v.params

        key = (
            *((v.op, *map(at.get, v.args), params(v), v.dtype, v.shape, v.once) for v in at),
            *((name, len(some)) for name, some in self.inputs.items()),
            *((name, *some) for name, some in self.read(at).items()),
        )
        return hash(key), key

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Step) and self._key == other._key)

    def __str__(self) -> str:
        def listed(ports: Ports, text: Callable[[Value], str]) -> str:
            return "; ".join(f"{n}: {', '.join(map(text, vs))}" for n, vs in ports.items() if vs)

        names = {v: f"{n}[{i}]" for n, some in self.inputs.items() for i, v in enumerate(some)}
        lines = [f"step({listed(self.inputs, lambda v: v.type)})"]
        for v in self.values:
            if v.op == "constant":
                names[v] = f"{v.number:.7g}" if v.is_float else str(v.number)
            elif v.op == "result":
                names[v] = f"{names[v.args[0]]}[{v.params[0]}]"
            elif v not in names:
                names[v], typed = f"v{len(lines) - 1}", f": {v.type}" * (v.dtype != _SEVERAL)
                operands = [*(names[a] for a in v.args), *filter(None, map(str, v.params))]
                lines.append(f"  {names[v]}{typed} = {v.op}({', '.join(operands)})")
        return "\n".join([*lines, f"  return {listed(self.outputs, names.__getitem__)}"])

    __repr__ = __str__
