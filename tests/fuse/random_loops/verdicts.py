"""Holds a fused random loop to the same loop without `fuse`."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import re
import warnings

import jax
import numpy as np
from helpers import BACKWARD, FORWARD, assert_close, kernels
from interpreter import interpret

import jaxrnn
from jaxrnn._rows.operation import TARGET as ROWS
from random_loops import programs
from random_loops.twists import IN_16_BITS, Branch, Reduce, Round, selecting

# By default XLA may drop a cast and its cast back: on a GPU always, on a CPU in large arrays.
KEEP_CASTS = {"xla_allow_excess_precision": False}
# conftest.py turns these off to save time. XLA's own code may then compute a value both with and
# without a fused multiply-add, so that the gradient of `max` finds no element equal to it.
OPTIMISE = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}


def _on_the_cpu(function, *arguments):
    # On a GPU, XLA in jax 0.11.2 gets some plain loops wrong in float64.
    with jax.default_device(jax.devices("cpu")[0]):
        return function(*arguments)


@contextlib.contextmanager
def _only_bugs_warn():
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # the default warns of an internal error
        warnings.filterwarnings("ignore", "fuse: no loop was fused")
        yield


def _lower_fused(build, chunk_size, implementation):
    """Lowers `build(fuse)`, which is a function and its argument."""
    fuse = functools.partial(jaxrnn.fuse, implementation=implementation, chunk_size=chunk_size)
    with _only_bugs_warn():
        function, argument = build(fuse)
        return jax.jit(function).lower(argument)


def _rounded_weights(recipe):
    """The paths of the gradients of weights that the step rounds to 16 bits.

    JAX rounds each step's share of such a gradient too, and the kernels may keep it wide.
    """

    def rounds(twist):
        if isinstance(twist, Round):
            return twist.to in IN_16_BITS
        return isinstance(twist, Reduce) and rounds(twist.inner)

    names = {"weights": "r", "input weights": "u"}
    return {
        f"['gradients']['w']['{names[site]}']"
        for site, twist in recipe.twists
        if site in names and rounds(twist)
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


def _or_else(answer, other):
    return jax.tree.map(lambda a, b: np.where(np.isfinite(a), a, b), answer, other)


def _right_answers(recipe):
    """The compiled scan's answer, and then, for when it is not met, the others that will do."""
    function, arguments = programs.build(recipe)
    scanned = _on_the_cpu(jax.jit(function), arguments)
    yield scanned
    # `lax.scan` fills some missing cotangents with zeros, which a rule that is not zero at zero can
    # tell from a Python loop's.
    looped, _ = programs.build(recipe, scan=programs.python_loop)
    for other in (jax.jit(function, compiler_options=KEEP_CASTS | OPTIMISE), looped):
        yield _or_else(_on_the_cpu(other, arguments), scanned)
    # XLA does not select if a boolean factor is broadcast, as by `vmap`. The scan's state is then
    # NaN, and a comparison may turn that into a finite result.
    twists = tuple((site, selecting(twist)) for site, twist in recipe.twists)
    if twists != recipe.twists and not all(np.isfinite(a).all() for a in jax.tree.leaves(scanned)):
        selected, _ = programs.build(dataclasses.replace(recipe, twists=twists))
        yield _on_the_cpu(jax.jit(selected), arguments)


def _types(recipe, answer):
    """Where `vmap` turns a `cond` into selects, JAX makes the loop's weak types strong."""
    if recipe.skips and recipe.vmap and recipe.vmap[0] != "inside fuse":
        return jax.tree.map(lambda a: (a.shape, a.dtype), answer)
    return jax.tree.map(jax.typeof, answer)


def _assert_right(recipe, lowered, answers):
    """Runs a fused program, and returns the kernels that it calls. `answers()` iterates afresh."""
    _, arguments = programs.build(recipe)
    for options in ({}, OPTIMISE) if jax.default_backend() == "cpu" else (KEEP_CASTS,):
        program = lowered.compile(options)
        actual, scanned = program(arguments), next(answers())
        assert _types(recipe, actual) == _types(recipe, scanned)
        if any(not _differences(recipe, actual, answer) for answer in answers()):
            return re.findall(r'custom_call_target="(jaxrnn_\w+)"', program.as_text())
    raise AssertionError("\n".join(_differences(recipe, actual, scanned)))


