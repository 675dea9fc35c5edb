"""`fuse` among other transformations, its arguments, and what it reports."""

import dataclasses
import functools
import inspect
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused import B, H, I, T, check, draw, elman, looped, problem, reasons, with_gradients
from helpers import assert_close, kernels_in, tolerance
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrnn

native = functools.partial(jaxrnn.fuse, implementation="native")
BOUND = tolerance("float32", "highest")
with_a_norm = looped(lambda w, r, h, x: jax.nn.standardize(jnp.tile(h @ r + x @ w, (2, 1)), 0)[:3])


def ran(fn, *args):
    return [record.implementation for record in jaxrnn.explain(fn, *args)]


def in_an_outer_scan(w, r, h, x):
    return lax.scan(lambda h, x: elman(w, r, h, x), h, x.reshape(2, -1, *x.shape[1:]))


AROUND = {
    "jit": jax.jit(lambda *args: jax.jit(elman)(*args)),
    "cond": lambda *a: lax.cond(a[0][0, 0] < 5, elman, lambda w, r, h, x: (h, x @ w), *a),
    "vmap": lambda w, r, h, x: jax.vmap(elman, (None, None, 0, 1))(w, r, h, x),
    "vmap over weights": lambda w, r, h, x: jax.vmap(elman, (0, 0, None, None))(
        jnp.stack([w, -w]), jnp.stack([r, r.T]), h, x
    ),
    "scan": in_an_outer_scan,
    "map": lambda w, r, h, x: lax.map(lambda x: elman(w, r, h, x), jnp.stack([x, -x])),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_loop_is_found_inside(name):
    check(AROUND[name], *problem())


def test_a_loop_is_found_inside_a_while_loop():
    def fn(w, r, h, x):
        again = lambda carry: (carry[0] + 1, elman(w, r, carry[1], x)[0])  # noqa: E731
        return lax.while_loop(lambda carry: carry[0] < 2, again, (0, h))

    assert ran(native(fn), *problem()) == ["xla", "native"]
    assert_close(jax.jit(native(fn))(*problem()), jax.jit(fn)(*problem()), 2 * BOUND)


def test_a_loop_with_constants_of_its_own_inside_a_checkpoint():
    offsets = np.linspace(0, 1, H, dtype=np.float32)
    step = jax.jit(lambda w, r, h, x: jnp.tanh(h @ r + x @ w + offsets))
    check(jax.checkpoint(looped(step)), *problem(), loops=None)


def test_transformations_outside_it():
    w, r, h, x = problem()

    def transformed(fn):
        mapped = jax.vmap(fn, (None, 0, None, None))(w, jnp.stack([r, r.T]), h, x)
        return mapped, jax.jvp(lambda r: fn(w, r, h, x), (r,), (r.T,))

    actual, expected = (jax.jit(lambda f=f: transformed(f))() for f in (native(elman), elman))
    assert_close(actual, expected, 1e-5)


def test_it_runs_outside_jit_and_with_jit_disabled():
    expected = jax.jit(elman)(*problem(steps=2))
    assert_close(native(elman)(*problem(steps=2)), expected, 2 * BOUND)
    with jax.disable_jit():
        assert_close(jaxrnn.fuse(elman)(*problem(steps=2)), expected, 2 * BOUND)
        assert ran(native(elman), *problem()) == ["native"]


def saved_bytes(fn, *args):
    pullback = jax.eval_shape(lambda *a: jax.vjp(fn, *a)[1], *args)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pullback))


def lstm_like(w, r, h, x):
    a, b, c, d = jnp.split(h @ r + x @ w, 4, 1)
    return jax.nn.sigmoid(a) * h + jnp.tanh(b) * jnp.tanh(c) * jnp.tanh(d)


@pytest.mark.parametrize(
    "fn",
    [
        looped(jax.checkpoint(lstm_like)),
        jax.checkpoint(looped(lstm_like), policy=jax.checkpoint_policies.dots_saveable),
    ],
    ids=["body", "loop"],
)
def test_under_checkpoint_it_is_fused_and_saves_no_more(fn):
    check(fn, *problem(4), loops=None)
    assert {"jaxrnn_forward", "jaxrnn_backward"} <= kernels_in(
        with_gradients(native(fn)), *problem(4)
    )
    assert saved_bytes(native(fn), *problem(4, steps=50)) <= saved_bytes(fn, *problem(4, steps=50))


