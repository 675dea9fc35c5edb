"""The Flax modules against what format version 1 wrote in released/."""

import shutil

import jax
import numpy as np
import pytest
from released import programs
from released.programs import FIXTURES
from released.promises import assert_as_released, assert_same_interface

pytest.importorskip("flax")


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_names_and_parameters_stay(api):
    assert_same_interface(f"jaxrnn.{api}")


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_an_orbax_checkpoint_opens_and_gives_the_same_results(api, tmp_path):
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
    results = programs.run_flax(models, saved)
    # Version 1 gave zeros past the lengths, where the stand-ins now give Flax's values.
    within = np.arange(programs.T) < programs.LENGTHS[:, None]
    results["stand_ins"] = np.where(within[..., None], results["stand_ins"], np.float32(0))
    assert_as_released(api, results)
