"""Outside `jit`, `fuse` compiles each program once, and never runs a stale one."""

import contextlib
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused import H, elman, looped, problem
from helpers import assert_close
from jax import lax

import jaxrnn
from jaxrnn._fuse import eager

native = functools.partial(jaxrnn.fuse, implementation="native")
ARGS = problem(steps=3)


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def by_scan(w, r, h, x):
    return jaxrnn.scan(lambda h, x: (jax.nn.relu(x @ w + h @ r), h), h, x, implementation="native")


def gradient(fn):
    return jax.grad(lambda r: fn(ARGS[0], r, *ARGS[2:])[0].sum())(ARGS[1])


jitted = jax.jit(elman)
CALLS = {
    "jitted": lambda: native(jitted)(*ARGS),
    "plain": lambda: native(lambda *args: elman(*args))(*ARGS),
    "scan": lambda: by_scan(*ARGS),
    "nested": lambda: jaxrnn.fuse(by_scan)(*ARGS),
    "left": lambda: jaxrnn.fuse(elman, implementation="xla")(*ARGS),
    "grad": lambda: gradient(by_scan),
    "vmap": lambda: jax.vmap(native(elman), (None, None, 0, 1))(*ARGS),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_second_call_compiles_nothing(name):
    eager._programs.clear()
    with compilations() as events:
        first = CALLS[name]()
    assert events
    with compilations() as events:
        second = CALLS[name]()
    assert not events
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize(
    ("values", "wrap", "compiles"),
    [
        ((0.0, -0.0), lambda f: f, True),
        ((np.ones(H, np.float32), -np.ones(H, np.float32)), lambda f: f, False),
        ((np.ones(H, np.float32), -np.ones(H, np.float32)), jax.jit, True),
    ],
    ids=["number", "array", "array in a jit"],
)
def test_it_sees_a_closure_that_has_changed(values, wrap, compiles):
    def fn(h):
        return lax.scan(wrap(lambda h, _: (h / (h * value), None)), h, length=2)[0]

    fused = jaxrnn.fuse(fn, implementation="xla")
    for value in values:  # noqa: B007
        with compilations() as events:
            actual = fused(np.ones(H, np.float32))
        np.testing.assert_array_equal(actual, fn(np.ones(H, np.float32)))
    assert bool(events) == compiles


def scaled_gradient(scale):
    """A loop whose rule, and nothing else, reads `scale[0]`."""
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (scale[0] * g,))
    return looped(lambda w, r, h, x: same(jnp.tanh(h @ r + x @ w)))


def test_it_sees_what_a_custom_rule_closes_over():
    scale = [2.0]
    native(fn := scaled_gradient(scale))(*ARGS)
    scale[0] = 3.0
    # The second is the program that the first was when it was compiled.
    for each in (scaled_gradient([2.0]), fn):
        assert_close(gradient(native(each)), gradient(each), 1e-5)


def test_a_setting_that_changes_the_program_is_in_the_key():
    native(elman)(*ARGS)
    with jax.default_matmul_precision("bfloat16"), compilations() as events:
        native(elman)(*ARGS)
    assert events


@pytest.mark.usefixtures("no_row_kernels")
def test_warnings_and_errors_are_the_same_from_the_cache():
    first = looped(lambda w, r, h, x: jnp.sort(h))
    second = looped(lambda w, r, h, x: jnp.sort(h))
    messages = []
    for fn in (first, first, second):
        with pytest.warns(UserWarning, match="no loop was fused") as caught:
            jaxrnn.fuse(fn)(*ARGS)
        messages.append(str(caught[0].message))
        with pytest.raises(ValueError, match="cannot take the loop"):
            native(fn)(*ARGS)
        with pytest.raises(ValueError, match="found no recurrent loop"):
            native(lambda x: lax.map(jnp.sin, x))(ARGS[3])
    assert messages[0] == messages[1] != messages[2]


def test_it_keeps_no_array_and_no_tracer_alive():
    def call(wrap):
        w, r, h, x = map(jnp.array, problem(hidden=32, steps=3))
        fused = native(wrap(lambda h: elman(w, r, h, x)[0].sum()))
        with jax.checking_leaks():
            jax.grad(fused)(h)
        return [weakref.ref(array) for array in (r, h)]

    arrays = [*call(lambda f: f), *call(jax.jit)]
    jax.clear_caches()
    gc.collect()
    assert [array() for array in arrays] == [None] * 4


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(eager, "MOST_PROGRAMS", 2)
    for length in (1, 2, 3):
        jaxrnn.scan(lambda c, _: (c + 1, None), 0, length=length)
    assert len(eager._programs) == 2


def test_a_jitted_function_keeps_its_donation():
    w, r, h, x = map(jnp.array, ARGS)
    native(jax.jit(elman, donate_argnums=2))(w, r, h, x)
    assert h.is_deleted()


@pytest.mark.filterwarnings("ignore:fuse. no loop was fused")
def test_a_ref_is_written_at_every_call():
    def count(h, _):
        steps[...] += 1
        return 2 * h, None

    steps = jax.new_ref(jnp.int32(0))
    for _ in range(2):
        jaxrnn.scan(count, 1.0, length=3, chunk_size=2)
    assert steps[...] == 6
