"""Attention, and the rotary embedding of its queries and keys."""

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
from jprim.define import op
from jprim.ops._common import Fold, Gradients, Names, Operand, masked
from jprim.ops._products import check_precision, contract, summed_to
from jprim.ops.dropout import Rate, dropout_op, rate_of
from jprim.ops.softmax import softmax
from jprim.rules.sharding import explicit_sharding


@op(name="dot_product_attention", widen=False, linear="value")
def _attention(
    query: Operand,
    key: Operand,
    value: Operand,
    bias: Operand | None,
    mask: Operand | None,
    scale: Operand | None,
    dropout_rate: Rate | None,
    dropout_key: Operand | None,
    *,
    is_causal: bool,
    broadcast_dropout: bool,
    precision: Any,
) -> Array:
    query, key, value = _promoted(query, key, value)
    logits = _pair(query, key, precision) * scale_of(scale, query)
    allowed = _allowed(logits, bias, mask, is_causal)
    weights = _weights(logits, value, bias, allowed, dropout_rate, dropout_key, broadcast_dropout)
    if allowed is not None:
        value = finite_or_zero(value)
    return dtypes.cast(_sum_over_keys(weights, value, query, precision), query.dtype)


@_attention.def_shape
def _attention_shape(
    query: Spec,
    key: Spec,
    value: Spec,
    bias: Spec | None,
    mask: Spec | None,
    scale: Spec | None,
    dropout_rate: Rate | None,
    dropout_key: Spec | None,
    *,
    is_causal: bool,
    broadcast_dropout: bool,
    precision: Any,
) -> Spec:
    checks.floating(query=query, key=key, value=value, **checks.present(bias=bias))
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
    if heads != key_heads * _group_size(heads, key_heads):
        raise ValueError(
            f"query has {heads} heads, but must have a multiple of key's {key_heads}: "
            "the layout is [..., length, heads, dim]."
        )
    checks.boolean(**checks.present(mask=mask))
    checks.broadcasts_to(
        (*(batch or [1]), heads, queries, keys),
        "[batch, heads, queries, keys]",
        **checks.present(bias=bias, mask=mask),
    )
    scalars = checks.present(scale=scale)
    if dropout_rate is not None:
        drop, keep = dropout_rate
        scalars["dropout_rate"] = keep if drop is None else drop
    checks.real(**scalars)
    checks.rank(0, "one number serves every head", **scalars)
    if dropout_rate is not None:
        checks.random_key(dropout_key=dropout_key)
    checks.flag(is_causal=is_causal, broadcast_dropout=broadcast_dropout)
    check_precision(precision)
    return Spec((*query.shape[:-1], value.shape[-1]), dtypes.promoted_dtype(query, key, value))


@_attention.def_fold
def _attention_fold(
    mapped: Names,
    query: Spec,
    key: Spec,
    value: Spec,
    bias: Spec | None,
    mask: Spec | None,
    scale: Spec | None,
    dropout_rate: Rate | None,
    *_: Any,
    **__: Any,
) -> Fold:
    masks = checks.present(bias=bias, mask=mask)
    full_rank = {name for name, x in masks.items() if x.ndim == query.ndim}
    # Under vmap a shared key drops the same weights of each example, which a batch would not.
    lines_up = dropout_rate is None and mapped - full_rank == {"query", "key", "value"}
    return {} if lines_up else None


