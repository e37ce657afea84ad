"""The models of `flax_models`, in NNX."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from benchmarks.flax_models import (
    CLASSES,
    HEAD,
    RESIDUAL_BLOCKS,
    STEM,
    Stages,
    TransformerSize,
    blocks_of,
    cross_entropy,
)
from benchmarks.models.networks import MOBILENET_STAGES


class NnxConvNorm(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int = 1,
        stride: int = 1,
        groups: int = 1,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        window = (size, size)
        self.conv = nnx.Conv(
            inputs, outputs, window, stride, feature_group_count=groups, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.norm(self.conv(x))


class NnxInvertedResidual(nnx.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.expand = None if hidden == inputs else NnxConvNorm(inputs, hidden, rngs=rngs)
        self.depthwise = NnxConvNorm(hidden, hidden, 3, stride, groups=hidden, rngs=rngs)
        self.project = NnxConvNorm(hidden, outputs, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        y = x if self.expand is None else nnx.relu6(self.expand(x))
        y = self.project(nnx.relu6(self.depthwise(y)))
        return x + y if y.shape == x.shape else y


class NnxMobileNetV2(nnx.Module):
    def __init__(self, stages: Stages = MOBILENET_STAGES, *, rngs: nnx.Rngs) -> None:
        self.stem = NnxConvNorm(3, STEM, 3, 2, rngs=rngs)
        self.blocks = nnx.Sequential(*(NnxInvertedResidual(*b, rngs) for b in blocks_of(stages)))
        self.head = NnxConvNorm(stages[-1][1], HEAD, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.classifier = nnx.Linear(HEAD, CLASSES, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.blocks(nnx.relu6(self.stem(x)))
        return self.classifier(self.dropout(nnx.relu6(self.head(x)).mean((1, 2))))


class NnxResidualBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.first = NnxConvNorm(inputs, outputs, 3, outputs // inputs, rngs=rngs)
        self.second = NnxConvNorm(outputs, outputs, 3, rngs=rngs)
        self.shortcut = None if outputs == inputs else NnxConvNorm(inputs, outputs, 1, 2, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        y = self.second(nnx.relu(self.first(x)))
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class NnxResNet18(nnx.Module):
    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.stem = NnxConvNorm(3, 64, 7, 2, rngs=rngs)
        self.blocks = nnx.Sequential(*(NnxResidualBlock(*b, rngs) for b in RESIDUAL_BLOCKS))
        self.classifier = nnx.Linear(512, CLASSES, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), "SAME")
        return self.classifier(self.blocks(x).mean((1, 2)))


class NnxTransformerBlock(nnx.Module):
    def __init__(self, size: TransformerSize, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(size.width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            size.heads,
            size.width,
            dropout_rate=size.dropout,
            deterministic=False,
            decode=False,
            rngs=rngs,
        )
        self.mlp_norm = nnx.LayerNorm(size.width, rngs=rngs)
        self.up = nnx.Linear(size.width, 4 * size.width, rngs=rngs)
        self.down = nnx.Linear(4 * size.width, size.width, rngs=rngs)
        self.dropout = nnx.Dropout(size.dropout, rngs=rngs)

    def __call__(self, x: Array, mask: Array) -> Array:
        x += self.dropout(self.attention(self.attention_norm(x), mask=mask))
        hidden = nnx.gelu(self.up(self.mlp_norm(x)))
        return x + self.dropout(self.down(self.dropout(hidden)))


class NnxTransformer(nnx.Module):
    def __init__(self, size: TransformerSize, *, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(size.vocabulary, size.width, rngs=rngs)
        self.positions = nnx.Embed(size.length, size.width, rngs=rngs)
        self.dropout = nnx.Dropout(size.dropout, rngs=rngs)
        self.blocks = nnx.List([NnxTransformerBlock(size, rngs) for _ in range(size.layers)])
        self.norm = nnx.LayerNorm(size.width, rngs=rngs)
        self.head = nnx.Linear(size.width, size.vocabulary, rngs=rngs)

    def __call__(self, ids: Array) -> Array:
        mask = nnx.make_causal_mask(ids)
        x = self.dropout(self.tokens(ids) + self.positions(jnp.arange(ids.shape[1])))
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


def nnx_mlp(features: int, *, rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(
        nnx.Linear(features, 256, rngs=rngs),
        nnx.relu,
        nnx.Linear(256, 256, rngs=rngs),
        nnx.relu,
        nnx.Linear(256, CLASSES, rngs=rngs),
    )


def nnx_loss(model: nnx.Module) -> tuple[Callable[..., Any], Any, Any]:
    """Like `flax_models.linen_loss`. The state holds the batch statistics and the RNG streams."""
    graph, params, state = nnx.split(model, nnx.Param, ...)

    def loss(params: Any, state: Any, inputs: Array, labels: Array) -> tuple[Array, Any]:
        model = nnx.merge(graph, params, state, copy=True)
        return cross_entropy(model(inputs), labels), nnx.state(model, nnx.Not(nnx.Param))

    return loss, params, state
