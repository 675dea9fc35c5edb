"""The problems that are timed, and random data for them."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

GATES = {"lstm": 4, "gru": 3}
STEPS_PER_EPISODE = 32


@dataclass(frozen=True)
class Workload:
    name: str
    cell: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int = 1
    directions: int = 1
    members: int = 0  # weight sets under vmap, each with its own data; 0 for no vmap
    resets: bool = False


# fmt: off
WORKLOADS = {w.name: w for w in (
    #                               T     B    I     H
    Workload("stream",     "lstm", 1000,   1,  128,  128),
    Workload("rl",         "lstm",  128, 256,  128,  128),
    Workload("forecast",   "lstm",  365, 256,   32,  256),
    Workload("tagger",     "lstm",  128,  32,  300,  256, layers=2, directions=2),
    Workload("charlm",     "lstm",  256,  64,  512,  512),
    Workload("speech",     "lstm",  500,  32,   80,  512, layers=3, directions=2),
    Workload("ptb",        "lstm",   35,  20,  650,  650, layers=2),
    Workload("long",       "lstm", 1024,  16,  768,  768),
    Workload("nmt",        "lstm",   50, 128, 1024, 1024, layers=2),
    Workload("wide",       "lstm",  100,  64, 2048, 2048),
    Workload("speaker",    "lstm",  160,  64,   40,  256, layers=3),
    Workload("transducer", "lstm",  200,  16,  240,  512, layers=5),
    Workload("dualpath",   "lstm",  100, 2560,  64,  128, directions=2),
    Workload("sensors",    "lstm",   96, 4096,   8,   64, layers=2),
    Workload("signal",     "lstm", 16000,  4,   12,  128),
    Workload("huge",       "lstm",   25,  32, 4096, 4096),
    Workload("gru-rl",     "gru",   128, 256,  128,  128),
    Workload("gru-speech", "gru",  1500,  32, 1024, 1024),
    Workload("vmap",       "gru",   128,  32,  128,  128, members=8, resets=True),
)}
# fmt: on

# Regimes that the first ten leave out: depth, thousands of rows or steps, weights past the chip.
_OUTLYING = ["speaker", "transducer", "dualpath", "sensors", "signal", "huge"]
SETS = {
    "all": list(WORKLOADS),
    "lstm": [name for name, w in WORKLOADS.items() if w.cell == "lstm" and name not in _OUTLYING],
    "outlying": _OUTLYING,
    "cpu": ["stream", "rl", "tagger", "charlm", "ptb"],
}

_FIELDS = {
    "T": "steps",
    "B": "batch",
    "I": "inputs",
    "H": "hidden",
    "L": "layers",
    "D": "directions",
    "V": "members",
}


def parse(text: str) -> list[Workload]:
    """A set's name, a workload's name, or a shape such as `lstm:T=128,B=7,I=200,H=200`.

    In a shape, I defaults to H, and `H=64/128/256` stands for three workloads.
    """
    if text in SETS or text in WORKLOADS:
        return [WORKLOADS[name] for name in SETS.get(text, [text])]
    cell, _, settings = text.partition(":")
    problem = ValueError(
        f"cannot read the workload {text!r}. Give one of {', '.join([*SETS, *WORKLOADS])}, or a "
        f"shape such as lstm:T=128,B=7,H=200 with a cell of {' or '.join(GATES)}, positive T, B "
        "and H, and optionally I, L (layers), D (directions, 1 or 2) and V (vmapped weight sets)."
    )
    shapes: list[dict[str, int]] = [{}]
    for setting in settings.split(","):
        letter, _, values = setting.partition("=")
        if letter not in _FIELDS or not all(v.isdecimal() and int(v) for v in values.split("/")):
            raise problem
        shapes = [{**shape, letter: int(v)} for shape in shapes for v in values.split("/")]
    if cell not in GATES or not {*"TBH"} <= {*shapes[0]} or any(s.get("D", 1) > 2 for s in shapes):
        raise problem
    return [_from_shape(cell, shape) for shape in shapes]


def _from_shape(cell: str, shape: dict[str, int]) -> Workload:
    name = f"{cell}:{','.join(f'{letter}={value}' for letter, value in shape.items())}"
    fields: dict[str, Any] = {_FIELDS[letter]: value for letter, value in shape.items()}
    return replace(Workload(name, cell, 0, 0, shape["H"], 0), **fields)


class Tensors(NamedTuple):
    """A layer's inputs, with y its cotangent; or its results, with gradients in params and x."""

    params: Any  # [layer][direction], each a dict with the fields of jaxrnn.Weights
    x: Any  # [T, B, I]
    y: Any  # [T, B, D*H]


Masks = dict[str, jax.Array]


def draw(workload: Workload) -> tuple[Tensors, Masks]:
    """float32 inputs, and lengths and resets for those that want them. Meant to be jitted."""
    w = workload
    members = (w.members,) if w.members else ()
    columns = GATES[w.cell] * w.hidden

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(members + shape, jnp.float32)

    def weights(layer: int) -> dict[str, jax.ShapeDtypeStruct]:
        rows = w.directions * w.hidden if layer else w.inputs
        biases = ["bias", "recurrent_bias"] if w.cell == "gru" else ["bias"]
        matrices = {"input": array(rows, columns), "recurrent": array(w.hidden, columns)}
        return matrices | {name: array(columns) for name in biases}

    params, x, y, lengths, resets = _uniform(
        (
            [[weights(layer) for _ in range(w.directions)] for layer in range(w.layers)],
            array(w.steps, w.batch, w.inputs),
            array(w.steps, w.batch, w.directions * w.hidden),
            array(w.batch),
            array(w.steps, w.batch),
        )
    )
    masks = {
        "full": jnp.full(lengths.shape, w.steps, jnp.int32),
        "ragged": jnp.ceil(jnp.abs(lengths) * w.steps).astype(jnp.int32),
        "short": jnp.ceil(jnp.abs(lengths) ** (7 / 3) * w.steps).astype(jnp.int32),
        "resets": jnp.abs(resets) < 1 / STEPS_PER_EPISODE,
    }
    return Tensors(jax.tree.map(lambda p: p / math.sqrt(w.hidden), params), x, y), masks


def _uniform(shapes: Any) -> Any:
    """A tree of values in ±1, cut from a single draw, because every draw is slow to compile."""
    leaves, tree = jax.tree.flatten(shapes)
    total = sum(leaf.size for leaf in leaves)
    values = jax.random.uniform(jax.random.key(0), (total,), jnp.float32, -1, 1)
    values = jax.lax.optimization_barrier(values)
    arrays, start = [], 0
    for leaf in leaves:
        arrays.append(values[start : start + leaf.size].reshape(leaf.shape))
        start += leaf.size
    return jax.tree.unflatten(tree, arrays)
