"""Inside a scan, XLA for a GPU compiles each kernel, and calls it once: see `_core/loop_calls.py`.

The fused loops start from `x[0]`, which is a slice of another operand.
"""

import jax
import jax.numpy as jnp
import pytest
from described_h200 import as_a_user_compiles, compiled
from helpers import FORWARD, kernels
from jax import lax

import jaxrnn

WINDOWS, T, B, H = 3, 300, 64, 256
XS = jax.ShapeDtypeStruct((WINDOWS, T, B, H), jnp.float32)
R = jax.ShapeDtypeStruct((H, H), jnp.float32)


@pytest.fixture(autouse=True)
def h200():
    with as_a_user_compiles():
        yield


def test_a_layer_whose_outputs_are_stacked_and_read():
    def model(params, xs):
        def window(state, x):
            y, state = jaxrnn.lstm(params, x, state, time_major=True)
            return state, (y, y.sum(), state)

        return lax.scan(window, jaxrnn.LSTMState(*jnp.zeros((2, 1, B, H))), xs)

    params = jax.eval_shape(lambda: jaxrnn.init_lstm(jax.random.key(0), H, H))
    assert kernels(compiled(model, (params, XS))) == [FORWARD]


@pytest.mark.parametrize("fused_around_grad", [False, True])
def test_a_fused_loop_whose_residuals_are_stacked(fused_around_grad):
    def loss(r, xs):
        def window(x):
            return lax.scan(lambda h, x: (jnp.tanh(x + h @ r),) * 2, x[0], x)[1]

        return (lax.map(window, xs) ** 2).sum()

    inside, around = jax.grad(jaxrnn.fuse(loss), (0, 1)), jaxrnn.fuse(jax.grad(loss, (0, 1)))
    program = compiled(around if fused_around_grad else inside, (R, XS))
    assert len(kernels(program)) == 2


def test_a_row_kernel():
    def window(x):
        y = lax.scan(lambda h, x: (jax.nn.softmax(jnp.roll(h, 1, -1) + x),) * 2, x[0], x)[1]
        return y, y.max()

    program = compiled(jaxrnn.fuse(lambda xs: lax.map(window, xs)), (XS,))
    assert program.as_text().count('custom_call_target="jaxrnn_rows"') == 1
