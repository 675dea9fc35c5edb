"""The names of the types in public signatures."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike


class _HasArray(Protocol):
    def __array__(self) -> np.ndarray: ...


class _HasJaxArray(Protocol):
    def __jax_array__(self) -> jax.Array: ...


# What an array argument may be: JAX's array, anything that NumPy reads, or a list of numbers.
_Readable: TypeAlias = ArrayLike | _HasArray | _HasJaxArray
ArrayInput: TypeAlias = _Readable | Sequence[_Readable | Sequence[ArrayLike]]
# The same once it is checked. A NumPy array stays one, so that it stays concrete under `jit`.
CheckedArray: TypeAlias = jax.Array | np.ndarray
# Arrays in any nesting of containers, which Python's types cannot express.
PyTree: TypeAlias = Any

LayerFunction: TypeAlias = Callable[..., tuple[jax.Array, PyTree]]  # `lstm`, `gru` or `rnn`
ActivationFn: TypeAlias = Callable[[jax.Array], jax.Array]
Implementation: TypeAlias = Literal["native", "xla"] | None
Merge: TypeAlias = Literal["concat", "sum"]
