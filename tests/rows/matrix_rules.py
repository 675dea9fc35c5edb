"""Steps with a matrix state. Each takes the parameters `p`, the state, and one head's inputs.

The matrix `s` is [keys, values]. The inputs are two vectors like a key, one like a value, a number,
and whether the episode has ended.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import sigmoid, softplus

RULES = {}


def rule(function):
    RULES[function.__name__] = function
    return function


def arrays_of(keys, values, steps=8, heads=2, seed=0):
    """The parameters, the first matrix, and the sequences."""
    rng = np.random.default_rng(seed)
    shapes = [(keys, values), (keys,), (), (heads, keys, values)]
    shapes += [(steps, heads, *own) for own in ((keys,), (keys,), (values,), ())]
    return [rng.normal(size=shape) / 3 for shape in shapes]


def loop_of(step, reverse=False):
    def fn(arrays):
        p, first, xs = arrays[:3], arrays[3], arrays[4:]
        done = np.arange(xs[3].size).reshape(xs[3].shape) % 5 == 3
        start = first, first[..., 0], first[..., 0, 0]

        def body(state, x):
            s, y, *more = step(p, state, *x)
            return (s, *(more or state[1:])), y

        return lax.scan(jax.vmap(body), start, (*xs, done), reverse=reverse)

    return fn


@rule
def mamba(p, state, q, k, v, g, done):
    dt = softplus(v + g)
    s = jnp.exp(-dt * jnp.exp(p[0])) * state[0] + k[:, None] * (dt * v)
    return s, (s * q[:, None]).sum(0) + p[2] * v


@rule
def gated_attention_with_resets(p, state, q, k, v, g, done):
    s = jnp.where(done, 0, state[0]) * sigmoid(k + p[1])[:, None] + jnp.outer(k, v)
    return s, q @ s


@rule
def retention(p, state, q, k, v, g, done):
    decay = sigmoid(p[2]) * (1 - jnp.arange(len(k), dtype=k.dtype)[:, None] / 200)
    s = ~done * decay * state[0] + k[:, None] @ v[None]
    return s, jax.nn.standardize(jnp.tensordot(s, q, (0, 0))) * jax.nn.silu(v)


@rule
def rwkv6(p, state, q, k, v, g, done):
    new = jnp.einsum("k,v->kv", k, v)
    return jnp.exp(-jnp.exp(q))[:, None] * state[0] + new, q @ (state[0] + p[1][:, None] * new)


@rule
def delta(p, state, q, k, v, g, done):
    k /= jnp.linalg.norm(k)
    s = state[0] + sigmoid(g) * jnp.outer(k, v - state[0].T @ k)
    return s, s.T @ q


@rule
def mlstm(p, state, q, k, v, g, done):
    s, n, m = state
    forget = jax.nn.log_sigmoid(g + p[2]) + m
    m = jnp.maximum(forget, -g)
    keep, write = jnp.exp(forget - m), jnp.exp(-g - m)
    s, n = keep * s + write * jnp.outer(k, v), keep * n + write * k
    return s, q @ s / jnp.maximum(abs(n @ q), jnp.exp(-m)), n, m


@rule
def nonlinear(p, state, q, k, v, g, done):
    s = jnp.tanh(state[0] * p[0] + jnp.outer(k, v))
    return s, (q @ s, s.max(1))


@rule
def both_ways(p, state, q, k, v, g, done):
    s = state[0] + jnp.outer(jnp.tanh(state[0] @ v) + k, v - k @ state[0])
    s *= lax.rsqrt(1 + (s * s).mean())
    return s, q @ s


@rule
def projected(p, state, q, k, v, g, done):
    a, b = jnp.split(jnp.concatenate([k, q]) * 2, 2)
    s = 0.9 * state[0] + jnp.stack([a, b], 1) @ jnp.stack([v, k @ p[0]])
    return s, p[0] @ (b @ s)
