"""Dot-product attention."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.core.settings import Settings
from jprim.define import op
from jprim.ops._attention_call import Attention
from jprim.ops._common import Fold, Gradients, Names, Operand, masked
from jprim.ops._costs import GUARD_SCOPE, costs
from jprim.ops._heads import finite_or_zero, group_size, pair, sum_over_keys, sum_over_queries
from jprim.ops._products import check_precision, contract, summed_to
from jprim.ops.dropout import Rate, dropout_op, rate_of
from jprim.ops.softmax import peak_and_log_total, softmax
from jprim.rules.sharding import explicit_sharding


@costs(6, 11, times=lambda _, *args, **kwargs: math.prod(Attention(*args, **kwargs).logits_shape))
@op(name="dot_product_attention", widen=False, linear="value")
def attention_op(
    query: Operand,
    key: Operand,
    value: Operand,
    bias: Operand | None,
    mask: Operand | None,
    scale: Operand | None,
    dropout_rate: Rate | None,
    dropout_key: Operand | None,
    query_seq_lengths: Operand | None = None,
    key_value_seq_lengths: Operand | None = None,
    query_offset: Operand | None = None,
    *,
    is_causal: bool,
    broadcast_dropout: bool,
    precision: Any,
    local_window_size: tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    mask_value: float | None = None,
    logits_dtype: Any = None,
) -> Array:
    a = Attention(**locals()).promoted()
    return _output(a, _weights(a, _capped(a, _products(a))))


def _output(a: Attention, weights: Array) -> Array:
    return a.without_padding(dtypes.cast(mixed_values(a, weights), a.query.dtype))


def _products(a: Attention) -> Array:
    return pair(a.query, a.key, a.precision) * a.factor()


def _capped(a: Attention, products: Array) -> Array:
    cap = a.logits_soft_cap
    return products if cap is None else cap * jnp.tanh(products / cap)


def masked_logits(a: Attention, scores: Array) -> Array:
    """What goes into the softmax: the scores with their bias, and a fill where they are masked."""
    if a.bias is not None:
        bias = a.per_logit(dtypes.cast(a.bias, scores.dtype))
        scores = jnp.where(bias == -jnp.inf, bias, scores + bias)
    if a.logits_dtype is not None:
        scores = _rounded(scores, a.logits_dtype)
    if a.mask_value is not None:
        return masked(scores, a.unmasked(), a.mask_value)
    if (allowed := a.allowed()) is None:
        return scores
    # A large negative number in place of -inf would lose to a lower bias, and unmask the key.
    fill = jnp.where(allowed.any(-1, keepdims=True), -jnp.inf, jnp.zeros((), scores.dtype))
    return jnp.where(allowed, scores, fill)


def _weights(a: Attention, scores: Array) -> Array:
    return dropped(a, softmax(masked_logits(a, scores)))


def dropped(a: Attention, weights: Array) -> Array:
    if a.dropout_rate is None:
        return weights
    axis = (-2, -1) if a.broadcast_dropout else None
    options: dict[str, Any] = {"training": True, "mode": "upscale_in_train", "axis": axis}
    return dropout_op(weights, a.dropout_key, a.dropout_rate, **options).y


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(x: Array, dtype: Any) -> Array:
    # XLA may skip a pair of casts.
    return lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)


_rounded.defjvp(lambda dtype, primals, tangents: (_rounded(*primals, dtype), tangents[0]))


def mixed_values(a: Attention, weights: Array) -> Array:
    """`weights @ value`, in which an inf or a NaN reaches only the queries that attend to it."""
    allowed = a.allowed()
    if allowed is None:
        return sum_over_keys(weights, a.value, a.query, a.precision)
    if allowed.shape[-3:-1] == (1, 1):
        value = jnp.where(allowed[..., 0, 0, :, None, None], a.value, finite_or_zero(a.value))
        return sum_over_keys(weights, value, a.query, a.precision)
    sums = sum_over_keys(weights, finite_or_zero(a.value), a.query, a.precision)
    # A NaN counts as both infinities, whose sum it is.
    rises, falls = (is_seen(a, allowed, ~(sign * a.value < jnp.inf)) for sign in (1, -1))
    zero = jnp.zeros((), sums.dtype)
    return sums + (jnp.where(rises, jnp.inf, zero) - jnp.where(falls, jnp.inf, zero))


def is_seen(a: Attention, allowed: Array, flags: Array) -> Array:
    """For each query and feature, whether the query attends to a value that is flagged there."""
    *batch, keys, key_heads, dim = flags.shape
    heads, (begin, end) = a.query.shape[-2], a.bounds()
    if a.mask is None and a.bias is None and begin is None:
        assert end is not None
        places = lax.expand_dims(lax.iota(jnp.int32, keys), [*range(len(batch)), -2, -1])
        first = jnp.where(flags, places, _NEVER).min(-3, keepdims=True, initial=_NEVER)
        seen = first < end.swapaxes(-2, -3)
    else:
        allowed = jnp.broadcast_to(allowed, (*allowed.shape[:-1], keys))
        with jax.named_scope(GUARD_SCOPE):
            if allowed.shape[-3] != 1:
                everywhere = jnp.broadcast_to(allowed, a.logits_shape).astype(jnp.float32)
                return sum_over_keys(everywhere, flags.astype(a.value.dtype), a.query, None) > 0
            shared = jnp.broadcast_to(allowed[..., 0, :, :], (*batch, a.queries, keys))
            if sharding := explicit_sharding(flags):
                by_example = jax.P(*sharding.spec[: len(batch)])
                shared = jax.sharding.reshard(shared, sharding.update(spec=by_example))
            shared, flags = (x.astype(a.value.dtype) for x in (shared, flags))
            seen = contract("...qk,...khd->...qhd", shared, flags, None) > 0
    group = group_size(heads, key_heads)
    grouped = jnp.broadcast_to(seen[..., None, :], (*seen.shape[:-1], group, dim))
    return grouped.reshape(*seen.shape[:-2], heads, dim)


_NEVER = np.iinfo(np.int32).max


@attention_op.def_shape
def _attention_shape(*args: Any, **kwargs: Any) -> Spec:
    a = Attention(*args, **kwargs)
    query, key, value = a[:3]
    checks.floating(query=query, key=key, value=value, **checks.present(bias=a.bias))
    checks.min_rank(3, "[..., length, heads, dim]", query=query, key=key, value=value)
    *batch, queries, heads, dim = query.shape
    keys, key_heads = key.shape[-3:-1]
    checks.shape(
        (*batch, keys, key_heads, dim),
        f"must have the batch axes and the last size of query, which has shape {query.shape}",
        key=key,
    )
    checks.shape(
        (*key.shape[:-1], value.shape[-1]),
        f"may differ only in its last size from key, which has shape {key.shape}",
        value=value,
    )
    if heads != key_heads * group_size(heads, key_heads):
        raise ValueError(
            f"query has {heads} heads, but must have a multiple of key's {key_heads}: "
            "the layout is [..., length, heads, dim]."
        )
    checks.boolean(**checks.present(mask=a.mask))
    checks.broadcasts_to(
        (*(batch or [1]), heads, queries, keys),
        "[batch, heads, queries, keys]",
        **checks.present(bias=a.bias, mask=a.mask),
    )
    checks.integer(**a.counts)
    checks.broadcasts_to(tuple(batch or [1]), "query's batch axes", **a.counts)
    scalars = checks.present(scale=a.scale)
    if a.dropout_rate is not None:
        drop, keep = a.dropout_rate
        scalars["dropout_rate"] = keep if drop is None else drop
    checks.real(**scalars)
    checks.rank(0, "one number serves every head", **scalars)
    if a.dropout_rate is not None:
        checks.random_key(dropout_key=a.dropout_key)
    checks.flag(is_causal=a.is_causal, broadcast_dropout=a.broadcast_dropout)
    check_precision(a.precision)
    return Spec((*query.shape[:-1], value.shape[-1]), dtypes.promoted_dtype(query, key, value))


@attention_op.def_fold
def _attention_fold(mapped: Names, *args: Any, **kwargs: Any) -> Fold:
    a = Attention(*args, **kwargs)
    masks = checks.present(bias=a.bias, mask=a.mask)
    full_rank = {name for name, x in masks.items() if x.ndim == a.query.ndim}
    full_rank |= {name for name, x in a.counts.items() if x.ndim == a.query.ndim - 3}
    # Under vmap a shared key drops the same weights of each example, which a batch would not.
    lines_up = a.dropout_rate is None and mapped - full_rank == {"query", "key", "value"}
    return {} if lines_up else None


@attention_op.def_residuals
def _attention_residuals(*args: Any, **kwargs: Any) -> tuple[Array, ...]:
    """For each head and query, the largest logit and the log of the softmax's total below it."""
    a = Attention(*args, **kwargs).promoted()
    logits = masked_logits(a, _capped(a, _products(a)))
    normalizers = peak_and_log_total(logits, logits.ndim - 1)
    if saves_output():
        return *normalizers, _output(a, dropped(a, softmax(logits)))
    return normalizers


