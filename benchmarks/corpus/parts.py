"""What the tables of loops are made of."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

Size = Literal["tiny", "real"]
Tree = Any  # of arrays
Problem = tuple[Callable[..., Tree], tuple[Tree, ...]]  # a function and its arguments
V = TypeVar("V")

_MOST_DRAWN = 1_000_003  # a larger array repeats these; a prime, so that its rows still differ


def pick(size: Size, tiny: V, real: V) -> V:
    return {"tiny": tiny, "real": real}[size]


class Draw:
    """Seeded random arrays, made on the host so that nothing has to be compiled for them.

    With `shapes_only` they are JAX's zeros, which take no memory inside `jax.eval_shape`.
    """

    def __init__(self, shapes_only: bool = False) -> None:
        self.shapes_only, self.rng = shapes_only, np.random.default_rng(0)
        self.dtype: DTypeLike = jnp.float32

    def _filled(self, shape: tuple[int, ...], numbers: Callable[[int], np.ndarray]) -> Tree:
        if self.shapes_only:
            return jnp.zeros(shape, self.dtype)
        return np.resize(numbers(min(math.prod(shape), _MOST_DRAWN)).astype(self.dtype), shape)

    def key(self) -> Array:
        return jax.random.key(self.rng.integers(2**31))

    def normal(self, *shape: int, scale: float = 1) -> Tree:
        return self._filled(shape, lambda count: self.rng.normal(0, scale, count))

    def weight(self, *shape: int) -> Tree:
        return self.normal(*shape, scale=shape[-2] ** -0.5)

    def uniform(self, *shape: int) -> Tree:
        return self._filled(shape, self.rng.random)

    def flags(self, *shape: int) -> Tree:
        return self.uniform(*shape) < 0.05

    def complex(self, *shape: int) -> Tree:
        return (self.normal(*shape) + 1j * self.normal(*shape)) * 0.5**0.5

    def pole(self, *shape: int) -> Tree:
        return (0.9 + 0.09 * self.uniform(*shape)) * jnp.exp(1j * self.normal(*shape))


Maker = Callable[[Size, Draw], Problem]


class Case(NamedTuple):
    """One loop. Training differentiates its float results with respect to its first argument."""

    make: Maker
    trains: bool = True
    in_axes: tuple[int | None, ...] | None = None  # of a `vmap` that goes outside `fuse`
    float64: bool = False


class Table(dict[str, Case]):
    """Cases by name. Its methods are decorators that add one."""

    def add(self, make: Maker) -> Maker:
        self[make.__name__] = Case(make)
        return make

    def forward_only(self, make: Maker) -> Maker:
        self[make.__name__] = Case(make, trains=False)
        return make


def lstm(z: Array, c: Array) -> tuple[Array, Array]:
    """An LSTM's next h and c, from its four gates side by side."""
    i, f, g, o = jnp.split(z, 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c
