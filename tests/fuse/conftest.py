import jax
import pytest


@pytest.fixture(autouse=True)
def quickly_compiled():
    """Compiling is most of these tests' time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)
