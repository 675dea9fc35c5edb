"""Runs the chain of keys of a loop that samples on a row kernel, where the device has those.

Example: a decoder begins each step with `key, own = split(key)`. That is a stage of its own, and as
a scan it would take a GPU longer than all the decoder's products do.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxrnn._core.jaxprs import Arrays, Obstacle
from jaxrnn._cost.rates import Machine
from jaxrnn._fuse.graph import SEARCHES
from jaxrnn._fuse.split import SplitLoop, Stage
from jaxrnn._rows import operation
from jaxrnn._rows.lowering import RowOptions
from jaxrnn._rows.scans import on_row_kernels

Scan = Callable[..., tuple[Arrays, Arrays]]  # as `lax.scan`


def scan_for(split: SplitLoop, stage: Stage) -> Scan:
    """What runs a stage that is no cell.

    A loop that draws only masks or noise keeps XLA's scan, so its export needs no further call.
    """
    platform = Machine.default().platform
    samples = any(node.name in SEARCHES for other in split.stages for node in other.nodes)
    splits = any(node.name == "random_split" for node in stage.nodes) and not stage.has_floats
    if not (samples and splits and platform in operation.PLATFORMS):
        return lax.scan

    def scan(step: Callable[..., Any], first: Arrays, xs: Arrays, *options: Any) -> Any:
        written = jax.make_jaxpr(lambda *a: lax.scan(step, *a, *options))(first, xs)
        try:
            taken = on_row_kernels(written, RowOptions(platform, None, split.source))
        except Obstacle:  # as for keys of another generator
            taken = written
        results = jaxpr_as_fun(taken)(*first, *xs)
        return results[: len(first)], results[len(first) :]

    return scan
