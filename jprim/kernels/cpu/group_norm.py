"""Kernels for group_norm and instance_norm, with the channels on any axis."""

import math
from typing import Any

import numpy as np
from jax import Array

from jprim import shapes
from jprim.core import checks
from jprim.core.checks import Spec
from jprim.kernels.cpu import library, limits
from jprim.kernels.cpu.normalization import parameter
from jprim.kernels.cpu.products import column_sums
from jprim.ops._common import Gradients, Names
from jprim.ops.normalization import group_norm, instance_norm


def _fits(x: Spec, *_: Any, **__: Any) -> str | None:
    return limits.floats(x=x)


_wins = limits.large_enough("group_norm")


def _batch(x: Spec, *_: Any, batch_dims: int, **__: Any) -> set[str] | None:
    return {"x"} if batch_dims else None


def _split(x: Array | Spec, channel_axis: int, batch_dims: int) -> tuple[int, ...]:
    """x's shape as (examples, before, channels, after)."""
    channel = checks.one_axis(x, channel_axis) - batch_dims
    return math.prod(x.shape[:batch_dims]), *shapes.split_at(x.shape[batch_dims:], channel)


@group_norm.def_kernel(fits=_fits, wins=_wins, batch=_batch)
def _group_norm(
    x: Array,
    num_groups: int,
    scale: Array | None,
    bias: Array | None,
    *,
    epsilon: float,
    channel_axis: int,
    batch_dims: int,
) -> Array:
    channels = x.shape[channel_axis]
    return library.call(
        "group_norm",
        x,
        x.reshape(_split(x, channel_axis, batch_dims)),
        parameter(scale, channels, default=1),
        parameter(bias, channels, default=0),
        groups=np.int64(num_groups),
        epsilon=np.float32(epsilon),
    )


@group_norm.grad.def_kernel(
    fits=limits.of_forward(_fits), wins=limits.of_forward(_wins), batch=_batch
)
def _group_norm_grad(
    grad: Array,
    x: Array,
    num_groups: int,
    scale: Array | None,
    bias: Spec | None,
    *,
    needs: Names,
    epsilon: float,
    channel_axis: int,
    batch_dims: int,
) -> Gradients:
    examples, _, channels, _ = split = _split(x, channel_axis, batch_dims)
    per_example = Spec((examples, channels), np.float32)
    grad_x, grad_scale, grad_bias = library.call(
        "group_norm_grad",
        (x, per_example, per_example),
        grad,
        x.reshape(split),
        parameter(scale, channels, default=1),
        groups=np.int64(num_groups),
        epsilon=np.float32(epsilon),
    )
    return {"x": grad_x, "scale": column_sums(grad_scale), "bias": column_sums(grad_bias)}


@instance_norm.def_kernel(fits=_fits, wins=_wins, batch=_batch)
def _instance_norm(x: Array, *parameters: Any, **options: Any) -> Array:
    return _group_norm(x, max(x.shape[options["channel_axis"]], 1), *parameters, **options)


@instance_norm.grad.def_kernel(
    fits=limits.of_forward(_fits), wins=limits.of_forward(_wins), batch=_batch
)
def _instance_norm_grad(grad: Array, x: Array, *parameters: Any, **options: Any) -> Gradients:
    groups = max(x.shape[options["channel_axis"]], 1)
    return _group_norm_grad(grad, x, groups, *parameters, **options)
