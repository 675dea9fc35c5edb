"""Writes `version_1/` with the release itself: a built checkout of commit 4ccb9ef.

    JAX_PLATFORMS=cpu PYTHONPATH=<that checkout>:tests python tests/released/write_fixtures.py

If a test of these files fails, users' programs and files fail too: mend the code, not the files.
"""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as orbax
from released import interface, programs
from released.programs import FIXTURES, by_path

import jaxrnn


def saved_state(shapes):
    def value(seed, a):
        if a.dtype == np.float32:
            return programs.numbers(*a.shape, seed=seed)
        return np.uint32(seed) if a.dtype == np.uint32 else jax.random.key(seed)

    leaves, structure = jax.tree.flatten(shapes)
    return jax.device_put(structure.unflatten([value(*item) for item in enumerate(leaves)]))


def main():
    if jaxrnn.Weights.__module__ != "jaxrnn._params":
        raise SystemExit(f"{Path(jaxrnn.__file__).parent} is not commit 4ccb9ef. Set PYTHONPATH.")
    FIXTURES.mkdir(exist_ok=True)
    described = {name: interface.describe(name) for name in interface.MODULES}
    described["record"] = interface.describe_record()
    (FIXTURES / "interface.json").write_text(json.dumps(described, indent=1) + "\n")

    layers = {name: programs.make_layer(name) for name in programs.LAYERS}
    (FIXTURES / "layers.pickle").write_bytes(pickle.dumps(layers))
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
        shutil.make_archive(FIXTURES / "orbax", "zip", folder)
    np.savez_compressed(FIXTURES / "results.npz", **results)


if __name__ == "__main__":
    main()
