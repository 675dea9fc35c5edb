"""Trains an LSTM with its batch split over every device of one or several processes.

The model learns to repeat its input two steps later. On all the devices of this machine:

    python examples/data_parallel.py

On two processes, which print the same losses:

    export JAX_PLATFORMS=cpu
    python examples/data_parallel.py --coordinator 127.0.0.1:29500 --processes 2 --rank 0 &
    python examples/data_parallel.py --coordinator 127.0.0.1:29500 --processes 2 --rank 1

For several machines, run one process on each, and give the address of the one with rank 0.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxrnn

STEPS, FEATURES, HIDDEN, DELAY = 20, 4, 32, 2
OPTIMIZER = optax.adam(2e-2)


def loss(params: Any, x: jax.Array, lengths: jax.Array) -> jax.Array:
    y, _ = jaxrnn.lstm(params["lstm"], x, lengths=lengths)
    errors = (y[:, DELAY:] @ params["head"] - x[:, :-DELAY]) ** 2
    scored = jnp.arange(DELAY, STEPS) < lengths[:, None]
    return errors.mean(where=scored[..., None])


@jax.jit
def update(params: Any, moments: Any, x: jax.Array, lengths: jax.Array) -> tuple[Any, Any, Any]:
    # Nothing here names a device. Each runs the kernels on its own rows of x, and JAX adds up
    # the gradients of the weights.
    value, gradients = jax.value_and_grad(loss)(params, x, lengths)
    changes, moments = OPTIMIZER.update(gradients, moments)
    return optax.apply_updates(params, changes), moments, value


@jax.jit
def start() -> tuple[Any, Any]:
    lstm = jaxrnn.init_lstm(jax.random.key(0), FEATURES, HIDDEN)
    params = {"lstm": lstm, "head": jnp.zeros((HIDDEN, FEATURES))}
    return params, OPTIMIZER.init(params)


def train(updates: int, batch: int) -> None:
    params, moments = start()
    rng = np.random.default_rng(0)
    for count in range(1, updates + 1):
        # Every process draws the same batch, and keeps the rows of its own devices. With data
        # that is split already, use jax.make_array_from_process_local_data.
        x = rng.standard_normal((batch, STEPS, FEATURES), np.float32)
        lengths = rng.integers(STEPS // 2, STEPS + 1, batch, np.int32)
        rows = jax.device_put((x, lengths), P("data"))
        if count == 1:
            print(jaxrnn.explain(update, params, moments, *rows))
        params, moments, value = update(params, moments, *rows)
        if count % 10 == 0 or count in (1, updates):
            print(f"update {count}: loss {float(value):.6f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where rank 0 listens")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--batch", type=int, default=64, help="rows over all devices")
    options = parser.parse_args()
    if not 0 <= options.rank < options.processes:
        parser.error(f"--rank {options.rank} must be at least 0 and less than --processes")
    if options.processes > 1:
        if options.coordinator is None:
            parser.error("--processes needs --coordinator, such as 127.0.0.1:29500")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.rank,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
        )
    devices = jax.device_count()
    if options.batch < 1 or options.batch % devices:
        parser.error(f"--batch {options.batch} must be a positive multiple of {devices} devices")
    print(f"{options.batch // devices} rows on each of {devices} devices")
    with jax.set_mesh(jax.make_mesh((devices,), ("data",), (AxisType.Auto,))):
        train(options.updates, options.batch)


if __name__ == "__main__":
    main()
