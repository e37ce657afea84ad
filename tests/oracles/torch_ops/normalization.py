import math

import numpy as np
import torch
import torch.nn.functional as F

from tests.oracles.compare import Inexpressible, Oracle
from tests.oracles.samples import normalization as samples


def over_last_axes(fn, x, axis):
    """Calls `fn(rows, row_shape)` with `axis` moved to the end."""
    if x.ndim == 0:
        return fn(x[None], (1,))[0]
    axes = sorted(int(a) % x.ndim for a in np.atleast_1d(axis))
    last = list(range(x.ndim - len(axes), x.ndim))
    return fn(x.movedim(axes, last), [x.shape[a] for a in axes]).movedim(last, axes)


def layer_norm(x, scale=None, bias=None, *, axis=-1, epsilon=1e-5, return_stats=False):
    y = over_last_axes(lambda *rows: F.layer_norm(*rows, scale, bias, epsilon), x, axis)
    return (y, x.mean(axis), x.var(axis, correction=0)) if return_stats else y


def rms_norm(x, scale=None, *, axis=-1, epsilon=1e-5):
    return over_last_axes(lambda *rows: F.rms_norm(*rows, scale, epsilon), x, axis)


def as_sequences(fn, x, channel_axis, batch_dims):
    """Applies `fn` to `x` in the layout [examples, channels, positions]."""
    moved = x.movedim(channel_axis, batch_dims)
    shape = math.prod(moved.shape[:batch_dims]), moved.shape[batch_dims], -1
    y = fn(moved.reshape(shape).contiguous())
    return y.reshape(moved.shape).movedim(batch_dims, channel_axis)


def group_norm(
    x, num_groups, scale=None, bias=None, *, epsilon=1e-5, channel_axis=-1, batch_dims=1
):
    if scale is None:
        # PyTorch cannot differentiate a bias that comes without a scale.
        scale = x.new_ones(x.shape[channel_axis])
    fn = lambda sequences: F.group_norm(sequences, num_groups, scale, bias, epsilon)
    return as_sequences(fn, x, channel_axis, batch_dims)


def instance_norm(x, scale=None, bias=None, *, epsilon=1e-5, channel_axis=-1, batch_dims=1):
    if x.ndim == batch_dims + 1:
        raise Inexpressible("PyTorch needs more than one position")
    fn = lambda sequences: F.instance_norm(sequences, weight=scale, bias=bias, eps=epsilon)
    return as_sequences(fn, x, channel_axis, batch_dims)


def batch_norm(
    x,
    running_mean,
    running_var,
    scale=None,
    bias=None,
    *,
    training=False,
    momentum=0.9,
    epsilon=1e-5,
    channel_axis=-1,
):
    mean, variance = running_mean.clone(), running_var.clone()
    fn = lambda xs: F.batch_norm(xs, mean, variance, scale, bias, training, 1 - momentum, epsilon)
    y = as_sequences(fn, x, channel_axis, 0)
    if training:
        # PyTorch adds in the unbiased variance.
        count = x.numel() // len(mean)
        variance = torch.lerp(momentum * running_var, variance, (count - 1) / count)
    return y, mean, variance


ORACLES = {
    "layer_norm": Oracle(layer_norm, samples.layer_norm),
    "rms_norm": Oracle(rms_norm, samples.rms_norm),
    "group_norm": Oracle(group_norm, samples.group_norm),
    "instance_norm": Oracle(instance_norm, samples.instance_norm),
    "batch_norm": Oracle(batch_norm, samples.batch_norm, no_gradient=(1, 2)),
}
