"""The product that gives float32 weights their gradient, in a layer that computes in float16.

Its operands are float32 arrays that hold float16 numbers. On CUDA they are multiplied as float16,
at twice the rate of TF32, into a float32 result. XLA cancels the casts there and back.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn._core.explain import DESCRIBERS
from jaxrnn._core.primitive import Arrays, Plan
from jaxrnn._dense.matmul import Letters, Matmul, Settings

PRECISION = lax.Precision.HIGH  # TF32 holds every float16 exactly


def matmul(spec: str, a: Array, b: Array) -> Array:
    result: Array = _matmul.multiply(Settings(Letters.parse(spec), PRECISION), a, b)
    return result


class _WideMatmul(Matmul):
    def plan(self, settings: Settings, platform: str, /, *operands: Any) -> Plan:
        return Plan("float16" if platform == "cuda" else None, "")

    def kernel(self, settings: Settings, platform: str, /, *operands: Any) -> Arrays:
        a, b = (operand.astype(jnp.float16) for operand in operands)
        options = {"precision": lax.Precision.DEFAULT, "preferred_element_type": jnp.float32}
        return [settings.letters.einsum(a, b, **options)]


_matmul = _WideMatmul("wide_matmul")
del DESCRIBERS[_matmul.primitive]  # XLA runs it either way
