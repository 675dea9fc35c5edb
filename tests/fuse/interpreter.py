"""Runs a JAX function with NumPy, so that a test compiles no loop.

`interpret(f, *args)` traces f and evaluates the jaxpr one equation at a time, each in its own type.
One of jaxrnn's operations is evaluated as its reference, which is what its kernels are held to.
Random bits are a hash of the key, and not JAX's: equal draws are equal, and others differ.
"""

import functools
import math

import jax
import numpy as np
import scipy.special
from helpers import without_row_kernels
from jax.extend.core import Literal, jaxprs_in_params

from jaxrnn._core import jaxprs

_IN_NUMPY = """
    abs ceil cos exp expm1 floor log log1p sign sin sqrt square tanh add div:true_divide
    add_any:add sub:subtract mul:multiply neg:negative max:maximum min:minimum rem:fmod atan:arctan
    pow:power eq:equal ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal
    is_finite:isfinite and:bitwise_and or:bitwise_or xor:bitwise_xor not:invert
    shift_right_logical:right_shift
"""
_IDENTITIES = "copy name optimization_barrier stop_gradient tag"
# Rare, and long to spell out: indexing, sparse arrays, and the tests' own primitives.
_BY_JAX = ("gather", "scatter", "bcoo_", "bcsr_", "coo_", "csr_", "theirs")
_REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min, "and": np.all, "or": np.any}


def _dot(a, b, *, dimension_numbers, **_):
    (summed, batch), left = dimension_numbers, list(range(a.ndim))
    paired = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
    right = [paired.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [axis for axis in left + right if (axis in left) != (axis in right)]
    return np.einsum(np.float64(a), left, np.float64(b), right, [*batch[0], *free])


def _broadcast(x, *, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(a, 1) for a in range(len(shape))]), shape)


def _pad(x, fill, *, padding_config):
    for axis, (low, high, between) in enumerate(padding_config):
        x = np.moveaxis(x, axis, 0)
        places = low + np.arange(len(x)) * (between + 1)
        size = low + high + len(x) + max(len(x) - 1, 0) * between
        padded, inside = np.full((size, *x.shape[1:]), fill), (places >= 0) & (places < size)
        padded[places[inside]] = x[inside]
        x = np.moveaxis(padded, 0, axis)
    return x


def _window(x, starts, sizes):
    starts = np.clip(np.array(starts, int), 0, np.subtract(x.shape, sizes))
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _update(x, update, *starts):
    x = x.copy()
    x[_window(x, starts, update.shape)] = update
    return x


def _reduce_precision(x, *, exponent_bits, mantissa_bits):
    fraction, exponent = np.frexp(np.float64(x))
    y = np.ldexp(np.rint(np.ldexp(fraction, mantissa_bits + 1)), exponent - mantissa_bits - 1)
    if exponent_bits >= jax.numpy.finfo(x.dtype).nexp:
        return y
    bias = 2 ** (exponent_bits - 1) - 1
    return np.select([abs(y) < 2.0 ** (1 - bias), abs(y) >= 2.0 ** (bias + 1)], [0, y * np.inf], y)


def _cast(x, dtype):
    """As XLA, which takes float64 to 16 bits by way of float32."""
    by_float32 = x.dtype == np.float64 and np.dtype(dtype).itemsize == 2
    return (np.float32(x) if by_float32 else x).astype(dtype)


def _hashed(keys, *, shape, salt=1, **_):
    x = np.add.outer(keys * np.uint64(salt), np.arange(math.prod(shape), dtype=np.uint64))
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        x = (x ^ (x >> np.uint64(29))) * np.uint64(factor) + np.uint64(1)
    return x.reshape((*keys.shape, *shape))


def _cumsum(x, *, axis, reverse):
    return np.flip(np.cumsum(np.flip(x, axis), axis), axis) if reverse else np.cumsum(x, axis)


def _over_units(reduce):
    return lambda x, **_: np.broadcast_to(reduce(x, -1, keepdims=True), x.shape)


def _plain(function):
    return lambda *operands, **_: function(*operands)


def _reduction(reduce):
    return lambda x, axes, **_: reduce(x, tuple(axes))


