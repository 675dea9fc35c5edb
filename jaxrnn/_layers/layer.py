"""`Layer`: a recurrent function together with its weights and options."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxrnn._layers.functions import gru, lstm, rnn


@jax.tree_util.register_pytree_with_keys_class
class Layer:
    """`lstm`, `gru` or `rnn` with its weights and options bound, as a pytree.

    The arrays are the leaves and the options are static, so a `Layer` can be
    passed through `jit`, `grad` and an optimiser, or be a field of an Equinox module.

        layer = jaxrnn.Layer(jaxrnn.gru, params, reset_after=False)
        y, h = layer(x, lengths=lengths)

    Args:
        function: `jaxrnn.lstm`, `jaxrnn.gru` or `jaxrnn.rnn`.
        params: Its weights, kept as `.params`.
        state: A learned initial state, for calls that pass none, kept as `.state`.
        **options: Hashable keyword arguments of `function`. A call can override them.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        params: Any,
        *,
        state: Any = None,
        **options: Any,
    ) -> None:
        if not any(function is known for known in (lstm, gru, rnn)):
            raise TypeError(
                "Layer: function must be jaxrnn.lstm, jaxrnn.gru or jaxrnn.rnn, "
                f"but got {function!r}."
            )
        _check_options(function, options)
        self.params = params
        self.state = state
        self._function = function
        self._options = options

    def __call__(self, x: Any, state: Any = None, **options: Any) -> tuple[Any, Any]:
        """Runs the layer on `x` and returns `(y, state)`, as its function does."""
        state = self.state if state is None else state
        return self._function(self.params, x, state, **(self._options | options))

    def __repr__(self) -> str:
        count = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(self))
        parts = [f"jaxrnn.{self._function.__name__}", f"<{count:,} weights>"]
        parts += [f"{name}={value!r}" for name, value in self._options.items()]
        return f"Layer({', '.join(parts)})"

    def tree_flatten_with_keys(self) -> tuple[Iterable[Any], Any]:
        children = [
            (jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("params", "state")
        ]
        return children, (self._function, tuple(sorted(self._options.items())))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Iterable[Any]) -> Layer:
        layer = object.__new__(cls)
        layer.params, layer.state = children
        layer._function, layer._options = static[0], dict(static[1])
        return layer


def _check_options(function: Callable[..., Any], options: dict[str, Any]) -> None:
    parameters = inspect.signature(function).parameters.values()
    known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    for name, value in options.items():
        if name not in known:
            raise TypeError(
                f"Layer: {function.__name__} has no option {name!r}. It takes {', '.join(known)}."
            )
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"Layer: bound options are static, but {name} is a "
                f"{type(value).__name__}. Pass it with each call: layer(x, {name}=...)."
            ) from None
