"""Holds a fused random loop to the same loop without `fuse`."""

import functools
import re
import warnings

import jax
import numpy as np
from helpers import BACKWARD, FORWARD, assert_close, kernels

import jaxrnn
from random_loops import programs
from random_loops.twists import WIDE_FORMATS, Round


def _compile(function, *arguments):
    # For a GPU, XLA would drop the casts that stay outside the kernels, with or without `fuse`.
    options = {} if jax.default_backend() == "cpu" else {"xla_allow_excess_precision": False}
    return jax.jit(function).lower(*arguments).compile(options)


def _on_the_cpu(function, *arguments):
    # On a GPU, XLA in jax 0.11.2 gets some plain loops wrong in float64.
    with jax.default_device(jax.devices("cpu")[0]):
        return function(*arguments)


def _compile_fused(build, chunk_size, implementation):
    """Compiles `build(fuse)`, which is a function and its argument."""
    fuse = functools.partial(jaxrnn.fuse, implementation=implementation, chunk_size=chunk_size)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # the default warns of an internal error
        warnings.filterwarnings("ignore", "fuse: no loop was fused")
        return _compile(*build(fuse))


def _rounded_weights(recipe):
    """The paths of the gradients of weights that the step rounds to 16 bits or more.

    JAX rounds each step's share of such a gradient too, and the kernels may keep it wide.
    """
    names = {"weights": "r", "input weights": "u"}
    return {
        f"['gradients']['w']['{names[site]}']"
        for site, twist in recipe.twists
        if site in names and isinstance(twist, Round) and twist.to in WIDE_FORMATS
    }


def _differences(recipe, actual, expected):
    """A line for each array that differs from `expected` where that is finite."""
    lines = []
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, a), e in pairs:
        name, finite = jax.tree_util.keystr(path), np.isfinite(e)
        a, e = np.asarray(a, np.float64)[finite], np.asarray(e, np.float64)[finite]
        size = np.abs(e).max(initial=0)
        slack = 1e-2 * size if name in _rounded_weights(recipe) else 0
        if not np.allclose(a, e, rtol=1e-11, atol=1e-12 + slack):
            lines.append(f"{name} is off by {np.abs(a - e).max():.1e} of {size:.1e}")
    return lines


def _assert_right(recipe, fused_programs):
    function, arguments = programs.build(recipe)
    scanned = _on_the_cpu(jax.jit(function), arguments)
    for implementation, program in fused_programs.items():
        actual = program(arguments)
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, scanned)
        if differences := _differences(recipe, actual, scanned):
            # `lax.scan` fills some missing cotangents with zeros, which a rule that is not zero at
            # zero can tell from a Python loop's. Either answer will do.
            looped = _on_the_cpu(*programs.build(recipe, scan=programs.python_loop))
            looped = jax.tree.map(lambda a, b: np.where(np.isfinite(a), a, b), looped, scanned)
            if _differences(recipe, actual, looped):
                raise AssertionError("\n".join([f"With {implementation=}:", *differences]))


def check(recipe):
    """Asserts that `fuse` keeps the loop's answer. Returns the reason if "native" left the loop."""
    build = functools.partial(programs.build, recipe)
    compiled, reason = {}, None
    with jax.enable_x64(True):
        try:
            compiled["native"] = _compile_fused(build, recipe.chunk_size, "native")
        except jaxrnn.NotFused as refusal:
            reason = str(refusal)
        if reason or recipe.default_too:
            compiled[None] = _compile_fused(build, recipe.chunk_size, None)
        _assert_right(recipe, compiled)
    if reason:
        assert not re.search(r"[a-z]Error\b|Exception", reason), f"internal: {reason}"
        assert not recipe.in_scope, f"in scope: {reason}"
    else:
        called = kernels(compiled["native"])
        assert FORWARD in called
        assert BACKWARD in called or not (recipe.gradient and recipe.in_scope)
    return reason


def check_mixed(loop):
    """Asserts that `fuse` takes a `MixedLoop`, and keeps each result and gradient within 1e-2."""
    arguments = loop.arguments()

    def with_gradients(function, arguments):
        results, pull = jax.vjp(function, *arguments)
        return results, pull(np.ones(results.shape, results.dtype))

    def build(fuse):
        return functools.partial(with_gradients, fuse(loop)), arguments

    program = _compile_fused(build, loop.chunk_size, "native")
    assert set(kernels(program)) == {FORWARD, BACKWARD}
    expected = _on_the_cpu(jax.jit(functools.partial(with_gradients, loop)), arguments)
    finite = jax.tree.map(np.isfinite, expected)
    both = (
        jax.tree.map(lambda a, f: np.asarray(a)[f], t, finite)
        for t in (program(arguments), expected)
    )
    assert_close(*both, 1e-2)
