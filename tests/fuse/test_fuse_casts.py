"""Casts to narrower types: they round, and no sum or state is kept narrower than it is written."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from answers import (
    as_compiled,
    in_turns,
    loop,
    normal,
    obstacle,
    round_trip,
    same_answer,
    worst_error,
)
from fused import with_gradients
from helpers import FORWARD, compile_with
from interpreter import interpret
from jax import lax

import jaxrnn
from jaxrnn._step.rounding import ROUNDABLE, narrows, rounded

pytestmark = pytest.mark.usefixtures("x64")
native = functools.partial(jaxrnn.fuse, implementation="native")


def edges(dtype):
    """Numbers of every size, ties, and the neighbours of the narrow types' limits."""
    ties = (1 + np.arange(64) / 2.0 ** np.array([[3], [4], [5], [8], [11], [24]])).ravel()
    limits = [448, 464, 465, 240, 248, 57344, 61440, 65504, 65519.9, 65520, 3.39e38, 3.4e38]
    sizes = np.concatenate(
        [np.geomspace(1e-12, 1e6, 600), ties, ties / 2**15, ties / 2**25, limits]
    )
    return np.concatenate([sizes, -sizes, [0, np.inf, -np.inf, np.nan]]).astype(dtype)


@pytest.mark.skipif(
    "--xla_cpu_use_fusion_emitters=false" in os.environ.get("XLA_FLAGS", ""),
    reason="XLA's older code generator rounds -0 and NaN otherwise than its default one",
)
@pytest.mark.parametrize("wide", ["float32", "float64"])
def test_the_kernels_round_every_number_as_a_cast_does(wide):
    types = sorted((t for t in ROUNDABLE if narrows(wide, t)), key=str)
    formats = [(8, 7), (5, 10), (4, 3), (2, 0), (11, 20)]

    def roundings(v):
        return [round_trip(v, t) for t in types] + [lax.reduce_precision(v, *f) for f in formats]

    def fn(x):
        # Each rounding is on the cycle, since the carry decides what it is given.
        def step(seen, x):
            values = roundings(jnp.where(seen < 0, 0, x))
            return seen + sum((v > 0).astype(x.dtype) for v in values), values

        return lax.scan(step, jnp.zeros_like(x[0]), x)[1]

    x = edges(wide).reshape(2, -1)
    program = compile_with([FORWARD], native(fn), x)
    assert "reduce-precision" not in program.as_text()
    outside = jax.jit(lambda x: [rounded(x, t) for t in types])(x)
    # From float64 to 16 bits XLA rounds once on some CPUs, and twice on others, as the kernels do.
    once, twice = (as_compiled(roundings, given) for given in (x, x.astype("float32")))
    expected = [
        b if t in ("float16", "bfloat16") else a
        for t, a, b in zip(map(str, [*types, *formats]), once, twice, strict=True)
    ]
    for name, actual, e in zip(
        [*types, *formats, *types], [*program(x), *outside], expected * 2, strict=False
    ):
        np.testing.assert_array_equal(actual, e, err_msg=str(name))


def quantised_state(h, x, r, q):
    return (h := q(h)) / 2 + jnp.tanh(h @ r + x)


STEPS = {
    "straight through": lambda h, x, r, q: (
        h + lax.stop_gradient(q(h) - h) + 0.01 * jnp.tanh(h @ r + x)
    ),
    "the error, fed back": lambda h, x, r, q: (v := h @ r + x) - q(v),
    "twice": lambda h, x, r, q: q(v := jnp.tanh(h @ r + x)) / 3 + jnp.sin(q(v)),
    "for the product and the step": quantised_state,
    "a row's mean": lambda h, x, r, q: jnp.tanh(h @ r + x * q(h.mean(1, keepdims=True))),
    "the mean of a narrow layer": lambda h, x, r, q: jnp.tanh(
        ((v := h @ r[:, :5]) - q(v.mean(1, keepdims=True) * x[:, :1])) @ r[:5] + x
    ),
    "an input and a bias": lambda h, x, r, q: jnp.tanh(h @ r + q(x) + q(r[0])),
    "weights, straight through": lambda h, x, r, q: jnp.tanh(
        h @ (r + lax.stop_gradient(q(r) - r)) + x
    ),
}
ROUNDINGS = {
    "bfloat16": round_trip,
    "float8": functools.partial(round_trip, dtype=jnp.float8_e4m3fn),
    "reduce_precision": lambda x: lax.reduce_precision(x, 5, 4),
}


@pytest.mark.parametrize(("name", "rounding", "same"), in_turns(STEPS, ROUNDINGS))
def test_a_rounding_rounds_the_value_and_its_cotangent(name, rounding, same):
    same(*loop(functools.partial(STEPS[name], q=ROUNDINGS[rounding])))