RULES = {
    **{n.split(":")[0]: _plain(getattr(np, n.split(":")[-1])) for n in _IN_NUMPY.split()},
    **{name: _plain(getattr(scipy.special, name)) for name in ("erf", "erfc")},
    **{name: lambda *operands, **_: list(operands) for name in _IDENTITIES.split()},
    **{f"reduce_{name}": _reduction(reduce) for name, reduce in _REDUCTIONS.items()},
    "argmax": lambda x, axes, **_: np.argmax(x, *axes),
    "argmin": lambda x, axes, **_: np.argmin(x, *axes),
    "bitcast_convert_type": lambda x, new_dtype: x.view(new_dtype),
    "broadcast_in_dim": _broadcast,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "convert_element_type": lambda x, new_dtype, **_: _cast(x, new_dtype),
    "cumsum": _cumsum,
    "dot_general": _dot,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x, starts, slice_sizes)],
    "dynamic_update_slice": _update,
    "empty2": lambda **_: 0,
    "erf_inv": _plain(scipy.special.erfinv),
    "integer_pow": lambda x, y: x**y,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "logistic": _plain(scipy.special.expit),
    "look_outside": lambda *_, **__: [],
    "mapped_with": lambda *operands: operands[-1],
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "pad": _pad,
    "random_bits": functools.partial(_hashed, salt=3),
    "random_seed": lambda seed, **_: np.uint64(seed),
    "random_split": _hashed,
    "reduce_precision": _reduce_precision,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "round": _plain(np.rint),  # the tests round only to even
    "rounded": lambda x, dtype, **_: _cast(x, dtype),
    "rsqrt": lambda x, **_: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "largest": _over_units(np.max),
    "largest_of_few": _over_units(np.max),
    "unit_sum": _over_units(np.sum),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}


def dtype_of(aval):
    return np.uint64 if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key) else aval.dtype


def _scan(eqn, operands):
    first, count = jaxprs.scan_counts(eqn)
    consts, carries, xs = operands[:first], operands[first:][:count], operands[first + count :]
    ys = [np.empty(v.aval.shape, dtype_of(v.aval)) for v in eqn.outvars[count:]]
    for t in range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]:
        results = evaluate(eqn.params["jaxpr"], [*consts, *carries, *(x[t, ...] for x in xs)])
        carries = results[:count]
        for y, result in zip(ys, results[count:], strict=True):
            y[t] = result
    return [*carries, *ys]


@functools.lru_cache(maxsize=64)
def _reference(call, avals):
    return jax.make_jaxpr(call.flatten(call.operation.reference))(*avals)


def apply(eqn, operands):
    name, params = eqn.primitive.name, eqn.params
    if name in RULES:
        results = RULES[name](*operands, **params)
        return results if isinstance(results, list) else [results]
    if name.startswith(_BY_JAX):
        return list(map(np.asarray, jaxprs.bind(eqn, list(map(jax.numpy.asarray, operands)))))
    if name == "scan":
        return _scan(eqn, operands)
    if name == "cond":
        return evaluate(params["branches"][int(operands[0])], operands[1:])
    if name == "reconsider":
        return operands[-len(eqn.outvars) :]
    if "call" in params:
        return evaluate(_reference(params["call"], tuple(v.aval for v in eqn.invars)), operands)
    bodies = [value for value in params.values() if any(jaxprs_in_params({"": value}))]
    assert len(bodies) == 1, f"the interpreter has no rule for `{name}`"
    return evaluate(bodies[0], operands)


def evaluate(closed, operands):
    """The results of an open or closed jaxpr."""
    jaxpr, consts = jaxprs.opened(closed)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))

    def read(atom):
        return np.asarray(
            atom.val if isinstance(atom, Literal) else known[atom], dtype_of(atom.aval)
        )

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


@without_row_kernels()
def interpret(function, *arguments):
    """`function(*arguments)`, for trees of arrays."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    live, _ = jax.interpreters.partial_eval.dce_jaxpr(
        closed.jaxpr, [True] * len(closed.out_avals), True
    )
    with np.errstate(all="ignore"):
        results = evaluate(closed.replace(jaxpr=live), jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
