"""The ops of the networks in PyTorch, with jprim's signatures. Images have channels on axis 1."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from models import plain_ops

relu = functools.partial(F.relu, inplace=True)
relu6 = functools.partial(F.relu6, inplace=True)
embedding, silu, sigmoid, concatenate = F.embedding, F.silu, torch.sigmoid, torch.cat
add = torch.add


def linear(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, kernel.T, bias)


def conv2d(x: Tensor, kernel: Tensor, *, channel_axis: int, **options: Any) -> Tensor:
    return F.conv2d(x, kernel, **options)


def conv_transpose2d(x: Tensor, *weights: Tensor, channel_axis: int, **options: Any) -> Tensor:
    return F.conv_transpose2d(x, *weights, **options)


def resize(x: Tensor, shape: Any, method: str) -> Tensor:
    return F.interpolate(x, tuple(shape[2:]), mode={"linear": "bilinear"}[method])


def batch_norm(
    x: Tensor, *parameters: Tensor, training: bool, momentum: float = 0.9, channel_axis: int
) -> tuple[Tensor, Tensor, Tensor]:
    y = F.batch_norm(x, *parameters, training=training, momentum=1 - momentum)
    return y, parameters[0], parameters[1]


def max_pool2d(x: Tensor, window: int, *, channel_axis: int, **options: Any) -> Tensor:
    return F.max_pool2d(x, window, **options)


def adaptive_avg_pool2d(x: Tensor, output_size: int, *, channel_axis: int) -> Tensor:
    return F.adaptive_avg_pool2d(x, output_size)


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return F.layer_norm(x, scale.shape, scale, bias, epsilon)


def gelu(x: Tensor, approximate: bool = True) -> Tensor:
    return F.gelu(x, approximate="tanh" if approximate else "none")


def rms_norm(x: Tensor, scale: Tensor, *, epsilon: float) -> Tensor:
    return F.rms_norm(x, scale.shape, scale, epsilon)


def swiglu(gate: Tensor, x: Tensor) -> Tensor:
    return F.silu(gate) * x


@torch.compiler.assume_constant_result
def _constant_rotations(length: int, dim: int, base: float) -> Tensor:
    return _rotations(length, dim, base)


@functools.cache
def _rotations(length: int, dim: int, base: float) -> Tensor:
    return torch.tensor(plain_ops.rotations(np.arange(length), dim, base))


def rope(x: Tensor, positions: Any, *, base: float) -> Tensor:
    """For positions that count from 0."""
    cos, sin = _constant_rotations(x.shape[1], x.shape[-1], base)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def dot_product_attention(
    *operands: Tensor, mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    by_head = (x.transpose(1, 2) for x in operands)
    mixed = F.scaled_dot_product_attention(*by_head, mask, is_causal=is_causal, enable_gqa=True)
    return mixed.transpose(1, 2)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.ndim == 4:
        # A class for each pixel.
        return F.cross_entropy(logits, labels)
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())
