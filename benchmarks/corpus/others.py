"""Loops that may well stay as written, and must get no slower."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.corpus.parts import Draw, Problem, Size, Table, Tree, lstm, pick
from benchmarks.corpus.rows import neural_ode

TABLE = Table()


def _normed(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return jax.nn.silu((wide * lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-4)).astype(x.dtype))


@TABLE.add
def attention_decoder(size: Size, d: Draw) -> Problem:
    """A decoder whose attention over the encoder's outputs feeds back. Chosen."""
    T, B, S, H = pick(size, (4, 3, 5, 16), (50, 128, 50, 512))

    def fn(p: Tree, xs: Tree) -> Tree:
        def step(state: Tree, x: Tree) -> Tree:
            z, n = jnp.split(x + jnp.concatenate(state, -1) @ p[0], 2, -1)
            h = state[0] + jax.nn.sigmoid(z) * (jnp.tanh(n) - state[0])
            seen = jnp.einsum("bs,bsh->bh", jax.nn.softmax(jnp.einsum("bh,bsh->bs", h, p[1])), p[1])
            return (h, seen), seen

        return lax.scan(step, (jnp.zeros((B, H)),) * 2, xs)[1]

    return fn, ((d.weight(2 * H, 2 * H), 0.3 * d.normal(B, S, H)), d.normal(T, B, 2 * H))


