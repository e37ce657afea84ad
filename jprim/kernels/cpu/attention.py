"""Attention kernels. They store no weights, and skip the keys that a block of queries masks out."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim import _compat
from jprim.core import dtypes
from jprim.core.checks import Spec
from jprim.kernels.cpu import batches, crossovers, dropout, library, limits, products
from jprim.kernels.cpu.layers import wide
from jprim.kernels.cpu.products import summed_to
from jprim.lowering.batch import current_shard
from jprim.lowering.target import Target
from jprim.ops._attention_call import Attention
from jprim.ops._common import Gradients, Names
from jprim.ops._heads import finite_or_zero
from jprim.ops.attention import dot_product_attention, saves_output, without_shift
from jprim.ops.dropout import Rate

# The gradient is cut into about this many tasks, where that takes little memory.
_ENOUGH_TASKS = 64
# `Rounding` in attention.h.
_ROUNDINGS = {None: 0, "bfloat16": 1, "float16": 2}


def _fits(*args: Any, needs: Names = frozenset(), **kwargs: Any) -> str | None:
    a = Attention(*args, **kwargs)
    if 0 in (a.query.size, a.key.size, a.value.size):
        return "an array is empty"
    if a.dropout_rate and (reason := dropout.can_draw(a.dropout_key, a.dropout_rate)):
        return reason
    return products.product_fits(a.precision, query=a.query, key=a.key, value=a.value)


def _wins(query: Spec, *_: Any, target: Target, **__: Any) -> str | None:
    # Each head's keys are packed, which a few queries do not repay.
    return crossovers.reached(target, "dot_product_attention", queries=query.shape[-3])


def _beats_plain_jax(query: Spec, key: Spec, *_: Any, size: str | None, **__: Any) -> str | None:
    (queries, heads, dim), keys = query.shape[-3:], key.shape[-3]
    # The kernel pays for each row of weights. XLA pays for moving several wide heads to the front.
    has_short_rows = keys < 12 or (keys < 48 and queries > 2 * keys)
    if has_short_rows and (heads == 1 or dim < 32):
        return "XLA is as fast with so few keys"
    if queries <= 4 and dim < 32:
        return "XLA is as fast with so few queries and such small heads"
    # XLA makes several calls for it, so it need not be as large as other ops.
    return None if query.size >= 2**12 and queries * keys >= 144 else size


dot_product_attention._definition.beats_plain_jax = _beats_plain_jax


def batch_operands(*args: Any, **kwargs: Any) -> set[str] | None:
    a = Attention(*args, **kwargs)
    if a.query.ndim < 4:
        return None
    arrays = {name: getattr(a, name) for name in ("query", "key", "value", "bias", "mask")}
    per_logit = {name: Spec((*x.shape, 1, 1, 1), x.dtype) for name, x in a.counts.items()}
    return batches.following(a.query, **arrays, **per_logit)


_SHARED: dict[str, Any] = {"batch": batch_operands, "residuals": True}


@dot_product_attention.def_kernel(fits=_fits, wins=_wins, **_SHARED)
def _attention(*args: Any, **kwargs: Any) -> tuple[Array, tuple[Array, ...]]:
    a = Attention(*args, **kwargs)
    shapes = (*a.query.shape[:-1], a.value.shape[-1]), *[a.logits_shape[:-1]] * 2
    mixed, peak, log_total = _call("dot_product_attention", shapes, a)
    y = a.without_padding(dtypes.cast(mixed, jnp.result_type(a.query, a.key, a.value)))
    return y, (peak, log_total, y) if saves_output() else (peak, log_total)


@dot_product_attention.grad.def_kernel(
    fits=limits.of_forward(_fits), wins=limits.of_forward(_wins), **_SHARED
)
def _attention_grad(
    grad: Array, *args: Any, needs: Names, residuals: tuple[Array, ...], **kwargs: Any
) -> Gradients:
    a = Attention(*args, **kwargs)
    # Each part of a key head's queries has sums of its own.
    parts = _parts(a)
    shapes = (
        a.query.shape,
        *((*x.shape[:-1], parts, x.shape[-1]) for x in (a.key, a.value)),
        a.logits_shape if "bias" in needs else (0,),
    )
    # XLA would scale copies, but the gradients of a bias and of the scale need the plain values.
    scales = needs.isdisjoint({"bias", "scale"})
    extra = wide(a.without_padding(grad)), *residuals[:2]
    toward_keys, toward_queries, grad_value, grad_logits = _call(
        "dot_product_attention_grad", shapes, a, *extra, scales=scales
    )
    factor = 1 if scales else a._replace(query=wide(a.query)).factor()
    gradients = {
        "query": toward_keys * factor,
        "key": sum(jnp.unstack(toward_queries, axis=-2)) * factor,
        "value": sum(jnp.unstack(grad_value, axis=-2)),
        "scale": summed_to(toward_keys * finite_or_zero(wide(a.query)), Spec((), np.float32)),
    }
    if "bias" in needs:
        terms = lax.broadcast_to_rank(grad_logits, max(a.bias.ndim, grad_logits.ndim))
        gradients["bias"] = without_shift(a, summed_to(terms, a.bias))
    return gradients


def _parts(a: Attention) -> int:
    heads = math.prod(a.key.shape[:-3]) * a.key.shape[-2]
    rows = a.queries * a.query.shape[-2] // a.key.shape[-2]
    # The parts together are no larger than the queries, but a single head is shared out.
    affordable = max(rows // a.keys, 2 if heads == 1 else 1)
    return max(min(_ENOUGH_TASKS // heads, affordable, rows // 96), 1)


def _call(name: str, shapes: Any, a: Attention, *extra: Array, **attributes: Any) -> Any:
    rate = a.dropout_rate or Rate(keep=1.0)
    numbers = (
        a._replace(query=wide(a.query)).factor(),
        wide(rate.keep_probability()),
        rate.factor(np.float32, True, "upscale_in_train"),
    )
    return library.call(
        name,
        [Spec(shape, np.float32) for shape in shapes],
        *map(wide, (a.query, a.key, a.value)),
        wide(None if a.bias is None else _by_row(a, a.bias, a.keys)),
        jnp.zeros(0, bool) if a.mask is None else _by_row(a, a.mask, a.keys),
        _bounds(a),
        jnp.stack(numbers),
        jnp.zeros(0, np.uint32) if a.dropout_key is None else dropout.key_words(a.dropout_key),
        current_shard().position(),
        *extra,
        vmap_method="sequential",
        options={
            "shares_dropout": bool(a.broadcast_dropout),
            "uniform_bits": np.int32(_compat.uniform_float32_bits()),
            "soft_cap": np.float32(a.logits_soft_cap or 0),
            "mask_value": np.float32(np.nan if a.mask_value is None else a.mask_value),
            "rounding": np.int32(_ROUNDINGS[a.logits_dtype]),
        },
        **attributes,
    )


def _bounds(a: Attention) -> Array:
    begin, end = a.bounds()
    if end is None:
        return jnp.zeros(0, np.int32)
    pair = jnp.broadcast_arrays(jnp.zeros_like(end) if begin is None else begin, end)
    return _by_row(a, jnp.concatenate(pair, -1), 2)


def _by_row(a: Attention, x: Array, length: int) -> Array:
    """`x`, which has a row for each query, as [batch or 1, heads or 1, queries or 1, length]."""
    x = lax.broadcast_to_rank(x, max(a.query.ndim, 4))
    batch = x.shape[:-3] if math.prod(x.shape[:-3]) == 1 else a.query.shape[:-3]
    rows = (*x.shape[-3:-1], length)
    return jnp.broadcast_to(x, (*batch, *rows)).reshape(-1, *rows)
