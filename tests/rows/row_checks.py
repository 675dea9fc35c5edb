"""Compares a function on row kernels with the same function in plain JAX."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn._core.jaxprs import Obstacle
from jaxrnn._fuse import rewrite
from jaxrnn._rows import kernel


def fused(fn, **options):
    """`fn` on row kernels, even if the kernels with shared weights could take it."""
    on_kernels = jaxrnn.fuse(fn, **{"implementation": "native"} | options)

    def run(*args):
        with mock.patch.object(rewrite, "replacement", return_value=[Obstacle("it is a test")]):
            return on_kernels(*args)

    return run


@contextlib.contextmanager
def team_of(threads):
    """Every row kernel gets a team of that size. None lets the estimate choose."""
    kernel.fastest.cache_clear()
    with mock.patch.object(kernel, "teams", (lambda _: [threads]) if threads else kernel.teams):
        yield
    kernel.fastest.cache_clear()


def is_inexact(x):
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def trained(fn):
    """The function's results, and the gradient of its first argument under a fixed cotangent."""

    def loss(*args):
        results = fn(*args)
        floats = [x.ravel() for x in jax.tree.leaves(results) if is_inexact(x)]
        weighted = (x * np.cos(np.arange(x.size)).astype(x.dtype) for x in floats)
        return sum(x.real.sum().astype(float) for x in weighted), results

    return jax.grad(loss, has_aux=True)


def kernels(fn, *args):
    """The records of the function's loops, which must all be row kernels."""
    records = jaxrnn.explain(fn, *args)
    assert records
    assert all(record.kernel == "rows" for record in records), records
    return records


def in_float64(fn, *args):
    def wide(x):
        return np.asarray(x, np.promote_types(x.dtype, float) if is_inexact(x) else None)

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(fn)(*jax.tree.map(wide, args)))


def assert_close(found, expected, tolerance):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape
        if is_inexact(a):
            a, b = np.asarray(a, complex), np.asarray(b, complex)
            assert np.isfinite(a).all()
            known = np.isfinite(b)  # XLA's own gradient of a maximum is sometimes NaN
            assert np.linalg.norm((a - b)[known]) <= tolerance * np.linalg.norm(b[known])
        else:
            np.testing.assert_array_equal(a, b)


def check(fn, *args, around=trained, tolerance=None):
    """Asserts that `around(fuse(fn))` runs on row kernels and is right. Returns the records."""
    records = kernels(around(fused(fn)), *args)
    tolerance = tolerance or (1e-11 if jax.config.jax_enable_x64 else 2e-5)
    assert_close(jax.jit(around(fused(fn)))(*args), in_float64(around(fn), *args), tolerance)
    return records


def normal(seed, *shapes, dtype=None):
    rng = np.random.default_rng(seed)
    dtype = dtype or jax.dtypes.canonicalize_dtype(float)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]
