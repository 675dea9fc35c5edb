"""A loop on row kernels under each of JAX's transformations, and in each type."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from row_checks import assert_close, check, fused, in_float64, kernels, normal, trained

from jaxrnn._rows import operation


def lattice(arrays):
    """Its rows are the first axis of `h`. They share `w`, and a shift joins each row's numbers."""
    w, h, xs = arrays

    def step(h, x):
        h = jnp.tanh(w * jnp.concatenate([h[:, 1:], h[:, :1]], 1) + x)
        return h, h.sum(1)

    return lax.scan(step, h, xs)


def arrays(rows=4, steps=5, dtype=None):
    return normal(0, (6,), (rows, 6), (steps, rows, 6), dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-6), ("bfloat16", 3e-2), ("float16", 4e-3)]
)
def test_types(dtype, tolerance):
    given = arrays(dtype=jnp.dtype(dtype))
    check(lattice, given, tolerance=tolerance)
    assert {a.dtype.name for a in jax.tree.leaves(trained(fused(lattice))(given))} == {dtype}


def test_the_functions_that_newer_jax_makes_primitives_of(x64):
    def fn(arrays):
        def step(h, x):
            place = jnp.searchsorted(np.linspace(-1, 1, 5), h) + jnp.nonzero(h > 0, size=6)[0]
            return jnp.tanh(jnp.ldexp(h, place % 2) + jnp.frexp(h + 3)[0] * x), h

        return lax.scan(jax.vmap(step), *arrays[1:])

    check(fn, arrays())


def test_casts_round_and_a_clock_keeps_its_bits():
    def fn(xs):
        def step(state, x):
            h, t = jnp.roll(state[0], 1) * 0.5 + x, state[1] + jnp.bfloat16(0.01)
            casts = (
                h.astype(jnp.bfloat16),
                lax.reduce_precision(h * 64, 4, 3),
                (h * 99).astype("int8"),
            )
            return (h, t), (t, *(c.astype(jnp.float32) for c in casts))

        return lax.scan(step, (xs[0], jnp.bfloat16(3.9)), xs)[1]

    (xs,) = normal(0, (20, 40))
    kernels(fused(fn), xs)
    with jax.disable_jit():  # in which XLA keeps no excess precision
        expected = fn(jnp.asarray(xs))
    jax.tree.map(np.testing.assert_array_equal, jax.jit(fused(fn))(xs), expected)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, 2), (0, 0, 3)])
def test_vmap_outside(axes):
    given = [
        a if axis is None else np.stack([a, a / 2, -a], axis)
        for a, axis in zip(arrays(), axes, strict=True)
    ]
    mapped = functools.partial(jax.vmap, in_axes=(list(axes),))
    for around in (lambda f: trained(mapped(f)), lambda f: mapped(trained(f))):
        assert [r.plan["rows"] for r in check(lattice, given, around=around)] == [12, 12]


@pytest.mark.parametrize(
    "around",
    [
        lambda f: trained(jax.checkpoint(f)),
        lambda f: trained(jax.jit(f)),
        lambda f: trained(lambda a: trained(f)(a)[0]),
        lambda f: trained(lambda a: lax.scan(lambda h, _: f([a[0], h, a[2]]), a[1], length=2)),
        lambda f: jax.jacrev(lambda a: f(a)[0][0]),
        lambda f: trained(lambda a: jax.jvp(f, (a,), (a,))),
    ],
    ids=["checkpoint", "jit", "twice", "in a scan", "jacobian", "of a jvp"],
)
def test_gradients_run_on_kernels(around):
    check(lattice, arrays(), around=around)


@pytest.mark.parametrize(
    "around",
    [
        lambda f: lambda a: jax.jvp(f, (a,), (a,)),
        lambda f: jax.hessian(lambda a: f(a)[1].sum()),
    ],
    ids=["jvp", "hessian"],
)
def test_forward_mode(around):
    assert "jvp(scan)" in [record.op for record in check(lattice, arrays(2, 2), around=around)]


