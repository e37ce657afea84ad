import numpy as np

import jprim
from tests.ops.cases.records import Case, Floats, Ints, Rejected, Sample, at_least_float32


def scaled(y, scale, bias, axes):
    shape = [size if a in axes else 1 for a, size in enumerate(y.shape)]
    y = y * (1 if scale is None else scale.reshape(shape))
    return y + (0 if bias is None else bias.reshape(shape))


def layer_norm(x, scale=None, bias=None, *, axis=-1, epsilon=1e-5, return_stats=False):
    axes = tuple(sorted(np.atleast_1d(axis) % x.ndim)) if x.ndim else ()
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    y = scaled((x - mean) / np.sqrt(variance + epsilon), scale, bias, axes)
    return (y, mean.squeeze(axes), variance.squeeze(axes)) if return_stats else y


def rms_norm(x, scale=None, *, axis=-1, epsilon=1e-5):
    axes = tuple(np.atleast_1d(axis) % x.ndim) if x.ndim else ()
    return scaled(x / np.sqrt(np.mean(x**2, axes, keepdims=True) + epsilon), scale, None, axes)


def group_norm(
    x, num_groups, scale=None, bias=None, *, epsilon=1e-5, channel_axis=-1, batch_dims=1
):
    if x.size == 0:
        return x
    axes = tuple(range(batch_dims, x.ndim))
    groups = [
        layer_norm(g, axis=axes, epsilon=epsilon) for g in np.split(x, num_groups, channel_axis)
    ]
    return scaled(np.concatenate(groups, channel_axis), scale, bias, [channel_axis % x.ndim])


def instance_norm(x, scale=None, bias=None, *, channel_axis=-1, **options):
    return group_norm(x, x.shape[channel_axis], scale, bias, channel_axis=channel_axis, **options)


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
    x = np.moveaxis(x, channel_axis, -1)
    mean, variance = running_mean, running_var
    if training and x.size:
        rows = x.reshape(-1, x.shape[-1])
        mean, variance = rows.mean(0), rows.var(0)
        running_mean = momentum * running_mean + (1 - momentum) * mean
        running_var = momentum * running_var + (1 - momentum) * variance
    y = scaled((x - mean) / np.sqrt(variance + epsilon), scale, bias, [x.ndim - 1])
    return np.moveaxis(y, -1, channel_axis), running_mean, running_var


def running(channels):
    return Floats(channels), Floats(channels, between=(0.5, 2))


def with_statistics(dtype):
    return dtype, at_least_float32(dtype), at_least_float32(dtype)


