"""Loops whose rows never meet, each with a small state."""

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from benchmarks.corpus.parts import Draw, Problem, Size, Table, Tree, pick

TABLE = Table()


@TABLE.add
def ctc(size: Size, d: Draw) -> Problem:
    """`optax.ctc_loss` itself. Vocabulary, labels and batch (256, over 8 cards) as in AlgoPerf;
    T is chosen."""
    T, B, V, N = pick(size, (70, 2, 6, 32), (500, 32, 1024, 256))
    labels = jax.random.randint(d.key(), (B, N), 1, V)
    return optax.ctc_loss, (d.normal(B, T, V), jnp.zeros((B, T)), labels, jnp.zeros((B, N)))


@TABLE.add
def log_hmm(size: Size, d: Draw) -> Problem:
    """An HMM's likelihood in log space. Chosen."""
    T, B, K = pick(size, (6, 3, 20), (1000, 64, 32))

    def fn(p: Tree) -> Tree:
        def step(alpha: Array, evidence: Array) -> Tree:
            alpha = jax.nn.logsumexp(alpha[:, :, None] + p[0], 1) + evidence
            total = jax.nn.logsumexp(alpha, -1, keepdims=True)
            return alpha - total, total

        return lax.scan(step, jnp.zeros((B, K)), p[1])[1].sum(0)

    return fn, ((d.normal(K, K), d.normal(T, B, K)),)


@TABLE.forward_only
def viterbi(size: Size, d: Draw) -> Problem:
    """dynamax's most likely path: a max-plus product with fixed weights. Chosen."""
    T, B, K = pick(size, (6, 3, 20), (1000, 64, 20))

    def fn(moves: Array, evidence: Array) -> Tree:
        def step(best: Array, e: Array) -> Tree:
            options = moves + (best + e)[:, None, :]
            return options.max(-1), options.argmax(-1)

        return lax.scan(step, jnp.zeros((B, K)), evidence, reverse=True)

    return fn, (d.normal(K, K), d.normal(T, B, K))


@TABLE.add
def tiny_hmm_filter(size: Size, d: Draw) -> Problem:
    """One sequence and three states, as in dynamax's filter. Chosen."""
    T = pick(size, 5000, 10000)

    def fn(moves: Array, evidence: Array) -> Tree:
        def step(belief: Array, e: Array) -> Tree:
            belief *= e
            return belief / belief.sum() @ moves, jnp.log(belief.sum())

        return lax.scan(step, jnp.ones(3) / 3, evidence)[1]

    return fn, (jax.nn.softmax(d.normal(3, 3)), 0.1 + d.uniform(T, 3))


@TABLE.add
def kalman_filter(size: Size, d: Draw) -> Problem:
    """dynamax's filter. The covariance's cycle has no rows and does not see the data. Chosen."""
    T, B, D, E = pick(size, (6, 3, 4, 2), (1000, 64, 8, 8))

    def fn(p: Tree, ys: Array) -> Tree:
        def step(state: Tree, y: Array) -> Tree:
            mean, cov = state
            spread = p[1] @ cov @ p[1].T + jnp.eye(E)
            gain = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(spread), True), p[1] @ cov)
            mean, cov = mean + (y - mean @ p[1].T) @ gain, cov - gain.T @ spread @ gain
            return (mean @ p[0].T, p[0] @ cov @ p[0].T + 0.1 * jnp.eye(D)), mean

        return lax.scan(step, (jnp.zeros((B, D)), jnp.eye(D)), ys)[1]

    return fn, ((0.6 * d.weight(D, D), d.weight(E, D)), d.normal(T, B, E))


@TABLE.add
def comb_filter(size: Size, d: Draw) -> Problem:
    """A damped delay line in a ring buffer, as in jaxdsp. Default delay; T and B chosen."""
    T, B, L = pick(size, (50, 3, 20), (44100, 1, 20))

    def fn(p: Tree, xs: Tree) -> Tree:
        def step(state: Tree, x: Tree) -> Tree:
            ring, smooth, at = state
            y = ring[:, at]
            smooth = y + p[0] * (smooth - y)
            return (ring.at[:, at].set(x + p[1] * smooth), smooth, (at + 1) % L), y

        return lax.scan(step, (jnp.zeros((B, L)), jnp.zeros(B), 0), xs)[1]

    return fn, (jnp.array([0.2, 0.7]), d.normal(T, B))


