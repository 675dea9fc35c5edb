"""`sequence_expand` and its gradient, against NumPy and Paddle."""

import functools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_same_bits, kernels_in
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrnn
from jaxrnn import compat, sequence_expand

EXPAND, SUM = "jaxrnn_expand", "jaxrnn_sum_copies"
PADDLE = dict(np.load(Path(__file__).parents[1] / "data" / "paddle_sequence_expand.npz"))
META = json.loads(str(PADDLE["meta"]))
BOUNDS = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 5e-3, "complex64": 1e-5}


def launches(implementation, *kernels):
    return list(kernels) if implementation != "xla" else []


def compile_with(kernels, function, *args):
    """`function` compiled, having checked that it calls each of the kernels once, and no other."""
    program = jax.jit(function).lower(*args).compile()
    assert sorted(re.findall(r'custom_call_target="(jaxrnn_\w+)"', program.as_text())) == kernels
    return program


def run_with(kernels, function, *args):
    return compile_with(kernels, function, *args)(*args)


def sources(repeats, offsets, total):
    """The row of x behind each of the first `total` rows of the output."""
    if offsets is None:
        return np.repeat(np.arange(len(repeats)), np.clip(repeats, 0, total))[:total]
    bounds = zip(offsets[:-1], offsets[1:], np.clip(repeats, 0, total), strict=True)
    copies = [np.tile(np.arange(begin, end), count) for begin, end, count in bounds]
    return np.concatenate([np.zeros(0, int), *copies])[:total]


def expected(x, dy, repeats, offsets=None, axis=0):
    """The output and, in double precision, the gradient."""
    x, dy = np.moveaxis(x, axis, 0), np.moveaxis(dy, axis, 0)
    rows = sources(repeats, offsets, len(dy))
    out, dx = np.zeros_like(dy), np.zeros(x.shape, complex if x.dtype.kind == "c" else float)
    out[: len(rows)] = x[rows]
    np.add.at(dx, rows, dy[: len(rows)].astype(dx.dtype))
    return np.moveaxis(out, 0, axis), np.moveaxis(dx, 0, axis)


def with_gradient(x, dy, repeats, offsets=None, *, axis=0, **options):
    options.update(offsets=offsets, total_rows=dy.shape[axis], axis=axis)
    out, pull = jax.vjp(lambda x: sequence_expand(x, repeats, **options), x)
    return out, *pull(dy)


def compare(actual, wanted):
    (out, dx), name = actual, actual[0].dtype.name
    assert_same_bits(out, wanted[0])
    assert dx.dtype == out.dtype
    dx, wanted = (np.asarray(a).astype(complex) for a in (dx, wanted[1]))
    assert_close((dx.real, dx.imag), (wanted.real, wanted.imag), BOUNDS[name])


def draw(rng, shape, dtype="float32"):
    values = rng.standard_normal(shape)
    if dtype == "complex64":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(jnp.dtype(dtype))


def paddle(case, x, implementation=None):
    if case["op"] == "sequence_expand_as":
        out = compat.sequence_expand_as(x, case["y_lod"], implementation=implementation)
        return out, case["y_lod"]
    lods = case["x_lod"], case["y_lod"], case["ref_level"]
    return compat.sequence_expand(x, *lods, implementation=implementation)


@pytest.mark.parametrize("name", META["cases"])
def test_paddle_case(name, implementation, x64):
    case = META["cases"][name]
    x, out, dout, dx = (PADDLE.get(f"{name}/{key}") for key in ("x", "out", "dout", "dx"))

    def forward(x):
        result, lod = paddle(case, x, implementation)
        assert lod == case["out_lod"]
        return result

    if out.size:
        assert kernels_in(forward, x) == set(launches(implementation, EXPAND))
    if dout is None:
        assert_same_bits(jax.jit(forward)(x), out)
    else:
        both = jax.jit(lambda x, dout: (forward(x), *jax.vjp(forward, x)[1](dout)))
        compare(both(x, dout), (out, dx))


@pytest.mark.parametrize("name", META["errors"])
def test_what_paddle_refuses(name):
    case = META["errors"][name]
    x = np.ones(case["x_shape"], case["dtype"])
    if case["raises"] == "TypeError":  # Paddle lacks kernels for these types
        assert_same_bits(paddle(case, x)[0], x[[0, 1, 1]])
    else:
        with pytest.raises(ValueError, match=rf"compat\.{case['op']}: (x|[xy]_lod|ref_level)"):
            paddle(case, x)


