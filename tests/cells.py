"""The cells that the kernels are tested with, and their problems as the planner takes them."""

import functools

import jax
import jax.numpy as jnp

from jaxrnn._cells import named, program
from jaxrnn._cells.cell import Cell, Form, Input, Kind
from jaxrnn._cells.maths import sigmoid, tanh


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
    }[name]
    return Form(cell, real, states, vectors, inputs, (real, acc)[:outputs])


NAMED = ("lstm", "peephole", "gru", "tanh", "relu")
GENERAL = ("adaptive", "minimal", "six_gates")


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
