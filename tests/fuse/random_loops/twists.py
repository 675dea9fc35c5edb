"""Twists: changes to one value of a step that a rewrite of the loop could get wrong.

A twist is called with the value, which may have any shape, and with the step's inputs. It returns a
value of the same shape and about the same size, so that any twist fits any site and they compose.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

twist = dataclasses.dataclass(frozen=True)

# A type to cast to and back, or the exponent and mantissa bits of `reduce_precision`.
IN_16_BITS = ("bfloat16", "float16", (8, 7))
FORMATS = (*IN_16_BITS, "float32", "float8_e4m3fn", "float8_e5m2", (5, 2), (3, 9))


def rounded(v, to):
    return v.astype(to).astype(v.dtype) if isinstance(to, str) else lax.reduce_precision(v, *to)


# The gradient that a rule gives, from its argument and its cotangent.
RULES = {
    "clip": lambda x, g: jnp.clip(g, -0.2, 0.2),
    "penalty": lambda x, g: g + 0.1 * x,  # not zero where the cotangent is
    "ignore": lambda x, g: jnp.cos(x) / 4,
    "round": lambda x, g: rounded(g, "bfloat16"),
    "squash": lambda x, g: jnp.tanh(g + x / 8),
    "linear": lambda x, g: -g / (1 + x * x),
    "unbounded": lambda x, g: g / jnp.sqrt(jnp.abs(g) + jnp.abs(x)),  # NaN where both are zero
    "norm": lambda x, g: g / jnp.sqrt(1 + (g * g).sum()),  # not pointwise
}


@twist
class Rule:
    """A `custom_vjp` of the identity, or of tanh."""

    name: str
    identity: bool = True

    def __call__(self, v, xs):
        function = jax.custom_vjp(lambda x: x if self.identity else jnp.tanh(x))
        function.defvjp(lambda x: (function(x), x), lambda x, g: (RULES[self.name](x, g),))
        return function(v)


@twist
class PairRule:
    """A `custom_vjp` of the value and a number of the step, with a second result that is unused."""

    name: str

    def __call__(self, v, xs):
        def backward(saved, cotangents):
            (x, number), (first, second) = saved, cotangents
            gradient = RULES[self.name](x, first + second)
            return gradient, (gradient * number).sum()

        function = jax.custom_vjp(lambda x, number: (x + number / 4, jnp.cos(x)))
        function.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
        return function(v, xs["step"])[0]


ROUNDINGS = {
    "plain": lambda v, low: low,
    "straight through": lambda v, low: v + lax.stop_gradient(low - v),
    "error": lambda v, low: v / 2 + (v - low),
}


@twist
class Round:
    to: str | tuple[int, int]
    use: str = "plain"

    def __call__(self, v, xs):
        return ROUNDINGS[self.use](v, rounded(v, self.to))


REDUCTIONS = {
    "sum": lambda v, axes, keep: v.sum(axes, keepdims=keep) / 8,
    "mean": lambda v, axes, keep: v.mean(axes, keepdims=keep),
    "max": lambda v, axes, keep: v.max(axes, keepdims=keep),
    "min": lambda v, axes, keep: v.min(axes, keepdims=keep),
}


@twist
class Reduce:
    """Reductions in turn, each of what the one before gave.

    `Reduce((("mean", (-1,)), ("max", (0,))))` takes each row's mean and then the largest of those,
    and both change the value. Axes count modulo the rank that is left.
    """

    stages: tuple[tuple[str, tuple[int, ...]], ...]
    keepdims: bool = True
    realigned: bool = True  # else NumPy's broadcasting places the result, where the sizes allow it
    bent: bool = False  # whether a function comes between the reductions
    inner: object = None  # a twist of each reduced value, which many elements then share

    def __call__(self, v, xs):
        reduced, left, factor = v * v + v, list(range(v.ndim)), 1.0
        for name, axes in self.stages:
            if not reduced.ndim:
                break
            axes = sorted({axis % reduced.ndim for axis in axes})
            reduced = REDUCTIONS[name](
                jnp.sin(reduced) if self.bent else reduced, axes, self.keepdims
            )
            reduced = self.inner(reduced, xs) if self.inner else reduced
            if not self.keepdims:
                left = [axis for i, axis in enumerate(left) if i not in axes]
            placed = reduced
            if self.realigned or reduced.shape != v.shape[v.ndim - reduced.ndim :]:
                placed = jnp.expand_dims(reduced, [a for a in range(v.ndim) if a not in left])
            factor = factor / 2 + placed
        return v / (1 + factor * factor) + factor / 4


# Each gives integers that pass the range of 8 bits, and some that of 16.
COUNTS = {
    "sum": lambda v, t: ((v > -0.3).astype(t) * 101).sum(range(v.ndim)[-1:], t, keepdims=True),
    "product": lambda v, t: ((v > 0.1).astype(t) + 6) * 125 * 77,
    "difference": lambda v, t: (v > 0.2).astype(t) - (v > -0.2).astype(t),
    "narrowed": lambda v, t: jnp.where(v > 0.1, 70_000, -200).astype(t),
}


@twist
class Wrap:
    """Adds a small integer that has wrapped around."""

    count: str
    dtype: str

    def __call__(self, v, xs):
        count = COUNTS[self.count](v, self.dtype)
        return v + count.astype(v.dtype) / (2 * jnp.iinfo(self.dtype).max)


MOVES = {
    "flip": lambda v: v[..., ::-1],
    "cumulative sum": lambda v: jnp.cumsum(v, -1) / 2,
    "roll of rows": lambda v: jnp.roll(v, 1, 0),
    "transpose": lambda v: v.T.reshape(v.shape),
    "first row": lambda v: v / 2 + v[:1] / 2,
    "first unit": lambda v: v / 2 + v[..., :1] / 2,
    "diagonal": lambda v: v / 2 + v.ravel()[:: v.shape[-1] + 1].mean() / 2,
}


@twist
class Move:
    """Moves values between units or rows. That mostly puts a loop out of the kernels' reach."""

    name: str

    def __call__(self, v, xs):
        return MOVES[self.name](v) if v.ndim else v