# (shape, axis, dtype, sequences or None, total rows). The widths reach every size of access.
LAYOUTS = [
    ((40, 8), 0, "float32", None, 9000),
    ((70,), 0, "float32", 9, 20000),
    ((3, 21, 2, 3), 1, "float16", 30, 700),
    ((12, 24), 0, "bfloat16", 4, 9000),
    ((5, 33), -1, "complex64", None, 300),
    ((6, 4100), 0, "float64", 3, 150),
    ((5000, 3), 0, "float64", 9000, 6000),
]


@pytest.mark.parametrize(("shape", "axis", "dtype", "sequences", "total"), LAYOUTS)
def test_random_traced_counts(shape, axis, dtype, sequences, total, implementation):
    """Totals that are short or long, empty sequences, and one that takes most of the rows."""
    rng, rows = np.random.default_rng(total), shape[axis]
    out_shape = list(shape)
    out_shape[axis] = total
    x, dy = draw(rng, shape, dtype), draw(rng, out_shape, dtype)
    function = functools.partial(with_gradient, axis=axis, implementation=implementation)
    program = None
    with jax.enable_x64(dtype == "float64"):
        for trial in range(12):
            repeats = rng.integers(0, rng.choice([2, 4, 70]), sequences or rows)
            if trial % 2:
                repeats[rng.integers(len(repeats))] = rng.integers(total // 16, total)
            offsets = sequences and np.sort([0, *rng.integers(0, rows + 1, sequences)])
            arguments = x, dy, repeats, offsets
            kernels = launches(implementation, EXPAND, SUM)
            program = program or compile_with(kernels, function, *arguments)
            compare(program(*arguments), expected(*arguments, axis))


def test_a_row_that_is_not_repeated_gets_no_gradient_on_any_call(implementation):
    def loss(x):
        return sequence_expand(x, [2, 0, 3], implementation=implementation).sum()

    x = np.ones(3, np.float32)
    program = compile_with(launches(implementation, SUM), jax.grad(loss), x)
    for _ in range(3):
        np.testing.assert_array_equal(program(x), [2, 0, 3])


@pytest.mark.parametrize("sequences", [1500, 1_100_000])
def test_many_sequences(sequences):
    rng = np.random.default_rng(0)
    repeats = rng.integers(0, 3, sequences)
    x, dy = draw(rng, (sequences, 1)), draw(rng, (repeats.sum(), 1))
    actual = run_with([EXPAND, SUM], with_gradient, x, dy, repeats)
    compare(actual, expected(x, dy, repeats))


def test_long_sums_are_wide_and_repeatable():
    repeats = np.array([1, 300_000, 0, 2])
    x, ones = np.ones((4, 8), jnp.bfloat16), np.ones((repeats.sum(), 8), jnp.bfloat16)
    program = compile_with([EXPAND, SUM], with_gradient, x, ones, repeats)
    assert_same_bits(program(x, ones, repeats)[1], np.outer(repeats, [1] * 8).astype(x.dtype))
    dy = draw(np.random.default_rng(0), ones.shape, "bfloat16")
    first = program(x, dy, repeats)
    compare(first, expected(x, dy, repeats))
    for _ in range(5):
        assert_same_bits(program(x, dy, repeats), first)


@pytest.mark.gpu
def test_more_than_two_to_the_32_elements():
    width, copies = 4099, 1_048_576
    x = np.random.default_rng(0).integers(0, 256, (2, width), np.uint8)

    def ends(x, repeats):
        return sequence_expand(x, repeats, total_rows=copies + 1)[-2:]

    assert_same_bits(run_with([EXPAND], ends, x, np.array([copies, 1])), x)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "complex128", "float8_e4m3fn"])
def test_any_dtype(dtype, implementation, x64):
    x = np.array([[0, 1, 2], [3, 0, 5]]).astype(jnp.dtype(dtype))
    function = functools.partial(sequence_expand, repeats=[1, 2], implementation=implementation)
    assert_same_bits(run_with(launches(implementation, EXPAND), function, x), x[[0, 1, 1]])


def test_types_narrower_than_a_byte_say_why_no_kernel_runs():
    x = np.array([1, 2], jnp.int4)
    assert sequence_expand(x, 2).tolist() == [1, 1, 2, 2]
    with pytest.raises(ValueError, match="int4 is narrower"):
        sequence_expand(x, 2, implementation="native")


def test_prng_keys():
    keys = jax.random.split(jax.random.key(0), 3)

    def function(keys):
        return sequence_expand(keys, [2, 0, 1], total_rows=4, fill_value=keys[1], axis=-1)

    out = run_with([EXPAND], function, keys)
    assert out.dtype == keys.dtype
    assert_same_bits(jax.random.key_data(out), np.asarray(jax.random.key_data(keys))[[0, 0, 2, 1]])


