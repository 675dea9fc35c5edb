import emulated_rows
import jax
import pytest

from jaxrnn._fuse import choice


@pytest.fixture(autouse=True)
def row_kernels(request, monkeypatch):
    if "h100" not in request.fixturenames:  # these loops are too small to gain
        monkeypatch.setattr(choice, "is_faster", lambda *_: True)
    with emulated_rows.row_kernels(), jax.default_matmul_precision("highest"):
        yield
