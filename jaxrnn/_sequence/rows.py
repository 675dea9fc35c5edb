"""The arrays whose rows are moved: reading them, gathering from them and filling the gaps.

`name` is the public function, with which each message starts.
"""

import functools
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxrnn._core import checks
from jaxrnn._core.types import PyTree
from jaxrnn._sequence import counts


def _is_key(dtype: np.dtype) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def _is_numbers(value: object) -> bool:
    """Whether this is a nested list of scalars, going by its first."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, list):
        return True
    return isinstance(value, numbers.Number) or getattr(value, "shape", None) == ()


def read_tree(
    name: str, argument: str, value: PyTree, form: str, least: int
) -> tuple[dict[str, jax.Array], jax.tree_util.PyTreeDef]:
    """Each array of a tree, by the name that errors give it, and the tree's structure."""
    leaves, structure = jax.tree.flatten_with_path(value, is_leaf=_is_numbers)
    if not leaves or hasattr(value, "__jax_array__"):
        leaves, structure = [((), value)], jax.tree.structure(0)
    arrays = {}
    for keys, leaf in leaves:
        path = argument + jax.tree_util.keystr(keys)
        array = arrays[path] = jnp.asarray(checks.array(name, path, leaf))
        if array.ndim < least:
            raise ValueError(f"{name}: {path} has shape {array.shape}, but must be {form}.")
    return arrays, structure


def leading_shape(name: str, arrays: dict[str, jax.Array], axes: int) -> tuple[int, ...]:
    """The first axes, which all the arrays must share."""
    (first, like), *others = arrays.items()
    for path, array in others:
        if array.shape[:axes] != like.shape[:axes]:
            raise ValueError(
                f"{name}: {path} has shape {array.shape}, but must start with "
                f"{like.shape[:axes]}, as {first} does. Give it a call of its own."
            )
    return like.shape[:axes]


def read_fill(name: str, value: ArrayLike, dtype: np.dtype) -> jax.Array | None:
    """A scalar for that dtype, or None for bits that are all zero."""
    if isinstance(value, numbers.Integral) and value == 0:
        return None
    value = checks.array(name, "fill_value", value)
    if value.ndim or ((_is_key(dtype) or _is_key(value.dtype)) and value.dtype != dtype):
        raise TypeError(
            f"{name}: fill_value is {checks.describe(value)}, but must be a scalar for the "
            f"dtype {dtype}."
        )
    if isinstance(value, np.ndarray):
        exact = not jnp.issubdtype(dtype, jnp.inexact)
        imaginary = bool(np.imag(value)) and not jnp.issubdtype(dtype, jnp.complexfloating)
        with np.errstate(invalid="ignore", over="ignore"):
            cast = (value if np.dtype(dtype).kind == "c" else np.real(value)).astype(dtype)
        if imaginary or (exact and cast.item() != value.item()):
            raise ValueError(
                f"{name}: fill_value is {value}, which {dtype} cannot hold. "
                "Choose another, or cast the array."
            )
        return jnp.asarray(cast) if any(cast.tobytes()) else None
    return value


def filled(valid: jax.Array, out: jax.Array, fill: jax.Array) -> jax.Array:
    """`out` where `valid`, and the scalar `fill` elsewhere."""
    if jnp.issubdtype(out.dtype, jnp.floating) and out.dtype.itemsize < 4:
        # Its gradient is a sum, which 16 bits cannot hold.
        fill = jnp.full_like(out, fill, jnp.float32)
    return jnp.where(valid, out, fill if _is_key(out.dtype) else fill.astype(out.dtype))


def on_data(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`function(x)`; for PRNG keys, by way of their bits, which add axes at the end."""
    if not _is_key(x.dtype):
        return function(x)
    return jax.random.wrap_key_data(function(jax.random.key_data(x)), impl=jax.random.key_impl(x))


def take(
    name: str, x: jax.Array, indices: tuple[jax.Array, ...], valid: jax.Array, fill_value: ArrayLike
) -> jax.Array:
    """`x[indices]` where `valid`, and `fill_value` elsewhere."""
    fill = read_fill(name, fill_value, x.dtype)
    out = on_data(functools.partial(_gather, indices, valid), x)
    if fill is None:
        return out
    return filled(jnp.expand_dims(valid, range(valid.ndim, out.ndim)), out, fill)


def _gather(indices: tuple[jax.Array, ...], valid: jax.Array, x: jax.Array) -> jax.Array:
    leading = len(indices)
    x = counts.whole(x, *range(leading))
    if any(size == 0 for size in x.shape[:leading]):  # JAX gathers nothing from an empty axis
        x = jnp.pad(x, [(0, int(axis < leading)) for axis in range(x.ndim)])
    sharding = jax.typeof(x).sharding
    spec = PartitionSpec(*(None,) * valid.ndim, *tuple(sharding.spec)[leading:])
    # Indices out of range read zeros and drop their gradient, so no two updates meet.
    indices = (jnp.where(valid, indices[0], x.shape[0]), *indices[1:])
    return x.at[indices].get(
        mode="fill",
        fill_value=0,
        out_sharding=NamedSharding(sharding.mesh, spec) if sharding.mesh.explicit_axes else None,
    )
