"""Which axes count rows, what rows have in common, and what moves out of the loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from row_checks import assert_close, check, fused, in_float64, kernels, normal, team_of, trained

import jaxrnn

ROWS = 7


def scan_of(step):
    """`step(w, h, x)` gives the next `h`, of shape [ROWS, 3], and an output."""
    return lambda a: lax.scan(lambda h, x: step(a[0], h, x), a[1], a[2])


def shifted(w, h, x):
    return jnp.tanh(jnp.roll(h, 1, 1) * w + x)


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.2, 0.2),))

# Each with its rows, forward and backward. With one, the whole batch is one team's.
STEPS = {
    "a sum over rows is written": (
        lambda w, h, x: (shifted(w, h, x), h.sum(0) * w + 1),
        ROWS,
        ROWS,
    ),
    "its square is written": (lambda w, h, x: (shifted(w, h, x), h.sum(0) ** 2), 1, ROWS),
    "a mean is fed back": (lambda w, h, x: (shifted(w, h - h.mean(0), x), h), 1, 1),
    "a maximum over rows": (lambda w, h, x: (shifted(w, h, x), h.max(0)), 1, 1),
    "rows are shifted": (lambda w, h, x: (shifted(w, jnp.roll(h, 1, 0), x), h), 1, 1),
    "one row is read": (lambda w, h, x: (shifted(w, h, x + h[2]), h), 1, 1),
    "a row reads its number": (
        lambda w, h, x: (shifted(w, h, x + lax.broadcasted_iota(h.dtype, h.shape, 0) / 9), h),
        ROWS,
        ROWS,
    ),
    "a rule sees the sum over rows": (
        lambda w, h, x: (shifted(clipped_gradient(w), h, x), h),
        ROWS,
        1,
    ),
    "rows are flattened": (lambda w, h, x: (shifted(w, h, x), h.ravel()), 1, 1),
}


@pytest.mark.parametrize("name", STEPS)
def test_rows_are_found_by_data_flow(name, x64):
    step, *rows = STEPS[name]
    records = check(scan_of(step), normal(0, (3,), (ROWS, 3), (4, ROWS, 3)))
    assert [record.plan["rows"] for record in records] == rows


def test_under_vmap_a_rule_sees_the_sum_over_copies(x64):
    fn = scan_of(STEPS["a rule sees the sum over rows"][0])
    arrays = normal(0, (3,), (2, ROWS, 3), (4, ROWS, 3))
    check(fn, arrays, around=lambda f: trained(jax.vmap(f, ([None, 0, None],))))


def test_rows_on_two_inner_axes_with_a_total(x64):
    def fn(a):
        def step(state, x):
            h = jnp.tanh(jnp.cumsum(state[0], 1) * a[0][:, None, None] + x)
            return (h, 0.9 * state[1] + (h * h).sum() + 2), state[1]

        return lax.scan(step, (a[1], a[0].sum()), a[2], reverse=True)

    records = check(fn, normal(0, (5,), (5, 4, 6), (3, 5, 4, 6)))
    assert [record.plan["rows"] for record in records] == [30, 30]


@pytest.mark.parametrize("team", [64, 96])
def test_reductions_of_many_terms(team, x64):
    def step(w, h, x):
        h = jax.nn.log_softmax(h * w + x)
        return h, (h.reshape(2, -1, 3) ** 2).sum(1)

    with team_of(team):
        check(scan_of(step), normal(0, (2400,), (2, 2400), (2, 2, 2400)))


def test_a_long_delay_line_is_updated_in_place(x64):
    def fn(a):
        def step(state, x):
            ring, at = state
            return (ring.at[:, at].set(x + a[0] * ring[:, at - 2]), (at + 1) % 5000), ring[
                :, at - 1
            ]

        return lax.scan(step, (a[1], 4996), a[2])[1]

    records = check(fn, normal(0, (), (3, 5000), (9, 3)))
    assert records[0].reserve_bytes < 9 * 3 * 8 * 4  # and not the ring


def test_large_products_and_tables_are_left_to_xla(x64):
    """Their gradients would not fit a row. Each is made after the loop, from all steps at once."""

    def fn(a, tokens):
        def step(h, x):
            h = jnp.tanh(h @ a[0] / 14 + x[0] @ a[1] / 14 + a[2][(x[1] + h.argmax(1)) % 400])
            return h, jax.nn.logsumexp(h @ a[3], 1)

        return lax.scan(step, jnp.zeros((2, 190)), (a[4], tokens))

    arrays = normal(0, (190, 190), (200, 190), (400, 190), (190, 300), (3, 2, 200))
    check(fn, arrays, np.array([[1, 7], [1, 1], [399, 4]]))


def test_random_draws_from_a_sequence_of_keys():
    def fn(h, keys):
        def step(h, key):
            return (0.5 * jnp.roll(h, 1, 1) + jax.random.normal(key, h.shape),) * 2

        return lax.scan(step, h, keys)

    args = jnp.zeros((4, 5)), jax.random.split(jax.random.key(0), 6)
    np.testing.assert_allclose(jax.jit(fused(fn))(*args)[1], fn(*args)[1], atol=1e-6)


def split_each_step(key, count):
    key, sub = jax.random.split(key)
    return key, sub


def fold_in_the_count(key, count):
    keys = jax.random.split(jax.random.fold_in(key, count), 3)
    return keys[2], keys[0]


def keep_the_key(key, count):
    return key, jax.random.fold_in(key, count)


@pytest.mark.parametrize(
    ("advance", "make_key", "is_partitionable"),
    [
        (split_each_step, jax.random.key, True),
        (split_each_step, jax.random.PRNGKey, False),
        (fold_in_the_count, jax.random.key, True),
        (keep_the_key, jax.random.PRNGKey, True),
    ],
)
def test_a_key_in_the_carry_gives_the_same_draws(advance, make_key, is_partitionable):
    def one(h, key):
        def step(state, _):
            h, key, count = state
            key, sub = advance(key, count)
            h = jnp.sin(jnp.roll(h, 1)) + h * jax.random.uniform(sub, h.shape)
            return (h, key, count + 1), (h, jax.random.bits(sub))

        (_, key, count), ys = lax.scan(step, (h, key, 0), length=5, reverse=True)
        return jax.random.key_data(key), count, ys

    with jax.threefry_partitionable(is_partitionable):
        args = *normal(0, (ROWS, 3)), jax.random.split(make_key(0), ROWS)
        run = trained(jax.vmap(fused(one)))
        assert [r.op for r in kernels(run, *args)] == ["keys(scan)", "scan", "transpose(scan)"]
        assert_close(jax.jit(run)(*args), jax.jit(trained(jax.vmap(one)))(*args), 1e-5)


def test_a_key_that_depends_on_the_state_is_an_obstacle():
    def step(state, _):
        key = jax.random.fold_in(jax.random.key(0), state[0].argmax())
        return (jnp.roll(state[0], 1) + jax.random.normal(key, (3,)), key), None

    with pytest.raises(jaxrnn.NotFused, match="cannot compute `random_fold_in`"):
        fused(lambda h: lax.scan(step, (h, jax.random.key(0)), length=3)[0][0])(jnp.ones(3))


def test_a_failed_cholesky_is_nan_in_its_own_row_alone():
    def fn(a):
        return lax.scan(lambda a, _: (a * 2, jnp.linalg.cholesky(a)), a, length=2)[1]

    a = jnp.stack([jnp.eye(3) + 1, jnp.eye(3).at[1, 1].set(-1), jnp.zeros((3, 3))])
    np.testing.assert_allclose(jax.jit(fused(fn))(a), fn(a), rtol=1e-6)


def test_what_xla_keeps_finite_stays_so():
    def fn(xs):
        def step(h, x):
            seen = jnp.isfinite(x) * x
            return jnp.roll(h, 1) * 0.5 + jnp.log(jnp.exp(200 + seen)), jnp.sqrt((1e30 * h) ** 2)

        return lax.scan(step, jnp.ones(3), xs)

    xs = np.array([[np.nan, 1, 2], [3, np.inf, 4]], "float32")
    expected = [[1e30] * 3, [200.5e30, 201.5e30, 202.5e30]]
    last, ys = jax.jit(fused(fn))(xs)
    np.testing.assert_allclose(last, [304.25, 300.25, 304.75])
    np.testing.assert_allclose(ys, expected, rtol=1e-6)


def test_a_fixed_mask_hides_nan_from_the_gradient_too():
    seen = np.array([True, False, True])
    w, h, xs = normal(0, (3,), (ROWS, 3), (4, ROWS, 3))
    fn = scan_of(lambda w, h, x: (shifted(w, h, seen * x), None))
    found = jax.jit(trained(fused(lambda a: fn([*a, np.where(seen, xs, np.nan)]))))([w, h])
    assert_close(found, in_float64(trained(lambda a: fn([*a, xs])), [w, h]), 1e-5)


def test_the_gradient_finds_each_maximum():
    """The product is fused into the sum, which both passes must then do."""

    def step(w, h, x):
        scaled = h * w
        return (scaled + x).max(1, keepdims=True) * jnp.tanh(scaled * x), (x * x + scaled).min(1)

    check(scan_of(step), normal(0, (3,), (ROWS, 3), (9, ROWS, 3)))


def test_special_numbers_are_treated_as_in_xla():
    def fn(xs):
        def step(h, x):
            n, m = x.astype(jnp.int32), jnp.roll(x, 1).astype(jnp.int32)
            floats = jnp.sort(x), x.max(), jnp.minimum(x, h), jnp.sign(x), lax.cummax(x)
            return h[::-1] * 0.5, (
                *floats,
                x.argmax(),
                x.argmin(),
                lax.div(n, m),
                lax.rem(n, m),
                n << m,
            )

        return lax.scan(step, jnp.ones(6), xs)[1]

    xs = np.array([[np.inf, 0, -1, -3e9, 40, 40], [2, np.nan, -np.inf, np.nan, -0.0, 0]], "float32")
    jax.tree.map(np.testing.assert_array_equal, jax.jit(fused(fn))(xs), jax.jit(fn)(xs))
