"""Loops that the kernels can run, but for which moving work out of the loop can cost dearly."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.corpus.matrices import delta_rule
from benchmarks.corpus.parts import Case, Draw, Problem, Size, Table, Tree, pick

TABLE = Table()


@TABLE.add
def delta_rule_by_broadcast(size: Size, d: Draw) -> Problem:
    """`delta_rule_steps`, with its outer product written as `*`."""
    return delta_rule(d, pick(size, (6, 2, 2, 8), (1024, 4, 12, 64)), jnp.multiply)


@TABLE.add
def delta_rule_many_rows(size: Size, d: Draw) -> Problem:
    """The same, with 256 states of 32 x 32."""
    return delta_rule(d, pick(size, (64, 4, 4, 16), (1024, 32, 8, 32)), jnp.multiply)


@TABLE.add
def rare_branch(size: Size, d: Draw) -> Problem:
    """A `cond` whose branch with the large products runs at one step in a hundred."""
    T, B, H, V = pick(size, (200, 8, 64, 4096), (1000, 32, 64, 4096))

    def fn(p: Tree, xs: Array) -> Tree:
        def step(h: Array, x: Tree) -> Tree:
            drive, t = x
            h = lax.cond(t % 100 == 99, lambda: h + jnp.tanh(drive @ p[1]) @ p[2], lambda: h)
            h = jnp.tanh(h @ p[0] + drive)
            return h, h

        return lax.scan(step, jnp.zeros((B, H)), (xs, jnp.arange(T)))[1]

    return fn, ((0.5 * d.weight(H, H), d.weight(H, V), d.weight(V, H)), d.normal(T, B, H))


@TABLE.forward_only
def million_steps(size: Size, d: Draw) -> Problem:
    """A `fori_loop` with no sequence at all."""
    T, B, H = pick(size, (1000, 8, 32), (1_000_000, 64, 128))

    def fn(r: Array, h: Array) -> Array:
        return lax.fori_loop(0, T, lambda _, h: jnp.tanh(h @ r + 0.1), h)

    return fn, (0.5 * d.weight(H, H), d.normal(B, H))


@TABLE.forward_only
def shared_input_rows(size: Size, d: Draw) -> Problem:
    """Many rows that all read one input sequence, and give only their last state."""
    T, B, H = pick(size, (100, 64, 32), (20_000, 4096, 128))

    def fn(r: Array, h: Array, xs: Array) -> Array:
        return lax.scan(lambda h, x: (jnp.tanh(h @ r + x), None), h, xs)[0]

    return fn, (0.5 * d.weight(H, H), d.normal(B, H), d.normal(T, H))


def mapped_read_out(size: Size, d: Draw) -> Problem:
    """A language model's loss for one row, under a `vmap` that `fuse` does not see."""
    T, B, H, V = pick(size, (16, 8, 32, 2000), (512, 256, 128, 50_000))

    def fn(p: Tree, xs: Array) -> Array:
        def step(h: Array, x: Array) -> Tree:
            h = jnp.tanh(h @ p[0] + x)
            return h, jax.nn.logsumexp(h @ p[1])

        return lax.scan(step, jnp.zeros(H), xs)[1]

    return fn, ((0.5 * d.weight(H, H), d.weight(H, V)), d.normal(B, T, H))


TABLE["mapped_read_out"] = Case(mapped_read_out, trains=False, in_axes=(None, 0))
