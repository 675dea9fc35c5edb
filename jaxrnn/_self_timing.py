"""The timings that `python -m jaxrnn` prints for a GPU, which tell how an untested card behaves."""

import functools
from typing import NamedTuple

import jax

import jaxrnn


class Workload(NamedTuple):
    """An LSTM with as many inputs as units."""

    dtype: str
    steps: int
    batch: int
    hidden: int


# Weights that fit one block, a small team of blocks, and a large one.
WORKLOADS = (
    Workload("bfloat16", 128, 256, 128),
    Workload("float32", 128, 32, 256),
    Workload("float16", 256, 64, 512),
)


def report(workload: Workload) -> str:
    """The kernels' time beside the scan's, and whether the planner would have chosen the faster."""
    dtype, steps, batch, hidden = workload
    params = jaxrnn.init_lstm(jax.random.key(0), hidden, hidden, dtype=dtype)
    x = jax.random.normal(jax.random.key(1), (batch, steps, hidden), dtype)
    times = jaxrnn.compare(functools.partial(jaxrnn.lstm, implementation="native"), params, x)
    (default,) = jaxrnn.explain(jaxrnn.lstm, params, x)
    lines = [f"  lstm {dtype} T={steps} B={batch} H={hidden}"]
    for name, measured in (("forward", times.forward), ("gradient", times.gradient)):
        if measured:
            ours, scan = 1e3 * measured.fused_seconds, 1e3 * measured.plain_seconds
            lines.append(f"    {name:8} {ours:.3f} ms, scan {scan:.3f} ms, {scan / ours:.1f}x")
    lines.append(f"    default: {default.kernel or default.implementation} ({default.reason})")
    return "\n".join(lines)
