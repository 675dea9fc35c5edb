"""What the kernels of native/gpu/to_half compute, in JAX, so that a CPU can take their place.

tests/native/gpu/check_to_half.cc holds the kernels themselves to the same bound.
"""

import jax
import jax.numpy as jnp

from jaxrnn._dense import to_half
from jaxrnn._dense.to_half import NO_EXPONENT, Halves


def _rows(array, shifts):
    halves, _ = to_half.columns(array.swapaxes(1, 2), shifts)
    return Halves(halves.values.swapaxes(1, 2), halves.exponents)


def _is_blurred(array, halves):
    return (array != 0) & (jnp.abs(halves.values) < 2.0**-14)


def convert_rows(array, exponents, floors):
    plain = _rows(array, jnp.zeros(array.shape[::2], jnp.int32))
    if exponents is None:
        magnitudes = jnp.nan_to_num(jnp.abs(plain.values.astype(jnp.float32)))
        return plain, None, jnp.where(_is_blurred(array, plain), -1, magnitudes).min(2)
    shifted = _rows(array, exponents)
    if floors is None:
        return plain, shifted, None
    floors, own = floors[:, None], shifted.exponents
    blurred = (_is_blurred(array, shifted) | ((array != 0) & (floors < 0))).any(2)
    large = (jnp.abs(shifted.values.astype(jnp.float32)) * floors >= 2 * array.shape[2]).any(2)
    done = (large | ~blurred) & (jnp.abs(own) < 125)
    pending = Halves(shifted.values, jnp.where(done, NO_EXPONENT, own))
    return pending, None, jnp.where(done, jnp.ldexp(jnp.float32(1), own), 1)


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