def mesh(kind):
    return jax.make_mesh((jax.device_count(),), ("rows",), axis_types=(kind,))


@pytest.mark.parametrize("fuse_inside", [False, True])
def test_in_an_outer_scan_inside_shard_map(fuse_inside):
    specs = {
        "mesh": mesh(AxisType.Auto),
        "in_specs": (P(), P(), P("rows"), P(None, "rows")),
        "out_specs": (P("rows"), P(None, None, "rows")),
    }
    inner = native(in_an_outer_scan) if fuse_inside else in_an_outer_scan
    args = problem(rows=2 * jax.device_count())
    expected = jax.jit(with_gradients(in_an_outer_scan))(*args)
    check(jax.shard_map(inner, **specs), *args, expected=expected, bound=2 * BOUND)


def test_an_explicit_mesh_keeps_its_shardings():
    explicit, (w, r, h, x) = mesh(AxisType.Explicit), problem(4, rows=2 * jax.device_count())
    expected = jax.jit(with_gradients(looped(lstm_like)))(w, r, h, x)
    h, x = jax.device_put(
        (h, x), tuple(NamedSharding(explicit, s) for s in (P("rows"), P(None, "rows")))
    )
    with jax.set_mesh(explicit):
        fused, plain = (
            jax.make_jaxpr(f)(w, r, h, x) for f in (native(looped(lstm_like)), looped(lstm_like))
        )
        assert fused.out_avals == plain.out_avals
        pull = lambda *a: jax.vjp(native(looped(lstm_like)), *a)  # noqa: E731
        results, pullback = jax.jit(pull)(w, r, h, x)
        cotangents = jax.jit(lambda p, y: p(y))(pullback, results)
    plain_pullback = jax.vjp(looped(lstm_like), *problem(4, rows=2 * jax.device_count()))[1]
    assert_close((results, cotangents), (expected[0], plain_pullback(expected[0])), 2 * BOUND)


def test_what_is_not_an_array_is_passed_as_it_is():
    def fn(args, train, *, name="", activation=None):
        assert train is False
        return elman(*args)[0], name, activation, 3

    for call in (lambda f, a: f(a, False, name="a"), lambda f, a: f(a, train=False, name="a")):
        jax.eval_shape(lambda a, call=call: call(native(fn), a)[0], problem())
    assert native(fn)(problem(steps=2), False, name="a", activation=len)[1:] == ("a", len, 3)
    assert inspect.signature(jaxrnn.fuse(fn)) == inspect.signature(fn)


def test_a_closed_over_tracer_and_a_solve_before_the_loop():
    w, r, h, x = problem()

    def loss(r, wrap):
        def fn(x):
            return elman(w, jnp.linalg.solve(3 * jnp.eye(H) + r, r), h, x)[0].sum()

        return wrap(fn)(x)

    with jax.checking_leaks():
        actual, expected = (
            jax.jit(jax.grad(loss), static_argnums=1)(r, f) for f in (native, jax.jit)
        )
    assert_close(actual, expected, 1e-5)


@pytest.mark.filterwarnings("ignore:fuse. no loop was fused")
@pytest.mark.usefixtures("no_row_kernels")
def test_a_loop_that_is_left_has_one_record_under_every_transformation():
    w, r, h, x = problem()

    def loss(r):
        return jaxrnn.fuse(with_a_norm)(w, r, h, x)[1].sum()

    for fn in (
        loss,
        jax.grad(loss),
        jax.jacfwd(loss),
        lambda r: jax.vmap(loss)(r[None]),
        jaxrnn.fuse(loss),
    ):
        (record,) = jaxrnn.explain(fn, r)
        assert record.implementation == "xla"
        assert f"a reduction (at {__file__}:" in record.reason
        file, line = record.source.split(":")
        assert (file, int(line)) == (inspect.getfile(looped), inspect.getsourcelines(looped)[1] + 2)


def program(fn, *args):
    return jax.jit(lambda *a: fn(*a)).lower(*args).as_text()


