"""What the ops that multiply matrices share: the product itself, and the checks of its options."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jprim import dtypes, shapes
from jprim.checks import Spec


def contract(
    subscripts: str, a: Array, b: Array, precision: Any, out_sharding: Any = None
) -> Array:
    """`jnp.einsum` of two operands. Half types go in as they are, and come out as float32."""
    dtype = common_dtype(a, b)
    return jnp.einsum(
        subscripts,
        dtypes.cast(a, dtype),
        dtypes.cast(b, dtype),
        precision=precision,
        preferred_element_type=jnp.float32 if dtypes.is_half(dtype) else None,
        out_sharding=out_sharding,
    )


def common_dtype(*operands: Any) -> Any:
    # Shape rules hold the caller to strict promotion. Inside an op, a cotangent may be wider.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*operands)


def summed_to(grad: Array, operand: Array | Spec) -> Array:
    """The gradient of an operand that was broadcast to the shape of `grad`."""
    axes = shapes.reduce_axes(grad.shape, operand.shape)
    return dtypes.widened(grad).sum(axes).reshape(operand.shape)


def check_precision(precision: Any) -> None:
    if precision is None:
        return
    vector = Spec((1,), jnp.float32)
    try:
        jax.eval_shape(functools.partial(lax.dot, precision=precision), vector, vector)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision is {precision!r}, but must be None, 'default', 'high', 'highest', "
            "or another precision that jax.lax.dot_general takes."
        ) from None


def check_out_sharding(out_sharding: Any, shape: shapes.Shape) -> None:
    if out_sharding is None:
        return
    if isinstance(out_sharding, NamedSharding):
        mesh, spec = out_sharding.mesh, out_sharding.spec
    elif isinstance(out_sharding, PartitionSpec):
        mesh, spec = jax.sharding.get_abstract_mesh(), out_sharding
    else:
        raise ValueError(
            f"out_sharding is {out_sharding!r}, but must be a PartitionSpec or a NamedSharding."
        )
    if len(spec) > len(shape):
        raise ValueError(
            f"out_sharding is {spec}, but the result has shape {shape}: name fewer axes."
        )
    if mesh.empty or not set(jax.tree.leaves(tuple(spec))) <= set(mesh.explicit_axes):
        raise ValueError(
            f"out_sharding is {spec}, but the mesh's explicit axes are {mesh.explicit_axes}: "
            "call jax.set_mesh with a mesh that has the named axes, of AxisType.Explicit."
        )
