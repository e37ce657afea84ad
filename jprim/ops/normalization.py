"""Normalizations whose statistics come from each example alone."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.define import op
from jprim.ops._common import (
    Fold,
    Gradients,
    Names,
    axes_behind_batch,
    other_axes,
    reduced_shape,
)
from jprim.ops._costs import costs
from jprim.ops._moments import affine, inverse_std, measure
from jprim.rules.sharding import explicit_sharding


@costs(7, 12)
@op
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: float = 1e-5,
    return_stats: bool = False,
) -> Array | Any:
    """Gives `x` mean 0 and variance 1 along `axis`, then scales and shifts it.

    The result is accurate however far the mean is from 0.

    Args:
        x: A floating-point array.
        scale: Multiplies the result. It has x's sizes along `axis`, in x's order.
        bias: Is added to the result, and has the shape of `scale`.
        axis: The axis or axes to normalize over.
        epsilon: Is added to the variance.
        return_stats: Whether to return the mean and the biased variance too.

    Returns:
        `y` in x's dtype, or `(y, mean, variance)`. The statistics have x's shape without `axis`,
        and are at least float32.

    >>> print(layer_norm(jnp.array([9000.0, 9001.0, 9002.0, 9005.0])).round(2))
    [-1.0699999 -0.53       0.         1.5999999]
    """
    x = jnp.asarray(x)
    axes = checks.axes(x, axis)
    centered, moments = measure(x, axes)
    y = affine(centered * inverse_std(moments.variance, epsilon), scale, bias, axes)
    return (y, moments.mean.squeeze(axes), moments.variance.squeeze(axes)) if return_stats else y


@layer_norm.def_shape
def _layer_norm_shape(
    x: Spec,
    scale: Spec | None,
    bias: Spec | None,
    *,
    axis: Axes,
    epsilon: float,
    return_stats: bool,
) -> Spec | tuple[Spec, Spec, Spec]:
    check_norm(x, axis, epsilon, **checks.present(scale=scale, bias=bias))
    checks.flag(return_stats=return_stats)
    statistic = Spec(reduced_shape(x, checks.axes(x, axis)), dtypes.compute_dtype(x.dtype))
    return (x, statistic, statistic) if return_stats else x


@layer_norm.def_fold
def _fold_rows(mapped: Names, x: Spec, *_: Any, axis: Axes, **__: Any) -> Fold:
    return {"axis": axes_behind_batch(x, axis)} if mapped == {"x"} else None


# The statistics are computed again: a saved mean is rounded, which spoils x - mean far from 0.
@layer_norm.def_backward(saves=("x", "scale"))
def _layer_norm_backward(
    grad: Any,
    x: Array,
    scale: Array | None,
    bias: Spec | None,
    *,
    needs: Names,
    axis: Axes,
    epsilon: float,
    return_stats: bool,
) -> Gradients:
    grad, *grad_stats = grad if return_stats else (grad,)
    axes = checks.axes(x, axis)
    centered, moments = measure(x, axes)
    factor = inverse_std(moments.variance, epsilon)
    normalized = centered * factor

    upstream = affine(grad, scale, None, axes)
    along_normalized = normalized * jnp.mean(upstream * normalized, axes, keepdims=True)
    grad_x = factor * (upstream - upstream.mean(axes, keepdims=True) - along_normalized)
    if return_stats:
        grad_mean, grad_variance = (lax.expand_dims(g, axes) for g in grad_stats)
        grad_x += (grad_mean + 2 * centered * grad_variance) / math.prod(x.shape[a] for a in axes)
    rows = other_axes(x, axes)
    return {"x": grad_x, "scale": jnp.sum(grad * normalized, rows), "bias": grad.sum(rows)}


@costs(4, 8)
@op
def rms_norm(
    x: ArrayLike, scale: ArrayLike | None = None, *, axis: Axes = -1, epsilon: float = 1e-5
) -> Array:
    """Divides `x` by its root mean square along `axis`, then scales it.

    Args:
        x: A floating-point array. The result has its dtype.
        scale: Multiplies the result. It has x's sizes along `axis`, in x's order.
        axis: The axis or axes to normalize over.
        epsilon: Is added to the mean square.

    >>> print(rms_norm(jnp.array([2.0, -2.0]), jnp.array([1.0, 3.0]), epsilon=0))
    [ 1. -3.]
    """
    x = jnp.asarray(x)
    axes = checks.axes(x, axis)
    return affine(_over_rms(x, axes, float(epsilon)), scale, None, axes)


rms_norm.def_fold(_fold_rows)


@rms_norm.def_shape
def _rms_norm_shape(x: Spec, scale: Spec | None, *, axis: Axes, epsilon: float) -> Spec:
    check_norm(x, axis, epsilon, **checks.present(scale=scale))
    return x


@rms_norm.def_backward
def _rms_norm_backward(
    grad: Array, x: Array, scale: Array | None, *, needs: Names, axis: Axes, epsilon: float
) -> Gradients:
    axes = checks.axes(x, axis)
    return _affine_gradients(
        lambda x: _over_rms(x, axes, float(epsilon)), grad, x, scale, axes, needs
    )


def shrink_for(dtype: Any, epsilon: float) -> float:
    """A power of two to multiply x by before it is squared.

    Squares far below epsilon cannot change the result, so they may underflow. This gives their
    range to large values: float32 then reaches 1e30, not 1e19.
    """
    limits = jnp.finfo(dtype)
    least_epsilon = 8 * float(limits.tiny) / float(limits.eps)
    return 2.0 ** (math.frexp(least_epsilon / max(epsilon, least_epsilon))[1] // 2)


def _inverse_rms(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    shrink = shrink_for(x.dtype, epsilon)
    mean_square = jnp.mean(lax.square(x * shrink), axes, keepdims=True)
    return inverse_std(mean_square, epsilon * shrink * shrink) * shrink


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _over_rms(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    return x * _inverse_rms(x, axes, epsilon)


@_over_rms.defjvp
def _over_rms_jvp(
    axes: tuple[int, ...], epsilon: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    factor = _inverse_rms(x, axes, epsilon)
    y = x * factor
    return y, factor * (tangent - y * jnp.mean(tangent * y, axes, keepdims=True))


@costs(7, 12)
@op(static="num_groups")
def group_norm(
    x: ArrayLike,
    num_groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    channel_axis: int = -1,
    batch_dims: int = 1,
) -> Array:
    """Gives each group of an example's channels mean 0 and variance 1, then scales and shifts it.

    The result is accurate however far the mean is from 0.

    Args:
        x: A floating-point array: batch axes, then channels and any spatial axes. The result has
            its dtype.
        num_groups: How many equal runs of neighbouring channels are normalized apart.
        scale: Multiplies the result, with one value per channel.
        bias: Is added to the result, with one value per channel.
        epsilon: Is added to the variance.
        channel_axis: The axis of the channels. 1 is the layout of PyTorch and Paddle.
        batch_dims: How many leading axes count examples. 0 is a single example.

    >>> print(group_norm(jnp.array([[1.0, 3.0, 50.0, 10.0]]), 2, epsilon=0).round())
    [[-1.  1.  1. -1.]]
    """
    x = jnp.asarray(x)
    channel = checks.one_axis(x, channel_axis)
    y = _standardized_in_groups(x, num_groups, channel, batch_dims, epsilon)
    return affine(y, scale, bias, (channel,))


@group_norm.def_shape
def _group_norm_shape(
    x: Spec, num_groups: int, scale: Spec | None, bias: Spec | None, **options: Any
) -> Spec:
    _instance_norm_shape(x, scale, bias, **options)
    checks.whole_number(1, 2**31 - 1, num_groups=num_groups)
    channels = x.shape[options["channel_axis"]]
    if channels % int(num_groups) != 0:
        raise ValueError(
            f"num_groups is {num_groups}, but must divide the {channels} channels that x has along "
            f"axis {options['channel_axis']}."
        )
    return x


@group_norm.def_backward(saves=("x", "scale"))
def _group_norm_backward(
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
    channel = checks.one_axis(x, channel_axis)

    def normalize(x: Array) -> Array:
        return _standardized_in_groups(x, num_groups, channel, batch_dims, epsilon)

    return _affine_gradients(normalize, grad, x, scale, (channel,), needs)


@costs(7, 12)
@op
def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    channel_axis: int = -1,
    batch_dims: int = 1,
) -> Array:
    """Gives each channel of an example mean 0 and variance 1, then scales and shifts it.

    This is `group_norm` with one group per channel, and the arguments mean the same.

    >>> print(instance_norm(jnp.array([[[1.0, 50.0], [3.0, 10.0]]]), epsilon=0).round())
    [[[-1.  1.]
      [ 1. -1.]]]
    """
    x = jnp.asarray(x)
    channel = checks.one_axis(x, channel_axis)
    return affine(_standardized(x, channel, batch_dims, epsilon), scale, bias, (channel,))


@instance_norm.def_shape
def _instance_norm_shape(
    x: Spec,
    scale: Spec | None,
    bias: Spec | None,
    *,
    epsilon: float,
    channel_axis: int,
    batch_dims: int,
) -> Spec:
    channel = check_channels(x, channel_axis)
    checks.whole_number(0, batch_dims=batch_dims)
    if channel < batch_dims:
        raise ValueError(
            f"batch_dims is {batch_dims}, but must be at most {channel}: the batch axes come "
            f"before the channels, which are axis {channel_axis} of x's shape {x.shape}."
        )
    check_norm(x, channel_axis, epsilon, **checks.present(scale=scale, bias=bias))
    return x


@instance_norm.def_backward(saves=("x", "scale"))
def _instance_norm_backward(
    grad: Array,
    x: Array,
    scale: Array | None,
    bias: Spec | None,
    *,
    needs: Names,
    epsilon: float,
    channel_axis: int,
    batch_dims: int,
) -> Gradients:
    channel = checks.one_axis(x, channel_axis)
    return _affine_gradients(
        lambda x: _standardized(x, channel, batch_dims, epsilon), grad, x, scale, (channel,), needs
    )


@group_norm.def_fold
@instance_norm.def_fold
def _fold_examples(
    mapped: Names, x: Spec, *_: Any, channel_axis: int, batch_dims: int, **__: Any
) -> Fold:
    (channel,) = axes_behind_batch(x, channel_axis)
    return {"channel_axis": channel, "batch_dims": batch_dims + 1} if mapped == {"x"} else None


def _standardized(x: Array, kept_axis: int, batch_dims: int, epsilon: float) -> Array:
    centered, moments = measure(x, other_axes(x, (*range(batch_dims), kept_axis)))
    return centered * inverse_std(moments.variance, epsilon)


def _standardized_in_groups(
    x: Array, groups: int, channel: int, batch_dims: int, epsilon: float
) -> Array:
    y = _standardized(grouped(x, channel, int(groups)), channel, batch_dims, epsilon)
    return lax.reshape(y, x.shape, out_sharding=explicit_sharding(x))


def _affine_gradients(
    normalize: Callable[[Array], Array],
    grad: Array,
    x: Array,
    scale: Array | None,
    axes: tuple[int, ...],
    needs: Names,
) -> Gradients:
    """The gradients of `affine(normalize(x), scale, bias, axes)`."""
    normalized, pullback = jax.vjp(normalize, x)
    (grad_x,), others = pullback(affine(grad, scale, None, axes)), other_axes(x, axes)
    gradients = {"x": grad_x, "scale": jnp.sum(grad * normalized, others), "bias": grad.sum(others)}
    return {name: gradients[name] for name in needs}


def grouped(x: Array, axis: int, groups: int) -> Array:
    """`x` with `axis` split in two: the groups, and the channels of one group."""
    shape = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    if (sharding := explicit_sharding(x)) is None:
        return x.reshape(shape)
    parts = list(sharding.spec)
    names = jax.tree.leaves(parts[axis])
    # Each device must get whole groups, or else all of them.
    divides = groups % math.prod(sharding.mesh.shape[name] for name in names) == 0
    parts[axis : axis + 1] = (parts[axis] if divides else None, None)
    return lax.reshape(x, shape, out_sharding=sharding.update(spec=PartitionSpec(*parts)))


def check_channels(x: Spec, channel_axis: int) -> int:
    """`channel_axis` as a non-negative axis of `x`."""
    checks.floating(x=x)
    checks.min_rank(1, "one axis holds the channels", x=x)
    return checks.one_axis(x, channel_axis, "channel_axis")


def check_norm(x: Spec, axis: Axes, epsilon: float, **parameters: Spec) -> None:
    checks.floating(x=x, **parameters)
    checks.matches_axes(x, axis, **parameters)
    checks.number(0, epsilon=epsilon)