@pytest.mark.filterwarnings("ignore:fuse. no loop was fused")
def test_a_loop_that_is_left_is_the_same_program():
    assert program(jaxrnn.fuse(with_a_norm), *problem()) == program(with_a_norm, *problem())
    plain = jaxrnn.fuse(elman, implementation="xla")
    assert program(plain, *problem()) == program(elman, *problem())
    assert reasons(elman, *problem(), implementation="xla") == ['implementation="xla"']


def test_the_innermost_explicit_implementation_wins():
    args, xla = problem(), functools.partial(jaxrnn.fuse, implementation="xla")
    assert program(native(native(elman)), *args) == program(native(elman), *args)
    assert ran(native(xla(elman)), *args) == ["xla"]
    assert ran(xla(native(elman)), *args) == ["native"]
    inner = jax.jit(jaxrnn.fuse(elman))
    assert [ran(outer(inner), *args) for outer in (native, xla)] == [["native"], ["xla"]]


@pytest.mark.usefixtures("no_row_kernels")
def test_native_raises_the_reason():
    with pytest.raises(ValueError, match=r"the loop at .*fused.py:\d+: .* runs over rows"):
        native(with_a_norm)(*problem())
    with pytest.raises(ValueError, match="found no recurrent loop"):
        native(lambda x: lax.map(jnp.sin, x))(*draw((T, B)))


def test_bad_arguments():
    with pytest.raises(TypeError, match="fuse: fn is of type int, but must be callable"):
        jaxrnn.fuse(3)
    with pytest.raises(jax.errors.ConcretizationTypeError, match="traces its function as jax"):
        jaxrnn.fuse(float)(jnp.ones(()))
    with pytest.raises(ValueError, match="scan: implementation"):
        jaxrnn.scan(lambda c, x: (c, x), 0.0, length=2, implementation="cuda")


def test_a_training_loop_is_not_split_and_the_loop_within_it_is_found():
    def train(w, r, h, x):
        def update(r, x):
            return r - 0.1 * jax.grad(lambda r: native(elman)(w, r, h, x)[0].sum())(r), None

        return lax.scan(update, r, jnp.stack([x, -x]))[0]

    def regress(w, x):
        slope = jax.grad(lambda w, x: ((x @ w) ** 2).mean())
        return lax.scan(lambda w, x: (w - slope(w, x), None), w, x)[0]

    assert ran(native(train), *problem()) == ["xla", "native", "native"]
    assert ran(jaxrnn.fuse(regress), *problem()[::3]) == ["xla"]


def test_outside_grad_and_outside_jit_both_passes_are_taken():
    gradient = jax.grad(lambda *args: looped(lstm_like)(*args)[1].sum(), (0, 1))
    assert ran(native(gradient), *problem(4)) == ["native", "native"]
    assert_close(native(gradient)(*problem(4)), jax.jit(gradient)(*problem(4)), 2 * BOUND)


def test_a_named_layer_is_left_to_itself():
    params, x = jaxrnn.init_gru(jax.random.key(0), I, H), problem()[3]
    layer = with_gradients(functools.partial(jaxrnn.gru, implementation="xla"))
    assert jaxrnn.explain(jaxrnn.fuse(layer), params, x) == jaxrnn.explain(layer, params, x)


def test_a_named_layer_follows_an_explicit_choice_and_counts_as_a_loop():
    args = jaxrnn.init_gru(jax.random.key(0), I, H), problem()[3]
    xla = functools.partial(jaxrnn.fuse, implementation="xla")
    for layer in (jaxrnn.gru, jax.jit(jaxrnn.gru), jaxrnn.fuse(jaxrnn.gru)):
        assert [ran(outer(layer), *args) for outer in (native, xla)] == [["native"], ["xla"]]
    assert ran(native(with_gradients(jaxrnn.gru)), *args) == ["native"] * 2
    assert ran(xla(functools.partial(jaxrnn.gru, implementation="native")), *args) == ["native"]
    assert ran(native(functools.partial(jaxrnn.gru, implementation="xla")), *args) == ["xla"]
    with pytest.raises(jaxrnn.NotFused, match='gru: implementation="native" has no kernel'):
        native(jaxrnn.gru)(*args, activation=lax.lgamma)
    with pytest.raises(jaxrnn.NotFused, match="found no recurrent loop"):
        native(lambda x: jaxrnn.sequence_expand(x, 2))(args[1])


