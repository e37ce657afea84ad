"""The bits that all of `jax.random` is made from."""

import jax
import jax.numpy as jnp
from jax import Array

from jprim.define import private_op


@private_op
def random_bits(keys: Array, *, shape: tuple[int, ...], width: int) -> Array:
    """Unsigned integers of `width` bits: an array of that `shape` for each key."""

    def draw(key: Array) -> Array:
        return jax.random.bits(key, shape, jnp.dtype(f"uint{width}"))

    return jax.vmap(draw)(keys.ravel()).reshape(*keys.shape, *shape)
