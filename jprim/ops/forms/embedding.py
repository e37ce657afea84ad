"""The gradient of a half-precision table, summed in float32 without a float32 table."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.core import dtypes
from jprim.core.checks import Spec
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, Names, wide_indices
from jprim.ops.indexing import embedding, embedding_backward
from jprim.rules.sharding import explicit_sharding

# Across devices, this many parts of the batch are summed apart, and added as half precision.
_MOST_PARTS = 8


def _row_sums(grad: Array, ids: Array, rows: int) -> Array:
    """For each row, the sum of the gradients of its ids. It gathers in the first one's place."""
    places = lax.iota(jnp.int32, ids.size)
    first = jnp.full(rows, ids.size, jnp.int32).at[ids].min(places, mode="drop")
    slots = first.at[ids].get(mode="fill", fill_value=ids.size)
    sums = jnp.zeros_like(grad, jnp.float32).at[slots].add(dtypes.widened(grad), mode="drop")
    return dtypes.cast(sums.at[first].get(mode="fill", fill_value=0), grad.dtype)


def _table_gradient(
    most_parts: int, grad: Array, ids: Array, table: Array, *, needs: Names, **options: Any
) -> Gradients:
    if explicit_sharding(grad) or explicit_sharding(table):
        return embedding_backward(grad, ids, table, needs=needs, **options)
    (rows, features), ids = table.shape, wide_indices(ids)
    counts = (ids >= 0) & (ids < rows)
    if options["padding_idx"] is not None:
        counts &= ids != options["padding_idx"] % rows
    parts = math.gcd(*ids.shape[:1], most_parts) if ids.ndim > 1 else 1
    ids = jnp.where(counts, ids, rows).astype(jnp.int32).reshape(parts, -1)
    sums = jax.vmap(_row_sums, (0, 0, None))(grad.reshape(parts, -1, features), ids, rows)
    return {"table": lax.reduce(sums, np.zeros((), sums.dtype), lax.add, [0])}


def _is_half(grad: Spec, ids: Spec, table: Spec, **_: Any) -> str | None:
    if table.dtype not in (jnp.bfloat16, jnp.float16):
        return "the table does not have a 16-bit float type"
    return None if ids.size and table.size else "an array is empty"


def _has_unused_rows(grad: Spec, ids: Spec, table: Spec, *, target: Target, **_: Any) -> str | None:
    is_smaller = 2 * ids.size <= table.shape[0] and not target.partitioned
    return _is_half(grad, ids, table) if is_smaller else "a float32 table is no larger"


def _crosses_devices(*arrays: Spec, target: Target, **_: Any) -> str | None:
    return _is_half(*arrays) if target.partitioned else "the program is on one device"


embedding.grad.def_form(functools.partial(_table_gradient, 1), fits=_has_unused_rows)
embedding.grad.def_form(
    functools.partial(_table_gradient, _MOST_PARTS), platform="gpu", fits=_crosses_devices
)
