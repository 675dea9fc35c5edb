"""Where pickles of format version 1 look for this class."""

from jaxrnn._layers.layer import Layer

__all__ = ["Layer"]
