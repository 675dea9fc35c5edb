"""A cell: one step of one unit, as an elementwise JAX function. Everything else derives from it."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

Values = Sequence[Array]  # arrays of one shape, whichever it is


class Cell(NamedTuple):
    """A step is `products = operand · R`, and then `step`.

    Floats reach its functions in the accumulator's type. They may hold `jit`, custom derivatives
    and any primitive of `tracing.PRIMITIVES`.
    """

    name: str  # in errors and in `explain`
    gates: int  # blocks of H columns in R, and in x·W
    # (products, gates, states, inputs) -> (states, outputs), where `gates` is x·W
    step: Callable[[Values, Values, Values, Values], tuple[Values, Values]]
    # (states, inputs) -> what R multiplies. None: the first state.
    operand: Callable[[Values, Values], Array] | None = None
    # (the earlier products, gates, states, inputs) -> what the last block of R multiplies instead.
    # That makes two dependent products a step, which no kernel does.
    last_operand: Callable[[Values, Values, Values, Values], Array] | None = None
    refusal: str | None = None  # why no kernel can run it, if that is known

    def __repr__(self) -> str:
        return self.name


class Kind(enum.Enum):
    """What an input varies with. The values are layouts, as in `_recurrence.arrays`."""

    SEQUENCE = "v*dh"  # step, row and unit
    ROW = "v*d"  # step and row
    HELD = "vdbh"  # row and unit


class Input(NamedTuple):
    kind: Kind
    dtype: Any


class Form(NamedTuple):
    """A cell whose operand is its first state, and the types that it is used with.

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
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)
