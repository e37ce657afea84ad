"""Brings a call's operands into the shapes that a library takes."""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jprim.core.checks import Spec
from jprim.kernels.flash.library import Library
from jprim.ops._attention_call import Attention


class Padding(NamedTuple):
    """The operands that a library is given.

    Attributes:
        query: Its padded shape and its type.
        key: Likewise, and the value's too.
        hides_keys: Whether there are keys, masked or added, that the library cannot hide itself.
        scale: The part of the call's scale that the library applies. It must be a constant.
    """

    query: Spec
    key: Spec
    hides_keys: bool
    scale: float

    @classmethod
    def of(cls, library: Library, a: Attention) -> Self:
        *batch, _, heads, dim = a.query.shape
        queries, keys = (_round_up(n, library.length_step) for n in (a.queries, a.keys))
        if library.is_square or a.is_causal:
            queries = keys = max(queries, keys)
        sees_padding = keys > a.keys and not (a.is_causal and a.queries <= a.keys)
        sees_too_many = a.key_value_seq_lengths is not None and not library.takes_lengths
        hides_keys = sees_padding or sees_too_many or a.mask is not None
        width = _round_up(max(dim + hides_keys, a.value.shape[-1]), library.width_step)
        key_heads = a.key.shape[-2] if library.takes_groups else heads
        dtype = jnp.result_type(a.query, a.key, a.value)
        return cls(
            Spec((math.prod(batch), queries, heads, width), dtype),
            Spec((math.prod(batch), keys, key_heads, width), dtype),
            hides_keys,
            dim**-0.5 if library.takes_scale else 1.0,
        )

    def operands(
        self, query: Array, key: Array, value: Array, live_queries: Array, real_keys: Array
    ) -> list[Array]:
        """The three, padded. They have four axes, and zeros where they are not live or real.

        No library takes every mask of the keys in linear memory, so one more feature holds it. Its
        product sinks a hidden key's logit, and adds 0 to the others. A power of two stays exact
        when it is scaled.
        """
        group = self.key.shape[2] // key.shape[2]
        key, value = (jnp.repeat(x, group, 2) for x in (key, value))
        if self.hides_keys:
            large = jnp.float32(2.0 ** min(jnp.finfo(self.query.dtype).maxexp - 1, 50))
            added = [(0, 0), (0, self.key.shape[1] - key.shape[1]), (0, 0), (0, 0)]
            query = _with_feature(query, jnp.where(live_queries, large, 0))
            key = _with_feature(
                jnp.pad(key, added), jnp.where(jnp.pad(real_keys, added), 0, -large)
            )
        return [padded(query, self.query), padded(key, self.key), padded(value, self.key)]


def is_masked(a: Attention) -> bool:
    return a.mask is not None or a.key_value_seq_lengths is not None


def padded(x: Array, to: Spec) -> Array:
    added = [(0, after - before) for before, after in zip(x.shape, to.shape, strict=True)]
    return jnp.pad(x.astype(to.dtype), added)


def _with_feature(x: Array, feature: Any) -> Array:
    return jnp.concatenate([x, jnp.broadcast_to(feature, (*x.shape[:-1], 1)).astype(x.dtype)], -1)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
