import jax
import numpy as np
from helpers import assert_close


def assert_agree(actual, expected, bound=1e-5):
    """The same tree, since carries and states are part of each convention, with close leaves."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_close(actual, expected, bound)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)
