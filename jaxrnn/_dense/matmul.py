"""The primitive for a matrix product that some back end runs faster than `jnp.einsum`.

The *method* is chosen while tracing, for the default device, and serves the product's gradients
too. Wherever it does not fit after all, as on another platform or after some `vmap`s, on several
devices and in `jax.export`, the primitive lowers to the plain product.
"""

import string
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxrnn._core import tuning
from jaxrnn._core.primitive import Arrays, Operation, Plan, Shapes
from jaxrnn._core.sharding import Axes
from jaxrnn._dense import cpu_matmul, cuda_matmul, half_matmul
from jaxrnn._dense.einsum import Einsum, Shaped, is_plain
from jaxrnn._runtime import native

Method = Literal[
    "cpu",  # our own kernel: see `cpu_matmul`
    "scaled",  # float32 as float16 under powers of two, on CUDA: see `half_matmul`
    "arranged",  # XLA's product of padded operands, on CUDA: see `cuda_matmul`
    "narrowed",  # float32 arrays that hold float16 numbers, multiplied as float16 on CUDA
]


class MatmulSettings(NamedTuple):
    einsum: Einsum
    method: Method
    precision: lax.PrecisionLike  # resolved, so that it no longer follows JAX's default
    implementation: str | None = None  # a layer's "native" asks only for its time loop


def method_for(
    einsum: Einsum, a: Array, b: Array, precision: lax.PrecisionLike, as_half: bool = True
) -> Method | None:
    """The fastest for x·W, or the gradient of R, on the default device. None: `jnp.einsum`."""
    platform = native.platform_of(native.default_device())
    if platform == "cpu" and cpu_matmul.gains(einsum, a, b):
        return "cpu"
    if not (cuda_matmul.is_usable(platform) and is_plain(a, b)):
        return None
    as_half = as_half and half_matmul.has_tensor_cores(platform)
    if as_half and half_matmul.gains(einsum, a, b, precision):
        return "scaled"
    return "arranged" if einsum.positions(a, b) >= tuning.ARRANGED_POSITIONS else None


def matmul(settings: MatmulSettings, a: Array, b: Array) -> Array:
    """The product of two arrays of one dtype."""
    fits = settings.method != "cpu" or cpu_matmul.gains(settings.einsum, a, b)
    result: Array = (_matmul if fits else _matmul.reference)(settings, a, b)[0]
    return result


class _Matmul(Operation[MatmulSettings]):
    bilinear = True
    optional = True  # XLA partitions its own products, and an export should name few targets

    def label(self, settings: MatmulSettings, transposed: bool = False) -> str:
        return "matmul"

    def is_reported(self, settings: MatmulSettings) -> bool:
        return settings.method == "cpu"  # XLA multiplies the others either way

    def results(self, settings: MatmulSettings, /, *operands: Shaped) -> Shapes:
        sizes = settings.einsum.sizes(*operands)
        return [jax.ShapeDtypeStruct([sizes[c] for c in settings.einsum.out], operands[0].dtype)]

    def axes(self, settings: MatmulSettings) -> tuple[Sequence[Axes], Sequence[Axes]]:
        kept = settings.einsum.out
        a, b, out = (tuple(c if c in kept else None for c in side) for side in settings.einsum[:3])
        return [a, b], [out]

    def with_mapped_axis(
        self, settings: MatmulSettings, mapped: Sequence[bool]
    ) -> tuple[MatmulSettings, str]:
        a, b, out, *rest = settings.einsum
        label = min(set(string.ascii_letters) - set(a + b))
        einsum = Einsum(label * mapped[0] + a, label * mapped[1] + b, label + out, *rest)
        return settings._replace(einsum=einsum), label

    def transpose(self, settings: MatmulSettings, cotangents: Arrays, *pair: Array) -> Arrays:
        (a, b), (cotangent,), einsum = pair, cotangents, settings.einsum
        if cotangent is None:
            return None, None
        if isinstance(a, ShapedArray):
            of_a = settings._replace(einsum=einsum._replace(a=einsum.out, out=einsum.a))
            return matmul(of_a, cotangent, b), None
        of_b = settings._replace(einsum=einsum._replace(b=einsum.out, out=einsum.b))
        return None, matmul(of_b, a, cotangent)

    def reference(self, settings: MatmulSettings, /, *operands: Array) -> Arrays:
        return [settings.einsum.summed_wide(*operands, precision=settings.precision)]

    def plan(self, settings: MatmulSettings, platform: str, /, *operands: Shaped) -> Plan:
        einsum, method = settings.einsum, settings.method
        if method == "cpu":
            return cpu_matmul.plan(platform, einsum, *operands)
        if method == "scaled":
            return Plan(method if half_matmul.fits(platform, einsum, *operands) else None, "")
        return Plan(method if cuda_matmul.is_usable(platform) else None, "")

    def kernel(self, settings: MatmulSettings, platform: str, /, *operands: Array) -> Arrays:
        (a, b), einsum = operands, settings.einsum
        match settings.method:
            case "cpu":
                return [cpu_matmul.product(einsum, a, b)]
            case "scaled":
                return [half_matmul.gradient(einsum, a, b)]
            case "arranged":
                return [cuda_matmul.product(einsum, a, b, precision=settings.precision)]
        # XLA cancels these casts against those that made the operands float32.
        return [einsum(a.astype(jnp.float16), b.astype(jnp.float16), **half_matmul.IN_FLOAT32)]


_matmul = _Matmul("own_matmul")
