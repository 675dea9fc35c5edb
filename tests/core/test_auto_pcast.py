"""Under `jax_auto_pcast=False`, the layers and fused loops cast their own constants.

JAX itself cannot yet differentiate `tanh` in that mode, so these tests are of the values.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FORWARD, assert_close, compile_with, make_problem
from jax.sharding import PartitionSpec as P

import jaxrnn


def check_on_shards(function, specs, *arguments):
    expected = jax.jit(function)(*arguments)
    devices = jax.devices() if jax.device_count() > 1 else jax.devices("cpu")
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=devices[:2])
    with jax.set_mesh(mesh), jax.auto_pcast(False):
        mapped = jax.shard_map(function, in_specs=specs, out_specs=P("data"))
        placed = jax.device_put(arguments, specs)
        assert_close(compile_with([FORWARD], mapped, *placed)(*placed), expected, 1e-5)


@pytest.mark.parametrize("options", [{}, {"directions": 2, "proj_size": 3, "peephole": True}])
def test_a_layer(options):
    problem = make_problem("lstm", batch=4, lengths=[5, 4, 0, 1], resets=True, **options)

    def layer(params, x, lengths, resets):
        fixed = {"precision": "highest", "implementation": "native"}
        return jaxrnn.lstm(params, x, lengths=lengths, resets=resets, **fixed)[0]

    arguments = problem.params, problem.x, np.asarray(problem.lengths), problem.resets
    check_on_shards(layer, (P(), *[P("data")] * 3), *arguments)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_fused_loop(chunk_size):
    rng = np.random.default_rng(0)
    r, bias, h, xs = (rng.normal(0, 0.3, s).astype("f4") for s in ((8, 8), 8, (4, 8), (6, 4, 8)))

    def loop(r, bias, h, xs):
        if axes := tuple(jax.typeof(h).mat.varying):
            r, bias = jax.lax.pcast((r, bias), axes, to="varying")

        def step(carry, x):
            h, c = carry
            a = jnp.dot(h, r, precision="highest") + x + bias[None]
            c = jnp.where(x[:, :1] > x[:, 1:2], c, jnp.tanh(a) * c + h)
            return (jnp.tanh(c), c), None

        return jax.lax.scan(step, (h, -h), xs)[0][0]

    specs = P(), P(), P("data"), P(None, "data")
    fused = jaxrnn.fuse(loop, implementation="native", chunk_size=chunk_size)
    check_on_shards(fused, specs, r, bias, h, xs)