@TABLE.add
def complex_diagonal(size: Size, d: Draw) -> Problem:
    """RecurrentGemma's RG-LRU with `only_real=False`. The 2B model's width; T, B chosen."""
    T, B, H = pick(size, (6, 3, 8), (2048, 4, 1280))

    def fn(xs: Tree) -> Tree:
        return lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, xs[1][0], xs)[1].real

    return fn, ((d.pole(T, B, H), d.complex(T, B, H)),)


def _channels(conductance: Array, v: Array, gates: Tree, at: Array) -> Tree:
    """Three gates and their current, read and written through a fixed index."""
    here, moved = v[at], []
    for k, gate in enumerate(gates):
        rest, rate = jax.nn.sigmoid((here + 50 + 5 * k) / 8), 0.2 + jnp.exp(-((here / 40) ** 2))
        moved.append(gate.at[at].set(rest + (gate[at] - rest) * jnp.exp(-0.025 * rate)))
    inward, outward = moved[0][at] ** 3 * (1 - moved[1][at]), moved[2][at] ** 4
    flow = conductance[0] * inward * (50 - here) + conductance[1] * outward * (-77 - here)
    return jnp.zeros_like(v).at[at].add(flow), moved


def _neuron(size: Size, d: Draw, compartments: int) -> Problem:
    (T, B), n = pick(size, (6, 3), (4000, 100)), compartments

    def tree_solve(b: Array) -> Tree:
        parent = jnp.arange(-1, n - 1) // 2

        def up(k: Array, b: Array) -> Tree:
            return b.at[parent[n - 1 - k]].add(0.1 * b[n - 1 - k])

        def down(k: Array, b: Array) -> Tree:
            return b.at[k].add(0.1 * b[parent[k]])

        return lax.fori_loop(1, n, down, lax.fori_loop(0, n - 1, up, b)) / 1.25

    def one(conductance: Array, drive: Array) -> Tree:
        def step(state: Tree, x: Tree) -> Tree:
            flow, gates = _channels(conductance, state[0], state[1], jnp.arange(n))
            v = state[0] + 0.025 * (flow + x)
            v = tree_solve(v) if n > 1 else v
            return (v, gates), v[0]

        return lax.scan(step, (jnp.full(n, -65.0), [jnp.full(n, 0.1)] * 3), drive)[1]

    return jax.vmap(one), (1 + d.uniform(B, 2), d.normal(B, T))


@TABLE.forward_only
def branched_neuron(size: Size, d: Draw) -> Problem:
    """Jaxley's cell: ion channels, and two sweeps over a tree at each step. Chosen."""
    return _neuron(size, d, pick(size, 7, 64))


def neural_ode(size: Size, d: Draw, bounded: bool) -> Problem:
    T, B, D, W = pick(size, (4, 3, 2, 16), (100, 32, 2, 64))

    def fn(p: Tree, y: Array) -> Tree:
        table = jnp.tril(jnp.ones((7, 7)), -1) / 7  # a 7-stage method's shape, not its numbers

        def advance(y: Array) -> Tree:
            def stage(slopes: Array, i: Array) -> Tree:
                u = y + 0.1 * jnp.tensordot(table[i], slopes, 1)
                u = jnp.tanh(jax.nn.softplus(jax.nn.softplus(u @ p[0]) @ p[1]) @ p[2])
                return slopes.at[i].set(u), None

            return y + 0.1 * lax.scan(stage, jnp.zeros((7, B, D)), jnp.arange(7))[0].mean(0)

        def step(state: Tree) -> Tree:
            i, y, saved = state
            y = advance(y)
            return i + 1, y, saved.at[i].set(y)

        start = 0, y, jnp.zeros((T, B, D))
        if bounded:
            return lax.scan(lambda s, _: (step(s), None), start, length=T)[0][2]
        return lax.while_loop(lambda s: s[0] < T, step, start)[2]

    return fn, ((d.weight(D, W), d.weight(W, W), d.weight(W, D)), d.normal(B, D))


@TABLE.add
def ode_stage_buffer(size: Size, d: Draw) -> Problem:
    """Diffrax's neural ODE with fixed steps: a scan of steps around a scan of stages."""
    return neural_ode(size, d, True)
