"""float32's products as scaled float16. A CPU is made to take them as a GPU would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cards import CARDS
from helpers import assert_close, make_problem

import jaxrnn
from jaxrnn._recurrence import half_matmul, passes, to_half
from jaxrnn._recurrence.products import contract
from jaxrnn._runtime import native

BOUND = 1e-3


@pytest.fixture
def at_any_size(monkeypatch):
    def rows(array, factors):
        return to_half._in_two_passes(array, (2,), 1.0 if factors is None else factors[:, None])

    own = type(passes.forward).fastest

    def fastest(self, settings, platform, *rest):
        return own(self, settings, "cuda", *rest)

    monkeypatch.setattr(half_matmul, "_pays", lambda *_: True)
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(half_matmul, "_has_tensor_cores", lambda _: True)
        monkeypatch.setattr(to_half, "_rows", rows)
        monkeypatch.setattr(native, "device", {"cuda": CARDS["h100"]}.get)
        monkeypatch.setattr(type(passes.forward), "fastest", fastest)
    jax.clear_caches()
    yield
    jax.clear_caches()


def halved_products(function, *arguments):
    lines = jax.jit(function).lower(*arguments).as_text().splitlines()
    return sum("dot_general" in line and "xf16>" in line for line in lines)


def gradients(x, w, d):
    return jax.vjp(lambda x, w: contract("ijk,kdw->ijdw", x, w, None, native=True), x, w)[1](d)


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def exact(x, w, d):
    x, w, d = (a.astype(np.float64) for a in (x, w, d))
    return np.einsum("ijdw,kdw->ijk", d, w), np.einsum("ijk,ijdw->kdw", x, d)


SHAPES = (6, 5, 9), (9, 2, 40), (6, 5, 2, 40)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_each_position_and_each_feature_keeps_its_digits(size):
    x, w, d = draw(*SHAPES)
    features = np.resize(np.float32([1e-10, 1, 1e10]), 9)
    steps = np.float32([1e-8, 1, 1e8, 0, 1e-4, 1])[:, None, None, None] * np.float32(size)
    x, w, d = x * features, w / features[:, None, None], d * steps
    assert halved_products(gradients, x, w, d) == 2
    dx, dw = map(np.asarray, jax.jit(gradients)(x, w, d))
    expected_dx, expected_dw = exact(x, w, d)
    assert_close(list(dw), list(expected_dw), BOUND)
    assert_close(list(dx * np.float64(features)), list(expected_dx * features), BOUND)


@pytest.mark.usefixtures("at_any_size")
def test_a_column_may_be_as_small_as_the_manual_says():
    x, w, d = draw(*SHAPES)
    d[..., :20] *= 1e-8
    assert_close(jax.jit(gradients)(x, w, d)[1][..., :20], exact(x, w, d)[1][..., :20], BOUND)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_spoils_only_what_it_meets(bad):
    x, w, d = draw(*SHAPES)
    d[1, 2, 0, 3] = x[4, 4, 4] = bad
    with np.errstate(invalid="ignore"):
        expected = exact(x, w, d)
    for actual, right in zip(jax.jit(gradients)(x, w, d), expected, strict=True):
        finite = np.isfinite(right)
        np.testing.assert_array_equal(np.isfinite(actual), finite)
        assert_close(np.asarray(actual)[finite], right[finite], BOUND)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_under_vmap(axes):
    shapes = [s if a is None else (3, *s) for s, a in zip(SHAPES, (*axes, 0), strict=True)]

    def pulled(ours):
        mapped = jax.vmap(
            lambda *a: contract("ijk,kdw->ijdw", *a, None if ours else "highest", native=ours), axes
        )
        return lambda x, w, d: jax.vjp(mapped, x, w)[1](d)

    assert halved_products(pulled(True), *draw(*shapes)) == (0 if axes[0] is None else 2)
    assert_close(jax.jit(pulled(True))(*draw(*shapes)), pulled(False)(*draw(*shapes)), BOUND)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("layer", ["lstm", "gru"])
def test_a_layer(layer):
    problem = make_problem(layer, directions=2, lengths=True)
    arguments = *problem.arguments, problem.cotangents
    assert halved_products(problem.with_gradients(), *arguments) == 4
    assert_close(problem.run(), problem.expected(), BOUND)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "highest"])
def test_a_large_layer_takes_them_unless_it_needs_true_float32(precision):
    problem = make_problem(hidden=512, inputs=512, batch=512, steps=8, precision=precision)
    count = halved_products(problem.with_gradients(), *problem.arguments, problem.cotangents)
    assert count == (0 if precision else 4)
    if not precision:
        problem.check()


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "count"), [("default", 4), ("highest", 0)])
def test_a_fused_loop_takes_them_too(precision, count):
    def loss(x, w, r):
        def step(h, x):
            a, b, c = jnp.split(x @ w + h @ r, 3, -1)
            return (jnp.tanh(a) * jax.nn.sigmoid(b) + 0.1 * jnp.tanh(c),) * 2

        return jax.lax.scan(step, jnp.zeros(x.shape[1:]), x)[1].sum()

    shapes = [jax.ShapeDtypeStruct(s, "f4") for s in [(64, 64, 512), (512, 1536), (512, 1536)]]
    with jax.default_matmul_precision(precision):
        fused = jaxrnn.fuse(loss, implementation="native")
        assert halved_products(jax.grad(fused, (0, 1, 2)), *shapes) == count
