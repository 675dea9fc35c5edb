"""The numeric types that are timed, and when two results count as the same."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Numerics(NamedTuple):
    dtype: str
    precision: str | None
    # On ‖result − reference‖ / ‖reference‖, where the reference is true float32. It is twice the
    # promised accuracy, since here the rounding of the inputs counts too.
    tolerance: float


NUMERICS = {
    "bfloat16": Numerics("bfloat16", None, 2e-2),
    "float16": Numerics("float16", None, 3e-3),
    "float32": Numerics("float32", None, 2e-3),
    "highest": Numerics("float32", "highest", 2e-5),
}

# A peer need only compute the same function; some sum their gradients over time in 16 bits.
PEER_SLACK = 10


def worst_error(results: Any, reference: Any) -> jax.Array:
    """The largest relative error among the leaves of two trees; infinite if any is NaN."""

    def error(result: jax.Array, expected: jax.Array) -> jax.Array:
        size = jnp.maximum(jnp.sum(expected**2), jnp.finfo(expected.dtype).tiny)
        return jnp.sqrt(jnp.sum((result - expected) ** 2) / size)

    errors = jnp.stack(jax.tree.leaves(jax.tree.map(error, results, reference)))
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()


def verdict(error: float, tolerance: float) -> dict[str, Any]:
    if error <= tolerance:
        return {"status": "ok", "error": error}
    note = f"relative error {error:.1e}, where {tolerance:.0e} is allowed"
    return {"status": "disagrees", "error": min(error, 1e30), "note": note}  # JSON has no infinity


def failure(error: Exception) -> dict[str, Any]:
    return {"status": "failed", "note": f"{type(error).__name__}: {error}"[:1000]}
