"""The cells that the kernels are tested with, and their problems as the planner takes them."""

import functools

import jax
import jax.numpy as jnp

from jaxrnn._cells import named, program
from jaxrnn._cells.cell import Cell, Form, Input, Kind, Product
from jaxrnn._step.maths import sigmoid, tanh, unit_max, unit_sum


def _adaptive(products, gates, states, inputs):
    """Three states, two outputs, an input of every kind, and no bound on the operand."""
    (u, v, w), (gain, drive, done, locked) = states, inputs
    a, b, c = (p + x for p, x in zip(products, gates, strict=True))
    v = sigmoid(a) * jnp.where(done, 0, v) + 0.5 * b
    w = 0.5 * w + tanh(c + drive)
    u = 0.25 * u + 0.5 * gain * v + 0.1 * locked * w
    return [u, v, w], [u, jax.nn.softplus(w)]


def _minimal(products, gates, states, inputs):
    """Two gates, one of whose products is not just added to its x·W."""
    f = sigmoid(products[0] + gates[0] + inputs[0])
    h = (1 - f) * states[0] + f * tanh(gates[1] + f * products[1])
    return [h], [h]


def _six_gates(products, gates, states, inputs):
    i, f, g, o, m, n = (p + x for p, x in zip(products, gates, strict=True))
    c = sigmoid(f) * sigmoid(m) * states[1] + sigmoid(i) * tanh(g + sigmoid(n))
    h = sigmoid(o) * tanh(c)
    return [h, c], [h]


def _normed(products, gates, states, inputs):
    """Two reductions in turn over the gates, then five at once, one of them a maximum."""
    (h, c), (gain,), count = states, inputs, unit_sum(jnp.ones_like(states[0]))
    mean = unit_sum(*products) / (3 * count)
    spread = unit_sum(*((p - mean) ** 2 for p in products))
    scale = jax.lax.rsqrt(spread / (3 * count) + 0.5)
    f, g, o = (gain * scale * (p - mean) + x for p, x in zip(products, gates, strict=True))
    c = sigmoid(f) * c + tanh(g)
    shift = sum(unit_sum(tanh(x)) for x in (c, f, g, h)) / count
    h = sigmoid(o) * tanh(c + 0.25 * shift - 0.25 * jax.lax.stop_gradient(unit_max(c)))
    return [h, c], [h], [], [spread]


def _bottleneck(products, gates, states, inputs):
    """Three products in turn, which pass through 5 and then 11 units, with a sum between."""
    a, b, c, d = (p + x for p, x in zip(products, gates, strict=True))
    energy = unit_sum(c * c)
    h = sigmoid(d) * states[0] + tanh(d) / jnp.sqrt(1 + 1 / (1 + energy))
    return [h], [h], [tanh(a) * sigmoid(b), tanh(c)], [energy]


def _filter(products, gates, states, inputs):
    """No product. It rounds only an input, so that a kernel and float64 break every tie alike."""
    (u, v), (rate, x, done, locked) = states, inputs
    v = jnp.where(done, locked, v) + sigmoid(rate) * (tanh(x) - v)
    rounded = jax.lax.stop_gradient(jax.lax.reduce_precision(x, exponent_bits=11, mantissa_bits=2))
    return [0.5 * u + v * x + 0.5 * rounded, v], [u]


def _balanced(products, gates, states, inputs):
    """No product, but a sum."""
    v = 0.5 * states[0] + inputs[0]
    v = v * jax.lax.rsqrt(1 + unit_sum(v * v) / unit_sum(jnp.ones_like(v)))
    return [v], [v]


def _divided(products, gates, states, inputs):
    """It is NaN in a unit that has only zeros, as those past H do."""
    (v,) = inputs
    h = tanh((products[0] + gates[0]) * jax.lax.stop_gradient(v / jnp.abs(v)) + v)
    return [h], [h]


_NARROW = Product(2, width=5), Product(1, depth=5, width=11), Product(1, depth=11)
_FLAG = Input(Kind.ROW, jnp.dtype(bool))


def _named(cell, vectors, resets):
    if resets:
        return named.with_resets(cell.cell), cell.states, vectors, (_FLAG,), 1
    return cell.cell, cell.states, vectors, (), 1


@functools.cache
def form_of(name, dtype, resets=True):
    real = jnp.dtype(dtype)
    acc = jnp.promote_types(real, "float32")
    every_kind = (Input(Kind.SEQUENCE, real), _FLAG, Input(Kind.HELD, acc))
    cell, states, vectors, inputs, outputs = {
        "lstm": _named(named.lstm(), 4, resets),
        "peephole": _named(named.lstm(3.0), 7, resets),
        "gru": _named(named.GRU, 4, resets),
        "tanh": _named(named.RNN["tanh"], 1, resets),
        "relu": _named(named.RNN["relu"], 1, resets),
        "adaptive": (Cell("adaptive", 3, _adaptive), 3, 1, every_kind, 2),
        "minimal": (Cell("minimal", 2, _minimal), 1, 1, (), 1),
        "six_gates": (Cell("six_gates", 6, _six_gates), 2, 0, (), 1),
        "divided": (Cell("divided", 1, _divided), 1, 1, (), 1),
        "early_gru": _named(named.gru(reset_after=False), 3, resets),
        "normed": (Cell("normed", 3, _normed, sums=1), 2, 1, (), 1),
        "bottleneck": (Cell("bottleneck", 4, _bottleneck, shapes=_NARROW, sums=1), 1, 0, (), 1),
        "projected": (named.with_projection(named.lstm().cell, 11), 2, 4, (), 1),
        "filter": (Cell("filter", 0, _filter, shapes=()), 2, 1, every_kind, 1),
        "balanced": (Cell("balanced", 0, _balanced, shapes=()), 1, 0, every_kind[:1], 1),
    }[name]
    return Form(cell, real, states, vectors, inputs, (real, acc)[:outputs])


NAMED = ("lstm", "peephole", "gru", "tanh", "relu", "early_gru")
GENERAL = (
    "adaptive",
    "minimal",
    "six_gates",
    "divided",
    "normed",
    "bottleneck",
    "projected",
    "filter",
    "balanced",
)


def program_of(name, dtype, *, backward=False, inference=False, resets=True):
    form = form_of(name, dtype, resets)
    moving = None if inference else tuple(i.dtype != bool for i in form.inputs)
    build = program.backward if backward else program.forward
    return build(form, moving, (True,) * len(form.outputs))


def problem_of(
    cell="lstm", dtype="bfloat16", *, backward=False, inference=False, resets=True, **sizes
):
    words = program_of(cell, dtype, backward=backward, inference=inference, resets=resets)
    defaults = {"exact": False, "groups": 1, "batch": 32, "steps": 200}
    return {"program": words, "dtype": dtype, "inference": inference, **defaults, **sizes}
