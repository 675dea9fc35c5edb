"""Where pickles of format version 1 look for these classes."""

from jaxrnn._layers.params import LSTMState, Weights

__all__ = ["LSTMState", "Weights"]