def saves_output() -> bool:
    """Whether the output is a third residual. Only the experimental kernels read it."""
    return Settings.current().implementation == "experimental"


# Autodiff would widen the cotangents of half-precision products, and miss the matrix units. The
# weights are computed again rather than saved: there is one for each query and key.
@attention_op.def_backward
def _attention_backward(grad: Array, *args: Any, needs: Names, **kwargs: Any) -> Gradients:
    a = Attention(*args, **kwargs).promoted()
    grad, allowed = a.without_padding(grad), a.allowed()
    scores, uncap = jax.vjp(functools.partial(_capped, a), _products(a))
    weights, pullback = jax.vjp(functools.partial(_weights, a), scores)
    grad_weights = pair(grad, a.value, a.precision)
    query, key = a.query, a.key
    if allowed is not None:
        # An inf or a NaN must not pass between a query and a key that is masked from it.
        query, key = finite_or_zero(query), finite_or_zero(key)
        weights, grad_weights = (
            masked(x, allowed | jnp.isfinite(x), 0) for x in (weights, grad_weights)
        )
    (grad_scores,) = pullback(grad_weights)
    grad_products = masked(uncap(grad_scores)[0], allowed, 0)
    toward_keys = sum_over_keys(grad_products, key, query, a.precision)
    gradients = {
        "query": toward_keys * a.factor(),
        "key": sum_over_queries(grad_products, query, key, a.precision) * a.factor(),
        "value": sum_over_queries(weights, grad, a.value, a.precision),
        "scale": jnp.sum(toward_keys * dtypes.widened(query)),
    }
    if a.bias is not None:
        terms = lax.broadcast_to_rank(grad_scores, max(a.bias.ndim, grad_scores.ndim))
        gradients["bias"] = without_shift(a, summed_to(terms, a.bias))
    return gradients


