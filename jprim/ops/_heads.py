"""The products of attention, whose query heads come in groups that share a key head.

In the subscripts, q is a query, k a key, h a key head and g a query head in its group.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jprim.core import dtypes
from jprim.ops._products import contract
from jprim.rules.sharding import explicit_sharding


def finite_or_zero(x: Array) -> Array:
    """`x` with 0 for inf and NaN, which a weight of 0 would not keep out of a product."""
    return jnp.where(jnp.isfinite(x), x, 0)


def group_size(heads: Any, key_heads: Any) -> Any:
    return 1 if key_heads == 0 else heads // key_heads


def _grouped(x: Array, axis: int, key: Array) -> Array:
    """`x` with its axis of query heads split in two: the key head, and the place in its group."""
    groups = key.shape[-2], group_size(x.shape[axis], key.shape[-2])
    return x.reshape(*x.shape[:axis], *groups, *x.shape[axis + 1 :])


def pair(query: Array, key: Array, precision: Any) -> Array:
    """The dot product of each query with each key: [..., heads, queries, keys]."""
    *batch, queries, heads, _ = query.shape
    products = contract("...qhgd,...khd->...hgqk", _grouped(query, -2, key), key, precision)
    return products.reshape(*batch, heads, queries, key.shape[-3])


def sum_over_keys(weights: Array, x: Array, query: Array, precision: Any) -> Array:
    """For each query, a weighted sum of `x`, which is laid out like the keys."""
    weights, like = _grouped(weights, -3, x), _grouped(query, -2, x)
    sums = _weighted_sum("...hgqk,...khd->...qhgd", weights, x, like, precision)
    return sums.reshape(*query.shape[:-1], x.shape[-1])


def sum_over_queries(weights: Array, x: Array, key: Array, precision: Any) -> Array:
    """For each key, a weighted sum of `x`, which is laid out like the queries."""
    weights, x = _grouped(weights, -3, key), _grouped(x, -2, key)
    return _weighted_sum("...hgqk,...qhgd->...khd", weights, x, key, precision)


def _weighted_sum(subscripts: str, weights: Array, x: Array, like: Array, precision: Any) -> Array:
    """The product of grouped weights, rounded to x's type, and `x`. It is sharded as `like` is."""
    sharding = explicit_sharding(like)
    if x.dtype != jnp.float16:
        return contract(subscripts, dtypes.cast(weights, x.dtype), x, precision, sharding)
    # Weights over many keys underflow float16, and their gradients can overflow it. So they are
    # rounded as fractions of each example's largest.
    sizes = jnp.abs(finite_or_zero(lax.stop_gradient(weights)))
    peak = sizes.max((-4, -3, -2, -1), initial=2.0**-60)
    fractions = weights / lax.expand_dims(peak, range(peak.ndim, weights.ndim))
    sums = contract(subscripts, dtypes.cast(fractions, x.dtype), x, precision, sharding)
    return sums * lax.expand_dims(peak, range(peak.ndim, sums.ndim))
