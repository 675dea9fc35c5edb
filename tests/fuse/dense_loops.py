"""Loops with shared weights and one feature that a plain cell lacks, spelled in several ways.

Each is a function from a dtype to `(fn, *arguments)`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from answers import normal
from jax import lax, nn
from jax.experimental import sparse
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from benchmarks.corpus.parts import lstm

T, B, H, V, E = 6, 3, 24, 7, 5
RNG = np.random.default_rng


def weights(dtype, **shapes):
    drawn = enumerate(shapes.items())
    return {k: (normal(*s, seed=i) / s[-2:][0] ** 0.5).astype(dtype) for i, (k, s) in drawn}


def scan(step, first, xs):
    """`step` gives only the carry, which is also the output."""
    return lax.scan(lambda carry, x: (step(carry, x),) * 2, first, xs)


# A choice that feeds back.


def decoder(dtype, embed, choose, start=(0, 1, 2), hidden=H, words=V, edit=lambda p: p):
    """`embed(p, token, x)` is added to the product, and `choose(logits, token, x)` is the token."""

    def fn(p, h, token, xs):
        def step(carry, x):
            h, token = carry
            h = jnp.tanh(embed(p, token, x) + h @ p["r"])
            logits = 3 * h @ p["out"]
            return (h, choose(logits, token, x).astype(token.dtype)), (logits, token)

        return lax.scan(step, (h, token), xs)

    shapes = {"r": (hidden, hidden), "out": (hidden, words), "w": (E, hidden), "e": (words, E)}
    p, token = edit(weights(dtype, table=(words, hidden), **shapes)), np.array(start, int)
    xs = {
        "seed": np.arange(T, dtype=np.int32),
        "target": RNG(0).integers(-words, words, (T, *token.shape), np.int32),
        "teach": RNG(1).random((T, *token.shape)) < 0.4,
    }
    return fn, p, normal(*token.shape, hidden, dtype=dtype), token, xs


def indexed(p, token, x):
    return p["table"][token]


def greedy(logits, token, x):
    return logits.argmax(-1)


def sampled(logits, token, x):
    return jax.random.categorical(jax.random.key(x["seed"]), logits / 0.8)


def taught(logits, token, x):
    return jnp.where(x["teach"], x["target"], logits.argmax(-1))


def mapped(make, axes):
    """With `vmap` around the loop: over two copies of each argument whose axis is 0."""

    def made(dtype):
        fn, *args = make(dtype)
        twice = lambda a: np.stack([a, np.roll(a, 1)])  # noqa: E731
        pairs = zip(args, axes, strict=True)
        return jax.vmap(fn, axes), *(a if n is None else jax.tree.map(twice, a) for a, n in pairs)

    return made


def masked_by_a_table(dtype):
    """The token forbids some of the next ones, by -inf. An unused row of the embedding is NaN."""
    forbidden = np.where(RNG(2).random((V, V)) < 0.4, -np.inf, 0).astype(dtype)
    forbidden[:, 0], forbidden[:, -1] = 0, -np.inf

    def edit(p):
        p["table"][-1] = np.nan
        return p

    def choose(logits, token, x):
        return (logits + jnp.asarray(forbidden, logits.dtype)[token]).argmax(-1)

    return decoder(dtype, indexed, choose, edit=edit)


def straight_through(dtype, groups=1):
    """A one-hot sample whose gradient is that of its probabilities, as in Dreamer."""

    def fn(p, h, noise):
        def step(h, noise):
            logits = (h @ p["r"]).reshape(B, groups, -1)
            hard = nn.one_hot((logits + noise.reshape(logits.shape)).argmax(-1), H // groups)
            z = hard + nn.softmax(logits) - lax.stop_gradient(nn.softmax(logits))
            return jnp.tanh(z.reshape(B, H).astype(h.dtype) @ p["w"] + h / 2)

        return scan(step, h, noise)

    p = weights(dtype, r=(H, H), w=(H, H))
    return fn, p, normal(B, H, dtype=dtype), normal(T, B, H, dtype=dtype)


def until_the_end(dtype):
    """An LSTM on `[embedding, h]` that pads each row once it has given token 1."""

    def fn(p, h, token):
        def step(carry, _):
            h, c, token, done = carry
            h, c = lstm(jnp.concatenate([p["e"][token], h], -1) @ p["w"], c)
            token = jnp.where(done, 0, jnp.argmax(9 * h @ p["out"], -1).astype(jnp.int32))
            return (h, c, token, done | (token == 1)), token

        return lax.scan(step, (h, h, token, jnp.zeros(B, bool)), length=T)

    p = weights(dtype, e=(V, E), w=(E + H, 4 * H), out=(H, V))
    return fn, p, normal(B, H, dtype=dtype), np.int32([3, 4, 5])


def carrying_a_key(dtype):
    """It splits its key at each step, and gives the last one back."""

    def fn(p, h, seed):
        def step(carry, _):
            h, token, key = carry
            key, own = jax.random.split(key)
            h = jnp.tanh(p["table"][token] + h @ p["r"])
            token = jax.random.categorical(own, 3 * h @ p["out"])
            return (h, token, key), token

        first = h, jnp.zeros(B, int), jax.random.key(seed)
        (h, _, key), tokens = lax.scan(step, first, length=T)
        return h, tokens, jax.random.uniform(key)

    p = weights(dtype, table=(V, H), r=(H, H), out=(H, V))
    return fn, p, normal(B, H, dtype=dtype), np.int32(5)


def cell(dtype, step, hidden=H, rows=(B,), **shapes):
    """`h = step(p, h, x)`, where p has a square matrix "r" and any other `shapes`."""

    def fn(p, h, xs):
        return scan(functools.partial(step, p), h, xs)

    p = weights(dtype, r=(hidden, hidden), **shapes)
    return fn, p, normal(*rows, hidden, dtype=dtype), normal(T, *rows, hidden, dtype=dtype)


def cell_of(step, **sizes):
    return functools.partial(cell, step=step, **sizes)


def after(function, **sizes):
    """The cell `h = tanh(function(h @ r + x))`."""
    return cell_of(lambda p, h, x: jnp.tanh(function(h @ p["r"] + x)), **sizes)


def of(embed, choose, **options):
    return functools.partial(decoder, embed=embed, choose=choose, **options)


_ONE_ROW = of(indexed, greedy, start=2)
CHOICES = {
    "one-hot": of(lambda p, t, x: nn.one_hot(t, V, dtype=p["r"].dtype) @ p["table"], sampled),
    "an embedding": of(lambda p, t, x: p["e"][t] @ p["w"], sampled),
    "teacher forcing": of(indexed, taught, start=(2**30 + 1, -3, -(2**31))),
    "teacher forcing by cond": of(
        indexed,
        lambda z, t, x: lax.cond(
            x["teach"][0], lambda: x["target"].astype(int), lambda: z.argmax(-1)
        ),
    ),
    "take, which fills": of(
        lambda p, t, x: jnp.take(p["table"], t, 0, fill_value=0.5), greedy, start=(V, -1, -V - 1)
    ),
    "columns, by argmin": of(lambda p, t, x: p["table"].T[:, t].T, lambda z, *_: z.argmin(-1)),
    "more words than units": of(indexed, sampled, hidden=8, words=40),
    "one row": _ONE_ROW,
    "one row, mapped": mapped(_ONE_ROW, (None, 0, 0, None)),
    "an ensemble": mapped(of(indexed, greedy), (0, 0, None, None)),
    "a table of truth values": of(
        indexed, lambda z, t, x: jnp.where(~jnp.eye(V, dtype=bool)[t], z, -1e9).argmax(-1)
    ),
    "tables that are not finite": masked_by_a_table,
    "ties": of(indexed, lambda z, *_: jnp.round(z / 2).argmax(-1)),
    "NaN": of(indexed, lambda z, *_: jnp.where(z < -1, jnp.nan, z).argmax(-1)),
    "straight through": straight_through,
    "several categoricals": functools.partial(straight_through, groups=4),
    "a token as a number": of(
        lambda p, t, x: jnp.sin(jnp.clip(t, 0, V)[:, None] * p["r"][0]), greedy
    ),
    "a key in the carry": carrying_a_key,
    "until the end": until_the_end,
    "the winner takes all": after(lambda z: z * (1 + (jnp.arange(H) == z.argmax(-1)[:, None]))),
    "units first": cell_of(
        lambda p, h, x: jnp.tanh(
            p["r"] @ h.T + x.T + nn.one_hot(h.T.argmax(0), H, axis=0)
        ).T.astype(h.dtype)
    ),
}


# Several layers on one cycle.


def stack(dtype, layers=2, hidden=H):
    """Each LSTM reads the frame and all layers below it, and the next frame is made from all."""

    def fn(p, frame, xs):
        def step(carry, x):
            frame, states = carry
            below, new = [x, nn.relu(frame @ p["pre"])], []
            for k, (h, c) in enumerate(states):
                new.append(lstm(jnp.concatenate([*below, h], -1) @ p[f"w{k}"], c))
                below.append(new[-1][0])
            frame = jnp.concatenate(below[2:], -1) @ p["out"]
            return (frame, new), frame

        zeros = jnp.zeros((B, hidden), frame.dtype)
        return lax.scan(step, (frame, [(zeros, zeros)] * layers), xs)

    shapes = {f"w{k}": (E + 10 + (k + 1) * hidden, 4 * hidden) for k in range(layers)}
    p = weights(dtype, pre=(V, 10), out=(layers * hidden, V), **shapes)
    return fn, p, normal(B, V, dtype=dtype), normal(T, B, E, dtype=dtype)


def gated_feedback(dtype, layers=3, hidden=H):
    """GRUs, of which the first reads the last one's state."""

    def fn(p, hs, xs):
        def step(hs, x):
            below, new = jnp.concatenate([x, hs[-1]], -1), []
            for k, h in enumerate(hs):
                r, z = jnp.split(nn.sigmoid(jnp.concatenate([below, h], -1) @ p[f"g{k}"]), 2, -1)
                n = jnp.tanh(jnp.concatenate([below, r * h], -1) @ p[f"n{k}"])
                new.append(z * h + (1 - z) * n)
                below = jnp.concatenate([x, new[-1]], -1)
            return new

        return scan(step, list(hs), xs)

    depth = E + 2 * hidden
    shapes = {
        f"{c}{k}": (depth, n * hidden) for k in range(layers) for c, n in (("g", 2), ("n", 1))
    }
    first = normal(layers, B, hidden, dtype=dtype)
    return fn, weights(dtype, **shapes), first, normal(T, B, E, dtype=dtype)


