"""Batch normalization, on one device or across several."""

from collections.abc import Hashable
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim import checks, dtypes
from jprim.checks import Spec
from jprim.define import op
from jprim.ops._common import Operand, along, other_axes
from jprim.ops._moments import Moments, affine, inverse_std, measure, pool
from jprim.ops.normalization import check_channels, check_norm

# An op cannot hold a collective, so across devices "train" becomes "measure" and "normalize".
Step: TypeAlias = Literal["infer", "train", "measure", "normalize"]


@op(name="batch_norm")
def _batch_norm(
    x: Operand,
    running_mean: Operand = None,
    running_var: Operand = None,
    scale: Operand | None = None,
    bias: Operand | None = None,
    pooled: Any = None,
    *,
    step: Step,
    momentum: float,
    epsilon: float,
    channel_axis: int,
) -> Any:
    channel = (checks.one_axis(x, channel_axis),)
    axes = other_axes(x, channel)

    def normalized(centered: Array, variance: Array) -> Array:
        factor = affine(inverse_std(variance, epsilon), scale, None, channel)
        return affine(centered * factor, None, bias, channel)

    if step == "infer":
        return normalized(x - along(running_mean, x, channel), along(running_var, x, channel))
    if step == "normalize":
        moments = Moments(*(along(part, x, channel) for part in pooled))
        return normalized(moments.center(x), moments.variance)
    centered, moments = measure(x, axes)
    batch = Moments(*(part.squeeze(axes) for part in moments))
    if step == "measure":
        return batch
    y = normalized(centered, moments.variance)
    return y, *_updated(running_mean, running_var, batch, momentum)


@_batch_norm.def_shape
def _batch_norm_shape(
    x: Spec,
    running_mean: Spec,
    running_var: Spec,
    scale: Spec | None,
    bias: Spec | None,
    pooled: Moments | None,
    *,
    step: Step,
    momentum: float,
    epsilon: float,
    channel_axis: int,
) -> Any:
    channel = check_channels(x, channel_axis)
    if step == "measure":
        return Moments(*[Spec((x.shape[channel],), dtypes.compute_dtype(x.dtype))] * 3)
    running = {"running_mean": running_mean, "running_var": running_var}
    check_norm(x, channel_axis, epsilon, **running, **checks.present(scale=scale, bias=bias))
    checks.number(0, 1, momentum=momentum)
    updated = (Spec(old.shape, dtypes.compute_dtype(old.dtype)) for old in running.values())
    return (x, *updated) if step == "train" else x


def _updated(mean: Array, variance: Array, batch: Moments, momentum: float) -> tuple[Array, Array]:
    def blend(old: Array, new: Array) -> Array:
        kept = float(momentum)
        return lax.stop_gradient(kept * old + (1 - kept) * dtypes.cast(new, old.dtype))

    return blend(mean, batch.mean), blend(variance, batch.variance)


def _bound_names(axis_name: Any) -> tuple[Hashable, ...]:
    names = tuple(axis_name) if isinstance(axis_name, (tuple, list)) else (axis_name,)
    if not all(map(_is_bound, names)):
        raise ValueError(
            f"axis_name is {axis_name!r}, but must name an axis of a shard_map, pmap or vmap "
            "around this call: pass None to use the batch in x alone."
        )
    return names


def _is_bound(name: Any) -> bool:
    # A collective would take an integer for an axis of its operand.
    if isinstance(name, (int, tuple)) or not isinstance(name, Hashable):
        return False
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


@_batch_norm.def_front
def batch_norm(
    x: ArrayLike,
    running_mean: ArrayLike,
    running_var: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    channel_axis: int = -1,
    axis_name: Hashable | None = None,
) -> tuple[Array, Array, Array]:
    """Gives each channel of a batch mean 0 and variance 1, then scales and shifts it.

    In training the result is accurate however far the mean is from 0, across devices too.

    Args:
        x: A floating-point array. The statistics cover every axis but the channels.
        running_mean: The mean that inference uses, with one value per channel.
        running_var: The variance that inference uses, with one value per channel.
        scale: Multiplies the result, with one value per channel.
        bias: Is added to the result, with one value per channel.
        training: Whether to use the statistics of `x`, and to update the running ones.
        momentum: The share of a running statistic that an update keeps, as in Flax and Paddle.
            PyTorch's momentum is 1 minus this.
        epsilon: Is added to the variance.
        channel_axis: The axis of the channels. 1 is the layout of PyTorch and Paddle.
        axis_name: One or several axes of a `shard_map`, `pmap` or `vmap` that the batch is split
            over. Training then takes two `batch_norm` equations, with collectives between them.
            A batch that is sharded under plain `jit` needs no name.

    Returns:
        `(y, new_mean, new_var)`. `y` has x's dtype, and the statistics are at least float32. In
        training each is `momentum * running + (1 - momentum) * batch`, with the biased variance,
        and no gradient flows through it. Inference and an empty batch return the running ones.

    >>> x, mean, variance = jnp.array([[1.0], [5.0]]), jnp.zeros(1), jnp.ones(1)
    >>> y, mean, variance = batch_norm(x, mean, variance, training=True, momentum=0.5)
    >>> print(y.ravel().round(), mean, variance)
    [-1.  1.] [1.5] [2.5]
    """
    checks.flag(training=training)
    operands = (x, running_mean, running_var, scale, bias)
    options: Any = {"momentum": momentum, "epsilon": epsilon, "channel_axis": channel_axis}
    # Results that must not vary with x are made outside the op, all of whose outputs do.
    if not training or 0 in getattr(x, "shape", ()):
        y = _batch_norm(*operands, step="infer", **options)
        return y, _statistic(running_mean), _statistic(running_var)
    if axis_name is None:
        return _batch_norm(*operands, step="train", **options)
    names = _bound_names(axis_name)
    batch = pool(_batch_norm(x, step="measure", **options), names)
    y = _batch_norm(*operands, batch, step="normalize", **options)
    return y, *_updated(_statistic(running_mean), _statistic(running_var), batch, momentum)


def _statistic(running: ArrayLike) -> Array:
    return dtypes.widened(jnp.asarray(running))
