"""sigmoid and tanh, with slopes that keep their digits where JAX's own subtract from 1."""

import jax
from jax import Array, lax


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    return lax.logistic(x)


@jax.custom_jvp
def tanh(x: Array) -> Array:
    return lax.tanh(x)


def _sigmoid_slope(x: Array) -> Array:
    return sigmoid(x) * sigmoid(-x)


sigmoid.defjvps(lambda dx, _, x: dx * _sigmoid_slope(x))
tanh.defjvps(lambda dx, _, x: dx * (4 * _sigmoid_slope(x + x)))  # `Graph` knows this form
