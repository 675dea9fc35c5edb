"""The forms that a loop takes: its carries, its layout, and the ways to write its product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from answers import obstacle, same_by_numpy
from fused import B, H, I, T, as_written, check, check_left, draw, elman, looped, problem, reasons
from jax import lax

import jaxrnn


def gated(z, h):
    a, b = jnp.split(z, 2, -1)
    return h + jax.nn.sigmoid(a) * (jnp.tanh(b) - h)


def heads(w, r, h, x):
    mixed = jnp.einsum("bnd,nde->bne", h.reshape(B, 2, -1), r[:, : H // 2].reshape(2, H // 2, -1))
    return jnp.tanh(mixed.reshape(B, H) + x @ w[:, :H])


def interleaved(w, r, h, x):
    z = (x @ w + h @ r).reshape(B, H, 2)
    return jax.nn.sigmoid(z[..., 0]) * jnp.tanh(z[..., 1])


PRODUCTS = {
    "dropout on a concatenation": lambda w, r, h, x: gated(
        (jnp.hstack([x, h]) * (jnp.arange(I + H) % 3 > 0)) @ jnp.vstack([w, r]), h
    ),
    "weights first": lambda w, r, h, x: gated((jnp.vstack([r, w]).T @ jnp.vstack([h.T, x.T])).T, h),
    "interleaved gates": interleaved,
    "two products of one operand": lambda w, r, h, x: jnp.tanh(
        h @ r[:, :H] + h @ r[:, H:] + x[:, :1]
    ),
    "two operands": lambda w, r, h, x: jnp.tanh(
        h @ r[:, :H] + jnp.sin(h) @ r[:, H:] + x @ w[:, H:]
    ),
    "an operand for each gate": lambda w, r, h, x: gated(
        jnp.hstack([(h * w[0, :H]) @ r[:, :H], (h * w[1, :H]) @ r[:, H:]]) + x @ w, h
    ),
    "heads": heads,
    "an activation of a concatenation": lambda w, r, h, x: gated(
        jax.nn.softplus(jnp.hstack([x, h])) @ jnp.vstack([w, r]), h
    ),
    "a sum of multiples": lambda w, r, h, x: gated((h[:, :, None] * r).sum(1) + x @ w, h),
    "a gate for each row": lambda w, r, h, x: h + jnp.tanh(h @ r[:, :1]) * jnp.tanh(h @ r[:, H:]),
    "a sum over gates": lambda w, r, h, x: jnp.tanh(h @ r + x @ w).reshape(B, H, 2).sum(2) / 2,
    "an index of a gate": lambda w, r, h, x: jnp.cos(
        lax.dynamic_index_in_dim((h @ r + x @ w).reshape(B, 2, H), -1, 1, keepdims=False)
    ),
    "writes to some units": lambda w, r, h, x: gated((h @ r).at[:, :I].add(x).at[:, -I:].set(x), h),
    "sub-steps": lambda w, r, h, x: (lambda z: lax.fori_loop(0, 3, lambda _, h: gated(z, h), h))(
        h @ r + x @ w
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_ways_to_write_the_product(name):
    # Most differ only before the kernel's call.
    compiled = name in ("heads", "two operands", "a gate for each row", "writes to some units")
    (check if compiled else same_by_numpy)(looped(PRODUCTS[name]), *problem(2))


@pytest.mark.parametrize(
    ("state", "product"),
    [
        ((H, H), lambda r, h: h @ r),
        ((H, H), lambda r, h: r @ h),
        ((H, B), lambda r, h: r @ h),
        ((H,), lambda r, h: r @ h),
        ((2, B, H), lambda r, h: h @ r),
        ((2, H, B), lambda r, h: jnp.einsum("eha,hk->eka", h, r)),
        ((B, 2, H // 2), lambda r, h: (h.reshape(B, H) @ r).reshape(h.shape)),
        ((2 * B, H), lambda r, h: (h.reshape(2, B, H) @ r).reshape(h.shape)),
        ((B, 1), lambda r, h: h @ r[:1, :1]),
    ],
)
def test_the_unit_axis_comes_from_the_product(state, product):
    def fn(r, bias, h, x):
        return lax.scan(lambda h, x: (jnp.tanh(product(r, h) + x + bias),) * 2, h, x)

    same_by_numpy(fn, *draw((H, H), state[-1:], state, (T, *state)))


@pytest.mark.parametrize(
    "step",
    [
        lambda w, r, h, x: jnp.tanh(h.T @ r + h + x @ w),
        lambda w, r, h, x: jnp.tanh(h @ r + r @ h + x @ w),
        lambda w, r, h, x: jnp.tanh(h @ r + x @ w) * h[:, :1],
    ],
)
def test_a_square_state_is_not_mistaken_for_its_transpose(step):
    assert "between units or rows" in obstacle(looped(step), *problem(rows=H))


def test_weights_that_differ_by_step_or_by_row_are_never_shared():
    def by_step(r, h):
        return lax.scan(lambda h, r: (jnp.tanh(h @ r),) * 2, h, r)

    def by_row(r, h, x):
        return lax.scan(lambda h, x: (jnp.tanh(jnp.einsum("bh,bhk->bk", h, r) + x),) * 2, h, x)

    check_left(by_step, *draw((T, H, H), (B, H)), reason="differ from step to step")
    r, h, x = draw((B, H, H), (B, H), (T, B, H))
    check(by_row, r / 3, h, x)


@pytest.mark.parametrize("axis", [0, 1])
def test_two_states_in_one_array(axis):
    def fn(w, r, state, x):
        def step(state, x):
            h, c = jnp.split(state, 2, axis)
            c = gated(h @ r + x @ w, c)
            state = jnp.concatenate([jnp.tanh(c), c], axis)
            return state, state

        return lax.scan(step, state, x)

    w, r, h, x = problem(2)
    check(fn, w, r, np.concatenate([h, -h], axis), x)


def test_a_product_of_two_states_in_one_array():
    def step(w, r, state, x):
        z = state[:, H:] + jnp.tanh(state @ r[:, :H] + x @ w[:, :H]) / 2
        return jnp.hstack([state[:, :H] + z / 2, z])

    check(looped(step), *problem(hidden=2 * H))


def test_a_weak_carry_takes_the_loops_type_and_a_weak_result_stays_weak():
    halving = lambda c, x: (0.5 * c + x, None)  # noqa: E731
    total, _ = jaxrnn.scan(halving, 0.0, jnp.ones(3, jnp.bfloat16))
    assert (total.dtype, total) == (jnp.bfloat16, 1.75)
    assert jaxrnn.scan(lambda c, _: halving(c, 1.0), 0.0, length=3)[0].weak_type

    def fn(w, r, h, x):
        def step(carry, x):
            return (jnp.tanh(carry[0] @ r + x @ w), carry[1] + 1.0, 2.0), (carry[1], 3.0)

        return lax.scan(step, (h, 0.0, 0.0), x), 5.0 * jnp.asarray(1.0)

    check(fn, *problem(), loops=None)


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_a_key_and_a_counter_in_the_carry(kind):
    def fn(w, r, h, x):
        def step(carry, x):
            h, key, count = carry
            key, own = jax.random.split(key)
            kept = jax.random.bernoulli(own, 0.7, h.shape)
            h = jnp.tanh((h * kept) @ r + x @ w + count / 10)
            return (h, key, count + 1), (h, kept)

        (h, key, count), ys = lax.scan(step, (h, jax.random.key(1, impl=kind), 2), x, reverse=True)
        return h, ys, count, jax.random.key_data(key)

    expected = as_written(fn, *problem())
    results, _ = check(fn, *problem(), expected=expected)
    np.testing.assert_array_equal(results[3], expected[0][3])
    np.testing.assert_array_equal(results[1][1], expected[0][1][1])


@pytest.mark.parametrize("reverse", [False, True])
def test_carries_beside_the_state(reverse):
    def fn(w, r, h, x):
        def step(carry, x):
            h, twin, _, last, loss, trace, smooth, fired = carry
            smooth = 0.5 * smooth + x
            new = jnp.tanh(h @ r + smooth @ w + twin / 4 - fired / 4)
            carry = new, new, x, h, loss + (new**2).mean(), 0.9 * trace + new, smooth, x[:, :1] > 0
            return carry, (last, loss, trace)

        start = h, h, x[0], h / 2, x[0, 0, 0], -h, x[1], x[0, :, :1] > 0
        return lax.scan(step, start, x, reverse=reverse, unroll=2)

    check(fn, *problem(), loops=3)  # the cell with its trace, the filter, and the running loss


def test_a_boolean_state_and_integers_made_of_comparisons():
    def fn(w, r, h, x):
        def step(carry, x):
            v, fired = carry
            v = jnp.where(fired, 0, v / 2) + v @ r + x @ w
            level = (v > 0.25).astype(int) - 2 * (v < -0.25)
            return (v + level / 8, v > 0.5), (level, fired)

        return lax.scan(step, (h, h > 0), x)

    check(fn, *problem())


def test_an_integer_state_leaves_the_loop():
    def fn(w, r, h, x):
        def step(carry, x):
            h = jnp.tanh(carry[0] @ r + x @ w) / (1 + carry[1]).astype(x.dtype)
            return (h, carry[1] + (h > 2)), None

        return lax.scan(step, (h, jnp.zeros(h.shape, int)), x)[0][0]

    check_left(fn, *problem(), reason="a carry of type int32")


def test_no_steps_one_step_and_no_inputs():
    for implementation in (None, "native"):
        w, r, h, x = problem(steps=0)
        last, ys = jaxrnn.fuse(elman, implementation=implementation)(w, r, h, x)
        np.testing.assert_array_equal(last, h)
        assert ys.shape == (0, B, H)
    check_left(elman, *problem(steps=1), reason="one step")
    check(elman, *problem(steps=1))
    check(lambda r, h: lax.scan(lambda h, _: (jnp.cos(h @ r), h), h, length=T), r, h)


def test_a_fori_loop_that_indexes_its_inputs_and_fills_a_buffer():
    def fn(w, r, h, x):
        def step(t, carry):
            r, h, ys = carry
            h = jnp.tanh(h @ r + x[t] @ w)
            return r, h, ys.at[t].set(h)

        return lax.fori_loop(0, T, jax.jit(step), (r, h, jnp.zeros((T, B, H), h.dtype)))[1:]

    check(fn, *problem())


def test_an_embedding_and_a_read_out_in_the_body():
    tokens = np.arange(T * B, dtype=np.int32).reshape(T, B) % I

    def fn(w, r, h):
        def step(h, token):
            z = h @ jnp.hstack([r, w.T]) + jnp.pad(w[token], [(0, 0), (0, I)])
            return jnp.tanh(z[:, :H]), jax.nn.log_softmax(z[:, H:])

        return lax.scan(step, h, tokens)

    check(fn, *problem()[:3])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64])
def test_every_float_type_at_the_default_precision(dtype):
    with jax.enable_x64(dtype == jnp.float64), jax.default_matmul_precision("default"):
        check(looped(lambda w, r, h, x: gated(x @ w + h @ r, h)), *problem(2, dtype=dtype))


def test_products_in_16_bits_with_a_float32_carry():
    def step(w, r, h, x):
        return gated((x @ w + h.astype(r.dtype) @ r).astype(h.dtype), h)

    w, r, h, x = problem(2, dtype=jnp.bfloat16)
    check(looped(step), w, r, h.astype(np.float32), x)


@pytest.mark.filterwarnings("ignore:fuse. no loop was fused")
def test_an_ordered_callback_keeps_its_order():
    calls = []

    def loss(r, w, h, x):
        def step(h, inputs):
            jax.debug.callback(lambda t: calls.append(int(t)), inputs[0], ordered=True)
            return jnp.tanh(h @ r + inputs[1] @ w), None

        return lax.scan(step, h, (jnp.arange(3), x))[0].sum()

    w, r, h, x = problem(steps=3)
    assert "effects" in reasons(loss, r, w, h, x)[0]
    for fn in (jaxrnn.fuse(loss), jax.grad(jaxrnn.fuse(loss))):
        calls.clear()
        jax.jit(fn)(r, w, h, x)
        jax.effects_barrier()
        assert calls == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:fuse. no loop was fused")
def test_a_ref_in_the_body_gets_its_writes():
    def fn(w, r, h, x):
        total = jax.new_ref(jnp.zeros_like(h))

        def step(h, x):
            total[...] += h
            return jnp.tanh(h @ r + x @ w), None

        return lax.scan(step, h, x)[0], total[...]

    assert "effects" in reasons(fn, *problem())[0]
    np.testing.assert_allclose(jax.jit(jaxrnn.fuse(fn))(*problem()), jax.jit(fn)(*problem()), 1e-6)
