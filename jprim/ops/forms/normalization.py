"""Norms that read `x` once for their statistics, and save those for the gradient."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, other_axes
from jprim.ops._moments import Moments, affine, inverse_std
from jprim.ops.batch_norm import (
    MEASURING,
    Normalized,
    Step,
    batch_norm,
    normalized,
    with_statistics,
)
from jprim.ops.forms._one_pass import by_merging, by_sums, mean, merged
from jprim.ops.normalization import group_norm, grouped, instance_norm, layer_norm
from jprim.rules.sharding import explicit_sharding

Measure = Callable[[Array, tuple[int, ...]], Moments]


def _expanded(moments: Moments, axes: tuple[int, ...]) -> Moments:
    return Moments(*(lax.expand_dims(part, axes) for part in moments))


def _is_filled(x_or_grad: Spec, *_: Any, **__: Any) -> str | None:
    return None if x_or_grad.size else "x is empty"


# layer_norm


def _row_moments(x: Array, axes: tuple[int, ...]) -> Moments:
    return by_merging(x, axes) if x.ndim - 1 in axes else by_sums(x, axes)


def layer_norm_by(
    measure: Measure,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    axis: Axes,
    epsilon: float,
    return_stats: bool,
) -> tuple[Any, Moments]:
    wide, axes = dtypes.widened(x), checks.axes(x, axis)
    saved = measure(x, axes)
    moments = _expanded(saved, axes)
    y = affine(moments.center(wide) * inverse_std(moments.variance, epsilon), scale, bias, axes)
    y = dtypes.cast(y, x.dtype)
    return (y, saved.mean, saved.variance) if return_stats else y, saved


layer_norm.def_residuals(lambda x, *_, axis, **__: _row_moments(x, checks.axes(x, axis)))
layer_norm.def_form(
    functools.partial(layer_norm_by, _row_moments), platform="gpu", fits=_is_filled, residuals=True
)


def without_stats(*_: Any, return_stats: bool, **__: Any) -> str | None:
    return "the statistics have gradients too" if return_stats else None


@layer_norm.grad.def_form(platform="gpu", fits=without_stats, residuals=True)
def layer_norm_grad(
    grad: Array,
    x: Array,
    scale: Array | None,
    bias: Spec | None,
    *,
    residuals: Moments,
    axis: Axes,
    epsilon: float,
    **_: Any,
) -> Gradients:
    grad, x, axes = dtypes.widened(grad), dtypes.widened(x), checks.axes(x, axis)
    moments, rows = _expanded(residuals, axes), other_axes(x, axes)
    factor = inverse_std(moments.variance, epsilon)
    y, upstream = moments.center(x) * factor, affine(grad, scale, None, axes)
    along_y = y * jnp.mean(upstream * y, axes, keepdims=True)
    grad_x = factor * (upstream - upstream.mean(axes, keepdims=True) - along_y)
    return {"x": grad_x, "scale": jnp.sum(grad * y, rows), "bias": grad.sum(rows)}


# group_norm and instance_norm. Every sum is first taken by example and channel, so that x keeps its
# shape, and only small arrays are split into groups.


class _Groups:
    def __init__(self, x: Array, count: int | None, channel_axis: int, batch_dims: int) -> None:
        self.channel = checks.one_axis(x, channel_axis)
        self.batch = tuple(range(batch_dims))
        self.spatial = other_axes(x, (*self.batch, self.channel))
        self.count = x.shape[self.channel] if count is None else int(count)

    def pooled(self, reduce: Callable[..., Any], by_channel: Any) -> Any:
        """Gives each channel what `reduce` makes of its group. Arrays are [*batch, channels]."""
        axis = len(self.batch)
        if self.count == jax.tree.leaves(by_channel)[0].shape[axis]:
            return by_channel

        def spread(value: Array, split: Array, like: Array) -> Array:
            repeated = jnp.zeros_like(split) + value[..., None]
            return lax.reshape(repeated, like.shape, out_sharding=explicit_sharding(like))

        split = jax.tree.map(lambda x: grouped(x, axis, self.count), by_channel)
        return jax.tree.map(spread, reduce(split, (axis + 1,)), split, by_channel)


def group_moments(
    measure: Measure,
    x: Array,
    num_groups: int | None,
    *_: Any,
    channel_axis: int,
    batch_dims: int,
    **__: Any,
) -> Moments:
    groups = _Groups(x, num_groups, channel_axis, batch_dims)
    return groups.pooled(merged, measure(x, groups.spatial))


def group_norm_by(
    measure: Measure,
    x: Array,
    num_groups: int | None,
    scale: Array | None,
    bias: Array | None,
    *,
    epsilon: float,
    channel_axis: int,
    batch_dims: int,
) -> tuple[Array, Moments]:
    wide, groups = dtypes.widened(x), _Groups(x, num_groups, channel_axis, batch_dims)
    saved = group_moments(measure, x, num_groups, channel_axis=channel_axis, batch_dims=batch_dims)
    moments = _expanded(saved, groups.spatial)
    y = moments.center(wide) * inverse_std(moments.variance, epsilon)
    return dtypes.cast(affine(y, scale, bias, (groups.channel,)), x.dtype), saved


def group_norm_grad(
    grad: Array,
    x: Array,
    num_groups: int | None,
    scale: Array | None,
    bias: Spec | None,
    *,
    residuals: Moments,
    epsilon: float,
    channel_axis: int,
    batch_dims: int,
    **_: Any,
) -> Gradients:
    grad, x = dtypes.widened(grad), dtypes.widened(x)
    groups = _Groups(x, num_groups, channel_axis, batch_dims)
    moments = _expanded(residuals, groups.spatial)
    factor = inverse_std(moments.variance, epsilon)
    y = moments.center(x) * factor
    average, correlation = mean(grad, groups.spatial), mean(grad * y, groups.spatial)
    positions = math.prod(x.shape[axis] for axis in groups.spatial)

    def group_mean(by_channel: Array) -> Array:
        means = affine(by_channel, scale, None, (batch_dims,))
        return lax.expand_dims(groups.pooled(jnp.mean, means), groups.spatial)

    upstream = affine(grad, scale, None, (groups.channel,))
    return {
        "x": factor * (upstream - group_mean(average) - y * group_mean(correlation)),
        "scale": correlation.sum(groups.batch) * positions,
        "bias": average.sum(groups.batch) * positions,
    }


def instance_norm_by(
    measure: Measure, x: Array, *others: Any, **options: Any
) -> tuple[Array, Moments]:
    return group_norm_by(measure, x, None, *others, **options)


def _instance_norm_grad(grad: Array, x: Array, *others: Any, **options: Any) -> Gradients:
    return group_norm_grad(grad, x, None, *others, **options)


group_norm.def_residuals(functools.partial(group_moments, by_sums))
instance_norm.def_residuals(lambda x, *_, **options: group_moments(by_sums, x, None, **options))
for _norm, _forward, _backward in (
    (group_norm, group_norm_by, group_norm_grad),
    (instance_norm, instance_norm_by, _instance_norm_grad),
):
    _on_gpu: dict[str, Any] = {"platform": "gpu", "fits": _is_filled, "residuals": True}
    _norm.def_form(functools.partial(_forward, by_sums), **_on_gpu)
    _norm.grad.def_form(_backward, **_on_gpu)


# batch_norm, whose backward rule reads the moments already.


def _measures(*_: Any, step: Step, **__: Any) -> str | None:
    return None if step in MEASURING else "it takes no statistics"


def _measures_across_devices(*_: Any, step: Step, target: Target, **__: Any) -> str | None:
    return _measures(step=step) if target.partitioned else "the batch is on one device"


def _by_example(x: Array, axes: tuple[int, ...]) -> Moments:
    """Each example has its own sample, so only the last step crosses a batch that is sharded."""
    if axes[:1] != (0,) or len(axes) == 1:
        return by_merging(x, axes)
    return merged(by_sums(x, axes[1:]), (0,))


def batch_norm_by(
    measure: Measure,
    x: Array,
    running_mean: Array,
    running_var: Array,
    scale: Array | None,
    bias: Array | None,
    pooled: None,
    *,
    step: Step,
    momentum: float,
    epsilon: float,
    channel_axis: int,
) -> Normalized:
    wide, channel = dtypes.widened(x), checks.one_axis(x, channel_axis)
    moments = measure(x, other_axes(x, [channel]))
    if step == "measure":
        return Normalized(moments=moments)
    y = dtypes.cast(normalized(wide, moments, scale, bias, epsilon, channel), x.dtype)
    return with_statistics(y, running_mean, running_var, moments, momentum)


batch_norm.def_form(functools.partial(batch_norm_by, by_sums), platform="gpu", fits=_measures)
batch_norm.def_form(
    functools.partial(batch_norm_by, _by_example), platform="gpu", fits=_measures_across_devices
)
