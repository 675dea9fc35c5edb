"""The loops of `dense_loops` are fused with their own answers, and their limits are reported."""

import dense_loops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from answers import normal, obstacle, worst_error
from cards import CARDS, as_if_on
from dense_loops import CHOICES, KINDS, SPARSE, B, H, after, cell_of, greedy, indexed, primitive
from fused import check, with_gradients
from helpers import FORWARD, assert_close, kernels, tolerance
from interpreter import interpret
from jax import lax
from jax.interpreters import ad, batching

import jaxrnn
from benchmarks.corpus.measure import Job
from jaxrnn._core import jaxprs

EVERY = {f"{kind}: {name}": make for kind, some in KINDS.items() for name, make in some.items()}


def native_loop(fn):
    return jaxrnn.fuse(fn, implementation="native")


@pytest.mark.parametrize("name", EVERY)
def test_results_and_gradients_in_float64(name):
    with jax.enable_x64(True):
        fn, *args = EVERY[name](np.float64)
        actual, expected = (interpret(with_gradients(f), *args) for f in (native_loop(fn), fn))
    assert worst_error(actual, expected) <= 1e-9


@pytest.mark.parametrize(
    "name", ["choices: NaN", "layers: two LSTMs", "groups: norms within and across"]
)
def test_training_on_the_kernels(name):
    check(*EVERY[name](np.float32))


@pytest.mark.parametrize("name", ["an embedding", "teacher forcing", "ties"])
def test_the_same_tokens_on_the_kernels(name):
    fn, *args = CHOICES[name](np.float32)
    program = jax.jit(native_loop(fn)).lower(*args).compile()
    assert kernels(program) == [FORWARD]
    (h, token), (logits, tokens) = program(*args)
    expected = jax.jit(fn)(*args)
    np.testing.assert_array_equal([*tokens, token], [*expected[1][1], expected[0][1]])
    assert_close((h, logits), (expected[0][0], expected[1][0]), 1e-5)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_layers_whose_weights_outgrow_the_tensor_cores_blocks():
    with jax.default_matmul_precision("default"):
        check(*dense_loops.stack(np.float32, hidden=320), bound=2 * tolerance(np.float32, None))


def test_a_64_bit_token_wraps_as_it_does_in_jax():
    with jax.enable_x64(True):
        start = 2**63 - 1, 2**32 + 3, -(2**60) + 2
        fn, *args = dense_loops.decoder(np.float64, indexed, greedy, start)
        actual, expected = interpret(native_loop(fn), *args), interpret(fn, *args)
    assert worst_error(actual, expected) <= 1e-9
    assert tuple(actual[1][1][0]) == start


def test_a_table_may_hold_the_numbers_that_stand_for_infinity_and_nan():
    def edit(p):
        p["table"][:3, 0] = np.float32([13, -13, 11]) * 2.0**124
        return p

    embed = lambda p, token, x: p["table"][token] * 2.0**-126  # noqa: E731
    fn, *args = dense_loops.decoder(np.float32, embed, greedy, edit=edit)
    assert worst_error(interpret(native_loop(fn), *args), interpret(fn, *args)) <= 1e-5


def test_nan_spreads_through_sparse_weights_only_in_its_own_row():
    fn, p, h, xs = SPARSE["at and add"](np.float32)
    xs[2, 1, 5] = np.nan
    actual, expected = (interpret(f, p, h, xs)[1] for f in (native_loop(fn), fn))
    assert worst_error((actual[:3], actual[:, ::2]), (expected[:3], expected[:, ::2])) <= 1e-5


def test_what_is_on_no_cycle_is_not_made_dense():
    """A counter looks up the input, and the read-out is sparse."""

    def fn(r, values, table):
        def step(carry, _):
            h, t = carry
            h = jnp.tanh(h @ r + table[t])
            return (h, t + 1), (h[:, np.arange(40).reshape(8, 5) % H] * values).sum(-1)

        return lax.scan(step, (jnp.zeros((B, H)), 0), length=9)[1]

    args = (normal(*shape, dtype="float32") for shape in [(H, H), (8, 5), (9, H)])
    eqns = jax.make_jaxpr(native_loop(fn))(*args).eqns
    names = [inner.primitive.name for eqn in eqns for inner in jaxprs.nested(eqn)]
    assert "gather" in names
    assert not {"scatter-add", "eq"} & set(names)


def test_a_primitive_has_the_value_of_its_lowering():
    theirs = primitive(jnp.sin)
    theirs.def_impl(jnp.cos)
    fn, *args = after(theirs.bind)(np.float32)
    expected = interpret(after(jnp.sin)(np.float32)[0], *args)
    assert worst_error(interpret(native_loop(fn), *args), expected) <= 1e-5


def _with_its_own_transpose():
    reversal = primitive(lambda x: x)
    ad.deflinear2(reversal, lambda cotangent, _: [-cotangent])
    return reversal.bind


def _that_looks_across_vmap():
    largest = primitive(lambda x: x)
    batching.primitive_batchers[largest] = lambda args, axes: (args[0].max(axes[0]), None)
    return largest.bind


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (after(primitive(lambda z: jnp.cumsum(z, -1)).bind), "`theirs`"),
        (after(primitive(jnp.sin, lambda t, z: t * z.mean(0)).bind), "is not pointwise"),
        (after(_with_its_own_transpose()), "`theirs`"),
        (after(_that_looks_across_vmap()), "`theirs`"),
        (after(dense_loops.in_groups(jax.nn.softmax, 33), hidden=165), "the limit is 32"),
        (after(lambda z: z + z.argmax(0)), "over rows"),
        (dense_loops.of(indexed, lambda z, t, x: t + z.argmax(-1)), "integers that may not be"),
        (
            dense_loops.of(indexed, lambda z, t, x: jnp.where(z[:, 0] > 0, t, z.argmax(-1))),
            "and on itself",
        ),
        (cell_of(lambda p, h, x: (h[:, np.c_[:H]] * x[..., None]).sum(-1) @ p["r"]), "`gather`"),
    ],
)
def test_what_is_left(make, reason):
    assert reason in obstacle(*make(np.float32))


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("sampled_decoder", "cluster"),
        ("frame_feedback_decoder", "grid"),
        ("slstm_first_step_test", "cluster"),
        ("spike_primitive", "cluster"),
        ("sparse_reservoir", "portable"),
    ],
)
def test_an_h100_takes_the_benchmarks_loops_by_default(name, kernel):
    _, fused, arguments, _ = Job("dense", name, "real", 0, False, None).programs()
    with as_if_on(CARDS["h100"]), jax.default_matmul_precision("default"):
        records = jaxrnn.explain(fused, *arguments)
    assert [r.kernel for r in records if r.op != "matmul"] == [kernel]


def test_a_large_and_nearly_empty_matrix_stays_sparse():
    def fn(values, senders, receivers, xs):
        def step(h, x):
            return jnp.tanh(jax.ops.segment_sum(values * h[senders], receivers, len(h)) + x), h

        return lax.scan(step, xs[0], xs)

    shapes = [(60_000,)] * 3 + [(100, 20_000)]
    args = map(jax.ShapeDtypeStruct, shapes, ("f4", "i4", "i4", "f4"))
    with as_if_on(CARDS["h100"]):
        (record,) = jaxrnn.explain(jaxrnn.fuse(fn), *args)
    assert record.kernel == "as written"
