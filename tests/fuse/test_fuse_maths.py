"""Every activation of `jax.nn` and the ordinary maths of `jnp`, with their derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused import check, check_left, looped, problem
from jax import lax
from jax.scipy import special

ACTIVATIONS = """
    celu elu gelu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid mish relu relu6
    selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus
"""
OF_ANY = """
    abs arcsinh arctan cbrt ceil cos cosh deg2rad exp exp2 expm1 fabs floor isfinite isinf isnan
    nan_to_num negative positive rad2deg real reciprocal rint round sign signbit sin sinc sinh
    square tanh trunc
"""
OF_A_FRACTION = "arccos arcsin arctanh log log10 log1p log2 sqrt tan"
OF_TWO = """
    arctan2 copysign divide equal float_power floor_divide fmax fmin fmod greater greater_equal
    heaviside hypot less less_equal logaddexp logaddexp2 logical_and logical_or logical_xor maximum
    minimum not_equal power remainder
"""


def fraction(z):
    return 0.5 + z / 8


FUNCTIONS = {
    **{name: getattr(jax.nn, name) for name in ACTIVATIONS.split()},
    **{name: getattr(jnp, name) for name in OF_ANY.split()},
    **{n: lambda z, n=n: getattr(jnp, n)(fraction(z)) for n in OF_A_FRACTION.split()},
    **{n: lambda z, n=n: getattr(jnp, n)(fraction(z), z / 3) for n in OF_TWO.split()},
    "arccosh": lambda z: jnp.arccosh(5 + z),
    "clamp": lambda z: lax.clamp(-1.0 + 0 * z, z, 1 + z / 8),
    "clip": lambda z: jnp.clip(z, -1, 1),
    "erf": special.erf,
    "erfc": special.erfc,
    "exact gelu": lambda z: jax.nn.gelu(z, approximate=False),
    "log1mexp": lambda z: jax.nn.log1mexp(2 * fraction(z)),
    "logit": lambda z: special.logit(fraction(z)),
    "piecewise": lambda z: jnp.piecewise(z, [z < 0, z > 1], [jnp.sin, jnp.cos, 0.5]),
    "polyval": lambda z: jnp.polyval(jnp.array([0.25, 0.5, 1.0]), z),
    "powers": lambda z: z**3 - z**-2 + 2**z,
    "select of cases": lambda z: jnp.select([z > 1, z > -1], [z * z, -z], 0.5),
    "round away": lax.round,
    "rsqrt": lambda z: lax.rsqrt(fraction(z)),
    "select": lambda z: lax.select_n((z > -1).astype(jnp.int32) + (z > 1), z, -z, z * z),
    "xlogy": lambda z: special.xlogy(z, fraction(z)),
}
if jax.__version_info__ < (0, 12):  # then it takes its argument's bits apart, and is left
    FUNCTIONS["ndtr"] = special.ndtr
NAMES = sorted(FUNCTIONS)
AT_ONCE = 8  # in one cell, to spare compiles


@pytest.mark.parametrize("first", range(0, len(NAMES), AT_ONCE), ids=NAMES[::AT_ONCE])
def test_values_and_slopes(first):
    names = NAMES[first : first + AT_ONCE]
    # Far from every kink and step, which the product cannot move them across.
    points = np.array([-3.4, -2.3, -1.2, -0.7, 0.35, 0.8, 1.3, 2.7], np.float32)

    def fn(r, h, x):
        def step(h, x):
            z = x + h @ r
            values = [FUNCTIONS[name](z).astype(h.dtype) for name in names]
            return jnp.tanh(sum(v / (k + 2) for k, v in enumerate(values)) / 16), values

        return lax.scan(step, h, x)

    _, r, h, _ = problem(rows=2)
    x = np.stack([np.stack([points, -points])] * 3)
    check(fn, r / 256, h, x)


def test_an_operation_that_no_kernel_has_is_named():
    fn = looped(lambda w, r, h, x: lax.lgamma(3 + jnp.tanh(h @ r + x @ w)))
    check_left(fn, *problem(), reason="`lgamma`")
