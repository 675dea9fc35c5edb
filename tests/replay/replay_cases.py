"""The functions whose kernels the replay test holds, all written against the public interface.

A group yields `(name, function, arguments)`. The arguments may be shapes, since nothing runs.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from random_loops import programs
from random_loops.mixed_precision import draw_loop
from random_loops.recipes import draw_recipe

import jaxrnn
from benchmarks import loops, no_product
from examples import gallery

T, B, H = 6, 4, 64
RANDOM_LOOPS, MIXED_LOOPS = 24, 4


def _array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def _trained(function, floats):
    """`function` with the gradients of its first `floats` arguments, for cotangents of ones."""

    def train(*arguments):
        results, pull = jax.vjp(lambda *a: function(*a, *arguments[floats:]), *arguments[:floats])
        return results, pull(jax.tree.map(jnp.ones_like, results))

    return train


def _native(function):
    return jaxrnn.fuse(function, implementation="native")


# The layer, the options of its `init_*`, and those of its call.
_NAMED = {
    "lstm": ("lstm", {}, {}),
    "peephole": ("lstm", {"peephole": True}, {"cell_clip": 3.0}),
    "projected": ("lstm", {"proj_size": 16}, {}),
    "hard-lstm": ("lstm", {}, {"gate_activation": jax.nn.hard_sigmoid}),
    "gru": ("gru", {}, {}),
    "early-gru": ("gru", {}, {"reset_after": False}),
    "tanh": ("rnn", {}, {}),
    "relu": ("rnn", {}, {"activation": "relu"}),
}


def named():
    for name, (layer, sizes, options) in _NAMED.items():
        init = functools.partial(getattr(jaxrnn, f"init_{layer}"), input_size=H, hidden_size=H)
        params = jax.eval_shape(functools.partial(init, **sizes), jax.random.key(0))
        apply = functools.partial(getattr(jaxrnn, layer), implementation="native", **options)

        def with_resets(params, x, resets, apply=apply):
            return apply(params, x, resets=resets, dtype="bfloat16")

        def with_mask(params, x, mask, apply=apply):
            return apply(params, x, mask=mask, return_all_states=True)

        x, flags = _array(B, T, H), _array(B, T, dtype=bool)
        yield f"{name}:inference", apply, (params, x)
        yield f"{name}:training", _trained(apply, 2), (params, x)
        yield f"{name}:bfloat16-resets", _trained(with_resets, 2), (params, x, flags)
        if name in ("lstm", "gru"):
            yield f"{name}:mask-all-states", _trained(with_mask, 2), (params, x, flags)


def _modelled(name, model):
    arguments = model.weights, _array(T, B, H), _array(T, B, dtype=bool)
    return name, _trained(_native(model.plain), 2), arguments


def examples():
    for name, cell in gallery.CELLS.items():
        _, _, arguments = _modelled(name, model := loops.by_hand(cell)(H))
        yield name, _native(model.plain), arguments  # `benchmarks` has the gradients


def benchmarks():
    for name, loop in loops.LOOPS.items():
        yield _modelled(name, loop.model(H))
    for loop in dict.fromkeys(loop for _, loop, _ in no_product.CASES):
        inputs = loop.__code__.co_argcount
        yield loop.__name__, _trained(_native(loop), inputs), [_array(T, B, H)] * inputs


def random():
    recipes = (recipe for recipe in map(draw_recipe, itertools.count()) if recipe.in_scope)
    for recipe in itertools.islice(recipes, RANDOM_LOOPS):
        fuse = functools.partial(jaxrnn.fuse, implementation="native", chunk_size=recipe.chunk_size)
        with jax.enable_x64(True):  # which lasts while the caller lowers the function
            function, argument = programs.build(recipe, fuse)
            yield f"seed-{recipe.seed}", function, (argument,)
    for seed in range(MIXED_LOOPS):
        loop = draw_loop(seed)
        yield f"mixed-{seed}", _trained(_native(loop), 3), loop.arguments()


GROUPS = {group.__name__: group for group in (named, examples, benchmarks, random)}
