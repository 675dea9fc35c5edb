"""Every array argument, as a big-endian NumPy array and as a PyTorch tensor."""

import jax
import numpy as np
import pytest
from flax_apis import INPUTS, each_api
from helpers import assert_same_bits, make_problem

import jaxrnn
from jaxrnn import compat

P = make_problem(inputs=INPUTS, hidden=4, layers=2, lengths=[5, 0, 2])
FLAT = np.linspace(-1, 1, compat.get_num_params_in_lstm(INPUTS, 4, 2, False), dtype="f4")
OFFSETS, FILL = np.array([0, 1, 3]), np.array(2.5, "f4")
CALLS = {
    "lstm": (
        lambda params, x, state, lengths, key: jaxrnn.lstm(
            params, x, state, lengths=lengths, dropout=0.5, key=key
        ),
        (*P.arguments[:4], np.uint32([0, 7])),
    ),
    "compat.lstm": (
        lambda *arrays: compat.lstm(*arrays, INPUTS, 4, 2, 0.0, False),
        (P.x, *P.state, FLAT, P.lengths),
    ),
    "expand": (
        lambda x, repeats, offsets, fill: jaxrnn.sequence_expand(
            x, repeats, offsets=offsets, total_rows=9, fill_value=fill
        ),
        (P.x, np.array([2, 1]), OFFSETS, FILL),
    ),
    "pad": (lambda x, o, fill: jaxrnn.sequence_pad(x, o, fill_value=fill), (P.x, OFFSETS, FILL)),
    "unpad": (jaxrnn.sequence_unpad, (P.x, P.lengths)),
    "paddle": (lambda *a: compat.sequence_expand(*a)[0], (P.x, [OFFSETS], [OFFSETS])),
}


def big_endian(tree):
    return jax.tree.map(lambda a: a.astype(a.dtype.newbyteorder(">")), tree)


@pytest.mark.parametrize("name", CALLS)
def test_big_endian_arrays(name):
    function, arguments = CALLS[name]
    assert_same_bits(function(*big_endian(arguments)), function(*arguments))


def test_a_big_endian_dtype():
    assert jaxrnn.lstm(P.params, P.x, dtype=">f2")[0].dtype == np.float16


@each_api
@pytest.mark.parametrize("stand_in", [False, True])
def test_flax_modules(api, stand_in):
    module = api.ours.RNN(api.module(api.flax.GRUCell)) if stand_in else api.module(api.ours.GRU)
    model, h = api.model(module, P.x), P.state.h[:1]

    def run(x, h, lengths):
        if stand_in:
            return model.apply(model.params, x, initial_carry=h[0], seq_lengths=lengths)
        return model.apply(model.params, x, h, lengths=lengths)

    assert_same_bits(run(*big_endian((P.x, h, P.lengths))), run(P.x, h, P.lengths))
    torch = pytest.importorskip("torch")
    for x, start in [
        (torch.tensor(P.x, requires_grad=True), h),
        (P.x, torch.ones(h.shape, requires_grad=True)),
    ]:
        with pytest.raises(TypeError, match=r"requires a gradient.*detach\(\)"):
            run(x, start, P.lengths)


@pytest.mark.parametrize("name", CALLS)
def test_a_tensor_that_requires_a_gradient_is_to_be_detached(name):
    torch = pytest.importorskip("torch")
    function, arguments = CALLS[name]
    leaves, structure = jax.tree.flatten(arguments)
    for i in (i for i, a in enumerate(leaves) if a.dtype == np.float32):
        tensor = torch.tensor(leaves[i], requires_grad=True)
        with pytest.raises(TypeError, match=r"\w: \S+ is a PyTorch tensor that.*detach\(\)"):
            function(*structure.unflatten([*leaves[:i], tensor, *leaves[i + 1 :]]))
    detached = jax.tree.map(lambda a: torch.tensor(a) if a.dtype != np.uint32 else a, arguments)
    assert_same_bits(function(*detached), function(*arguments))


def test_a_tensor_that_numpy_cannot_read_says_why():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=r"lstm: x is .* NumPy can read: .*BFloat16"):
        jaxrnn.lstm(P.params, torch.tensor(P.x).bfloat16())
