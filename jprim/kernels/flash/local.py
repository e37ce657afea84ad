"""Runs a library's kernel in a `shard_map` that splits nothing.

That turns off `check_vma`, which these Pallas kernels fail. It also tells JAX's call of cuDNN that
there is nothing to partition. Otherwise it would ask for devices, which jprim is not given.
"""

from typing import Any

import jax

from jprim import _compat
from jprim.core.call import Hook, pick, spread


def on_this_device(fn: Hook) -> Hook:
    def run(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        is_array = [isinstance(leaf, jax.Array) for leaf in leaves]
        arrays = pick(leaves, is_array)

        def apply(arrays: list[Any]) -> Any:
            args, kwargs = jax.tree.unflatten(tree, spread(arrays, is_array, leaves))
            return fn(*args, **kwargs)

        meshes = jax.sharding.get_abstract_mesh(), jax.typeof(arrays[0]).sharding.mesh
        mesh = meshes[1] if meshes[0].empty else meshes[0]
        if mesh.size > 1 and not mesh.manual_axes:
            # XLA has already cut the batch, and asks for the program of one shard.
            return apply(arrays)
        if mesh.empty:
            mesh = jax.sharding.AbstractMesh((1,), ("device",), (jax.sharding.AxisType.Auto,))
        if mesh.explicit_axes:
            arrays = jax.sharding.reshard(arrays, jax.NamedSharding(mesh, jax.P()))
        mapped = jax.shard_map(apply, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        with jax.sharding.use_abstract_mesh(_compat.mesh_for_shard_map(mesh)):
            results = mapped(arrays)
        if mesh.manual_axes:
            return jax.sharding.reshard(results, jax.NamedSharding(mesh, jax.P()))
        return results

    return run
