"""float32's products as scaled float16. A CPU is made to take them as a GPU would."""

import functools

import half_products
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cards import CARDS
from helpers import (
    BACKWARD,
    FORWARD,
    assert_close,
    compile_with,
    kernels_in,
    make_problem,
    run_with,
    set_weights,
)
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxrnn
from jaxrnn._core import tuning
from jaxrnn._dense import cpu_matmul, cuda_matmul, half_matmul, passes, to_half, wavefront
from jaxrnn._dense.products import contract
from jaxrnn._runtime import native

BOUND = 1e-3


@pytest.fixture
def as_on_a_gpu(monkeypatch, fresh_traces):
    own = type(passes.forward).fastest

    def fastest(self, settings, platform, *rest):
        return own(self, settings, "cuda", *rest)

    if jax.default_backend() == "cpu":
        monkeypatch.setattr(half_matmul, "has_tensor_cores", lambda _: True)
        monkeypatch.setattr(cuda_matmul, "is_usable", lambda _: True)
        monkeypatch.setattr(cpu_matmul, "gains", lambda *_: None)
        for name in ("weights", "inputs", "gradient", "columns", "finish"):
            monkeypatch.setattr(to_half, name, getattr(half_products, name))
        monkeypatch.setattr(native, "device", {"cuda": CARDS["h100"]}.get)
        monkeypatch.setattr(type(passes.forward), "fastest", fastest)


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


def spread(rng, shape, decades, middle, zeros, not_finite):
    """Normal numbers, times a power of ten for each index of each axis and one for each number."""
    powers = middle + rng.uniform(-1, 1, shape) * rng.choice([0, decades])
    for axis, size in enumerate(shape):
        along = [size if i == axis else 1 for i in range(len(shape))]
        powers += rng.uniform(-1, 1, along) * rng.choice([0, decades])
    array = np.float32(rng.normal(size=shape) * 10.0 ** np.clip(powers, -36, 18))
    array[(rng.random(shape) < zeros) | (np.abs(array) < 1e-37)] = 0
    odd = rng.random(shape) < not_finite
    return np.where(odd, rng.choice(np.float32([np.inf, -np.inf, np.nan]), shape), array)


def assert_as_tf32(actual, spec, a, b):
    """Each element is within 2^-9 of its terms' magnitudes, which is twice the bound of TF32."""
    with np.errstate(invalid="ignore"):
        product = functools.partial(np.einsum, spec, optimize=a.size > 10**4)
        a, b = np.float64(a), np.float64(b)
        expected, magnitudes = product(a, b), product(np.abs(a), np.abs(b))
    actual, finite = np.asarray(actual), np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    underflow = 1e-36 * (magnitudes[finite] > 0)  # a CPU has no subnormal numbers
    error = np.abs(actual[finite] - expected[finite])
    assert (error <= 2.0**-9 * magnitudes[finite] + underflow).all()


@pytest.mark.usefixtures("at_any_size")
def test_every_element_is_as_good_as_tf32_at_any_spread_of_magnitudes():
    @jax.jit
    def products(x, w, d, h):
        gates, scales = half_matmul.gates(x[None], w[None])
        of_r = contract("ijdh,ijdw->dhw", h, d, None, native=True)
        return (gates * scales[..., None])[0], *gradients(x, w, d), of_r

    shapes, rng = (*SHAPES, (6, 5, 2, 11)), np.random.default_rng(0)
    assert halved_products(products, *draw(*shapes)) == 4
    for _ in range(200):
        style = [rng.choice(some) for some in ([2, 6, 12], [0, -16], [0, 0.3, 0.9], [0, 0, 0.004])]
        x, w, d, h = (spread(rng, shape, *style) for shape in shapes)
        gates, dx, dw, dr = products(x, w, d, h)
        assert_as_tf32(gates, "ijk,kdw->ijdw", x, w)
        assert_as_tf32(dx, "ijdw,kdw->ijk", d, w)
        assert_as_tf32(dw, "ijk,ijdw->kdw", x, d)
        assert_as_tf32(dr, "ijdh,ijdw->dhw", h, d)


def _saturated(problem, by):
    return set_weights(problem, bias=lambda b: np.resize([0, by, 0, -by, 12], b.shape))


def _from_last_step(problem):
    dy, d_state = problem.cotangents
    return problem.replace(cotangents=(np.zeros_like(dy), d_state))


def _one_hot(problem):
    rare = problem.x * np.linspace(1, 0.8, problem.x.shape[-1])
    return problem.replace(x=np.float32(rare == rare.max(-1, keepdims=True)))


