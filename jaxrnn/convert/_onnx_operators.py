"""What ONNX's LSTM, GRU and RNN mean, for reading and for writing.

Where onnxruntime differs from the specification, this follows onnxruntime.
"""

from typing import NamedTuple

import jaxrnn
from jaxrnn._core.types import LayerFunction


class Operator(NamedTuple):
    function: LayerFunction
    their_gates: str
    our_gates: str
    activations: tuple[str, ...]  # of one direction, by default
    attributes: tuple[str, ...] = ()  # that the others lack


OPERATORS = {
    "LSTM": Operator(jaxrnn.lstm, "iofg", "ifgo", ("Sigmoid", "Tanh", "Tanh"), ("input_forget",)),
    "GRU": Operator(jaxrnn.gru, "zrn", "rzn", ("Sigmoid", "Tanh"), ("linear_before_reset",)),
    "RNN": Operator(jaxrnn.rnn, "h", "h", ("Tanh",)),
}

# Each one's `Formula`, and the defaults of its alpha and beta, as far as it has them.
ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "Sigmoid": ("sigmoid", ()),
    "Tanh": ("tanh", ()),
    "Relu": ("relu", ()),
    "Softsign": ("soft_sign", ()),
    "Softplus": ("softplus", ()),
    "LeakyRelu": ("leaky_relu", (0.01,)),
    "ThresholdedRelu": ("thresholded_relu", (0.0,)),  # 1 in the specification
    "Elu": ("elu", (1.0,)),
    "Affine": ("affine", (0.0, 0.0)),
    "ScaledTanh": ("scaled_tanh", (0.0, 0.0)),
    "HardSigmoid": ("hard_sigmoid", (0.2, 0.5)),
}
