"""A network as an ordinary NNX module, which knows nothing of jprim."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from models import plain_ops
from models.layers import MOMENTUM, Network, padding

# Makes a layer, given `rngs`.
_Maker = Callable[..., nnx.Module]


class NnxModel(nnx.Module):
    """In training mode. NNX needs every layer's input size, so they are read from `inputs`."""

    def __init__(
        self,
        network: Network,
        inputs: Any,
        *,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.network, self.dtype, self.param_dtype = network, dtype, param_dtype
        makers: dict[str, _Maker] = {}

        def record(name: str, make: _Maker) -> nnx.Module:
            makers[name] = make
            return make(rngs=nnx.Rngs(0))

        jax.eval_shape(lambda x: network(_Layers(record, dtype, param_dtype), x), inputs)
        self.layers = nnx.Dict({name: make(rngs=rngs) for name, make in makers.items()})

    def __call__(self, x: Array) -> Array:
        net = _Layers(lambda name, _: self.layers[name], self.dtype, self.param_dtype)
        return self.network(net, x)


class _Layers:
    ops, channel_axis = plain_ops, -1

    def __init__(
        self, find: Callable[[str, _Maker], nnx.Module], dtype: Any, param_dtype: Any
    ) -> None:
        self.find, self.types = find, {"dtype": dtype, "param_dtype": param_dtype}

    def _layer(self, name: str, kind: _Maker, *sizes: Any, **options: Any) -> Any:
        return self.find(name, functools.partial(kind, *sizes, **options, **self.types))

    def dense(self, name: str, x: Array, features: int, has_bias: bool = True) -> Array:
        return self._layer(name, nnx.Linear, x.shape[-1], features, use_bias=has_bias)(x)

    def embed(self, name: str, ids: Array, count: int, features: int) -> Array:
        return self._layer(name, nnx.Embed, count, features)(ids)

    def conv(
        self, name: str, x: Array, features: int, size: int, stride: int = 1, groups: int = 1
    ) -> Array:
        sizes = x.shape[-1], features, (size, size), stride
        options = {"padding": padding(size), "feature_group_count": groups, "use_bias": False}
        return self._layer(name, nnx.Conv, *sizes, **options)(x)

    def conv_transpose(self, name: str, x: Array, features: int, size: int) -> Array:
        return self._layer(name, nnx.ConvTranspose, x.shape[-1], features, (size, size), 2)(x)

    def batch_norm(self, name: str, x: Array) -> Array:
        return self._layer(name, nnx.BatchNorm, x.shape[-1], momentum=MOMENTUM)(x)

    def layer_norm(self, name: str, x: Array, epsilon: float = 1e-6) -> Array:
        return self._layer(name, nnx.LayerNorm, x.shape[-1], epsilon=epsilon)(x)

    def dropout(self, name: str, x: Array, rate: float) -> Array:
        return self.find(name, functools.partial(nnx.Dropout, rate))(x)

    def causal_attention(self, name: str, x: Array, heads: int, dropout_rate: float) -> Array:
        options = {"dropout_rate": dropout_rate, "deterministic": False, "decode": False}
        attention = self._layer(name, nnx.MultiHeadAttention, heads, x.shape[-1], **options)
        return attention(x, mask=nnx.make_causal_mask(jnp.ones(x.shape[:-1])))
