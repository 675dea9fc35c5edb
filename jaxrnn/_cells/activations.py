"""A user's activation function, checked, as a part of a cell."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxprs_in_params

from jaxrnn._cells.graph import Graph, UnsupportedCell, ordered
from jaxrnn._cells.tracing import PRIMITIVES, trace
from jaxrnn._core import hijax
from jaxrnn._core.checks import describe
from jaxrnn._step import maths

Function = Callable[[Array], Array]

_MOST_OPERATIONS = 512  # with its slope. An LSTM's five then fit a program.
_PROBE = np.sin(np.arange(1, 25, dtype=np.float32) ** 2).reshape(2, 3, 4) * np.float32(3)
_HOLDS_ARRAYS = (
    "holds traced or learned arrays, but must be fixed. Use Python numbers in it, or write the "
    "step with jaxrnn.scan, which differentiates them."
)


class Activation(NamedTuple):
    apply: Function
    refusal: str | None = None  # why no kernel can run it

    def __call__(self, x: Array) -> Array:
        return self.apply(x)


TANH, SIGMOID, RELU = Activation(maths.tanh), Activation(maths.sigmoid), Activation(jax.nn.relu)
_KNOWN = (
    *((spelling, TANH) for spelling in (jnp.tanh, lax.tanh)),
    *((spelling, SIGMOID) for spelling in (jax.nn.sigmoid, lax.logistic)),
    (jax.nn.relu, RELU),
)


def read(name: str, argument: str, function: Any) -> Activation:
    """Equal functions give equal results, so that nothing is compiled again."""
    if not callable(function):
        raise TypeError(
            f"{name}: {argument} is {describe(function)}, but must be an elementwise function, "
            "such as jax.nn.hard_sigmoid or jnp.tanh."
        )
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(function)):
        raise TypeError(f"{name}: {argument} {_HOLDS_ARRAYS}")
    try:
        hash(function)
    except TypeError:
        raise TypeError(
            f"{name}: {argument} is {describe(function)}, which is not hashable, but must be "
            "static. Call it from a plain function."
        ) from None
    known = (activation for spelling, activation in _KNOWN if function is spelling)
    return next(known, None) or _checked(f"{name}: {argument}", argument, function)


def read_each(
    name: str, argument: str, value: Any, default: Activation, places: tuple[str, ...]
) -> tuple[Activation, ...]:
    """One for each of the `places`, from None, from one function or from a tuple of them."""
    if value is None:
        return (default,) * len(places)
    if callable(value) or not isinstance(value, tuple | list):
        return (read(name, argument, value),) * len(places)
    if len(value) != len(places):
        raise ValueError(
            f"{name}: {argument} is {describe(value)}, but must be one function, or one for each "
            f"of ({', '.join(places)})."
        )
    return tuple(read(name, f"{argument}[{i}]", f) for i, f in enumerate(value))


@functools.lru_cache(maxsize=256)
def _checked(subject: str, argument: str, function: Function) -> Activation:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        _check_shape(subject, function, ())
        jaxpr = _check_shape(subject, function, _PROBE.shape)
        if not set(_primitives(jaxpr)) <= {*PRIMITIVES, "broadcast_in_dim"}:
            _check_values(subject, function)

    def apply(x: Array) -> Array:
        return jnp.asarray(function(x)).astype(x.dtype)

    try:
        _check_program(apply)
    except UnsupportedCell as error:
        return Activation(apply, f"{argument} holds {error}")
    return Activation(apply)


def _check_shape(subject: str, function: Function, shape: tuple[int, ...]) -> Any:
    """The function's jaxpr for an array of that shape."""
    needed = "but must be an elementwise JAX function, from one array of any shape to another"
    try:
        x = jax.ShapeDtypeStruct(shape, np.float32)
        closed, y = jax.make_jaxpr(lambda x: function(x), return_shape=True)(x)
    except Exception as error:
        raise TypeError(f"{subject} fails on a traced array of shape {shape}, {needed}.") from error
    if any(isinstance(value, jax.core.Tracer) for value in closed.consts):
        raise TypeError(f"{subject} {_HOLDS_ARRAYS}")
    if getattr(y, "shape", None) != shape or jnp.issubdtype(y.dtype, jnp.complexfloating):
        raise ValueError(f"{subject} turns floats of shape {shape} into {describe(y)}, {needed}.")
    return closed.jaxpr


def _primitives(jaxpr: Any) -> Iterator[str]:
    for equation in hijax.equations(jaxpr):
        inner = list(jaxprs_in_params(equation.params))
        if not inner or equation.primitive.name == "scan":
            yield equation.primitive.name
        for body in inner:
            yield from _primitives(body)


def _check_values(subject: str, function: Function) -> None:
    """A look-up and a mean may use the same operations, so only a trial tells them apart."""

    def both(x: Array) -> Any:
        return function(x).ravel(), jax.vmap(function)(x.ravel())

    with jax.core.eval_context():
        together, apart = jax.jit(both)(_PROBE)
    if not np.allclose(together, apart, rtol=1e-3, atol=1e-4, equal_nan=True):
        raise ValueError(
            f"{subject} gives a number another result in an array than alone, but must be "
            "elementwise. To mix a row's units, write the step with jaxrnn.scan."
        )


def _check_program(function: Function) -> None:
    def with_slope(x: Array, dy: Array) -> Any:
        y, pull = jax.vjp(function, x)
        return y, *pull(dy)

    g, real = Graph(np.float32), np.dtype(np.float32)
    x, dy = g.leaf("gate", 0), g.leaf("d_output", 0)
    trace(g, function, [x], [real])  # first, since what no kernel runs may have no slope
    if (count := len(ordered(trace(g, with_slope, [x, dy], [real, real])))) > _MOST_OPERATIONS:
        raise UnsupportedCell(f"{count} operations, where the limit is {_MOST_OPERATIONS}")
