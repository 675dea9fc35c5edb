"""Fast recurrent layers for JAX: LSTM, GRU and RNN, with all time steps in one fused kernel."""

import importlib as _importlib
import typing as _typing

from jaxrnn._core.asked import NotFused
from jaxrnn._core.explain import explain
from jaxrnn._fuse.compare import compare
from jaxrnn._fuse.functions import fuse, scan
from jaxrnn._layers.functions import gru, lstm, rnn
from jaxrnn._layers.layer import Layer
from jaxrnn._layers.params import LSTMState, Weights, init_gru, init_lstm, init_rnn
from jaxrnn._layers.zeros import zero_state
from jaxrnn._sequence.functions import (
    expanded_offsets,
    sequence_expand,
    sequence_pad,
    sequence_unpad,
)

# The build reads the package's version from this line. It is CHANGELOG.md's newest heading.
__version__ = "0.2.4"

__all__ = [
    "LSTMState",
    "Layer",
    "NotFused",
    "Weights",
    "compare",
    "expanded_offsets",
    "explain",
    "fuse",
    "gru",
    "init_gru",
    "init_lstm",
    "init_rnn",
    "lstm",
    "rnn",
    "scan",
    "sequence_expand",
    "sequence_pad",
    "sequence_unpad",
    "zero_state",
]

# A pickle names these by their module, and only this one is sure to stay.
for _stored in (LSTMState, Layer, NotFused, Weights, gru, lstm, rnn):
    _stored.__module__ = __name__

if _typing.TYPE_CHECKING:
    from jaxrnn import compat as compat
    from jaxrnn import convert as convert
    from jaxrnn import linen as linen
    from jaxrnn import nnx as nnx
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, since Flax is optional and slow to import.
        if name in ("compat", "convert", "linen", "nnx"):
            return _importlib.import_module(f"jaxrnn.{name}")
        raise AttributeError(f"module 'jaxrnn' has no attribute {name!r}")
