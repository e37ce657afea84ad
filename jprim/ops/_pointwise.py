"""What the activations and the other elementwise ops share."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def of_one_rank(*operands: ArrayLike) -> list[Array]:
    """The operands with leading ones added, so that combining them promotes no rank."""
    rank = max(map(jnp.ndim, operands))
    return [lax.broadcast_to_rank(x, rank) for x in operands]


def nan_or_one(x: Array) -> Array:
    """A factor that carries a NaN into a derivative which only compares `x`, and so loses it."""
    return jnp.where(jnp.isnan(x), x, 1)
