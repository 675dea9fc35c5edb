"""float32's products as scaled float16. A CPU is made to take them as a GPU would."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cards import CARDS
from helpers import (
    BACKWARD,
    FORWARD,
    assert_close,
    assert_same_bits,
    compile_with,
    kernels_in,
    make_problem,
    run_with,
)
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxrnn
from jaxrnn._dense import cpu_matmul, half_matmul, passes, to_half, wavefront
from jaxrnn._dense.products import contract
from jaxrnn._runtime import native

BOUND = 1e-3


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def rows(array, factors):
        return to_half._in_two_passes(array, (2,), 1.0 if factors is None else factors[:, None])

    own = type(passes.forward).fastest

    def fastest(self, settings, platform, *rest):
        return own(self, settings, "cuda", *rest)

    if jax.default_backend() == "cpu":
        monkeypatch.setattr(half_matmul, "_has_tensor_cores", lambda _: True)
        monkeypatch.setattr(cpu_matmul, "applies", lambda *_: False)
        monkeypatch.setattr(to_half, "_rows", rows)
        monkeypatch.setattr(native, "device", {"cuda": CARDS["h100"]}.get)
        monkeypatch.setattr(type(passes.forward), "fastest", fastest)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def at_any_size(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(half_matmul, "_pays", lambda *_: True)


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
@pytest.mark.parametrize(
    ("layer", "options"), [("lstm", {"time_major": True}), ("gru", {"resets": True})]
)
def test_a_layer_with_nan_in_its_padding(layer, options, hidden):
    problem = make_problem(layer, hidden=hidden, directions=2, lengths=[5, 2, 0], **options)
    padding = np.arange(5) >= problem.lengths[:, None]
    padding = padding.T if options.get("time_major") else padding
    spoilt = problem.replace(x=np.where(padding[..., None], np.float32("nan"), problem.x))
    assert halved_products(problem.with_gradients(), *problem.arguments, problem.cotangents) == 4
    results = _, (_, dx, _) = spoilt.run()
    assert_close(results, problem.expected(), BOUND)
    assert not np.asarray(dx)[padding].any()


def one_step(x, w):
    """x [B, I] · w [I, H] as the forward loop sees it, from a ReLU layer with both signs of w."""
    layers = [jaxrnn.Weights(sign * w, jnp.zeros((w.shape[1],) * 2)) for sign in (1, -1)]
    y, _ = jaxrnn.rnn([layers], x[:, None], activation="relu", implementation="native")
    return jnp.subtract(*jnp.split(y[:, 0], 2, axis=1))


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("inputs", [9, 300])
def test_the_gates_keep_the_digits_of_each_row_feature_and_column(inputs):
    x, w = draw((6, inputs), (inputs, 40))
    rows = np.float32([1e-12, 1, 1e12, 0, 1e-4, 1e8])[:, None]
    features, columns = np.resize(np.float32([1e-10, 1, 1e10]), inputs), np.repeat([1e-8, 1], 20)
    assert halved_products(one_step, x, w) == 1
    for size in (1e-12, 1, 1e12):
        a, b = x * rows * features, np.float32(w / features[:, None] * columns * size)
        actual, expected = np.asarray(jax.jit(one_step)(a, b)), np.float64(a) @ np.float64(b)
        for half in (slice(20), slice(20, None)):
            kept = rows[:, 0] * size * columns[half][0] > 1e-30
            assert_close(list(actual[kept, half]), list(expected[kept, half]), BOUND)
        assert not actual[3].any()


@pytest.mark.usefixtures("at_any_size")
def test_one_input_weight_may_be_as_large_as_the_manual_says():
    x, w = draw((6, 9), (9, 40))
    w[1, 2] = 1e8
    assert_close(list(jax.jit(one_step)(x, w)[:, 3:]), list(np.float64(x) @ w[:, 3:]), BOUND)


@pytest.mark.usefixtures("at_any_size")
def test_an_infinite_feature_saturates_the_gates_and_nan_spoils_only_its_row():
    problem = make_problem("gru", batch=4)
    problem.x[1, 2, 3], problem.x[2, 3, 4] = np.inf, np.nan
    assert halved_products(problem.function(), *problem.arguments) == 1
    with np.errstate(all="ignore"):
        actual, expected = np.asarray(problem.infer()[0]), problem.expected()[0][0]
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert_close(list(np.nan_to_num(actual)), list(np.nan_to_num(expected)), BOUND)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_a_layer_under_vmap(axes):
    first, second = (make_problem("gru", seed=seed, state=False) for seed in (0, 1))
    given = []
    for name, axis in zip(("params", "x"), axes, strict=True):
        own = getattr(first, name)
        both = jax.tree.map(lambda *a: np.stack(a), own, getattr(second, name))
        given.append(own if axis is None else both)
        second = second.replace(**{name: own}) if axis is None else second
    mapped = jax.vmap(lambda *a: jaxrnn.gru(*a, implementation="native")[0], axes)
    assert halved_products(mapped, *given) == 1
    expected = [member.expected()[0][0] for member in (first, second)]
    assert_close(list(jax.jit(mapped)(*given)), expected, BOUND)


@pytest.mark.usefixtures("at_any_size")
def test_in_chunks():
    problem = make_problem(steps=6, chunk_size=3, lengths=True)
    assert halved_products(problem.with_gradients(), *problem.arguments, problem.cotangents) == 5
    assert_close(problem.run(), problem.expected(), BOUND)


@pytest.mark.usefixtures("at_any_size")
def test_second_derivatives_flow_through_the_product():
    problem = make_problem("rnn", state=False)

    def curvature(x, **options):
        slope = jax.grad(lambda x: jaxrnn.rnn(problem.params, x, **options)[0].sum())
        return jax.jvp(slope, (x,), (x,))[1]

    ours = functools.partial(curvature, implementation="native")
    assert halved_products(ours, problem.x)
    plain = functools.partial(curvature, implementation="xla", precision="highest")
    assert_close(jax.jit(ours)(problem.x), jax.jit(plain)(problem.x), 3 * BOUND)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_converts_its_own_rows(kind):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    problem = make_problem(batch=4, state=False)
    mesh = Mesh(jax.devices()[:2], ("data",), axis_types=(kind,))
    x = jax.device_put(problem.x, NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh):
        program = compile_with([FORWARD], problem.function(), *problem.replace(x=x).arguments)
        assert "f16[" in program.as_text()
        assert "all-gather" not in program.as_text()
        assert_close(program(*problem.replace(x=x).arguments), problem.expected()[0], BOUND)


@pytest.mark.usefixtures("at_any_size")
def test_an_exported_program_has_none():
    problem = make_problem()
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in (FORWARD, BACKWARD)]
    export = jax.export.export(jax.jit(problem.with_gradients()), disabled_checks=allowed)
    assert "xf16>" not in export(*problem.arguments, problem.cotangents).mlir_module()


@pytest.mark.usefixtures("at_any_size")
def test_a_fused_loop():
    def loop(x, w, r):
        def step(h, x):
            return (jnp.tanh(x @ w + h @ r),) * 2

        return jax.lax.scan(step, jnp.zeros((3, 16)), x)[1]

    x, w, r = (a / 4 for a in draw((5, 3, 9), (9, 16), (16, 16)))
    h, expected = np.zeros((3, 16)), []
    for row in np.float64(x):
        expected.append(h := np.tanh(row @ w + h @ r))
    fused = jaxrnn.fuse(loop, implementation="native")
    assert halved_products(fused, x, w, r) == 1
    assert_close(jax.jit(fused)(x, w, r), np.stack(expected), BOUND)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 64, 650, 2048, 20000])
def test_the_kernel_converts_rows_to_the_nearest_float16(width):
    array, factors = draw((2, 37, width), (2, width))
    array *= np.geomspace(1e-25, 1e25, 37, dtype=np.float32)[:, None]
    factors = np.exp2(np.round(factors))

    def convert(array, factors):
        half, scales = to_half.to_half(array, "srw", "sr", to_half.Scales(factors, "sw"))
        return half, scales.values

    assert kernels_in(convert, array, factors) == {"jaxrnn_to_half"}
    exact = np.float64(array) * factors[:, None]
    scales = np.exp2(np.floor(np.log2(np.abs(exact).max(-1))) - 14)
    expected = np.float16(exact / scales[..., None]), np.float32(scales)
    assert_same_bits(jax.jit(convert)(array, factors), expected)


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("batch", "hidden", "count"),
    [(32, 1024, 4), (8, 1024, 0), (256, 384, 4), (2048, 384, 1), (2048, 128, 0)],
)
def test_only_products_that_gain_and_add_little_memory_take_them(batch, hidden, count):
    params = jax.eval_shape(lambda: jaxrnn.init_lstm(jax.random.key(0), hidden, hidden))
    x = jax.ShapeDtypeStruct((batch, 20, hidden), jnp.float32)
    slopes = jax.grad(lambda *a: jaxrnn.lstm(*a, implementation="native")[0].sum(), (0, 1))
    assert halved_products(slopes, params, x) == count


@pytest.mark.usefixtures("at_any_size")
def test_large_weights_are_converted_again_for_the_gradient(monkeypatch):
    x, w, d = draw(*SHAPES)
    monkeypatch.setattr(half_matmul, "_HARMLESS_BYTES", 2 * w.size)
    monkeypatch.setattr(half_matmul, "applies", lambda *_: True)
    assert "optimization_barrier" in jax.jit(gradients).lower(x, w, d).as_text()
    assert_close(jax.jit(gradients)(x, w, d), exact(x, w, d), BOUND)


@pytest.mark.usefixtures("at_any_size")
def test_layers_whose_inputs_differ_still_overlap(monkeypatch):
    monkeypatch.setattr(wavefront, "device", lambda: CARDS["h100"])
    monkeypatch.setattr(wavefront, "FEWEST_STEPS", 6)
    monkeypatch.setattr(wavefront.Stack, "pieces", lambda *_: 2)
    problem = make_problem("rnn", layers=2, steps=6)
    assert halved_products(problem.function(), *problem.arguments) == 2  # the loops that are alone
    actual = run_with([FORWARD] * 3, problem.function(), *problem.arguments)
    assert_close(actual, problem.expected()[0], BOUND)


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
