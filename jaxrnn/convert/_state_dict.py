"""Finds one recurrent layer in a PyTorch or Paddle state dict."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import jaxrnn
from jaxrnn._core.types import ArrayInput
from jaxrnn._layers import arguments
from jaxrnn._layers.layer import LayerOptions
from jaxrnn.convert._common import build_layer, check_float

# Stored name -> field of `Weights`. Matrices are stored transposed.
FIELDS = {
    "weight_ih": "input",
    "weight_hh": "recurrent",
    "bias_ih": "bias",
    "bias_hh": "recurrent_bias",
}
# What follows the field in `weight_ih_l1_reverse`; a lone cell has nothing.
SUFFIX = r"(_l(?P<layer>\d+)(?P<reverse>_reverse)?)?"

# Added to every key by DataParallel and torch.compile.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
# Keys left by pruning, weight norm, weight drop, parametrizations and quantisation.
_ALTERED = re.compile(r"(raw_)?(weight|bias)_[^.]*$|parametrizations\.|_all_weight_values\.")

# (layer, is reverse) -> stored field -> key
_Keys = dict[tuple[int, bool], dict[str, str]]


class AllLayerOptions(LayerOptions, total=False):
    """All the keyword arguments of `Layer`."""

    state: ArrayInput | None
    name: str | None


class Format(NamedTuple):
    """How one framework names and stores its weights."""

    caller: str
    # Patterns with the groups `field`, `layer` and `reverse`, the most trusted first.
    namings: tuple[str, ...]
    projection: str
    projection_is_transposed: bool
    to_numpy: Callable[[Any], np.ndarray]
    how_to_load: str
    how_to_restore: str


def read_layer(
    form: Format, state_dict: object, prefix: str, options: dict[str, Any]
) -> jaxrnn.Layer:
    """The layer whose keys start with `prefix`."""
    if not isinstance(state_dict, Mapping):
        is_path = isinstance(state_dict, str | os.PathLike)
        hint = f" jaxrnn unpickles nothing: pass {form.how_to_load}." if is_path else ""
        raise TypeError(
            f"{form.caller}: needs a state dict, but got a {type(state_dict).__name__}.{hint}"
        )
    keys = _find(form, state_dict, prefix)
    depth = 1 + max(layer for layer, _ in keys)
    directions = (False, True) if any(reverse for _, reverse in keys) else (False,)
    _check_complete(form, keys, depth, directions)

    def weights(stored: dict[str, str]) -> jaxrnn.Weights:
        arrays: dict[str, Any] = {}
        for name, key in stored.items():
            what = f"{form.caller}: {key!r}"
            try:
                array = form.to_numpy(state_dict[key])
            except (TypeError, RuntimeError) as error:
                raise ValueError(f"{what} cannot be read as a plain array: {error}") from None
            check_float(what, array)
            rank = 2 if name.startswith("weight") else 1
            if array.ndim != rank:
                raise ValueError(f"{what} has shape {array.shape}, not rank {rank}.")
            if name == form.projection:
                arrays["projection"] = array.T if form.projection_is_transposed else array
            else:
                arrays[FIELDS[name]] = array.T
        return jaxrnn.Weights(**arrays)

    layers = [[weights(keys[n, d]) for d in directions] for n in range(depth)]
    function = getattr(jaxrnn, arguments.read_params(form.caller, layers).layer)
    return build_layer(form.caller, function, layers, **options)


def _find(form: Format, state_dict: Mapping[str, object], prefix: str) -> _Keys:
    if not isinstance(prefix, str):
        raise TypeError(f"{form.caller}: prefix must be a string, but got {prefix!r}.")
    wanted = prefix if prefix.endswith(".") or not prefix else prefix + "."
    names = [key for key in state_dict if isinstance(key, str)]
    known = _prefixes(form, names)
    unwrapped = [other for other in known if _WRAPPERS.sub("", other) == wanted]
    candidates = [wanted, prefix, *(unwrapped if len(unwrapped) == 1 else [])]
    for start in candidates:
        tails = {key[len(start) :]: key for key in names if key.startswith(start)}
        _refuse_altered(form, tails)
        for naming in form.namings:
            keys: _Keys = {}
            for tail, key in tails.items():
                if match := re.fullmatch(naming, tail):
                    place = int(match["layer"] or 0), bool(match["reverse"])
                    keys.setdefault(place, {})[match["field"]] = key
            if keys:
                _refuse_raw_above(form, state_dict, start, keys)
                return keys
    raise ValueError(
        f"{form.caller}: found no recurrent weights under prefix {prefix!r}. "
        + _hint(form, state_dict, known)
    )


def _prefixes(form: Format, keys: list[str]) -> list[str]:
    patterns = [rf"(?P<prefix>(.*?\.)??){naming}" for naming in form.namings]
    matches = ([re.fullmatch(pattern, key) for pattern in patterns] for key in keys)
    best = (next(filter(None, own), None) for own in matches)
    return list(dict.fromkeys(match["prefix"] for match in best if match))


def _hint(form: Format, state_dict: Mapping[str, object], known: list[str]) -> str:
    if known:
        return f"The prefixes that exist are {', '.join(map(repr, known))}."
    for name, inner in state_dict.items():
        if isinstance(inner, Mapping) and _prefixes(form, list(map(str, inner))):
            return f"There are some one level down: pass its [{name!r}]."
    return f"No key names a weight_ih; the first are {list(state_dict)[:5]}."


def _refuse_altered(form: Format, tails: dict[str, str]) -> None:
    for tail, key in tails.items():
        if _ALTERED.match(tail) and not any(re.fullmatch(naming, tail) for naming in form.namings):
            raise ValueError(
                f"{form.caller}: {key!r} is not a weight of a plain LSTM, GRU or RNN. "
                + form.how_to_restore
            )


def _refuse_raw_above(
    form: Format, state_dict: Mapping[str, object], start: str, keys: _Keys
) -> None:
    """Weight drop keeps the true weight in a wrapper, and a dropped copy in the layer."""
    above = re.sub(r"[^.]+\.$", "", start)
    for key in (key for fields in keys.values() for key in fields.values()):
        raw = f"{above}{key.removeprefix(start)}_raw"
        if raw in state_dict and not np.array_equal(
            form.to_numpy(state_dict[raw]), form.to_numpy(state_dict[key])
        ):
            raise ValueError(
                f"{form.caller}: {raw!r} differs from {key!r}, which may be a copy after weight "
                "drop. Pass a state dict without the first, and with the right one as the second."
            )


def _check_complete(form: Format, keys: _Keys, depth: int, directions: tuple[bool, ...]) -> None:
    needed = {"weight_ih", "weight_hh"}.union(*keys.values())
    if needed & {"bias_ih", "bias_hh"}:
        needed |= {"bias_ih", "bias_hh"}
    for layer in range(depth):
        for reverse in directions:
            if missing := needed - keys.get((layer, reverse), {}).keys():
                raise ValueError(
                    f"{form.caller}: the state dict lacks {', '.join(sorted(missing))} "
                    f"for the {'reverse' if reverse else 'forward'} direction of layer "
                    f"{layer}. Pass all of the layer's keys."
                )
