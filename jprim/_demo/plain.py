"""jprim's ops in the fastest form that plain JAX has. The demo and the benchmarks race these."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import gelu, log_softmax, softmax
from jax.numpy import add

__all__ = [
    "add",
    "cross_entropy",
    "dot_product_attention",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "softmax",
]


def embedding(ids: Array, table: Array) -> Array:
    return table[ids]


def linear(x: Array, kernel: Array, bias: Array | None = None) -> Array:
    return x @ kernel if bias is None else x @ kernel + bias


def layer_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    # One pass over x: quicker than jprim's formula, and wrong where the mean is large.
    return jax.nn.standardize(x, epsilon=epsilon) * scale + bias


def dropout(x: Array, key: Array | None, p: float, *, training: bool = True) -> Array:
    if not training:
        return x
    assert key is not None
    return jnp.where(jax.random.bernoulli(key, 1 - p, x.shape), x / (1 - p), 0)


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    mask: Array | None = None,
    is_causal: bool = False,
    dropout_rate: float = 0,
    dropout_key: Array | None = None,
    broadcast_dropout: bool = False,
) -> Array:
    # jax.nn's has no dropout, and is slower than products with the heads in front.
    group = query.shape[-2] // key.shape[-2]
    key, value = (jnp.repeat(x, group, -2) for x in (key, value))
    query, key, value = (x.swapaxes(-2, -3) for x in (query, key, value))
    logits = query * query.shape[-1] ** -0.5 @ key.mT
    if is_causal:
        logits = jnp.where(
            jnp.tri(logits.shape[-2], logits.shape[-1], dtype=bool), logits, -jnp.inf
        )
    if mask is not None:
        logits = jnp.where(mask, logits, jnp.finfo(logits.dtype).min)
    shares = softmax(logits)
    if dropout_rate:
        assert dropout_key is not None
        shape = shares.shape[-2:] if broadcast_dropout else shares.shape
        is_kept = jax.random.bernoulli(dropout_key, 1 - dropout_rate, shape)
        shares = jnp.where(is_kept, shares / (1 - dropout_rate), 0)
    return (shares @ value).swapaxes(-2, -3)


def cross_entropy(logits: Array, labels: Array) -> Array:
    chosen = jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    return jnp.mean(jax.nn.logsumexp(logits, axis=-1) - chosen)
