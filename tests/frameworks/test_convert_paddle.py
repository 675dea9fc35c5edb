"""`from_paddle` against Paddle's recorded values, and against Paddle where it is installed."""

import json
import pickle
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agree, normal
from helpers import assert_close, assert_same_bits

from jaxrnn.convert import from_paddle

DATA = Path(__file__).parents[1] / "data"
with np.load(DATA / "paddle_rnn.npz") as archive:
    RECORDED = dict(archive)
X = normal(3, 5, 7)


def check_recorded(layer, case):
    def present(*names):
        return [RECORDED[f"{case}/{name}"] for name in names if f"{case}/{name}" in RECORDED]

    state, (lengths, *_) = present("h0", "c0"), [*present("lengths"), None]
    state = state[0] if len(state) == 1 else state or None
    assert_close(layer(*present("x"), state, lengths=lengths), present("y", "hn", "cn"), 1e-12)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("case", json.loads(str(RECORDED["meta"]))["cases"])
def test_recorded_cases(case):
    check_recorded(from_paddle(RECORDED, f"{case}/param/"), case)


@pytest.mark.usefixtures("x64")
def test_a_saved_projection_is_read_from_its_cells():
    saved = pickle.loads((DATA / "paddle_lstm_2l_bi_proj.pdparams").read_bytes())
    check_recorded(from_paddle(saved), "lstm_2l_bi_proj")
    nested = {f"encoder.{key}": value for key, value in saved.items()}
    with pytest.raises(ValueError, match=r"prefixes that exist are 'encoder\.'\.$"):
        from_paddle(nested)


@pytest.fixture(scope="module")
def paddle():
    with warnings.catch_warnings(action="ignore"):
        paddle = pytest.importorskip("paddle")
    paddle.disable_signal_handler()
    paddle.seed(0)
    return paddle


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda nn: nn.LSTM(7, 4, 2, direction="bidirect", proj_size=2), {}),
        (lambda nn: nn.GRU(7, 4, 2), {}),
        (lambda nn: nn.SimpleRNN(7, 4, activation="relu"), {"activation": "relu"}),
        (
            lambda nn: nn.RNN(nn.LSTMCell(7, 4, bias_ih_attr=False), is_reverse=True),
            {"reverse": True},
        ),
        (lambda nn: nn.BiRNN(nn.GRUCell(7, 4), nn.GRUCell(7, 4)), {}),
    ],
    ids=["LSTM", "GRU", "SimpleRNN", "RNN", "BiRNN"],
)
def test_layers_within_a_model(paddle, make, options):
    model = paddle.nn.LayerDict({"head": paddle.nn.Linear(2, 2), "rnn": make(paddle.nn)})
    y, _ = from_paddle(model.state_dict(), "rnn.", **options)(X)
    assert_agree(y, model["rnn"](paddle.to_tensor(X))[0].numpy())


def test_bfloat16(paddle):
    tensors = {k: v.astype("bfloat16") for k, v in paddle.nn.GRUCell(7, 4).state_dict().items()}
    widened = from_paddle({key: value.astype("float32") for key, value in tensors.items()})
    assert_same_bits(from_paddle(tensors), jax.tree.map(lambda a: a.astype(jnp.bfloat16), widened))