def test_a_result_with_no_tangent_stays_without_one():
    def fn(h):
        step = lambda s, _: ((jnp.roll(s[0], 1) * 0.5, s[1] * s[1]), None)  # noqa: E731
        h, zero = lax.scan(step, (h, jnp.zeros(3)), length=3)[0]
        return h + jnp.sqrt(zero)

    h = jnp.arange(3.0)
    np.testing.assert_array_equal(jax.jvp(fused(fn), (h,), (h,)), jax.jvp(fn, (h,), (h,)))


def test_a_second_derivative_treats_a_rule_as_the_scan_does():
    steeper = jax.custom_jvp(jnp.tanh)
    steeper.defjvp(lambda x, t: (y := steeper(*x), (2 - y * y) * t[0]))

    def fn(a):
        return lax.scan(lambda h, x: (steeper(jnp.roll(h, 1, 1) * a[0] + x), None), a[1], a[2])[0]

    check(fn, arrays(), around=lambda f: trained(lambda a: trained(f)(a)[0]))


def test_a_gradient_inside_fuse():
    given = arrays()
    assert len(kernels(fused(trained(lattice)), given)) == 2
    assert_close(jax.jit(fused(trained(lattice)))(given), in_float64(trained(lattice), given), 1e-5)


def test_chunks_save_less():
    given, chunked = arrays(steps=23), trained(fused(lattice, chunk_size=5))
    whole = kernels(trained(fused(lattice)), given)
    assert max(r.reserve_bytes for r in kernels(chunked, given)) < whole[0].reserve_bytes / 4
    assert_close(jax.jit(chunked)(given), in_float64(trained(lattice), given), 1e-5)


def test_the_bits_repeat():
    run, given = jax.jit(trained(fused(lattice))), arrays(rows=70)
    jax.tree.map(np.testing.assert_array_equal, run(given), run(given))


def test_an_export():
    given, run = arrays(), jax.jit(trained(fused(lattice)))
    allowed = [jax.export.DisabledSafetyCheck.custom_call(operation.TARGET)]
    exported = jax.export.export(run, disabled_checks=allowed)(given)
    assert exported.mlir_module().count(operation.TARGET) == 2
    assert_close(exported.call(given), in_float64(trained(lattice), given), 1e-5)


def test_a_call_with_other_arrays_than_its_text_assumes_is_refused():
    call = jax.ffi.ffi_call(operation.TARGET, jax.ShapeDtypeStruct((3,), "float32"))
    source = 'extern "C" __global__ void row_steps() {}'
    sizes = {"blocks": np.int64(1), "threads": np.int64(32), "bytes": np.array([12, 16], np.int64)}
    with pytest.raises(Exception, match="sizes are not those for which the kernel was printed"):
        jax.block_until_ready(call(jnp.ones(3), source=source, **sizes))


def test_the_reference_runs_where_no_kernel_can(monkeypatch):
    given = arrays()
    closed = jax.make_jaxpr(trained(fused(lattice, implementation=None, chunk_size=9)))(given)
    monkeypatch.setattr(operation, "PLATFORMS", ())
    run = jax.jit(jax.extend.core.jaxpr_as_fun(closed))
    assert "row_scan" in str(closed)
    assert operation.TARGET not in run.lower(*given).as_text()
    assert_close(run(*given), jax.tree.leaves(in_float64(trained(lattice), given)), 1e-5)


@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_each_device_runs_its_own_rows(kind):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
    mesh, specs = jax.make_mesh((2,), ("data",), types), [P(), P("data"), P(None, "data")]
    given, fn = arrays(), fused(lattice)
    if kind == "manual":
        fn = jax.shard_map(fn, mesh=mesh, in_specs=(specs,), out_specs=tuple(specs[1:]))

    def gradient(fn):
        return jax.grad(lambda a: sum(jnp.sin(x).sum() for x in fn(a)))

    expected = in_float64(gradient(lattice), given)
    with jax.set_mesh(mesh):
        placed = jax.device_put(given, [NamedSharding(mesh, spec) for spec in specs])
        assert len(kernels(gradient(fn), placed)) == 2
        compiled = jax.jit(gradient(fn)).lower(placed).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(placed), expected, 1e-5)