CASES = [
    Case(
        jprim.layer_norm,
        layer_norm,
        [
            Sample(Floats("b", "m", "n"), Floats("n"), Floats("n")),
            Sample(Floats("b", "n"), Floats("n"), return_stats=True),
            Sample(Floats("b", "m", "n"), None, Floats("m", "n"), axis=(1, 2), epsilon=0.1),
            Sample(Floats("n")),
            Sample(Floats(3, 4, 2), Floats(3, 2), Floats(3, 2), axis=(0, -1)).no_kernel(),
            Sample(Floats()),
            Sample(Floats(0, 3), Floats(3), Floats(3)),
            Sample(Floats(3, 0), return_stats=True),
        ],
        [
            Rejected(
                Sample(Floats(2, 8), Floats(7)),
                ValueError,
                r"scale has shape \(7,\), but x has size 8 along axis -1\.",
            ),
            Rejected(
                Sample(Floats(2, 3), None, Floats(6), axis=(0, 1)), ValueError, "bias has shape"
            ),
            Rejected(Sample(Ints(2, 3, below=9)), TypeError, "x has dtype int32"),
            Rejected(Sample(Floats(2, 3), axis=-3), ValueError, "axis is -3"),
            Rejected(Sample(Floats(2, 3), epsilon=-1e-5), ValueError, "epsilon is -1e-05"),
            Rejected(Sample(Floats(2, 3), epsilon=Floats()), TypeError, "epsilon is"),
        ],
        kernel=True,
        result_dtypes=with_statistics,
    ),
    Case(
        jprim.rms_norm,
        rms_norm,
        [
            Sample(Floats("b", "m", "n"), Floats("n")),
            Sample(Floats("b", "m", "n"), axis=(1, 2), epsilon=0.1),
            Sample(Floats(3, 4, 2), Floats(3, 2), axis=(0, -1), epsilon=0).no_kernel(),
            # Of one element, only epsilon leaves a gradient.
            Sample(Floats(), epsilon=0.5),
            Sample(Floats(0, 3), Floats(3)),
        ],
        [
            Rejected(Sample(Floats(2, 8), Floats(7)), ValueError, r"scale has shape \(7,\)"),
            Rejected(Sample(Ints(2, 3, below=9)), TypeError, "x has dtype int32"),
            Rejected(Sample(Floats(2, 3), axis=2), ValueError, "axis is 2"),
            Rejected(Sample(Floats(2, 3), epsilon=None), ValueError, "epsilon is None"),
        ],
        kernel=True,
    ),
    Case(
        jprim.group_norm,
        group_norm,
        [
            Sample(Floats("b", "m", 6), 2, Floats(6), Floats(6)),
            Sample(Floats("b", 6, "m", "k"), 3, None, Floats(6), channel_axis=1, epsilon=0.1),
            Sample(Floats("m", "n"), 1, Floats("n"), batch_dims=0),
            Sample(Floats(2, "k", 8), 2, batch_dims=2),
            Sample(Floats(2, 0, 4), 2, Floats(4), Floats(4)),
        ],
        [
            Rejected(Sample(Floats(2, 6), 4), ValueError, "num_groups is 4, but must divide the 6"),
            Rejected(Sample(Floats(2, 6), 0), ValueError, "num_groups is 0"),
            Rejected(Sample(Floats(2, 6), 2.0), ValueError, "num_groups is 2.0"),
            Rejected(Sample(Floats(2, 6), 2, Floats(2)), ValueError, r"scale has shape \(2,\)"),
            Rejected(Sample(Floats(6), 2), ValueError, "batch_dims is 1, but must be at most 0"),
            Rejected(Sample(Ints(2, 6, below=9), 2), TypeError, "x has dtype int32"),
        ],
        kernel=True,
    ),
    Case(
        jprim.instance_norm,
        instance_norm,
        [
            Sample(Floats("b", "n", "m"), Floats("m"), Floats("m")),
            Sample(Floats("b", "k", "m", 2), Floats("k"), channel_axis=1, epsilon=0.1),
            Sample(Floats("n", "m"), batch_dims=0),
            Sample(Floats(2, 3), Floats(3), Floats(3)),
            Sample(Floats(2, 0, 3), Floats(3)),
        ],
        [
            Rejected(Sample(Floats(2, 4, 3), None, Floats(4)), ValueError, "bias has shape"),
            Rejected(Sample(Floats()), ValueError, r"x has shape \(\)"),
            Rejected(Sample(Floats(2, 3), channel_axis=2), ValueError, "channel_axis is 2"),
            Rejected(Sample(Floats(2, 3), channel_axis=0), ValueError, "batch_dims is 1"),
            Rejected(Sample(Floats(2, 3), batch_dims=-1), ValueError, "batch_dims is -1"),
        ],
        kernel=True,
    ),
    Case(
        jprim.batch_norm,
        batch_norm,
        [
            Sample(Floats("b", "n", "m"), *running("m"), Floats("m"), Floats("m"), training=True),
            Sample(Floats("b", "m", "k"), *running("m"), Floats("m"), Floats("m"), channel_axis=1),
            Sample(
                Floats("b", "m", "k"),
                *running("m"),
                training=True,
                momentum=0.25,
                epsilon=0.1,
                channel_axis=1,
            ),
            Sample(Floats("m"), *running("m")),
            Sample(Floats(0, 3), *running(3), Floats(3), training=True).no_kernel(),
        ],
        [
            Rejected(Sample(Floats(2, 3), *running(2)), ValueError, "running_mean has shape"),
            Rejected(Sample(Floats(2, 3), Floats(3), None), TypeError, "running_var is None"),
            Rejected(Sample(Ints(2, 3, below=9), *running(3)), TypeError, "x has dtype int32"),
            Rejected(Sample(Floats(), *running(1)), ValueError, r"x has shape \(\)"),
            Rejected(Sample(Floats(3), *running(3), momentum=2), ValueError, "momentum is 2"),
            Rejected(Sample(Floats(3), *running(3), training=1), ValueError, "training is 1"),
            Rejected(
                Sample(Floats(3), *running(3), channel_axis=None),
                ValueError,
                "channel_axis is None",
            ),
            *(
                Rejected(
                    Sample(Floats(2, 3), *running(3), training=True, axis_name=name),
                    ValueError,
                    f"axis_name is {name!r}",
                )
                for name in ("data", 0)
            ),
        ],
        result_dtypes=with_statistics,
        detached=(1, 2),
        kernel=True,
    ),
]
