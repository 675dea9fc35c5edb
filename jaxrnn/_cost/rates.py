"""The constants of the estimate: how many nanoseconds each unit of work takes on each device."""

import collections
import dataclasses
import os
from collections.abc import Mapping

from jaxrnn._cost.flat import names
from jaxrnn._runtime import native

Work = collections.defaultdict[str, float]  # a name in `RATES` -> how many of them

# (on one core of a CPU, on a GPU). They were fitted to an AMD EPYC with AVX-512 and to an H100, and
# only their ratios matter. `python -m benchmarks.fit_rates` fits them anew.
RATES: dict[str, tuple[float, float]] = {
    # XLA's control flow and launches
    "step": (3.5, 10000),  # of a loop
    "step_copy": (0, 1100),  # in addition, if a step's input or output is copied by itself
    "branch": (31, 14000),  # a GPU waits for the host to read the predicate
    "launch": (56, 220),  # of a fusion
    "scheduled_launch": (11, 0),  # in addition, in a body that a CPU does not simply run in order
    "inlined_launch": (7, 0),  # in a loop so small that XLA compiles it whole on a CPU
    "library_launch": (250, 1200),  # of a product, or of anything else that does not fuse
    "kernel_start": (0, 850),  # on the device, in a loop that does not wait for the host
    "wake": (41000, 0),  # of the other threads
    # Memory. "Near" arrays fit a core's cache, and "far" ones do not fit the shared cache.
    "near_byte": (0.0086, 0.0008),
    "byte": (0.017, 0.0003),
    "far_byte": (0.03, 0.00029),
    "fresh_byte": (0.83, 0),  # of scratch so large that each call maps new pages for it
    "shuffled": (0.024, 0.0017),  # an element of a transpose or a gather
    "far_shuffled": (0.072, 0.0017),  # in an array that is not near
    # XLA's arithmetic, for each element
    "cheap": (0.068, 0.000049),  # an addition
    "pieced": (0.43, 0),  # any operation, in addition, in a fusion that concatenates or pads
    "quotient": (0.023, 0.0002),  # or a square root
    "curve": (0.39, 0.0004),  # tanh or exp, as a polynomial on vectors
    "libm": (7.6, 0.002),  # sin or pow, one number at a time
    "narrow": (0.44, 0),  # any operation, in addition, on rows shorter than a vector
    "reduced": (0.072, 0.00027),
    "small_reduced": (0.52, 0),  # in addition, in an array too small for a CPU's library
    "reduced_across": (0.16, 0),  # in addition, if the last axis is kept
    "reduced_row": (7.1, 0.0047),
    "random": (11, 0.005),
    "key": (740, 4100),  # a split or a draw, whatever its size
    # XLA's products
    "multiply_add": (0.019, 0.0000042),
    "vector_multiply_add": (0.012, 0.00001),  # where one side is a vector, or all is tiny
    "matrix": (10, 1),  # each of a batch
    "factor_byte": (0.0014, 0.0014),  # which a library packs, at every call
    # jaxrnn's kernels
    "call": (2500, 25000),
    "group": (64, 0),  # rows with weights of their own
    "own_step": (38, 77),  # for each round of products or reductions
    "own_dispatch": (5, 6.7),  # of one operation in one step
    "own_row": (3.2, 0),  # for each array that a row reads or writes in a step
    "own_short_row": (0.28, 0),  # in addition, if the row is copied because it is short
    "own_byte": (0.024, 0),  # in addition to the memory's rate
    "own_jump": (24, 0),  # to the next step of a sequence, past the rows of other tasks
    "own_reduction": (14, 0),  # for each row
    "own_cheap": (0.051, 0.000038),
    "own_quotient": (0.47, 0.0002),
    "own_curve": (0.2, 0.00044),
    "own_libm": (4.4, 0.0013),
    "own_multiply_add": (0.019, 0),
    "own_weight_byte": (0.0074, 0),  # read at every step
    "own_packed_byte": (0.017, 0),
    "tensor_microsecond": (0, 1900),  # of the planner's estimate for the tensor-core kernels
    "resident_clock": (0, 1),  # and of that for the portable kernel with its weights on chip
    "general_step": (0, 1600),  # of the portable kernel that gives a block to each row
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """The device for which to estimate."""

    platform: str  # as lowering rules spell it
    cores: int = 1  # of a CPU

    @classmethod
    def default(cls) -> "Machine":
        platform = native.platform_of(native.default_device())
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return cls(platform, len(usable) if usable else os.cpu_count() or 1)

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    def nanoseconds(self, work: Mapping[str, float]) -> float:
        return sum(RATES[name][not self.is_cpu] * count for name, count in work.items())

    def threads(self, nanoseconds: float) -> int:
        """How many share a task that would take one so long. See native/ffi/cpu_tasks.h."""
        return max(1, min(self.cores, int(nanoseconds / 50e3))) if self.is_cpu else 1

    def byte(self, array_bytes: float) -> str:
        """The rate of a byte in an array of that size."""
        near, far = (2**20, 2**25) if self.is_cpu else (2**22, 2**25)
        return "near_byte" if array_bytes <= near else "byte" if array_bytes <= far else "far_byte"


def no_work() -> Work:
    return collections.defaultdict(float)


def add(total: Work, work: Mapping[str, float], times: float = 1) -> None:
    for name, count in work.items():
        total[name] += count * times


_FURTHER_THREAD = 0.6  # what each thread but the first is worth
_MOST_THREADS_ON_MEMORY = 4  # more do not add to its bandwidth


def shared(work: Mapping[str, float], threads: int) -> Work:
    """The part of the work that each of the threads does, and their waking."""
    part, gain = no_work(), 1 + (threads - 1) * _FURTHER_THREAD
    for name, count in work.items():
        in_memory = name in ("byte", "far_byte")
        part[name] = count / (min(gain, _MOST_THREADS_ON_MEMORY) if in_memory else gain)
    part["wake"] += threads > 1
    return part


_CURVES = names("complement erf exp exp2 expm1 log logistic sigmoid tanh tanh_slope")
_LIBM = names(
    "acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh digamma erf_inv "
    "erfc fmod igamma igammac lgamma log1p polygamma pow rem sin sinh tan zeta"
)
_KINDS = dict.fromkeys(_CURVES, "curve") | dict.fromkeys(_LIBM, "libm")
_KINDS |= dict.fromkeys(["div", "divide", "rsqrt", "sqrt"], "quotient")


def kind_of(operation: str) -> str:
    """The rate of an elementwise operation, named as in a jaxpr or as in a kernel's program."""
    return _KINDS.get(operation, "cheap")
