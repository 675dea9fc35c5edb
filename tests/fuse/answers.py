"""Compares a function under `fuse` with the same function compiled as it is written."""

import jax
import jax.numpy as jnp
import numpy as np
from fused import with_gradients
from helpers import FORWARD, kernels, without_row_kernels
from interpreter import interpret
from jax import lax

import jaxrnn


def normal(*shape, dtype="float64", seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape).astype(dtype)


def loop(step, steps=10, rows=4, hidden=32, dtype="float64"):
    """`(fn, r, h, xs)`, where fn gives every h of `h = step(h, x, r)`."""

    def fn(r, h, xs):
        return lax.scan(lambda h, x: (step(h, x, r),) * 2, h, xs)[1]

    r = (normal(hidden, hidden) / (2 * hidden**0.5)).astype(dtype)
    return (
        fn,
        r,
        normal(rows, hidden, dtype=dtype, seed=1),
        normal(steps, rows, hidden, dtype=dtype),
    )


def with_rule(rule):
    """The identity, with `rule(x, cotangent)` as its gradient."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (rule(x, g),))
    return identity


def round_trip(x, dtype=jnp.bfloat16):
    return x.astype(dtype).astype(x.dtype)


def worst_error(actual, expected):
    """The largest relative norm among the leaves, over the numbers that are finite as written."""
    errors = []
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        a, e = np.float64(a), np.float64(e)
        finite = np.isfinite(e)
        errors.append(np.linalg.norm(a[finite] - e[finite]) / (np.linalg.norm(e[finite]) or 1))
    return np.nan_to_num(np.max(errors), nan=np.inf)


def as_compiled(fn, *args):
    """On the CPU, since XLA on a GPU drops a cast and its cast back."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(fn)(*args)


def same_answer(fn, *args, bound=1e-9, **options):
    """Holds the results and all gradients on the kernels to those of `fn`, and returns them."""
    fused = with_gradients(jaxrnn.fuse(fn, implementation="native", **options))
    program = jax.jit(fused).lower(*args).compile()
    assert FORWARD in kernels(program)
    actual = program(*args)
    assert worst_error(actual, as_compiled(with_gradients(fn), *args)) <= bound
    return actual


def same_by_numpy(fn, *args):
    """As `same_answer` in float64, with NumPy in the place of XLA and of the kernels."""
    with jax.enable_x64(True):
        args = jax.tree.map(np.float64, args)
        fused = with_gradients(jaxrnn.fuse(fn, implementation="native"))
        assert worst_error(interpret(fused, *args), interpret(with_gradients(fn), *args)) <= 1e-9


def in_turns(cases, variants):
    """`(case, variant, check)` for each pair. Each case runs one variant on the kernels."""
    return [
        (case, variant, same_answer if i % len(variants) == j else same_by_numpy)
        for i, case in enumerate(cases)
        for j, variant in enumerate(variants)
    ]


@without_row_kernels()
def obstacle(fn, *args):
    """Why "native" cannot take the loop."""
    try:
        jax.eval_shape(jaxrnn.fuse(fn, implementation="native"), *args)
    except jaxrnn.NotFused as error:
        return str(error)
    raise AssertionError("the loop was fused")
