"""Keeps the types of operands and gradients right under a mesh."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax

from jprim.core.jaxprs import Aval


def varying_alike(leaves: Sequence[Any]) -> list[Any]:
    """Inside shard_map, marks every operand as varying along the axes that any of them does.

    The transpose of this cast is the sum over devices that a shared weight's gradient needs.
    """
    varying = [_varying_axes(leaf) for leaf in leaves]
    union = frozenset().union(*varying)
    return [
        lax.pcast(leaf, tuple(sorted(union - axes, key=str)), to="varying")
        if union - axes
        else leaf
        for leaf, axes in zip(leaves, varying, strict=True)
    ]


def sharded_like(gradient: Array, operand: Aval) -> Array:
    """`gradient` with the explicit sharding that JAX expects for the cotangent of `operand`."""
    wanted = operand.to_ct_aval().sharding
    if wanted.mesh.explicit_axes and jax.typeof(gradient).sharding != wanted:
        return jax.sharding.reshard(gradient, wanted)
    return gradient


def explicit_sharding(x: Any) -> jax.NamedSharding | None:
    """The sharding in the type of `x`, or None where types carry none."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def gradient_sharding(operand: Any, cotangent: Any) -> Any:
    """The `out_sharding` of a product that gives the gradient of `operand`."""
    # An operand that was never placed on the mesh is replicated.
    return explicit_sharding(operand) or (jax.P() if explicit_sharding(cotangent) else None)


def _varying_axes(x: Any) -> frozenset[str]:
    """The manual mesh axes along which `x` differs from device to device."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)