@pytest.mark.usefixtures("at_any_size")
def test_ordinary_training_is_not_multiplied_again(monkeypatch):
    """The kernel clears most doubtful elements by a sample of their terms, but this counts all."""
    if jax.default_backend() != "cpu":
        pytest.skip("only the kernel's stand-in can count")
    shares = []
    finish = functools.partial(half_products.finish, note=shares.append)
    monkeypatch.setattr(to_half, "finish", finish)
    plain = make_problem(batch=8, steps=120, inputs=32, hidden=32, lengths=True)
    run = jax.jit(plain.with_gradients())

    def doubtful_share(problem):
        shares.clear()
        jax.block_until_ready(run(*problem.arguments, problem.cotangents))
        jax.effects_barrier()
        assert len(shares) == 4
        return max(shares)

    for problem in (plain, _saturated(plain, 15), plain.replace(x=30 * plain.x), _one_hot(plain)):
        assert doubtful_share(problem) < 1e-3
        assert doubtful_share(_from_last_step(problem)) < 1e-3
    assert doubtful_share(_saturated(plain, 25)) < 1e-3
    assert doubtful_share(set_weights(plain, input=lambda w: w * np.resize([1, 1e-12], 128))) > 0.1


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
    features, columns = np.resize(np.float32([1e-10, 1, 1e10]), inputs), np.repeat([1e-11, 1], 20)
    assert halved_products(one_step, x, w) == 1
    for size in (1e-12, 1, 1e12):
        a, b = x * rows * features, np.float32(w / features[:, None] * columns * size)
        actual, expected = np.asarray(jax.jit(one_step)(a, b)), np.float64(a) @ np.float64(b)
        for half in (slice(20), slice(20, None)):
            assert_close(list(actual[:, half]), list(expected[:, half]), BOUND)
        assert not actual[3].any()


@pytest.mark.usefixtures("at_any_size")
def test_one_input_weight_may_be_far_larger_than_the_others():
    x, w = draw((6, 9), (9, 40))
    w[1, 2] = 1e20
    assert_as_tf32(jax.jit(one_step)(x, w), "ik,kw->iw", x, w)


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


def by_line(actual, expected, axis):
    """The relative error of each index of one axis, apart from those where zeros are expected."""
    actual, expected = (np.moveaxis(np.float64(a), axis, 0) for a in (actual, expected))
    actual, expected = (a.reshape(len(a), -1) for a in (actual, expected))
    sizes = np.linalg.norm(expected, axis=1)
    return np.linalg.norm(actual - expected, axis=1)[sizes > 0] / sizes[sizes > 0]


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("layer", ["lstm", "gru"])
def test_a_layer_is_right_gate_by_gate_beside_saturated_gates_and_a_huge_weight(layer):
    """Closed gates have gradients near 1e-13 of the others, and feature 0 saturates one gate."""
    problem = make_problem(layer, batch=16, steps=12, inputs=40, hidden=48, lengths=True)
    problem = set_weights(problem, bias=lambda b: np.resize([0, -30, 0, 0, 0], b.shape))
    problem.params[0][0].input[0, 2] = 1e12
    problem.x[..., 0] = np.abs(problem.x[..., 0]) + 0.1
    assert halved_products(problem.with_gradients(), *problem.arguments, problem.cotangents) == 4
    ((y, _), (params, dx, _)), ((y64, _), (params64, dx64, _)) = problem.run(), problem.expected()
    pairs = [(y, y64, axis) for axis in range(3)] + [(dx, dx64, axis) for axis in range(3)]
    for name in ("input", "recurrent"):
        pairs += [(*(getattr(p[0][0], name) for p in (params, params64)), a) for a in (0, 1)]
    worst = [by_line(*pair).max() for pair in pairs]
    assert max(worst) < 3 * BOUND, worst


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [512, 650])
def test_the_kernels_at_the_size_of_a_large_layer(hidden):
    rng = np.random.default_rng(hidden)
    shapes = (8, 128, hidden), (hidden, 1, 4 * hidden), (8, 128, 1, 4 * hidden)
    assert kernels_in(gradients, *draw(*shapes)) == {
        f"jaxrnn_{name}" for name in ("to_half", "columns_to_half", "finish_product")
    }
    for decades in (0, 6):
        x, w, d = (spread(rng, shape, decades, 0, 0.1, 0) for shape in shapes)
        dx, dw = jax.jit(gradients)(x, w, d)
        gates, scales = jax.jit(half_matmul.gates)(x[None], w[None])
        x, w, d = x.reshape(1024, -1), w[:, 0], d.reshape(1024, -1)
        assert_as_tf32((gates * scales[..., None]).reshape(d.shape), "ik,kw->iw", x, w)
        assert_as_tf32(dx.reshape(x.shape), "iw,kw->ik", d, w)
        assert_as_tf32(dw[:, 0], "ik,iw->kw", x, d)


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
def test_layers_whose_inputs_differ_still_overlap(monkeypatch):
    monkeypatch.setattr(wavefront, "device", lambda: CARDS["h100"])
    monkeypatch.setattr(tuning, "OVERLAP_STEPS", 6)
    monkeypatch.setattr(wavefront.Wavefront, "pieces", lambda *_: 2)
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
