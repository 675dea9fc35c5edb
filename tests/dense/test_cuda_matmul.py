"""Products that are padded, or kept apart, for XLA's sake. A CPU takes them as a GPU would."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, make_problem, tolerance

import jaxrnn
from jaxrnn._core import tuning
from jaxrnn._dense import cpu_matmul, cuda_matmul
from jaxrnn._dense.products import contract


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch, fresh_traces):
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(cuda_matmul, "is_usable", lambda _: True)
        monkeypatch.setattr(cpu_matmul, "gains", lambda *_: None)


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(tuning, "ARRANGED_POSITIONS", 1)
    monkeypatch.setattr(tuning, "PADDED_MULTIPLICATIONS", 1)
    monkeypatch.setattr(tuning, "PADDED_GRADIENT_FEATURES", 1)


def lowered(dtype, positions, features, hidden):
    params = jax.eval_shape(
        lambda: jaxrnn.init_lstm(jax.random.key(0), features, hidden, dtype=dtype)
    )
    x = jax.ShapeDtypeStruct((16, positions // 16, features), dtype)

    def loss(params, x):
        return jnp.sum(jaxrnn.lstm(params, x)[0].astype(jnp.float32) ** 2)

    return jax.jit(jax.grad(loss, (0, 1))).lower(params, x)


def sizes_in_products(program):
    lines = (line for line in program.as_text().splitlines() if "dot_general" in line)
    return {int(size) for line in lines for size in re.findall(r"(\d+)x", line)}


@pytest.mark.parametrize(
    ("dtype", "positions", "hidden", "apart"),
    [
        ("bfloat16", 2048, 512, True),
        ("bfloat16", 1024, 512, False),
        ("bfloat16", 2048, 256, False),
        ("float32", 2048, 64, True),
        ("float32", 1024, 64, False),
    ],
)
def test_only_a_large_layer_keeps_its_two_gradients_apart(dtype, positions, hidden, apart):
    text = lowered(dtype, positions, hidden, hidden).as_text()
    assert bool(re.search(r"optimization_barrier \S+, \S+ :", text)) == apart  # of both factors


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "hidden"), [("bfloat16", 512), ("float32", 256), ("float32", 512)]
)
def test_a_large_layer_does_not_copy_x_and_h_together(dtype, hidden):
    assert "concatenate" not in lowered(dtype, 2048, hidden, hidden).compile().as_text()


@pytest.mark.parametrize(
    ("dtype", "positions", "features", "hidden", "sizes"),
    [
        ("bfloat16", 8192, 300, 257, {320, 288, 1028, 1056}),  # x·W writes the gates as they are
        ("bfloat16", 8192, 264, 258, {264, 288, 1032}),
        ("float32", 8192, 250, 250, {252, 1000}),
        ("bfloat16", 1024, 650, 650, {650, 2600}),
        ("bfloat16", 8192, 100, 100, {100, 400}),
        ("bfloat16", 8192, 99, 100, {104, 100, 400}),
    ],
)
def test_odd_rows_are_padded_where_that_gains(dtype, positions, features, hidden, sizes):
    found = sizes_in_products(lowered(dtype, positions, features, hidden))
    assert {size for size in found if size > 64} - {positions // 16} == sizes


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(("dtype", "columns"), [("bfloat16", {81, 88}), ("float32", {81})])
def test_only_a_16_bit_gradient_of_the_gates_is_padded(dtype, columns):
    def loss(x, w):
        return jnp.sum(contract("ijk,kdw->ijdw", x, w, "highest", native=True) ** 2)

    operands = jnp.ones((2, 3, 8), dtype), jnp.ones((8, 1, 81), dtype)
    program = jax.jit(jax.grad(loss, (0, 1))).lower(*operands)
    assert {size for size in sizes_in_products(program) if size > 64} == columns


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("real", ["bfloat16", "float32"])
@pytest.mark.parametrize("layer", ["lstm", "gru"])
def test_a_padded_stack_is_right(layer, real):
    problem = make_problem(layer, real=real, hidden=19, layers=2, directions=2, lengths=True)
    program = jax.jit(problem.with_gradients()).lower(*problem.arguments, problem.cotangents)
    assert not sizes_in_products(program) & {7, 19, 38}
    problem.check()


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_under_vmap(axes):
    rng = np.random.default_rng(0)
    x, w, d = (rng.normal(size=(3, *s)) for s in [(6, 5, 9), (9, 2, 41), (6, 5, 2, 41)])
    given = [np.float32(a[0] if axis is None else a) for a, axis in zip((x, w), axes, strict=True)]
    x, w = (np.broadcast_to(g, a.shape) for g, a in zip(given, (x, w), strict=True))
    d = np.float32(d)

    def pulled(x, w, d):
        product = jax.vmap(lambda *a: contract("ijk,kdw->ijdw", *a, "highest", native=True), axes)
        gates, pull = jax.vjp(product, x, w)
        return gates, *pull(d)

    assert 9 not in sizes_in_products(jax.jit(pulled).lower(*given, d))
    of_x, of_w = ("" if axis is None else "v" for axis in axes)
    specs = ["vijk,vkdw->vijdw", f"vijdw,vkdw->{of_x}ijk", f"vijk,vijdw->{of_w}kdw"]
    pairs = zip(specs, [(x, w), (d, w), (x, d)], strict=True)
    expected = tuple(np.einsum(spec, *map(np.float64, pair)) for spec, pair in pairs)
    assert_close(jax.jit(pulled)(*given, d), expected, tolerance(np.float32, "highest"))


@pytest.mark.usefixtures("at_any_size")
def test_the_precision_is_that_of_the_call():
    def exact(x, w):
        with jax.default_matmul_precision("highest"):
            return contract("ijk,kdw->ijdw", x, w, None, native=True)

    program = jax.jit(exact).lower(jnp.ones((2, 3, 5)), jnp.ones((5, 1, 8)))
    assert "precision = [HIGHEST, HIGHEST]" in program.as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("real", ["bfloat16", "float32"])
def test_a_large_layer_of_odd_sizes_is_right(real):
    make_problem("gru", real=real, hidden=650, inputs=301, batch=256, steps=8).check()
