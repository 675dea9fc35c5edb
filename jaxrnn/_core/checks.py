"""Checks of single arguments. `name` is the public function, with which each message starts."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrnn._core.types import CheckedArray

FLOAT_TYPES = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
_FLOAT_NAMES = "float32, bfloat16, float16 or float64"
_STATIC = "Under jit, close over it or list it in static_argnames."


def describe(value: object) -> str:
    """What came, briefly."""
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic):
        kind = "a traced array" if isinstance(value, jax.core.Tracer) else "an array"
        return f"{kind} of shape {tuple(value.shape)} and dtype {value.dtype}"
    for container in (tuple, list, dict):
        if isinstance(value, container):
            return f"a {container.__name__} of length {len(value)}"
    if value is None or isinstance(value, str | numbers.Number | np.generic):
        return repr(value)
    return f"of type {type(value).__name__}"


def _wrong_static(name: str, argument: str, value: object, needed: str) -> TypeError:
    hint = f" {_STATIC}" if isinstance(value, jax.core.Tracer) else ""
    return TypeError(f"{name}: {argument} is {describe(value)}, but must be {needed}.{hint}")


def flags(name: str, **values: object) -> None:
    for argument, value in values.items():
        if not isinstance(value, bool | np.bool_):
            raise _wrong_static(name, argument, value, "True or False")


def choice(name: str, argument: str, value: object, options: Sequence[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in options:
        listed = ", ".join(map(repr, options[:-1]))
        raise ValueError(
            f"{name}: {argument} is {describe(value)}, but must be {listed} or {options[-1]!r}."
        )


def implementation(name: str, value: object) -> None:
    choice(name, "implementation", value, (None, "native", "xla"))


def count(name: str, argument: str, value: Any, *, least: int) -> None:
    if jax.export.is_symbolic_dim(value):
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise _wrong_static(name, argument, value, "an integer")
    if int(value) < least:
        raise ValueError(f"{name}: {argument} is {value}, but must be at least {least}.")


def chunk_size(name: str, value: int | None) -> int | None:
    if value is None:
        return None
    count(name, "chunk_size", value, least=1)
    return int(value)


def number(name: str, argument: str, value: Any) -> float:
    concrete = isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer)
    if concrete and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _wrong_static(name, argument, value, "a static number")
    return float(value)


def key(name: str, value: Any) -> jax.Array:
    if isinstance(value, np.ndarray):
        value = array(name, "key", value)
    dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", ())
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not typed and not (dtype == np.uint32 and len(shape) == 1):
        raise TypeError(
            f"{name}: key is {describe(value)}, but must be one key, such as jax.random.key(0)."
        )
    return value


def float_type(name: str, value: DTypeLike) -> np.dtype:
    """The `dtype` argument, as a dtype."""
    try:
        dtype = jax.dtypes.canonicalize_dtype(float) if value is float else jnp.dtype(value)
        dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    except TypeError:
        dtype = None
    if value is None or dtype is None or dtype not in FLOAT_TYPES:
        came = describe(value) if value is None or dtype is None else dtype
        raise TypeError(f"{name}: dtype is {came}, but must be {_FLOAT_NAMES}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"{name}: dtype is float64, but JAX has 64-bit types turned off. "
            'Call jax.config.update("jax_enable_x64", True) first.'
        )
    return dtype


def array(name: str, argument: str, value: object) -> CheckedArray:
    """A JAX or NumPy array. Nothing concrete is moved, narrowed or turned into a tracer."""
    if not isinstance(value, jax.Array | np.ndarray):
        value = _converted(name, argument, value)
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value


def _converted(name: str, argument: str, value: object) -> CheckedArray:
    refusal = f"{name}: {argument} is {describe(value)}, but must be an array"
    leaves = jax.tree.leaves(value)
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    try:
        result = (
            jnp.asarray(value) if traced or hasattr(value, "__jax_array__") else np.asarray(value)
        )
    except (TypeError, ValueError, RuntimeError) as error:
        if any(getattr(leaf, "requires_grad", False) for leaf in leaves):
            raise TypeError(
                f"{name}: {argument} is a PyTorch tensor that requires a gradient, but JAX cannot "
                "pass one back to PyTorch. Detach it: tensor.detach().cpu().numpy()."
            ) from None
        raise TypeError(f"{refusal} that NumPy can read: {error}") from None
    if result.dtype.kind in "OSU":
        raise TypeError(f"{refusal}.")
    return result


def floats(
    name: str, argument: str, value: object, hint: str = "Cast it with astype."
) -> CheckedArray:
    value = array(name, argument, value)
    if value.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"{name}: {argument} has dtype {value.dtype}, but must be {_FLOAT_NAMES}. {hint}"
        )
    return value


def known_values(value: CheckedArray) -> np.ndarray:
    """Those elements of an array that this process can see now: none, if it is traced."""
    if isinstance(value, jax.core.Tracer):
        return np.zeros(0, value.dtype)
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return np.concatenate([np.ravel(shard.data) for shard in value.addressable_shards])
    return np.asarray(value).ravel()


def precision(name: str, value: jax.lax.PrecisionLike) -> jax.lax.PrecisionLike:
    """`precision` as `lax.dot` resolves it here, under `jax.default_matmul_precision`."""
    matrix = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    try:
        jaxpr = jax.make_jaxpr(lambda a: jax.lax.dot(a, a, precision=value))(matrix)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name}: precision is {describe(value)}, but must be one that jnp.dot takes, "
            'such as None, "default" or "highest".'
        ) from error
    resolved = next(e.params["precision"] for e in jaxpr.eqns if "precision" in e.params)
    return jax.lax.Precision.DEFAULT if resolved is None else resolved
