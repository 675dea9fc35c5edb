"""Parameter trees are a stored format: ours must keep loading, and so must Flax's.

Each `data/flax_*.msgpack` holds a module's `params`, an input `x`, and the float64 oracle's `y`.
If one stops loading, users' checkpoints have too: mend the module, not the file.
"""

from pathlib import Path

import jax
import numpy as np
import pytest
from agreement import assert_agree, normal
from flax_apis import HIDDEN, INPUTS, Nnx, each_api, nnx, serialization

import jaxrnn

DATA = Path(__file__).parents[1] / "data"
SAVED = {
    "lstm": ("LSTM", {"bidirectional": True, "proj_size": 2, "peephole": True}),
    "gru": ("GRU", {"bidirectional": True}),
    "simple_rnn": ("SimpleRNN", {}),
}
X = normal(3, 5, INPUTS)


def through_orbax(saved, target, folder):
    orbax = pytest.importorskip("orbax.checkpoint")
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", target)


def through_bytes(saved, target, folder):
    return serialization.from_bytes(target, serialization.to_bytes(saved))


@each_api
@pytest.mark.parametrize("file", SAVED)
def test_a_saved_checkpoint_still_loads(api, file):
    name, options = SAVED[file]
    saved = serialization.msgpack_restore((DATA / f"flax_{file}.msgpack").read_bytes())
    model = api.model(api.module(getattr(api.ours, name), HIDDEN, 2, **options), saved["x"])
    assert jax.tree.map(np.shape, model.params) == jax.tree.map(np.shape, saved["params"])
    assert_agree(model.apply(saved["params"], saved["x"])[0], saved["y"])


@each_api
@pytest.mark.parametrize("store", [through_orbax, through_bytes])
def test_plain_flaxs_checkpoint_loads_into_the_stand_ins(api, store, tmp_path):
    def model(lib):
        rnns = [lib.RNN(api.module(api.flax.GRUCell)) for _ in range(2)]
        return api.model(lib.Bidirectional(*rnns), X)

    theirs, ours = model(api.flax), model(api.ours)
    restored = store(theirs.params, jax.tree.map(np.zeros_like, ours.params), tmp_path)
    assert_agree(jax.jit(ours.apply)(restored, X), jax.jit(theirs.apply)(theirs.params, X))


def test_the_stand_ins_have_all_of_flaxs_nnx_state():
    def state(lib):
        rnns = [lib.RNN(Nnx.module(nnx.LSTMCell)) for _ in range(2)]
        return jax.tree.structure(nnx.state(lib.Bidirectional(*rnns)))

    assert state(jaxrnn.nnx) == state(nnx)


def test_orbax_restores_an_nnx_stack_with_its_dropout_stream(tmp_path):
    def make(seed):
        return jaxrnn.nnx.SimpleRNN(INPUTS, HIDDEN, 2, dropout=0.5, rngs=nnx.Rngs(seed))

    module = make(0)
    graphdef, abstract = nnx.split(nnx.eval_shape(lambda: make(1)))
    assert set(abstract) == {"layer_0", "layer_1", "rngs"}
    restored = nnx.merge(graphdef, through_orbax(nnx.state(module), abstract, tmp_path))
    assert_agree(restored(X), module(X), 0)
