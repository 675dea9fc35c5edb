"""The kernels in a long-lived program: many threads, and many calls."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest
from helpers import assert_close, assert_same_bits, compile_with, launches, make_problem


def prepare(problem):
    """A function of no arguments that runs the problem's kernels, forward and backward."""
    arguments = jax.device_put((*problem.arguments, problem.cotangents))
    program = compile_with(launches("native"), problem.with_gradients(), *arguments)
    return lambda: jax.block_until_ready(program(*arguments))


def test_threads_do_not_disturb_each_other(hidden):
    problems = [
        make_problem(layer, batch=33, steps=12, hidden=hidden, directions=2, lengths=True)
        for layer in ("lstm", "gru")
    ]
    with ThreadPoolExecutor(6) as pool:
        calls = list(pool.map(prepare, problems))
        alone = [call() for call in calls]
        for i, result in enumerate(pool.map(lambda call: call(), calls * 50)):
            assert_same_bits(result, alone[i % 2])
    for problem, result in zip(problems, alone, strict=True):
        assert_close(result, problem.expected(), problem.bound)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads memory use from /proc")
def test_ten_thousand_calls_leak_nothing():
    shapes = [("lstm", 1, 9, 24), ("gru", 9, 2, 17), ("lstm", 3, 5, 40), ("rnn", 17, 3, 8)]
    calls = [prepare(make_problem(name, batch=b, steps=t, hidden=h)) for name, b, t, h in shapes]

    def after(count):
        for i in range(count):
            calls[i % len(calls)]()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        device = (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
        return len(jax.live_arrays()), pages * os.sysconf("SC_PAGE_SIZE"), device

    arrays, host, device = (b - a for a, b in zip(after(1000), after(10_000), strict=True))
    assert arrays <= 0
    assert host < 2**22  # any one array of these calls, lost each time, would pass this
    assert device < 2**20
