"""Functions of complex numbers, from their parts. `expansions` says how such functions are used."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

_SATURATED = 20  # the real part from which tanh is ±1 in float64


def _times_i(z: Array) -> Array:
    return lax.complex(-z.imag, z.real)


def _sinh(z: Array) -> Array:
    return lax.complex(jnp.sinh(z.real) * jnp.cos(z.imag), jnp.cosh(z.real) * jnp.sin(z.imag))


def _cosh(z: Array) -> Array:
    return lax.complex(jnp.cosh(z.real) * jnp.cos(z.imag), jnp.sinh(z.real) * jnp.sin(z.imag))


def _tanh(z: Array) -> Array:
    """Kahan's formula, in which nothing cancels."""
    tan, sinh = jnp.tan(z.imag), jnp.sinh(jnp.clip(z.real, -_SATURATED, _SATURATED))
    scaled = (1 + tan * tan) * sinh
    divisor = 1 + scaled * sinh
    return lax.complex(scaled * jnp.sqrt(1 + sinh * sinh) / divisor, tan / divisor)


def _sqrt(z: Array) -> Array:
    larger = jnp.sqrt(abs(z.real) / 2 + abs(z) / 2)
    smaller = jnp.where(larger == 0, 0, abs(z.imag) / (2 * larger))
    re, im = jnp.where(z.real >= 0, larger, smaller), jnp.where(z.real >= 0, smaller, larger)
    return lax.complex(re, jnp.copysign(im, z.imag))


def _expm1(z: Array) -> Array:
    re = jnp.expm1(z.real) * jnp.cos(z.imag) - 2 * jnp.sin(z.imag / 2) ** 2
    return jnp.where(abs(z) < 1, lax.complex(re, jnp.exp(z).imag), jnp.exp(z) - 1)


def _log1p(z: Array) -> Array:
    far, re = jnp.log(1 + z), jnp.log1p(z.real * (2 + z.real) + z.imag * z.imag) / 2
    return jnp.where(abs(z) < 0.5, lax.complex(re, far.imag), far)


def _logistic(z: Array) -> Array:
    small = jnp.exp(jnp.where(z.real < 0, z, -z))
    return jnp.where(z.real < 0, small, 1) / (1 + small)


def _pow(z: Array, exponent: Array) -> Array:
    exponent = exponent.astype(z.dtype)
    power = jnp.where((z == 0) & (exponent.real > 0), 0, jnp.exp(exponent * jnp.log(z)))
    return jnp.where(exponent == 0, 1, power)


def _sign(z: Array) -> Array:
    return jnp.where(z == 0, 0, lax.complex(z.real / abs(z), z.imag / abs(z)))


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "cos": lambda z: _cosh(_times_i(z)),
    "cosh": _cosh,
    "expm1": _expm1,
    "log1p": _log1p,
    "logistic": _logistic,
    "pow": _pow,
    "rsqrt": lambda z: 1 / _sqrt(z),
    "sign": _sign,
    "sin": lambda z: -_times_i(_sinh(_times_i(z))),
    "sinh": _sinh,
    "sqrt": _sqrt,
    "tan": lambda z: -_times_i(_tanh(_times_i(z))),
    "tanh": _tanh,
}
