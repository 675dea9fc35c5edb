import pytest

from jaxrnn._runtime import native, toolchain


@pytest.fixture(scope="session")
def nvrtc():
    """The path of the NVRTC that jaxrnn finds."""
    try:
        return native.modules["cuda"].compiler(toolchain.current("cuda")).split(" at ", 1)[1]
    except RuntimeError:
        pytest.skip("needs NVRTC: pip install nvidia-cuda-nvrtc")