def _checked_reason(recipe, reason):
    assert not re.search(r"[a-z]Error\b|Exception", reason), f"internal: {reason}"
    assert not recipe.in_scope, f"in scope: {reason}"
    return reason


def check(recipe):
    """Asserts that `fuse` keeps the loop's answer. Returns the reason if "native" left the loop."""
    build = functools.partial(programs.build, recipe)
    (remembered,), reason = itertools.tee(_right_answers(recipe), 1), None

    def run(implementation):
        lowered = _lower_fused(build, recipe.chunk_size, implementation)
        return _assert_right(recipe, lowered, lambda: copy.copy(remembered))

    with jax.enable_x64(True):
        try:
            called = run("native")
        except jaxrnn.NotFused as refusal:
            reason = str(refusal)
        if reason or recipe.default_too:
            run(None)
    if reason:
        return _checked_reason(recipe, reason)
    assert FORWARD in called or (ROWS in called and not recipe.in_scope)
    assert BACKWARD in called or not (recipe.gradient and recipe.in_scope)
    return None


def _selected(recipe):
    """XLA selects where a factor is boolean, and NumPy must be told to."""
    twists = tuple((site, selecting(twist)) for site, twist in recipe.twists)
    return dataclasses.replace(recipe, twists=twists)


def _interpreted_answers(recipe):
    """As `_right_answers`, by NumPy."""
    selected = _selected(recipe)
    yield (scanned := interpret(*programs.build(selected)))
    yield _or_else(interpret(*programs.build(selected, scan=programs.python_loop)), scanned)
    # A `cond` that `fuse` hoists whole keeps its factor, which only XLA makes a select.
    # And where JAX differentiates an outer scan first, it may turn the mask into floats before it.
    has_a_cond = any(isinstance(twist, Branch) for _, twist in recipe.twists)
    if selected != recipe and (has_a_cond or (recipe.whole and recipe.wrapper == "scan")):
        yield interpret(*programs.build(recipe))


def check_uncompiled(recipe):
    """As `check`, with NumPy in the place of XLA and of the kernels."""
    fuse = functools.partial(jaxrnn.fuse, implementation="native", chunk_size=recipe.chunk_size)
    reason = None
    with jax.enable_x64(True):
        try:
            actual = interpret(*programs.build(recipe, fuse))
        except jaxrnn.NotFused as refusal:
            reason = _checked_reason(recipe, str(refusal))
            if not recipe.whole:
                return reason
            # The other of the two loops may be taken. A chunk size forces that, and raises nothing.
            fuse = functools.partial(jaxrnn.fuse, chunk_size=recipe.chunk_size or recipe.steps)
            with _only_bugs_warn():
                actual = interpret(*programs.build(_selected(recipe), fuse))
        if all(_differences(recipe, actual, answer) for answer in _interpreted_answers(recipe)):
            scanned = next(_interpreted_answers(recipe))
            raise AssertionError("\n".join(_differences(recipe, actual, scanned)))
    return reason


def check_mixed(loop):
    """Asserts that `fuse` takes a `MixedLoop`, and keeps each result and gradient within 1e-2."""
    arguments = loop.arguments()

    def with_gradients(function, arguments):
        results, pull = jax.vjp(function, *arguments)
        return results, pull(np.ones(results.shape, results.dtype))

    def build(fuse):
        return functools.partial(with_gradients, fuse(loop)), arguments

    program = _lower_fused(build, loop.chunk_size, "native").compile()
    assert set(kernels(program)) == {FORWARD, BACKWARD}
    expected = _on_the_cpu(jax.jit(functools.partial(with_gradients, loop)), arguments)
    finite = jax.tree.map(np.isfinite, expected)
    both = (
        jax.tree.map(lambda a, f: np.asarray(a)[f], t, finite)
        for t in (program(arguments), expected)
    )
    assert_close(*both, 1e-2)
