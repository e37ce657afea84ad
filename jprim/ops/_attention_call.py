"""The arguments of one call of attention, and which keys they let each query see."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.ops.dropout import Rate


class Attention(NamedTuple):
    """Each array may be a ShapeDtypeStruct instead, as it is in a shape rule."""

    query: Any
    key: Any
    value: Any
    bias: Any
    mask: Any
    scale: Any
    dropout_rate: Rate | None
    dropout_key: Any
    query_seq_lengths: Any
    key_value_seq_lengths: Any
    query_offset: Any
    is_causal: bool
    broadcast_dropout: bool
    precision: Any
    local_window_size: tuple[int, int] | None
    logits_soft_cap: float | None
    mask_value: float | None
    logits_dtype: Any

    @property
    def queries(self) -> Any:
        return self.query.shape[-3]

    @property
    def keys(self) -> Any:
        return self.key.shape[-3]

    @property
    def logits_shape(self) -> tuple[Any, ...]:
        return (*self.query.shape[:-3], self.query.shape[-2], self.queries, self.keys)

    @property
    def counts(self) -> dict[str, Any]:
        """The operands that have a number for each example, of those that are given."""
        names = ("query_seq_lengths", "key_value_seq_lengths", "query_offset")
        return checks.present(**{name: getattr(self, name) for name in names})

    def promoted(self) -> "Attention":
        dtype = jnp.result_type(self.query, self.key, self.value)
        query, key, value = (dtypes.cast(x, dtype) for x in self[:3])
        return self._replace(query=query, key=key, value=value)

    def factor(self) -> Array:
        """What the products of queries and keys are scaled by."""
        dtype = dtypes.compute_dtype(self.query.dtype)
        if self.scale is None:
            return 1 / jnp.sqrt(jnp.asarray(jax.core.max_dim(self.query.shape[-1], 1), dtype))
        return dtypes.cast(self.scale, dtype)

    def per_logit(self, x: Array) -> Array:
        """A bias or a mask, in the rank of the logits."""
        rank = self.query.ndim
        # Without a batch axis on the query, a mask may still have one of size 1.
        return lax.squeeze(x, [0]) if x.ndim > rank else lax.broadcast_to_rank(x, rank)

    def positions(self) -> Array:
        """Where each query stands among the keys, shaped to meet the logits."""
        rows = self._along(-2, self.queries)
        return rows if self.query_offset is None else rows + self._per_example(self.query_offset)

    def bounds(self) -> tuple[Array | None, Array | None]:
        """The first key that a query's position lets it see, and the one after the last."""
        begin, ends = None, []
        if self.is_causal:
            ends.append(self.positions() + 1)
        if self.local_window_size is not None:
            left, right = self.local_window_size
            begin = self.positions() - left
            ends.append(self.positions() + right + 1)
        if self.key_value_seq_lengths is not None:
            ends.append(self._per_example(self.key_value_seq_lengths))
        if self.query_seq_lengths is not None:
            ends.append(jnp.where(self._is_real(), jnp.asarray(self.keys, jnp.int32), 0))
        return begin, functools.reduce(jnp.minimum, ends) if ends else None

    def unmasked(self) -> Array | None:
        """The keys that no mask hides from a query, in the smallest shape that says so."""
        (begin, end), keys = self.bounds(), self._along(-1, self.keys)
        return _all(
            None if self.mask is None else self.per_logit(self.mask),
            None if begin is None else keys >= begin,
            None if end is None else keys < end,
        )

    def allowed(self) -> Array | None:
        """Those of them that a bias of -inf does not hide either. None is all."""
        if self.bias is None:
            return self.unmasked()
        bias = dtypes.cast(self.bias, dtypes.compute_dtype(self.query.dtype))
        return _all(self.unmasked(), self.per_logit(bias != -math.inf))

    def without_padding(self, x: Array) -> Array:
        """`x`, which is laid out like the queries, with zeros past `query_seq_lengths`."""
        if self.query_seq_lengths is None:
            return x
        return jnp.where(self._is_real().swapaxes(-2, -3), x, jnp.zeros((), x.dtype))

    def _is_real(self) -> Array:
        return self._along(-2, self.queries) < self._per_example(self.query_seq_lengths)

    def _along(self, axis: int, size: Any) -> Array:
        shape = [1] * self.query.ndim
        shape[axis] = size
        return lax.iota(jnp.int32, size).reshape(shape)

    def _per_example(self, x: Array) -> Array:
        x = jnp.asarray(x, jnp.int32)
        return self.per_logit(x.reshape(*x.shape, 1, 1, 1))


def _all(*masks: Array | None) -> Array | None:
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(jnp.logical_and, present) if present else None
