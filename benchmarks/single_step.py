"""One LSTM step of one row, as in streaming inference, against the same cell in plain JAX.

    python -m benchmarks.single_step

"Call" is one jitted call from Python. "Loop" is one step inside a compiled loop.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxrnn

LOOP_STEPS = 100
SECONDS = 0.5


def plain_cell(params: Any, x: jax.Array, state: Any) -> Any:
    weights, (h, c) = params[0][0], state
    gates = x @ weights.input + h @ weights.recurrent + weights.bias[None]
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return h, jaxrnn.LSTMState(h, c)


STEPS: dict[str, Callable[..., Any]] = {
    "plain cell": plain_cell,
    "default": jaxrnn.lstm,
    "native": functools.partial(jaxrnn.lstm, implementation="native"),
}


def repeat(step: Callable[..., Any], count: int, params: Any, *carry: Any) -> Any:
    if count == 1:
        return step(params, *carry)
    return jax.lax.fori_loop(0, count, lambda _, carry: step(params, *carry), carry)


def microseconds(hidden: int, count: int) -> dict[str, float]:
    """Median time a step. The contenders take turns, because the differences are small."""
    params = jaxrnn.init_lstm(jax.random.key(0), hidden, hidden)
    args = (params, jnp.ones((1, hidden)), jaxrnn.zero_state(params))
    programs = {name: jax.jit(functools.partial(repeat, s, count)) for name, s in STEPS.items()}
    jax.block_until_ready([program(*args) for program in programs.values()])
    times: dict[str, list[float]] = {name: [] for name in programs}
    end = time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        for name, program in programs.items():
            start = time.perf_counter()
            jax.block_until_ready(program(*args))
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) * 1e6 / count for name, seconds in times.items()}


if __name__ == "__main__":
    for hidden in (64, 128, 256, 512):
        for way, count in (("call", 1), ("loop", LOOP_STEPS)):
            figures = (f"{name} {us:.1f}" for name, us in microseconds(hidden, count).items())
            print(f"H {hidden}, {way}, µs: {', '.join(figures)}", flush=True)
