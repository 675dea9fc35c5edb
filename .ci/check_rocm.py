"""Checks with no AMD card that programs lowered for ROCm name exactly the module's FFI targets."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import jax
import jax.numpy as jnp
from cards import amd_card, as_if_on

import jaxrnn
from jaxrnn import _rocm


def targets(loss: Callable[..., jax.Array], weights: object, dtype: str) -> set[str]:
    x = jax.ShapeDtypeStruct((3, 5, 8), dtype)
    traced = jax.jit(jax.grad(loss, (0, 1))).trace(weights, x)
    text = traced.lower(lowering_platforms=("rocm",)).as_text()
    return set(re.findall(r"custom_call @(jaxrnn_\w+)", text))


def layer_targets(layer: str, dtype: str) -> set[str]:
    def loss(params: object, x: jax.Array) -> jax.Array:
        x = jaxrnn.sequence_expand(x, 2, implementation="native")
        return getattr(jaxrnn, layer)(params, x, implementation="native")[0].sum()

    init = getattr(jaxrnn, f"init_{layer}")
    params = jax.eval_shape(lambda: init(jax.random.key(0), 8, 200, dtype=dtype))
    return targets(loss, params, dtype)


def row_targets(dtype: str) -> set[str]:
    """The targets of a loop that only a row kernel takes, because its step holds a `cumsum`."""

    @jaxrnn.fuse(implementation="native")
    def running_sums(gain: jax.Array, xs: jax.Array) -> jax.Array:
        def step(h: jax.Array, x: jax.Array) -> tuple[jax.Array, None]:
            return jnp.tanh(gain * jnp.cumsum(h, axis=1) + x), None

        return jax.lax.scan(step, xs[0], xs)[0].sum()

    # `fuse` offers row kernels only where the default device is a GPU.
    with as_if_on(amd_card("gfx942", 304), "rocm"):
        return targets(running_sums, jax.ShapeDtypeStruct((8,), dtype), dtype)


def main() -> str | None:
    jax.config.update("jax_enable_x64", True)
    exported = set(_rocm.targets())
    for dtype in ("float16", "bfloat16", "float32", "float64"):
        of_rows = row_targets(dtype)
        for layer in ("lstm", "gru", "rnn"):
            if (lowered := layer_targets(layer, dtype) | of_rows) != exported:
                return (
                    f"{layer} and a fused loop in {dtype} call {lowered}, "
                    f"but jaxrnn._rocm exports {exported}."
                )
    print(f"jaxrnn._rocm exports what programs call: {', '.join(sorted(exported))}")
    return None


if __name__ == "__main__":
    sys.exit(main())
