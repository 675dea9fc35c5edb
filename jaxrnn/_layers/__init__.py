"""`lstm`, `gru` and `rnn`: their arguments, parameters and stacking."""

# Pickles of format version 1 name these three here.
from jaxrnn._layers.functions import gru, lstm, rnn

__all__ = ["gru", "lstm", "rnn"]
