"""What `LSTM`, `GRU` and `SimpleRNN` share between NNX and Linen: their options, and their work.

A module of either API is a dataclass that inherits its fields from one of the classes here.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.nn import initializers
from jax.typing import DTypeLike

import jaxrnn
from jaxrnn._core.types import ActivationFn, Implementation, LayerFunction, Merge, PyTree
from jaxrnn._layers.holders import DIRECTIONS, from_tree
from jaxrnn._layers.params import Params, Weights

T = TypeVar("T")
Tree = dict[str, dict[str, dict[str, T]]]
Initializer = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]  # (key, shape, dtype)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class StackOptions:
    """The options of every stack. A pickle that lacks a newer one finds its default here."""

    bidirectional: bool = False
    merge: Merge = "concat"
    bias: bool = True
    time_major: bool = False
    reverse: bool = False
    return_all_states: bool = False
    chunk_size: int | None = None
    dropout: float = 0.0
    rng_collection: str = "dropout"
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    implementation: Implementation = None

    # The cell's `init_*` and its layer, which each take the options that they have a keyword for.
    _functions: ClassVar[tuple[Callable[..., Params], LayerFunction]]


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class LSTMOptions(StackOptions):
    proj_size: int | None = None
    peephole: bool = False
    cell_clip: float | None = None
    activation: ActivationFn | tuple[ActivationFn, ActivationFn] | None = None
    gate_activation: ActivationFn | tuple[ActivationFn, ActivationFn, ActivationFn] | None = None

    _functions = jaxrnn.init_lstm, jaxrnn.lstm


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class GRUOptions(StackOptions):
    reset_after: bool = True
    activation: ActivationFn | None = None
    gate_activation: ActivationFn | None = None

    _functions = jaxrnn.init_gru, jaxrnn.gru


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class SimpleRNNOptions(StackOptions):
    activation: Literal["tanh", "relu"] | ActivationFn = "tanh"

    _functions = jaxrnn.init_rnn, jaxrnn.rnn


class Slot(NamedTuple):
    """How to make one parameter."""

    init: Initializer
    shape: tuple[int, ...]


def orthogonal(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """`initializers.orthogonal()` for every float type: there is no 16-bit QR."""
    wide = jnp.promote_types(dtype, jnp.float32)
    return initializers.orthogonal()(key, shape, wide).astype(dtype)


lecun_normal = initializers.lecun_normal()
zeros = initializers.zeros


def shapes(module: StackOptions, sizes: tuple[int, int, int]) -> Params:
    """The shapes of the module's parameters, for the sizes of `init_lstm`."""
    make = module._functions[0]
    options = _options_for(make, module, but="dtype")
    return jax.eval_shape(lambda: make(jax.random.key(0), *sizes, **options))


def slots(shapes: Params, kernel: Initializer, recurrent: Initializer, bias: Initializer) -> Tree:
    """The stored tree, with a `Slot` for each parameter."""
    inits = dict(zip(Weights._fields, (kernel, recurrent, bias, bias, zeros, kernel), strict=True))
    return as_tree(shapes, lambda field, array: Slot(inits[field], array.shape))


def as_tree(params: Params, leaf: Callable[[str, jax.Array], T]) -> Tree[T]:
    """The stored tree, `layer_{l}/{forward,backward}/{field}`, of `leaf(field, array)`."""
    return {
        f"layer_{index}": {
            direction: {f: leaf(f, a) for f, a in weights._asdict().items() if a is not None}
            for direction, weights in zip(DIRECTIONS, layer, strict=False)
        }
        for index, layer in enumerate(params)
    }


def apply(
    module: StackOptions, stored: Mapping[str, PyTree], key: jax.Array | None, **arrays: PyTree
) -> tuple[jax.Array, PyTree]:
    """Runs the stack on the `stored` tree and the call's `arrays`. No `key` means no dropout."""
    dropout = {} if key is None else {"dropout": module.dropout, "key": key}
    params = from_tree(type(module).__name__, stored)
    return module._functions[1](params, **arrays, **call_options(module), **dropout)


def call_options(module: StackOptions) -> dict[str, object]:
    """Without `dropout`, which depends on `deterministic`."""
    return _options_for(module._functions[1], module, but="dropout")


def _options_for(
    function: Callable[..., object], module: StackOptions, but: str
) -> dict[str, object]:
    ours = next(c for c in type(module).__mro__ if c.__module__ == __name__)  # not a user's fields
    names = [field.name for field in dataclasses.fields(ours) if field.name != but]
    taken = function.__kwdefaults__ or {}
    return {name: getattr(module, name) for name in names if name in taken}
