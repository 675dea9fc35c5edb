"""Reads a layer's array arguments, and checks them against each other."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxrnn._core import checks
from jaxrnn._core.checks import describe
from jaxrnn._core.types import ArrayInput, CheckedArray, PyTree
from jaxrnn._dense.cell import accumulator
from jaxrnn._layers.params import GATES, Params, Weights, shapes_of

_LAYOUT = "x is [batch, time, features] unless time_major=True."


class CheckedParams(NamedTuple):
    """Checked parameters, and the sizes that they imply."""

    params: Params
    layer: str  # "lstm", "gru" or "rnn"
    directions: int
    hidden: int
    output: int  # P


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _is_weights(value: object) -> bool:
    return isinstance(value, Weights | Mapping)


def _read_weights(name: str, path: str, value: Any) -> Weights:
    if not _is_weights(value):
        raise TypeError(
            f"{name}: {path} is {describe(value)}, but must be a Weights or a mapping with its "
            "keys. params is a tuple of layers, each a tuple of one Weights per direction."
        )
    fields = value._asdict() if isinstance(value, Weights) else dict(value)
    given = {key: a for key, a in fields.items() if a is not None}
    if not {"input", "recurrent"} <= set(given) or not set(fields) <= set(Weights._fields):
        raise ValueError(
            f"{name}: {path} has the fields {list(given)}, but needs 'input' and 'recurrent', and "
            f"may add only {list(Weights._fields[2:])}. jaxrnn.convert reads other "
            "frameworks' weights."
        )
    arrays: PyTree = {key: checks.floats(name, f"{path}.{key}", a) for key, a in given.items()}
    return Weights(**arrays)


def _read_tree(name: str, params: object) -> Params:
    if _is_weights(params):
        return ((_read_weights(name, "params", params),),)
    if not isinstance(params, tuple | list) or not params:
        raise TypeError(
            f"{name}: params is {describe(params)}, but must be a tuple of one or more layers, as "
            "jaxrnn.init_lstm, init_gru and init_rnn return. params is the first argument."
        )
    for i, layer in enumerate(params):
        if _is_weights(layer) or not isinstance(layer, tuple | list):
            came = "a bare Weights" if _is_weights(layer) else describe(layer)
            raise TypeError(
                f"{name}: params[{i}] is {came}, but a layer is a tuple of directions. Write "
                "((first,), (second,)) for two layers, and ((forward, backward),) for two "
                "directions."
            )
        if len(layer) not in (1, 2) or len(layer) != len(params[0]):
            raise ValueError(
                f"{name}: params[{i}] has {_plural(len(layer), 'direction')}, but every layer "
                "needs the same number, 1 or 2."
            )
    return tuple(
        tuple(_read_weights(name, f"params[{i}][{d}]", w) for d, w in enumerate(layer))
        for i, layer in enumerate(params)
    )


def read_params(name: str, params: object, layer: str | None = None) -> CheckedParams:
    """Checks `params` for the function `layer`; by default, for the one that their shapes fit."""
    params = _read_tree(name, params)
    first = params[0][0]
    for field in ("input", "recurrent", "projection"):
        if (a := getattr(first, field)) is not None and (a.ndim != 2 or a.shape[1] == 0):
            raise ValueError(
                f"{name}: params[0][0].{field} has shape {a.shape}, but must be a matrix with at "
                "least one column. For several sets of weights, use jax.vmap."
            )
    output, width = first.recurrent.shape
    hidden = output if first.projection is None else first.projection.shape[0]
    fits = next((kind for kind, gates in GATES.items() if gates * hidden == width), None)
    if fits is None or layer not in (None, fits):
        gates = GATES[layer] if layer else "4, 3 or 1"
        hint = f"These weights fit jaxrnn.{fits}." if fits else "Is it transposed?"
        raise ValueError(
            f"{name}: params[0][0].recurrent has shape {first.recurrent.shape}, but hidden "
            f"{hidden} needs {gates} × {hidden} columns, one block per gate. {hint}"
        )

    for i, directions in enumerate(params):
        for d, weights in enumerate(directions):
            path = f"params[{i}][{d}]"
            (inputs,) = directions[0].input.shape[:1] or (1,)
            shapes = shapes_of(GATES[fits], inputs, hidden, output)
            for (field, shape), a in zip(shapes.items(), weights, strict=True):
                if a is not None and fits != "lstm" and field in ("peephole", "projection"):
                    raise ValueError(f"{name}: {path}.{field} is set, but only an LSTM has one.")
                if a is not None and a.shape != shape:
                    raise ValueError(
                        f"{name}: {path}.{field} has shape {a.shape}, but "
                        f"{_plural(GATES[fits], 'gate')} × hidden {hidden} needs {shape}. "
                        "All layers and directions share the sizes of params[0][0].recurrent."
                    )
            if (weights.projection is None) != (first.projection is None):
                raise ValueError(
                    f"{name}: only one of {path}.projection and params[0][0].projection is set. "
                    "Give every layer and direction a projection, or none."
                )
    return CheckedParams(params, fits, len(params[0]), hidden, output)


def read_x(stack: CheckedParams, x: ArrayInput, merge: str) -> CheckedArray:
    name = stack.layer
    x = checks.floats(name, "x", x, "Embed or one-hot encode tokens; cast anything else.")
    if x.ndim not in (2, 3):
        raise ValueError(
            f"{name}: x has shape {x.shape}, but needs [batch, time, features], [time, batch, "
            "features] with time_major=True, or [time, features]. For more batch axes, use "
            "jax.vmap."
        )
    inputs = stack.params[0][0].input.shape
    if x.shape[-1] != inputs[0]:
        raise ValueError(
            f"{name}: x has shape {x.shape}, but params[0][0].input of shape {inputs} needs "
            f"{inputs[0]} features. The features are x's last axis."
        )
    joined = stack.output * (stack.directions if merge == "concat" else 1)
    for i, (weights, *_) in enumerate(stack.params[1:], start=1):
        if weights.input.shape[0] != joined:
            hint = " Pass the same merge to init and to the call." if stack.directions == 2 else ""
            raise ValueError(
                f"{name}: params[{i}][0].input has shape {weights.input.shape}, but with "
                f"merge={merge!r} the layer below gives {joined} features.{hint}"
            )
    return x


def state_shapes(stack: CheckedParams, batch: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The shape of each part of the state, by the name that errors give it."""
    lead = (len(stack.params) * stack.directions, *batch)
    if stack.layer != "lstm":
        return {"state": (*lead, stack.hidden)}
    return {"state.h": (*lead, stack.output), "state.c": (*lead, stack.hidden)}


