"""The functions that steps need beside JAX's own.

JAX's derivatives of sigmoid and tanh subtract from 1, and so lose their digits where a gate
saturates. Those here keep them. The reductions run over a row's units, which are the last axis,
and give each unit the result.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxrnn._core.primitive import like_operand


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    return lax.logistic(x)


@jax.custom_jvp
def tanh(x: Array) -> Array:
    return lax.tanh(x)


def _sigmoid_derivative(x: Array) -> Array:
    return sigmoid(x) * sigmoid(-x)


sigmoid.defjvps(lambda dx, _, x: dx * _sigmoid_derivative(x))
tanh.defjvps(lambda dx, _, x: dx * (4 * _sigmoid_derivative(x + x)))  # `Simplifier` knows it


def _reduction(name: str, reduce: Callable[..., Array], units: int | None = None) -> Primitive:
    """It reads only the first so many `units`, if that is given."""

    def over_units(x: Array) -> Array:
        return jnp.broadcast_to(reduce(x[..., :units], -1, keepdims=True), x.shape)

    def batched(operands: Sequence[Array], axes: Sequence[int]) -> tuple[Array, int]:
        return primitive.bind(jnp.moveaxis(operands[0], axes[0], 0)), 0

    primitive = like_operand(name, over_units)
    batching.primitive_batchers[primitive] = batched
    return primitive


FEW_UNITS = 32  # as in native/program/sizes.h
_sum, _largest = _reduction("unit_sum", jnp.sum), _reduction("largest", jnp.max)
_largest_of_few = _reduction("largest_of_few", jnp.max, FEW_UNITS)
REDUCTIONS = _sum, _largest, _largest_of_few
ad.deflinear2(_sum, lambda cotangent, _: [_sum.bind(cotangent)])


def unit_sum(*parts: Array) -> Array:
    return _sum.bind(functools.reduce(lax.add, parts))


def largest_of_few(x: Array) -> Array:
    """The largest, where the first `FEW_UNITS` hold it and alone use it. It has no gradient."""
    return _largest_of_few.bind(lax.stop_gradient(x))


@jax.custom_jvp
def unit_max(*parts: Array) -> Array:
    return _largest.bind(functools.reduce(lax.max, parts))


@unit_max.defjvp
def _ties_share(parts: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    """As for `jnp.max`, equal maxima each get an equal part of the gradient."""
    largest = unit_max(*parts)
    ties = [(part == largest).astype(part.dtype) for part in parts]
    return largest, unit_sum(*map(lax.mul, tangents, ties)) / unit_sum(*ties)


# A number that a row's units share has a copy in each, and its cotangent is the sum of theirs.
# `gather_gradient(f(share_gradient(x, H)))` is `f(x)`, but gives the gradient of f that whole sum.


@jax.custom_jvp
def gather_gradient(x: Array) -> Array:
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def share_gradient(x: Array, units: int) -> Array:
    return x


gather_gradient.defjvps(lambda dx, *_: unit_sum(dx))
share_gradient.defjvp(lambda units, x, dx: (x[0], dx[0] / units))
