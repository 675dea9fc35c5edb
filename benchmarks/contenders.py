"""The layers written in JAX: ours in its variants, a tuned scan, Flax and jax.experimental.rnn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import jaxrnn
from benchmarks.timing import on_gpu
from benchmarks.workloads import Masks, Tensors, Workload


class NotApplicable(Exception):
    """The peer cannot run this workload; the message says why."""


@dataclass(frozen=True)
class Contender:
    # (params, x, masks) -> y, all in the contender's own layout.
    forward: Callable[[Any, jax.Array, Masks], jax.Array]
    # To that layout, outside the timing. It must be linear: its transpose brings the results back.
    arrange: Callable[[Tensors], Tensors] = lambda tensors: tensors
    masks: frozenset[str] = frozenset()  # those that change the result


VARIANTS = {
    "default": "time major, implementation=None",
    "native": 'implementation="native"',
    "xla": 'implementation="xla"',
    "batch-first": "x and y as [B, T, ...]",
    "lengths": "lengths that all equal T",
    "ragged": "lengths uniform between 1 and T",
    "short": "lengths between 1 and T that fill 0.3 of the batch",
    "resets": "a reset every 32 steps on average",
}
_PADDED = frozenset({"ragged", "short"})


def masks_of(workload: Workload, variant: str = "default") -> frozenset[str]:
    always = {"resets"} if workload.resets else set()
    return frozenset({variant} & {*_PADDED, "resets"} | always)


def ours(workload: Workload, variant: str) -> Contender:
    time_major = variant != "batch-first"
    used = masks_of(workload, variant)

    def forward(params: Any, x: jax.Array, masks: Masks) -> jax.Array:
        options: dict[str, Any] = {"time_major": time_major}
        if variant in ("native", "xla"):
            options["implementation"] = variant
        if variant in ("lengths", *_PADDED):
            options["lengths"] = masks["full" if variant == "lengths" else variant]
        if "resets" in used:
            options["resets"] = masks["resets"] if time_major else masks["resets"].T
        return getattr(jaxrnn, workload.cell)(params, x, **options)[0]

    def arrange(tensors: Tensors) -> Tensors:
        params = [[jaxrnn.Weights(**weights) for weights in layer] for layer in tensors.params]
        tensors = tensors._replace(params=params)
        return tensors if time_major else _batch_first(tensors)

    return Contender(forward, arrange, used)


def _batch_first(tensors: Tensors) -> Tensors:
    return tensors._replace(x=tensors.x.swapaxes(0, 1), y=tensors.y.swapaxes(0, 1))


def _lstm_step(weights: Any, state: tuple[Any, ...], gates: jax.Array) -> tuple[Any, ...]:
    h, c = state
    i, f, g, o = jnp.split(gates + h @ weights["recurrent"], 4, axis=-1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def _gru_step(weights: Any, state: tuple[Any, ...], gates: jax.Array) -> tuple[Any, ...]:
    (h,) = state
    xr, xz, xn = jnp.split(gates, 3, axis=-1)
    hr, hz, hn = jnp.split(h @ weights["recurrent"] + weights["recurrent_bias"][None], 3, axis=-1)
    z = jax.nn.sigmoid(xz + hz)
    return ((1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + z * h,)


def scan(workload: Workload, used: frozenset[str] | None = None, unroll: int = 8) -> Contender:
    """`lax.scan` with the input projection hoisted. It shares no code with jaxrnn."""
    used = masks_of(workload) if used is None else used
    cell, states = (_lstm_step, 2) if workload.cell == "lstm" else (_gru_step, 1)

    def one_direction(weights: Any, x: jax.Array, masks: Masks, reverse: bool) -> jax.Array:
        def step(state: Any, inputs: dict[str, jax.Array]) -> tuple[Any, jax.Array]:
            if "resets" in used:
                state = tuple(jnp.where(inputs["reset"][:, None], 0, s) for s in state)
            state = cell(weights, state, inputs["gates"])
            if used & _PADDED:  # zero is both the padding of y and a backward row's first state
                state = tuple(jnp.where(inputs["valid"][:, None], s, 0) for s in state)
            return state, state[0]

        inputs = {"gates": x @ weights["input"] + weights["bias"][None, None]}
        if "resets" in used:
            inputs["reset"] = jnp.roll(masks["resets"], -1 if reverse else 0, axis=0)
        for name in used & _PADDED:
            inputs["valid"] = jnp.arange(workload.steps)[:, None] < masks[name][None]
        zeros = (jnp.zeros((workload.batch, workload.hidden), x.dtype),) * states
        return jax.lax.scan(step, zeros, inputs, reverse=reverse, unroll=unroll)[1]

    def forward(params: Any, x: jax.Array, masks: Masks) -> jax.Array:
        for layer in params:
            x = jnp.concatenate(
                [one_direction(weights, x, masks, d == 1) for d, weights in enumerate(layer)], -1
            )
        return x

    return Contender(forward, masks=used)


def flax(workload: Workload) -> Contender:
    """`linen.RNN` over `OptimizedLSTMCell` or `GRUCell`."""
    from flax import linen

    if workload.resets:
        raise NotApplicable("no resets")

    def forward(params: Any, x: jax.Array, masks: Masks) -> jax.Array:
        kind = linen.OptimizedLSTMCell if workload.cell == "lstm" else linen.GRUCell
        # Flax traces the initialisers even here, and its orthogonal one refuses 16-bit types.
        unused = linen.initializers.zeros_init()
        core = kind(workload.hidden, param_dtype=x.dtype, recurrent_kernel_init=unused)
        rnn = linen.RNN(core, time_major=True)
        for layer in params:
            directions: list[Any] = [
                rnn.apply({"params": {"cell": cell}}, x, reverse=d == 1, keep_order=True)
                for d, cell in enumerate(layer)
            ]
            x = jnp.concatenate(directions, -1)
        return x

    def cell_params(weights: dict[str, jax.Array]) -> dict[str, Any]:
        gates = "ifgo" if workload.cell == "lstm" else "rzn"
        tree: dict[str, Any] = {}
        for index, gate in enumerate(gates):
            block = {name: jnp.split(w, len(gates), -1)[index] for name, w in weights.items()}
            i, h = {"kernel": block["input"]}, {"kernel": block["recurrent"]}
            if workload.cell == "lstm":
                h["bias"] = block["bias"]
            elif gate == "n":
                i["bias"], h["bias"] = block["bias"], block["recurrent_bias"]
            else:
                i["bias"] = block["bias"] + block["recurrent_bias"]
            tree |= {f"i{gate}": i, f"h{gate}": h}
        return tree

    def arrange(tensors: Tensors) -> Tensors:
        return tensors._replace(params=[list(map(cell_params, layer)) for layer in tensors.params])

    return Contender(forward, arrange)


def experimental(workload: Workload, dtype: Any) -> Contender:
    """`jax.experimental.rnn`, JAX's own binding of cuDNN."""
    w = workload
    if not on_gpu() or w.cell != "lstm" or w.members or dtype != jnp.float32:
        raise NotApplicable("float32 LSTM on a GPU only")
    from jax.experimental import rnn

    def forward(params: jax.Array, x: jax.Array, masks: Masks) -> jax.Array:
        zeros = jnp.zeros((w.layers * w.directions, w.batch, w.hidden), x.dtype)
        options = (w.inputs, w.hidden, w.layers, 0.0, w.directions == 2, None)
        return rnn.lstm(x, zeros, zeros, params, masks["full"], *options)[0]

    def arrange(tensors: Tensors) -> Tensors:
        cells = [weights for layer in tensors.params for weights in layer]
        matrices = [cell[name].T.ravel() for cell in cells for name in ("input", "recurrent")]
        biases = [b for cell in cells for b in (cell["bias"], jnp.zeros_like(cell["bias"]))]
        return _batch_first(tensors._replace(params=jnp.concatenate(matrices + biases)))

    return Contender(forward, arrange)