def without_shift(a: Attention, grad_bias: Array) -> Array:
    """A bias that is the same for every key leaves the softmax as it is, unless a fill competes.

    Its gradient is then 0, or NaN, and anything else in the sum is rounding error.
    """
    is_shift = grad_bias.shape[-1:] in [(), (1,)] and a.mask_value in (None, -math.inf)
    return grad_bias - grad_bias if is_shift else grad_bias


@attention_op.def_front
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    dropout_rate: ArrayLike = 0.0,
    dropout_key: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    precision: lax.PrecisionLike = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    query_offset: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    mask_value: float | None = None,
) -> Array:
    """Attention: `softmax(scale * query @ key.T + bias) @ value`, for each head.

    Half-precision operands go into the products as they are, and the softmax is in float32.

    A key is masked from a query by `mask`, `is_causal`, a window, a length, or a `bias` of -inf.
    An inf or a NaN in a masked key or value does not reach that query. Without a `mask_value`, a
    query with every key masked averages the values.

    Args:
        query: [..., queries, heads, dim].
        key: [..., keys, key_heads, dim]. Each key head serves `heads // key_heads` consecutive
            query heads.
        value: [..., keys, key_heads, value_dim].
        bias: Is added to the scaled logits, and broadcasts to [..., heads, queries, keys].
        mask: Booleans that broadcast likewise, and are True where a query may attend to a key.
        scale: A scalar, by default `1 / sqrt(dim)`.
        is_causal: Whether query `i` attends only to keys 0 to `query_offset + i`.
        dropout_rate: The probability of dropping a weight. It may be traced. The keep mask is
            `jax.random.bernoulli(dropout_key, 1 - dropout_rate, [..., heads, queries, keys])`.
        dropout_key: A typed or raw PRNG key. It is not needed for a rate of 0.
        broadcast_dropout: Whether all examples and heads share one mask of shape [queries, keys],
            which is the default of Flax's attention layers.
        precision: As in `jax.lax.dot_general`.
        query_seq_lengths: Integers that broadcast to the batch axes. Later queries give zeros.
        key_value_seq_lengths: Likewise. Later keys are masked.
        local_window_size: How many keys a query attends to on each side of its own position: an
            int, or (left, right).
        query_offset: The position of the first query among the keys, such as the number of cached
            ones. It may be traced, and broadcasts to the batch axes.
        logits_soft_cap: Turns each scaled product `s` into `cap * tanh(s / cap)`, before the bias.
        mask_value: The logit of a masked key, as in `where(mask, logits, mask_value)`. A query
            whose logits are then all -inf gives NaN.

    Returns:
        An array of shape [..., queries, heads, value_dim].

    >>> zeros, value = jnp.zeros((2, 1, 4)), jnp.array([2.0, 4.0]).reshape(2, 1, 1)
    >>> print(dot_product_attention(zeros, zeros, value, is_causal=True).ravel())
    [2. 3.]
    """
    if scale is not None and checks.rank_of(scale) is None:
        checks.number(scale=scale)
        scale = float(scale)  # type: ignore[arg-type]
    rate = _dropout_rate(dropout_rate)
    operands = query, key, value, bias, mask, scale, rate, None if rate is None else dropout_key
    if logits_soft_cap is not None:
        checks.number(logits_soft_cap=logits_soft_cap)
        if not 0 < logits_soft_cap < math.inf:
            raise ValueError(
                f"logits_soft_cap is {logits_soft_cap}, but must be positive and finite."
            )
    if mask_value is not None:
        checks.number(-math.inf, float(np.finfo(np.float32).max), mask_value=mask_value)
    return attention_op(
        *operands,
        query_seq_lengths,
        key_value_seq_lengths,
        query_offset,
        is_causal=is_causal,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        local_window_size=_window(local_window_size),
        logits_soft_cap=None if logits_soft_cap is None else float(logits_soft_cap),
        mask_value=None if mask_value is None else float(mask_value),
    )


def _dropout_rate(rate: Any) -> Rate | None:
    """The rate as an operand, or None if it is known to be 0."""
    if isinstance(rate, Array) and dtypes.is_key(rate.dtype):
        raise TypeError("dropout_rate is a PRNG key, but must be a number: pass it as dropout_key.")
    is_readable = checks.is_on_host(rate) and np.ndim(rate) == 0
    if is_readable or checks.rank_of(rate) is None:
        checks.number(0, 1, dropout_rate=np.asarray(rate).item() if is_readable else rate)
    return None if is_readable and np.asarray(rate) == 0 else rate_of(rate)


def _window(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, (tuple, list)) else (size, size)
    if len(sides) != 2 or not all(checks.is_integer(side) and side >= 0 for side in sides):
        raise ValueError(
            f"local_window_size is {size!r}, but must be an integer of at least 0, "
            "or a pair of them: (left, right)."
        )
    # Positions are added to these in 32 bits.
    left, right = (min(int(side), 2**30) for side in sides)
    return left, right
