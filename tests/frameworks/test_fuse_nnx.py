"""`fuse` on NNX's modules."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from fused import H, I, as_written, check, elman, problem
from helpers import assert_close

import jaxrnn
import jaxrnn.linen
import jaxrnn.nnx
from jaxrnn._core import asked

native = functools.partial(jaxrnn.fuse, implementation="native")


def test_an_nnx_lstm_is_fused():
    module = nnx.RNN(nnx.LSTMCell(I, H, rngs=nnx.Rngs(0)))
    graph, params, rest = nnx.split(module, nnx.Param, ...)
    model = lambda p, x: nnx.merge(graph, p, rest, copy=True)(x), params, problem()[3]
    check(*model, expected=as_written(*model))


@pytest.mark.parametrize("given_as", ["argument", "module", "method"])
def test_nnx_objects_keep_their_updates(given_as):
    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.weights = nnx.List(map(nnx.Param, map(jnp.asarray, problem()[:3])))
            self.dropout, self.norm = nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(I, rngs=rngs)

        def __call__(self, x):
            last, _ = elman(*(w[...] for w in self.weights), self.dropout(self.norm(x)))
            self.last = nnx.Intermediate(last)
            return last.sum()

    def history(wrap):
        def call(model, x):
            if given_as == "argument":
                return wrap(lambda model, x: model(x))(model, x)
            return wrap(model if given_as == "module" else model.__call__)(x)

        model, x = Model(), problem()[3]
        twice = nnx.jit(lambda model: (call(model, x), nnx.grad(call)(model, x)))(model)
        assert model.dropout.rngs.count[...] == 2
        return twice, nnx.state(model, (nnx.BatchStat, nnx.Intermediate))

    assert_close(history(native), history(lambda fn: fn), 1e-5)


def test_a_change_of_structure_reaches_the_callers_object():
    def fn(model, x):
        model.eval()
        model.calls += 1
        del model.spare
        return model, model.scale, model(x)

    model, x = nnx.BatchNorm(I, rngs=nnx.Rngs(0)), problem()[3]
    model.calls, model.spare, scale = 0, nnx.Intermediate(x), model.scale
    returned, part, _ = jaxrnn.fuse(fn)(model, x)
    assert returned is model
    assert part is model.scale is scale
    assert (model.use_running_average, model.calls, hasattr(model, "spare")) == (True, 1, False)


@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize("changes_structure", [False, True])
def test_a_variable_that_holds_a_ref_keeps_its_updates(around, changes_structure):
    def add(model, x):
        model.total[...] += x
        if changes_structure:
            model.seen = True

    model = nnx.Module()
    model.total = nnx.Variable(jnp.ones(2), ref=True)
    ref = model.total.get_raw_value()
    around(jaxrnn.fuse(add))(model, jnp.ones(2))
    assert model.total.get_raw_value() is ref
    assert ref[...].tolist() == [2, 2]


@pytest.mark.usefixtures("short_timing")
def test_compare_sees_the_updates_of_nnx_objects_and_makes_none():
    def step(model, x):
        model(x if asked.implementation(None) == "xla" else 1.5 * x)  # the two sides differ

    model, x = nnx.BatchNorm(I, rngs=nnx.Rngs(0)), problem()[3]
    result = jaxrnn.compare(nnx.jit(step, donate_argnums=0), model, x)
    assert result.forward.error == pytest.approx(0.5, 1e-3)
    assert "mean" in repr(result)
    # A module's weights count as arguments.
    assert jaxrnn.compare(model, x.astype(int)).gradient.error == 0
    assert not model.mean[...].any()


def test_explain_takes_a_module_that_changes_itself():
    model = nnx.RNN(nnx.SimpleCell(I, H, rngs=nnx.Rngs(0)))  # which draws a key at every call
    for fn in (native(model), native(model).__call__, native(model.__call__)):
        assert [r.implementation for r in jaxrnn.explain(fn, problem()[3])] == ["native"]
    assert model.rngs.count[...] == 0


class Parent(nnx.Module):
    def __init__(self, wrap, seed=0):
        rngs = nnx.Rngs(seed)
        self.rnn = wrap(nnx.RNN(nnx.SimpleCell(I, H, rngs=rngs), rngs=False))
        self.head = nnx.Linear(H, 1, rngs=rngs)

    def __call__(self, x):
        start = jnp.zeros((len(x), H))
        return (self.head(self.rnn(x, initial_carry=start)) ** 2).sum()


@pytest.mark.parametrize(
    "form",
    [lambda m: m, lambda m: m.__call__, lambda m: functools.partial(m, reverse=False)],
    ids=["module", "method", "partial"],
)
def test_it_is_trained_as_a_submodule(form):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(problem()[3]))(model))

    def trained(model):
        step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))
        return jax.tree.leaves(nnx.state(model, nnx.Param))

    model = Parent(lambda rnn: native(form(rnn)))
    assert [r.implementation for r in jaxrnn.explain(model, problem()[3])] == ["native"]
    assert_close(trained(model), trained(Parent(lambda rnn: rnn)), 1e-5)


def test_it_is_a_module_with_the_same_checkpoints():
    plain, fused, x = Parent(lambda rnn: rnn, seed=1), Parent(native), problem()[3]
    assert isinstance(fused.rnn, nnx.RNN)
    assert jax.tree.structure(nnx.state(fused)) == jax.tree.structure(nnx.state(plain))
    nnx.update(fused, nnx.state(plain))
    assert nnx.graphdef(fused) == nnx.graphdef(Parent(native))
    for twin in (nnx.merge(*nnx.split(fused)), copy.deepcopy(fused), jax.tree.map(jnp.copy, fused)):
        assert type(twin.rnn) is type(fused.rnn)
    assert_close(nnx.jit(lambda model: model(x))(twin), plain(x), 1e-5)
    both = jax.tree.map(lambda a: jnp.stack([a, a]), fused)
    assert_close(nnx.jit(nnx.vmap(lambda model: model(x)))(both)[1], plain(x), 1e-5)


def test_the_original_and_the_fused_module_share_their_mode():
    plain, x = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), jnp.ones(64)
    fused = jaxrnn.fuse(plain)
    assert type(plain) is nnx.Dropout
    plain.eval()
    assert fused(x).all()
    fused.train()
    assert not fused(x).all()
    assert type(pickle.loads(pickle.dumps(fused))) is type(fused)


def test_a_linen_module_is_refused_with_the_fix():
    with pytest.raises(TypeError, match=r"Linen RNN.*fuse\(model.apply\)"):
        jaxrnn.fuse(linen.RNN(linen.GRUCell(H)))

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return jaxrnn.fuse(linen.RNN(linen.GRUCell(H)))(x)

    with pytest.raises(TypeError, match="Linen RNN"):
        Model().init(jax.random.key(0), problem()[3])


@pytest.mark.parametrize("cls", [nnx.RNN, linen.RNN])
def test_a_class_is_refused_with_the_fix(cls):
    with pytest.raises(TypeError, match=r"the class RNN.*@fuse on its __call__"):
        jaxrnn.fuse(cls)


def test_a_stand_in_gives_no_warning_for_a_cell_that_it_leaves():
    x = problem()[3]
    model = jaxrnn.nnx.RNN(
        nnx.SimpleCell(I, H, activation_fn=jnp.sort, residual=True, rngs=nnx.Rngs(0))
    )
    assert [r.kernel for r in jaxrnn.explain(lambda model: model(x), model)] == ["as written"]
    model = jaxrnn.linen.RNN(linen.SimpleCell(H, activation_fn=jnp.sort, residual=True))
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    assert [r.kernel for r in jaxrnn.explain(model.apply, variables, x)] == ["as written"]
