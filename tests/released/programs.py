"""Programs written against format version 1. `write_fixtures.py` keeps what that release gave.

Only public names belong here, and nothing here changes without writing the fixtures again.
"""

import functools
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn import compat

FIXTURES = Path(__file__).parent / "version_1"
B, T, INPUTS, H = 3, 5, 2, 4


def numbers(*shape, seed=0):
    """Scattered from -0.7 to 0.7, by a rule that no library's upgrade can change."""
    counts = np.arange(math.prod(shape)) + 31 * seed
    return ((counts**2 * 37 + counts * 11) % 101 / 72 - 0.7).astype("f4").reshape(shape)


def filled(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([numbers(*a.shape, seed=i) for i, a in enumerate(leaves, 1)])


X = numbers(B, T, INPUTS)
LENGTHS = np.array([5, 0, 3])
RESETS = np.arange(B * T).reshape(B, T) % 4 == 3
KEY = np.array([0, 7], np.uint32)

BOTH, SUM = {"bidirectional": True}, {"merge": "sum"}
# name: the function, the options of its `init_*`, and its own
LAYERS = {
    "lstm": ("lstm", {**BOTH, "proj_size": 3, "peephole": True}, {"cell_clip": 0.4}),
    "plain_lstm": ("lstm", {"bias": False}, {"reverse": True, "time_major": True}),
    "gru": ("gru", BOTH | SUM, SUM),
    "onnx_gru": ("gru", {}, {"reset_after": False, "implementation": "xla"}),
    "rnn": ("rnn", {}, {"activation": "relu", "dtype": jnp.float32}),
}


def make_layer(name):
    function, sizes, options = LAYERS[name]
    init = functools.partial(getattr(jaxrnn, f"init_{function}"), KEY, INPUTS, H, 2, **sizes)
    params = filled(jax.eval_shape(init))
    state = filled(jax.eval_shape(lambda: jaxrnn.zero_state(params, B)))
    options = {"dropout": 0.25, "precision": "highest", **options}
    return jaxrnn.Layer(getattr(jaxrnn, function), params, state=state, **options)


def with_gradients(function, *arguments):
    def both(*arguments):
        results, pull = jax.vjp(function, *arguments)
        return results, pull(filled(results))

    return jax.jit(both)(*arguments)


def run_layer(name, layer):
    swap = int(LAYERS[name][2].get("time_major", False))
    options = {"lengths": LENGTHS, "resets": RESETS.swapaxes(0, swap), "key": KEY}
    return with_gradients(lambda layer, x: layer(x, **options), layer, X.swapaxes(0, swap))


def initial_weights():
    return jax.jit(lambda key: jaxrnn.init_gru(key, INPUTS, H, 2, bias=False))(KEY)


def sequences():
    def run(x):
        offsets, repeats = [0, 2, 2, 5], [2, 1, 1]
        out = jaxrnn.sequence_expand(
            x, repeats, offsets=offsets, total_rows=9, axis=1, fill_value=-2
        )
        ends = jaxrnn.expanded_offsets(offsets, repeats, total_sequences=5)
        padded, lengths = jaxrnn.sequence_pad(out[0], ends, steps=4, fill_value=3)
        packed, starts = jaxrnn.sequence_unpad(padded, lengths, total_rows=8, fill_value=4)
        paddle, _ = compat.sequence_expand(x[0], [offsets], [[0, 1, 3, 3]], ref_level=0)
        counts = [a.astype("f4") for a in (ends, lengths, starts)]
        return out, padded, packed, counts, paddle, compat.sequence_expand_as(x, [[0, 2, 2, 3]])

    return with_gradients(run, X)


def flat_lstm():
    def run(x, h, c, weights):
        return compat.lstm(x, h, c, weights, LENGTHS, INPUTS, H, 1, 0.0, True, "highest")

    weights = numbers(compat.get_num_params_in_lstm(INPUTS, H, 1, True))
    return with_gradients(run, X, numbers(2, B, H), numbers(2, B, H, seed=1), weights)


OTHERS = {program.__name__: program for program in (initial_weights, sequences, flat_lstm)}


def flax_models(api):
    """name: the shapes of what a user saves, and a function that runs the model on that."""
    from flax import linen, nnx

    ours, flax = getattr(jaxrnn, api), {"nnx": nnx, "linen": linen}[api]

    def make(kind, *sizes, **options):
        if api == "nnx":
            return kind(INPUTS, H, *sizes, rngs=nnx.Rngs(0), **options)
        return kind(H, *sizes, **options)

    def model(build, **arguments):
        if api == "linen":
            shapes = jax.eval_shape(lambda: build().init(KEY, X, **arguments))
            return shapes, lambda saved: build().apply(saved, X, **arguments)
        graph, shapes = nnx.split(nnx.eval_shape(build))
        return shapes, lambda saved: nnx.merge(graph, saved)(X, **arguments)

    def stand_ins():
        return ours.Bidirectional(*(ours.RNN(make(c)) for c in (flax.GRUCell, flax.LSTMCell)))

    dropout = {"dropout": 0.25, "deterministic": api == "linen"}  # NNX saves its random stream
    return {
        "lstm": model(lambda: make(ours.LSTM, proj_size=3, peephole=True), lengths=LENGTHS),
        "gru": model(lambda: make(ours.GRU, bidirectional=True), resets=RESETS),
        "rnn": model(lambda: make(ours.SimpleRNN, 2, **dropout)),
        "stand_ins": model(stand_ins, seq_lengths=LENGTHS),
    }


def run_flax(models, saved):
    with jax.default_matmul_precision("highest"):
        return jax.jit(lambda saved: {n: run(saved[n]) for n, (_, run) in models.items()})(saved)


def by_path(name, tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {name + jax.tree_util.keystr(path): np.asarray(a) for path, a in leaves}
