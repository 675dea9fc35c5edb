"""`fuse` says what it did: its records, its warnings, its errors, and those of `checkify`."""

import functools
import warnings

import jax
import jax.numpy as jnp
import pytest
from fused import H, I, elman, looped, problem
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxrnn
from jaxrnn._fuse import rewrite

native = functools.partial(jaxrnn.fuse, implementation="native")
sorting = looped(lambda w, r, h, x: jnp.sort(h @ r + x @ w))


def records(fn, **options):
    return jaxrnn.explain(jaxrnn.fuse(fn, **options), *problem())


def warnings_of(fn, calls=1):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(calls):
            jax.eval_shape(lambda *args: fn(*args), *problem())
    return caught


def slope(r, h):
    return jax.grad(lambda r: jnp.tanh(h @ r).sum())(r)


def training(w, r, h, x):
    return lax.scan(lambda r, _: (r - slope(r, h), None), r, length=3)[0]


def training_with_no_product(w, r, h, x):
    return lax.fori_loop(0, 3, lambda _, r: r - jax.grad(lambda r: jnp.cumprod(r).sum())(r), r)


def training_until_done(w, r, h, x):
    return lax.while_loop(lambda r: r.sum() > 0, lambda r: r - slope(r, h), r)


def traced_bounds(w, r, h, x):
    return lax.fori_loop(0, (x > 0).sum(), lambda _, h: jnp.tanh(h @ r), h)


def delay(w, r, h, x):
    return lax.scan(lambda last, x: (x, x - last), x[0], x)


def unused_delay(w, r, h, x):
    return lax.scan(lambda last, x: (x, 2 * x), x[0], x)[1]


@pytest.mark.parametrize(
    ("fn", "op", "reason"),
    [
        (training, "scan", "training loop"),
        (training_with_no_product, "scan", "training loop"),
        (training_until_done, "while_loop", "training loop"),
        (traced_bounds, "while_loop", "traced bounds"),
        (jax.jit(traced_bounds), "while_loop", "traced bounds"),
        (jax.custom_jvp(traced_bounds), "while_loop", "traced bounds"),
        (jax.custom_batching.sequential_vmap(training), "scan", "training loop"),
        (delay, "scan", "no floating-point carry depends"),
        (unused_delay, "scan", "no floating-point carry depends"),
    ],
)
@pytest.mark.usefixtures("no_row_kernels")
def test_a_loop_that_is_no_recurrent_scan_has_a_record_and_is_no_error(fn, op, reason):
    if isinstance(fn, jax.custom_jvp):
        fn.defjvp(lambda primals, tangents: (fn(*primals), tangents[2]))

    def both(*args):
        return fn(*args), elman(*args)

    for fused in (both, jaxrnn.fuse(both)):
        left, taken = records(fused, implementation="native")
        assert (left.op, left.kernel, taken.implementation) == (op, "as written", "native")
        assert reason in left.reason
        assert left.source.startswith(__file__)
    with pytest.raises(ValueError, match="found no recurrent loop"):
        records(fn, implementation="native")
    assert [r.reason for r in records(fn, implementation="xla")] == ['implementation="xla"']


def test_a_record_has_the_step_that_its_kernel_runs():
    (taken,) = records(elman, implementation="native")
    assert taken.step.splitlines()[1:3] == [
        "  v0: f32 = add(products[0], gates[0])",
        "  v1: f32 = tanh(v0)",
    ]
    assert [record.step for record in records(elman, implementation="xla")] == [None]


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_so_has_that_of_a_named_layer_in_both_passes(implementation):
    def loss(params, x):
        return jaxrnn.gru(params, x, implementation=implementation)[0].sum()

    report = jaxrnn.explain(jax.grad(loss), jaxrnn.init_gru(jax.random.key(0), I, H), problem()[3])
    steps = [record.step for record in report if record.op.startswith("gru")]
    if implementation == "native":
        assert [step.count("logistic(") for step in steps] == [3, 3]
    else:
        assert steps == [None, None]


def test_a_loop_with_no_float_carry_has_no_record():
    def fn(w, r, h, x):
        return lax.map(jnp.sin, x), jnp.searchsorted(h[0], x)

    assert records(fn) == []


@pytest.mark.parametrize(
    "step",
    [
        lambda w, r, h, x: jnp.linalg.solve(r, h.T).T + x @ w,
        lambda w, r, h, x: h @ jnp.linalg.inv(r + h.T @ h),
        lambda w, r, h, x: jnp.sort(jax.linear_transpose(lambda h: h @ r, h)(h)[0]),
        jax.named_scope("transpose(jvp(cell))")(lambda w, r, h, x: jnp.sort(h @ r)),
    ],
    ids=["solve", "inv", "linear_transpose", "scope"],
)
@pytest.mark.usefixtures("no_row_kernels")
def test_a_transpose_is_not_training(step):
    with pytest.warns(UserWarning, match="no loop was fused"):
        (record,) = records(looped(step))
    assert "training" not in record.reason
    with pytest.raises(ValueError, match="cannot take the loop"):
        records(looped(step), implementation="native")


@pytest.mark.parametrize(
    "name",
    [
        "my_jaxrnn.model",
        "jaxrnn.fuse",
        "jaxrnn.loop",
        "jaxrnn.chunks",
        "jaxrnn.repeat",
        "transpose",
    ],
)
def test_no_scope_of_the_users_hides_a_loop(name):
    (record,) = records(jax.named_scope(name)(elman), implementation="native")
    assert record.implementation == "native"