def _world_model(size: Size, d: Draw, real: tuple[int, ...], imagine: bool) -> Problem:
    T, B, D, W, G, C, K, E = pick(size, (5, 3, 32, 16, 4, 8, 2, 12), real)
    A, d.dtype = 18, pick(size, jnp.float32, jnp.bfloat16)
    p = {
        "memory": d.weight(D, W), "code": d.weight(G * C, W), "action": d.weight(A, W),
        "mix": d.weight(K, D // K + 3 * W, D // K), "gates": d.weight(K, D // K, 3 * D // K),
        "logits": d.weight(W, G * C),
        "head": [d.weight(D, W), d.weight(W, W)] if imagine else [d.weight(D + E, W)],
        "actor": [d.weight(D + G * C, W), d.weight(W, W), d.weight(W, W), d.weight(W, A)] * imagine,
    }  # fmt: skip

    def mlp(x: Array, ws: Tree) -> Tree:
        for w in ws:
            x = _normed(x @ w)
        return x

    def advance(p: Tree, h: Array, z: Array, a: Array) -> Tree:
        parts = [_normed(v @ p[n]) for v, n in ((h, "memory"), (z, "code"), (a, "action"))]
        shared = jnp.broadcast_to(jnp.concatenate(parts, -1)[:, None], (B, K, 3 * W))
        u = jnp.concatenate([h.reshape(B, K, -1), shared], -1)
        u = _normed(jnp.einsum("bki,kio->bko", u, p["mix"]).reshape(B, D))
        g = jnp.einsum("bki,kio->bko", u.reshape(B, K, -1), p["gates"])
        r, new, keep = (v.reshape(B, D) for v in jnp.split(g, 3, -1))
        return h + jax.nn.sigmoid(keep) * (jnp.tanh(jax.nn.sigmoid(r) * new) - h)

    def draw(p: Tree, features: Array, key: Array) -> Tree:
        logits = (mlp(features, p["head"]) @ p["logits"]).reshape(B, G, C).astype(jnp.float32)
        soft = jax.nn.softmax(jnp.log(0.99 * jax.nn.softmax(logits) + 0.01 / C))
        hard = jax.nn.one_hot(jax.random.categorical(key, jnp.log(soft)), C)
        return (hard + soft - lax.stop_gradient(soft)).reshape(B, -1).astype(d.dtype), logits

    def observe(p: Tree, start: Tree, *xs: Array) -> Tree:
        def step(state: Tree, x: Tree) -> Tree:
            key, seen, a, first = x
            h, z = (jnp.where(first[:, None], 0, s) for s in state)
            h = advance(p, h, z, a)
            z, logits = draw(p, jnp.concatenate([h, seen], -1), key)
            return (h, z), (h, z, logits)

        return lax.scan(step, start, xs)[1]

    def dream(p: Tree, start: Tree, keys: Array) -> Tree:
        def step(state: Tree, key: Array) -> Tree:
            one, two = jax.random.split(key)
            scores = mlp(jnp.concatenate(state, -1), p["actor"][:-1]) @ p["actor"][-1]
            a = jax.nn.one_hot(jax.random.categorical(one, scores), A, dtype=d.dtype)
            h = advance(p, state[0], state[1], a)
            z, _ = draw(p, h, two)
            return (h, z), (h, z, a)

        return lax.scan(step, start, keys)[1]

    args = p, (d.normal(B, D), d.uniform(B, G * C)), jax.random.split(d.key(), T)
    if imagine:
        return dream, args
    return observe, (*args, d.normal(T, B, E), d.uniform(T, B, A), d.flags(T, B))


@TABLE.add
def world_model_observe(size: Size, d: Draw) -> Problem:
    """DreamerV3's default (200M), bfloat16. The widths of the observation and action are chosen."""
    return _world_model(size, d, (64, 16, 8192, 1024, 32, 64, 8, 4096), False)


@TABLE.add
def world_model_observe_12m(size: Size, d: Draw) -> Problem:
    """DreamerV3's `size12m`."""
    return _world_model(size, d, (64, 16, 2048, 256, 32, 16, 8, 1024), False)


@TABLE.forward_only
def world_model_imagine(size: Size, d: Draw) -> Problem:
    """DreamerV3's default: 15 steps from each of 16 x 64 states, with the actor in the loop."""
    return _world_model(size, d, (15, 1024, 8192, 1024, 32, 64, 8, 0), True)


@TABLE.forward_only
def policy_rollout(size: Size, d: Draw) -> Problem:
    """A recurrent actor and a toy environment in one loop, as in purejaxrl. Default."""
    T, B, H = pick(size, (6, 3, 16), (128, 4, 128))

    def fn(p: Tree, keys: Array) -> Tree:
        def step(state: Tree, key: Array) -> Tree:
            h, world, age = state
            a, b = jnp.split(jax.nn.relu(world @ p[0]) @ p[1], 3, -1), jnp.split(h @ p[2], 3, -1)
            new = jnp.tanh(a[2] + jax.nn.sigmoid(a[0] + b[0]) * b[2])
            h += jax.nn.sigmoid(a[1] + b[1]) * (new - h)
            push = 2.0 * jax.random.categorical(key, jax.nn.relu(h @ p[3]) @ p[4]) - 1
            x, v, angle, spin = world.T
            world += 0.02 * jnp.stack([v, push, spin, jnp.sin(angle) - push * jnp.cos(angle)], 1)
            over = (jnp.abs(angle) > 0.2) | (jnp.abs(x) > 2) | (age > 500)
            h, world = (jnp.where(over[:, None], 0, s) for s in (h, world))
            return (h, world, jnp.where(over, 0, age + 1)), (world, push)

        return lax.scan(step, (jnp.zeros((B, H)), jnp.zeros((B, 4)), jnp.zeros(B, int)), keys)[1]

    p = [d.weight(*s) for s in ((4, H), (H, 3 * H), (H, 3 * H), (H, H), (H, 2))]
    return fn, (p, jax.random.split(d.key(), T))


@TABLE.add
def history_buffer_lstm(size: Size, d: Draw) -> Problem:
    """NetKet's RNN layer: the carry holds every output, and the last is read back. Chosen."""
    T, B, H = pick(size, (6, 3, 16), (100, 1024, 64))

    def fn(w: Array, xs: Tree) -> Tree:
        def step(state: Tree, t: Array) -> Tree:
            c, history = state
            h, c = lstm(jnp.concatenate([xs[t], history[:, t - 1]], -1) @ w, c)
            return (c, history.at[:, t].set(h)), None

        return lax.scan(step, (jnp.zeros((B, H)), jnp.zeros((B, T, H))), jnp.arange(T))[0][1]

    return fn, (d.weight(H + 1, 4 * H), d.normal(T, B, 1))


@TABLE.add
def conv_lstm(size: Size, d: Draw) -> Problem:
    """The shape of Flax's ConvLSTMCell. Chosen."""
    T, B, S, C = pick(size, (5, 2, 5, 4), (20, 16, 16, 64))

    def fn(kernel: Array, xs: Tree) -> Tree:
        def step(state: Tree, x: Tree) -> Tree:
            z = lax.conv_general_dilated(
                state[0], kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            state = lstm(x + z, state[1])
            return state, state[0]

        return lax.scan(step, (jnp.zeros((B, S, S, C)),) * 2, xs)[1]

    return fn, (d.weight(3, 3, C, 4 * C) / 3, d.normal(T, B, S, S, 4 * C))


@TABLE.add
def delta_rule_chunks(size: Size, d: Draw) -> Problem:
    """MaxText's gated delta rule over chunks: 2048 tokens in 32 chunks. Default."""
    T, B, K, L, N = pick(size, (4, 2, 2, 4, 8), (32, 12, 32, 64, 128))

    def fn(xs: Tree, decay: Array) -> Tree:
        def step(s: Tree, x: Tree) -> Tree:
            (query, key, probe, value), keep = x
            fresh = value - probe @ s
            return keep * s + key.mT @ fresh, query @ s + jnp.tril(query @ key.mT) @ fresh

        return lax.scan(step, jnp.zeros((B, K, N, N)), (xs, decay))[1]

    xs = [d.normal(T, B, K, L, N, scale=0.3 * N**-0.5) for _ in range(4)]
    return fn, (xs, d.uniform(T, B, K, 1, 1))


@TABLE.add
def memory_token_attention(size: Size, d: Draw) -> Problem:
    """JaxMARL's TransfQMix: the state is one token among a step's. Default, but for 5 agents and
    10 entities, which are chosen."""
    T, B, N, H, K, F, L = pick(size, (5, 3, 4, 16, 2, 32, 1), (128, 160, 10, 32, 8, 128, 2))

    def fn(layers: Tree, xs: Tree) -> Tree:
        def step(h: Array, x: Tree) -> Tree:
            x = jnp.concatenate([h, x], 1)
            for qkv, out, up, down in layers:
                q, k, v = jnp.split((x @ qkv).reshape(B, N + 1, K, -1), 3, -1)
                share = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
                seen = jnp.einsum("bhqk,bkhd->bqhd", share, v).reshape(x.shape)
                x = jax.nn.standardize(x + seen @ out)
                x = jax.nn.standardize(x + jax.nn.relu(x @ up) @ down)
            return x[:, :1], x[:, 0]

        return lax.scan(step, jnp.zeros((B, 1, H)), xs)[1]

    shapes = (H, 3 * H), (H, H), (H, F), (F, H)
    return fn, ([[d.weight(*s) for s in shapes] for _ in range(L)], d.normal(T, B, N, H))


@TABLE.add
def complex_dense(size: Size, d: Draw) -> Problem:
    """The Annotated S4's recurrent mode: a complex matrix for each channel. Chosen."""
    T, B, C, N = pick(size, (6, 3, 4, 8), (784, 16, 128, 64))

    def fn(p: Tree, us: Array) -> Tree:
        def step(h: Array, u: Array) -> Tree:
            h = jnp.einsum("cij,bcj->bci", p[0], h) + p[1] * u[..., None]
            return h, (h * p[2]).sum(-1).real

        return lax.scan(step, jnp.zeros((B, C, N), jnp.complex64), us)[1]

    p = d.complex(C, N, N) * 0.7 * N**-0.5, d.complex(C, N), d.complex(C, N)
    return fn, (p, d.normal(T, B, C))


@TABLE.forward_only
def ode_while(size: Size, d: Draw) -> Problem:
    """Diffrax's default: a while_loop of steps around a loop of stages. Its example's B and widths.
    (Diffrax differentiates this with a custom_vjp; time the gradient on `ode_stage_buffer`.)"""
    return neural_ode(size, d, False)


@TABLE.add
def learned_optimizer(size: Size, d: Draw) -> Problem:
    """learned_optimization's unroll: a training loop, since the carry takes a gradient. Chosen."""
    T, B, D, W = pick(size, (5, 3, 4, 3), (20, 128, 784, 32))

    def fn(p: Tree, w: Array, xs: Tree) -> Tree:
        def step(state: Tree, x: Tree) -> Tree:
            w, averages = state
            loss, g = jax.value_and_grad(lambda w: (jnp.tanh(x @ w) ** 2).mean())(w)
            averages += (g[..., None] - averages) * jnp.logspace(-4, 0, 6)
            u = jnp.concatenate([averages, g[..., None], w[..., None]], -1)
            u *= lax.rsqrt((u**2).mean((0, 1)) + 1e-5)
            u = jax.nn.relu(jax.nn.relu(u @ p[0]) @ p[1]) @ p[2]
            return (w - 1e-3 * u[..., 0] * jnp.exp(1e-3 * u[..., 1]), averages), loss

        return lax.scan(step, (w, jnp.zeros((D, W, 6))), xs)[1]

    p = d.weight(8, 32), d.weight(32, 32), d.weight(32, 2)
    return fn, (p, d.weight(D, W), d.normal(T, B, D))


@TABLE.add
def python_unrolled_lstm(size: Size, d: Draw) -> Problem:
    """Acme's R2D2 core, which a Python loop unrolls: 40 steps of burn-in and 80 more. Default."""
    T, B, H = pick(size, (6, 3, 16), (120, 64, 512))

    def fn(w: Array, xs: Tree) -> Tree:
        h = c = jnp.zeros((B, H))
        hs = []
        for x in xs:
            h, c = lstm(jnp.concatenate([x, h], -1) @ w, c)
            hs.append(h)
        return jnp.stack(hs)

    return fn, (d.weight(2 * H, 4 * H), d.normal(T, B, H))


def _affine(first: Tree, then: Tree) -> Tree:
    return first[0] * then[0], then[0] * first[1] + then[1]


def _parallel_lru(d: Draw, T: int, B: int, D: int, H: int, resets: bool) -> Problem:
    def fn(p: Tree, xs: Tree, first: Tree) -> Tree:
        poles = jnp.where(first, 0, p[0]) if resets else jnp.broadcast_to(p[0], (T, 1, H))
        return (lax.associative_scan(_affine, (poles, xs @ p[1]))[1] @ p[2]).real

    p = d.pole(H), d.complex(D, H) * D**-0.5, d.complex(H, D) * H**-0.5
    return fn, (p, d.normal(T, B, D), d.flags(T, B, 1))


@TABLE.add
def associative_lru(size: Size, d: Draw) -> Problem:
    """minimal-LRU (and S5). Default B and widths; T is chosen (sequential MNIST)."""
    return _parallel_lru(d, *pick(size, (7, 3, 16, 8), (784, 64, 256, 128)), False)


@TABLE.add
def associative_mamba(size: Size, d: Draw) -> Problem:
    """mamba-jax's default kernel mode. Default."""
    T, B, D, N = pick(size, (7, 2, 16, 4), (1024, 8, 2048, 16))

    def fn(p: Tree) -> Tree:
        rates, dt, u, write, read = p
        terms = jnp.exp(-dt[..., None] * rates), (dt * u)[..., None] * write[:, :, None]
        return jnp.einsum("tbdn,tbn->tbd", lax.associative_scan(_affine, terms)[1], read)

    p = d.uniform(D, N), d.uniform(T, B, D), d.normal(T, B, D), d.normal(T, B, N), d.normal(T, B, N)
    return fn, (p,)