def read_state(
    stack: CheckedParams, state: Any, batch: tuple[int, ...], argument: str = "state"
) -> tuple[CheckedArray, ...]:
    """`(h, c)` or `(h,)`. A part may have one row in place of B: see `for_every_row`."""
    name, shapes = stack.layer, state_shapes(stack, batch)
    is_pair = isinstance(state, tuple | list) and len(state) == 2
    if name == "lstm" and not is_pair:
        raise TypeError(
            f"lstm: {argument} is {describe(state)}, but must be a pair (h, c). "
            "jaxrnn.zero_state(params, batch_size) makes one."
        )
    if getattr(state, "_fields", None) == ("c", "h"):
        raise TypeError(
            f"{name}: {argument} has the fields (c, h), but must be in the order (h, c). "
            f"Pass jaxrnn.LSTMState({argument}.h, {argument}.c)."
        )
    if name != "lstm" and isinstance(state, tuple):
        raise TypeError(f"{name}: {argument} is {describe(state)}, but must be one array, h.")
    parts = []
    for (path, shape), part in zip(
        shapes.items(), state if name == "lstm" else [state], strict=True
    ):
        path = path.replace("state", argument)
        part = checks.floats(name, path, part)
        shared = (shape[0], *[1] * len(batch), shape[-1])
        if part.shape not in (shape, shared):
            factors = [
                _plural(len(stack.params), "layer"),
                _plural(stack.directions, "direction"),
                *(f"batch {rows}" for rows in batch),
                f"{'hidden' if shape[-1] == stack.hidden else 'projection'} {shape[-1]}",
            ]
            hint = "" if batch else " An x of rank 2 is [time, features], with no batch."
            if batch and part.ndim == 3:
                hint = f" One state for every row is {shared}."
            raise ValueError(
                f"{name}: {path} has shape {part.shape}, but {' × '.join(factors)} needs {shape}. "
                f"The first axis is layers × directions.{hint}"
            )
        parts.append(part)
    return tuple(parts)


def for_every_row(part: CheckedArray, x: CheckedArray, time_major: bool) -> CheckedArray:
    """A part of a state with as many rows as x, and split over a mesh as those are."""
    axis = 1 if time_major else 0
    if x.ndim == 2 or part.shape[1] == x.shape[axis]:
        return part
    sharding, placed = jax.typeof(x).sharding, None
    if sharding.mesh.explicit_axes:
        placed = NamedSharding(sharding.mesh, PartitionSpec(None, sharding.spec[axis], None))
    part = jnp.asarray(part)
    wide = part.astype(accumulator(part.dtype))  # the gradient is a sum over the rows
    shape = (part.shape[0], x.shape[axis], part.shape[2])
    return jnp.broadcast_to(wide, shape, out_sharding=placed).astype(part.dtype)


def read_lengths(
    name: str, lengths: ArrayInput, batch: tuple[int, ...], steps: int
) -> CheckedArray:
    lengths = checks.array(name, "lengths", lengths)
    if isinstance(lengths, np.ndarray) and lengths.size == 0:  # NumPy takes [] for floats
        lengths = lengths.astype(np.int32)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(
            f"{name}: lengths has dtype {lengths.dtype}, but must be integers. "
            "From a padding mask, take mask.sum(time_axis, dtype=int)."
        )
    if lengths.shape != batch:
        raise ValueError(
            f"{name}: lengths has shape {lengths.shape}, but needs {batch}: one length per row of "
            f"x. {_LAYOUT}"
        )
    known = checks.known_values(lengths)
    if known.size:
        least, most = int(known.min()), int(known.max())
        if least < 0 or (isinstance(steps, int) and most > steps):
            raise ValueError(
                f"{name}: lengths holds {least if least < 0 else most}, but x has {steps} steps, "
                f"so each must be from 0 to {steps}. {_LAYOUT}"
            )
    return lengths


_FLAGS = {"resets": "a step starts a new sequence", "mask": "a step is to be taken"}


def read_flags(name: str, argument: str, flags: ArrayInput, x: CheckedArray) -> CheckedArray:
    """`resets` or `mask`."""
    flags = checks.array(name, argument, flags)
    if flags.dtype != bool:
        raise TypeError(
            f"{name}: {argument} has dtype {flags.dtype}, but must be booleans, True where "
            f"{_FLAGS[argument]}. For flags of 0 and 1, pass {argument}.astype(bool)."
        )
    if flags.shape != x.shape[:-1]:
        raise ValueError(
            f"{name}: {argument} has shape {flags.shape}, but x of shape {x.shape} needs "
            f"{x.shape[:-1]}: x's shape without its last axis."
        )
    return flags