def test_a_huge_body_is_refused_before_its_graph_is_built(monkeypatch):
    step = jnp.sin
    for _ in range(40):
        step = jax.jit(lambda h, step=step: step(step(h)))
    monkeypatch.setattr(rewrite, "Graph", None)
    with pytest.warns(UserWarning, match=f"its body has {2**40} operations, and the limit is"):
        (record,) = records(looped(lambda w, r, h, x: step(h)))
    assert record.kernel == "as written"


@pytest.mark.parametrize(
    "fn",
    [
        sorting,
        traced_bounds,
        lambda *args: (sorting(*args), sorting(*args), training(*args)),
        jaxrnn.fuse(sorting),
        looped(lambda w, r, h, x: delay(w, r, h, jnp.tile(h, (9, 1)))[1][:3] @ r),
    ],
    ids=["obstacle", "while_loop", "several", "inner fuse", "through a loop"],
)
@pytest.mark.usefixtures("no_row_kernels")
def test_a_call_that_fuses_nothing_warns_once(fn):
    (warning,) = warnings_of(jaxrnn.fuse(fn), calls=2)
    assert (warning.category, warning.filename) == (UserWarning, __file__)
    assert "no loop was fused, and the loop at" in str(warning.message)


def with_a_named_layer(w, r, h, x):
    return sorting(w, r, h, x), jaxrnn.gru(jaxrnn.init_gru(jax.random.key(0), I, H), x)


@pytest.mark.parametrize(
    "fused",
    [
        jaxrnn.fuse(sorting, implementation="xla"),
        jaxrnn.fuse(jaxrnn.fuse(sorting), implementation="xla"),
        jaxrnn.fuse(jaxrnn.fuse(sorting, implementation="xla")),
        jaxrnn.fuse(lambda w, r, h, x: x @ w),
        jaxrnn.fuse(lambda w, r, h, x: elman(w, r, h, x[:1])),
        jaxrnn.fuse(lambda w, r, h, x: elman(w, r, h, x[:0])),
        jaxrnn.fuse(lambda w, r, h, x: jax.random.poisson(jax.random.key(0), h**2)),
        jaxrnn.fuse(training),
        jaxrnn.fuse(lambda *args: (sorting(*args), native(elman)(*args))),
        jaxrnn.fuse(with_a_named_layer),
    ],
    ids=[
        "xla",
        "outer-xla",
        "inner-xla",
        "no-loop",
        "one-step",
        "no-step",
        "library",
        "training",
        "inner",
        "layer",
    ],
)
def test_any_other_call_is_silent(fused):
    assert warnings_of(fused) == []


def test_an_error_in_jaxrnn_is_not_an_obstacle(monkeypatch):
    def broken(*args):
        raise KeyError("lost")

    monkeypatch.setattr(rewrite, "replacement", broken)
    with pytest.raises(KeyError, match="lost"):
        records(elman, implementation="native")
    with pytest.warns(UserWarning, match=r"a bug in jaxrnn \(KeyError: 'lost'\)") as caught:
        (record,) = records(elman)
    assert (len(caught), record.kernel) == (1, "as written")


@pytest.mark.usefixtures("no_row_kernels")
def test_what_jax_cannot_transform_is_an_obstacle():
    own = Primitive("own")
    own.def_abstract_eval(lambda x: x)
    mlir.register_lowering(own, lambda context, x: [x])
    with pytest.raises(ValueError, match=r"cannot take the loop.* JAX cannot vmap `own` \(at "):
        records(looped(lambda w, r, h, x: h @ r + own.bind(x) @ w), implementation="native")

    def backward(*_):
        raise NotImplementedError("forward only")

    sign = jax.custom_vjp(lambda x: jnp.sign(x))
    sign.defvjp(lambda x: (sign(x), None), backward)
    with pytest.warns(UserWarning, match="no loop was fused.*forward only"):
        records(looped(lambda w, r, h, x: sign(h @ r)))


FAULTS = {
    "nan": looped(lambda w, r, h, x: jnp.log(h @ r + x @ w)),
    "hidden nan": looped(lambda w, r, h, x: jnp.where(h @ r > 0, jnp.sqrt(h @ r), 0.5)),
    "division": looped(lambda w, r, h, x: jnp.tanh(h @ r + 1 / jnp.floor(x @ w) ** 2)),
    "index": looped(lambda w, r, h, x: jnp.tanh(h @ r + w[(9 * x[:, 0] + 9).astype(int)])),
    "none": elman,
    "none in the branch taken": looped(
        lambda w, r, h, x: lax.cond(
            x[0, 0] > 0, lambda: jnp.tanh(h @ r) + jnp.log(x[0, 0]), lambda: h
        )
    ),
}
AROUND = {
    "alone": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda *args: f(*args)[0].sum(), 1),
    "fuse": jaxrnn.fuse,
}


@pytest.mark.parametrize(
    ("fault", "around"), [*((f, "alone") for f in FAULTS), *(("nan", a) for a in list(AROUND)[1:])]
)
def test_checkify_finds_the_errors_of_the_loop(fault, around):
    actual, expected = (
        jax.jit(checkify.checkify(AROUND[around](f), checkify.all_checks))(*problem())[0].get()
        for f in (native(FAULTS[fault]), FAULTS[fault])
    )
    assert (expected is None) == fault.startswith("none")
    assert actual == expected


@pytest.mark.parametrize("around", AROUND)
def test_without_checkify_no_trace_of_the_scan_is_lowered(around):
    assert (
        "stablehlo.while" not in jax.jit(AROUND[around](native(elman))).lower(*problem()).as_text()
    )


def test_xla_drops_the_copy_of_the_scan_that_jax_keeps_in_a_while_loop():
    def fn(w, r, h, x):
        return lax.while_loop(lambda h: h.sum() > 0, lambda h: elman(w, r, h, x)[0], h)

    assert jax.jit(native(fn)).lower(*problem()).compile().as_text().count(" while(") == 1