@twist
class Branch:
    """Another twist, in a `cond` that takes it at some of the steps."""

    inner: object
    by_value: bool = False  # whether the value decides, and not the step's input

    def __call__(self, v, xs):
        taken = (v.max() if self.by_value else xs["step"]) > 0.1
        return lax.cond(taken, lambda v: self.inner(v, xs), lambda v: v / 2, v)


def _in_a_cond(v, seen, known):
    return lax.cond(known.all(), lambda v: v * jnp.cos(seen), lambda v: v, v)


# How a step keeps NaN and infinity among the observations `seen` away from the value `v`.
GUARDS = {
    "where": lambda v, seen, known: jnp.where(known, (v + seen) / 2, v),
    "where first": lambda v, seen, known: v * jnp.cos(jnp.where(known, seen, 0)),
    "factor": lambda v, seen, known: v + known * (seen - v) / 2,
    "factor last": lambda v, seen, known: v + (seen - v) * known.astype(v.dtype) / 2,
    "factor of a row": lambda v, seen, known: v + known.all(-1, keepdims=True) * (seen - v) / 2,
    "factor of a product": lambda v, seen, known: v / 2 + known * (seen * v),
    "nan_to_num": lambda v, seen, known: v + jnp.nan_to_num(seen, posinf=1, neginf=-1) / 2,
    "cond": _in_a_cond,
    "saturation": lambda v, seen, known: jnp.tanh(v + seen),  # NaN passes, and spoils its row
}

# The boolean factors among them as selections, which is how `fuse` is documented to read them.
_SELECTIONS = {
    "factor": lambda v, seen, known: v + jnp.where(known, seen - v, 0) / 2,
    "factor of a row": lambda v, seen, known: (
        v + jnp.where(known.all(-1, keepdims=True), seen - v, 0) / 2
    ),
    "factor of a product": lambda v, seen, known: v / 2 + jnp.where(known, seen * v, 0),
}
_SELECTIONS["factor last"] = _SELECTIONS["factor"]


@twist
class Observe:
    """Mixes in the observations that have gaps. The value must have the shape of a state."""

    guard: str
    selects: bool = False

    def __call__(self, v, xs):
        guards = GUARDS | _SELECTIONS if self.selects else GUARDS
        return guards[self.guard](v, xs["seen"], jnp.isfinite(xs["seen"]))


def selecting(given):
    """The twist with each boolean factor written as a `where`."""
    if isinstance(given, Observe):
        return dataclasses.replace(given, selects=given.guard in _SELECTIONS)
    inner = getattr(given, "inner", None)
    return dataclasses.replace(given, inner=selecting(inner)) if inner else given
