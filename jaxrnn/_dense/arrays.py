"""The arrays of the time loop's two passes, and the static arguments that go with them.

A *layout* has a letter for each axis: v weight sets, b rows, t steps, * for b and t in the caller's
order, d directions, h units, k vectors, n totals, i features. Each product has three capitals: for
its gates' units, and for its matrix's rows and columns. `real` is the type of `gates`, and `acc` is
at least float32. An array that is None stands for zeros.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from jaxrnn._cells.cell import Form, Kind
from jaxrnn._cells.derivation import Silent

T = TypeVar("T")  # an array, its type or its layout


@dataclasses.dataclass(frozen=True)
class Loop:
    """What a recurrence needs to know beside its arrays."""

    form: Form
    time_major: bool
    reverse: bool  # direction d runs backwards in time if d == 1 or `reverse`
    precision: Any
    # Which of `form.inputs` get a gradient. None in a forward pass that saves no residuals.
    moving: tuple[bool, ...] | None = None

    @property
    def totals(self) -> int:
        """The gradients that are summed over time: the vectors', and the moving held inputs'."""
        inputs = zip(self.form.inputs, self.moving or (), strict=False)
        return self.form.vectors + sum(moves and i.kind is Kind.HELD for i, moves in inputs)


class Operands(NamedTuple, Generic[T]):
    gates: Sequence[T]  # for each product, in real: x·W, with no bias. Zeros past `lengths`.
    recurrent: Sequence[T]  # for each product, in real, or wider if its gradient is to be
    vectors: T | None  # acc
    lengths: T | None  # int32. None: all T.
    states: Sequence[T | None]  # acc
    inputs: Sequence[T]
    x: T | None = None  # the gates' factors, if they are offered too: see `factors`
    w: T | None = None


class Residuals(NamedTuple, Generic[T]):
    """What the backward pass needs of each step. `Step.kept` says which are there."""

    gates: Sequence[T | None]  # real: x·W, plus each product that is joined to it
    products: Sequence[T | None]  # for each gate, in acc
    states: Sequence[T | None]  # as the step found them: the operand in real, the others in acc
    operands: Sequence[T | None]  # of the later products, in real
    sums: Sequence[T | None]  # acc


class Results(NamedTuple, Generic[T]):
    """Past a row's length, sequences are zeros."""

    outputs: Sequence[T | None]
    states: Sequence[T]
    residuals: Residuals[T]


class Cotangents(NamedTuple, Generic[T]):
    residuals: Residuals[T]
    recurrent: Sequence[T]
    vectors: T | None
    lengths: T | None
    inputs: Sequence[T]
    outputs: Sequence[T | None]
    states: Sequence[T | None]

    def absent(self) -> Silent:
        """The results that the caller gives no cotangent."""
        return Silent.of(*([c is not None for c in side] for side in (self.states, self.outputs)))


class Gradients(NamedTuple, Generic[T]):
    """That of `recurrent` is operandᵀ · products: one large product, which is the caller's."""

    gates: Sequence[T]
    products: Sequence[T | None]  # None if it is that of the gates
    totals: T | None  # for each row
    inputs: Sequence[T | None]  # for each unit, even where a row shares the input; None if held
    states: Sequence[T]


def flat(arrays: Any) -> list[Any]:
    """The arrays in order, absent ones too."""
    return jax.tree.leaves(arrays, is_leaf=lambda a: a is None)


def named(layouts: Any, arrays: Sequence[Any]) -> Any:
    """Undoes `flat`."""
    return jax.tree.unflatten(jax.tree.structure(layouts), arrays)


def letters_of(product: int) -> tuple[str, ...]:
    """Those of its gates' units, and of its matrix's rows and columns."""
    return tuple(chr(ord("A") + 3 * product + i) for i in range(3))


def forward_layouts(form: Form) -> tuple[Operands[str], Results[str]]:
    states, inputs = ["vdbh"] * form.states, [i.kind.value for i in form.inputs]
    letters = list(map(letters_of, range(len(form.cell.products))))
    gates, recurrent = [f"v*d{w}" for w, _, _ in letters], [f"vd{r}{c}" for _, r, c in letters]
    counts = form.cell.gates, form.states, len(letters[1:])
    products, found, operands = (["v*dh"] * count for count in counts)
    residuals = Residuals(gates, products, found, operands, ["v*d"] * form.cell.sums)
    return (
        Operands(gates, recurrent, "vdkh", "vb", states, inputs, "v*i", "vidA"),
        Results(["v*dh"] * len(form.outputs), states, residuals),
    )


def backward_layouts(form: Form) -> tuple[Cotangents[str], Gradients[str]]:
    a, (outputs, states, residuals) = forward_layouts(form)
    return (
        Cotangents(residuals, a.recurrent, a.vectors, a.lengths, a.inputs, outputs, states),
        Gradients(a.gates, a.gates, "vdbnh", ["v*dh"] * len(a.inputs), states),
    )
