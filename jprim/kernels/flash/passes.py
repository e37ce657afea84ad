"""The op's forward and backward passes, computed by a library.

A library multiplies masked keys and values by a weight of 0, which lets an inf or a NaN through.
So it gets zeros for those, and what they do to the results is put in afterwards.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.core import dtypes, settings
from jprim.core.checks import Spec
from jprim.kernels.flash.library import Library
from jprim.kernels.flash.padding import Padding, is_masked, padded
from jprim.kernels.flash.reach import Reach
from jprim.ops._attention_call import Attention
from jprim.ops._common import Gradients, Names
from jprim.ops._heads import finite_or_zero


class _Prepared(NamedTuple):
    """What both passes start from. The arrays are float32, and have one batch axis.

    Attributes:
        spoiled: The queries that have a logit made from an inf or a NaN.
        keyless: The real queries that attend to no key.
        live: The other real queries, which the library computes.
    """

    query: Array
    key: Array
    value: Array
    reach: Reach
    padding: Padding
    spoiled: Array
    keyless: Array
    live: Array

    @classmethod
    def of(cls, library: Library, a: Attention) -> Self:
        query, key, value = map(_flat, a[:3])
        reach = Reach.of(a)
        attends = reach.real_queries & reach.has_key()
        spoiled = attends & (_is_flawed(query) | reach.sees(_is_flawed(key)))
        rows = spoiled, reach.real_queries & ~attends, attends & ~spoiled
        return cls(query, key, value, reach, Padding.of(library, a), *rows)

    def finite(self) -> tuple[Array, Array, Array]:
        """The operands to differentiate. A flawed query is left out whole, since it is not live."""
        return self.query, finite_or_zero(self.key), finite_or_zero(self.value)

    def options(self, a: Attention) -> dict[str, Any]:
        """All that the library's passes take besides the operands."""
        if a.key_value_seq_lengths is None or self.padding.hides_keys:
            return options(a, self.padding)
        # An example without a key is given one, and its results are not used.
        lengths = jnp.maximum(self.reach.real_keys.sum((1, 2, 3), dtype=jnp.int32), 1)
        return options(a, self.padding) | {"key_lengths": lengths}

    def operands(self, query: Array, key: Array, value: Array, scale: Array) -> list[Array]:
        # The factor is 1 for the usual scale, so that the queries are not rounded again.
        query = jnp.where(self.live, query, 0) * (scale / self.padding.scale)
        key, value = (jnp.where(self.reach.real_keys, x, 0) for x in (key, value))
        return self.padding.operands(query, key, value, self.live, self.reach.real_keys)


def forward(library: Library, *args: Any, **kwargs: Any) -> tuple[Array, tuple[Array, ...]]:
    a = Attention(*args, **kwargs).promoted()
    p = _Prepared.of(library, a)
    y, log_sum = library.forward(p.operands(*p.finite(), a.factor()), **p.options(a))
    y = dtypes.widened(y[:, : a.queries, :, : a.value.shape[-1]])

    # A NaN counts as both infinities, whose sum it is.
    rises, falls = (p.reach.sees(~(sign * p.value < jnp.inf)) for sign in (1, -1))
    y = jnp.where(rises, y + jnp.inf, y)
    y = jnp.where(falls, y - jnp.inf, y)
    if is_masked(a):
        average = jnp.repeat(finite_or_zero(p.value).mean(1, keepdims=True), p.reach.group, 2)
        y = jnp.where(p.keyless, jnp.nan if a.mask_value == -math.inf else average, y)
    y = _nan_at(p.spoiled, jnp.where(p.reach.real_queries, y, 0))
    y = dtypes.cast(y, a.query.dtype).reshape(*a.query.shape[:-1], -1)

    # Readers subtract both the peak and the log of the total, so their sum may stand for the peak.
    peak = log_sum[..., : a.queries].reshape(a.logits_shape[:-1])
    return y, (peak, jnp.zeros_like(peak), y)


def backward(
    library: Library,
    grad: Array,
    *args: Any,
    needs: Names,
    residuals: tuple[Array, ...],
    **kwargs: Any,
) -> Gradients:
    a = Attention(*args, **kwargs).promoted()
    p = _Prepared.of(library, a)
    peak, log_total, y = residuals
    grad, like_query = _flat(grad), p.padding.query
    batch, queries, heads, _ = like_query.shape
    log_sum = (peak + log_total).reshape(batch, heads, a.queries)
    log_sum = jnp.where(p.live[..., 0].swapaxes(1, 2), log_sum, 0)

    operands, pullback = jax.vjp(p.operands, *p.finite(), a.factor())
    grad_query, grad_key, grad_value, grad_scale = pullback(
        library.backward(
            operands,
            padded(jnp.where(p.live, finite_or_zero(_flat(y)), 0), like_query),
            padded(log_sum, Spec((batch, heads, queries), jnp.float32)),
            padded(jnp.where(p.live, grad, 0), like_query),
            **p.options(a),
        )
    )

    if is_masked(a) and a.mask_value != -math.inf:
        shares = jnp.where(p.keyless, grad, 0).sum(1) / a.keys
        grad_value += shares.reshape(batch, 1, p.reach.key_heads, p.reach.group, -1).sum(-2)
    flawed = p.spoiled | p.live & p.reach.sees(_is_flawed(p.value))
    return {
        "query": _nan_at(flawed, grad_query).reshape(a.query.shape),
        "key": _nan_at(p.reach.is_seen_by(flawed), grad_key).reshape(a.key.shape),
        "value": _nan_at(p.reach.is_seen_by(p.spoiled), grad_value).reshape(a.value.shape),
        "scale": _nan_at(flawed.any(), grad_scale),
    }


def options(a: Attention, padding: Padding) -> dict[str, Any]:
    """The options of a library's passes that are no arrays."""
    precision = precision_of(a)
    if dtypes.is_half(padding.query.dtype):
        # The products of half types are exact at every level.
        precision = None
    elif isinstance(precision, lax.Precision):
        precision = precision.name.lower()
    return {"precision": precision, "is_causal": a.is_causal, "scale": padding.scale}


def precision_of(a: Attention) -> Any:
    """The call's precision, with a pair of equal levels as one."""
    precision = a.precision or settings.jax_flag("jax_default_matmul_precision")
    return precision[0] if isinstance(precision, tuple) and len(set(precision)) == 1 else precision


def _flat(x: Array) -> Array:
    return dtypes.widened(x).reshape(-1, *x.shape[-3:])


def _is_flawed(x: Array) -> Array:
    return ~jnp.isfinite(x).all(-1, keepdims=True)


def _nan_at(flags: Array, x: Array) -> Array:
    return jnp.where(flags, jnp.nan, x)
