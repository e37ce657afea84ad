"""Look-ups by index."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jprim import checks, dtypes
from jprim.checks import Spec
from jprim.define import op
from jprim.ops._common import Operand, masked, wide_indices
from jprim.rules.sharding import explicit_sharding


@op(name="embedding", widen=False)
def _embedding(
    ids: Operand, table: Operand, *, padding_idx: int | None, out_sharding: Any
) -> Array:
    ids = wide_indices(ids)
    if ids.dtype.itemsize > 4:
        # A gather may narrow its indices before it checks them.
        ids = jnp.where((ids >= 0) & (ids < table.shape[0]), ids.astype(jnp.int64), -1)
    rows = _take_rows(table, ids, out_sharding or _rows_sharding(table, ids))
    if padding_idx is None:
        return rows
    padding = padding_idx + table.shape[0] if padding_idx < 0 else padding_idx
    return masked(rows, (ids != padding)[..., None], jnp.zeros((), table.dtype))


@_embedding.def_shape
def _embedding_shape(ids: Spec, table: Spec, *, padding_idx: int | None, out_sharding: Any) -> Spec:
    checks.integer(ids=ids)
    checks.numeric(table=table)
    checks.rank(2, "[rows, features]", table=table)
    if padding_idx is not None:
        checks.position(table.shape[0], padding_idx=padding_idx)
    return Spec((*ids.shape, table.shape[1]), table.dtype)


@_embedding.def_front
def embedding(
    ids: ArrayLike, table: ArrayLike, *, padding_idx: int | None = None, out_sharding: Any = None
) -> Array:
    """Looks up a row of `table` for each id.

    Ids never wrap or clamp. A bad one on the host raises IndexError. Traced, or on an accelerator,
    it gives NaN (the dtype's minimum for an integer table) and adds nothing to the gradient.

    Args:
        ids: Integers from 0 to below the number of rows.
        table: [rows, features]. The gradient of a half-precision table is summed in float32.
        padding_idx: A row that reads as zeros and gets no gradient. -1 is the last row.
        out_sharding: The result's sharding. By default it follows `ids` and the table's features.

    >>> print(embedding(jnp.array([2, 0]), jnp.arange(6.0).reshape(3, 2)))
    [[4. 5.]
     [0. 1.]]
    """
    if checks.rank_of(table) == 2:
        checks.host_indices(jnp.shape(table)[0], "rows in table", ids=ids)
    return _embedding(ids, table, padding_idx=padding_idx, out_sharding=out_sharding)


def _rows_sharding(table: Array, ids: Array) -> jax.NamedSharding | None:
    sharding = explicit_sharding(ids) or explicit_sharding(table)
    if sharding is None:
        return None
    id_parts, (_, features) = jax.typeof(ids).sharding.spec, jax.typeof(table).sharding.spec
    # A mesh axis can split only one array axis.
    is_free = not set(jax.tree.leaves(features)) & set(jax.tree.leaves(tuple(id_parts)))
    return sharding.update(spec=PartitionSpec(*id_parts, features if is_free else None))


def _gather_rows(table: Array, ids: Array, sharding: Any, fill: Any) -> Array:
    if table.shape[0] == 0:
        return jnp.full((*ids.shape, table.shape[1]), fill, table.dtype)
    return table.at[ids].get(
        mode="fill", fill_value=fill, wrap_negative_indices=False, out_sharding=sharding
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _take_rows(table: Array, ids: Array, sharding: Any) -> Array:
    return _gather_rows(table, ids, sharding, _missing_value(table.dtype))


@_take_rows.defjvp
def _take_rows_jvp(sharding: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    table, ids = primals
    # The transpose of this gather adds up the gradients of repeated ids, and must do so in float32.
    wide = _gather_rows(dtypes.widened(tangents[0]), ids, sharding, 0)
    return _take_rows(table, ids, sharding), dtypes.cast(wide, table.dtype)


def _missing_value(dtype: Any) -> Any:
    if dtypes.is_inexact(dtype):
        return jnp.nan
    return False if dtype == jnp.bool_ else jnp.iinfo(dtype).min
