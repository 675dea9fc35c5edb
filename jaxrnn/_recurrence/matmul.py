"""The rules of a matrix product that has a faster way than `jnp.einsum` on some back end."""

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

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


class Settings(NamedTuple):
    letters: Letters
    precision: Any
    gates: str = ""  # the letters of the array that holds the gates of all steps
    implementation: str | None = None  # a layer's "native" asks only for its time loop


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
        return [settings.letters.einsum(*operands, precision=settings.precision)]

    def transpose(self, settings: Settings, cotangents: Arrays, *operands: Any) -> Arrays | None:
        (a, b), (cotangent,), letters = operands, cotangents, settings.letters
        if cotangent is None:
            return None
        if isinstance(a, jax.core.ShapedArray):
            of_a = settings._replace(letters=Letters(letters.out, letters.b, letters.a))
            return self.multiply(of_a, cotangent, b), None
        of_b = settings._replace(letters=Letters(letters.a, letters.out, letters.b))
        return None, self.multiply(of_b, a, cotangent)
