"""`plain_ops`, with two convolutions in the forms that XLA runs fastest on a CPU."""

import functools
import itertools
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from models import plain_ops


def __getattr__(name: str) -> Any:
    return getattr(plain_ops, name)


def conv2d(
    x: Array, kernel: Array, *, stride: int, padding: int, groups: int, channel_axis: int = -1
) -> Array:
    if channel_axis == -1 and kernel.shape[:2] == (1, 1) and groups == 1 and padding == 0:
        return _strided(x, (0, 0), x.shape[1:3], stride) @ kernel[0, 0]
    if channel_axis == -1 and groups == x.shape[-1] == kernel.shape[-1]:
        return _depthwise(x, kernel, stride, padding)
    options = {"stride": stride, "padding": padding, "groups": groups}
    return plain_ops.conv2d(x, kernel, **options, channel_axis=channel_axis)


def _depthwise(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """A sum of shifted slices, one for each tap."""
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    span = x.shape[1] - kernel.shape[0] + 1, x.shape[2] - kernel.shape[1] + 1
    taps = itertools.product(*map(range, kernel.shape[:2]))
    terms = (_strided(x, tap, span, stride) * kernel[tap] for tap in taps)
    return functools.reduce(operator.add, terms)


def _strided(x: Array, start: tuple[int, ...], span: tuple[int, ...], stride: int) -> Array:
    end = len(x), start[0] + span[0], start[1] + span[1], x.shape[-1]
    return lax.slice(x, (0, *start, 0), end, (1, stride, stride, 1))
