"""Times the training of loops with a matrix state, beside both scans and hand-written kernels.

    python -m benchmarks.matrix_states
    python -m benchmarks.matrix_states --longer 10 --ways fused peer

The peer is the package jax-linear-attention, if it is installed and the card is a Hopper. It gets
the same numbers in its own layout, with its gates already computed. Its Mamba is in float32, as all
else here is. Its other two kernels take only bfloat16.
"""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxrnn
from benchmarks import report, timing
from benchmarks.corpus import matrices, measure
from benchmarks.corpus.parts import Draw, Size, Tree
from benchmarks.report import Record
from benchmarks.row_kernels import unrolled

WAYS = ("plain", "unrolled", "fused", "peer")


def _peers_inputs(loop: str, arrays: Tree) -> tuple[str, dict[str, Array]]:
    """The kind of `jla.ops.linear_attention` that computes the loop, and its arguments."""
    if loop == "selective_scan":
        u, dt, write, read = (jnp.swapaxes(x, 0, 1) for x in arrays[1:])
        return "mamba1", {"q": read, "k": write, "v": u, "dt": dt, "a": -jnp.asarray(arrays[0])}
    wide = [jnp.swapaxes(x, 0, 1) for x in arrays]
    narrow = [x.astype(jnp.bfloat16) for x in wide]
    if loop == "matrix_memory":
        return "gla", dict(zip("qkv", narrow, strict=False)) | {"g": jax.nn.log_sigmoid(wide[3])}
    read, _, key, value, erase = narrow
    decay = jax.nn.log_sigmoid(wide[1] + 3)
    return "rwkv7", {"q": read, "k": key, "v": value, "w": decay, "a": erase, "b": -erase / 2}


def _peer(kind: str, inputs: dict[str, Array]) -> Array:
    ops = importlib.import_module("jla.ops")
    return ops.linear_attention(kind, **inputs, scale=1.0, impl="mosaic_gpu")[0]  # type: ignore[no-any-return]


class Trained(NamedTuple):
    """One way to train one loop."""

    call: Callable[[], Tree]  # gives the outputs, and the gradients
    scratch: int  # bytes


def build(loop: str, way: str, size: Size, longer: int) -> Trained:
    fn, (arrays,) = matrices.TABLE[loop].make(size, Draw())
    arrays = [np.concatenate([a] * longer) if a.ndim > 2 else a for a in arrays]
    if way == "peer":
        kind, arrays = _peers_inputs(loop, arrays)
        fn = functools.partial(_peer, kind)
    elif way != "plain":
        fn = unrolled(fn) if way == "unrolled" else jaxrnn.fuse(fn)

    def train(arrays: Tree, cotangent: Array) -> Tree:
        y, pull_back = jax.vjp(fn, arrays)
        return y, pull_back(cotangent)

    like = jax.eval_shape(fn, arrays)
    args = jax.device_put((arrays, Draw().normal(*like.shape).astype(like.dtype)))
    compiled = jax.jit(train).lower(*args).compile()
    scratch = compiled.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
    return Trained(functools.partial(compiled, *args), scratch)


def run(loop: str, ways: list[str], size: Size, longer: int) -> Record:
    """Each way's error is against the first. The peer's is that of its outputs alone."""
    record: Record = {"loop": loop}
    first = None
    for way in ways:
        trained = build(loop, way, size, longer)
        results = jax.block_until_ready(trained.call())
        ms = timing.time_jax(trained.call)
        first = first or jax.device_get(results)
        pair = (results[0].swapaxes(0, 1), first[0]) if way == "peer" else (results, first)
        record |= {f"{way}_ms": ms, f"{way}_bytes": trained.scratch}
        record[f"{way}_error"] = measure.error(*pair)
    return record


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.matrix_states",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    has_peer = timing.on_gpu() and importlib.util.find_spec("jla") is not None
    parser.add_argument("--loops", nargs="+", choices=matrices.TABLE, default=list(matrices.TABLE))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS[: 3 + has_peer]))
    parser.add_argument("--longer", type=int, default=1, help="so many times the steps")
    args = parser.parse_args(argv)
    if args.ways[0] == "peer":
        parser.error("--ways: put another way before the peer, to compare its outputs with")
    size: Size = "real" if timing.on_gpu() else "tiny"
    lines = []
    for loop in args.loops:
        record = run(loop, args.ways, size, args.longer)
        for way in args.ways:
            ms, scratch, error = (record[f"{way}_{key}"] for key in ("ms", "bytes", "error"))
            lines.append(
                [loop, way, report.digits(ms), report.digits(scratch, 1e6), f"{error:.0e}"]
            )
    print(report.table(lines, ["Loop", "Way", "ms", "Scratch, MB", "Error"], "pipe", left=2))


if __name__ == "__main__":
    main(sys.argv[1:])
