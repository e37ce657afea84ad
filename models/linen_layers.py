"""A network as an ordinary linen module, which knows nothing of jprim."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from models import plain_ops
from models.layers import MOMENTUM, Network, padding


class LinenModel(nn.Module):
    network: Network
    training: bool = True
    dtype: Any = None
    param_dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return self.network(_Layers(self.training, self.dtype, self.param_dtype), x)


class _Layers:
    ops, channel_axis = plain_ops, -1

    def __init__(self, training: bool, dtype: Any, param_dtype: Any) -> None:
        self.training, self.types = training, {"dtype": dtype, "param_dtype": param_dtype}

    def dense(self, name: str, x: Array, features: int, has_bias: bool = True) -> Array:
        return nn.Dense(features, use_bias=has_bias, name=name, **self.types)(x)

    def embed(self, name: str, ids: Array, count: int, features: int) -> Array:
        return nn.Embed(count, features, name=name, **self.types)(ids)

    def conv(
        self, name: str, x: Array, features: int, size: int, stride: int = 1, groups: int = 1
    ) -> Array:
        options = {"padding": padding(size), "feature_group_count": groups, "use_bias": False}
        return nn.Conv(features, (size, size), stride, name=name, **options, **self.types)(x)

    def conv_transpose(self, name: str, x: Array, features: int, size: int) -> Array:
        return nn.ConvTranspose(features, (size, size), (2, 2), name=name, **self.types)(x)

    def batch_norm(self, name: str, x: Array) -> Array:
        return nn.BatchNorm(not self.training, momentum=MOMENTUM, name=name, **self.types)(x)

    def layer_norm(self, name: str, x: Array, epsilon: float = 1e-6) -> Array:
        return nn.LayerNorm(epsilon, name=name, **self.types)(x)

    def dropout(self, name: str, x: Array, rate: float) -> Array:
        return nn.Dropout(rate, deterministic=not self.training, name=name)(x)

    def causal_attention(self, name: str, x: Array, heads: int, dropout_rate: float) -> Array:
        options = {"dropout_rate": dropout_rate, "deterministic": not self.training}
        attention = nn.MultiHeadAttention(heads, name=name, **options, **self.types)
        return attention(x, mask=nn.make_causal_mask(jnp.ones(x.shape[:-1])))