# Autodiff would widen the cotangents of half-precision products, and miss the matrix units. The
# weights are computed again rather than saved: there is one for each query and key.
@_attention.def_backward
def _attention_backward(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    scale: Array | None,
    dropout_rate: Rate | None,
    dropout_key: Array | None,
    *,
    needs: Names,
    is_causal: bool,
    broadcast_dropout: bool,
    precision: Any,
) -> Gradients:
    query, key, value = _promoted(query, key, value)
    factor = scale_of(scale, query)
    logits = _pair(query, key, precision) * factor
    allowed = _allowed(logits, bias, mask, is_causal)
    dropout = dropout_rate, dropout_key, broadcast_dropout
    weights, pullback = jax.vjp(lambda x: _weights(x, value, bias, allowed, *dropout), logits)
    (grad_logits,) = pullback(masked(_pair(grad, value, precision), allowed, 0))
    if allowed is not None:
        query, key = finite_or_zero(query), finite_or_zero(key)
        # A query's NaN spreads over its whole softmax, but must not reach a key masked from it.
        weights = masked(weights, allowed | ~jnp.isnan(weights), 0)
    toward_keys = _sum_over_keys(grad_logits, key, query, precision)
    gradients = {
        "query": toward_keys * factor,
        "key": _sum_over_queries(grad_logits, query, key, precision) * factor,
        "value": _sum_over_queries(weights, grad, value, precision),
        "scale": jnp.sum(toward_keys * dtypes.widened(query)),
    }
    if bias is not None:
        rank = max(bias.ndim, grad_logits.ndim)
        gradients["bias"] = without_shift(summed_to(lax.broadcast_to_rank(grad_logits, rank), bias))
    return gradients


def without_shift(grad_bias: Array) -> Array:
    """A bias that is the same for every key leaves the softmax as it is.

    Its gradient is then 0, or NaN, and anything else in the sum is rounding error.
    """
    return grad_bias - grad_bias if grad_bias.shape[-1:] in [(), (1,)] else grad_bias


@_attention.def_front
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
) -> Array:
    """Attention: `softmax(scale * query @ key.T + bias) @ value`, for each head.

    Half-precision operands go into the products as they are, and the softmax is in float32.

    A key is masked from a query by `mask`, by `is_causal`, or by a `bias` of -inf. An inf or a NaN
    in a masked key or value does not reach that query. A query with every key masked averages the
    values.

    Args:
        query: [..., queries, heads, dim].
        key: [..., keys, key_heads, dim]. Each key head serves `heads // key_heads` consecutive
            query heads.
        value: [..., keys, key_heads, value_dim].
        bias: Is added to the scaled logits, and broadcasts to [..., heads, queries, keys].
        mask: Booleans that broadcast likewise, and are True where a query may attend to a key.
        scale: A scalar, by default `1 / sqrt(dim)`.
        is_causal: Whether query `i` attends only to keys 0 to `i`. Queries that follow cached
            keys need a `mask` instead.
        dropout_rate: The probability of dropping a weight. It may be traced. The keep mask is
            `jax.random.bernoulli(dropout_key, 1 - dropout_rate, [..., heads, queries, keys])`.
        dropout_key: A typed or raw PRNG key. It is not needed for a rate of 0.
        broadcast_dropout: Whether all examples and heads share one mask of shape [queries, keys],
            which is the default of Flax's attention layers.
        precision: As in `jax.lax.dot_general`.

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
    return _attention(
        *operands, is_causal=is_causal, broadcast_dropout=broadcast_dropout, precision=precision
    )


def _dropout_rate(rate: Any) -> Rate | None:
    """The rate as an operand, or None if it is known to be 0."""
    if isinstance(rate, Array) and dtypes.is_key(rate.dtype):
        raise TypeError("dropout_rate is a PRNG key, but must be a number: pass it as dropout_key.")
    is_readable = checks.is_on_host(rate) and np.ndim(rate) == 0
    if is_readable or checks.rank_of(rate) is None:
        checks.number(0, 1, dropout_rate=np.asarray(rate).item() if is_readable else rate)
    return None if is_readable and np.asarray(rate) == 0 else rate_of(rate)


def _promoted(*operands: Array) -> list[Array]:
    dtype = jnp.result_type(*operands)
    return [dtypes.cast(x, dtype) for x in operands]


def scale_of(scale: Array | None, query: Array) -> Array:
    dtype = dtypes.compute_dtype(query.dtype)
    if scale is None:
        return 1 / jnp.sqrt(jnp.asarray(jax.core.max_dim(query.shape[-1], 1), dtype))
    return dtypes.cast(scale, dtype)


def _allowed(
    logits: Array, bias: Array | None, mask: Array | None, is_causal: bool
) -> Array | None:
    """Which keys each query attends to, in the smallest shape that says so. None is all."""
    masks = [] if mask is None else [mask]
    if bias is not None:
        masks.append(dtypes.cast(bias, logits.dtype) != -jnp.inf)
    if is_causal:
        masks.append(jnp.tri(logits.shape[-2], logits.shape[-1], dtype=bool))
    aligned = [_like_logits(x, logits) for x in masks]
    return functools.reduce(jnp.logical_and, aligned) if aligned else None


def _like_logits(x: Array, logits: Array) -> Array:
    # Without a batch axis on the query, a mask may still have one of size 1.
    return lax.squeeze(x, [0]) if x.ndim > logits.ndim else lax.broadcast_to_rank(x, logits.ndim)


def _weights(
    logits: Array,
    value: Array,
    bias: Array | None,
    allowed: Array | None,
    dropout_rate: Rate | None,
    dropout_key: Array | None,
    broadcast_dropout: bool,
) -> Array:
    """Each query's share of each value, after dropout."""
    if bias is not None:
        logits += _like_logits(dtypes.cast(bias, logits.dtype), logits)
    if allowed is not None:
        # A large negative number in place of -inf would lose to a lower bias, and unmask the key.
        fill = jnp.where(allowed.any(-1, keepdims=True), -jnp.inf, jnp.zeros((), logits.dtype))
        logits = jnp.where(allowed, logits + _nan_unless_finite(value, logits), fill)
    weights = softmax(logits)
    if dropout_rate is None:
        return weights
    axis = (-2, -1) if broadcast_dropout else None
    options: dict[str, Any] = {"training": True, "mode": "upscale_in_train", "axis": axis}
    return dropout_op(weights, dropout_key, dropout_rate, **options).y


