"""The ordinary parts of a cell: pointwise functions, ways to write a product, and norms."""

import jax
import jax.numpy as jnp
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
# Mixers that `fuse` reads only after a rewrite of its own.
REWRITTEN_MIXERS = {
    "any": lambda v, w, hs: v / (1 + (v > 0.5).any(-1, keepdims=True)),
    "norm of halves": lambda v, w, hs: nn.standardize(
        v.reshape(*v.shape[:-1], 2 - v.shape[-1] % 2, -1), epsilon=0.1
    ).reshape(v.shape),
    "embedding of a choice": lambda v, w, hs: v / 2 + w["up"].T[(v @ w["up"]).argmax(-1)],
    "neighbours": lambda v, w, hs: (v[..., _neighbours(v.shape[-1])] * w["down"]).sum(-1),
}
MADE_DENSE = ("embedding of a choice", "neighbours")


def _neighbours(units):
    return jnp.arange(5 * units).reshape(units, 5) * 3 % units


JOINED = ("joined", "joined for each gate")
PRODUCTS = (
    *("whole", "each", "sliced", "transposed", "einsum", "interleaved", "apart", "none", "heads"),
    *JOINED,
)


def gate_sums(way, r, u, operand, x, masks, at):
    """Each gate's x·u + operand·r, for r of [H, G, H], u of [I, G, H] and units on the last axis.

    `at(site, value)` applies the twists of the sites "product" and "concatenation".
    """
    size, gates, _ = r.shape

    def flat(matrix):
        return matrix.reshape(len(matrix), -1)

    def plus_inputs(products):
        return [x @ u[:, k] + product for k, product in enumerate(products)]

    if way == "whole":
        return jnp.split(x @ flat(u) + at("product", operand @ flat(r)), gates, -1)
    if way == "each":
        return plus_inputs(at("product", operand @ r[:, k]) for k in range(gates))
    if way == "sliced":
        z = at("product", operand @ flat(r))
        return plus_inputs(z[..., k * size : (k + 1) * size] for k in reversed(range(gates)))
    if way in JOINED:
        both, weights = at("concatenation", jnp.concatenate([x, operand], -1)), jnp.vstack([u, r])
        if way == "joined":
            return jnp.split(at("product", both @ flat(weights)), gates, -1)
        return [at("product", both @ weights[:, k]) for k in range(gates)]
    if way == "transposed":
        z = at("product", jnp.tensordot(flat(r).T, operand, ((1,), (operand.ndim - 1,))))
        return jnp.split(jnp.moveaxis(z, 0, -1) + x @ flat(u), gates, -1)
    if way == "einsum":
        z = at("product", jnp.einsum("...h,hgk->g...k", operand, r))
        return list(z + jnp.einsum("...i,igk->g...k", x, u))
    if way == "interleaved":
        z = at("product", operand @ flat(r) + x @ flat(u)).reshape(*operand.shape, gates)
        return [z[..., k] for k in range(gates)]
    if way == "none":
        return plus_inputs(at("product", operand * r[0, k]) for k in range(gates))
    if way == "heads":
        count = 2 - size % 2
        heads = operand.reshape(*operand.shape[:-1], count, -1)
        blocks = r.reshape(count, size // count, gates, count, -1)[:, :, :, 0]
        z = at("product", jnp.einsum("...nh,nhgk->g...nk", heads, blocks))
        return plus_inputs(z[k].reshape(operand.shape) for k in range(gates))
    return plus_inputs(at("product", (operand * masks[k % 2]) @ r[:, k]) for k in range(gates))
