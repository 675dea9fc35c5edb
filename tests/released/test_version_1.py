"""Programs written against format version 1 keep working, and what they stored keeps opening."""

import json
import pickle
import pickletools
import shutil

import jax
import numpy as np
import pytest
import released_interface as interface
import released_programs as programs
from helpers import assert_close, assert_same_bits, tolerance
from released_programs import FIXTURES

import jaxrnn

INTERFACE = json.loads((FIXTURES / "interface.json").read_text())


def assert_as_released(name, results):
    actual = programs.by_path(name, results)
    with np.load(FIXTURES / "results.npz") as stored:
        expected = {path: stored[path] for path in stored if path.startswith(f"{name}[")}
    assert {p: a.dtype for p, a in actual.items()} == {p: a.dtype for p, a in expected.items()}
    assert_close(actual, expected, tolerance("float32", "highest"))


@pytest.mark.parametrize("module", interface.MODULES)
def test_names_and_parameters_stay_and_new_ones_are_optional(module):
    if module in ("jaxrnn.linen", "jaxrnn.nnx"):
        pytest.importorskip("flax")
    today = interface.describe(module)
    for name, old in INTERFACE[module].items():
        assert name in today
        placed = [p for p in old if p.startswith("POSITIONAL")]
        assert today[name][: len(placed)] == placed, name
        assert set(old) <= set(today[name]), name
        assert all("=" in p or "VAR_" in p for p in set(today[name]) - set(old)), name


def test_a_record_keeps_its_fields():
    assert interface.describe_record()[: len(INTERFACE["record"])] == INTERFACE["record"]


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


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_an_orbax_checkpoint_opens_and_gives_the_same_results(api, tmp_path):
    pytest.importorskip("flax")
    orbax = pytest.importorskip("orbax.checkpoint")
    models = programs.flax_models(api)
    here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    target = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=here),
        {name: shapes for name, (shapes, _) in models.items()},
    )
    shutil.unpack_archive(FIXTURES / "orbax.zip", tmp_path)
    with orbax.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(tmp_path / api, target)
    assert_as_released(api, programs.run_flax(models, saved))


@pytest.mark.parametrize("name", ["Weights", "LSTMState", "Layer", "lstm", "gru", "rnn"])
def test_a_new_pickle_names_the_public_path(name):
    data = pickle.dumps(getattr(jaxrnn, name))
    assert [a for _, a, _ in pickletools.genops(data) if isinstance(a, str)] == ["jaxrnn", name]
