"""Which queries attend to which keys, answered without an array of all the pairs."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jprim.ops._attention_call import Attention


class Reach(NamedTuple):
    """Flags are laid out as [batch, length, heads, features], in which any size may be 1.

    Attributes:
        real_queries: Those within `query_seq_lengths`.
        real_keys: Those that neither a mask nor `key_value_seq_lengths` hides.
        last_key: For each query, the last one that its position lets it see.
        key_heads: How many there are.
        group: How many query heads share each of them.
    """

    real_queries: Array
    real_keys: Array
    last_key: Array
    key_heads: int
    group: int

    @classmethod
    def of(cls, a: Attention) -> Self:
        """The reach of a call whose mask, if it has one, is the same for all queries and heads."""
        batch = a.query.shape[:-3]

        def per_example(x: Array, *shape: int) -> Array:
            x = lax.broadcast_to_rank(x, max(len(batch), 1) + len(shape))
            return jnp.broadcast_to(x, (*(batch or [1]), *shape)).reshape(
                math.prod(batch), -1, 1, 1
            )

        def within(lengths: Array | None, size: int) -> Array:
            if lengths is None:
                return jnp.ones((1, size, 1, 1), bool)
            return _positions(size) < per_example(jnp.asarray(lengths, jnp.int32))

        real_keys = within(a.key_value_seq_lengths, a.keys)
        if a.mask is not None:
            real_keys &= per_example(a.mask, 1, 1, a.keys)
        last = jnp.full((1, 1, 1, 1), a.keys - 1, jnp.int32)
        return cls(
            within(a.query_seq_lengths, a.queries),
            real_keys,
            jnp.minimum(_positions(a.queries), last) if a.is_causal else last,
            a.key.shape[-2],
            a.query.shape[-2] // a.key.shape[-2],
        )

    def has_key(self) -> Array:
        """Whether each query attends to any key."""
        return self._first(self.real_keys) <= self.last_key

    def sees(self, flagged_keys: Array) -> Array:
        """Whether each query attends to a key that is flagged."""
        return jnp.repeat(self._first(flagged_keys), self.group, 2) <= self.last_key

    def is_seen_by(self, flagged_queries: Array) -> Array:
        """Whether a query that is flagged attends to each key."""
        last = jnp.where(flagged_queries, self.last_key, -1).max(1)
        last = last.reshape(-1, 1, self.key_heads, self.group).max(-1, keepdims=True)
        return self.real_keys & (_positions(self.real_keys.shape[1]) <= last)

    def _first(self, flagged_keys: Array) -> Array:
        keys = self.real_keys.shape[1]
        positions = jnp.where(flagged_keys & self.real_keys, _positions(keys), keys)
        return positions.min(1, keepdims=True)


def _positions(length: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, (1, length, 1, 1), 1)
