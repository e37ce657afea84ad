"""The ops of the networks, as they are usually written in plain JAX, with jprim's signatures."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.image import resize
from jax.nn import gelu, relu, relu6, sigmoid, silu
from jax.numpy import add, matmul

from jprim._demo.plain import (
    cross_entropy,
    dot_product_attention,
    dropout,
    embedding,
    layer_norm,
    linear,
)

__all__ = [
    "add",
    "cross_entropy",
    "dot_product_attention",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "matmul",
    "relu",
    "relu6",
    "resize",
    "sigmoid",
    "silu",
]


def conv2d(
    x: Array, kernel: Array, *, stride: int, padding: int, groups: int, channel_axis: int = -1
) -> Array:
    layout = _layout(channel_axis)
    return lax.conv_general_dilated(
        x, kernel, [stride] * 2, [(padding, padding)] * 2, None, None, layout, groups
    )


def conv_transpose2d(
    x: Array, kernel: Array, bias: Array, *, stride: int, padding: int, channel_axis: int = -1
) -> Array:
    margins = [(kernel.shape[2 if channel_axis == 1 else 0] - 1 - padding,) * 2] * 2
    y = lax.conv_transpose(x, kernel, [stride] * 2, margins, None, _layout(channel_axis), True)
    return y + jnp.expand_dims(bias, _other_axes(y, channel_axis))


def _layout(channel_axis: int) -> tuple[str, str, str]:
    return ("NCHW", "OIHW", "NCHW") if channel_axis == 1 else ("NHWC", "HWIO", "NHWC")


def batch_norm(
    x: Array, *parameters: Array, training: bool, momentum: float = 0.9, channel_axis: int = -1
) -> tuple[Array, Array, Array]:
    running_mean, running_var, scale, bias = parameters
    mean, variance, axes = running_mean, running_var, _other_axes(x, channel_axis)
    if training:
        # One pass over x, as in Flax.
        mean = x.mean(axes)
        variance = jnp.maximum(jnp.square(x).mean(axes) - jnp.square(mean), 0)
        running_mean, running_var = (
            momentum * running_mean + (1 - momentum) * mean,
            momentum * running_var + (1 - momentum) * variance,
        )
    factor = scale * lax.rsqrt(variance + 1e-5)
    mean, factor, bias = (jnp.expand_dims(part, axes) for part in (mean, factor, bias))
    return (x - mean) * factor + bias, running_mean, running_var


def max_pool2d(
    x: Array, window: int, *, stride: int, padding: int, channel_axis: int = -1
) -> Array:
    def per_axis(spatial: Any, other: Any) -> list[Any]:
        return [spatial if a in _other_axes(x, channel_axis)[1:] else other for a in range(4)]

    margins = per_axis((padding, padding), (0, 0))
    return lax.reduce_window(x, -np.inf, lax.max, per_axis(window, 1), per_axis(stride, 1), margins)


def adaptive_avg_pool2d(x: Array, output_size: int, *, channel_axis: int = -1) -> Array:
    assert output_size == 1
    return x.mean(_other_axes(x, channel_axis)[1:], keepdims=True)


def rms_norm(x: Array, scale: Array | float = 1, *, epsilon: float = 1e-5) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * scale


def swiglu(gate: Array, x: Array) -> Array:
    return jax.nn.silu(gate) * x


def rope(x: Array, positions: Any, *, base: float) -> Array:
    cos, sin = rotations(positions, x.shape[-1], base).astype(x.dtype)
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def rotations(positions: Any, dim: int, base: float) -> Any:
    """The cosines and sines for `rope`. NumPy works them out beforehand, if it can."""
    xp = np if isinstance(positions, np.ndarray) else jnp
    angles = positions[:, None, None] * base ** -np.linspace(0, 1, dim // 2, False)
    return xp.stack([xp.cos(angles), xp.sin(angles)]).astype(np.float32)


def _other_axes(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(a for a in range(x.ndim) if a != axis % x.ndim)
