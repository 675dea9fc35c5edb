"""A scan that `fuse` leaves still honours `chunk_size`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused import elman, looped, problem, types, with_gradients
from helpers import assert_close
from jax import lax
from jax.experimental import io_callback

import jaxrnn

pytestmark = pytest.mark.filterwarnings("ignore:fuse. no loop was fused")


def sorting(w, r, h, x):
    return jnp.sort(jnp.tanh(h @ r + x @ w))


def printing(w, r, h, x):
    jax.debug.print("{}", h[0, 0])
    return jnp.tanh(h @ r + x @ w)


def saved_bytes(fn, *args):
    """What the gradient keeps, besides the arguments."""
    pullback = jax.eval_shape(lambda *a: jax.vjp(lambda *a: fn(*a)[0], *a)[1], *args)
    return (
        sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pullback)) - args[3].nbytes
    )


@pytest.mark.parametrize("step", [sorting, printing])
@pytest.mark.usefixtures("no_row_kernels")
def test_the_gradient_keeps_one_carry_for_each_chunk(step):
    fn, args = looped(step), problem(steps=1000)
    assert saved_bytes(jaxrnn.fuse(fn, chunk_size=100), *args) < saved_bytes(fn, *args) / 50
    plain = jaxrnn.fuse(fn, chunk_size=100, implementation="xla")
    assert saved_bytes(plain, *args) == saved_bytes(fn, *args)
    (record,) = jaxrnn.explain(jaxrnn.fuse(fn, chunk_size=300), *args)
    assert record.kernel == "as written"


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.usefixtures("no_row_kernels")
def test_results_and_draws_stay_for_carries_of_every_type(reverse):
    def fn(w, r, h, x):
        def step(carry, x):
            h, key, count, flag, clock, phase = carry
            key, own = jax.random.split(key)
            h = sorting(w, r, h, x) * jax.random.bernoulli(own, 0.8, h.shape)
            carry = h, key, count * 7, ~flag, clock + 0.5, phase * 1j
            return carry, (h, jax.random.key_data(own), count, flag, clock, phase.real)

        start = h, jax.random.key(0), jnp.int8(3), True, 0.0, jnp.complex64(1)
        (h, *_), ys = lax.scan(step, start, x, reverse=reverse, unroll=5)
        return h, ys

    fused, args = jaxrnn.fuse(fn, chunk_size=3), problem(steps=7)
    assert types(jax.eval_shape(fused, *args)) == types(jax.eval_shape(fn, *args))
    expected = jax.jit(with_gradients(fn))(*args)
    assert_close(jax.jit(with_gradients(fused))(*args), expected, 1e-6)
    actual = jax.jit(fused)(*args)
    assert_close(actual, expected[0], 1e-6)
    jax.tree.map(np.testing.assert_array_equal, actual[1][1:], expected[0][1][1:])


def test_each_print_happens_once_and_in_order():
    seen = []

    def fn(w, r, h, x):
        def step(h, inputs):
            t, x = inputs
            jax.jit(lambda t: jax.debug.callback(lambda t: seen.append(int(t)), t, ordered=True))(t)
            return jnp.tanh(h @ r + x @ w), None

        return lax.scan(step, h, (jnp.arange(len(x)), x))[0]

    actual = jax.jit(with_gradients(jaxrnn.fuse(fn, chunk_size=4)))(*problem())
    jax.effects_barrier()
    assert seen == list(range(6))
    assert_close(actual, jax.jit(with_gradients(lambda *a: elman(*a)[0]))(*problem()), 1e-6)


def test_a_step_that_cannot_be_run_twice_says_so():
    def step(w, r, h, x):
        return h @ r + io_callback(lambda: np.float32(1), jax.ShapeDtypeStruct((), np.float32))

    (record,) = jaxrnn.explain(jaxrnn.fuse(looped(step), chunk_size=2), *problem())
    assert "chunk_size does not apply" in record.reason


def test_a_training_loop_is_not_chunked():
    def train(w, r, h, x):
        return lax.fori_loop(0, 9, lambda _, r: r - jax.grad(lambda r: (h @ r).var())(r), r)

    actual, expected = (
        jax.jit(lambda *a, f=f: f(*a)).lower(*problem()).as_text()
        for f in (jaxrnn.fuse(train, chunk_size=2), train)
    )
    assert actual == expected


def test_a_collective_in_the_step_still_finds_its_vmap():
    fn = looped(lambda w, r, h, x: jnp.tanh(h @ r + x @ w) - lax.pmean(h, "rows"))
    actual, expected = (
        jax.jit(with_gradients(jax.vmap(f, (None, None, 0, 1), axis_name="rows")))(*problem())
        for f in (jaxrnn.fuse(fn, chunk_size=3), fn)
    )
    assert_close(actual, expected, 1e-6)
