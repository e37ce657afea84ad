"""Batch normalization, on one device or across several."""

import math
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import op
from jprim.ops._common import Gradients, Names, Operand, along, other_axes
from jprim.ops._costs import costs
from jprim.ops._moments import Moments, affine, inverse_std, measure, pool, pool_devices
from jprim.ops.normalization import check_channels, check_norm

# An op cannot hold a collective, so across devices "train" becomes "measure" and "normalize".
Step: TypeAlias = Literal["infer", "train", "measure", "normalize"]
MEASURING = ("train", "measure")


class Normalized(NamedTuple):
    """What a step gives: `y` unless it only measures, and the running statistics if it trains."""

    y: Any = None
    running_mean: Any = None
    running_var: Any = None
    moments: Any = None


@costs(7, 12)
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
) -> Normalized:
    channel, moments = checks.one_axis(x, channel_axis), None
    if step in MEASURING:
        axes = other_axes(x, [channel])
        moments = Moments(*(part.squeeze(axes) for part in measure(x, axes)[1]))
    if step == "measure":
        return Normalized(moments=moments)
    used = moments or pooled or running_moments(running_mean, running_var)
    y = normalized(x, used, scale, bias, epsilon, channel)
    return with_statistics(y, running_mean, running_var, moments, momentum)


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
) -> Normalized:
    channel = check_channels(x, channel_axis)
    moments = Moments(*[Spec((x.shape[channel],), dtypes.compute_dtype(x.dtype))] * 3)
    if step == "measure":
        return Normalized(moments=moments)
    running = {"running_mean": running_mean, "running_var": running_var}
    check_norm(x, channel_axis, epsilon, **running, **checks.present(scale=scale, bias=bias))
    checks.number(0, 1, momentum=momentum)
    mean, variance = (Spec(old.shape, dtypes.compute_dtype(old.dtype)) for old in running.values())
    return Normalized(x, mean, variance, moments) if step == "train" else Normalized(x)


@_batch_norm.def_backward(saves=("x", "running_mean", "running_var", "scale", "pooled", "moments"))
def batch_norm_backward(
    grad: Normalized,
    x: Array,
    running_mean: Array,
    running_var: Array,
    scale: Array | None,
    bias: Spec | None,
    pooled: Moments | None,
    *,
    moments: Moments | None,
    needs: Names,
    step: Step,
    momentum: float,
    epsilon: float,
    channel_axis: int,
    take_sums: Callable[[Moments], tuple[Array, Array]] | None = None,
    shards: int = 1,
    stored: Callable[..., Any] = lambda *terms: terms,
) -> Gradients:
    """A kernel passes `take_sums`, which sums `grad.y` and `grad.y * (x - mean)` by channel.

    Its `x` may be one of several `shards` of the batch, and the sums then cover them all.
    `stored` returns its arguments, which have a value per channel.
    """
    channel = checks.one_axis(x, channel_axis)
    axes = other_axes(x, [channel])
    used = moments or pooled or running_moments(running_mean, running_var)
    centered, gradients = _centered(x, used, channel), dict[str, Any]()
    grad_x = grad_mean = grad_variance = jnp.zeros((), x.dtype)
    if step != "measure":
        total, correlation = (
            take_sums(used) if take_sums else (grad.y.sum(axes), (grad.y * centered).sum(axes))
        )
        root = inverse_std(dtypes.cast(used.variance, x.dtype), epsilon)
        factor = affine(root, scale, None, (0,))
        grad_x = grad.y * along(factor, x, [channel])
        # In this order, no product leaves the range of its result.
        grad_mean, grad_variance = -total * factor, correlation * root * factor * (-0.5 * root)
        gradients = {"scale": correlation * root, "bias": total}
    if moments:
        count = shards * math.prod(x.shape[axis] for axis in axes)
        shift = (grad_mean + grad.moments.offset) / count
        slope = 2 * (grad_variance + grad.moments.variance) / count
        slope, shift = stored(slope, shift)
        grad_x += affine(centered, slope, shift, (channel,))
    if step == "infer":
        gradients |= {"running_mean": grad_mean, "running_var": grad_variance}
    elif step != "measure":
        gradients |= dict.fromkeys(("running_mean", "running_var"), jnp.zeros_like(grad_mean))
    if step == "normalize":
        gradients["pooled"] = Moments(jnp.zeros_like(grad_mean), grad_mean, grad_variance)
    return {"x": grad_x, **gradients}


def running_moments(mean: Array, variance: Array) -> Moments:
    return Moments(None, mean, variance)


def normalized(
    x: Array,
    moments: Moments,
    scale: Array | None,
    bias: Array | None,
    epsilon: float,
    channel: int,
) -> Array:
    factor = affine(inverse_std(dtypes.cast(moments.variance, x.dtype), epsilon), scale, None, (0,))
    return affine(_centered(x, moments, channel), factor, bias, (channel,))


def with_statistics(
    y: Array, running_mean: Array, running_var: Array, batch: Moments | None, momentum: float
) -> Normalized:
    if batch is None:
        return Normalized(y)
    return Normalized(y, *_updated(running_mean, running_var, batch, momentum), batch)


def _centered(x: Array, moments: Moments, channel: int) -> Array:
    moments = jax.tree.map(lambda part: along(part, x, [channel]), moments)
    return x - moments.offset if moments.origin is None else moments.center(x)


def _updated(mean: Array, variance: Array, batch: Moments, momentum: float) -> tuple[Array, Array]:
    def blend(old: Array, new: Array) -> Array:
        kept, old = float(momentum), dtypes.widened(old)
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
        y = _batch_norm(*operands, step="infer", **options).y
        return y, _statistic(running_mean), _statistic(running_var)
    return in_training(*operands, axis_name=axis_name, **options)[:3]


def in_training(
    x: Operand,
    running_mean: Operand,
    running_var: Operand,
    scale: Operand | None,
    bias: Operand | None,
    *,
    axis_name: Hashable | None,
    **options: Any,
) -> Normalized:
    """Normalizes a batch by its own moments, which have a gradient that the running ones lack."""
    operands = (x, running_mean, running_var, scale, bias)
    if axis_name is None:
        return _batch_norm(*operands, step="train", **options)
    names = _bound_names(axis_name)
    local = _batch_norm(x, step="measure", **options).moments
    spans_devices = set(names) <= set(jax.sharding.get_abstract_mesh().manual_axes)
    batch = pool_devices(local, names) if spans_devices else pool(local, names)
    y = _batch_norm(*operands, batch, step="normalize", **options).y
    running = _statistic(running_mean), _statistic(running_var)
    return with_statistics(y, *running, batch, options["momentum"])


def _statistic(running: ArrayLike) -> Array:
    return dtypes.widened(jnp.asarray(running))
