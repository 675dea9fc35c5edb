"""What the kernels of native/gpu/to_half compute, in JAX, so that a CPU can take their place.

tests/native/gpu/check_to_half.cc holds the kernels themselves to the same bound.
"""

import jax
import jax.numpy as jnp

from jaxrnn._dense.cuda_matmul import padded_length
from jaxrnn._dense.to_half import Halves

NO_EXPONENT, FAINT_BINADES, LEAST_HALF = -4096, 8, 2.0**-24


def _exponents(array):
    return jnp.where(jnp.isfinite(array) & (array != 0), jnp.frexp(array)[1] - 1, 4 * NO_EXPONENT)


def _converted(array, shifts, axis):
    """The array times 2 to `shifts`, with an exponent for each line along that axis."""
    largest = (_exponents(array) + shifts).max(axis, keepdims=True)
    own = jnp.where(largest > NO_EXPONENT // 2, largest - 14, NO_EXPONENT)
    shifts = jnp.clip(shifts - jnp.where(own > NO_EXPONENT, own, 0), -252, 252)
    scaled = (
        array * jnp.ldexp(jnp.float32(1), shifts // 2) * jnp.ldexp(jnp.float32(1), -(-shifts // 2))
    )
    scaled = jnp.where(jnp.abs(scaled) < LEAST_HALF, jnp.sign(array) * LEAST_HALF, scaled)
    return scaled.astype(jnp.float16), own.squeeze(axis)


def _padded(values, axis):
    zeros = padded_length(values.shape[axis], 2) - values.shape[axis]
    return jnp.pad(values, [(0, zeros * (i == axis)) for i in range(values.ndim)])


def _is_blurred(array, values):
    return (array != 0) & (jnp.abs(values) < 2.0**-14)


def weights(w, of_gates=None):
    values, own = _converted(w, 0 if of_gates is None else of_gates[:, None], 2)
    magnitudes = jnp.nan_to_num(jnp.abs(values.astype(jnp.float32)))
    return Halves(_padded(values, 1), own), jnp.where(_is_blurred(w, values), -1, magnitudes).min(2)


def inputs(x, of_weights, floors):
    (values, own), floors = _converted(x, of_weights[:, None], 2), floors[:, None]
    blurred = (_is_blurred(x, values) | ((x != 0) & (floors < 0))).any(2)
    large = (jnp.abs(values.astype(jnp.float32)) * floors >= 2 * x.shape[2]).any(2)
    done = (large | ~blurred) & (jnp.abs(own) < 125)
    pending = Halves(_padded(values, 2), jnp.where(done, NO_EXPONENT, own))
    return pending, jnp.where(done, jnp.ldexp(jnp.float32(1), own), 1)


def gradient(d):
    largest = _exponents(d).max(1)
    of_columns = jnp.clip(largest - largest.max(1, keepdims=True) + FAINT_BINADES, -126, 0)
    halves = Halves(*_converted(d, -of_columns[:, None], 2))
    return halves, jnp.where(largest > NO_EXPONENT, of_columns, NO_EXPONENT)


def columns(x, of_rows):
    shifts = of_rows[..., None, None]
    values, own = _converted(x, shifts, 1)
    return Halves(_padded(values, 3), own), (_exponents(x) + shifts > NO_EXPONENT // 2).sum(1)


def finish(m, product, a, b, of_rows, of_columns, terms, *, note=None):
    """It has no sample of terms to clear an element. `note` gets the share that are doubtful."""

    def lines(array, count, across):
        if across:
            return array.reshape(m.sets, m.depth, m.directions, count).transpose(0, 2, 3, 1)
        return array.reshape(m.sets, count, m.directions, m.depth).transpose(0, 2, 1, 3)

    a, b = lines(a, m.rows, m.transposed_a), lines(b, m.columns, not m.transposed_b)
    product, exponents = product[..., : m.rows, : m.columns], of_rows.reshape(*m[:3], 1)
    if of_columns is not None:
        exponents += of_columns.reshape(*m[:2], 1, m.columns)
    known = exponents > NO_EXPONENT // 2
    least = 2 * jnp.float32(m.depth if terms is None else terms.reshape(*m[:3], 1))
    doubtful = known & (jnp.abs(product) < least)
    if note:
        jax.debug.callback(note, doubtful.mean())
    again = jnp.einsum("sdrk,sdck->sdrc", a, b, precision="highest")
    scaled = jnp.ldexp(product, jnp.broadcast_to(jnp.where(known, exponents, 0), product.shape))
    return jnp.where(doubtful, again, scaled)
