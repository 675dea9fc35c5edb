"""The parameter and state types, and how to make them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxrnn._core import checks
from jaxrnn._core.types import Merge


class Weights(NamedTuple):
    """The weights of one direction of one layer.

    For I inputs, H hidden units, P projected units (H without a projection) and G gates, in the
    order i, f, g, o (LSTM) or r, z, n (GRU):

    Attributes:
      input: `[I, G*H]`.
      recurrent: `[P, G*H]`.
      bias: `[G*H]`.
      recurrent_bias: `[G*H]`, added to the recurrent product.
      peephole: `[3, H]`, LSTM only. The gates i and f see the old c, and o sees the new one.
      projection: `[H, P]`, LSTM only.
    """

    input: Array
    recurrent: Array
    bias: Array | None = None
    recurrent_bias: Array | None = None
    peephole: Array | None = None
    projection: Array | None = None


class LSTMState(NamedTuple):
    """An LSTM's state: `h` is `[L*D, B, P]` and `c` is `[L*D, B, H]`, row `layer*D + direction`."""

    h: Array
    c: Array


# Exported programs store these names.
jax.export.register_namedtuple_serialization(Weights, serialized_name="jaxrnn.Weights")
jax.export.register_namedtuple_serialization(LSTMState, serialized_name="jaxrnn.LSTMState")

Params = tuple[tuple[Weights, ...], ...]  # layers, then directions
WeightsLike = Weights | Mapping[str, ArrayLike | None]
ParamsLike = WeightsLike | Sequence[Sequence[WeightsLike]]
_LayerSizes = tuple[int, int, int, int | None]  # input_size, hidden_size, num_layers and proj_size

GATES = {"lstm": 4, "gru": 3, "rnn": 1}


def shapes_of(gates: int, inputs: int, hidden: int, output: int) -> dict[str, tuple[int, ...]]:
    """The shape of each field of `Weights`."""
    width = gates * hidden
    shapes = (inputs, width), (output, width), (width,), (width,), (3, hidden), (hidden, output)
    return dict(zip(Weights._fields, shapes, strict=True))


def _init(
    layer: str, key: Array, sizes: _LayerSizes, merge: Merge, dtype: DTypeLike, **flags: bool
) -> Params:
    """The `flags` are "bidirectional", "bias" and, for an LSTM, "peephole"."""
    name, (input_size, hidden_size, num_layers, proj_size) = f"init_{layer}", sizes
    key = checks.key(name, key)
    checks.count(name, "input_size", input_size, least=1)
    checks.count(name, "hidden_size", hidden_size, least=1)
    checks.count(name, "num_layers", num_layers, least=1)
    if proj_size is not None:
        checks.count(name, "proj_size", proj_size, least=0)
    checks.flags(name, **flags)
    checks.choice(name, "merge", merge, ("concat", "sum"))
    dtype = checks.float_type(name, dtype)

    directions, bias = 2 if flags["bidirectional"] else 1, flags["bias"]
    output = proj_size or hidden_size
    bound = 1 / math.sqrt(hidden_size)
    # Uniform draws in 16 bits have too few distinct values, and lean to one side.
    drawn = jnp.float64 if dtype == jnp.float64 else jnp.float32

    def draw(index: int, inputs: int) -> Weights:
        shapes = shapes_of(GATES[layer], inputs, hidden_size, output).values()
        present = True, True, bias, bias and layer == "gru", flags.get("peephole"), proj_size
        keys = jax.random.split(jax.random.fold_in(key, index), len(shapes))
        return Weights._make(
            jax.random.uniform(k, shape, drawn, -bound, bound).astype(dtype) if has else None
            for k, shape, has in zip(keys, shapes, present, strict=True)
        )

    joined = output * directions if merge == "concat" else output
    return tuple(
        tuple(draw(2 * i + d, joined if i else input_size) for d in range(directions))
        for i in range(num_layers)
    )


def init_lstm(
    key: Array,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    *,
    bidirectional: bool = False,
    merge: Merge = "concat",
    bias: bool = True,
    dtype: DTypeLike = jnp.float32,
    proj_size: int | None = None,
    peephole: bool = False,
) -> Params:
    """Parameters for `lstm`, drawn uniformly from ±1/√hidden_size.

    Args:
      key: A PRNG key.
      input_size: The width of x.
      hidden_size: The width of c, and of h without a projection.
      num_layers: How many layers to stack.
      bidirectional: Whether each layer also has a backward direction.
      merge: "concat" or "sum", as the layers will be called; it sets the later layers' input width.
      bias: Whether there are biases.
      dtype: The parameters' type.
      proj_size: The width to project h to; None or 0 for no projection.
      peephole: Whether the gates i, f and o see c.

    Returns:
      A tuple of layers, each a tuple of one `Weights` per direction.
    """
    sizes = input_size, hidden_size, num_layers, proj_size
    flags = {"bidirectional": bidirectional, "bias": bias, "peephole": peephole}
    return _init("lstm", key, sizes, merge, dtype, **flags)


def init_gru(
    key: Array,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    *,
    bidirectional: bool = False,
    merge: Merge = "concat",
    bias: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> Params:
    """Parameters for `gru`, with a `recurrent_bias` beside `bias`. See `init_lstm`."""
    sizes = input_size, hidden_size, num_layers, None
    return _init("gru", key, sizes, merge, dtype, bidirectional=bidirectional, bias=bias)


def init_rnn(
    key: Array,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    *,
    bidirectional: bool = False,
    merge: Merge = "concat",
    bias: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> Params:
    """Parameters for `rnn`. See `init_lstm`."""
    sizes = input_size, hidden_size, num_layers, None
    return _init("rnn", key, sizes, merge, dtype, bidirectional=bidirectional, bias=bias)
