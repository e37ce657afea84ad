import numpy as np

import jprim
from tests.ops.cases.records import Case, Floats, Rejected, Sample
from tests.ops.cases.windows import cropping, is_channels_last, padding_pairs, per_axis


def conv(
    x, kernel, bias=0, *, stride=1, padding=0, dilation=1, groups=1, channel_axis=-1, precision=None
):
    rank = kernel.ndim - 2
    if not is_channels_last(x, channel_axis):
        x, kernel = np.moveaxis(x, channel_axis, -1), np.moveaxis(kernel, (0, 1), (-1, -2))
    strides, gaps, taps = per_axis(rank, stride), per_axis(rank, dilation), kernel.shape[:rank]
    spans = (np.array(taps) - 1) * gaps + 1
    pairs = padding_pairs(padding, x.shape[-rank - 1 : -1], spans, strides)
    x = np.pad(x, [(0, 0)] * (x.ndim - rank - 1) + pairs + [(0, 0)])
    stops = x.shape[-rank - 1 : -1] - spans + 1
    y = 0
    for tap in np.ndindex(taps):
        starts = np.multiply(tap, gaps)
        seen = x[..., *map(slice, starts, starts + stops, strides), :]
        parts = zip(np.split(seen, groups, -1), np.split(kernel[tap], groups, -1), strict=True)
        y = y + np.concatenate([part @ weights for part, weights in parts], -1)
    return np.moveaxis(y + bias, -1, channel_axis)


def conv_transpose(
    x,
    kernel,
    bias=0,
    *,
    stride=1,
    padding=0,
    output_padding=0,
    dilation=1,
    groups=1,
    channel_axis=-1,
    precision=None,
):
    rank = kernel.ndim - 2
    if not is_channels_last(x, channel_axis):
        x, kernel = np.moveaxis(x, channel_axis, -1), np.moveaxis(kernel, (0, 1), (-1, -2))
    strides, gaps, taps = per_axis(rank, stride), per_axis(rank, dilation), kernel.shape[:rank]
    spans, sizes = (np.array(taps) - 1) * gaps + 1, np.array(x.shape[-rank - 1 : -1])
    befores, kept = cropping(padding, output_padding, sizes, spans, strides)
    whole = np.maximum(sizes * strides + spans, np.add(befores, kept))
    y = np.zeros(
        (*x.shape[: -rank - 1], *whole, kernel.shape[-2] * groups), np.result_type(x, kernel)
    )
    for tap in np.ndindex(taps):
        starts = np.multiply(tap, gaps)
        parts = zip(np.split(x, groups, -1), np.split(kernel[tap], groups, -1), strict=True)
        terms = np.concatenate([part @ weights.T for part, weights in parts], -1)
        y[..., *map(slice, starts, starts + sizes * strides, strides), :] += terms
    y = y[..., *map(slice, befores, np.add(befores, kept)), :]
    return np.moveaxis(y + bias, -1, channel_axis)


def rejected(message, x=(1, 4, 4, 2), kernel=(3, 3, 2, 4), bias=None, **options):
    sample = Sample(Floats(*x), Floats(*kernel), bias and Floats(*bias), **options)
    return Rejected(sample, ValueError, message)