LAYERS = {
    "two LSTMs": stack,
    "three LSTMs": functools.partial(stack, layers=3),
    "three GRUs": gated_feedback,
    "an ensemble of stacks": mapped(stack, (0, None, None)),
}


# Reductions over groups of units, and across heads.


def in_groups(function, groups=4):
    return lambda z: function(z.reshape(*z.shape[:-1], groups, -1)).reshape(z.shape)


def with_heads(function, heads=3, hidden=H, spelling="bki,kio->bko"):
    def step(p, h, x):
        z = jnp.einsum(spelling, h.reshape(B, heads, -1), p["heads"]).reshape(h.shape)
        return jnp.tanh(function(z + x))

    return cell_of(step, hidden=hidden, heads=(heads, hidden // heads, hidden // heads))


def _standardized(z):
    return nn.standardize(z, epsilon=0.1)


def _normed_gates(p, h, x):
    """Each gate is normed in two groups, and the product is written as `W @ h`."""
    z = in_groups(_standardized, 4)((p["gates"].T @ h.T).T)
    return nn.sigmoid(z[:, :H]) * h + jnp.tanh(z[:, H:] + x)


def _heads_by_vmap(p, h, x):
    z = jax.vmap(jnp.matmul, (0, 1), 1)(p["heads"], h.reshape(B, 2, -1).T)
    return jnp.tanh(_standardized(z.T.reshape(B, H) + x))


GROUPS = {
    "any": after(lambda z: jnp.where((z > 2).any(-1, keepdims=True), z / 2, z)),
    "all, of a few units": after(lambda z: z + (z < 1).all(-1)[:, None], hidden=6),
    "any, in groups": after(in_groups(lambda z: z - (z > 1).any(-1, keepdims=True))),
    "group norm": after(in_groups(_standardized)),
    "group norm of one row": after(in_groups(_standardized, 2), rows=()),
    "group norm of two gates": cell_of(_normed_gates, gates=(H, 2 * H)),
    "softmax over alternate units": after(in_groups(lambda z: 4 * nn.softmax(z, -2), 8)),
    "all, across heads": with_heads(lambda z: z + (z < 2).all(-1, keepdims=True)),
    "a norm across heads": with_heads(_standardized, spelling="bki,koi->bko"),
    "norms within and across": with_heads(lambda z: _standardized(in_groups(nn.softmax, 3)(z))),
    "heads on the left": cell_of(_heads_by_vmap, heads=(2, H // 2, H // 2)),
    "an ensemble with heads": mapped(with_heads(_standardized, 2, 64), (0, None, None)),
}


# Another library's primitive.


def primitive(function, *rules, name="theirs", several=False):
    """It has a lowering, and no implementation that could be traced."""
    p = Primitive(name)
    p.multiple_results = several
    p.def_impl(lambda *a, **params: jax.jit(functools.partial(p.bind, **params))(*a))
    p.def_abstract_eval(lambda x, *_, **params: [x] if several else x)
    mlir.register_lowering(p, mlir.lower_fun(function, multiple_results=several))
    if several:
        ad.primitive_jvps[p] = functools.partial(*rules, p)
    elif rules:
        ad.defjvp(p, *rules)
    batching.primitive_batchers[p] = lambda args, axes, **params: _batched(p, args, axes, params)
    return p


def _batched(p, args, axes, params):
    size = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
    args = [batching.bdim_at_front(a, axis, size) for a, axis in zip(args, axes, strict=True)]
    return p.bind(*args, **params), [0] if p.multiple_results else 0


_fire = primitive(
    lambda v, level: jnp.where(v >= level, 1, 0).astype(v.dtype),
    lambda t, v, level: t / (1 + jnp.abs(v - level)) ** 2,
)
_heaviside = primitive(
    lambda v, slope: [(v >= 0).astype(v.dtype)],
    lambda p, primals, tangents: (p.bind(*primals), [primals[1] * tangents[0]]),
    several=True,
)
_smooth = primitive(
    lambda a, b: nn.softplus(a) * jnp.sin(b),
    lambda t, a, b: t * _sloped.bind(a),
    lambda t, a, b: -t,
)
_sloped = primitive(lambda a: lax.erf(a) / 2)


@jax.custom_vjp
def _wrapped(v):
    return _sloped.bind(v)


_wrapped.defvjp(lambda v: (_wrapped(v), v), lambda v, g: (jnp.clip(g * _sloped.bind(v), -1, 1),))

PRIMITIVES = {
    "with a parameter": after(lambda z: _fire.bind(z, level=0.3) + z / 4),
    "with its slope for an operand": after(
        lambda z: _heaviside.bind(z, lax.stop_gradient(nn.sigmoid(z)))[0]
    ),
    "with another in its rule": cell_of(lambda p, h, x: _smooth.bind(h @ p["r"], x) / 2),
    "in a custom_vjp": after(_wrapped),
    "with no product": cell_of(lambda p, h, x: h / 2 + x - _fire.bind(h, level=0.0)),
    "mapped": mapped(
        after(lambda z: jax.jit(functools.partial(_fire.bind, level=0.0))(z)), (0, 0, None)
    ),
}


# Sparse weights. Some entries are given twice, and the last is padding that lies out of range.

ENTRIES = 60
_PLACES = np.concatenate([RNG(3).integers(0, H, (ENTRIES - 3, 2)), [[1, 2], [1, 2], [H, H]]])
_PLACES = _PLACES[np.lexsort(_PLACES.T[::-1])].astype(np.int32)
_TO, _FROM = _PLACES.T
_STARTS = np.searchsorted(_TO, np.arange(H + 1)).astype(np.int32)
_NEIGHBOURS = RNG(4).integers(-H, H, (H, 5), np.int32)


def _bcoo(p):
    return sparse.BCOO((p["values"], _PLACES), shape=(H, H))


def _bcsr(p):
    return sparse.BCSR((p["values"], _FROM, _STARTS), shape=(H, H))


def _segments(p, h):
    return jax.ops.segment_sum(p["values"] * h[_FROM], _TO, H)


def reservoir(times, rows=(B,)):
    shapes = {"values": (ENTRIES,), "near": (H, 5)}
    return cell_of(lambda p, h, x: (h + jnp.tanh(3 * times(p, h) + x)) / 2, rows=rows, **shapes)


SPARSE = {
    "BCOO, one row": reservoir(lambda p, h: _bcoo(p) @ h, ()),
    "BCOO on the right": reservoir(lambda p, h: h @ _bcoo(p)),
    "BCOO, transposed": reservoir(lambda p, h: (_bcoo(p).T @ h.T).T),
    "BCOO, mapped": mapped(reservoir(lambda p, h: _bcoo(p) @ h, ()), (None, 0, 0)),
    "BCOO, an ensemble": mapped(reservoir(lambda p, h: _bcoo(p) @ h, ()), (0, 0, None)),
    "BCSR": reservoir(lambda p, h: (_bcsr(p) @ h.T).T),
    "COO": reservoir(lambda p, h: sparse.COO((p["values"], _TO, _FROM), shape=(H, H)).T @ h, ()),
    "CSR": reservoir(
        lambda p, h: (sparse.CSR((p["values"], _FROM, _STARTS), shape=(H, H)) @ h.T).T
    ),
    "segment_sum": reservoir(_segments, ()),
    "segment_sum, mapped": reservoir(lambda p, h: jax.vmap(_segments, (None, 0))(p, h)),
    "at and add": reservoir(lambda p, h: (h / 4).at[:, _TO].add(h[:, _FROM] * p["values"])),
    "neighbours": reservoir(lambda p, h: (h[:, _NEIGHBOURS] * p["near"]).sum(-1)),
}

KINDS = {
    "choices": CHOICES,
    "layers": LAYERS,
    "groups": GROUPS,
    "primitives": PRIMITIVES,
    "sparse": SPARSE,
}
