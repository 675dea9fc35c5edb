"""Programs written against format version 2. `write_fixtures.py` keeps what that release gave.

Version 2 adds a `Layer`'s name and activations, and programs serialised by `jax.export`. Only
public names belong here, and nothing here changes without writing the fixtures again.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax, nn
from released import programs
from released.programs import INPUTS, KEY, LENGTHS, RESETS, B, H, T, X, filled, numbers

import jaxrnn

FIXTURES = Path(__file__).parent / "version_2"
RECURRENCE = ("jaxrnn_backward", "jaxrnn_forward")
EXPANSION = ("jaxrnn_expand", "jaxrnn_sum_copies")


def soft_gate(x):
    return 0.5 + nn.soft_sign(x) / 2


# name: the function, and the activations of a `Layer` that a user makes. Version 2 could pickle
# only plain functions, which most of those in `jax.nn` are not.
OWN_LAYERS = {
    "encoder": ("lstm", {"activation": (lax.sin, lax.tanh), "gate_activation": soft_gate}),
    "décodeur": ("gru", {"activation": nn.gelu}),
}
# The converters make these. Each holds a kind of option that only a converter can give.
CONVERTED_LAYERS = ("onnx_directions", "keras_mul", "keras_ave")


def weights(function, **options):
    init = functools.partial(getattr(jaxrnn, f"init_{function}"), KEY, INPUTS, H, **options)
    return filled(jax.eval_shape(init))


def own_layer(name):
    function, activations = OWN_LAYERS[name]
    options = {"name": name, "precision": "highest", **activations}
    return jaxrnn.Layer(getattr(jaxrnn, function), weights(function), **options)


def run_layer(layer, x):
    """The results and gradients of a pickled `Layer`, on the kernels."""
    options = {"lengths": LENGTHS, "precision": "highest", "implementation": "native"}
    return programs.with_gradients(lambda layer, x: layer(x, **options), layer, x)


def run_activations(activations):
    return jax.jit(lambda x: {name: f(x) for name, f in activations.items()})(4 * numbers(16))


def with_gradients(function):
    """`function`'s results and the gradients of a sum of them, for sizes that may be symbolic."""

    def loss(*arguments):
        results = function(*arguments)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)), results

    return lambda *arguments: jax.grad(lambda a: loss(*a), has_aux=True)(arguments)


def named_layers(encoder, converted, params, state, x):
    y, _ = encoder(x, lengths=LENGTHS, resets=RESETS)
    return y, converted(x), jaxrnn.lstm(params, x, state, cell_clip=0.4)


def any_size(params, x):
    return jaxrnn.gru(params, x)


def every_operation(v):
    """A function of `v`, within ±1, that uses each library function of the program format."""
    u = v / 2
    smooth = [
        *(f(u) for f in (jnp.log1p, jnp.expm1, jnp.exp2, jnp.exp, jnp.sin, jnp.cos, jnp.tan)),
        *(f(u) for f in (jnp.arcsin, jnp.arccos, jnp.arctan, jnp.sinh, jnp.cosh, jnp.arcsinh)),
        *(f(u) for f in (jnp.arctanh, lax.erf, lax.erfc, nn.sigmoid, jnp.abs)),
        *(f(2 + u) for f in (jnp.log, jnp.cbrt, jnp.sqrt, jnp.arccosh)),
        *(f(2 + u, v) for f in (jnp.power, jnp.arctan2, jnp.copysign)),
        jnp.fmod(4 + u, 3),
        jnp.minimum(u, 0.1),
        jnp.maximum(-u, 0.2),
        jnp.where((v < 0.3) & ~(v <= -0.2) | (v == 2), u, v),
    ]
    steps = [f(3 * v) for f in (jnp.floor, jnp.ceil, jnp.rint, lax.round)]
    # Unequal factors, so that two operations cannot change places unseen.
    return sum(term * (-1) ** i / (4 + i) for i, term in enumerate(smooth + steps))


def own_loop(first, second, gain, h, xs):
    """Two states, two products in turn, a sum and a maximum over the units, and resets."""

    def step(carry, inputs):
        (h, c), (x, reset) = carry, inputs
        a, b = jnp.split(jnp.where(reset[:, None], 0, h) @ first + x, 2, axis=-1)
        v = jnp.tanh(gain * nn.standardize(a, epsilon=0.1))
        c = nn.sigmoid(b) * c + every_operation(v)
        h = jnp.tanh(c @ second) + nn.softmax(c) - c.max(-1, keepdims=True) / 4
        return (h, c), h

    return jaxrnn.scan(step, (h, -h), (xs, RESETS.T), implementation="native")


def expansion(x):
    options = {"offsets": [0, 2, 2, 5], "total_rows": 9, "axis": 1, "fill_value": -2}
    return jaxrnn.sequence_expand(x, [2, 1, 1], implementation="native", **options)


@dataclasses.dataclass(frozen=True)
class Export:
    """A function that is exported together with its gradient."""

    function: Callable
    arguments: Callable  # from the pickled layers, by name
    calls: tuple[str, ...] = RECURRENCE  # its custom calls, sorted
    last_shape: str | None = None  # the symbolic shape of the last argument


def _layer_arguments(layers):
    params = weights("lstm", bidirectional=True, peephole=True)
    state = jaxrnn.LSTMState(numbers(2, B, H), numbers(2, B, H, seed=1))
    options = {"activation": nn.relu, "gate_activation": nn.hard_sigmoid, "dtype": jnp.float32}
    options["precision"] = lax.Precision.HIGHEST
    encoder = jaxrnn.Layer(jaxrnn.gru, weights("gru"), name="encoder", **options)
    return encoder, layers["onnx_directions"], params, state, X


def _loop_arguments(_):
    shapes = (8, 16), (8, 8), (8,), (B, 8), (T, B, 16)
    return tuple(numbers(*shape, seed=seed) for seed, shape in enumerate(shapes))


EXPORTS = {
    "named_layers": Export(named_layers, _layer_arguments),
    "any_size": Export(any_size, lambda _: (weights("gru"), X), last_shape=f"b, t, {INPUTS}"),
    "own_loop": Export(own_loop, _loop_arguments),
    "expansion": Export(expansion, lambda _: (X,), EXPANSION),
}


def calls_of(name, layers):
    """The arguments of each call of an exported program: symbolic sizes take two values."""
    export = EXPORTS[name]
    arguments = export.arguments(layers)
    if export.last_shape is None:
        return [arguments]
    return [arguments, (*arguments[:-1], numbers(1, 9, INPUTS))]
