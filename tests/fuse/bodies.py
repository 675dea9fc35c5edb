"""Random loops: their operations, carries, inputs, products, layouts, rules and wrappers."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

nn = jax.nn


@jax.custom_vjp
def surrogate(x):
    return jnp.tanh(x)


surrogate.defvjp(lambda x: (surrogate(x), x), lambda x, g: (g / (1 + jnp.abs(x)) ** 2,))


@jax.custom_jvp
def leaning(x, y):
    return jnp.sin(x + y)


leaning.defjvp(lambda p, t: (leaning(*p), t[0] * jnp.cos(p[0]) - t[1] / 2))


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.2, 0.2),))

UNARY = [
    *(jnp.tanh, nn.sigmoid, nn.relu, nn.gelu, nn.silu, nn.softplus, nn.hard_tanh, nn.elu, jnp.sin),
    *(jnp.abs, jnp.arctan, nn.soft_sign, surrogate, jax.jit(jnp.cos), jnp.negative),
    lambda x: jnp.exp(-x * x),
    lambda x: jnp.sqrt(1 + x**2) - 1,
    lambda x: x / 2 + lax.stop_gradient(x) / 2,
    lambda x: (x > 0.1).astype(x.dtype) / 2 + x,
]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.logaddexp, leaning),
    lambda a, b: nn.sigmoid(a) * b,
    lambda a, b: a / (1 + b * b),
    lambda a, b: jnp.where(a > b, a, b / 2),
]
PRODUCTS = (
    "whole",
    "each",
    "sliced",
    "joined",
    "transposed",
    "einsum",
    "interleaved",
    "apart",
    "none",
    "heads",
)
LAYOUTS = ("rows", "columns", "vmap", "two axes", "one row", "own weights")
MAPPED = ("vmap", "own weights")
WRAPPERS = (
    "none",
    "jit",
    "jit of the body",
    "checkpoint",
    "checkpoint of the body",
    "cond",
    "scan",
)
EXTRAS = ("counter", "key", "loss", "copy", "trace", "filter")
# What takes a value across its row's units. Each is given the weights and the states too.
MIXERS = {
    "layer norm": lambda v, w, hs: nn.standardize(v, epsilon=0.1),
    "rms norm": lambda v, w, hs: v * lax.rsqrt((hs[-1] ** 2).mean(-1, keepdims=True) + 0.1),
    "softmax": lambda v, w, hs: nn.softmax(v),
    "extremes": lambda v, w, hs: v - v.max(-1, keepdims=True) + hs[0].min(-1, keepdims=True) / 2,
    "norm of a join": lambda v, w, hs: (
        v / jnp.linalg.norm(jnp.stack([v + 2, *hs], -2), axis=(-2, -1))[..., None]
    ),
    "second product": lambda v, w, hs: jnp.tanh(v @ w["r"][:, 0]) + v / 2,
    "low rank": lambda v, w, hs: v @ w["down"] @ w["down"].T,
    "mlp": lambda v, w, hs: nn.standardize(nn.gelu(v @ w["up"]), epsilon=0.1) @ w["up"].T / 4,
    "projection on a vector": lambda v, w, hs: v * nn.sigmoid(v @ w["unit"])[..., None],
}
# What puts a loop out of reach. It must still be right.
OBSTACLES = {"flip": lambda v: v[..., ::-1], "cumulative sum": lambda v: jnp.cumsum(v, -1)}


@dataclasses.dataclass
class Body:
    function: Callable
    arguments: tuple
    in_scope: bool
    description: str


def _products(way, w, operand, x, masks):
    """Each gate's x·W + operand·R, for units on the last axis."""
    r, u = w["r"], w["u"]  # [H, G, H] and [I, G, H]
    gates = r.shape[1]

    def flat(matrix):
        return matrix.reshape(len(matrix), -1)

    if way == "whole":
        return jnp.split(x @ flat(u) + operand @ flat(r), gates, -1)
    if way == "each":
        return [x @ u[:, k] + operand @ r[:, k] for k in range(gates)]
    if way == "sliced":
        z, size = operand @ flat(r), len(r)
        return [z[..., k * size : (k + 1) * size] + x @ u[:, -1 - k] for k in range(gates)]
    if way == "joined":
        both = jnp.concatenate([x, operand], -1)
        return jnp.split(both @ flat(jnp.concatenate([u, r])), gates, -1)
    if way == "transposed":
        z = jnp.moveaxis(jnp.tensordot(flat(r).T, operand, ((1,), (operand.ndim - 1,))), 0, -1)
        return jnp.split(z + x @ flat(u), gates, -1)
    if way == "einsum":
        return list(jnp.einsum("...h,hgk->g...k", operand, r) + jnp.einsum("...i,igk->g...k", x, u))
    if way == "interleaved":
        z = (operand @ flat(r) + x @ flat(u)).reshape(*operand.shape, gates)
        return [z[..., k] for k in range(gates)]
    if way == "none":
        return [x @ u[:, k] + operand * r[0, k] for k in range(gates)]
    if way == "heads":
        heads = operand.reshape(*operand.shape[:-1], 2, -1)
        blocks = r.reshape(2, len(r) // 2, gates, 2, -1)[:, :, :, 0]
        z = jnp.einsum("...nh,nhgk->g...nk", heads, blocks)
        return [x @ u[:, k] + z[k].reshape(operand.shape) for k in range(gates)]
    return [x @ u[:, k] + (operand * masks[k % 2]) @ r[:, k] for k in range(gates)]


def draw_body(seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        return list(options)[rng.integers(len(options))]

    def some(options, chance):
        return [option for option in options if rng.random() < chance]

    def uniform(*shape, scale=1.0):
        return scale * rng.uniform(-1, 1, shape)

    steps, hidden, width = pick([2, 3, 5]), pick([2, 4, 7]), pick([1, 3, 4])
    gates, states = pick([1, 2, 3, 4]), pick([1, 1, 2, 3])
    way, layout, wrapper = pick(PRODUCTS), pick(LAYOUTS), pick(WRAPPERS)
    mixers = [] if way == "heads" else [pick(MIXERS) for _ in range(pick([0, 0, 1, 1, 2]))]
    hidden = pick([6, 8]) if mixers or way == "heads" else hidden
    rows = {"two axes": (2, pick([2, 3])), "one row": ()}.get(layout, (pick([1, 3, hidden]),))
    extras, reverse = some(EXTRAS, 0.25), pick([False, True])
    kinds = some(("unit", "row", "held", "sequence", "step", "scalar", "reset", "zoneout"), 0.35)
    obstacle = pick(OBSTACLES) if rng.random() < 0.12 else None
    before = pick([None, None, *UNARY[:4], surrogate])
    # Each state takes a random expression, in which each gate and each input occurs.
    plan = [(pick(UNARY), pick(BINARY), rng.integers(1000), pick([False, True])) for _ in range(40)]
    # A clipped gradient may leave the loop, and so may a `cond` that `vmap` turns into selects.
    clip = pick(["old", "new", "input", "bias", "operand"]) if rng.random() < 0.2 else None
    skips = rng.random() < 0.15 and not {"key", "loss", "counter"} & set(extras) and not clip
    shown = rng.integers(1000, size=pick([0, 1, 2]))

    def cell(w, carry, xs):
        hs, more = carry["states"], dict(carry["more"])
        x, given = clipped(xs["x"]) if clip == "input" else xs["x"], []
        hs = list(map(clipped, hs)) if clip == "old" else hs
        if "filter" in extras:
            x = more["filter"] = more["filter"] / 2 + x
        if "counter" in extras:
            given.append(jnp.cos(more["counter"].astype(x.dtype)))
            more["counter"] += 1
        if "key" in extras:
            more["key"], key = jax.random.split(more["key"])
            given.append(jax.random.normal(key, hs[0].shape, x.dtype))
        if "reset" in kinds:
            hs = [jnp.where(xs["done"][..., None], w["unit"], h) for h in hs]
        inputs = {
            "unit": nn.sigmoid(w["unit"]),
            "row": xs["row"][..., None],
            "held": carry["held"],
            "sequence": xs["sequence"],
            "step": xs["row"].ravel()[0],
            "scalar": w["scalar"],
        }
        given += [value for kind, value in inputs.items() if kind in kinds]
        operand = before(hs[0]) if before else hs[0]
        operand = clipped(operand) if clip == "operand" else operand
        operand = MIXERS[mixers[1]](operand, w, hs) if mixers[1:] else operand
        z = _products(way, w, operand, x, (carry["held"], w["unit"]))
        values, choices = [*hs, *z], iter(plan)
        total = z[0] + (clipped(w["unit"]) if clip == "bias" else w["unit"])
        for other in [*z[1:], *given, *hs[1:]]:
            unary, binary, _, swap = next(choices)
            pair = unary(total), jnp.broadcast_to(other, total.shape)
            values.append(total := binary(*pair[:: -1 if swap else 1]))
        if mixers:
            total = MIXERS[mixers[0]](total, w, hs)
        if obstacle:
            total = OBSTACLES[obstacle](total)
        new = []
        for _ in hs:
            unary, binary, index, _ = next(choices)
            new.append(jnp.tanh(total / 2 + binary(unary(values[index % len(values)]), total) / 3))
        new = list(map(clipped, new)) if clip == "new" else new
        if "zoneout" in kinds:
            new = [jnp.where(xs["sequence"] > 0.5, h, n) for h, n in zip(hs, new, strict=True)]
        ys = [new[0], *([*values, *new][i % (len(values) + len(new))] for i in shown)]
        if "loss" in extras:
            more["loss"] += nn.logsumexp(new[-1] @ w["u"][:, 0].T)
        if "copy" in extras:
            ys.append(more["copy"])
            more["copy"] = new[-1]
        if "trace" in extras:
            more["trace"] = jnp.maximum(0.9 * more["trace"], new[0])
        return {**carry, "states": new, "more": more}, ys

    def in_columns(w, carry, xs):
        def turned(carry):
            return {**carry, "states": [h.T for h in carry["states"]]}

        carry, ys = cell(w, turned(carry), xs)
        return turned(carry), [y.T for y in ys]

    def skipping(step, carry, xs):
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, carry, xs)[1])
        return lax.cond(xs["row"].ravel()[0] > -0.4, step, lambda c, _: (c, zeros), carry, xs)

    def loop(w, carry, xs):
        step = functools.partial(in_columns if layout == "columns" else cell, w)
        step = functools.partial(skipping, step) if skips else step
        step = {"jit of the body": jax.jit, "checkpoint of the body": jax.checkpoint}.get(
            wrapper, lambda f: f
        )(step)
        zero = jnp.zeros_like(carry["held"])
        starts = {"counter": jnp.int32(1), "key": jax.random.key(seed), "loss": 0.0}
        starts |= {"copy": zero, "trace": carry["held"], "filter": xs["x"][0]}
        carry = {**carry, "more": {name: starts[name] for name in extras}}
        carry, ys = lax.scan(step, carry, xs, reverse=reverse)
        carry["more"].pop("key", None)
        return carry, ys

    def function(w, carry, xs):
        run = loop
        if layout in MAPPED:
            run = jax.vmap(loop, (0 if layout == "own weights" else None, 0, 1))
        if wrapper == "cond":
            other = functools.partial(
                jax.tree.map, jnp.zeros_like, jax.eval_shape(run, w, carry, xs)
            )
            return lax.cond(xs["row"].sum() < 100, lambda: run(w, carry, xs), other)
        if wrapper == "scan":
            return lax.map(lambda s: run({**w, "r": s * w["r"]}, carry, xs), jnp.array([1.0, -1.0]))
        return {"jit": jax.jit, "checkpoint": jax.checkpoint}.get(wrapper, lambda f: f)(run)(
            w, carry, xs
        )

    own = rows if layout == "own weights" else ()
    w = {
        "r": uniform(*own, hidden, gates, hidden, scale=hidden**-0.5),
        "u": uniform(*own, width, gates, hidden),
        "unit": uniform(*own, hidden),
        "scalar": uniform(*own),
        "down": uniform(*own, hidden, 5, scale=0.5),
        "up": uniform(*own, hidden, 11, scale=0.5),
    }
    shape = (hidden, *rows) if layout == "columns" else (*rows, hidden)
    carry = {"states": [uniform(*shape) for _ in range(states)], "held": uniform(*rows, hidden)}
    xs = {
        "x": uniform(steps, *rows, width),
        "row": uniform(steps, *rows),
        "done": rng.random((steps, *rows)) < 0.3,
        "sequence": uniform(steps, *rows, hidden),
    }
    facts = (steps, rows, hidden, gates, states, way, layout, wrapper, extras, kinds, obstacle)
    doubtful = (
        clip == "old" or (clip and (way == "apart" or mixers)) or (skips and layout in MAPPED)
    )
    return Body(
        function, (w, carry, xs), not (obstacle or doubtful), repr((*facts, mixers, clip, skips))
    )
