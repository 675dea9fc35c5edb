"""What `compare` returns, how it prints, and how far apart two results are."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn._core.explain import Report

_NAMED_ERROR = 0.02  # bfloat16's rounding stays under this. Past it, a note names the array.


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One pass, run both ways."""

    error: float  # the largest ‖fused − plain‖ / ‖plain‖ of any array
    plain_seconds: float
    fused_seconds: float
    plain_bytes: int  # of scratch memory, without the arguments and results
    fused_bytes: int

    def cells(self) -> list[str]:
        seconds, sizes = (
            (self.plain_seconds, self.fused_seconds),
            (self.plain_bytes, self.fused_bytes),
        )
        return [
            f"{self.error:.1e}",
            *(f"{1e3 * s:.3f}" for s in seconds),
            f"{self.plain_seconds / self.fused_seconds:.1f}x",
            *(f"{size / 1e6:.1f}" for size in sizes),
        ]


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """A function as plain JAX and fused. It prints as a table."""

    forward: Measurement
    gradient: Measurement | None
    records: Report
    _notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = [["", "error", "plain ms", "fused ms", "speed-up", "plain MB", "fused MB"]]
        rows += [["forward", *self.forward.cells()]]
        rows += [["gradient", *self.gradient.cells()]] if self.gradient else []
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        table = ["  ".join([r[0].ljust(first), *map(str.rjust, r[1:], widths)]) for r in rows]
        return "\n".join([*table, *self._loops(), *self._notes])

    def _loops(self) -> list[str]:
        if not self.records:
            return ["fn has no scan and no layer. Python loops and associative_scan are not fused."]
        left = [record for record in self.records if record.implementation != "native"]
        lines = [f"On the kernels: {len(self.records) - len(left)} of {len(self.records)} loops."]
        for record in left:
            place = f" at {record.source}" if record.source else ""
            lines.append(f"The {record.op}{place} is not: {record.reason}.")
        return list(dict.fromkeys(lines))


def accuracy(fused: Mapping[str, Array], plain: Mapping[str, Array]) -> tuple[float, list[str]]:
    """The error of the worst array, and what a reader should know beside that number.

    NaN or infinity that both have in the same place is left out. In one alone, it is an infinite
    error.
    """
    errors, not_finite = {}, []
    for name in plain:
        actual, expected = _widened(fused[name]), _widened(plain[name])
        finite = np.isfinite(expected)
        if not finite.all():
            not_finite.append(name)
        same_elsewhere = np.array_equal(actual[~finite], expected[~finite], equal_nan=True)
        if same_elsewhere and np.isfinite(actual[finite]).all():
            errors[name] = _relative_norm(actual[finite], expected[finite])
        else:
            errors[name] = math.inf
    worst = max(errors, key=errors.__getitem__)
    notes = []
    if errors[worst] > _NAMED_ERROR:
        largest = np.nan_to_num(np.abs(_widened(plain[worst])), posinf=0).max(initial=0)
        notes.append(f"the error is that of {worst}, whose plain values reach {largest:.1e}.")
    if not_finite:
        more = f" and {len(not_finite) - 1} more" if not_finite[1:] else ""
        notes.append(f"plain JAX has NaN or infinity in {not_finite[0]}{more}.")
    return errors[worst], notes


def _widened(array: Array) -> np.ndarray:
    """The array's numbers in a row, on the host, in 64 bits."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if array.dtype == jax.dtypes.float0:  # an integer's gradient, which has no numbers
        return np.zeros(0)
    return np.asarray(array).astype(complex if jnp.iscomplexobj(array) else float).ravel()


def _relative_norm(actual: np.ndarray, expected: np.ndarray) -> float:
    if np.array_equal(actual, expected):
        return 0.0
    if not (scale := np.abs(expected).max()):
        return math.inf
    with np.errstate(over="ignore"):  # scaled, since a square may leave float64's range
        difference = np.linalg.norm(actual / scale - expected / scale)
    return float(difference / np.linalg.norm(expected / scale))
