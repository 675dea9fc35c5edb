"""A GPU kernel's first call in a new process, whose kernel cache is empty."""

from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import BACKWARD, FORWARD, assert_close, make_problem
from processes import PATH, python

from jaxrnn._runtime import native

pytestmark = pytest.mark.gpu

PREAMBLE = """
import jax, numpy as np, jaxrnn
from helpers import *
problem = make_problem(hidden=520, real="bfloat16")  # a cooperative launch
arguments = (*problem.arguments, problem.cotangents)
"""
IN_GRAPHS = (
    "--xla_gpu_enable_command_buffer=+WHILE,+CONDITIONAL --xla_gpu_graph_min_graph_size=1 "
    "--xla_gpu_autotune_level=0"
)


@pytest.fixture
def run(tmp_path):
    path = f"{PATH}:{Path(__file__).parents[1]}"
    usual = {"PYTHONPATH": path, "JAXRNN_CACHE_DIR": tmp_path / "cache"}
    return lambda script, **more: python("-c", PREAMBLE + script, **usual | more).stdout


def test_in_a_captured_loop(run, tmp_path):
    script = """
from jax import lax
both = problem.with_gradients()
def looped(turns, *arguments):
    nothing = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(both, *arguments))
    def turn(i, kept):
        x = arguments[1] * (i > 0)  # so that nothing leaves the loop
        return lax.cond(i != 1, lambda: both(arguments[0], x, *arguments[2:]), lambda: kept)
    return lax.fori_loop(0, turns, turn, nothing)
graph = compile_with([FORWARD, BACKWARD], looped, 3, *arguments)
first = jax.block_until_ready(graph(3, *arguments))
assert_close(first, problem.expected(), problem.bound)

for batch, hidden in [(2, 520), (150, 520), (3, 24), (40, 200)]:
    make_problem(batch=batch, hidden=hidden, real="bfloat16").infer()
assert_same_bits(graph(3, *arguments), first)
"""
    run(script, XLA_FLAGS=IN_GRAPHS)
    assert {entry.suffix for entry in (tmp_path / "cache").iterdir()} == {".kernel"}


def test_after_a_collective(run, tmp_path):
    if jax.device_count() < 2:
        pytest.skip("needs two GPUs: on one, a psum is no collective")
    script = """
from jax import lax
from jax.sharding import PartitionSpec as P
small = make_problem("gru", hidden=200)
def after_a_sum(x):
    x = lax.psum(x[0], "devices")
    return small.function()(small.params, x, small.state, None, None)
shares = np.zeros((jax.device_count(), *small.x.shape), "f4")
shares[-1] = small.x
mesh = jax.make_mesh(shares.shape[:1], ("devices",), (jax.sharding.AxisType.Auto,))
sharded = jax.shard_map(after_a_sum, mesh=mesh, in_specs=P("devices"), out_specs=P())
assert_close(run_with([FORWARD], sharded, shares), small.expected()[0], small.bound)
"""
    run(script, XLA_FLAGS=IN_GRAPHS)
    assert {entry.suffix for entry in (tmp_path / "cache").iterdir()} == {".kernel"}


def test_an_exported_program_compiles_its_kernels_once(tmp_path):
    problem = make_problem("gru", hidden=200)
    leaves, tree = jax.tree.flatten((*problem.arguments, problem.cotangents))
    flat = jax.jit(lambda *a: jax.tree.leaves(problem.with_gradients()(*tree.unflatten(a))))
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in (FORWARD, BACKWARD)]
    exported = jax.export.export(flat, disabled_checks=allowed)(*leaves)
    (tmp_path / "program").write_bytes(exported.serialize())
    np.savez(tmp_path / "arguments", *leaves)
    script = """
import jax, numpy as np, jaxrnn
program = jax.export.deserialize(open("program", "rb").read())
np.savez("results", *program.call(*np.load("arguments.npz").values()))
"""
    states = []
    for _ in range(2):
        python("-c", script, cwd=tmp_path, JAXRNN_CACHE_DIR="cache")
        with np.load(tmp_path / "results.npz") as results:
            assert_close(list(results.values()), problem.expected(), problem.bound)
        states.append({path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*")})
    # Both passes, their backups if they run on tensor cores, and the stand-in of the device query.
    # A card with only the portable kernel has the check of its matrix cores and no backups.
    device = native.device(native.platform_of(jax.devices()[0]))
    assert len(states[0]) == 3 + (2 if device["tensor_cores"] else device["matrix_cores"] != "None")
    assert states[1] == states[0]


def test_a_missing_compiler_leaves_the_scan(run):
    output = run("""
import warnings
from jaxrnn._runtime import toolchain
toolchain.libraries = lambda platform: ["/nowhere/compiler.so"]
with warnings.catch_warnings(record=True, action="always") as caught:
    results = run_with([], problem.function(None), *problem.arguments)
assert_close(results, problem.expected()[0], problem.bound)
print(*(warning.message for warning in caught), sep="\\n")
""")
    assert output.count("was not found (/nowhere/compiler.so") == 1
