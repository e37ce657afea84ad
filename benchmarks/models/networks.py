"""The architectures. They take their ops and weights from a `Layers`."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

# Expansion, channels, repeats and the first stride of each stage (Sandler et al., 2018).
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
CLASSES, VOCABULARY = 1000, 8192


class Layers:
    """Hands out weights and running statistics in the order in which a network asks for them.

    `take(kind, initial)` returns the next array of that kind, and `initial(rng)` makes a new one.
    """

    def __init__(
        self, ops: ModuleType, take: Callable[..., Any], training: bool, channel_axis: int = -1
    ) -> None:
        self.ops, self.take, self.training, self.channel_axis = ops, take, training, channel_axis
        self.statistics: list[Any] = []

    def random(self, *shape: int) -> Any:
        spread = math.prod(shape[:-1]) ** -0.5
        return self.take("weights", lambda rng: rng.normal(0, spread, shape))

    def filled(self, size: int, value: float, kind: str = "weights") -> Any:
        return self.take(kind, lambda _: np.full(size, value))

    def conv_and_norm(
        self, x: Any, features: int, size: int, stride: int = 1, groups: int = 1
    ) -> Any:
        kernel = self.random(size, size, x.shape[self.channel_axis] // groups, features)
        options = {"stride": stride, "padding": size // 2, "groups": groups}
        x = self.ops.conv2d(x, kernel, **options, channel_axis=self.channel_axis)
        x, *updated = self.ops.batch_norm(
            x,
            *(self.filled(features, value, "statistics") for value in (0, 1)),
            *(self.filled(features, value) for value in (1, 0.1)),
            training=self.training,
            channel_axis=self.channel_axis,
        )
        self.statistics += updated
        return x

    def dense(self, x: Any, features: int, has_bias: bool = False) -> Any:
        kernel = self.random(x.shape[-1], features)
        return self.ops.linear(x, kernel, self.filled(features, 0) if has_bias else None)

    def classify(self, x: Any) -> Any:
        pooled = self.ops.adaptive_avg_pool2d(x, 1, channel_axis=self.channel_axis)
        return self.dense(pooled.reshape(x.shape[0], -1), CLASSES, has_bias=True)


def mobilenet_v2(net: Layers, images: Any) -> Any:
    relu6 = net.ops.relu6
    x = relu6(net.conv_and_norm(images, 32, 3, stride=2))
    for expansion, features, repeats, first_stride in MOBILENET_STAGES:
        for stride in [first_stride] + [1] * (repeats - 1):
            hidden = expansion * x.shape[net.channel_axis]
            y = relu6(net.conv_and_norm(x, hidden, 1)) if expansion > 1 else x
            y = relu6(net.conv_and_norm(y, hidden, 3, stride, groups=hidden))
            y = net.conv_and_norm(y, features, 1)
            x = x + y if x.shape == y.shape else y
    return net.classify(relu6(net.conv_and_norm(x, 1280, 1)))


def resnet18(net: Layers, images: Any) -> Any:
    relu = net.ops.relu
    x = relu(net.conv_and_norm(images, 64, 7, stride=2))
    x = net.ops.max_pool2d(x, 3, stride=2, padding=1, channel_axis=net.channel_axis)
    for features in (64, 128, 256, 512):
        for stride in (1 if features == 64 else 2, 1):
            y = net.conv_and_norm(relu(net.conv_and_norm(x, features, 3, stride)), features, 3)
            x = relu(y + (x if stride == 1 else net.conv_and_norm(x, features, 1, stride)))
    return net.classify(x)


def decoder(net: Layers, ids: Any) -> Any:
    """Four layers of SmolLM2-135M, which is a Llama, under a smaller vocabulary."""
    ops, layers, heads, key_heads, dim, hidden = net.ops, 4, 9, 3, 64, 1536
    width, positions = heads * dim, np.arange(ids.shape[1], dtype=np.int32)

    def norm(x: Any) -> Any:
        return ops.rms_norm(x, net.filled(width, 1))

    def attention(x: Any) -> Any:
        query, key, value = (
            net.dense(x, count * dim).reshape(*ids.shape, count, dim)
            for count in (heads, key_heads, key_heads)
        )
        query, key = ops.rope(query, positions), ops.rope(key, positions)
        mixed = ops.dot_product_attention(query, key, value, is_causal=True)
        return net.dense(mixed.reshape(x.shape), width)

    def feed_forward(x: Any) -> Any:
        return net.dense(ops.swiglu(net.dense(x, hidden), net.dense(x, hidden)), width)

    x = ops.embedding(ids, net.random(VOCABULARY, width))
    for _ in range(layers):
        x = x + attention(norm(x))
        x = x + feed_forward(norm(x))
    return net.dense(norm(x), VOCABULARY)
