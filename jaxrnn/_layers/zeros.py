"""`zero_state`."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxrnn._core import checks
from jaxrnn._core.types import PyTree
from jaxrnn._dense.cell import accumulator
from jaxrnn._layers import arguments, holders
from jaxrnn._layers.params import LSTMState


def zero_state(
    params: PyTree,
    batch_size: int | None = None,
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> PyTree:
    """The zeros that a layer starts from by default, for instance to seed a `lax.scan`.

    Args:
      params: The parameters of an LSTM, a GRU or an RNN; or a `Layer`, an NNX stack or a stack's
        parameter tree. A `Layer`'s learned state is its `.state`, and plays no part here.
      batch_size: B, or None for an x with no batch.
      out_sharding: As in `jnp.zeros`. In an Explicit mesh, `P(None, batch_axis)` gives the type
        that a layer returns.

    Returns:
      Zeros `[L*D, B, P]` in float32 (float64 for float64 parameters, or for that `dtype` option);
      for an LSTM, an `LSTMState`.
    """
    params, chosen = holders.read("zero_state", params)
    stack = arguments.read_params("zero_state", params)
    if batch_size is not None:
        checks.count("zero_state", "batch_size", batch_size, least=0)
    widest = max((a.dtype for a in jax.tree.leaves(stack.params)), key=lambda t: t.itemsize)
    dtype = accumulator(jax.dtypes.canonicalize_dtype(widest if chosen is None else chosen))
    shapes = arguments.state_shapes(stack, () if batch_size is None else (batch_size,))
    parts = [jnp.zeros(shape, dtype, out_sharding=out_sharding) for shape in shapes.values()]
    return LSTMState(*parts) if stack.layer == "lstm" else parts[0]
