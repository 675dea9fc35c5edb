"""A jaxpr as a flat graph: calls are opened, and equal equations are one node."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxrnn._core import hijax, jaxprs
from jaxrnn._core.jaxprs import is_defined_by_jax
from jaxrnn._step.rounding import ROUNDABLE, narrows, rounded

_CALLS = frozenset({"jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"})
_KEEP_A_NUMBER = frozenset(
    {"broadcast_in_dim", "convert_element_type", "copy", "pvary", "reshape", "slice", "squeeze"}
    | {"stop_gradient", "tile", "transpose"}
)
_ARITHMETIC = {"neg": np.negative, "add": np.add, "sub": np.subtract, "mul": np.multiply}
_serial = functools.partial(next, itertools.count())


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    node: "Node | None" = dataclasses.field(default=None, repr=False)
    carries: int = 0  # a bit for each carry that reaches it within one step
    varying: bool = False  # from step to step
    constant: Any = None  # the array, if the jaxpr holds it
    number: Any = None  # what every element is, if that is known while tracing
    serial: int = dataclasses.field(default_factory=_serial)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.aval.shape)

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def maker(self) -> str | None:
        return self.node.name if self.node else None


@dataclasses.dataclass(eq=False)
class Node:
    eqn: JaxprEqn
    inputs: Sequence[Value]
    calls: tuple[JaxprEqn, ...]  # that were opened or rewritten into it, innermost first
    outputs: Sequence[Value] = ()
    serial: int = dataclasses.field(default_factory=_serial)  # a node comes after its inputs

    @property
    def name(self) -> str:
        return str(self.eqn.primitive.name)

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def where(self) -> str:
        """For the end of a reason."""
        line = next(filter(None, map(jaxprs.source, (self.eqn, *self.calls))), None)
        return f" (at {line})" if line else ""

    @property
    def operation(self) -> str:
        """For a reason: its name, the function of JAX that the user called, and the line."""
        bodies = (body for call in self.calls[::-1] for body in jaxprs_in_params(call.params))
        names = (body.debug_info.func_name for body in bodies if is_defined_by_jax(body))
        rewritten = (call for call in self.calls if not any(jaxprs_in_params(call.params)))
        name = next(rewritten, self.eqn).primitive.name
        called = next(names, name).strip("_")
        within = "" if called == name else f" in `{called}`"
        return f"`{name}`{within}{self.where}"


def constant(array: Any, aval: Any) -> Value:
    numeric = jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype == bool
    known = numeric and aval.size == 1 and not isinstance(array, jax.core.Tracer)
    number = np.asarray(array).astype(aval.dtype).reshape(())[()] if known else None
    return Value(aval, constant=array, number=number)


def is_narrowed(value: Value) -> bool:
    """Whether a cast from a wider float type made it."""
    node = value.node
    is_cast = node and node.name == "convert_element_type"
    return bool(node and is_cast and narrows(node.inputs[0].dtype, value.dtype))


def wide_source(value: Value) -> Value | None:
    """The same numbers in a wider type, if this is a cast that a `SimpleGraph` has delayed."""
    if value.node and is_narrowed(value) and not value.varying and value.number is None:
        return value.node.inputs[0] if value.dtype.itemsize > 1 else None
    return None


def rounds_its_gradient(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "reduce_precision" or eqn.params.get("gradient_too", False)


def ancestors(values: Iterable[Value], known: Container[Value] = ()) -> list[Node]:
    """The nodes that make the values from the `known` ones, in an order in which they can run."""
    nodes: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.node and value.node not in nodes and value not in known:
            nodes.add(value.node)
            pending += value.node.inputs
    return sorted(nodes, key=lambda node: node.serial)


def _fold(node: Node, dtype: Any) -> Any:
    """The node's one number, if it has one. NumPy rounds and wraps it in its type, as XLA does."""
    numbers = [value.number for value in node.inputs]
    if not numbers or any(number is None for number in numbers):
        return None
    if node.name == "select_n" and numbers[0].dtype == bool:  # as JAX wraps a negative index
        return numbers[1 + int(numbers[0])]
    if node.name == "lt" and jnp.issubdtype(numbers[0].dtype, jnp.integer):
        return numbers[0] < numbers[1]
    with np.errstate(all="ignore"):
        if node.name in _ARITHMETIC and numbers[0].dtype == dtype:
            return _ARITHMETIC[node.name](*numbers).astype(dtype)
        # NumPy and XLA disagree on a float that no integer holds.
        same = jaxprs.is_float(node.outputs[0].aval) or not jaxprs.is_float(numbers[0])
        real = not jnp.issubdtype(numbers[0].dtype, jnp.complexfloating)
        return numbers[0].astype(dtype) if node.name in _KEEP_A_NUMBER and same and real else None


