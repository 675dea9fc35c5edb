"""Loops in which each row has a matrix of its own as its state."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.corpus.parts import Draw, Problem, Size, Table, Tree, pick

TABLE = Table()


@TABLE.add
def selective_scan(size: Size, d: Draw) -> Problem:
    """Mamba's scan, a step at a time. Chosen."""
    T, B, D, N = pick(size, (7, 2, 16, 4), (1024, 16, 1024, 16))

    def fn(p: Tree) -> Tree:
        def step(h: Array, x: Tree) -> Tree:
            u, dt, write, read = x
            h = jnp.exp(-dt[..., None] * p[0]) * h + (dt * u)[..., None] * write[:, None]
            return h, jnp.einsum("bdn,bn->bd", h, read)

        return lax.scan(step, jnp.zeros((B, D, N)), p[1:])[1]

    return fn, (
        (
            d.uniform(D, N),
            d.normal(T, B, D),
            d.uniform(T, B, D),
            d.normal(T, B, N),
            d.normal(T, B, N),
        ),
    )


@TABLE.add
def matrix_memory(size: Size, d: Draw) -> Problem:
    """An mLSTM or RWKV-6 state, a step at a time. Chosen."""
    T, B, K, N = pick(size, (128, 1, 4, 128), (1024, 4, 32, 64))

    def fn(xs: Tree) -> Tree:
        def step(s: Tree, x: Tree) -> Tree:
            query, key, value, keep = x
            s = jax.nn.sigmoid(keep)[..., None] * s + key[..., None] * value[..., None, :]
            return s, jnp.einsum("bhk,bhkv->bhv", query, s)

        return lax.scan(step, jnp.zeros((B, K, N, N)), xs)[1]

    return fn, ([d.normal(T, B, K, N) for _ in range(4)],)


def delta_rule(d: Draw, sizes: tuple[int, ...], outer: Callable[[Array, Array], Array]) -> Problem:
    T, B, K, N = sizes

    def fn(xs: Tree) -> Tree:
        def step(s: Tree, x: Tree) -> Tree:
            read, decay, key, value, erase = x
            old = s @ erase[..., None]
            s = s * jax.nn.sigmoid(decay + 3)[..., None, :] + value[..., None] * key[..., None, :]
            s -= 0.5 * outer(old, erase[..., None, :])
            return s, jnp.einsum("bhvk,bhk->bhv", s, read)

        return lax.scan(step, jnp.zeros((B, K, N, N)), xs)[1]

    return fn, ([d.normal(T, B, K, N) * N**-0.5 for _ in range(5)],)


@TABLE.add
def delta_rule_steps(size: Size, d: Draw) -> Problem:
    """RWKV-7's state, a step at a time, in heads of 64 x 64. Chosen: a model 768 wide."""
    return delta_rule(d, pick(size, (6, 2, 2, 8), (1024, 4, 12, 64)), jnp.matmul)
