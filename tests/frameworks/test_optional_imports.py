"""jaxrnn needs no other framework."""

import subprocess
import sys

SCRIPT = """
import sys

for name in ("flax", "torch", "keras", "onnx", "paddle"):
    sys.modules[name] = None  # Importing it now fails as if it were not installed.

import numpy as np
import jaxrnn

ones = np.ones((2, 2), np.float32)
layer = jaxrnn.convert.from_torch({"weight_ih_l0": ones, "weight_hh_l0": ones})
print(type(jaxrnn.convert.to_torch(layer)["weight_hh_l0"]).__name__)
print(jaxrnn.compat.get_num_params_in_lstm(1, 1, 1, False), hasattr(jaxrnn, "haiku"))
print(jaxrnn.zero_state(jaxrnn.convert.to_flax(layer)).shape)
for use in (
    lambda: jaxrnn.nnx,
    lambda: jaxrnn.linen,
    lambda: jaxrnn.convert.from_onnx("a"),
    lambda: jaxrnn.convert.to_onnx(layer),
):
    try:
        use()
    except ImportError as error:
        print(error)
"""


def test_without_any_framework():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        "ndarray",
        "16 False",
        "(1, 2)",
        "jaxrnn.nnx needs flax, which is not installed: pip install flax",
        "jaxrnn.linen needs flax, which is not installed: pip install flax",
        "from_onnx needs onnx, which is not installed: pip install onnx",
        "to_onnx needs onnx, which is not installed: pip install onnx",
    ], result.stderr
