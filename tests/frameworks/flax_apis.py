"""NNX and Linen behind one functional face, so that a test is written once for both."""

from collections.abc import Callable
from typing import Any, NamedTuple

import helpers
import jax
import numpy as np
import pytest

pytest.importorskip("flax")

from flax import linen, nnx
from flax import serialization as serialization

import jaxrnn

INPUTS, HIDDEN = 3, 4


class Model(NamedTuple):
    """`apply(params, x, **arguments)` is pure, and `params` is a nested dict."""

    params: Any
    apply: Callable[..., Any]


class Linen:
    name, flax, ours = "linen", linen, jaxrnn.linen

    @staticmethod
    def module(kind, *sizes, **options):
        """A cell or a stack of `kind`, for inputs that are `INPUTS` wide."""
        return kind(*(sizes or (HIDDEN,)), **options)

    @staticmethod
    def model(module, x, **arguments):
        shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), x, **arguments))
        return Model(
            random_like(shapes["params"]),
            lambda params, *args, **kwargs: module.apply({"params": params}, *args, **kwargs),
        )


class Nnx:
    name, flax, ours = "nnx", nnx, jaxrnn.nnx

    @staticmethod
    def module(kind, *sizes, **options):
        # The values are replaced later, and real initialisers are slow to compile.
        zeros = dict.fromkeys(("kernel_init", "recurrent_kernel_init"), nnx.initializers.zeros)
        return kind(INPUTS, *(sizes or (HIDDEN,)), rngs=nnx.Rngs(0), **(zeros | options))

    @staticmethod
    def model(module, x, **arguments):
        def apply(params, *args, **kwargs):
            copy = nnx.clone(module)
            nnx.update(copy, params)
            return copy(*args, **kwargs)

        return Model(random_like(nnx.to_pure_dict(nnx.state(module, nnx.Param))), apply)


each_api = pytest.mark.parametrize("api", [Nnx, Linen], ids=lambda api: api.name)


def random_like(tree, seed=0):
    """Random values for every leaf, so that no bias is zero."""
    return helpers.random_like(tree, np.random.default_rng(seed), 0.7)
