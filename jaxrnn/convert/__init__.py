"""Trained recurrent layers from PyTorch, Paddle, Keras and ONNX, as `jaxrnn.Layer`s.

Inputs are batch first, whatever the source used. What cannot be reproduced exactly is
refused by name. Importing this module imports none of those frameworks, and nothing
here unpickles a file.
"""

from jaxrnn.convert._keras import from_keras
from jaxrnn.convert._onnx import from_onnx
from jaxrnn.convert._paddle import from_paddle
from jaxrnn.convert._torch import from_torch, to_torch

__all__ = ["from_keras", "from_onnx", "from_paddle", "from_torch", "to_torch"]
