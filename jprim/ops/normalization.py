"""Normalizations."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim import checks, dtypes
from jprim.checks import Axes, Spec
from jprim.define import op
from jprim.ops._common import (
    Fold,
    Gradients,
    Names,
    along,
    axes_behind_batch,
    other_axes,
    reduced_shape,
)
from jprim.rules.sharding import explicit_sharding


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
    centered, mean, variance = _moments(x, axes)
    y = _affine(centered * lax.rsqrt(variance + float(epsilon)), scale, bias, axes)
    return (y, mean.squeeze(axes), variance.squeeze(axes)) if return_stats else y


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
    parameters = checks.present(scale=scale, bias=bias)
    checks.floating(x=x, **parameters)
    checks.matches_axes(x, axis, **parameters)
    checks.number(0, epsilon=epsilon)
    checks.flag(return_stats=return_stats)
    statistic = Spec(reduced_shape(x, checks.axes(x, axis)), dtypes.compute_dtype(x.dtype))
    return (x, statistic, statistic) if return_stats else x


@layer_norm.def_fold
def _layer_norm_fold(mapped: Names, x: Spec, *_: Any, axis: Axes, **__: Any) -> Fold:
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
    centered, _, variance = _moments(x, axes)
    inverse_std = lax.rsqrt(variance + float(epsilon))
    normalized = centered * inverse_std

    upstream = _affine(grad, scale, None, axes)
    along_normalized = normalized * jnp.mean(upstream * normalized, axes, keepdims=True)
    grad_x = inverse_std * (upstream - upstream.mean(axes, keepdims=True) - along_normalized)
    if return_stats:
        grad_mean, grad_variance = (lax.expand_dims(g, axes) for g in grad_stats)
        grad_x += (grad_mean + 2 * centered * grad_variance) / math.prod(x.shape[a] for a in axes)
    rows = other_axes(x, axes)
    return {"x": grad_x, "scale": jnp.sum(grad * normalized, rows), "bias": grad.sum(rows)}


def _affine(
    x: Array, scale: ArrayLike | None, bias: ArrayLike | None, axes: tuple[int, ...]
) -> Array:
    if scale is not None:
        x = x * along(scale, x, axes)
    if bias is not None:
        x = x + along(bias, x, axes)
    return x


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """`x - mean`, the mean and the biased variance, with `axes` kept.

    Sums are taken of the distances from the first element. Those are exact where the values are
    close together, however large they are.
    """
    origin = _first(lax.stop_gradient(x), axes)
    distance = _distance(x, origin)
    offset = distance.mean(axes, keepdims=True)
    centered = distance - offset
    return centered, origin + offset, jnp.mean(centered * centered, axes, keepdims=True)


def _first(x: Array, axes: tuple[int, ...]) -> Array:
    """The first element along `axes`, which are kept; 0 if there is none."""
    sharding = explicit_sharding(x)
    for axis in axes:
        if x.shape[axis] == 0 or (sharding and sharding.spec[axis]):
            # A slice cannot be shorter than the number of its shards.
            is_first = along(jnp.arange(x.shape[axis]) == 0, x, (axis,)) != 0
            x = jnp.where(is_first, x, 0).sum(axis, keepdims=True)
        else:
            x = lax.slice_in_dim(x, 0, 1, axis=axis)
    return x


@jax.custom_jvp
def _distance(x: Array, origin: Array) -> Array:
    # XLA may fuse whatever made x into a plain `x - origin` and skip its rounding, so that equal
    # values come out apart. Taking the two sides of the origin separately forces the rounding.
    return (jnp.maximum(x, origin) - origin) + (jnp.minimum(x, origin) - origin)


_distance.defjvps(lambda tangent, *_: tangent, None)
