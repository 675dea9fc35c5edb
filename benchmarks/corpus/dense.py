"""Loops with shared weights and one feature that a plain cell lacks."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import sparse
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from benchmarks.corpus.parts import Draw, Problem, Size, Table, Tree, lstm, pick

TABLE = Table()


@TABLE.forward_only
def sampled_decoder(size: Size, d: Draw) -> Problem:
    """Flax's seq2seq example when it decodes. Default, but for T."""
    T, B, H, V = pick(size, (5, 3, 16, 15), (100, 128, 512, 15))

    def fn(p: Tree, h: Array, keys: Array) -> Tree:
        def step(state: Tree, key: Array) -> Tree:
            h, c, token = state
            h, c = lstm(token @ p[0] + h @ p[1], c)
            logits = h @ p[2]
            return (h, c, jax.nn.one_hot(jax.random.categorical(key, logits), V)), logits

        return lax.scan(step, (h, h, jnp.zeros((B, V))), keys)[1]

    p = d.weight(V, 4 * H), d.weight(H, 4 * H), d.weight(H, V)
    return fn, (p, d.normal(B, H), jax.random.split(d.key(), T))


@TABLE.forward_only
def frame_feedback_decoder(size: Size, d: Draw) -> Problem:
    """vietTTS at inference: prenet, two LSTMs and a projection on one cycle. T is chosen."""
    T, B, H, P, M = pick(size, (6, 1, 16, 256, 10), (768, 1, 512, 256, 80))

    def fn(p: Tree, text: Array, masks: Array) -> Tree:
        def step(state: Tree, x: Tree) -> Tree:
            frame, h1, c1, h2, c2 = state
            u = jax.nn.relu(jax.nn.relu(frame @ p[0]) * x[1][0] @ p[1]) * x[1][1]
            u = jnp.concatenate([x[0], u], -1)
            h1, c1 = lstm(jnp.concatenate([u, h1], -1) @ p[2], c1)
            h2, c2 = lstm(jnp.concatenate([u, h1, h2], -1) @ p[3], c2)
            frame = jnp.concatenate([h1, h2], -1) @ p[4]
            return (frame, h1, c1, h2, c2), frame

        return lax.scan(step, (jnp.zeros((B, M)), *[jnp.zeros((B, H))] * 4), (text, masks))[1]

    shapes = (M, P), (P, P), (P + 2 * H, 4 * H), (P + 3 * H, 4 * H), (2 * H, M)
    masks = 2.0 * (d.uniform(T, 2, B, P) < 0.5)
    return fn, ([d.weight(*s) for s in shapes], d.normal(T, B, H), masks)


@TABLE.add
def slstm_first_step_test(size: Size, d: Draw) -> Problem:
    """An sLSTM that asks whether a whole row is still zero, as memorax's does. Chosen, 4 heads."""
    T, B, K, H = pick(size, (6, 3, 4, 32), (128, 64, 4, 256))

    def fn(r: Tree, xs: Tree) -> Tree:
        def step(state: Tree, x: Tree) -> Tree:
            h, c, n, m = state
            back = (jnp.einsum("bki,kio->bko", h.reshape(B, K, -1), w).reshape(B, H) for w in r)
            i, f, z, o = map(jnp.add, back, x)
            f = m + jax.nn.log_sigmoid(f)
            m = jnp.where((n == 0).all(-1, keepdims=True), i, jnp.maximum(f, i))
            i, f = jnp.exp(i - m), jnp.exp(jnp.minimum(f - m, 0))
            c, n = f * c + i * jnp.tanh(z), f * n + i
            h = jax.nn.sigmoid(o) * c / n
            return (h, c, n, m), h

        return lax.scan(step, (jnp.zeros((B, H)),) * 4, xs)[1]

    return fn, ([d.weight(K, H // K, H // K) for _ in range(4)], d.normal(T, 4, B, H))


_fire = Primitive("fire")
_fire.def_impl(lambda v: (v >= 0).astype(v.dtype))
_fire.def_abstract_eval(lambda v: v)
mlir.register_lowering(_fire, mlir.lower_fun(_fire.impl, multiple_results=False))
ad.defjvp(_fire, lambda t, v: t / (1 + 10 * jnp.abs(v)) ** 2)
batching.defvectorized(_fire)


@TABLE.add
def spike_primitive(size: Size, d: Draw) -> Problem:
    """A spiking layer whose threshold is a library's own primitive, as BrainPy's is. Chosen."""
    T, B, H = pick(size, (8, 3, 16), (256, 128, 256))

    def fn(r: Tree, xs: Tree) -> Tree:
        def step(state: Tree, x: Tree) -> Tree:
            v, current, spike = state
            current = 0.8 * current + x + spike @ r
            v = 0.9 * v + current
            spike = _fire.bind(v - 1)
            return (v - lax.stop_gradient(spike), current, spike), spike

        return lax.scan(step, (jnp.zeros((B, H)),) * 3, xs)[1]

    return fn, (d.weight(H, H), d.normal(T, B, H))


@TABLE.forward_only
def sparse_reservoir(size: Size, d: Draw) -> Problem:
    """ReservoirPy's reservoir: one row, BCOO weights of the default density 0.1. T, H chosen."""
    T, H = pick(size, (8, 32), (2000, 1000))
    count = H * H // 10

    def fn(values: Array, places: Array, xs: Tree) -> Tree:
        w = sparse.BCOO((values, places), shape=(H, H))
        return lax.scan(lambda h, x: (0.5 * (h + jnp.tanh(w @ h + x)),) * 2, jnp.zeros(H), xs)[1]

    places = jax.random.randint(d.key(), (count, 2), 0, H)
    return fn, (d.normal(count) * (10 / H) ** 0.5 * 0.9, places, d.normal(T, H))
