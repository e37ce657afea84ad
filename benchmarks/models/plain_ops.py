"""The ops of the networks, in the fastest form that plain JAX has, with jprim's signatures."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import relu, relu6

from jprim._demo.plain import cross_entropy, dot_product_attention, embedding, linear

__all__ = ["cross_entropy", "dot_product_attention", "embedding", "linear", "relu", "relu6"]


def conv2d(
    x: Array, kernel: Array, *, stride: int, padding: int, groups: int, channel_axis: int = -1
) -> Array:
    layout = ("NCHW", "OIHW", "NCHW") if channel_axis == 1 else ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, [stride] * 2, [(padding, padding)] * 2, None, None, layout, groups
    )


def batch_norm(
    x: Array, *parameters: Array, training: bool, channel_axis: int = -1
) -> tuple[Array, Array, Array]:
    running_mean, running_var, scale, bias = parameters
    mean, variance, axes = running_mean, running_var, _other_axes(x, channel_axis)
    if training:
        # One pass over x, as in Flax.
        mean = x.mean(axes)
        variance = jnp.maximum(jnp.square(x).mean(axes) - jnp.square(mean), 0)
        running_mean, running_var = (
            0.9 * running_mean + 0.1 * mean,
            0.9 * running_var + 0.1 * variance,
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


def rms_norm(x: Array, scale: Array | float = 1) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * scale


def swiglu(gate: Array, x: Array) -> Array:
    return jax.nn.silu(gate) * x


def rope(x: Array, positions: np.ndarray) -> Array:
    cos, sin = rotations(len(positions), x.shape[-1])
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def rotations(length: int, dim: int) -> np.ndarray:
    """The cosines and sines for `rope`, worked out beforehand."""
    angles = np.arange(length)[:, None, None] * 10000.0 ** -np.linspace(0, 1, dim // 2, False)
    return np.float32([np.cos(angles), np.sin(angles)])


def _other_axes(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(a for a in range(x.ndim) if a != axis % x.ndim)
