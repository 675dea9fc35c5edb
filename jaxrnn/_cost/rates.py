"""Prices work: counts of launches, bytes and operations, by their names in `tuning.RATES`.

Example: `{"launch": 1, "byte": 8e6, "cheap": 1e6}` is the work of adding 1 to a million floats.
"""

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from jaxrnn._core import tuning
from jaxrnn._runtime import native
from jaxrnn._step.operations import OPERATIONS, of_primitive

Work = collections.defaultdict[str, float]  # a name in `tuning.RATES` -> how many of them

# The rate of each operation of a kernel's program, by its name there.
_PROGRAM_RATES = {op.spelling: op.cost for op in OPERATIONS.values()}
# On a CPU, log1p has vector code. 1 - sigmoid and tanh's slope reuse their activation's exp.
_CHEAPER_ON_A_CPU = {"log1p": "curve", "complement": "cheap", "tanh_slope": "cheap"}
# On a GPU: the work that the multiprocessors share, that which memory paces, and that which waits
# for one multiprocessor. The rest is the host's, or comes from a planner that knows the card.
_ARITHMETIC = ("cheap", "quotient", "curve", "libm")
_THROUGHPUT = frozenset(
    {"multiply_add", "vector_multiply_add", "near_byte", "reduced", "reduced_row", "random"}
    | {"redone_multiply_add", "wasted_sector"}
    | {prefix + name for name in _ARITHMETIC for prefix in ("", "own_")}
)
_MEMORY = frozenset({"byte", "far_byte", "shuffled", "far_shuffled"})
_LATENCY = frozenset(
    {"own_wave", "own_step", "own_dispatch", "row_cycle", "general_step", "general_byte"}
)


class Card(NamedTuple):
    """How fast a GPU is. The defaults are those of the H200 on which the rates were measured."""

    multiprocessors: int = 132
    megahertz: int = 1980
    gigabytes_per_second: int = 4814
    float64_ratio: int = 2  # the time of a multiply-add in float64 over that in float32

    @classmethod
    def described_by(cls, device: Mapping[str, object] | None) -> "Card":
        """From a device as the planner takes it."""
        figures = device or {}
        return cls(**{name: cast(int, figures[name]) for name in cls._fields if name in figures})

    def slowness(self, rate: str) -> float:
        """The time of that kind of work on this card, over its time on the H200."""
        rated = Card()
        clock = rated.megahertz / self.megahertz
        if rate in _THROUGHPUT:
            return clock * rated.multiprocessors / self.multiprocessors
        if rate in _MEMORY:
            return rated.gigabytes_per_second / self.gigabytes_per_second
        return clock if rate in _LATENCY else 1


@dataclasses.dataclass(frozen=True)
class Machine:
    """The device for which to estimate."""

    platform: str  # as lowering rules spell it
    cores: int = 1  # of a CPU
    card: Card = dataclasses.field(default_factory=Card)  # of a GPU
    own_rates: tuple[tuple[str, float], ...] = ()  # in the place of those in `tuning.RATES`
    # Whether to assume the float32 values that take a GPU longest: see `jaxrnn._fuse.caution`.
    worst_values: bool = False

    @classmethod
    def default(cls) -> "Machine":
        platform = native.platform_of(native.default_device())
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        device = None if native.why_unavailable(platform) else native.device(platform)
        cores = len(usable) if usable else os.cpu_count() or 1
        return cls(platform, cores, Card.described_by(device))

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    def nanoseconds(self, work: Mapping[str, float]) -> float:
        own, total = dict(self.own_rates), 0.0
        for name, count in work.items():
            rate = own.get(name, tuning.RATES[name][not self.is_cpu])
            total += rate * count * self.card.slowness(name)
        return total

    def threads(self, shares: float) -> int:
        """How many threads run a task that has work enough for `shares` of them."""
        return max(1, min(self.cores, int(shares))) if self.is_cpu else 1

    def arithmetic(self, operation: str) -> str:
        """The rate of one element of an operation, by its name in a jaxpr or in a program."""
        if self.is_cpu and operation in _CHEAPER_ON_A_CPU:
            return _CHEAPER_ON_A_CPU[operation]
        return _PROGRAM_RATES.get(operation) or rate_of(operation)

    def byte(self, array_bytes: float) -> str:
        """The rate of a byte in an array of that size."""
        near, far = tuning.NEAR_BYTES[not self.is_cpu], tuning.FAR_BYTES
        return "near_byte" if array_bytes <= near else "byte" if array_bytes <= far else "far_byte"


def no_work() -> Work:
    return collections.defaultdict(float)


def add(total: Work, work: Mapping[str, float], times: float = 1) -> None:
    for name, count in work.items():
        total[name] += count * times


def shared(work: Mapping[str, float], threads: int, wake: str) -> Work:
    """The share of `work` that falls to each of so many threads, and one `wake` to start them."""
    part, gain = no_work(), 1 + (threads - 1) * tuning.FURTHER_THREAD
    for name, count in work.items():
        in_memory = name in ("byte", "far_byte")
        part[name] = count / (min(gain, tuning.MEMORY_THREADS) if in_memory else gain)
    part[wake] += threads > 1
    return part


def overlap(work: Work, arithmetic: str, traffic: Sequence[str], machine: Machine) -> None:
    """A kernel computes while it reads and writes, which hides most of the shorter of the two."""
    sides = [arithmetic], traffic
    for name in min(sides, key=lambda names: machine.nanoseconds({n: work[n] for n in names})):
        work[name] *= tuning.UNHIDDEN_SHARE


def rate_of(primitive: str) -> str:
    """The rate of one element of a jaxpr's operation, apart from moving it."""
    return op.cost if (op := of_primitive(primitive)) else "cheap"
