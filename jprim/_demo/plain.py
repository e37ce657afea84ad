"""jprim's ops in the fastest form that plain JAX has. The demo and the benchmarks race these."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import gelu, log_softmax, softmax
from jax.numpy import add

__all__ = [
    "add",
    "cross_entropy",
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


def linear(x: Array, kernel: Array, bias: Array) -> Array:
    return x @ kernel + bias


def layer_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    # One pass over x: quicker than jprim's formula, and wrong where the mean is large.
    return jax.nn.standardize(x, epsilon=epsilon) * scale + bias


def dropout(x: Array, key: Array | None, p: float, *, training: bool = True) -> Array:
    if not training:
        return x
    assert key is not None
    return jnp.where(jax.random.bernoulli(key, 1 - p, x.shape), x / (1 - p), 0)


def cross_entropy(logits: Array, labels: Array) -> Array:
    chosen = jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    return jnp.mean(jax.nn.logsumexp(logits, axis=-1) - chosen)
