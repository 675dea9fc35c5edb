"""What format version 2 pickled and exported keeps opening, and gives the same results."""

import json
import pickle
import re

import jax
import pytest
from helpers import assert_same_bits, kernels
from released import programs_2
from released.programs import X
from released.programs_2 import FIXTURES, RECURRENCE
from released.promises import assert_as_released


@pytest.fixture(scope="module")
def layers():
    return pickle.loads((FIXTURES / "layers.pickle").read_bytes())


@pytest.mark.parametrize("name", programs_2.OWN_LAYERS)
def test_a_pickled_layer_keeps_its_name_and_activations(name, layers):
    fresh = programs_2.own_layer(name)
    assert layers[name].name == name
    assert jax.tree.structure(layers[name]) == jax.tree.structure(fresh)
    assert_same_bits(layers[name], fresh)


def test_a_converted_layer_keeps_its_name_and_options(layers):
    printed = json.loads((FIXTURES / "converted_layers.json").read_text())
    assert {name: repr(layers[name]) for name in programs_2.CONVERTED_LAYERS} == printed


@pytest.mark.parametrize("name", [*programs_2.OWN_LAYERS, *programs_2.CONVERTED_LAYERS])
def test_a_pickled_layer_gives_the_same_results_and_gradients(name, layers):
    program = jax.jit(programs_2.run_layer).lower(layers[name], X).compile()
    assert set(kernels(program)) == set(RECURRENCE)
    assert_as_released(name, program(layers[name], X), FIXTURES)


def test_every_activation_of_the_converters_opens_and_gives_the_same_values():
    formulas = pickle.loads((FIXTURES / "formulas.pickle").read_bytes())
    assert_as_released("formulas", programs_2.run_activations(formulas), FIXTURES)


@pytest.mark.parametrize("name", programs_2.EXPORTS)
def test_an_exported_program_runs_on_the_kernels_and_gives_the_same_results(name, layers):
    exported = jax.export.deserialize(bytearray((FIXTURES / f"{name}.exported").read_bytes()))
    results = []
    for arguments in programs_2.calls_of(name, layers):
        program = jax.jit(exported.call).lower(*arguments).compile()
        targets = set(re.findall(r'custom_call_target="(jaxrnn_\w+)"', program.as_text()))
        assert targets == set(programs_2.EXPORTS[name].calls)
        results.append(program(*arguments))
    assert_as_released(name, results, FIXTURES)
