"""Describes a product of two arrays by a letter for each axis, as `jnp.einsum` does."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import AbstractValue, ShapedArray

Shaped = Array | ShapedArray


class Matrices(NamedTuple):
    """A product as `sets * directions` matrix products, which is how our kernels take it.

    The result is [sets, directions, rows, columns]. `a` is [sets, rows, directions, depth] and `b`
    is [sets, depth, directions, columns]. A transposed one swaps its second and its last axis.
    """

    sets: int
    directions: int
    rows: int
    columns: int
    depth: int
    transposed_a: bool
    transposed_b: bool


class Einsum(NamedTuple):
    """The letters of both operands and of the result. Each is in at least two of the three.

    The last two fields stay the same in the product's gradients and under `vmap`. For example, x·W
    is "ijk,kdw->ijdw", and the gradient of x is "ijdw,kdw->ijk". In both, the gates are "ijdw" and
    the features "k".
    """

    a: str
    b: str
    out: str
    gates: str  # the array that holds the gates of all steps, or their gradient
    features: str  # the last axis of x or h

    @classmethod
    def parse(cls, spec: str) -> "Einsum":
        """From x·W, which gives the gates, or from the gradient of R, which takes them second."""
        a, b, out = spec.replace("->", ",").split(",")
        return cls(a, b, out, max(b, out, key=len), a[-1])

    def __call__(self, a: Array, b: Array, **options: Any) -> Array:
        return jnp.einsum(f"{self.a},{self.b}->{self.out}", a, b, **options)

    def summed_wide(self, a: Array, b: Array, **options: Any) -> Array:
        """The product in the operands' type. It and its gradients sum in at least float32."""

        def product(a: Array, b: Array, **more: Any) -> Array:
            return self(a, b, **options, **more)

        def widened(a: Array, b: Array) -> Array:
            return product(a, b, preferred_element_type=jnp.float32).astype(a.dtype)

        if a.dtype.itemsize >= 4:
            return product(a, b)
        # XLA on a CPU sums in the result's type. Accelerators always sum in float32, and would pay
        # for a wide result with memory traffic, and with float32 operands in the gradients.
        return jax.lax.platform_dependent(a, b, cpu=widened, default=product)

    def sizes(self, a: Shaped, b: Shaped) -> dict[str, int]:
        return dict(zip(self.a + self.b, a.shape + b.shape, strict=True))

    def positions(self, a: Shaped, b: Shaped) -> int:
        """How many rows of the gates each set of weights has: the batch times the steps."""
        weights = next(s for s in self[:3] if {self.features, self.gates[-1]} <= set(s))
        return math.prod(n for c, n in self.sizes(a, b).items() if c not in weights)

    def as_matrices(self, a: Shaped, b: Shaped) -> Matrices | None:
        """None if the axes do not lie as `Matrices` needs them. Axes of size 1 may lie anywhere."""
        sizes = self.sizes(a, b)
        of_a, of_b, of_out = ([c for c in letters if sizes[c] != 1] for letters in self[:3])
        rows, depth = ([c for c in of_a if c not in other] for other in (of_b, of_out))
        columns = [c for c in of_b if c not in of_a]
        batch = [c for c in of_out if c in of_a and c in of_b]
        leading = min(map(of_a.index, rows + depth), default=0)
        sets, directions = batch[:leading], batch[leading:]
        plain_a, plain_b = sets + rows + directions + depth, sets + depth + directions + columns
        fits_a = of_a in (plain_a, sets + depth + directions + rows)
        fits_b = of_b in (plain_b, sets + columns + directions + depth)
        if not (fits_a and fits_b and of_out == batch + rows + columns):
            return None
        groups = sets, directions, rows, columns, depth
        counts = (math.prod(sizes[c] for c in group) for group in groups)
        return Matrices._make([*counts, of_a != plain_a, of_b != plain_b])


def is_plain(*operands: Array | AbstractValue) -> bool:
    """Whether these have known sizes, and lie in no mesh."""
    avals = [a if isinstance(a, ShapedArray) else jax.typeof(a) for a in operands]
    return bool(jax.sharding.get_abstract_mesh().empty) and all(
        aval.sharding.mesh.empty and all(isinstance(size, int) for size in aval.shape)
        for aval in avals
    )
