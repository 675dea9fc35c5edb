"""`Layer`: a recurrent function together with its weights and options."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterable
from typing import Any, Literal, TypedDict, Unpack

import jax
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxrnn._bound import Undecided
from jaxrnn._core import checks
from jaxrnn._core.types import (
    ActivationFn,
    ArrayInput,
    Implementation,
    LayerFunction,
    Merge,
    PyTree,
)
from jaxrnn._layers import halves, option_codec
from jaxrnn._layers.functions import gru, lstm, rnn
from jaxrnn._layers.params import ParamsLike

_FUNCTIONS: dict[str, LayerFunction] = {"lstm": lstm, "gru": gru, "rnn": rnn}


class LayerOptions(TypedDict, total=False):
    """The keyword arguments of `lstm`, `gru` and `rnn`."""

    lengths: ArrayInput | None
    mask: ArrayInput | None
    resets: ArrayInput | None
    reset_state: ArrayInput | None
    return_all_states: bool
    chunk_size: int | None
    time_major: bool
    reverse: bool
    merge: Merge
    dropout: float
    key: jax.Array | None
    cell_clip: float | None
    reset_after: bool
    activation: Literal["tanh", "relu"] | ActivationFn | tuple[ActivationFn, ActivationFn] | None
    gate_activation: ActivationFn | tuple[ActivationFn, ActivationFn, ActivationFn] | None
    dtype: DTypeLike | None
    precision: PrecisionLike
    implementation: Implementation


class _Static(tuple[Any, ...]):
    """`(function, options)`, with a name that the tuple's equality and hash ignore."""

    name: str | None

    def __getnewargs__(self) -> tuple[tuple[Any, ...]]:
        return (option_codec.picklable(tuple(self)),)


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
        name: A label, kept as `.name`. Trees that differ only in it are equal, so a `Layer`
            that `jit` returns may have the name of the first one that it traced.
        **options: Hashable keyword arguments of `function`. A call can override them.
    """

    name: str | None = None  # Pickles of format version 1 have none.

    def __init__(
        self,
        function: LayerFunction,
        params: ParamsLike,
        *,
        state: ArrayInput | None = None,
        name: str | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        if not any(function is known for known in _FUNCTIONS.values()):
            raise TypeError(
                "Layer: function must be jaxrnn.lstm, jaxrnn.gru or jaxrnn.rnn, "
                f"but got {function!r}."
            )
        if not isinstance(name, str | None):
            raise TypeError(f"Layer: name must be a string or None, but got {name!r}.")
        _check_options(function, dict(options))
        self.name = name
        self.params: PyTree = params
        self.state: PyTree = state
        self._function = function
        self._options: dict[str, Any] = dict(options)  # The converters add values of `_bound`.

    def __call__(
        self, x: ArrayInput, state: ArrayInput | None = None, **options: Unpack[LayerOptions]
    ) -> tuple[jax.Array, PyTree]:
        """Runs the layer on `x` and returns `(y, state)`, as its function does."""
        given = _decided(self._function.__name__, {**self._options, **options}, x, state)
        state = self.state if state is None else state
        if halves.special(given):
            return halves.run(self._function, self.params, x, state, given)
        return self._function(self.params, x, state, **given)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_options": option_codec.picklable(self._options)}

    __copy__ = option_codec.shallow_copy

    def __repr__(self) -> str:
        count = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(self))
        parts = [f"jaxrnn.{self._function.__name__}", f"<{count:,} weights>"]
        parts += [] if self.name is None else [f"name={self.name!r}"]
        parts += [f"{name}={value!r}" for name, value in self._options.items()]
        return f"Layer({', '.join(parts)})"

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[object, PyTree]], _Static]:
        key = jax.tree_util.GetAttrKey
        children = (key("params"), self.params), (key("state"), self.state)
        return children, _static(self._function, self._options, self.name)

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Iterable[PyTree]) -> Layer:
        layer = object.__new__(cls)
        layer.params, layer.state = children
        layer._function, layer._options = static[0], dict(static[1])
        layer.name = getattr(static, "name", None)
        return layer


_HOW_TO_DECIDE = {
    "time_major": (
        "Pass time_major=True if x is [time, batch, features], or time_major=False if it is "
        "[batch, time, features], to the converter or to this call."
    ),
    "lengths": "Compute them and pass them as lengths, or pass lengths=None to run every step.",
    "state": "Compute it and pass it as state. jaxrnn.zero_state(layer, batch_size) gives zeros.",
}


def _decided(name: str, options: dict[str, Any], x: ArrayInput, state: PyTree) -> dict[str, Any]:
    """The options without `Undecided` ones. Raises if this call depends on one of those."""
    undecided = {key: value for key, value in options.items() if isinstance(value, Undecided)}
    for key, value in undecided.items():
        if key == "state" and state is not None:
            continue
        if key == "time_major" and checks.array(name, "x", x).ndim != 3:
            continue  # One sequence, [time, features], has only one layout.
        raise ValueError(
            f"{name}: {key} is not given, but this layer was converted from {value.source}. "
            + _HOW_TO_DECIDE[key]
        )
    return {key: value for key, value in options.items() if key not in undecided}


def _static(function: LayerFunction, options: dict[str, Any], name: str | None) -> _Static:
    static = _Static((function, tuple(sorted(options.items()))))
    static.name = name
    return static


def _serialize(static: _Static) -> bytes:
    function, options = static
    encoded = {option: option_codec.encode(option, value) for option, value in options}
    return json.dumps([function.__name__, encoded, static.name]).encode()


def _deserialize(data: bytes) -> _Static:
    function, encoded, name = json.loads(bytes(data))
    options = {option: option_codec.decode(value) for option, value in encoded.items()}
    return _static(_FUNCTIONS[function], options, name)


jax.export.register_pytree_node_serialization(
    Layer,
    serialized_name="jaxrnn.Layer",
    serialize_auxdata=_serialize,  # type: ignore[arg-type]
    deserialize_auxdata=_deserialize,  # type: ignore[arg-type]
)


def _check_options(function: LayerFunction, options: dict[str, Any]) -> None:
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
