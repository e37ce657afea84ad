"""Layers computed by a module of ops: `jprim`, `plain_ops`, `best_ops` or `torch_ops`."""

import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from models import plain_ops
from models.layers import MOMENTUM, Tensor, padding
from models.variables import Variables, initialized


class OpLayers:
    """Reads the variables that `linen_layers` makes. `statistics` collects the new running ones.

    In training, `key_of(name)` gives a layer its dropout key. `dtype` is Flax's: the type to
    compute in, whatever the weights'. With `channel_axis=1`, kernels are [out, in, height, width].
    """

    def __init__(
        self,
        ops: ModuleType,
        variables: Variables,
        *,
        training: bool = False,
        key_of: Callable[[str], Array] | None = None,
        channel_axis: int = -1,
        dtype: Any = None,
    ) -> None:
        self.ops, self.variables, self.training, self.key_of = ops, variables, training, key_of
        self.channel_axis, self.dtype = channel_axis, dtype
        self.statistics: dict[str, dict[str, Tensor]] = {}

    def variable(self, path: tuple[str, ...], shape: tuple[int, ...]) -> Tensor:
        """The array at `path`. `shape` is for making it, with the channels last."""
        found: Any = self.variables
        for step in path:
            found = found[step]
        return found

    def _cast(self, x: Tensor) -> Tensor:
        return x if self.dtype is None else x.astype(self.dtype)

    def _weight(self, *path: str, shape: tuple[int, ...]) -> Tensor:
        return self._cast(self.variable(("params", *path), shape))

    def _vectors(self, collection: str, name: str, parts: list[str], size: int) -> list[Tensor]:
        return [self.variable((collection, name, part), (size,)) for part in parts]

    def dense(self, name: str, x: Tensor, features: int, has_bias: bool = True) -> Tensor:
        kernel = self._weight(name, "kernel", shape=(x.shape[-1], features))
        bias = self._weight(name, "bias", shape=(features,)) if has_bias else None
        return self.ops.linear(self._cast(x), kernel, bias)

    def table(self, name: str, count: int, features: int) -> Tensor:
        return self._weight(name, "embedding", shape=(count, features))

    def embed(self, name: str, ids: Tensor, count: int, features: int) -> Tensor:
        return self.ops.embedding(ids, self.table(name, count, features))

    def conv(
        self, name: str, x: Tensor, features: int, size: int, stride: int = 1, groups: int = 1
    ) -> Tensor:
        inputs = x.shape[self.channel_axis] // groups
        kernel = self._weight(name, "kernel", shape=(size, size, inputs, features))
        options = {"stride": stride, "padding": padding(size), "groups": groups}
        return self.ops.conv2d(self._cast(x), kernel, **options, channel_axis=self.channel_axis)

    def conv_transpose(self, name: str, x: Tensor, features: int, size: int) -> Tensor:
        kernel = self._weight(
            name, "kernel", shape=(size, size, x.shape[self.channel_axis], features)
        )
        bias = self._weight(name, "bias", shape=(features,))
        # Flax stores the kernel that slides over the spread-out input.
        if self.channel_axis == -1:
            kernel = kernel[::-1, ::-1].mT
        else:
            backwards = list(reversed(range(size)))
            kernel = kernel[:, :, backwards][..., backwards].swapaxes(0, 1)
        options = {"stride": 2, "padding": size // 2 - 1, "channel_axis": self.channel_axis}
        return self.ops.conv_transpose2d(self._cast(x), kernel, bias, **options)

    def batch_norm(self, name: str, x: Tensor) -> Tensor:
        channels = x.shape[self.channel_axis]
        x, mean, variance = self.ops.batch_norm(
            x,
            *self._vectors("batch_stats", name, ["mean", "var"], channels),
            *self._vectors("params", name, ["scale", "bias"], channels),
            training=self.training,
            momentum=MOMENTUM,
            channel_axis=self.channel_axis,
        )
        self.statistics[name] = {"mean": mean, "var": variance}
        return self._cast(x)

    def layer_norm(self, name: str, x: Tensor, epsilon: float = 1e-6) -> Tensor:
        scale, bias = self._vectors("params", name, ["scale", "bias"], x.shape[-1])
        return self._cast(self.ops.layer_norm(x, scale, bias, epsilon=epsilon))

    def rms_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        (scale,) = self._vectors("params", name, ["scale"], x.shape[-1])
        return self._cast(self.ops.rms_norm(x, scale, epsilon=epsilon))

    def _key(self, name: str) -> Array:
        if self.key_of is None:
            raise ValueError(f"{name} has dropout, so training needs `key_of`")
        return self.key_of(name)

    def dropout(self, name: str, x: Tensor, rate: float) -> Tensor:
        return self.ops.dropout(x, self._key(name), rate) if self.training and rate else x

    def attention_dropout(self, name: str, rate: float) -> dict[str, Any]:
        """The keywords that give `dot_product_attention` its dropout."""
        is_on = self.training and rate
        return {"dropout_rate": rate, "dropout_key": self._key(name)} if is_on else {}

    def causal_attention(self, name: str, x: Tensor, heads: int, dropout_rate: float) -> Tensor:
        width = x.shape[-1]
        whole, by_head = (width,), (heads, width // heads)

        def project(role: str, x: Tensor, inputs: Any, outputs: Any) -> Tensor:
            kernel = self._weight(name, role, "kernel", shape=(*inputs, *outputs))
            bias = self._weight(name, role, "bias", shape=outputs)
            y = self.ops.linear(x, kernel.reshape(width, width), bias.reshape(width))
            return y.reshape(*x.shape[:-1], *outputs)

        mixed = self.ops.dot_product_attention(
            *(project(role, x, whole, by_head) for role in ("query", "key", "value")),
            is_causal=True,
            broadcast_dropout=True,
            **self.attention_dropout(name, dropout_rate),
        )
        return project("out", mixed.reshape(x.shape), by_head, whole)


def keys_from(key: Array) -> Callable[[str], Array]:
    """A `key_of` that folds the layer's name into `key`."""
    return lambda name: jax.random.fold_in(key, zlib.crc32(name.encode()))


class _ShapeRecorder(OpLayers):
    def variable(self, path: tuple[str, ...], shape: tuple[int, ...]) -> Array:
        parent = self.variables
        for step in path[:-1]:
            parent = parent.setdefault(step, {})
        parent[path[-1]] = jax.ShapeDtypeStruct(shape, jnp.float32)
        return jnp.zeros(shape, jnp.float32)


def initial_variables(network: Callable[..., Tensor], *inputs: Any) -> Variables:
    """Random variables for `network`, with the channels last."""
    net = _ShapeRecorder(plain_ops, {"params": {}, "batch_stats": {}})
    jax.eval_shape(lambda *arrays: network(net, *arrays), *inputs)
    return initialized(net.variables)