def test_filled_rows_carry_no_gradient(implementation):
    x, dy = np.float32([1, 2]), np.float32([1, 2, 4, np.nan, np.inf])
    function = functools.partial(with_gradient, fill_value=-7, implementation=implementation)
    out, dx = run_with(launches(implementation, EXPAND, SUM), function, x, dy, np.array([2, 1]))
    assert (out.tolist(), dx.tolist()) == ([1, 1, 2, -7, -7], [3, 4])


@pytest.mark.parametrize(("rows", "total", "width"), [(0, 0, 2), (0, 3, 2), (3, 0, 2), (3, 4, 0)])
def test_empty_arrays(rows, total, width, implementation):
    x, dy = np.ones((rows, width), np.float32), np.ones((total, width), np.float32)
    repeats = np.ones(rows, np.int32)
    function = jax.jit(functools.partial(with_gradient, implementation=implementation))
    compare(function(x, dy, repeats), expected(x, dy, repeats))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_bad_traced_counts_are_clamped(dtype, implementation):
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    x, dy = draw(rng, (6, 4)), draw(rng, (200, 4))
    wild = np.array([info.min, info.max, info.max // 2 + 1, info.min + 1, 0, 1, 2, 3, 5, 7], dtype)
    function = functools.partial(with_gradient, implementation=implementation)
    with jax.enable_x64(dtype == "int64"):
        kernels = launches(implementation, EXPAND, SUM)
        program = compile_with(kernels, function, x, dy, wild[:4], wild[:5])
        for _ in range(40):
            repeats, offsets = rng.choice(wild, 4), rng.choice(wild, 5)
            tamed = np.maximum.accumulate(np.clip(offsets, 0, 6)).astype(int)
            compare(program(x, dy, repeats, offsets), expected(x, dy, repeats, tamed))


def test_forward_mode_and_higher_orders_stay_on_the_kernels():
    x, repeats = np.float32([1, 2, 3]), np.array([2, 0, 3])

    def expand(x):
        return sequence_expand(x, repeats)

    def derivatives(x):
        hessian = jax.hessian(lambda x: (expand(x) ** 3).sum())
        return jax.jvp(expand, (x,), (-x,))[1], hessian(x), jax.jacrev(hessian)(x)

    assert {r.implementation for r in jaxrnn.explain(derivatives, x)} == {"native"}
    tangent, second, third = jax.jit(derivatives)(x)
    np.testing.assert_array_equal(tangent, -np.repeat(x, repeats))
    np.testing.assert_array_equal(second, np.diag(6 * x * repeats))
    np.testing.assert_array_equal(third, np.eye(3)[:, :, None] * np.diag(6 * repeats))


@pytest.mark.parametrize("inner", [(0, None, None), (None, 0, None), (0, 0, 0)])
def test_vmap(inner, implementation):
    """Twice: the outer one always maps x alone."""
    rng = np.random.default_rng(0)
    x, dy = draw(rng, (2, 3, 5, 4)), draw(rng, (2, 3, 150, 4))
    repeats, offsets = rng.integers(0, 90, (3, 2)), np.array([[0, 2, 5], [0, 0, 1], [0, 3, 4]])
    x, repeats, offsets = (
        a if axis == 0 else a.take(0, int(a is x))
        for a, axis in zip((x, repeats, offsets), inner, strict=True)
    )
    function = functools.partial(with_gradient, implementation=implementation)
    function = jax.vmap(jax.vmap(function, (inner[0], 0, *inner[1:])), (0, 0, None, None))
    out, dx = run_with(launches(implementation, EXPAND, SUM), function, x, dy, repeats, offsets)
    for i, j in np.ndindex(2, 3):
        one = [
            a[j] if axis == 0 else a
            for a, axis in zip((x[i], repeats, offsets), inner, strict=True)
        ]
        compare((out[i, j], dx[i, j]), expected(one[0], dy[i, j], *one[1:]))


def test_shard_map(implementation):
    devices = jax.devices()[:2]
    mesh = jax.sharding.Mesh(devices, "data")
    rng, count = np.random.default_rng(0), len(devices)
    x, dy, repeats = (
        draw(rng, (count, 3, 4)),
        draw(rng, (count, 8, 4)),
        rng.integers(0, 4, (count, 3)),
    )
    local = functools.partial(with_gradient, implementation=implementation)
    function = jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    arguments = map(np.concatenate, (x, dy, repeats))
    actual = run_with(launches(implementation, EXPAND, SUM), function, *arguments)
    parts = zip(*map(expected, x, dy, repeats), strict=True)
    compare(actual, [np.concatenate(part) for part in parts])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P(None, "data"), P("data")])
