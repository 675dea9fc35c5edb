"""mypy accepts right calls of the public functions and modules, and refuses wrong ones."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("mypy")
pytest.importorskip("flax.nnx", exc_type=ImportError)

PRELUDE = """
import jax, jax.numpy as jnp, numpy as np
from flax import linen as nn, nnx
import jaxrnn
from jaxrnn import compat, convert
key, x, rngs = jax.random.key(0), jnp.ones((2, 3, 4)), nnx.Rngs(0)
params = jaxrnn.init_lstm(key, 4, 4)
layer = jaxrnn.Layer(jaxrnn.lstm, params)
cell = nnx.GRUCell(4, 4, rngs=rngs)
def double(x: jax.Array) -> jax.Array: return 2 * x
"""

# In each line, «right|wrong» is a choice between two spellings.
CALLS = """
jaxrnn.nnx.LSTM(4, 4, «num_layers|hiden»=3, rngs=rngs)
jaxrnn.nnx.LSTM(4, 4«, rngs=rngs|»)
jaxrnn.nnx.LSTM(4, 4, dropout=«0.1|"0.1"», kernel_init=jax.nn.initializers.zeros, rngs=rngs)
jaxrnn.nnx.GRU(4, 4, «reset_after|peephole»=True, dtype=jnp.bfloat16, rngs=rngs)
jaxrnn.nnx.SimpleRNN(4, 4, activation=«"relu"|"rleu"», rngs=rngs)
jaxrnn.nnx.GRU(4, 4, rngs=rngs)(x, «lengths|seq_lengths»=[1, 2])
jaxrnn.nnx.RNN(cell, «time_major|time_mayor»=True, implementation="native")
jaxrnn.nnx.RNN(cell)(x, «seq_lengths|lengths»=np.array([1, 2]))
jaxrnn.nnx.Bidirectional(nnx.RNN(cell), nnx.RNN(cell))(x, «resets|mask»=x > 0)
jaxrnn.linen.LSTM(4, «proj_size|hiden»=3, name="encoder")
jaxrnn.linen.GRU(4, merge=«"sum"|"add"»)
jaxrnn.linen.SimpleRNN(«4|4.0», activation=jax.nn.gelu)
jaxrnn.linen.RNN(nn.GRUCell(4), implementation=«"xla"|"cudnn"»)
jaxrnn.init_gru(key, 4, 4, «bidirectional|bidirection»=True)
jaxrnn.lstm(«params, x|x, params», (x, x), lengths=[1, 2], precision="highest")
jaxrnn.lstm(params, np.ones((3, 4)), gate_activation=(double, double«, double|»))[1].h
jaxrnn.gru([[{"input": x, "recurrent": x}]], x, implementation=«None|"fast"»)
jaxrnn.rnn(params[0][0], x, activation=«jnp.sin|"sin"»)
jaxrnn.zero_state(layer, «2|"2"», out_sharding=jax.P(None, "data"))
jaxrnn.Layer(jaxrnn.gru, params, name="first", «reset_after|reset_before»=False)
layer(x, «lengths|length»=[1, 2])
jaxrnn.fuse(double, implementation=«"native"|"fused"»)
jaxrnn.fuse(double)(«x|x, x»)
jaxrnn.fuse(«chunk_size|chunks»=2)(double)(x)
jaxrnn.fuse(chunk_size=2)(double)(«x|x, x»)
jaxrnn.compare(double, x).forward.«error|eror»
jaxrnn.scan(lambda h, x: (h + x, h), x[0], x, «chunk_size|chunks»=2)
jaxrnn.explain(double, x)[0].«kernel|kernal»
jaxrnn.sequence_expand({"a": x}, [1, 2], implementation=«"xla"|"numpy"»)
jaxrnn.sequence_pad(x, «[0, 1, 2]|None»)
jaxrnn.sequence_unpad(x, np.array([1, 2]), total_rows=«3|3.0»)
jaxrnn.expanded_offsets([0, 2], «2|{"a": 2}»)
compat.sequence_expand(x, [], «[[0, 1, 2]]|2»)
compat.lstm(x, x, x, x, [3, 3], 4, 4, 1, 0.0, False, implementation=«None|"cudnn"»)
convert.from_torch({"weight_ih": x}, «time_major|batch_first»=True, name="first")
convert.from_paddle({"weight_ih": x}, activation=«"relu"|"ReLU"»)
convert.from_flax(«cell|params»)
convert.from_keras(object(), time_major=«True|"yes"»)
convert.from_onnx(«"model.onnx"|b""»)
convert.to_onnx(«layer|params»)
convert.to_flax(«layer|cell»)
convert.to_torch(«params|x», prefix="encoder.")
""".strip().splitlines()


def test_mypy_refuses_exactly_the_wrong_calls(tmp_path):
    right, wrong = ([re.sub(r"«(.*)\|(.*)»", side, c) for c in CALLS] for side in (r"\1", r"\2"))
    lines = [*PRELUDE.splitlines(), *right, *wrong]
    (program := tmp_path / "calls.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    folder = Path(__file__).parents[2]  # for the checkout's package, and for mypy's cache
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    refused = {lines[int(n) - 1] for n in re.findall(r"calls\.py:(\d+): error", report)}
    assert refused == set(wrong), report
