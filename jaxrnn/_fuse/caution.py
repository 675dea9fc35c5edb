"""Keeps `fuse`'s promise of time on a GPU whatever float32 values a loop meets.

The kernels and the products around them multiply float32 as float16, and do again in a slower way
what has lost its digits. No shape shows whether they will, so the estimate assumes that they do.
Where that would break the promise, the loop gives up some of its usual speed.

Example: an LSTM with 64 rows and 512 units and features trains in a tenth of the plain scan's time,
and in 0.6 of it on the worst values, so it gives up nothing. With 512 rows and 1024 units and
features those would take 1.4 times the scan's time, so its products stay TF32.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr

from jaxrnn._core import tuning
from jaxrnn._cost.estimate import Estimate, estimate
from jaxrnn._cost.rates import Machine
from jaxrnn._dense.arrays import NO_CAUTION, Caution


def promised_nanoseconds(as_written: Estimate, unrolled: bool, machine: Machine) -> float:
    """The most that a loop may take. The estimate is often high for an `unrolled` forward pass."""
    share = tuning.UNROLLED_BYTE_SHARE if unrolled else 1
    work = {n: count * (share if n.endswith("byte") else 1) for n, count in as_written.work.items()}
    return tuning.PROMISED_SHARE * machine.nanoseconds(work) + tuning.PROMISED_NANOSECONDS


def backup_unroll(as_written: Estimate, steps: int, unroll: int) -> int:
    """How often to unroll XLA's scan as the backup of a loop that is unrolled `unroll` times.

    Where a step is short, unrolling it further wins back the time of asking the host.
    """
    is_short = as_written.nanoseconds < tuning.WINDOW_SHORT_NANOSECONDS * steps
    return min(max(unroll, tuning.WINDOW_UNROLL if is_short else 1), tuning.WINDOW_MOST_UNROLL)


class Candidate(NamedTuple):
    caution: Caution
    usual: Estimate
    longest: float  # its nanoseconds on the worst values, with any margin


def least_caution(
    trace: Callable[[Caution], ClosedJaxpr],
    machine: Machine,
    promised: float,
    unroll: int | None,
) -> Candidate | None:
    """The fastest on usual values of those that keep the promise, or else the nearest to it.

    `unroll` is a `backup_unroll`, or None for a gradient, which cannot run in windows. Gives None
    if the loop needs no caution.
    """
    at_worst = dataclasses.replace(machine, worst_values=True)
    worst = estimate(trace(NO_CAUTION), at_worst)
    hands_over, redoes = (worst.work[n] > 0 for n in ("backup_microsecond", "redone_multiply_add"))
    if not (hands_over or redoes) or tuning.WORST_MARGIN * worst.nanoseconds <= promised:
        return None

    def candidate(caution: Caution) -> Candidate:
        usual, longest = (estimate(trace(caution), m) for m in (machine, at_worst))
        if caution.one_window:
            margin = tuning.ONE_WINDOW_MARGIN
        elif longest.work["redone_multiply_add"] or (unroll and not caution.backup_unroll):
            margin = tuning.WORST_MARGIN
        else:
            # This is a forward pass in windows, or a gradient. The first ends in a scan like the
            # user's, so both estimates err alike. The second has measured below its estimate.
            margin = 1
        return Candidate(caution, usual, margin * longest.nanoseconds)

    cautions = [NO_CAUTION]
    if hands_over and unroll:
        cautions += [Caution(unroll, one_window=True), Caution(unroll)]
    if redoes:
        cautions += [caution._replace(tf32_products=True) for caution in cautions]
    return min(
        map(candidate, cautions), key=lambda c: (max(c.longest, promised), c.usual.nanoseconds)
    )
