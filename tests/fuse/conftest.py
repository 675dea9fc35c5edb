import jax
import pytest


@pytest.fixture(autouse=True)
def exact_and_quickly_compiled():
    """A GPU's default rounding could cross a kink, and compiling is most of these tests' time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    with jax.default_matmul_precision("highest"):
        yield
    jax.config.update("jax_disable_most_optimizations", before)
