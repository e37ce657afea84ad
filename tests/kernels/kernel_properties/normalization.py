from functools import partial

import numpy as np

import jprim
from tests.kernels.kernel_properties.draws import Property


def rows_along_any_axis(draw):
    """x, whose rows run along axis 1, and their length."""
    rows, n = draw.shape(40, 300)
    inner = [draw.size(40, 1)] if rows * n and draw.flag() else []
    return draw.floats(rows // (1 + 7 * len(inner)) + len(inner), n, *inner), n


def layer_norm(draw):
    x, n = rows_along_any_axis(draw)
    # A wide epsilon keeps rows of two close values well conditioned.
    fn = partial(jprim.layer_norm, axis=1, epsilon=0.01, return_stats=draw.flag())
    return fn, x, draw.parameter(n), draw.parameter(n)


def rms_norm(draw):
    x, n = rows_along_any_axis(draw)
    return partial(jprim.rms_norm, axis=1, epsilon=0.01), x, draw.parameter(n)


def group_norm(channel_axes, draw):
    batch, groups, width, *spatial = draw.shape(4, 9, 9, 12, 12)
    shape, channels = [batch, *spatial], groups * width
    channel_axis = draw.choice(channel_axes)
    shape.insert(channel_axis, channels)
    options = {"epsilon": 0.01, "channel_axis": channel_axis}
    op = jprim.instance_norm if width == 1 else jprim.group_norm
    counts = [] if width == 1 else [max(groups, 1)]
    fn = lambda x, scale, bias: op(x, *counts, scale, bias, **options)
    return fn, draw.floats(*shape), draw.parameter(channels), draw.parameter(channels)


def batch_norm(training, draw):
    *others, channels = draw.shape(5, 9, 9, 70, least=1)
    channel_axis = draw.choice([-1, -1, 1])
    x = np.moveaxis(draw.floats(*others, channels), -1, channel_axis)
    running = (
        draw.floats(channels, dtype=np.float32),
        1 + abs(draw.floats(channels, dtype=np.float32)),
    )
    fn = partial(jprim.batch_norm, training=training, epsilon=0.01, channel_axis=channel_axis)
    return fn, x, *running, draw.parameter(channels), draw.parameter(channels)


Centered = partial(Property, regroups=True)

PROPERTIES = {
    "batch_norm": Centered(partial(batch_norm, True), ("batch_norm_moments", "batch_norm_grad")),
    "batch_norm, inference": Centered(
        partial(batch_norm, False), ("batch_norm", "batch_norm_grad")
    ),
    "layer_norm": Centered(layer_norm, ("layer_norm", "layer_norm_grad")),
    "rms_norm": Property(rms_norm, ("rms_norm", "rms_norm_grad")),
    "group_norm, channels last": Centered(
        partial(group_norm, [3]), ("group_norm", "group_norm_grad")
    ),
    "group_norm": Centered(partial(group_norm, [1, 1, 2]), ("group_norm", "group_norm_grad")),
}
