"""Attention that holds its weights, in as few passes over them as `jax.nn`'s.

The gradient writes the weights exactly as the forward pass does, so XLA computes them once where it
sees both. Across a `scan` or a `checkpoint` they are computed again, and not stored.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.core import dtypes
from jprim.ops._attention_call import Attention
from jprim.ops._common import Gradients, Names, masked
from jprim.ops._heads import finite_or_zero, group_size
from jprim.ops._products import contract, is_algorithm
from jprim.ops.attention import attention_op, is_seen, masked_logits, without_shift
from jprim.ops.dropout import dropout_op
from jprim.ops.forms.softmax import slopes_of_softmax
from jprim.ops.softmax import below
from jprim.rules.sharding import explicit_sharding


def _fits(*args: Any, needs: Names = frozenset(), **kwargs: Any) -> str | None:
    a = Attention(*args, **kwargs)
    if dtypes.promoted_dtype(*a[:3]) not in (jnp.bfloat16, jnp.float32):
        return "the type is neither bfloat16 nor float32"
    if any(x.size == 0 for x in a[:3]):
        return "an array is empty"
    if is_algorithm(a.precision):
        return "an algorithm sets the products' type"
    return "the scale has a gradient" if "scale" in needs else None


def _product(
    a: Attention, subscripts: str, *operands: Array, like: Array | None = None, rounded: bool = True
) -> Array:
    """An einsum in which H is the query heads, and h the key heads. It is sharded as `like` is."""
    groups = a.key.shape[-2], group_size(a.query.shape[-2], a.key.shape[-2])
    *inputs, output = subscripts.replace("->", ",").split(",")

    def grouped(x: Array, letters: str) -> Array:
        if "H" not in letters or groups[1] == 1:
            return x
        axis = x.ndim - len(letters) + letters.index("H")
        return x.reshape(*x.shape[:axis], *groups, *x.shape[axis + 1 :])

    heads = "h" if groups[1] == 1 else "hg"
    left, right = map(grouped, operands, inputs)
    sharding = None if like is None else explicit_sharding(grouped(like, output))
    subscripts = "...{},...{}->...{}".format(*inputs, output).replace("H", heads)
    result = contract(subscripts, left, right, a.precision, sharding, rounded)
    if "H" not in output:
        return result
    axis = a.query.ndim - 3 + output.index("H")
    return lax.collapse(result, axis, axis + len(heads))


def _logits(a: Attention, products: Array, bias: Array | None) -> Array:
    scores = dtypes.widened(products) * a.factor()
    if cap := a.logits_soft_cap:
        scores = cap * jnp.tanh(scores / cap)
    return masked_logits(a._replace(bias=bias), scores)


def _products(a: Attention) -> Array:
    """They are float32, unless the call shows that its logits were written for bfloat16."""
    rounded = a.logits_dtype == "bfloat16" or a.mask_value == float(jnp.finfo(jnp.bfloat16).min)
    return _product(a, "qHd,khd->Hqk", a.query, a.key, rounded=rounded)


def _scaled_softmax(a: Attention, logits: Array) -> Array:
    """The weights as they are stored: times dropout's factor, and 0 for a masked NaN."""
    exps = jnp.exp(below(logits, logits.max(-1, keepdims=True)))
    total, allowed = exps.sum(-1, keepdims=True), a.allowed()
    weights = dtypes.cast(exps / total * _upscaling(a), a.query.dtype)
    # Without `abs`, XLA would undo a rounding that is widened again, and store float32.
    weights = abs(weights)
    return masked(weights, None if allowed is None else allowed | (weights < jnp.inf), 0)


def _upscaling(a: Attention) -> Array | float:
    rate = a.dropout_rate
    return 1.0 if rate is None else rate.factor(jnp.float32, True, "upscale_in_train")