def test_a_named_layer_follows_chunk_size():
    args = jaxrnn.init_gru(jax.random.key(0), I, H), problem()[3]

    def reserve(outer, **own):
        layer = jaxrnn.fuse(functools.partial(jaxrnn.gru, **own), chunk_size=outer)
        return max(record.reserve_bytes for record in jaxrnn.explain(with_gradients(layer), *args))

    assert reserve(2) == reserve(None, chunk_size=2) == reserve(3, chunk_size=2) < reserve(None)


def test_with_only_options_it_is_a_decorator():
    options = {"implementation": "native", "chunk_size": 2}
    decorated, called = jaxrnn.fuse(**options)(elman), jaxrnn.fuse(elman, **options)
    assert program(decorated, *problem()) == program(called, *problem())
    assert program(decorated, *problem()) != program(native(elman), *problem())
    with pytest.raises(ValueError, match="fuse: chunk_size is 0"):
        jaxrnn.fuse(chunk_size=0)
    with pytest.raises(TypeError, match="fuse: fn is of type NoneType"):
        jaxrnn.fuse(None)


def test_a_result_may_be_an_object_that_is_no_pytree():
    @dataclasses.dataclass(frozen=True)
    class Output:
        last: object
        extra: object
        options: object

        def doubled(self):
            return 2 * self.last

    def fn(x, options):
        return Output(
            2 * x, [SimpleNamespace(get=Output(x + 1, 0, 0).doubled, name="mean")], options
        )

    def loss(x):
        options = SimpleNamespace(scale=x)
        output = jaxrnn.fuse(fn)(x, options)
        assert (output.options is options, output.extra[0].name) == (True, "mean")
        return output.last * output.extra[0].get()

    assert jax.grad(loss)(3.0) == jax.jit(jax.grad(loss))(3.0) == 28


def test_a_dict_keeps_its_order():
    def fn(parts, **more):
        return {"z": jnp.concatenate([*parts.values(), *more.values()]), "a": 0}

    parts = {"b": np.zeros(1), 3: np.ones(1)}
    actual, expected = (f(parts, y=np.full(1, 2), x=np.full(1, 3)) for f in (jaxrnn.fuse(fn), fn))
    assert list(actual) == ["z", "a"]
    np.testing.assert_array_equal(actual["z"], expected["z"])


@pytest.mark.filterwarnings("ignore:fuse. no loop was fused.*rule of a custom_jvp")
@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("kind", ["vjp", "jvp"])
@pytest.mark.usefixtures("no_row_kernels")
def test_a_rule_around_a_loop_keeps_its_symbolic_zeros(kind, shape):
    """As arrays, they would meet the derivative of `sqrt` at 0 or a factor of infinity."""
    w, r, h, x = problem()

    def inner(h, root, count):
        return elman(w, r, h, x)[0], root, count

    def backward(_, cotangents):
        assert isinstance(cotangents[1], SymbolicZero)
        return cotangents[0], None, None

    def push(primals, tangents):
        results = custom(*primals)
        return results, (
            tangents[0],
            *(SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in results[1:]),
        )

    if kind == "vjp":
        custom = jax.custom_vjp(inner)
        forward = lambda *args: (inner(*(arg.value for arg in args)), None)  # noqa: E731
        custom.defvjp(forward, backward, symbolic_zeros=True)
    else:
        custom = jax.custom_jvp(inner)
        custom.defjvp(push, symbolic_zeros=True)

    def fn(h, zero):
        last, root, _ = custom(h, jnp.sqrt(zero), 3)
        return last.sum() + (jnp.sqrt(root).sum() if kind == "jvp" else 0)

    derivative = functools.partial(jax.grad if kind == "vjp" else jax.jacfwd, argnums=(0, 1))
    actual, expected = (jax.jit(derivative(f))(h, jnp.zeros(shape)) for f in (jaxrnn.fuse(fn), fn))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert np.isfinite(actual[1]).all()
