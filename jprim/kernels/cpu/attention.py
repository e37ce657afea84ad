"""Attention kernels. They store no weights, and skip the keys that a block of queries masks out."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim import _compat
from jprim.core import dtypes
from jprim.core.checks import Spec
from jprim.kernels.cpu import batches, dropout, library, limits, products
from jprim.kernels.cpu.products import summed_to, wide
from jprim.lowering.batch import current_shard
from jprim.ops._common import Gradients, Names
from jprim.ops.attention import dot_product_attention, finite_or_zero, scale_of, without_shift
from jprim.ops.dropout import Rate

# Each head's keys are packed, which fewer queries than this do not repay.
_MIN_QUERIES = 8


def _fits(
    query: Spec,
    key: Spec,
    value: Spec,
    bias: Spec | None,
    mask: Spec | None,
    scale: Spec | None,
    dropout_rate: Rate | None,
    dropout_key: Spec | None,
    *,
    precision: Any,
    **_: Any,
) -> str | None:
    if 0 in (query.size, key.size, value.size):
        return "an array is empty"
    if (
        dropout_rate
        and dropout_key is not None
        and (reason := dropout.can_draw(dropout_key, dropout_rate))
    ):
        return reason
    return products.product_fits(precision, query=query, key=key, value=value)


def _wins(query: Spec, *_: Any, **__: Any) -> str | None:
    if query.shape[-3] < _MIN_QUERIES:
        return f"below {_MIN_QUERIES} queries, XLA's products are as fast"
    return None


def _batch(
    query: Spec, key: Spec, value: Spec, bias: Spec | None, mask: Spec | None, *_: Any, **__: Any
) -> set[str] | None:
    if query.ndim < 4:
        return None
    return batches.following(query, query=query, key=key, value=value, bias=bias, mask=mask)


@dot_product_attention.def_kernel(fits=_fits, wins=_wins, batch=_batch)
def _attention(query: Array, key: Array, value: Array, *others: Any, **options: Any) -> Array:
    output = Spec((*query.shape[:-1], value.shape[-1]), np.float32)
    mixed = _call("dot_product_attention", output, (), query, key, value, *others, **options)
    return dtypes.cast(mixed, jnp.result_type(query, key, value))


@dot_product_attention.grad.def_kernel(
    fits=limits.of_forward(_fits), wins=limits.of_forward(_wins), batch=_batch
)
def _attention_grad(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    scale: Array | None,
    *others: Any,
    needs: Names,
    **options: Any,
) -> Gradients:
    *batch, queries, heads, _ = query.shape
    keys, key_heads = key.shape[-3:-1]
    shapes = (
        query.shape,
        *((*batch, keys, key_heads, heads // key_heads, x.shape[-1]) for x in (key, value)),
        (*(batch or [1]), heads, queries, keys) if "bias" in needs else (0,),
    )
    operands: tuple[Any, ...] = query, key, value, bias, mask, scale, *others
    outputs = [Spec(shape, np.float32) for shape in shapes]
    toward_keys, toward_queries, grad_value, grad_logits = _call(
        "dot_product_attention_grad", outputs, (wide(grad),), *operands, **options
    )
    factor = scale_of(scale, wide(query))
    gradients = {
        "query": toward_keys * factor,
        "key": sum(jnp.unstack(toward_queries, axis=-2)) * factor,
        "value": sum(jnp.unstack(grad_value, axis=-2)),
        "scale": summed_to(toward_keys * finite_or_zero(wide(query)), Spec((), np.float32)),
    }
    if bias is not None and "bias" in needs:
        gradients["bias"] = without_shift(summed_to(grad_logits, bias))
    return gradients


def _call(
    name: str,
    outputs: Any,
    extra: tuple[Array, ...],
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    scale: Array | None,
    dropout_rate: Rate | None,
    dropout_key: Array | None,
    *,
    is_causal: bool,
    broadcast_dropout: bool,
    precision: Any,
) -> Any:
    rate = dropout_rate or Rate(keep=1.0)
    numbers = (
        scale_of(scale, wide(query)),
        wide(rate.keep_probability()),
        rate.factor(np.float32, True, "upscale_in_train"),
    )
    return library.call(
        name,
        outputs,
        *map(wide, (query, key, value)),
        wide(None if bias is None else _per_logit(bias, query, key)),
        jnp.zeros(0, bool) if mask is None else _per_logit(mask, query, key),
        jnp.stack(numbers),
        jnp.zeros(0, np.uint32) if dropout_key is None else dropout.key_words(dropout_key),
        current_shard().position(),
        *extra,
        vmap_method="sequential",
        is_causal=bool(is_causal),
        shares_dropout=bool(broadcast_dropout),
        uniform_bits=np.int32(_compat.uniform_float32_bits()),
    )


def _per_logit(x: Array, query: Array, key: Array) -> Array:
    """A bias or a mask as [batch or 1, heads or 1, queries or 1, keys]."""
    x = lax.broadcast_to_rank(x, max(query.ndim, 4))
    batch = x.shape[:-3] if math.prod(x.shape[:-3]) == 1 else query.shape[:-3]
    rows = (*x.shape[-3:-1], key.shape[-3])
    return jnp.broadcast_to(x, (*batch, *rows)).reshape(-1, *rows)