def _kept(a: Attention, x: Array) -> Array:
    """`x`, which has a value for each weight, with 0 where dropout takes that away."""
    if a.dropout_rate is None:
        return x
    like = jnp.ones(x.shape[-2:]) if a.broadcast_dropout else jnp.ones_like(x)
    options: dict[str, Any] = {"training": True, "mode": "downscale_in_infer", "axis": None}
    mask = dropout_op(like, a.dropout_key, a.dropout_rate, **options).mask
    return x * lax.broadcast_to_rank(mask.astype(x.dtype), x.ndim)


def _mixed_values(a: Attention, weights: Array) -> Array:
    """`weights @ value`, in which an inf or a NaN reaches only the queries that attend to it."""
    mix = functools.partial(_product, a, "Hqk,khd->qHd", weights, like=a.query)
    if (allowed := a.allowed()) is None:
        return mix(a.value)
    if allowed.shape[-3:-1] == (1, 1):
        return mix(jnp.where(allowed[..., 0, 0, :, None, None], a.value, finite_or_zero(a.value)))
    # A NaN counts as both infinities, whose sum it is.
    rises, falls = (is_seen(a, allowed, ~(sign * a.value < jnp.inf)) for sign in (1, -1))
    y, zero = mix(finite_or_zero(a.value)), jnp.zeros((), weights.dtype)
    return y + (jnp.where(rises, jnp.inf, zero) - jnp.where(falls, jnp.inf, zero))


def _nan_without_logits(a: Attention, y: Array) -> Array:
    """`y` with NaN for each query whose logits are all -inf."""
    allowed, unmasked = a.allowed(), a.unmasked()
    if allowed is None or a.mask_value is None or (a.bias is None and a.mask_value > -jnp.inf):
        return y
    is_finite = allowed if unmasked is None or a.mask_value == -jnp.inf else allowed | ~unmasked
    return jnp.where(is_finite.any(-1, keepdims=True).swapaxes(-2, -3), y, jnp.nan)


@attention_op.def_form(platform="gpu", fits=_fits)
def _attention(*args: Any, **kwargs: Any) -> Array:
    a = Attention(*args, **kwargs).promoted()
    weights = _kept(a, _scaled_softmax(a, _logits(a, _products(a), a.bias)))
    return a.without_padding(_nan_without_logits(a, _mixed_values(a, weights)))


@attention_op.grad.def_form(
    platform="gpu", fits=lambda grad, *args, **kwargs: _fits(*args, **kwargs)
)
def _attention_grad(grad: Array, *args: Any, needs: Names, **kwargs: Any) -> Gradients:
    a = Attention(*args, **kwargs).promoted()
    grad, allowed = a.without_padding(grad), a.allowed()
    logits, pullback = jax.vjp(functools.partial(_logits, a), _products(a), a.bias)
    weights = _scaled_softmax(a, logits)
    grad_weights = _product(a, "qHd,khd->Hqk", grad, a.value)
    query, key = a.query, a.key
    if allowed is not None:
        # An inf or a NaN must not pass between a query and a key that is masked from it. XLA would
        # leave `isfinite` out of the softmax's kernel.
        query, key = finite_or_zero(query), finite_or_zero(key)
        grad_weights = masked(grad_weights, allowed | (abs(grad_weights) < jnp.inf), 0)
    grad_p = _kept(a, dtypes.widened(grad_weights)) * _upscaling(a)
    p = dtypes.widened(weights) * (1 / _upscaling(a))
    grad_logits = slopes_of_softmax(grad_p, p, (p.ndim - 1,))
    grad_products, grad_bias = pullback(grad_logits)
    grad_products = dtypes.cast(masked(grad_products, allowed, 0), query.dtype)
    gradients = {
        "query": _product(a, "Hqk,khd->qHd", grad_products, key, like=query),
        "key": _product(a, "Hqk,qHd->khd", grad_products, query, like=key),
        "value": _product(a, "Hqk,qHd->khd", _kept(a, weights), grad, like=a.value),
    }
    if a.bias is not None:
        gradients["bias"] = without_shift(a, grad_bias)
    return gradients
