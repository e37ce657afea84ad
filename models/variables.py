"""A network's weights and running statistics, in linen's form."""

import math
from typing import Any, TypeAlias

import jax
import numpy as np

# variables[collection][layer][part], where a collection is "params" or "batch_stats".
Variables: TypeAlias = dict[str, Any]


def initialized(shapes: Any) -> Any:
    """Initial values from NumPy. Flax's initializers take longer to compile than a step."""
    rng = np.random.default_rng(0)

    def array(path: Any, x: Any) -> Any:
        name = jax.tree_util.keystr(path)
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.key(rng.integers(2**31))
        if x.ndim > 1 and "bias" not in name:
            spread = math.prod(x.shape[:-1]) ** -0.5
            return (spread * rng.standard_normal(x.shape, np.float32)).astype(x.dtype)
        return np.full(x.shape, "scale" in name or "var" in name, x.dtype)

    return jax.device_put(jax.tree.map_with_path(array, shapes))


def channels_first(tree: Any) -> Any:
    """The variables or gradients with each kernel of a convolution as [out, in, height, width]."""
    return jax.tree.map(lambda x: x.transpose(3, 2, 0, 1) if x.ndim == 4 else x, tree)
