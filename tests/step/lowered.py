"""Runs a lowered step in NumPy's float64, by what native/program/operations.h says of each name."""

import math

import numpy as np

from jaxrnn._step.lowering import Simplifier, lower
from jaxrnn._step.operations import OPERATIONS


def _over_units(reduce):
    return lambda x: np.broadcast_to(reduce(x, -1, keepdims=True), x.shape)


def _shorten(x, after_one):
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(2 * fraction / (after_one - 1)) * (after_one - 1) / 2, exponent)


_NOT_IN_NUMPY = {
    "sum": _over_units(np.sum),
    "largest": _over_units(np.max),
    "largest_of_few": _over_units(np.max),
    "not": np.logical_not,
    "and": np.logical_and,
    "or": np.logical_or,
    "negate": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "select": lambda which, a, b: np.where(which != 0, a, b),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "complement": lambda x: 1 / (1 + np.exp(x)),
    "tanh_slope": lambda x: np.cosh(x) ** -2,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "shorten": _shorten,
}


def spelled(spelling, *args):
    with np.errstate(all="ignore"):
        return np.float64((_NOT_IN_NUMPY.get(spelling) or getattr(np, spelling))(*args))


def run(step, **arguments):
    """The outputs of a lowered step, from arrays of one shape for its ports."""
    step.verify()
    known = step.bound(arguments)
    shape = np.shape(next(iter(known.values())))
    for value in step.values:
        if value.op == "constant":
            known[value] = np.full(shape, value.number)
        elif value.op != "port":
            known[value] = spelled(OPERATIONS[value.op].spelling, *map(known.get, value.args))
    return step.read(known)


def lower_and_run(step, **arguments):
    step.verify()
    return run(lower(step, Simplifier(np.float64)), **arguments)
