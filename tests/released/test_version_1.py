"""Programs written against format version 1 keep working, and what they stored keeps opening.

The Flax modules' part is frameworks/test_flax_released.py.
"""

import pickle
import pickletools

import jax
import pytest
from helpers import assert_same_bits
from released import programs
from released.programs import FIXTURES
from released.promises import assert_as_released

import jaxrnn


@pytest.mark.parametrize("name", programs.LAYERS)
def test_a_pickled_layer_opens_and_gives_the_same_results_and_gradients(name):
    layer = pickle.loads((FIXTURES / "layers.pickle").read_bytes())[name]
    fresh = programs.make_layer(name)
    assert jax.tree.structure(layer) == jax.tree.structure(fresh)  # the types and the options
    assert repr(layer) == repr(fresh)
    assert_same_bits(layer, fresh)
    assert_as_released(name, programs.run_layer(name, layer))


@pytest.mark.parametrize("name", programs.OTHERS)
def test_the_other_functions_give_the_same_results(name):
    assert_as_released(name, programs.OTHERS[name]())


@pytest.mark.parametrize("name", ["Weights", "LSTMState", "Layer", "lstm", "gru", "rnn"])
def test_a_new_pickle_names_the_public_path(name):
    data = pickle.dumps(getattr(jaxrnn, name))
    assert [a for _, a, _ in pickletools.genops(data) if isinstance(a, str)] == ["jaxrnn", name]
