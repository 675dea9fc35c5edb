"""Checks with no AMD card that programs lowered for ROCm name exactly the module's FFI targets."""

import re
import sys

import jax

import jaxrnn
from jaxrnn import _rocm


def lowered_targets(layer: str, dtype: str) -> set[str]:
    def loss(params: object, x: jax.Array) -> jax.Array:
        x = jaxrnn.sequence_expand(x, 2, implementation="native")
        return getattr(jaxrnn, layer)(params, x, implementation="native")[0].sum()

    init = getattr(jaxrnn, f"init_{layer}")
    params = jax.eval_shape(lambda: init(jax.random.key(0), 8, 200, dtype=dtype))
    traced = jax.jit(jax.grad(loss, (0, 1))).trace(params, jax.ShapeDtypeStruct((3, 5, 8), dtype))
    text = traced.lower(lowering_platforms=("rocm",)).as_text()
    return set(re.findall(r"custom_call @(jaxrnn_\w+)", text))


def main() -> str | None:
    jax.config.update("jax_enable_x64", True)
    exported = set(_rocm.targets())
    for layer in ("lstm", "gru", "rnn"):
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            if (lowered := lowered_targets(layer, dtype)) != exported:
                return f"{layer} in {dtype} calls {lowered}, but jaxrnn._rocm exports {exported}."
    print(f"jaxrnn._rocm exports what programs call: {', '.join(sorted(exported))}")
    return None


if __name__ == "__main__":
    sys.exit(main())