def is_plain_call(eqn: JaxprEqn) -> bool:
    placed = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return eqn.primitive.name in _CALLS and not any(
        isinstance(sharding, jax.sharding.Sharding) for sharding in placed
    )


def _has_an_ordinary_rule(eqn: JaxprEqn) -> bool:
    """Whether it is JAX's own softmax or logsumexp, whose custom rules are their true derivatives.

    A custom function must be pointwise to stay whole in a cell, and these hold reductions.
    """
    return eqn.primitive.name == "custom_jvp_call" and is_defined_by_jax(
        eqn.params["call_jaxpr"], "_softmax", "_logsumexp_impl"
    )


class Graph:
    """Builds nodes. Those that a result needs are found from it, by `ancestors`."""

    def __init__(self) -> None:
        self.size = 0
        self.recomputes = False  # some of it was under `jax.checkpoint`
        self._calls: tuple[JaxprEqn, ...] = ()
        self._known: dict[Any, Any] = {}

    def inline(self, closed: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr, consts = jaxprs.opened(closed)
        values = {v: constant(c, v.aval) for v, c in zip(jaxpr.constvars, consts, strict=True)}
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [self._literal(a) if isinstance(a, Literal) else values[a] for a in atoms]

        for eqn in hijax.equations(jaxpr):
            values.update(zip(eqn.outvars, self.add(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def call(self, function: Callable[..., Any], *inputs: Value) -> list[Value]:
        return self.inline(jax.make_jaxpr(function)(*(v.aval for v in inputs)), inputs)

    def add(self, eqn: JaxprEqn, inputs: Sequence[Value]) -> Sequence[Value]:
        if is_plain_call(eqn) or (any(v.carries for v in inputs) and _has_an_ordinary_rule(eqn)):
            self.recomputes |= "prevent_cse" in eqn.params
            with self._inside(eqn):
                return self.inline(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)
        if round_trip := self._round_trip(eqn, inputs):
            return round_trip
        return self._node(eqn, inputs)

    @contextlib.contextmanager
    def _inside(self, eqn: JaxprEqn) -> Iterator[None]:
        """The nodes that are made within stand for this equation of the user's."""
        self._calls = (eqn, *self._calls)
        yield
        self._calls = self._calls[1:]

    def _round_trip(self, eqn: JaxprEqn, inputs: Sequence[Value]) -> Sequence[Value] | None:
        """`x.astype(narrow).astype(wide)` as one operation, which rounds x and its cotangent."""
        if eqn.primitive.name != "convert_element_type" or not is_narrowed(value := inputs[0]):
            return None
        wide = eqn.params["new_dtype"]
        widens = narrows(wide, value.dtype) and not narrows(value.dtype, wide)
        if not (value.node and widens and value.dtype in ROUNDABLE and value.number is None):
            return None
        rounding = functools.partial(rounded, dtype=value.dtype, gradient_too=True)
        with jaxprs.context_of(value.node.eqn):
            return self.add(eqn, self.call(rounding, value.node.inputs[0]))

    def _node(self, eqn: JaxprEqn, inputs: Sequence[Value], distinct: bool = False) -> list[Value]:
        key = object() if distinct else self._key(eqn, inputs)
        if key not in self._known:
            self.size += 1
            node = Node(eqn, inputs, self._calls)
            carries = functools.reduce(int.__or__, (v.carries for v in inputs), 0)
            varying = any(v.varying for v in inputs)
            node.outputs = [Value(v.aval, node, carries, varying) for v in eqn.outvars]
            if len(node.outputs) == 1 and hasattr(node.outputs[0].aval, "dtype"):
                node.outputs[0].number = _fold(node, node.outputs[0].dtype)
            self._known[key] = node.outputs
        return list(self._known[key])

    def _literal(self, literal: Any) -> Value:
        value = constant(literal.val, literal.aval)
        if value.number is None:
            return value
        key = (literal.aval, value.number.tobytes())
        return self._known.setdefault(key, value)  # type: ignore[no-any-return]

    @staticmethod
    def _key(eqn: JaxprEqn, inputs: Sequence[Value]) -> Any:
        # Merging two equations sums their cotangents first, which only a linear rule allows. So
        # each call of a custom function and each rounding stays apart, and two draws may differ.
        distinct = eqn.effects or eqn.primitive.name == "rng_uniform" or rounds_its_gradient(eqn)
        if distinct or any(True for _ in jaxprs_in_params(eqn.params)):
            return object()
        return (eqn.primitive, tuple(inputs), tuple(eqn.params.items()))
