"""Matrix states, which a block holds in tiles and the gradient computes again."""

import contextlib
import dataclasses
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from matrix_rules import RULES, arrays_of, loop_of
from row_checks import assert_close, check, fused, in_float64, kernels, trained

from benchmarks.corpus import matrices
from benchmarks.corpus.measure import Job
from jaxrnn._rows import kernel, tiles


def assert_tiled(records):
    assert all("tiles" in record.reason for record in records), records


@contextlib.contextmanager
def any_tiling(seed):
    """Blocks and threads divide the matrix in a way drawn at random, among all that fit."""
    rng, estimate = np.random.default_rng(seed), tiles.Workload._estimate

    def drawn(*args):
        tiling = estimate(*args)
        return tiling and dataclasses.replace(
            tiling, cycles=1e9 * rng.random(), flushed=min(tiling.flushed, rng.choice([1, 2, 8]))
        )

    kernel.fastest.cache_clear()
    with mock.patch.object(tiles.Workload, "_estimate", drawn):
        yield
    kernel.fastest.cache_clear()


@pytest.mark.parametrize(
    ("name", "sides"), list(zip(RULES, itertools.cycle([(16, 32), (12, 20), (16, 16)])))
)
def test_a_rule(name, sides, x64):
    with any_tiling(len(name)):
        records = check(loop_of(RULES[name]), arrays_of(*sides, steps=12))
    assert_tiled(records)


def test_a_random_matrix_loop(row_loop_seed, x64):
    rng = np.random.default_rng(row_loop_seed)
    fn = loop_of(RULES[rng.choice(list(RULES))], reverse=rng.random() < 0.5)
    sides = rng.choice([12, 16, 24, 32, 40, 64]), rng.choice([12, 16, 32, 48])
    with any_tiling(row_loop_seed):
        arrays = arrays_of(*sides, rng.integers(2, 20), rng.integers(1, 4), row_loop_seed)
        assert_tiled(check(fn, arrays, tolerance=1e-9))


def test_a_shorter_last_chunk_and_one_saved_state_in_eight():
    arrays = [a.astype("float32") for a in arrays_of(16, 16, steps=19)]
    records = check(loop_of(RULES["mamba"], reverse=True), arrays)
    assert_tiled(records)
    assert sum(record.reserve_bytes for record in records) < 4 * arrays[3].nbytes


@pytest.mark.parametrize("state", ["float32", "bfloat16"])
def test_inputs_in_bfloat16(state):
    def fn(xs):
        def step(s, x):
            s = 0.75 * s + x[1][:, None] * x[2].astype(s.dtype)
            return s, jnp.einsum("k,kv->v", x[0], s).astype(x[0].dtype)

        return lax.scan(step, jnp.zeros((16, 32), jnp.result_type(state, xs[0])), xs)[1]

    xs = [a[:, 0].astype(jnp.bfloat16) for a in arrays_of(16, 32)[4:7]]
    assert_tiled(check(fn, xs, tolerance=6e-3 if state == "float32" else 1e-2))


@pytest.mark.parametrize(
    "around",
    [
        lambda f: trained(jax.vmap(f, ([None] * 7 + [2],))),
        lambda f: lambda a: jax.jvp(f, (a,), (a,)),
        lambda f: trained(lambda a: trained(f)(a)[0]),
    ],
    ids=["vmap", "jvp", "twice"],
)
def test_transformations(around, request, x64):
    arrays = arrays_of(8, 16, steps=5, heads=1)
    if "vmap" in request.node.name:
        arrays[-1] = np.stack([arrays[-1], -arrays[-1]], 2)
    assert_tiled(check(loop_of(RULES["delta"]), arrays, around=around))


@pytest.mark.parametrize("name", matrices.TABLE)
def test_the_benchmarks_loops_save_one_state_in_eight(name):
    job = Job("matrices", name, "real", 0, True, "native")
    _, program, shapes, _ = job.programs()
    records = kernels(program, *shapes)
    assert_tiled(records)
    states = {"selective_scan": 16 * 1024 * 16, "matrix_memory": 128 * 64 * 64}.get(
        name, 48 * 64 * 64
    )
    assert records[0].reserve_bytes == 1024 // 8 * states * 4


def test_what_xla_keeps_finite_stays_so():
    def fn(xs):
        def step(s, x):
            k, v, seen = x
            k = jnp.exp(k + 100) * jnp.exp(k - 100)
            s = 0.5 * s + k[:, None] * (seen.astype(v.dtype)[::2] * v)
            return s, k @ s

        return lax.scan(step, jnp.zeros((16, 16), xs[0].dtype), xs)[1]

    k, v = (a[:, 0].astype("float32") for a in arrays_of(16, 16)[5:7])
    seen = np.repeat(v > 0, 2, 1)
    xs = k, np.where(v > 0, v, np.nan), seen
    kernels(fused(fn), xs)
    assert_close(jax.jit(fused(fn))(xs), in_float64(fn, (k, v, seen)), 1e-4)
