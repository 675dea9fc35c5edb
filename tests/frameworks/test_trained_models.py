"""Published models, read from the files of the packages in `trained-models.txt`."""

import importlib.metadata
import string
import warnings

import numpy as np
import pytest
from agreement import assert_agree, normal
from helpers import assert_close, assert_same_bits

from jaxrnn.convert import from_onnx, from_torch


def packaged(distribution, path):
    try:
        return str(importlib.metadata.distribution(distribution).locate_file(path))
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs the model in {distribution}")


def test_silero_vad_matches_onnxruntime():
    onnx, runtime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    path = packaged("silero-vad", "silero_vad/data/silero_vad_16k_sequence.onnx")
    model = onnx.load(path)
    (node,) = (node for node in model.graph.node if node.op_type == "LSTM")
    taps = [node.input[0], *node.output]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, taps[:2]))
    session = runtime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    h, c = normal(2, 1, 1, 128) / 10
    x, y, *state = session.run(taps, {"input": normal(20, 576) / 10, "h": h, "c": c})
    (layer,) = from_onnx(path)
    assert_close(layer(x, (h, c), time_major=True), (y[:, 0], state), 1e-5)


def test_silero_vad_with_computed_weights_inside_if_nodes():
    torch, _ = map(pytest.importorskip, ("torch", "onnx"))
    path = packaged("silero-vad", "silero_vad/data/silero_vad.onnx")
    if not importlib.metadata.version("silero-vad").startswith("6.2."):
        pytest.skip("needs silero-vad 6.2: later versions of this file have no LSTM node")
    layers = from_onnx(path)
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        saved = torch.jit.load(
            packaged("silero-vad", "silero_vad/data/silero_vad.jit")
        ).state_dict()
    # Each sampling rate has one node that starts from zero and one that takes a state.
    narrow, wide = (from_torch(saved, f"{net}.decoder.rnn.") for net in ("_model_8k", "_model"))
    assert_same_bits(layers, [narrow, narrow, wide, wide])


def test_resemblyzer_matches_torch():
    torch = pytest.importorskip("torch")
    path = packaged("resemblyzer", "resemblyzer/pretrained.pt")
    saved = torch.load(path, map_location="cpu", weights_only=True)["model_state"]
    module = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(40, 256, 3, batch_first=True)}).double()
    assert not module.load_state_dict(saved, strict=False).missing_keys
    x = normal(2, 40, 40) ** 2 / 100  # Like a mel spectrogram, it is not negative.
    with torch.no_grad():
        y, (h, _) = module["lstm"](torch.tensor(x).double())
    ours, state = from_torch(saved, "lstm.")(x)
    assert_agree((ours, state.h), (y.numpy(), h.numpy()))


def test_g2p_en_pronounces_words():
    with np.load(packaged("g2p-en", "g2p_en/checkpoint20.npz")) as archive:
        saved = dict(archive)
    renamed = {k.replace("_w_", ".weight_").replace("_b_", ".bias_"): v for k, v in saved.items()}
    encoder, decoder = from_torch(renamed, "enc."), from_torch(renamed, "dec.")
    letters, start, end = "__$" + string.ascii_lowercase, 2, 3
    phonemes = {end: "$", 8: "AE1", 22: "B", 39: "IH1", 45: "K", 57: "R", 60: "T"}
    words = ["cat$__", "brick$"]

    x = saved["enc_emb"][[[letters.index(letter) for letter in word] for word in words]]
    _, state = encoder(x, lengths=[word.index("$") + 1 for word in words])
    tokens, spoken = np.full((2, 1), start), []
    for _ in range(5):
        y, state = decoder(saved["dec_emb"][tokens], state)
        tokens = (np.asarray(y) @ saved["fc_w"].T + saved["fc_b"]).argmax(-1)
        spoken.append(tokens[:, 0])
    said = [" ".join(phonemes.get(token, "?") for token in row) for row in np.transpose(spoken)]
    assert [sounds.partition(" $")[0] for sounds in said] == ["K AE1 T", "B R IH1 K"]
