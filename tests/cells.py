"""The cells that the kernels are tested with, and their problems as the planner takes them."""

import functools

import jax
import jax.numpy as jnp
from jax.lax import logistic as sigmoid
from jax.lax import tanh

from jaxrnn._dense import program
from jaxrnn._dense.cell import Cell, Input, Kind, Product, Silent, TypedCell, accumulator
from jaxrnn._layers import cells as named
from jaxrnn._step.maths import largest_of_few, unit_max, unit_sum
from jaxrnn._step.step import Step, port
from jaxrnn._step.tracing import traced


def trace(function, **inputs):
    """The step of a function that takes a list of arrays for each port, and gives a dict."""
    return Step(inputs, traced(lambda given: function(**given), inputs))


def traced_cell(function, products, states, inputs=(), acc="float32", operand=None):
    """The cell of `function(products, gates, states, inputs)`, with inputs of these types.

    The function gives its states, its outputs, and perhaps its later operands and its sums.
    `products` may be a number of gates. `operand(states, inputs)` gives the first operand.
    """
    products = (Product(products),) if isinstance(products, int) else products

    def step(products, gates, states, inputs):
        new, outputs, later, sums = [*function(products, gates, states, inputs), [], []][:4]
        first = [operand(states, inputs) if operand else states[0]] * bool(gates)
        return {"states": new, "outputs": outputs, "operands": [*first, *later], "sums": sums}

    gates = [acc] * sum(product.gates for product in products)
    inputs = [acc if jnp.issubdtype(t, jnp.floating) else t for t in inputs]
    types = {"products": gates, "gates": gates, "states": [acc] * states, "inputs": inputs}
    ports = {name: list(map(port, some)) for name, some in types.items()}
    return Cell(function.__name__.strip("_"), trace(step, **ports), products)


def typed_cell(function, products, states, real, vectors=0, inputs=(), outputs=1):
    """As `traced_cell`, for a time loop. The function's first inputs are the vectors."""
    real, acc = jnp.dtype(real), accumulator(real)
    cell = traced_cell(function, products, states, [acc] * vectors + [i.dtype for i in inputs], acc)
    own = cell.step.inputs["inputs"]
    ports = {**cell.step.inputs, "vectors": own[:vectors], "inputs": own[vectors:]}
    types = {"real": real, "inputs": inputs, "outputs": (real, acc)[:outputs]}
    return TypedCell(cell.name, Step(ports, cell.step.outputs), cell.products, **types)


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


def _deep(products, gates, states, inputs):
    """Four products in turn, with 13 gates in all. The third has no x·W, and is 11 units wide."""
    z = [p if k == 8 else p + x for k, (p, x) in enumerate(zip(products, gates, strict=True))]
    first = sigmoid(z[0]) * tanh(z[1] + sigmoid(z[2]) * z[3])
    second = sigmoid(z[4] + z[5]) * tanh(z[6] - z[7])
    third = tanh(z[8] * (1 + largest_of_few(jnp.abs(z[8]))))
    h = sigmoid(z[9]) * states[0] + sigmoid(z[10]) * tanh(z[11] + sigmoid(z[12]) + first)
    return [h], [h], [first, second, third]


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
_DEEP = Product(4), Product(4), Product(1, width=11), Product(4, depth=11)
_FLAG = Input(Kind.ROW, jnp.dtype(bool))


def _linear(products, gates, states, inputs):
    """Like ReLU it works alike at any scale, and it has enough gates for the bulk shapes."""
    a, b, c = (p + x for p, x in zip(products, gates, strict=True))
    v = 0.5 * states[1] + a
    u = 0.25 * (states[0] + v) + 0.5 * (b - jax.nn.relu(c))
    return [u, v], [u]


_NAMED = {  # with their numbers of vectors
    "lstm": (named.LSTMCell(), 4),
    "peephole": (named.LSTMCell(3.0), 7),
    "low_clip": (named.LSTMCell(0.6), 7),  # low enough for a few steps to reach it
    "gru": (named.GRUCell(), 4),
    "tanh": (named.RNN["tanh"], 1),
    "relu": (named.RNN["relu"], 1),
    "early_gru": (named.GRUCell(reset_after=False), 3),
}


def general(name, real):
    """The arguments of `typed_cell`, but for `real`."""
    every_kind = (Input(Kind.SEQUENCE, real), _FLAG, Input(Kind.HELD, accumulator(real)))
    return {
        "adaptive": (_adaptive, 3, 3, 1, every_kind, 2),
        "minimal": (_minimal, 2, 1, 1),
        "six_gates": (_six_gates, 6, 2),
        "divided": (_divided, 1, 1, 1),
        "normed": (_normed, 3, 2, 1),
        "bottleneck": (_bottleneck, _NARROW, 1),
        "deep": (_deep, _DEEP, 1),
        "filter": (_filter, (), 2, 1, every_kind),
        "balanced": (_balanced, (), 1, 0, every_kind[:1]),
    }[name]


@functools.cache
def cell_of(name, dtype, resets=True):
    """Only the named cells and "linear" have `resets`."""
    real = jnp.dtype(dtype)
    if name == "projected":
        return named.with_projection(cell_of("lstm", dtype, False), 11)
    if name in _NAMED or name == "linear":
        kind, vectors = _NAMED.get(name, (None, 0))
        cell = kind.cell(real, vectors) if kind else typed_cell(_linear, 3, 2, real)
        return named.with_resets(cell) if resets else cell
    function, products, states, *rest = general(name, real)
    return typed_cell(function, products, states, real, *rest)


NAMED = ("lstm", "peephole", "gru", "tanh", "relu", "early_gru")
GENERAL = (
    "adaptive",
    "minimal",
    "six_gates",
    "divided",
    "normed",
    "bottleneck",
    "deep",
    "projected",
    "filter",
    "balanced",
)


def program_of(name, dtype, *, backward=False, inference=False, resets=True):
    cell = cell_of(name, dtype, resets)
    if backward:
        return program.backward(cell, cell.floats, Silent())
    return program.forward(cell, None if inference else cell.floats)


def problem_of(
    cell="lstm", dtype="bfloat16", *, backward=False, inference=False, resets=True, **sizes
):
    words = program_of(cell, dtype, backward=backward, inference=inference, resets=resets)
    defaults = {"exact": False, "groups": 1, "batch": 32, "steps": 200}
    return {"program": words, "dtype": dtype, "inference": inference, **defaults, **sizes}
