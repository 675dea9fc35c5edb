"""A cell: the step of one unit, and the products with shared weights that feed it.

At each position in time, a product multiplies its *operand*, H units of a row, by its matrix R.
The result is some *gates*, which are blocks of H units. The cell's step then runs on each unit.
Its ports are these, where every float has the accumulator's type:

    in    products   for each gate, its block of operand · R
          gates      for each gate, its block of x·W, which is computed before the loop
          states     as the previous step left them
          inputs     any other values that it reads
    out   states     for the next step
          outputs    what the loop writes at this position
          operands   of each product; it may depend on the products before that one
          sums       results of `unit_sum` that the backward pass should read, and not form again

For example, `h = tanh(h·R + x·W)` has one product of one gate, and its operand is `states[0]`.
"""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrnn._step.step import Step, apply

T = TypeVar("T")


class Product(NamedTuple):
    """It takes the first `depth` units of its operand, and gives the first `width` of each gate.

    The gates' other units are zeros. 0 stands for all H.
    """

    gates: int
    depth: int = 0
    width: int = 0


@dataclasses.dataclass(frozen=True)
class Cell:
    name: str  # in errors and in `explain`
    step: Step = dataclasses.field(repr=False)
    products: tuple[Product, ...]
    # The gates whose product and x·W must be saved apart, since their sum may not fit `real`.
    apart: frozenset[int] = frozenset()
    # The products that have no x·W. Their gates are zeros, which a kernel need not be given.
    without_gates: frozenset[int] = frozenset()
    refusal: str | None = None  # why no kernel can run it, if that is known

    @property
    def gates(self) -> int:
        return len(self.step.inputs["gates"])

    @property
    def states(self) -> int:
        return len(self.step.inputs["states"])

    def by_product(self, gates: Sequence[T]) -> list[list[T]]:
        """Groups something that each gate has into a list for each product."""
        remaining = iter(gates)
        return [[next(remaining) for _ in range(product.gates)] for product in self.products]

    def typed(
        self, real: np.dtype, inputs: Iterable["Input"], outputs: Iterable[np.dtype]
    ) -> "TypedCell":
        return TypedCell(**vars(self), real=real, inputs=(*inputs,), outputs=(*outputs,))


class Kind(enum.Enum):
    """What an input varies with. The values are layouts, as in `arrays`."""

    SEQUENCE = "v*dh"  # step, row and unit
    ROW = "v*d"  # step and row
    HELD = "vdbh"  # row and unit


class Input(NamedTuple):
    kind: Kind
    dtype: np.dtype  # of its array


@dataclasses.dataclass(frozen=True, kw_only=True)
class TypedCell(Cell):
    """A cell as the time loops take it, with the types of its arrays.

    Its first operand is its first state. The inputs that vary only with the unit, such as biases,
    have a port of their own, "vectors".
    """

    real: np.dtype  # the type of x·W and of the products' operands
    inputs: tuple[Input, ...]
    outputs: tuple[np.dtype, ...]  # each `real` or `acc`
    # It is linear in its states, its gates and the inputs that get a gradient, and neither its
    # weights nor its vectors get one. So its backward pass needs nothing from the forward pass.
    is_tangent: bool = False

    def __post_init__(self) -> None:
        hash(self.step)  # This may trace custom rules, which must not happen inside JAX's caches.

    @property
    def acc(self) -> np.dtype:
        return accumulator(self.real)

    @property
    def vectors(self) -> int:
        return len(self.step.inputs["vectors"])

    @property
    def trained_vectors(self) -> int:
        """How many of the vectors get a gradient."""
        return 0 if self.is_tangent else self.vectors

    @property
    def floats(self) -> tuple[bool, ...]:
        """Which of the inputs can have a gradient."""
        return tuple(value.is_float for value in self.step.inputs["inputs"])


class Silent(NamedTuple):
    """The positions of the states and of the outputs that no cotangent reaches.

    Such a result must be left out of the derivative, and not given zeros: a derivative that is NaN,
    or a custom rule that adds a penalty, would turn those zeros into a gradient.
    """

    states: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()

    @classmethod
    def of(cls, states: Sequence[bool], outputs: Sequence[bool]) -> Self:
        """From whether each state and each output has a cotangent."""
        return cls(*(tuple(i for i, has in enumerate(s) if not has) for s in (states, outputs)))

    def stopped(self, step: Step) -> Step:
        """The step with `stop_gradient` on these results."""
        for name, silent in self._asdict().items():
            own = enumerate(step.outputs[name])
            step = step.replace(
                **{name: [apply("stop_gradient", v) if i in silent else v for i, v in own]}
            )
        return step


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The type of the sums and of the carried state, for a computation in `dtype`."""
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32)
