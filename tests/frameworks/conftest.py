import jax
import pytest


@pytest.fixture(autouse=True)
def small_exact_programs():
    """The other frameworks compute in true float32, and compiling is most of these tests' time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    with jax.default_matmul_precision("highest"):
        yield
    jax.config.update("jax_disable_most_optimizations", before)