def test_meshes_gather_only_the_rows(kind, spec, implementation):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data", axis_types=(kind,))
    rng = np.random.default_rng(0)
    x, repeats = draw(rng, (4, 6)), np.array([2, 0, 3, 1])

    def function(x, repeats):
        options = {"total_rows": 8, "fill_value": 1, "implementation": implementation}
        return jax.value_and_grad(lambda x: (sequence_expand(x, repeats, **options) ** 2).sum())(x)

    with jax.set_mesh(mesh):
        specs = NamedSharding(mesh, spec), NamedSharding(mesh, P(spec[0]))
        arguments = jax.device_put((x, repeats), specs)
        program = compile_with(launches(implementation, EXPAND, SUM), function, *arguments)
        actual = program(*arguments)
    assert spec[0] or "all-gather" not in program.as_text()
    assert_close(actual, ((repeats @ x**2).sum() + 12, 2 * x * repeats[:, None]), 1e-5)


def test_an_explicitly_sharded_array_needs_no_mesh_context():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data", axis_types=(AxisType.Explicit,))
    x = jax.device_put(np.array([1, 2]), NamedSharding(mesh, P("data")))
    assert sequence_expand(x, [2, 1]).tolist() == [1, 1, 2]


def test_symbolic_rows_export():
    (rows,) = jax.export.symbolic_shape("n")
    checks = [jax.export.DisabledSafetyCheck.custom_call(EXPAND)]
    export = jax.export.export(jax.jit(lambda x: sequence_expand(x, 3)), disabled_checks=checks)
    exported = export(jax.ShapeDtypeStruct((rows, 2), np.float32))
    x = np.float32([[1, 2], [3, 4]])
    assert EXPAND in exported.mlir_module()
    assert_same_bits(exported.call(x), np.repeat(x, 3, 0))


def test_explain():
    def gradient(x):
        return jax.grad(lambda x: (sequence_expand(x, 2) ** 2).sum())(x)

    records = jaxrnn.explain(gradient, np.ones(3, np.float32))
    assert [(r.op, r.implementation, r.reserve_bytes) for r in records] == [
        ("sequence_expand", "native", 0),
        ("sequence_expand_backward", "native", 0),
    ]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"repeats": [1, -1, 1]}, ValueError, "repeats holds -1 at index 1"),
        ({"repeats": [1.0, 2.0, 1.0]}, TypeError, "repeats has dtype float64.*astype"),
        ({"repeats": [True, False, True]}, TypeError, "repeats has dtype bool"),
        ({"repeats": np.uint64([1, 2**64 - 1, 1])}, ValueError, "too large"),
        ({"repeats": [2**62] * 3}, ValueError, "more than 2\\*\\*62"),
        ({"repeats": [1, 2]}, ValueError, r"repeats has shape \(2,\), but x has 3 rows"),
        ({"repeats": None}, TypeError, "repeats is None"),
        ({"offsets": [2, 0, 3]}, ValueError, "starts at 2.*cumulative"),
        ({"offsets": [0, 2, 1, 3]}, ValueError, "falls from 2 to 1 at index 2.*cumulative"),
        ({"offsets": [0, 1, 2, 4]}, ValueError, "ends at 4, but x has only 3 rows"),
        ({"offsets": [0, 3]}, ValueError, "offsets makes 1 sequences"),
        ({"offsets": []}, ValueError, r"need \(S \+ 1,\)"),
        ({"total_rows": 4}, ValueError, "total_rows is 4, but the counts need 5"),
        ({"total_rows": 5.0}, TypeError, "total_rows is 5.0"),
        ({"axis": 2}, ValueError, "axis is 2"),
        ({"x": 1.0}, ValueError, r"x has shape \(\)"),
        ({"fill_value": [1, 2]}, TypeError, "must be a scalar"),
        ({"fill_value": np.nan}, ValueError, "fill_value is nan, which int32 cannot hold"),
        ({"implementation": "cuda"}, ValueError, "implementation is 'cuda'"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=f"sequence_expand: .*{message}"):
        sequence_expand(**{"x": np.ones((3, 2), np.int32), "repeats": [2, 0, 3], **changes})


def test_traced_counts_ask_for_the_total():
    with pytest.raises(ValueError, match=r"repeats is traced.*Pass total_rows"):
        jax.jit(sequence_expand)(np.ones(3), np.ones(3, int))
    with pytest.raises(ValueError, match=r"offsets is traced.*Pass total_rows"):
        jax.jit(lambda offsets: sequence_expand(np.ones(3), 2, offsets=offsets))(np.array([0, 3]))
