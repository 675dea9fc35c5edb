import jax
import pytest


@pytest.fixture(autouse=True)
def exact():
    """A GPU's default rounding could cross a kink."""
    with jax.default_matmul_precision("highest"):
        yield