def quantised_concatenation(q):
    return loop(lambda h, x, r: jnp.tanh(q(jnp.hstack([x, h])) @ jnp.vstack([r, r.T])))


def test_a_concatenation_that_is_rounded_to_16_bits_is_split():
    same_answer(*quantised_concatenation(round_trip))


def two_layers(q, r, hs, xs):
    """The second layer's concatenation is of two carries, and is an output too."""
    joined = jnp.vstack([r[1], r[1].T])

    def step(hs, x):
        first = jnp.tanh(q(jnp.hstack([x, hs[0]])) @ jnp.vstack([r[0], r[0].T]))
        both = q(jnp.hstack([first, hs[1]]))
        return (first, jnp.tanh(both @ joined)), jnp.sin(both)

    return lax.scan(step, hs, xs)


@pytest.mark.parametrize(
    ("mapped", "q"),
    [("r0", round_trip), ("h1", round_trip), ("xs", lambda x: lax.reduce_precision(x, 5, 10))],
)
def test_each_member_of_a_vmap_rounds_its_own_cotangent_of_a_concatenation(mapped, q):
    shapes = {"r0": (8, 8), "r1": (8, 8), "h0": (2, 8), "h1": (2, 8), "xs": (4, 2, 8)}
    args = [
        normal(*(3,) * (name == mapped), *shape, seed=seed) / 3
        for seed, (name, shape) in enumerate(shapes.items())
    ]

    def members(wrap):
        fn = wrap(lambda r0, r1, h0, h1, xs: two_layers(q, (r0, r1), (h0, h1), xs))
        axes = [0 if name == mapped else None for name in shapes]
        return interpret(with_gradients(jax.vmap(fn, axes)), *args)

    assert worst_error(members(native), members(lambda fn: fn)) <= 1e-9


def test_the_members_cotangents_of_a_float16_concatenation_are_summed_in_float32():
    """Each is about 4e4, and float16 ends at 65504."""

    def fn(r, xs):
        def step(h, x):
            joined = jnp.hstack([x, h]).astype("float16")
            return (jnp.dot(joined, r, preferred_element_type="float32"),) * 2

        return lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]

    r = np.float16(np.tile(np.vstack([np.eye(8), np.eye(8) / 64]), (3, 1, 1)))
    xs = np.ones((4, 2, 8), "float32")

    def gradient(fn):
        return jax.grad(lambda xs: 4e4 * jax.vmap(fn, (0, None))(r, xs).sum())

    expected = as_compiled(gradient(fn), xs)
    assert expected.min() > 1e5
    assert worst_error(jax.jit(gradient(native(fn)))(xs), expected) <= 1.5e-3


@pytest.mark.parametrize("rounding", ["float8", "reduce_precision"])
def test_a_concatenation_that_is_rounded_to_fewer_bits_is_left(rounding):
    assert "between units" in obstacle(*quantised_concatenation(ROUNDINGS[rounding]))


def test_a_rounding_within_a_custom_function_and_its_rule():
    function = jax.custom_vjp(lambda x: round_trip(jnp.tanh(x)))
    function.defvjp(lambda x: (function(x), None), lambda _, g: (round_trip(g, jnp.float16),))
    same_answer(*loop(lambda h, x, r: function(h @ r + x)))


def test_float32_arithmetic_beside_float64_stays_float32():
    def step(h, x, r):
        narrow = (h @ r + x).astype("float32")
        return jnp.tanh(
            (narrow + jnp.exp2(jnp.floor(20 + x)).astype("float32")).astype(h.dtype) % 1
        )

    same_answer(*loop(step, steps=3), bound=1e-6)


def test_weights_in_16_bits_are_rounded_and_in_float8_are_left():
    def step(h, x, r, dtype):
        return jnp.tanh(h @ round_trip(r, dtype) + x)

    fn, *args = loop(functools.partial(step, dtype=jnp.bfloat16))
    same_answer(fn, *args, bound=1e-2)  # each step's gradient of r is not rounded to 16 bits
    assert worst_error(jax.jit(native(fn))(*args), as_compiled(fn, *args)) < 1e-12
    assert "rounded at each" in obstacle(*loop(functools.partial(step, dtype=jnp.float8_e4m3fn)))


@pytest.mark.parametrize("result", ["float32", "bfloat16"])
def test_a_float32_phase_beside_a_bfloat16_product(result):
    def step(h, x, r):
        product = jnp.dot(h.astype("bfloat16"), r.astype("bfloat16"), preferred_element_type=result)
        return h + 2 + 0.05 * jnp.sin(h + x) + 1e-4 * product.astype(h.dtype)

    fn, *args = loop(step, steps=200, dtype="float32")
    same_answer(lambda *args: jnp.sin(fn(*args)), *args, bound=1e-2)


