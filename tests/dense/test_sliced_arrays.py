"""Operands and results that lie one element into a larger array.

On a GPU, XLA may give a handler the address of such a slice, and not that of a copy. It is free to
copy, so tests/native is what proves that each kernel meets misaligned addresses.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BACKWARD, FORWARD, assert_close, make_problem, restricted, run_with, tolerance
from jax import lax
from kernel_shapes import EVERY_SHAPE, require
from test_tensor_kernels import problem_for

import jaxrnn


def read_from_a_larger_array(array):
    whole = lax.optimization_barrier(jnp.pad(array.ravel(), (1, 0)))
    return whole[1:].reshape(array.shape)


def write_into_a_larger_array(array):
    whole = lax.optimization_barrier(jnp.zeros(array.size + 1, array.dtype))
    whole = lax.optimization_barrier(lax.dynamic_update_slice(whole, array.ravel(), (1,)))
    return lax.optimization_barrier(whole[1:].reshape(array.shape))


@pytest.fixture
def sliced(monkeypatch):
    """Slices every operand and result of the kernels, and collects the targets that it has met."""
    targets, ffi_call = set(), jax.ffi.ffi_call

    def with_slices(target, *shapes, **options):
        def call(*operands, **attributes):
            targets.add(target)
            operands = [read_from_a_larger_array(a) if a.size else a for a in operands]
            results = ffi_call(target, *shapes, **options)(*operands, **attributes)
            # Workspaces and absent results are bytes, which no program reads.
            return [r if r.dtype == jnp.uint8 else write_into_a_larger_array(r) for r in results]

        return call

    monkeypatch.setattr(jax.ffi, "ffi_call", with_slices)
    return targets


def test_a_fused_loop_whose_gates_are_a_slice():
    """With so many rows, a GPU runs the wide kernel."""
    steps, batch, hidden = 9, 1100, 64
    count = steps * batch * 3 * hidden

    def gru(flat, recurrent, h):
        def step(h, gates):
            (xr, xz, xn), (hr, hz, hn) = jnp.split(gates, 3, -1), jnp.split(h @ recurrent, 3, -1)
            z = jax.nn.sigmoid(xz + hz)
            h = (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + z * h
            return h, h

        return lax.scan(step, h, flat[1 : 1 + count].reshape(steps, batch, 3 * hidden))

    rng = np.random.default_rng(0)
    scales = {(count + 8,): 1, (hidden, 3 * hidden): hidden**-0.5, (batch, hidden): 1}
    arguments = [rng.uniform(-s, s, shape).astype(jnp.bfloat16) for shape, s in scales.items()]
    actual = run_with([FORWARD], jaxrnn.fuse(gru, implementation="native"), *arguments)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(gru)(*(a.astype(np.float64) for a in arguments))
    assert_close(actual, expected, tolerance("bfloat16"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "real"),
    [
        ("block_of_pairs", "bfloat16"),
        ("cluster_of_pairs", "float32"),
        ("grid", "float16"),
        ("wide", "bfloat16"),
        ("bulk", "bfloat16"),
        ("direct_block", "float32"),
        ("streamed_32", "float16"),
    ],
)
def test_each_family_of_tensor_core_kernels(sliced, shape, real):
    """test_tensor_kernels.py shows that these limits lead to these shapes."""
    require(shape)
    with restricted(EVERY_SHAPE[shape][2]):
        problem_for(shape, "lstm", real).check()
    assert sliced >= {FORWARD, BACKWARD}


def test_true_float32(sliced):
    """A GPU runs the portable kernel."""
    make_problem(directions=2, lengths=True, resets=True, precision="highest").check()
    assert sliced >= {FORWARD, BACKWARD}


def test_a_loop_that_forms_its_own_gates(sliced):
    problem = make_problem(batch=4096, steps=3, inputs=8, hidden=32)
    assert_close(problem.infer(), problem.expected()[0], problem.bound)
    assert FORWARD in sliced


def test_sequence_expand_and_its_gradient(sliced):
    """The values are small whole numbers, so every sum is exact."""
    repeats, rng = np.array([2, 0, 130, 1], np.int32), np.random.default_rng(0)
    rows = np.repeat(np.arange(4), repeats)
    x, dy = (rng.integers(-3, 4, (n, 8)).astype(np.float16) for n in (4, len(rows)))

    def both(x, repeats, dy):
        options = {"total_rows": len(rows), "implementation": "native"}
        y, pull = jax.vjp(lambda x: jaxrnn.sequence_expand(x, repeats, **options), x)
        return y, *pull(dy)

    y, dx = jax.jit(both)(x, repeats, dy)
    assert sliced == {"jaxrnn_expand", "jaxrnn_sum_copies"}
    np.testing.assert_array_equal(y, x[rows])
    np.testing.assert_array_equal(dx, np.eye(4)[rows].T @ dy.astype(np.float64))
