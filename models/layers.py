"""What a network may ask of the library that computes it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, TypeAlias

# An array of JAX, or a tensor of PyTorch.
Tensor: TypeAlias = Any
# The share of a batch norm's running statistics that a step keeps.
MOMENTUM = 0.9


class Layers(Protocol):
    """Each call applies one layer. Its weights are stored under `name`, which is used once."""

    # The functions without weights, under jprim's names and signatures.
    ops: ModuleType
    channel_axis: int

    def dense(self, name: str, x: Tensor, features: int, has_bias: bool = True) -> Tensor: ...

    def embed(self, name: str, ids: Tensor, count: int, features: int) -> Tensor: ...

    def conv(
        self, name: str, x: Tensor, features: int, size: int, stride: int = 1, groups: int = 1
    ) -> Tensor:
        """A convolution without a bias, padded by `padding(size)` on every side."""

    def conv_transpose(self, name: str, x: Tensor, features: int, size: int) -> Tensor:
        """Doubles the height and the width. `size` is even."""

    def batch_norm(self, name: str, x: Tensor) -> Tensor: ...

    def layer_norm(self, name: str, x: Tensor, epsilon: float = 1e-6) -> Tensor: ...

    def dropout(self, name: str, x: Tensor, rate: float) -> Tensor: ...

    def causal_attention(self, name: str, x: Tensor, heads: int, dropout_rate: float) -> Tensor:
        """Self-attention with its four projections. All heads and examples share a dropout mask."""


Network: TypeAlias = Callable[[Layers, Tensor], Tensor]


def padding(size: int) -> int:
    """An odd window keeps an image's size, and an even one cuts it into patches."""
    return size // 2 if size % 2 else 0


def global_average(net: Layers, images: Tensor) -> Tensor:
    pooled = net.ops.adaptive_avg_pool2d(images, 1, channel_axis=net.channel_axis)
    return pooled.reshape(images.shape[0], -1)