CASES = [
    Case(
        jprim.conv1d,
        conv,
        [
            Sample(Floats("b", "w", "k"), Floats(3, "k", 2), Floats(2), stride=2, padding="SAME"),
            Sample(Floats("w", 4), Floats(2, 1, 4), groups=4, dilation=3, padding=[(5, 0)]),
            Sample(Floats(0, 3, 2), Floats(2, 1, 4), Floats(4), groups=2).no_kernel(),
            Sample(Floats(2, 3, 0), Floats(2, 0, 2), Floats(2)).no_kernel(),
            Sample(Floats(2, 0, 1), Floats(3, 1, 2), Floats(2), padding="SAME").no_kernel(),
        ],
        [
            rejected(r"padding is \(1, 2\)", (1, 4, 2), (3, 2, 4), padding=(1, 2)),
            rejected(r"\[batch, channels, length\]", (2, 4), (4, 2, 1), channel_axis=1),
        ],
        min_size=1,
        kernel=True,
    ),
    Case(
        jprim.conv2d,
        conv,
        [
            Sample(
                Floats("b", "h", "w", 2), Floats(3, 2, 2, 2), Floats(2), stride=(2, 1), padding=1
            ),
            Sample(
                Floats(2, 4, "h", 4),
                Floats(6, 2, 2, 2),
                Floats(6),
                stride=(3, 1),
                padding=[(0, 1), 1],
                dilation=(1, 2),
                groups=2,
                channel_axis=1,
            ),
            Sample(Floats(2, 2, 3, 2, 1), Floats(2, 2, 1, 2), padding="VALID", precision="highest"),
            Sample(Floats("b", 2, "w", "k"), Floats(1, 1, "k", 2), Floats(2)),
            Sample(
                Floats(1, 3, 3, 2), Floats(2, 2, 1, 4), Floats(4), groups=2, stride=2, padding=1
            ),
            Sample(Floats(1, 2, 2, 1), Floats(1, 1, 1, 0), Floats(0)).no_kernel(),
        ],
        [
            rejected(r"spans 5 along axis 1, but x of shape \(1, 4, 4, 2\) has only 4", dilation=2),
            rejected("spans 3 along axis 2", x=(1, 4, 1, 2), padding=[0, (0, 1)]),
            rejected("x has 2 channels along axis -1, and groups is 1", kernel=(4, 2, 3, 3)),
            rejected("groups is 2, but must divide the 3 outputs", kernel=(3, 3, 1, 3), groups=2),
            rejected(r"kernel has shape \(3, 2, 4\)", kernel=(3, 2, 4)),
            rejected("must be at least 1", kernel=(0, 3, 2, 4)),
            rejected(r"x has shape \(4, 2\)", x=(4, 2)),
            rejected("kernel has 4 outputs", bias=(2,)),
            rejected("groups is 0", groups=0),
            rejected("stride is 0", stride=0),
            rejected(r"dilation is \(1, 1, 1\)", dilation=(1, 1, 1)),
            rejected("padding is -1", padding=-1),
            rejected("padding is 'FULL'", padding="FULL"),
            rejected("channel_axis is 2", channel_axis=2),
            rejected("precision is 'best'", precision="best"),
            rejected("out_sharding is 'data'", out_sharding="data"),
        ],
        kernel=True,
    ),
    Case(
        jprim.conv3d,
        conv,
        [
            Sample(
                Floats("b", 2, 2, "h", 2),
                Floats(2, 1, 2, 2, 1),
                Floats(2),
                stride=(1, 2, 1),
                padding=[(1, 0), 0, 0],
                groups=2,
                channel_axis=1,
            ),
            Sample(Floats(3, 2, "w", 2), Floats(2, 1, 3, 2, 1), padding="SAME", dilation=2),
        ],
        [rejected(r"\[depth, height, width, in / groups, out\]")],
        kernel=True,
    ),
    Case(
        jprim.conv_transpose1d,
        conv_transpose,
        [
            Sample(Floats("b", "w", "k"), Floats(3, 2, "k"), Floats(2), stride=2, padding="SAME"),
            Sample(
                Floats("w", 4),
                Floats(2, 1, 4),
                groups=4,
                dilation=3,
                padding=[(5, 0)],
                output_padding=2,
            ),
            Sample(Floats(1, 2, 2), Floats(2, 1, 2), Floats(1), stride=3, padding="SAME"),
            Sample(Floats(0, 3, 2), Floats(2, 2, 2), Floats(4), groups=2).no_kernel(),
            Sample(Floats(2, 3, 0), Floats(2, 2, 0), Floats(2), stride=2).no_kernel(),
            Sample(Floats(2, 0, 1), Floats(3, 2, 1), Floats(2), stride=2).no_kernel(),
        ],
        [rejected("crops all 5 outputs", (1, 2, 2), (3, 4, 2), stride=2, padding=[(3, 2)])],
        min_size=1,
        kernel=True,
    ),
    Case(
        jprim.conv_transpose2d,
        conv_transpose,
        [
            Sample(
                Floats("b", "h", 2, 2),
                Floats(3, 2, 2, 2),
                Floats(2),
                stride=(2, 1),
                padding=(1, 0),
                output_padding=(1, 0),
            ),
            Sample(
                Floats(2, 4, "h", 2),
                Floats(4, 3, 2, 2),
                Floats(6),
                stride=(1, 3),
                padding=[(0, 1), 1],
                dilation=(2, 1),
                groups=2,
                channel_axis=1,
            ),
            Sample(Floats(2, 2, 1, 2, 1), Floats(2, 2, 2, 1), padding="VALID", precision="highest"),
            Sample(
                Floats(1, 2, 2, 4),
                Floats(2, 2, 1, 4),
                Floats(2),
                groups=2,
                stride=2,
                output_padding=1,
            ),
        ],
        [
            rejected(r"must be \[height, width, out / groups, in\]: x has 2 channels"),
            rejected(r"must be \[in, out / groups, height, width\]", channel_axis=1),
            *(
                rejected(message, **{"kernel": (3, 3, 4, 2)} | options)
                for message, options in {
                    "groups is 3, but must divide the 2 channels": {"groups": 3},
                    "kernel and groups give 8 outputs": {"bias": (4,), "groups": 2},
                    "must be at least 1": {"kernel": (0, 3, 4, 2)},
                    r"output_padding is 2, .* stride and dilation: \(2, 3\)": {
                        "output_padding": 2,
                        "stride": (2, 3),
                    },
                    "output_padding is -1": {"output_padding": -1},
                    r"output_padding is \(0,\)": {"output_padding": (0,)},
                    "'SAME' fixes the result's size": {
                        "output_padding": 1,
                        "stride": 2,
                        "padding": "SAME",
                    },
                    "padding is -1": {"padding": -1},
                    "stride is 0": {"stride": 0},
                    "precision is 'best'": {"precision": "best"},
                    "out_sharding is 'data'": {"out_sharding": "data"},
                }.items()
            ),
        ],
        kernel=True,
    ),
    Case(
        jprim.conv_transpose3d,
        conv_transpose,
        [
            Sample(
                Floats("b", 2, 1, "h", 2),
                Floats(2, 1, 2, 2, 1),
                Floats(1),
                stride=(1, 1, 2),
                padding=[(1, 0), 0, 0],
                channel_axis=1,
            ),
            Sample(Floats(2, 1, "w", 2), Floats(2, 1, 3, 1, 2), padding="SAME", dilation=2),
        ],
        [rejected(r"\[depth, height, width, out / groups, in\]")],
        kernel=True,
    ),
]
