"""The rules of a matrix product that has a faster way than `jnp.einsum` on some back end."""

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn._core import checks
from jaxrnn._core.primitive import Arrays, Operation, Shapes
from jaxrnn._core.sharding import Axes


class Letters(NamedTuple):
    """One for each axis of the operands and of the result, as in `einsum`.

    Each is in at least two of the three.
    """

    a: str
    b: str
    out: str

    @classmethod
    def parse(cls, spec: str) -> "Letters":
        return cls(*spec.replace("->", ",").split(","))

    def sizes(self, a: Any, b: Any) -> dict[str, Any]:
        return dict(zip(self.a + self.b, a.shape + b.shape, strict=True))

    def einsum(self, a: Array, b: Array, **options: Any) -> Array:
        return jnp.einsum("{},{}->{}".format(*self), a, b, **options)

    def summed_wide(self, a: Array, b: Array, **options: Any) -> Array:
        """`einsum` in the operands' type, which, like its gradients, sums in at least float32."""

        def product(a: Array, b: Array, **more: Any) -> Array:
            return self.einsum(a, b, **options, **more)

        def widened(a: Array, b: Array) -> Array:
            return product(a, b, preferred_element_type=jnp.float32).astype(a.dtype)

        if a.dtype.itemsize >= 4:
            return product(a, b)
        # XLA on a CPU sums in the result's type. Accelerators always sum in float32, and would pay
        # for a wide result with memory traffic, and with float32 operands in the gradients.
        return jax.lax.platform_dependent(a, b, cpu=widened, default=product)


class Settings(NamedTuple):
    letters: Letters
    precision: Any
    gates: str = ""  # the letters of the array that holds the gates of all steps
    features: str = ""  # the letter of the last axis of x or h
    implementation: str | None = None  # a layer's "native" asks only for its time loop

    @classmethod
    def of_layer(cls, spec: str, precision: Any) -> "Settings":
        """For x·W, which gives the gates, or the gradient of R, which takes them."""
        letters = Letters.parse(spec)
        gates = max(letters.b, letters.out, key=len)
        return cls(letters, checks.precision("matmul", precision), gates, letters.a[-1])

    def positions(self, a: Any, b: Any) -> int:
        """How many rows of the gates each set of weights has."""
        weights = next(s for s in self.letters if {self.features, self.gates[-1]} <= set(s))
        return math.prod(n for c, n in self.letters.sizes(a, b).items() if c not in weights)


def is_plain(*operands: Any) -> bool:
    """Whether these have known sizes, and lie in no mesh."""
    avals = [a if isinstance(a, jax.core.ShapedArray) else jax.typeof(a) for a in operands]
    return bool(jax.sharding.get_abstract_mesh().empty) and all(
        aval.sharding.mesh.empty and all(isinstance(size, int) for size in aval.shape)
        for aval in avals
    )


class Matmul(Operation[Settings]):
    """A subclass gives `plan` and `kernel`."""

    bilinear = True
    optional = True  # XLA partitions its own products, and an export should name few targets

    def multiply(self, settings: Settings, a: Array, b: Array) -> Any:
        return self(settings, a, b)[0]

    def label(self, settings: Settings, transposed: bool = False) -> str:
        return "matmul"

    def results(self, settings: Settings, /, *operands: Any) -> Shapes:
        sizes = settings.letters.sizes(*operands)
        shape = tuple(sizes[label] for label in settings.letters.out)
        return [jax.ShapeDtypeStruct(shape, operands[0].dtype)]

    def axes(self, settings: Settings) -> tuple[Sequence[Axes], Sequence[Axes]]:
        kept = settings.letters.out
        a, b, out = (tuple(c if c in kept else None for c in side) for side in settings.letters)
        return [a, b], [out]

    def with_mapped_axis(self, settings: Settings, mapped: Sequence[bool]) -> tuple[Settings, str]:
        a, b, out = settings.letters
        label = min(set(string.ascii_letters) - set(a + b))
        letters = Letters(label * mapped[0] + a, label * mapped[1] + b, label + out)
        return settings._replace(letters=letters), label

    def reference(self, settings: Settings, /, *operands: Any) -> Arrays:
        return [settings.letters.summed_wide(*operands, precision=settings.precision)]

    def transpose(self, settings: Settings, cotangents: Arrays, *operands: Any) -> Arrays | None:
        (a, b), (cotangent,), letters = operands, cotangents, settings.letters
        if cotangent is None:
            return None
        if isinstance(a, jax.core.ShapedArray):
            of_a = settings._replace(letters=Letters(letters.out, letters.b, letters.a))
            return self.multiply(of_a, cotangent, b), None
        of_b = settings._replace(letters=Letters(letters.a, letters.out, letters.b))
        return None, self.multiply(of_b, a, cotangent)
