"""Ordinary Flax models, in linen here and in NNX in `nnx_models`. None knows of jprim.

Every model maps a batch to logits, and is in training mode.
"""

import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.models.networks import MOBILENET_STAGES

Stages = Sequence[tuple[int, int, int, int]]
STEM, HEAD, CLASSES = 32, 1280, 10
# The input and output channels of each block of ResNet-18. One that widens also halves the image.
RESIDUAL_BLOCKS = tuple(itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)))


def blocks_of(stages: Stages) -> Iterator[tuple[int, int, int, int]]:
    """The input, hidden and output channels of each block, and its stride."""
    inputs = STEM
    for expansion, outputs, count, stride in stages:
        for index in range(count):
            yield inputs, inputs * expansion, outputs, stride if index == 0 else 1
            inputs = outputs


class TransformerSize(NamedTuple):
    layers: int = 4
    width: int = 256
    heads: int = 8
    vocabulary: int = 1000
    length: int = 128
    dropout: float = 0.1


class LinenConvNorm(nn.Module):
    features: int
    size: int = 1
    stride: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        window = (self.size, self.size)
        x = nn.Conv(
            self.features, window, self.stride, feature_group_count=self.groups, use_bias=False
        )(x)
        return nn.BatchNorm(use_running_average=False)(x)


class LinenMobileNetV2(nn.Module):
    stages: Stages = MOBILENET_STAGES

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu6(LinenConvNorm(STEM, 3, 2)(x))
        for inputs, hidden, outputs, stride in blocks_of(self.stages):
            y = x if hidden == inputs else nn.relu6(LinenConvNorm(hidden)(x))
            y = nn.relu6(LinenConvNorm(hidden, 3, stride, groups=hidden)(y))
            y = LinenConvNorm(outputs)(y)
            x = x + y if y.shape == x.shape else y
        x = nn.relu6(LinenConvNorm(HEAD)(x)).mean((1, 2))
        return nn.Dense(CLASSES)(nn.Dropout(0.2, deterministic=False)(x))


class LinenResNet18(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.max_pool(nn.relu(LinenConvNorm(64, 7, 2)(x)), (3, 3), (2, 2), "SAME")
        for inputs, outputs in RESIDUAL_BLOCKS:
            y = nn.relu(LinenConvNorm(outputs, 3, outputs // inputs)(x))
            y = LinenConvNorm(outputs, 3)(y)
            x = nn.relu(y + (x if outputs == inputs else LinenConvNorm(outputs, 1, 2)(x)))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


class LinenTransformer(nn.Module):
    """A causal language model with its norms before each branch."""

    size: TransformerSize = TransformerSize()

    @nn.compact
    def __call__(self, ids: Array) -> Array:
        layers, width, heads, vocabulary, length, rate = self.size
        dropout = nn.Dropout(rate, deterministic=False)
        mask = nn.make_causal_mask(ids)
        x = nn.Embed(vocabulary, width)(ids) + nn.Embed(length, width)(jnp.arange(ids.shape[1]))
        x = dropout(x)
        for _ in range(layers):
            attention = nn.MultiHeadAttention(heads, dropout_rate=rate, deterministic=False)
            x += dropout(attention(nn.LayerNorm()(x), mask=mask))
            hidden = nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x)))
            x += dropout(nn.Dense(width)(dropout(hidden)))
        return nn.Dense(vocabulary)(nn.LayerNorm()(x))


class LinenMlp(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.relu(nn.Dense(256)(x))
        return nn.Dense(CLASSES)(x)


class Workload(NamedTuple):
    """One architecture in both APIs, and a batch for it."""

    linen: nn.Module
    build_nnx: Callable[[], Any]
    inputs: np.ndarray
    labels: np.ndarray


def mobilenet_v2(batch: int = 8, side: int = 128, stages: Stages = MOBILENET_STAGES) -> Workload:
    return Workload(
        LinenMobileNetV2(stages),
        _nnx_builder("NnxMobileNetV2", stages),
        *_labelled(batch, side, side, 3),
    )


def resnet18(batch: int = 8, side: int = 128) -> Workload:
    return Workload(LinenResNet18(), _nnx_builder("NnxResNet18"), *_labelled(batch, side, side, 3))


def transformer(batch: int = 8, **sizes: Any) -> Workload:
    size = TransformerSize(**sizes)
    ids = np.random.default_rng(0).integers(0, size.vocabulary, (batch, size.length + 1), np.int32)
    return Workload(
        LinenTransformer(size),
        _nnx_builder("NnxTransformer", size),
        ids[:, :-1],
        ids[:, 1:],
    )


def mlp(batch: int = 128, features: int = 784) -> Workload:
    return Workload(LinenMlp(), _nnx_builder("nnx_mlp", features), *_labelled(batch, features))


def _labelled(batch: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((batch, *shape), np.float32)
    return inputs, rng.integers(0, CLASSES, batch, np.int32)


def _initial(shapes: Any) -> Any:
    """Initial variables from NumPy. Flax's initializers take longer to compile than the step."""
    rng = np.random.default_rng(0)

    def array(path: Any, x: Any) -> Any:
        name = jax.tree_util.keystr(path)
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.key(rng.integers(2**31))
        if "kernel" in name or "embedding" in name:
            return rng.normal(0, math.prod(x.shape[:-1]) ** -0.5, x.shape).astype(x.dtype)
        return np.full(x.shape, "scale" in name or "var" in name, x.dtype)

    return jax.device_put(jax.tree.map_with_path(array, shapes))


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def loss_of(
    apply: Callable[..., Any], criterion: Callable[..., Array] = cross_entropy
) -> Callable[..., Any]:
    """A pure `loss(params, state, inputs, labels) -> (loss, state)` around linen's `apply`."""

    def loss(params: Any, state: Any, inputs: Array, labels: Array) -> tuple[Array, Any]:
        statistics, key = state
        key, dropout_key = jax.random.split(key)
        logits, statistics = apply(
            {"params": params, **statistics},
            inputs,
            rngs={"dropout": dropout_key},
            mutable=["batch_stats"],
        )
        return criterion(logits, labels), (statistics, key)

    return loss


def linen_loss(model: nn.Module, inputs: Array) -> tuple[Callable[..., Any], Any, Any]:
    """A model's loss, and its first arguments."""
    variables = _initial(jax.eval_shape(model.init, jax.random.key(0), inputs))
    return loss_of(model.apply), variables.pop("params"), (variables, jax.random.key(1))


def nnx_loss(model: Any) -> tuple[Callable[..., Any], Any, Any]:
    return _nnx_models().nnx_loss(model)


def _nnx_builder(name: str, *sizes: Any) -> Callable[[], Any]:
    def build() -> Any:
        models = _nnx_models()
        model, nnx = getattr(models, name), models.nnx
        return _initial(nnx.eval_shape(lambda: model(*sizes, rngs=nnx.Rngs(0))))

    return build


def _nnx_models() -> Any:
    # Late, because linen runs on versions of JAX that NNX cannot be imported on.
    return importlib.import_module("benchmarks.nnx_models")
