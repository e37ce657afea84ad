import math

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.oracles.compare import Inexpressible, Oracle
from tests.oracles.samples import normalization as samples


def layer_norm(x, scale=None, bias=None, *, axis=-1, epsilon=1e-5, return_stats=False):
    if x.ndim == 0 or epsilon > 1e-3 or return_stats:
        raise Inexpressible("Paddle needs an axis and a small epsilon, and hides the statistics")
    axes = sorted(int(a) % x.ndim for a in np.atleast_1d(axis))
    last = list(range(x.ndim - len(axes), x.ndim))
    rows = x.moveaxis(axes, last)
    size = math.prod(rows.shape[last[0] :])
    scale, bias = (None if p is None else p.flatten() for p in (scale, bias))
    y = F.layer_norm(rows.reshape([-1, size]), size, scale, bias, epsilon)
    return y.reshape(rows.shape).moveaxis(last, axes)


def as_images(fn, x, channel_axis, batch_dims):
    """Applies `fn` to `x` in the layout [examples, channels, positions, 1]."""
    moved = x.moveaxis(channel_axis, batch_dims)
    shape = [math.prod(moved.shape[:batch_dims]), moved.shape[batch_dims], -1, 1]
    return fn(moved.reshape(shape)).reshape(moved.shape).moveaxis(batch_dims, channel_axis)


def parameters(x, channel_axis, scale, bias):
    # Paddle differentiates both or neither, so an absent one is made to depend on the other.
    zeros = paddle.zeros([x.shape[channel_axis]], x.dtype)
    zeros += sum(0 * p for p in (scale, bias) if p is not None)
    return {
        "weight": zeros + 1 if scale is None else scale,
        "bias": zeros if bias is None else bias,
    }


def group_norm(
    x, num_groups, scale=None, bias=None, *, epsilon=1e-5, channel_axis=-1, batch_dims=1
):
    given = parameters(x, channel_axis, scale, bias)
    fn = lambda images: F.group_norm(images, num_groups, epsilon=epsilon, **given)
    return as_images(fn, x, channel_axis, batch_dims)


def instance_norm(x, scale=None, bias=None, *, epsilon=1e-5, channel_axis=-1, batch_dims=1):
    given = parameters(x, channel_axis, scale, bias)
    fn = lambda images: F.instance_norm(images, eps=epsilon, **given)
    return as_images(fn, x, channel_axis, batch_dims)


def batch_norm(x, running_mean, running_var, scale=None, bias=None, *, channel_axis=-1, **options):
    # Paddle updates these in place.
    mean, variance = running_mean.clone(), running_var.clone()
    given = parameters(x, channel_axis, scale, bias)
    fn = lambda images: F.batch_norm(images, mean, variance, **given, **options)
    return as_images(fn, x, channel_axis, 0), mean, variance


ORACLES = {
    "layer_norm": Oracle(layer_norm, samples.layer_norm),
    "group_norm": Oracle(group_norm, samples.group_norm),
    "instance_norm": Oracle(instance_norm, samples.instance_norm),
    "batch_norm": Oracle(batch_norm, samples.batch_norm, no_gradient=(1, 2)),
}
ABSENT = {"rms_norm": "Paddle's CPU wheel has no kernel for it"}
