"""Kernels for embedding. The gradient's writes each row of the table once."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core.checks import Spec
from jprim.kernels.cpu import crossovers, library, limits
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, Names
from jprim.ops.indexing import embedding


def _fits(ids: Spec, table: Spec, **_: Any) -> str | None:
    return limits.indexable(table.shape[0]) or limits.floats(table=table)


def _wins(ids: Spec, table: Spec, *, target: Target, **_: Any) -> str | None:
    features = table.shape[1]
    return crossovers.reached(target, "embedding", elements=ids.size * features, features=features)


def _grad_wins(grad: Spec, ids: Spec, table: Spec, *, target: Target, **_: Any) -> str | None:
    # The kernel writes a whole table for each look-up, where XLA adds them all into one.
    if ids.size < table.shape[0]:
        return "there are fewer ids than rows, and XLA writes only the rows that they name"
    return _wins(ids, table, target=target)


def _batch(ids: Spec, *_: Any, **__: Any) -> set[str] | None:
    return {"ids"} if ids.ndim else None


@embedding.def_kernel(fits=_fits, wins=_wins, batch=_batch)
def _embedding(ids: Array, table: Array, *, padding_idx: int | None, out_sharding: Any) -> Array:
    result = Spec((*ids.shape, table.shape[1]), table.dtype)
    padding = _padding_row(padding_idx, table)
    return library.call("embedding", result, _flat_ids(ids, table), table, padding=padding)


@embedding.grad.def_kernel(fits=limits.of_forward(_fits), wins=_grad_wins, batch=_batch)
def _embedding_grad(
    grad: Array,
    ids: Array,
    table: Array,
    *,
    needs: Names,
    padding_idx: int | None,
    out_sharding: Any,
) -> Gradients:
    ids, padding = _flat_ids(ids, table), _padding_row(padding_idx, table)
    return {"table": library.call("embedding_grad", table, grad, ids, padding=padding)}


def _flat_ids(ids: Array, table: Array) -> Array:
    """The ids in 32 bits. One that is outside the table stays outside it."""
    if ids.dtype.itemsize > 4:
        ids = jnp.where((ids >= 0) & (ids < len(table)), ids.astype(np.int32), -1)
    return ids.astype(np.int32).ravel()


def _padding_row(padding_idx: int | None, table: Array) -> np.int32:
    return np.int32(-1 if padding_idx is None else int(padding_idx) % len(table))
