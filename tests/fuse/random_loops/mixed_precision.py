"""Random float32 loops with a 16-bit product, in which more than the product needs float32.

The state may be a phase that grows into the hundreds, the product's sums may pass float16's range,
and a loss scale may take the sum over time of a weight's gradient past it.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from random_loops.recipes import Dice

# The new state, from the old one, the product and the input. What is reported of it follows.
CELLS = {
    "tanh": (lambda h, z, x: jnp.tanh(z + x + 1), lambda h: h),
    "gated": (lambda h, z, x: h + nn.sigmoid(x - 1) * (jnp.tanh(z + x + 1) - h), lambda h: h),
    "phase": (lambda h, z, x: h + 2 + 0.05 * jnp.sin(h + x) + 1e-4 * z, jnp.sin),
    "offset": (lambda h, z, x: 300 + 0.3 * jnp.sin(h + x) + 1e-4 * z, jnp.sin),
}


@dataclasses.dataclass(frozen=True)
class MixedLoop:
    seed: int
    steps: int
    rows: int
    hidden: int
    cell: str
    narrow: str  # the type of the product's operands
    wide_sums: bool  # whether the product asks for float32 with `preferred_element_type`
    large_sums: bool  # whether the product's operands are scaled up, and its result down again
    loss_scale: int
    transposed: bool
    reverse: bool
    chunk_size: int | None

    def arguments(self):
        rng = np.random.default_rng(self.seed)
        shapes = (self.hidden,) * 2, (self.rows, self.hidden), (self.steps, self.rows, self.hidden)
        r, h, xs = (rng.standard_normal(shape, np.float32) for shape in shapes)
        return r / np.float32(2 * self.hidden**0.5), h, xs

    def _product(self, h, r):
        if self.large_sums:
            h, r = 200 * h, 1000 * r
        h, r = h.astype(self.narrow), r.astype(self.narrow)
        options = {"preferred_element_type": jnp.float32 if self.wide_sums else None}
        z = jnp.dot(r, h.T, **options).T if self.transposed else jnp.dot(h, r, **options)
        return 5e-6 * z if self.large_sums else z.astype(jnp.float32)

    def __call__(self, r, h, xs):
        update, report = CELLS[self.cell]

        def step(h, x):
            h = update(h, self._product(h, r), x)
            return h, h

        return self.loss_scale * report(lax.scan(step, h, xs, reverse=self.reverse)[1])


def draw_loop(seed):
    dice = Dice([2, seed])
    cell, wide_sums = dice.pick([*CELLS, "tanh", "gated"]), dice.chance(0.6)
    bounded = cell in ("tanh", "gated")
    return MixedLoop(
        seed,
        steps=dice.pick([10, 100, 200] if cell == "phase" else [10, 200, 400]),
        rows=dice.pick([4, 16]),
        hidden=dice.pick([16, 32]),
        cell=cell,
        narrow=dice.pick(["float16", "float16", "bfloat16"]),
        wide_sums=wide_sums,
        large_sums=bounded and wide_sums and dice.chance(0.7),
        loss_scale=dice.pick([1000, 3000]) if bounded else dice.pick([1, 100]),
        transposed=dice.chance(0.3),
        reverse=dice.chance(0.3),
        chunk_size=dice.maybe([7, 64], 0.2),
    )
