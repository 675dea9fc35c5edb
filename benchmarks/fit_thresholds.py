"""Measures whether the thresholds of jaxrnn/_core/tuning.py lie where they should on this machine.

    python -m benchmarks.fit_thresholds HALF_COLUMNS --workloads lstm:T=128,B=64,H=128/256/384

Each threshold is halved and doubled. Wherever that changes a workload's program, both programs are
timed. A ratio under 1 means that the changed one is faster, or smaller. The numbers of `fuse`'s
estimate decide nothing in these layers: `benchmarks.fit_rates` judges those.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from unittest import mock

import jax

from benchmarks import contenders, timing, workloads
from benchmarks.workloads import Masks, Tensors, Workload
from jaxrnn._core import tuning

THRESHOLDS = [k for k, v in vars(tuning).items() if k.isupper() and isinstance(v, int | float)]


def compare(workload: Workload, dtype: str, training: bool, names: list[str]) -> Iterator[str]:
    """A line for each change of a threshold that gives the pass another program."""
    layer = contenders.ours(workload, "default")
    forward = jax.vmap(layer.forward) if workload.members else layer.forward
    drawn, masks = jax.jit(workloads.draw, static_argnums=0)(workload)
    tensors = jax.tree.map(lambda a: a.astype(dtype), layer.arrange(drawn))

    def run(t: Tensors, masks: Masks) -> object:
        if not training:
            return forward(t.params, t.x, masks)
        y, pull_back = jax.vjp(lambda params, x: forward(params, x, masks), t.params, t.x)
        return y, pull_back(t.y)

    def lower() -> jax.stages.Lowered:
        jax.clear_caches()  # a trace has read the thresholds
        return jax.jit(run).lower(tensors, masks)

    def measure(lowered: jax.stages.Lowered) -> tuple[float, int]:
        program = lowered.compile()
        jax.block_until_ready(program(tensors, masks))
        scratch = getattr(program.memory_analysis(), "temp_size_in_bytes", 0)
        return timing.time_jax(program, tensors, masks), max(scratch, 1)

    usual, before, which = lower(), None, "train" if training else "infer"
    for name, factor in itertools.product(names, (0.5, 2)):
        value = getattr(tuning, name)
        with mock.patch.object(tuning, name, changed := type(value)(factor * value)):
            other = lower()
        if other.as_text() != usual.as_text():
            before, after = before or measure(usual), measure(other)
            yield (
                f"{name} = {changed}: {workload.name}, {dtype}, {which}: "
                f"time {after[0] / before[0]:.2f}, scratch memory {after[1] / before[1]:.2f}"
            )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.fit_thresholds",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="THRESHOLD", help="default: all")
    parser.add_argument("--workloads", nargs="+", default=["all" if timing.on_gpu() else "cpu"])
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    args = parser.parse_args(argv)
    if unknown := set(args.names) - set(THRESHOLDS):
        parser.error(f"{', '.join(sorted(unknown))} is not one of {', '.join(THRESHOLDS)}")
    chosen = [workload for text in args.workloads for workload in workloads.parse(text)]
    for workload, dtype, training in itertools.product(chosen, args.dtypes, (False, True)):
        for line in compare(workload, dtype, training, args.names or THRESHOLDS):
            print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
