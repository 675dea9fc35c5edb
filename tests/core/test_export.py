"""Exported programs: our types serialize, and their custom calls keep their names."""

import re

import jax
from helpers import assert_close, make_problem

import jaxrnn

# As docs/transformations.md lists them.
NAMES = {"jaxrnn_forward", "jaxrnn_backward", "jaxrnn_expand", "jaxrnn_sum_copies"}


def test_a_program_of_every_kernel_round_trips_with_the_manuals_names():
    problem = make_problem(hidden=64, batch=16, steps=16, inputs=64)

    def step(params, x, state):
        def loss(params, state):
            beam = jaxrnn.sequence_expand(state, 2, axis=1)
            y, final = jaxrnn.lstm(params, x, beam)
            return y.sum(), final

        return jax.grad(loss, (0, 1), has_aux=True)(params, state)

    arguments = (problem.params, problem.x, jax.tree.map(lambda a: a[:, :8], problem.state))
    allowed = list(map(jax.export.DisabledSafetyCheck.custom_call, NAMES))
    exported = jax.export.export(jax.jit(step), disabled_checks=allowed)(*arguments)
    assert set(re.findall(r"custom_call @(jaxrnn_\w+)", exported.mlir_module())) == NAMES

    actual = jax.export.deserialize(exported.serialize()).call(*arguments)
    expected = jax.jit(step)(*arguments)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_close(actual, expected, problem.bound)