def finite_or_zero(x: Array) -> Array:
    """`x` with 0 for inf and NaN, which a weight of 0 would not keep out of a product."""
    return jnp.where(jnp.isfinite(x), x, 0)


def _nan_unless_finite(value: Array, logits: Array) -> Array:
    """A logits term that takes what `finite_or_zero` removes to the queries that attend to it."""
    *batch, keys, key_heads, _ = value.shape
    heads = logits.shape[-3]
    term = jnp.where(jnp.isfinite(value).all(-1), jnp.zeros((), logits.dtype), jnp.nan)
    term = term.mT[..., None, :]
    grouped = jnp.broadcast_to(term, (*batch, key_heads, _group_size(heads, key_heads), keys))
    return grouped.reshape(*batch, heads, keys)[..., None, :]


# In the subscripts, q is a query, k a key, h a key head and g a query head in its group.


def _group_size(heads: Any, key_heads: Any) -> Any:
    return 1 if key_heads == 0 else heads // key_heads


def _grouped(x: Array, axis: int, key: Array) -> Array:
    """`x` with its axis of query heads split in two: the key head, and the place in its group."""
    groups = key.shape[-2], _group_size(x.shape[axis], key.shape[-2])
    return x.reshape(*x.shape[:axis], *groups, *x.shape[axis + 1 :])


def _pair(query: Array, key: Array, precision: Any) -> Array:
    """The dot product of each query with each key: [..., heads, queries, keys]."""
    *batch, queries, heads, _ = query.shape
    products = contract("...qhgd,...khd->...hgqk", _grouped(query, -2, key), key, precision)
    return products.reshape(*batch, heads, queries, key.shape[-3])


def _sum_over_keys(weights: Array, x: Array, query: Array, precision: Any) -> Array:
    """For each query, a weighted sum of `x`, which is laid out like the keys."""
    weights, like = _grouped(weights, -3, x), _grouped(query, -2, x)
    sums = _weighted_sum("...hgqk,...khd->...qhgd", weights, x, like, precision)
    return sums.reshape(*query.shape[:-1], x.shape[-1])


def _sum_over_queries(weights: Array, x: Array, key: Array, precision: Any) -> Array:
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