def test_float32_sums_past_the_range_of_a_float16_product():
    def step(h, x, r):
        narrow = (200 * h).astype("float16"), (1000 * r).astype("float16")
        return jnp.tanh(1e-5 * jnp.dot(*narrow, preferred_element_type="float32") + x)

    same_answer(*loop(step, dtype="float32"), bound=1e-2)


def test_a_float32_sum_of_two_bfloat16_terms_is_not_saved_in_16_bits():
    def step(h, x, r):
        product = h.astype("bfloat16") @ r.astype("bfloat16")
        return jnp.sin(product.astype(h.dtype) + (300 * x).astype("bfloat16").astype(h.dtype))

    same_answer(*loop(step, dtype="float32"), bound=2e-2)


USES = {
    "recurrent weights": lambda h, x, w: h @ w + x,
    "input weights": lambda h, x, w: h @ lax.stop_gradient(w) + (x + 1) @ w,
    "weights before a norm": lambda h, x, w: h @ lax.stop_gradient(w) + jnp.sin((x + 1) @ w),
    "weights first, by heads": lambda h, x, w: (
        h @ lax.stop_gradient(w)
        + jnp.sin(
            jnp.einsum("nko,bnk->bon", w[:16].reshape(2, 16, 16), x.reshape(4, 2, 16) + 1)
        ).reshape(4, 32)
    ),
    "scaled and transposed weights": lambda h, x, w: h @ (w / 2).T + x,
    "a bias": lambda h, x, w: h @ lax.stop_gradient(w) + x + w[0],
    "a gain of the inputs": lambda h, x, w: h @ lax.stop_gradient(w) + jnp.sin((x + 1) * w[0]),
    "an embedding": lambda h, x, w: h @ lax.stop_gradient(w) + w[(x[:, 0] > 0).astype(int)],
    "a custom function": lambda h, x, w: h @ lax.stop_gradient(w) + x + jax.nn.softplus(w[0]),
}


@pytest.mark.parametrize("name", USES)
def test_the_gradient_of_float16_weights_is_summed_in_float32(name):
    def step(h, x, w):
        narrow = [a.astype("float16") for a in (h, x, w)]
        return jnp.tanh(USES[name](*narrow) + 1).astype("float32")

    fn, *args = loop(step, steps=400, dtype="float32")
    _, (gradients,) = same_answer(lambda *args: 1000 * fn(*args).sum(), *args, bound=1e-2)
    assert 65504 < np.abs(gradients[0]).max() < np.inf


def scaled_gradient(model, params, x):
    return jax.jit(jax.grad(lambda p: 2.0**20 * model(p, x).astype("f4").mean()))(params)


@pytest.mark.parametrize("way", ["fuse", "stand-in"])
def test_flaxs_float16_lstm_takes_the_same_loss_scale(way):
    nn = pytest.importorskip("flax.linen")
    with jax.enable_x64(False):
        flax, ours = (rnn(nn.LSTMCell(32, dtype=jnp.float16)) for rnn in (nn.RNN, jaxrnn.linen.RNN))
        x = 4 * normal(32, 100, 8, dtype="f4") + 8
        params = jax.jit(flax.init)(jax.random.key(0), x)
        expected = scaled_gradient(flax.apply, params, x)
        assert 65504 < max(np.abs(g).max() for g in jax.tree.leaves(expected)) < np.inf
        model = native(flax.apply) if way == "fuse" else ours.apply
        assert worst_error(scaled_gradient(model, params, x), expected) < 1e-2


@pytest.mark.parametrize("proj_size", [None, 8])
def test_a_float16_layer_sums_the_gradients_of_float32_weights_in_float32(proj_size):
    with jax.enable_x64(False):
        params = jaxrnn.init_lstm(jax.random.key(0), 8, 16, proj_size=proj_size)
        x = normal(32, 100, 8, dtype="f4") + 4

        def gradient(**options):
            return scaled_gradient(lambda p, x: 4 * jaxrnn.lstm(p, x, **options)[0], params, x)

        expected = gradient(implementation="xla")
        assert max(np.abs(g).max() for g in jax.tree.leaves(expected)) > 65504
        for options in ({}, {"chunk_size": 32}, {"implementation": "xla"}):
            assert worst_error(gradient(dtype=jnp.float16, **options), expected) < 5e-3, options


def test_such_a_layer_exports_for_a_cpu_and_a_gpu_at_once():
    params, x = jaxrnn.init_gru(jax.random.key(0), 3, 4, dtype="f4"), normal(2, 5, 3, dtype="f4")
    options = {"dtype": jnp.float16, "implementation": "xla"}
    gradient = jax.jit(jax.grad(lambda p: jaxrnn.gru(p, x, **options)[0].astype("f4").sum()))
    exported = jax.export.export(gradient, platforms=("cpu", "cuda"))(params)
    assert worst_error(exported.call(params), gradient(params)) < 2e-3
