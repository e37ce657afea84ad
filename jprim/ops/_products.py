"""What the ops that multiply matrices share: the product itself, and the checks of its options."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jprim import shapes
from jprim.core import dtypes
from jprim.core.checks import Spec


def contract(
    subscripts: str,
    a: Array,
    b: Array,
    precision: Any,
    out_sharding: Any = None,
    rounded: bool = False,
) -> Array:
    """`jnp.einsum` of two operands. Half types go in as they are, and are summed in float32.

    That is the result's type too, unless it is `rounded`.
    """
    dtype = common_dtype(a, b)
    # XLA turns a product with a vector into a sum of terms that have the result's type.
    widens = dtypes.is_half(dtype) and not (rounded and _are_matrices(subscripts, a, b))
    product = jnp.einsum(
        subscripts,
        dtypes.cast(a, dtype),
        dtypes.cast(b, dtype),
        precision=precision,
        preferred_element_type=jnp.float32 if widens else None,
        out_sharding=out_sharding,
    )
    return dtypes.cast(product, dtype) if rounded else product


def _are_matrices(subscripts: str, a: Array, b: Array) -> bool:
    """Whether each operand has more than one row, along the axes that the other lacks."""
    left, right = subscripts.split("->")[0].replace("...", "").split(",")
    return all(
        any(x.shape[own.index(letter) - len(own)] != 1 for letter in set(own) - set(other))
        for x, own, other in ((a, left, right), (b, right, left))
    )


def common_dtype(*operands: Any) -> Any:
    # Shape rules hold the caller to strict promotion. Inside an op, a cotangent may be wider.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*operands)


def summed_to(grad: Array, operand: Array | Spec) -> Array:
    """The gradient of an operand that was broadcast to the shape of `grad`."""
    axes = shapes.reduce_axes(grad.shape, operand.shape)
    return dtypes.widened(grad).sum(axes).reshape(operand.shape)


_PRECISION_NAMES = (
    "default",
    "high",
    "highest",
    "fastest",
    "bfloat16",
    "bfloat16_3x",
    "tensorfloat32",
    "float32",
)


def is_algorithm(precision: Any) -> bool:
    return isinstance(precision, (lax.DotAlgorithm, lax.DotAlgorithmPreset)) or (
        precision in lax.DotAlgorithmPreset.__members__
    )


def check_precision(precision: Any, takes_algorithms: bool = True) -> None:
    """A level, a pair of levels, or for a matrix product one of `lax.dot_general`'s algorithms."""
    levels = precision if isinstance(precision, tuple) and len(precision) == 2 else (precision,)
    if precision is None or (is_algorithm(precision) and takes_algorithms):
        return
    if not all(isinstance(level, lax.Precision) or level in _PRECISION_NAMES for level in levels):
        raise ValueError(
            f"precision is {precision!r}, but must be None, 'default', 'high', 'highest', "
            "a lax.Precision, or a pair of these."
        )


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
