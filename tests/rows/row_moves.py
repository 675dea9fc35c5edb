"""What a row's step may do. Each move takes a square state `h`, an input `x` like it, and weights
`w` like it that all rows share. It gives the next state, of ordinary size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg

MOVES = {}


def move(function):
    MOVES[function.__name__] = function
    return function


def loop_of(*moves, reverse=False, rows="vmap inside"):
    """A function of `[w, the first h of each row, the x of each step and row]`.

    The `rows` come from a "vmap inside" it, or are the "first axis" or the "last axis" of its
    scan's state. Otherwise it takes one row, without an axis for it.
    """

    def fn(arrays):
        def step(h, x):
            for move in moves:
                h = move(h, x, arrays[0])
            return h, h[0] * x[1]

        axis = {"first axis": 0, "last axis": -1}.get(rows)
        body = step if axis is None else jax.vmap(step, axis, axis)
        scan = functools.partial(lax.scan, body, reverse=reverse)
        return (jax.vmap(scan, (0, 1)) if rows == "vmap inside" else scan)(*arrays[1:])

    return fn


def where_largest(x):
    """An index that varies, and that is the same in any precision."""
    return jnp.argmax(x[0]).astype(jnp.int32)


def definite(h):
    return h @ h.T / len(h) + jnp.eye(len(h), dtype=h.dtype)


@move
def shifts(h, x, w):
    return (
        0.5 * jnp.roll(h, 1, 0) + 0.3 * h[::-1, ::-1].T + jnp.pad(x[1:, :-1], ((0, 1), (1, 0))) * w
    )


@move
def strides_and_pads(h, x, w):
    n, fill = len(h), x[0, 0]
    spread = lax.pad(h[::2, 1::2], fill, ((-1, n, 1), (2, n, 2)))
    return 0.7 * spread[:n, :n] + x * w


@move
def stacks(h, x, w):
    top, rest = jnp.split(h, [1])
    joined = jnp.stack(jnp.unstack(jnp.concatenate([rest, x[:1] * top, h[:0]]))[::-1], 1)
    return jnp.tanh(joined + jnp.tile(w[:1], (len(h), 1)))


@move
def reshapes(h, x, w):
    flat = jnp.concatenate([h.ravel()[1:], w[0, :1]])
    return 0.8 * flat.reshape(h.shape) + jnp.repeat(x.T.ravel(), 2)[: h.size].reshape(h.shape)


@move
def reductions(h, x, w):
    parts = h.max(0) + (x * w).min(1, keepdims=True) + jnp.cos(h).prod(1) + (h * x).mean()
    return jnp.tanh(0.3 * parts + 0.5 * h)


@move
def log_space(h, x, w):
    return jax.nn.log_softmax(jax.nn.logsumexp(h[:, :, None] + w, 1) + x)


@move
def arguments(h, x, w):
    votes = jnp.argmax(x, 0) - jnp.argmin(x, 1)[:, None] + (x > 0).sum(1) + (x > 1).any(0)
    return jnp.sin(
        h * w + votes.astype(h.dtype) * jnp.where((x < 2).all(), 0.1, 0.2).astype(h.dtype)
    )


@move
def cumulative(h, x, w):
    sums = jnp.cumsum(h, 1) + lax.cumsum(x * w, 0, reverse=True) + lax.cummax(x + h, 0)
    return jnp.tanh(0.2 * (sums + jnp.cumprod(jnp.cos(h), 0) + lax.cumlogsumexp(h, 1)))


@move
def sorts(h, x, w):
    by_input = jnp.take_along_axis(h, jnp.argsort(jnp.round(x), 0), 0)
    return 0.4 * jnp.sort(h + x * w, 1) + 0.4 * by_input


@move
def products(h, x, w):
    return jnp.tanh(
        (h @ x + w @ h + jnp.outer(h[0], x[1]) + h[0] @ w + jnp.vdot(h, x) / len(h)) / len(h)
    )


@move
def cholesky(h, x, w):
    factor = jnp.linalg.cholesky(definite(h))
    return linalg.cho_solve((factor, True), x + w) + 0.1 * jnp.log(jnp.diagonal(factor))


@move
def solves(h, x, w):
    a = jnp.roll(definite(h), 1, 0) + 0.1 * jnp.tanh(w)  # so that rows are exchanged
    return jnp.tanh(jnp.linalg.solve(a, x) + jnp.linalg.inv(a))


@move
def determinants(h, x, w):
    a = jnp.roll(definite(h + x), 1, 0)
    return jnp.sin(h * w + jnp.linalg.slogdet(a)[1] + jnp.tanh(jnp.linalg.det(a / 2)))


@move
def triangular_solves(h, x, w):
    a = 0.2 * jnp.tanh(h + w) + jnp.eye(len(h), dtype=h.dtype)
    x = lax.linalg.triangular_solve(a, x, left_side=False, lower=True, unit_diagonal=True)
    return lax.linalg.triangular_solve(a, x, left_side=True, lower=False, transpose_a=True)


@move
def slices_that_vary(h, x, w):
    at = where_largest(x)
    part = lax.dynamic_slice(h, (at, 2 * at - 1), (2, 2))
    moved = lax.dynamic_update_slice(0.5 * h + x, jnp.sin(part), (3 * at - 2, at))
    return moved.at[at].set(w[at] * h[:, at])


@move
def buffer(h, x, w):
    at = where_largest(x)
    h = h.at[at, 1].set(jnp.tanh(h[at - 1, 1] + h[1, at] * w[0, 0]) + x[0, 0])
    return h.at[jnp.stack([at, at + 1]), :1].add(0.1 * jnp.sin(h[at, 1] * h[0, at]), mode="drop")


@move
def indices_out_of_range(h, x, w):
    at = jnp.round(x[0] * len(h)).astype(jnp.int32)
    read = h.at[at].get(mode="fill", fill_value=0.25) + w.at[:, at].get(mode="clip")
    added = (
        (0.3 * h)
        .at[at]
        .add(0.2 * read, mode="drop")
        .at[at, at]
        .max(x[1] * h[0] + w[0], mode="drop")
    )
    return jnp.tanh(added)


@move
def fixed_indices(h, x, w):
    order = np.arange(len(h))[::-1].copy()
    scaled = h.at[order[:2]].multiply(jnp.cos(x[:2]), unique_indices=True)
    return 0.5 * scaled.at[order, np.arange(len(h))].set(w[0])[order] + x


@move
def integers(h, x, w):
    n = (x * 1e3).astype(jnp.int32)
    mixed = (n * 1103515245 + 12345 >> 7) ^ (n << 3) | (n // 7) & ~(n % 5)
    small = mixed.astype(jnp.int8) * jnp.int8(3) + (mixed.astype(jnp.uint32) >> 29).astype(jnp.int8)
    return 0.5 * h * jnp.cos(w) + small.astype(h.dtype) / 128


@move
def complex_numbers(h, x, w):
    z = lax.complex(h, x)
    z = jnp.exp(1j * w) * z / (2 + jnp.conj(z) * z) + jnp.log(4 + 0.3 * z) + z @ z.T / len(h) ** 2
    return jnp.tanh(z.real - z.imag + 0.1 * abs(z))


@move
def complex_functions(h, x, w):
    z = lax.complex(h * w, x)[0] / 3
    z = jnp.tanh(z) + jnp.sqrt(z)
    return 0.5 * h + jnp.sin(z.real + z.imag)


@move
def searches(h, x, w):
    best, where = lax.top_k(h * w + x, 2)
    curve = jnp.interp(h[0], jnp.arange(len(h), dtype=h.dtype) - 1.5, w[0])
    return jnp.tanh(0.5 * h + best[:, 1:] + 0.1 * where[:, :1].astype(h.dtype) + curve)


@move
def inner_scan(h, x, w):
    def step(line, both):
        line = jnp.tanh(line @ w / len(w) + both[0] * both[1] + jnp.roll(line, 1))
        return line, 0.5 * line + both[1].sum() / len(w)

    last, lines = lax.scan(step, x[0], (h, x), reverse=True)
    return lines + 0.2 * last


@move
def inner_loop(h, x, w):
    def sweep(k, h):
        return h.at[k].add(0.3 * jnp.sin(h[k - 1] * w[k]))

    return lax.fori_loop(1, len(h), sweep, 0.5 * h + x)


@move
def branches(h, x, w):
    h = lax.cond(x[0, 0] > 0, lambda: jnp.sin(h @ w / len(w)), lambda: 0.5 * h.T + x)
    return lax.switch(where_largest(x), [jnp.cos, lambda h: h * jnp.tanh(w), jnp.tanh], h)


@jax.custom_vjp
def _straight_through(x):
    return jnp.tanh(x)


_straight_through.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (jnp.clip(g, -0.3, 0.3),))


@jax.custom_jvp
def _doubled(x):
    return jnp.sin(x)


_doubled.defjvp(lambda x, t: (_doubled(*x), 2 * t[0]))


@move
def custom_rules(h, x, w):
    return _straight_through(h * w + x) + 0.2 * _doubled(h) + 0.1 * lax.stop_gradient(h.T)


@move
def functions(h, x, w):
    u = jnp.tanh(h + x) * 0.9
    odd = jnp.arcsin(u) + jnp.arctanh(u) + jnp.sinh(u) + jnp.tan(u) + lax.erf(u) + jnp.arcsinh(h)
    grown = jnp.expm1(u) + jnp.exp2(u) + jnp.cosh(u) + jnp.arccos(u) + jnp.arctan2(h, 2 + u)
    v = 2 + u
    roots = (
        v ** w.mean()
        + jnp.cbrt(v)
        + lax.rsqrt(v)
        + v**-3
        + jnp.log2(v)
        + jnp.arccosh(v)
        + lax.erfc(u)
    )
    steps = (
        jnp.floor(x)
        + jnp.ceil(x)
        + jnp.round(x)
        + jnp.sign(x)
        + jnp.fmod(x, 0.7)
        + jnp.clip(h, -0.3, 0.4)
    )
    return jnp.sin(
        0.1
        * (odd + grown + roots + steps + jax.nn.gelu(h) + jax.nn.softplus(h) + jax.nn.sigmoid(h))
    )
