import jax
import pytest


@pytest.fixture(autouse=True)
def exact():
    """The other frameworks compute in true float32."""
    with jax.default_matmul_precision("highest"):
        yield
