"""Compiling ahead, timing and profiling: what every benchmark shares."""

import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

ROUNDS = 5
PROFILED_CALLS = 3


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def default_budget() -> float:
    """Seconds to spend on the rounds of one measurement."""
    return 0.1 if on_gpu() else 1.0


def time_calls(
    call: Callable[[], Any],
    wait: Callable[[Any], Any],
    budget: float,
    give_up_above: float = float("inf"),
) -> float:
    """Milliseconds per call: the median of five rounds of back-to-back calls.

    The caller has already made one call, to warm up. `wait` takes a call's result and blocks until
    the device is done. The rounds together last about `budget` seconds, or five calls if that is
    longer. A call that is clearly slower than `give_up_above` milliseconds gets no further rounds.
    """

    def one_round(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) * 1e3 / calls

    def calls_to_fill_a_round(ms: float) -> int:
        return max(1, round(budget * 1e3 / ROUNDS / ms))

    # A lone call includes the latency of waiting, so a whole round refines the estimate.
    estimate = one_round(1)
    if calls_to_fill_a_round(estimate) > 1:
        estimate = one_round(calls_to_fill_a_round(estimate))
    rounds: list[float] = []
    while len(rounds) < ROUNDS:
        rounds.append(one_round(calls_to_fill_a_round(estimate)))
        if min(estimate, *rounds) > 1.5 * give_up_above:
            break
    return statistics.median(rounds)


def time_jax(function: Callable[..., Any], *args: Any, budget: float | None = None) -> float:
    """`time_calls` for a jitted or compiled function that has been called once."""

    def call() -> Any:
        return function(*args)

    def call_and_wait() -> Any:  # a CPU could overlap independent calls, which a GPU stream cannot
        return jax.block_until_ready(function(*args))

    return time_calls(
        call if on_gpu() else call_and_wait, jax.block_until_ready, budget or default_budget()
    )


@dataclass(frozen=True)
class Program:
    """A function that is compiling in the background. Using it waits, and raises if that failed."""

    results: Any  # the shapes and dtypes of what it returns
    _job: Future[tuple[jax.stages.Compiled, float]]

    @classmethod
    def start(
        cls,
        pool: Executor,
        function: Callable[..., Any],
        *args: Any,
        options: dict[str, Any] | None = None,
    ) -> "Program":
        """Traces here, since tracing holds the interpreter's lock, and compiles in `pool`."""
        start = time.perf_counter()
        lowered = jax.jit(function).lower(*args)
        tracing = time.perf_counter() - start

        def build() -> tuple[jax.stages.Compiled, float]:
            start = time.perf_counter()
            return lowered.compile(options), tracing + time.perf_counter() - start

        results = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), lowered.out_info)
        return cls(results, pool.submit(build))

    @property
    def compiled(self) -> jax.stages.Compiled:
        return self._job.result()[0]

    @property
    def compile_seconds(self) -> float:
        return self._job.result()[1]

    @property
    def peak_bytes(self) -> int:
        """Arguments, results and temporaries."""
        memory: Any = self.compiled.memory_analysis()
        return (
            memory.argument_size_in_bytes
            + memory.output_size_in_bytes
            + memory.temp_size_in_bytes
            - memory.alias_size_in_bytes
        )


def profile(function: Callable[..., Any], *args: Any) -> list[dict[str, Any]]:
    """Each kernel of one call, in order, with its launches and its microseconds on the device."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    jax.block_until_ready(function(*args))
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(PROFILED_CALLS):
                jax.block_until_ready(function(*args))
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    durations: dict[tuple[str, str], list[float]] = {}
    for _, op, kernel, nanoseconds in sorted(_kernel_events(trace)):
        durations.setdefault((op, kernel), []).append(nanoseconds)
    return [
        {
            "op": op,
            "kernel": kernel,
            "launches": len(times) / PROFILED_CALLS,
            "us": sum(times) / PROFILED_CALLS / 1e3,
        }
        for (op, kernel), times in durations.items()
    ]


def _kernel_events(trace: Any) -> Iterator[tuple[float, str, str, float]]:
    for plane in trace.planes:
        for line in plane.lines:
            # A GPU's other lines repeat the events of its streams.
            is_stream = plane.name.startswith("/device:") and line.name.startswith("Stream")
            if on_gpu() and not is_stream:
                continue
            for event in line.events:
                op = str(dict(event.stats).get("hlo_op", ""))
                if is_stream or op:
                    yield event.start_ns, op, event.name, event.duration_ns


def machine() -> dict[str, Any]:
    """The device and the versions, to store beside the figures."""
    versions = {"python": platform.python_version()}
    for package in ("jax", "flax", "torch"):
        if package in sys.modules:
            versions[package] = metadata.version(package)
    if on_gpu() and "torch" in sys.modules:
        versions["cudnn"] = str(sys.modules["torch"].backends.cudnn.version())
    device = jax.devices()[0]
    return {
        "platform": device.platform,
        "device": device.device_kind if on_gpu() else _processor(),
        "runtime": " ".join(device.client.platform_version.split()),
        "cores": os.cpu_count(),
        "versions": versions,
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
    }


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
