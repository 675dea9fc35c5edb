"""Keeps the NNX modules clear of three faults of `nnx.tabulate` (Flax 0.12).

It works on a copy of the model, in which it wraps every public method in a split and a `jit`.
"""

from typing import Any

import jax
from flax import nnx

from jaxrnn._core.types import PyTree
from jaxrnn._layers.params import LSTMState


def _is_tabulated(module: nnx.Module) -> bool:
    return hasattr(module, "_nnx_tabulate_id")


class Dict(nnx.Dict):
    """A split calls `items`, which must therefore stay unwrapped, as a property does."""

    @property
    def items(self) -> Any:
        return super().items


class _NumberedState(LSTMState):
    """An `LSTMState` whose leaves have numbers for keys."""


jax.tree_util.register_pytree_with_keys(
    _NumberedState,
    lambda state: ([(jax.tree_util.SequenceKey(i), part) for i, part in enumerate(state)], None),
    lambda _, parts: _NumberedState(*parts),
)


def printable(module: nnx.Module, state: PyTree) -> PyTree:
    """The table cannot show a named tuple within the tuple `(y, state)`."""
    return _NumberedState(*state) if _is_tabulated(module) and type(state) is LSTMState else state


def initialize_carry(
    cell: nnx.RNNCellBase, shape: tuple[int, ...], stream: nnx.RngStream | None
) -> PyTree:
    """The wrapped method would trace the shape."""
    if _is_tabulated(cell):
        wrapped: Any = type(cell).initialize_carry
        return wrapped.__wrapped__(cell, shape, stream)
    return cell.initialize_carry(shape, stream)
