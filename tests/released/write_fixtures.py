"""Writes a format version's folder with the release itself: a built checkout of its commit.

    JAX_PLATFORMS=cpu PYTHONPATH=<that checkout>:tests python tests/released/write_fixtures.py 2

Use the oldest supported JAX: a newer one reads what an older one exports, but not the reverse.
If a test of these files fails, users' programs and files fail too: mend the code, not the files.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as orbax
from released import interface, programs, programs_2
from released.programs import INPUTS, H, X, by_path

import jaxrnn


def saved_state(shapes):
    def value(seed, a):
        if a.dtype == np.float32:
            return programs.numbers(*a.shape, seed=seed)
        return np.uint32(seed) if a.dtype == np.uint32 else jax.random.key(seed)

    leaves, structure = jax.tree.flatten(shapes)
    return jax.device_put(structure.unflatten([value(*item) for item in enumerate(leaves)]))


def write_version_1(fixtures):
    layers = {name: programs.make_layer(name) for name in programs.LAYERS}
    (fixtures / "layers.pickle").write_bytes(pickle.dumps(layers))
    results = {}
    for name, layer in layers.items():
        results |= by_path(name, programs.run_layer(name, layer))
    for name, program in programs.OTHERS.items():
        results |= by_path(name, program())

    with tempfile.TemporaryDirectory() as folder, orbax.StandardCheckpointer() as checkpointer:
        for api in ("nnx", "linen"):
            models = programs.flax_models(api)
            saved = saved_state({name: shapes for name, (shapes, _) in models.items()})
            checkpointer.save(Path(folder, api), saved)
            checkpointer.wait_until_finished()
            Path(folder, api, "commit_success.txt").write_text("")  # it names the folder
            results |= by_path(api, programs.run_flax(models, saved))
        shutil.make_archive(fixtures / "orbax", "zip", folder)
    return results


def converted_layers():
    """`Layer`s whose options hold a `Formula`, a `PerDirection` and each kind of `Join`."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from onnx import TensorProto, helper, numpy_helper

    node = helper.make_node(
        "LSTM",
        ["x", "w", "r"],
        ["y"],
        name="onnx_directions",
        hidden_size=H,
        direction="bidirectional",
        activations=["HardSigmoid", "Softsign", "Softsign", "Sigmoid", "Elu", "Elu"],
        activation_alpha=[0.25, 0.5, 0.5],
        activation_beta=[0.5],
        clip=0.75,
        input_forget=1,
    )
    sizes = {"w": INPUTS, "r": H}
    weights = [numpy_helper.from_array(np.ones((2, 4 * H, n), "f4"), k) for k, n in sizes.items()]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["t", "b", INPUTS])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["t", 2, "b", H])
    model = helper.make_model(helper.make_graph([node], "model", [x], [y], weights))
    (layer,) = jaxrnn.convert.from_onnx(model)
    layers = {"onnx_directions": layer}
    cells = {
        "mul": keras.layers.GRU(H, "gelu", "hard_sigmoid", return_sequences=True),
        "ave": keras.layers.SimpleRNN(H, "leaky_relu", return_sequences=True),
    }
    for merge, cell in cells.items():
        both = keras.layers.Bidirectional(cell, merge_mode=merge, name=f"keras_{merge}")
        both.build(X.shape)
        layers[both.name] = jaxrnn.convert.from_keras(both)
    return programs.filled(layers)


def every_formula():
    """Each activation that a converter can put into a `Layer`, with values for its parameters."""
    from jaxrnn._bound import _FORMULAS, Formula

    counts = dict.fromkeys(("affine", "hard_sigmoid", "scaled_tanh"), 2)
    for name in ("celu", "elu", "hard_shrink", "leaky_relu", "soft_shrink", "squareplus"):
        counts[name] = 1
    counts["thresholded_relu"] = 1
    return {name: Formula(name, (0.75, 0.25)[: counts.get(name, 0)]) for name in _FORMULAS}


def serialised(export, arguments):
    if export.last_shape:
        shape = jax.export.symbolic_shape(export.last_shape)
        arguments = (*arguments[:-1], jax.ShapeDtypeStruct(shape, arguments[-1].dtype))
    allowed = list(map(jax.export.DisabledSafetyCheck.custom_call, export.calls))
    function = jax.jit(programs_2.with_gradients(export.function))
    exporter = jax.export.export(function, platforms=("cpu", "cuda"), disabled_checks=allowed)
    return exporter(*arguments).serialize()


def write_version_2(fixtures):
    layers = {name: programs_2.own_layer(name) for name in programs_2.OWN_LAYERS}
    layers |= converted_layers()
    (fixtures / "layers.pickle").write_bytes(pickle.dumps(layers))
    printed = {name: repr(layers[name]) for name in programs_2.CONVERTED_LAYERS}
    write_json(fixtures / "converted_layers.json", printed)
    formulas = every_formula()
    (fixtures / "formulas.pickle").write_bytes(pickle.dumps(formulas))
    results = by_path("formulas", programs_2.run_activations(formulas))
    for name, layer in layers.items():
        results |= by_path(name, jax.jit(programs_2.run_layer)(layer, X))

    # An export would otherwise hold the paths of the files that were traced.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_default_matmul_precision", "highest")
    for name, export in programs_2.EXPORTS.items():
        calls = programs_2.calls_of(name, layers)
        data = serialised(export, calls[0])
        (fixtures / f"{name}.exported").write_bytes(data)
        results |= by_path(name, [jax.export.deserialize(data).call(*call) for call in calls])
    return results


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")


# version: the commit that released it, and what writes its files and returns the results
VERSIONS = {"1": ("4ccb9ef", write_version_1), "2": ("bfd67c4", write_version_2)}


def main(version):
    commit, write = VERSIONS[version]
    checkout = Path(jaxrnn.__file__).parents[1]
    head = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    if not head.startswith(commit):
        raise SystemExit(f"{checkout} is not commit {commit}. Set PYTHONPATH.")
    fixtures = Path(__file__).parent / f"version_{version}"
    fixtures.mkdir(exist_ok=True)
    described = {name: interface.describe(name) for name in interface.MODULES}
    write_json(fixtures / "interface.json", described | {"record": interface.describe_record()})
    np.savez_compressed(fixtures / "results.npz", **write(fixtures))


if __name__ == "__main__":
    main(*sys.argv[1:])
