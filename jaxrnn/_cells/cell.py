"""A cell: one step of one unit, as a JAX function. Everything else derives from it."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

Values = Sequence[Array]  # arrays of one shape, whichever it is


class Product(NamedTuple):
    """From the first `depth` units of an operand to the first `width` units of some gates.

    The gates' other units are zeros. 0 stands for all H.
    """

    gates: int
    depth: int = 0
    width: int = 0


class Stepped(NamedTuple):
    """What a step gives. A plain pair serves too."""

    states: Values
    outputs: Values
    operands: Values = ()  # of each product but the first, from the products before it
    sums: Values = ()  # results of `unit_sum` that the backward pass should read, not form again


class Cell(NamedTuple):
    """A step is `products = operand · R`, and then `step`.

    Floats reach its functions in the accumulator's type. They may hold `jit`, custom derivatives,
    any primitive of `tracing.PRIMITIVES`, and the reductions of `maths`.
    """

    name: str  # in errors and in `explain`
    gates: int  # blocks of H units in all products together, and in x·W
    # (products, gates, states, inputs) -> Stepped, where `gates` is x·W
    step: Callable[[Values, Values, Values, Values], tuple]
    # (states, inputs) -> what the first product multiplies. None: the first state. It may give a
    # list, of the operand and then of values that `step` finds after its own states.
    operand: Callable[[Values, Values], Array | Values] | None = None
    shapes: tuple[Product, ...] | None = None  # None: one product gives all the gates
    sums: int = 0  # how many its step gives
    refusal: str | None = None  # why no kernel can run it, if that is known
    # The gates whose product and x·W must be saved apart, since their sum may not fit `real`.
    apart: frozenset[int] = frozenset()

    @property
    def products(self) -> tuple[Product, ...]:
        return (Product(self.gates),) if self.shapes is None else self.shapes

    def by_product(self, gates: Sequence[Any]) -> list[list[Any]]:
        """Something for each gate, in a list for each product."""
        remaining = iter(gates)
        return [[next(remaining) for _ in range(product.gates)] for product in self.products]

    def run(self, *arguments: Values) -> Stepped:
        return Stepped(*self.step(*arguments))

    def __repr__(self) -> str:
        return self.name


class Kind(enum.Enum):
    """What an input varies with. The values are layouts, as in `_dense.arrays`."""

    SEQUENCE = "v*dh"  # step, row and unit
    ROW = "v*d"  # step and row
    HELD = "vdbh"  # row and unit


class Input(NamedTuple):
    kind: Kind
    dtype: Any


class Form(NamedTuple):
    """A cell whose first operand is its first state, and the types that it is used with.

    Its `inputs` argument is the vectors, which vary only with the unit, and then `inputs`.
    """

    cell: Cell
    real: Any  # the type of the product's operands
    states: int
    vectors: int
    inputs: tuple[Input, ...]
    outputs: tuple[Any, ...]  # each `real` or `acc`

    @property
    def acc(self) -> Any:
        return accumulator(self.real)

    def seen_as(self, dtype: Any) -> Any:
        """The type in which an input reaches the cell."""
        return self.acc if jnp.issubdtype(dtype, jnp.floating) else dtype


def accumulator(dtype: Any) -> Any:
    """The type of the sums and of the carried state, for a computation in `dtype`."""
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32)
