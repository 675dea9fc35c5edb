"""Prices work: counts of launches, bytes and operations, by their names in `tuning.RATES`.

Example: `{"launch": 1, "byte": 8e6, "cheap": 1e6}` is the work of adding 1 to a million floats.
"""

import collections
import dataclasses
import os
from collections.abc import Mapping

from jaxrnn._core import tuning
from jaxrnn._runtime import native
from jaxrnn._step.operations import OPERATIONS, of_primitive

Work = collections.defaultdict[str, float]  # a name in `tuning.RATES` -> how many of them

# The rate of each operation of a kernel's program, by its name there.
PROGRAM_RATES = {op.spelling: op.cost for op in OPERATIONS.values()}
# XLA's work that a GPU's multiprocessors share, so that a smaller card takes longer over it.
_THROUGHPUT = frozenset({"multiply_add", "vector_multiply_add", "near_byte", "byte", "far_byte"})


@dataclasses.dataclass(frozen=True)
class Machine:
    """The device for which to estimate."""

    platform: str  # as lowering rules spell it
    cores: int = 1  # of a CPU
    multiprocessors: int = tuning.RATED_MULTIPROCESSORS  # of a GPU
    own_rates: tuple[tuple[str, float], ...] = ()  # in the place of those in `tuning.RATES`

    @classmethod
    def default(cls) -> "Machine":
        platform = native.platform_of(native.default_device())
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return cls(platform, len(usable) if usable else os.cpu_count() or 1)

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    def nanoseconds(self, work: Mapping[str, float]) -> float:
        slowdown = tuning.RATED_MULTIPROCESSORS / self.multiprocessors
        own, total = dict(self.own_rates), 0.0
        for name, count in work.items():
            rate = own.get(name, tuning.RATES[name][not self.is_cpu])
            total += rate * count * (slowdown if name in _THROUGHPUT else 1)
        return total

    def threads(self, nanoseconds: float) -> int:
        """How many threads share a task that would take one thread so long."""
        shares = int(nanoseconds / tuning.THREAD_NANOSECONDS)
        return max(1, min(self.cores, shares)) if self.is_cpu else 1

    def byte(self, array_bytes: float) -> str:
        """The rate of a byte in an array of that size."""
        near, far = tuning.NEAR_BYTES[not self.is_cpu], tuning.FAR_BYTES
        return "near_byte" if array_bytes <= near else "byte" if array_bytes <= far else "far_byte"


def no_work() -> Work:
    return collections.defaultdict(float)


def add(total: Work, work: Mapping[str, float], times: float = 1) -> None:
    for name, count in work.items():
        total[name] += count * times


def shared(work: Mapping[str, float], threads: int) -> Work:
    """The share of `work` that falls to each of so many threads, and the cost of waking them."""
    part, gain = no_work(), 1 + (threads - 1) * tuning.FURTHER_THREAD
    for name, count in work.items():
        in_memory = name in ("byte", "far_byte")
        part[name] = count / (min(gain, tuning.MEMORY_THREADS) if in_memory else gain)
    part["wake"] += threads > 1
    return part


def rate_of(primitive: str) -> str:
    """The rate of one element of a jaxpr's operation, apart from moving it."""
    return op.cost if (op := of_primitive(primitive)) else "cheap"
