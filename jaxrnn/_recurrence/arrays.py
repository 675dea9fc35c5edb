"""The arrays of the time loop's two passes, and the static arguments that go with them.

A *layout* has a letter for each axis: v weight sets, b rows, t steps, * for b and t in the caller's
order, d directions, h units, w all the gates' units, k vectors, n totals. `real` is the type of
`gates`, and `acc` is at least float32. An array that is None stands for zeros.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from jaxrnn._cells.cell import Form, Kind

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
    gates: T  # real: x·W, with no bias
    recurrent: T  # real
    vectors: T | None  # acc
    lengths: T | None  # int32. None: all T.
    states: Sequence[T | None]  # acc
    inputs: Sequence[T]


class Projected(NamedTuple, Generic[T]):
    """A projected LSTM's operands. `cell` has the flags too, but applies them only to c."""

    cell: Operands[T]
    projection: T  # real
    mask: T | None
    restarts: T | None
    reset_h: T | None  # acc


class Residuals(NamedTuple, Generic[T]):
    """What the backward pass needs of each step. `Step.kept` says which are there."""

    gates: T | None  # real: x·W, plus each product that is joined to it
    products: Sequence[T | None]  # acc
    states: Sequence[T | None]  # as the step found them: the operand in real, the others in acc


class Results(NamedTuple, Generic[T]):
    """Past a row's length, sequences are zeros."""

    outputs: Sequence[T | None]
    states: Sequence[T]
    residuals: Residuals[T]


class Cotangents(NamedTuple, Generic[T]):
    residuals: Residuals[T]
    recurrent: T
    vectors: T | None
    lengths: T | None
    inputs: Sequence[T]
    outputs: Sequence[T | None]
    states: Sequence[T | None]


class Gradients(NamedTuple, Generic[T]):
    """That of `recurrent` is operandᵀ · products: one large product, which is the caller's."""

    gates: T
    products: T | None  # None if it is that of the gates
    totals: T | None  # for each row
    inputs: Sequence[T | None]  # for each unit, even where a row shares the input; None if held
    states: Sequence[T]


def flat(arrays: Any) -> list[Any]:
    """The arrays in order, absent ones too."""
    return jax.tree.leaves(arrays, is_leaf=lambda a: a is None)


def named(layouts: Any, arrays: Sequence[Any]) -> Any:
    """Undoes `flat`."""
    return jax.tree.unflatten(jax.tree.structure(layouts), arrays)


def forward_layouts(form: Form) -> tuple[Operands[str], Results[str]]:
    states, inputs = ["vdbh"] * form.states, [i.kind.value for i in form.inputs]
    residuals = Residuals("v*dw", ["v*dh"] * form.cell.gates, ["v*dh"] * form.states)
    return (
        Operands("v*dw", "vdhw", "vdkh", "vb", states, inputs),
        Results(["v*dh"] * len(form.outputs), states, residuals),
    )


def projected_layouts(form: Form) -> tuple[Any, Any]:
    """The operands, and (outputs, states), where p is the width of the first state."""
    states = ["vdbp", "vdbh"]
    a = forward_layouts(form)[0]._replace(recurrent="vdpw", states=states)
    outputs = ["v*dp", "v*dp", "v*dh"][: len(form.outputs)]  # y, and every h and c
    return Projected(a, "vdhp", Kind.ROW.value, Kind.ROW.value, "vdbp"), (outputs, states)


def backward_layouts(form: Form) -> tuple[Cotangents[str], Gradients[str]]:
    a, (outputs, states, residuals) = forward_layouts(form)
    return (
        Cotangents(residuals, a.recurrent, a.vectors, a.lengths, a.inputs, outputs, states),
        Gradients(a.gates, a.gates, "vdbnh", ["v*dh"] * len(a.inputs), states),
    )
