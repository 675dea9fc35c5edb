"""Programs that XLA compiles for an H200 from a description of the card, and never runs.

JAX's CUDA plugin is enough for that. On a machine with no GPU, set `JAX_PLATFORMS=cpu`, or the
plugin refuses to load.
"""

import contextlib

import jax
import pytest
from cards import CARDS, as_if_on
from jax.experimental import topologies

# XLA's GpuTargetConfigProto.
H200 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H200"
dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 151397597184 memory_bandwidth: 4800000000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
}
"""


@contextlib.contextmanager
def as_a_user_compiles():
    pytest.importorskip("jax_cuda13_plugin", reason="needs JAX's plugin for CUDA 13")
    was = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    with as_if_on(CARDS["h100"]), jax.default_matmul_precision("default"):
        yield
    jax.config.update("jax_disable_most_optimizations", was)


def compiled(fn, arguments):
    (card,) = topologies.get_topology_desc("", "cuda", target_config=H200, topology="1x1x1").devices
    on_the_card = jax.jit(fn, in_shardings=jax.sharding.SingleDeviceSharding(card))
    return on_the_card.lower(*jax.eval_shape(lambda *a: a, *arguments)).compile()
