"""Trained recurrent layers from Flax, PyTorch, Paddle, Keras and ONNX as `Layer`s, and back.

Inputs are batch first, unless a Flax module has `time_major`. A time-major PyTorch module or Keras
layer takes no batch until `time_major` is given. What cannot be reproduced exactly is refused by
name. Importing this module imports none of those frameworks, and nothing here unpickles a file.
"""

from jaxrnn.convert._flax import from_flax, to_flax
from jaxrnn.convert._keras import from_keras
from jaxrnn.convert._onnx import from_onnx
from jaxrnn.convert._paddle import from_paddle
from jaxrnn.convert._to_onnx import to_onnx
from jaxrnn.convert._torch import from_torch, to_torch

__all__ = [
    "from_flax",
    "from_keras",
    "from_onnx",
    "from_paddle",
    "from_torch",
    "to_flax",
    "to_onnx",
    "to_torch",
]