@op(name="rope")
def _rope(x: Operand, positions: Operand, *, base: float, interleaved: bool) -> Array:
    pairs = x.shape[-1] // 2
    frequencies = float(base) ** -(np.arange(pairs) / max(pairs, 1))
    positions = lax.broadcast_to_rank(positions, x.ndim - 2)[..., None, None]
    angles = _angles(positions, frequencies.reshape(*[1] * (x.ndim - 1), pairs), x.dtype)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    axis, layout = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    first, second = jnp.unstack(x.reshape(*x.shape[:-1], *layout), axis=axis)
    rotated = first * cos - second * sin, second * cos + first * sin
    return jnp.stack(rotated, axis).reshape(x.shape)


@_rope.def_shape
def _rope_shape(x: Spec, positions: Spec, *, base: float, interleaved: bool) -> Spec:
    checks.floating(x=x)
    checks.min_rank(3, "[..., length, heads, dim]", x=x)
    if jax.export.is_symbolic_dim(x.shape[-1]) or x.shape[-1] % 2:
        raise ValueError(
            f"x has shape {x.shape}, but its last size must be a fixed, even number: "
            "features are rotated in pairs."
        )
    checks.real(positions=positions)
    if positions.dtype == jnp.bool_:
        raise TypeError("positions has dtype bool, but must be numbers: pass jnp.arange(length).")
    checks.broadcasts_to(x.shape[:-2], "x's [..., length]", positions=positions)
    checks.number(base=base)
    if not 0 < base < math.inf:
        raise ValueError(f"base is {base}, but must be positive and finite.")
    checks.flag(interleaved=interleaved)
    return x


@_rope.def_fold
def _rope_fold(mapped: Names, x: Spec, positions: Spec, **_: Any) -> Fold:
    positions_line_up = "positions" not in mapped or positions.ndim == x.ndim - 2
    return {} if "x" in mapped and positions_line_up else None


@_rope.def_front
def rope(
    x: ArrayLike, positions: ArrayLike, *, base: float = 10000.0, interleaved: bool = False
) -> Array:
    """Rotary position embedding: turns pair `i` of features by `position * base ** (-2 * i / dim)`.

    The angles keep float32's accuracy at every 32-bit position, whatever x's dtype.

    Args:
        x: Queries or keys, of shape [..., length, heads, dim], with an even `dim`.
        positions: Integers or floats that broadcast to [..., length].
        base: Sets the longest wavelength. Hugging Face's models call it `rope_theta`.
        interleaved: Whether a pair is features `2 * i` and `2 * i + 1`, as in GPT-J, rather than
            `i` and `i + dim / 2`, as in Hugging Face's Llama.

    >>> print(rope(jnp.array([[[1.0, 0.0]]]), jnp.array([1])))
    [[[0.5403023  0.84147096]]]
    """
    if isinstance(positions, (np.ndarray, np.integer, int)):
        _check_not_narrowed(np.asarray(positions))
    return _rope(x, positions, base=base, interleaved=interleaved)


def _check_not_narrowed(positions: np.ndarray[Any, Any]) -> None:
    if positions.dtype.kind in "iu":
        dtype = jax.dtypes.canonicalize_dtype(positions.dtype)
        if (wrapped := positions[positions.astype(dtype) != positions]).size:
            raise ValueError(
                f"positions holds {wrapped[0]}, but must fit in {dtype}: turn on jax_enable_x64."
            )


def _angles(positions: Array, frequencies: np.ndarray[Any, Any], dtype: Any) -> Array:
    """`positions * frequencies`, give or take whole turns.

    A float32 product is off by 0.03 radians at position a million. Counted in units of 2^-32 of a
    turn, the bulk of it is an exact integer product, whose overflow drops the whole turns.
    """
    if dtype == jnp.float64:
        return dtypes.cast(positions, dtype) * frequencies
    unit = 2 * math.pi / 2**32
    leftover, units = np.modf(frequencies / unit)
    whole = positions.astype(int) if dtypes.is_inexact(positions.dtype) else positions
    wrapped = whole.astype(jnp.int32) * (units % 2**32).astype(np.uint32).view(np.int32)
    angles = wrapped.astype(dtype) * unit + whole.astype(dtype) * (leftover * unit).astype(dtype)
    if dtypes.is_inexact(positions.dtype):
        fraction = positions - whole.astype(positions.dtype)
        angles += dtypes.cast(fraction, dtype) * frequencies.astype(dtype)
    return angles
