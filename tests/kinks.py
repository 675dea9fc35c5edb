"""Inputs that keep clear of the kinks of ReLU and `cell_clip`, where rounding flips a mask."""

import jax
import numpy as np
from oracle import oracle

MARGIN = 0.05  # as in native/reference.h


def clear_of_kinks(problem):
    """A problem like this one-layer one, in which no unit comes within `MARGIN` of a kink.

    x gets one feature for each gate of each direction, so that a unit can be moved alone.
    """
    (layer,), rng = problem.params, np.random.default_rng(0)
    inputs, width = layer[0].input.shape
    real = problem.options.get("dtype", problem.x.dtype)
    own = np.split(np.eye(len(layer) * width, dtype=layer[0].input.dtype), len(layer), axis=1)
    params = (
        tuple(
            w._replace(input=np.concatenate([w.input, part]))
            for w, part in zip(layer, own, strict=True)
        ),
    )
    rounded = jax.tree.map(lambda a: a.astype(real), params)
    x = np.pad(problem.x, [(0, 0)] * (problem.x.ndim - 1) + [(0, len(layer) * width)])
    options = problem.options | {"lengths": problem.lengths, "resets": problem.resets}
    options |= {"mask": problem.mask, "reset_state": problem.reset_state}
    options |= {"merge": "concat", "near_kink": MARGIN}
    for _ in range(500):
        (near, _), _ = oracle(problem.layer, rounded, x.astype(real), problem.state, **options)
        if not near.any():
            return problem.replace(params=params, x=x)
        gates = len(layer) * width // near.shape[-1]
        near = np.concatenate([np.tile(d, gates) for d in np.split(near, len(layer), -1)], -1)
        x[..., inputs:] += (near * rng.normal(0, 4 * MARGIN, near.shape)).astype(x.dtype)
    raise AssertionError("some unit stays near a kink")
