"""XLA's CUDA compiler, aimed at H100s that are only described. It needs the `h100` extra."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from jprim.lowering import target

H100 = """
gpu_device_info {
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84942979072
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
runtime_version { major: 12 minor: 9 }
"""
OPTIONS = {"xla_gpu_autotune_level": "0"}


@functools.cache
def devices(count: int = 1) -> list[Any]:
    # Otherwise the plugin would look for a real device.
    jax.config.update("jax_platforms", "cpu")
    described = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology=f"1x1x{count}"
    )
    return described.devices


def mesh(**sizes: int) -> jax.sharding.Mesh:
    """A mesh of H100s whose axes XLA shards along by itself, as in `mesh(data=2, model=4)`."""
    shape = tuple(sizes.values())
    return jax.sharding.Mesh(np.reshape(devices(int(np.prod(shape))), shape), tuple(sizes))


def compiled(fn: Callable[..., Any], *args: Any, **jit_options: Any) -> jax.stages.Compiled:
    """`fn` compiled for arrays or ShapeDtypeStructs: on one H100, unless sharded over a `mesh`."""
    one = jax.sharding.SingleDeviceSharding(devices()[0])

    def spec(x: Any) -> jax.ShapeDtypeStruct:
        is_placed = isinstance(x, jax.ShapeDtypeStruct) and x.sharding is not None
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if is_placed else one)

    # On a machine with an H100, that is the default device while `fn` is traced. JAX's own setting
    # would put constants on it, which this one cannot hold.
    with mock.patch.object(target, "_default_device", lambda: devices()[0]):
        lowered = jax.jit(fn, **jit_options).lower(*jax.tree.map(spec, args))
    return lowered.compile(OPTIONS)
