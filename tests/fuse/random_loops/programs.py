"""A random step as a whole program: its scan, what wraps that, its `vmap` and its gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from random_loops import bodies


def python_loop(step, carry, xs, reverse):
    """`lax.scan` as a Python loop over a compiled step."""
    step, ys = jax.jit(step), {}
    for t in range(len(xs["x"]))[:: -1 if reverse else 1]:
        carry, ys[t] = step(carry, {name: x[t] for name, x in xs.items()})
    return carry, jax.tree.map(lambda *y: jnp.stack(y), *(ys[t] for t in sorted(ys)))


def _zeros_like_results(function, *arguments):
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))


def _skipping(step, carry, xs):
    _, zeros = _zeros_like_results(lambda *a: (None, step(*a)[1]), carry, xs)
    return lax.cond(xs["row"].ravel()[0] > bodies.SKIPPED, step, lambda c, _: (c, zeros), carry, xs)


def _loop(recipe, scan, arguments):
    """The loop's results by name, but for those that the recipe drops."""
    w, carry, xs = arguments["w"], arguments["carry"], arguments["xs"]
    step = functools.partial(bodies.step, recipe, w)
    step = functools.partial(_skipping, step) if recipe.skips else step
    wrappers = {"jit of the body": jax.jit, "checkpoint of the body": jax.checkpoint}
    step = wrappers[recipe.wrapper](step) if recipe.wrapper in wrappers else step
    carry = {**carry, "extras": bodies.first_extras(recipe, carry, xs)}
    carry, ys = scan(step, carry, xs, reverse=recipe.reverse)
    results = {**carry.pop("extras"), **carry, **ys}
    fates = dict(recipe.fates) | {"key": "dropped"}
    return {
        name: lax.stop_gradient(value) if fates.get(name) == "stop_gradient" else value
        for name, value in results.items()
        if fates.get(name) != "dropped"
    }


def _wrapped(recipe, loop, arguments):
    if recipe.wrapper == "cond":
        zeros = _zeros_like_results(loop, arguments)
        return lax.cond(arguments["w"]["scalar"] < 100, loop, lambda _: zeros, arguments)
    if recipe.wrapper == "scan":
        w = arguments["w"]
        signs = jnp.array([1.0, -1.0])
        return lax.map(lambda s: loop({**arguments, "w": {**w, "r": s * w["r"]}}), signs)
    wrappers = {"jit": jax.jit, "checkpoint": jax.checkpoint}
    return wrappers.get(recipe.wrapper, _as_it_is)(loop)(arguments)


def _with_gradients(recipe, function, arguments):
    """Results and gradients. A result with no cotangent is auxiliary, so its zero is symbolic."""
    unused = {name for name, fate in recipe.fates if fate == "no cotangent"}
    constants = {*recipe.constants, "done", "due"}

    def of_variables(variables):
        results = function({group: arguments[group] | variables[group] for group in arguments})
        used = jax.tree.leaves({name: v for name, v in results.items() if name not in unused})
        return [v for v in used if v.dtype == jnp.float64], results

    variables = {
        group: {name: value for name, value in arrays.items() if name not in constants}
        for group, arrays in arguments.items()
    }
    outputs, pull, results = jax.vjp(of_variables, variables, has_aux=True)
    rng = np.random.default_rng(recipe.seed)
    (gradients,) = pull([rng.uniform(-0.5, 1, y.shape) for y in outputs])
    return {"results": results, "gradients": gradients}


def _mapped_arguments(recipe):
    """The arguments of a recipe with a `vmap`, and the axis that it maps in each."""
    _, size, mapped, axis = recipe.vmap
    members = [bodies.draw_arguments(recipe, member) for member in range(size)]

    def axis_of(path, array):
        is_mapped = path[0].key in mapped or path[1].key in mapped
        return axis % (np.ndim(array) + 1) if is_mapped else None

    def stacked(path, *arrays):
        axis = axis_of(path, arrays[0])
        return arrays[0] if axis is None else np.stack(arrays, axis)

    return jax.tree.map_with_path(stacked, *members), jax.tree.map_with_path(axis_of, members[0])


def _as_it_is(function):
    return function


def build(recipe, fuse=_as_it_is, scan=lax.scan):
    """The program and its one argument, with `fuse` wherever the recipe puts it."""
    place = recipe.vmap and recipe.vmap[0]
    arguments, axes = _mapped_arguments(recipe) if place else (bodies.draw_arguments(recipe), None)

    def mapped(here, function):
        return jax.vmap(function, (axes,)) if place == here else function

    function = functools.partial(_wrapped, recipe, functools.partial(_loop, recipe, scan))
    inner, outer = (_as_it_is, fuse) if recipe.whole else (fuse, _as_it_is)
    function = mapped("outside fuse", inner(mapped("inside fuse", function)))
    if recipe.gradient:
        function = functools.partial(_with_gradients, recipe, function)
    return mapped("outside grad", outer(function)), arguments
