"""What a `fuse` or a `compare` asks of the loops and layers that are traced within it.

`jit` keys its caches by these values, so a function that was traced under one is traced again under
another.
"""

import contextlib
from collections.abc import Iterator

import jax

from jaxrnn._core.types import Implementation

_implementation = jax.make_user_context(None)
_chunk_size = jax.make_user_context(None)
_only_plain = jax.make_user_context(False)


class NotFused(ValueError):
    """implementation="native" cannot be met."""


def implementation(own: Implementation) -> Implementation:
    """`own` if it is given, or else the nearest explicit choice of a `fuse` around the caller."""
    return unless_plain(own or _implementation.value)


def unless_plain(own: Implementation) -> Implementation:
    """`own`, or "xla" within `only_plain`."""
    return "xla" if _only_plain.value else own


def chunk_size(own: int | None) -> int | None:
    """`own` if it is given, or else that of the nearest `fuse` around the caller that has one."""
    return own or _chunk_size.value


@contextlib.contextmanager
def by_fuse(implementation: Implementation, chunk_size: int | None) -> Iterator[None]:
    """Makes these the choices of whatever is traced within and has none of its own."""
    with _implementation(implementation), _chunk_size(chunk_size):
        yield


@contextlib.contextmanager
def only_plain() -> Iterator[None]:
    """Whatever is traced within runs as plain JAX operations, even if it asks for "native"."""
    with _only_plain(True):
        yield


def is_explicit() -> bool:
    """Whether a `fuse` around the caller has an explicit `implementation`."""
    return _implementation.value is not None
