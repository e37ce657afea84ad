import functools
import math

import numpy as np

import jprim
from tests.ops.cases.records import Case, Floats, Rejected, Sample
from tests.ops.cases.windows import is_channels_last, padding_pairs, per_axis


def spatial_axes(rank, x, channel_axis):
    end = x.ndim - is_channels_last(x, channel_axis)
    return range(end - rank, end)


def pool(rank, reduce, x, window, *, stride=None, padding=0, ceil_mode=False, channel_axis=-1):
    """Pools one axis after another. `reduce` is told how long each window is with its padding."""
    axes = spatial_axes(rank, x, channel_axis)
    spans, strides = per_axis(rank, window), per_axis(rank, stride or window)
    pairs = padding_pairs(padding, [x.shape[axis] for axis in axes], spans, strides)
    rounded = math.ceil if ceil_mode and padding != "SAME" else math.floor
    for axis, span, step, (before, after) in zip(axes, spans, strides, pairs, strict=True):
        rows = np.moveaxis(x, axis, 0)
        count = rounded((len(rows) + before + after - span) / step) + 1
        starts = [start for start in np.arange(count) * step - before if start < len(rows)]
        pooled = [
            reduce(rows[max(start, 0) : start + span], min(span, len(rows) + after - start))
            for start in starts
        ]
        x = np.moveaxis(np.reshape(pooled, (len(starts), *rows.shape[1:])), 0, axis)
    return x


def max_pool(rank, x, window, **options):
    return pool(rank, lambda rows, _: rows.max(0), x, window, **options)


def avg_pool(rank, x, window, *, count_include_pad=False, **options):
    mean = lambda rows, padded: rows.sum(0) / (padded if count_include_pad else len(rows))
    return pool(rank, mean, x, window, **options)


def adaptive_avg_pool2d(x, output_size, *, channel_axis=-1):
    for axis, count in zip(spatial_axes(2, x, channel_axis), per_axis(2, output_size), strict=True):
        size = x.shape[axis]
        count = count or size
        bins = [
            np.arange(i * size // count, math.ceil((i + 1) * size / count)) for i in range(count)
        ]
        x = np.stack([x.take(indices, axis).mean(axis) for indices in bins], axis)
    return x


class Distinct(Floats):
    """No two are equal in any float type, since differences cannot tell which of them wins."""

    def draw(self, rng, sizes, dtype):
        shape = self.concrete_shape(sizes)
        ranks = rng.permutation(math.prod(shape)).reshape(shape) - math.prod(shape) // 2
        return (ranks / 32).astype(dtype)


def samples(rank, values, **counting):
    """`counting` is for the samples that have padding and a window that reaches past it."""
    return {
        1: [
            Sample(values("b", "w", "k"), 3, stride=2, padding="SAME"),
            Sample(values("w", 2), 4, stride=3, padding=[(2, 1)], ceil_mode=True, **counting),
            Sample(values(1, 2, 2), 3, stride=2, ceil_mode=True, channel_axis=1),
            Sample(values(0, 4, 2), 2),
            Sample(values(2, 0, 2), 3, stride=2, padding="SAME"),
        ],
        2: [
            Sample(values("b", "h", "w", 2), 3, stride=2, padding=1, ceil_mode=True),
            Sample(values(1, 2, 5, "w"), 2, padding=1, ceil_mode=True, channel_axis=1, **counting),
            Sample(values(2, 2, "h", 3, 1), (2, 1), padding="VALID"),
            Sample(values(4, 4, 0), 2),
        ],
        3: [
            Sample(values("b", 1, 2, "h", "w"), 2, stride=(1, 3, 2), channel_axis=1),
            Sample(values(3, 2, "w", 1), (2, 1, 3), padding=(1, 0, 1), ceil_mode=True, **counting),
        ],
    }[rank]


def rejected(rank, **bad_options):
    x = Floats(1, *[4] * rank, 2)
    bad_options |= {"stride": 1.5, "padding": -1, "ceil_mode": None, "channel_axis": 0}
    return [
        Rejected(Sample(x, 5), ValueError, "window is 5 and spans 5 along axis 1, but x"),
        Rejected(Sample(x, 0), ValueError, "window is 0"),
        Rejected(Sample(x, (2,) * 4), ValueError, r"window is \(2, 2, 2, 2\)"),
        Rejected(Sample(x, 2, padding=2), ValueError, "padding is 2, but must be less than window"),
        Rejected(Sample(Floats(*[4] * rank), 2), ValueError, f"must have rank {rank + 1} or more"),
        *(
            Rejected(Sample(x, 2, **{name: value}), ValueError, f"{name} is {value}")
            for name, value in bad_options.items()
        ),
    ]


CASES = [
    *(
        Case(
            op,
            functools.partial(max_pool, rank),
            samples(rank, Distinct),
            rejected(rank),
            kernel=True,
        )
        for rank, op in enumerate([jprim.max_pool1d, jprim.max_pool2d, jprim.max_pool3d], 1)
    ),
    *(
        Case(
            op,
            functools.partial(avg_pool, rank),
            samples(rank, Floats, count_include_pad=True),
            rejected(rank, count_include_pad=1),
            linear_in=(0,),
            kernel=True,
        )
        for rank, op in enumerate([jprim.avg_pool1d, jprim.avg_pool2d, jprim.avg_pool3d], 1)
    ),
    Case(
        jprim.adaptive_avg_pool2d,
        adaptive_avg_pool2d,
        [
            Sample(Floats("b", "h", "w", 1), (3, 2)),
            Sample(Floats(2, 2, "h", 4), 1, channel_axis=1),
            Sample(Floats(2, "w", 2), (5, None)),
            Sample(Floats(0, 3, 4, 2), 2),
        ],
        [
            Rejected(Sample(Floats(4, 4, 2), 0), ValueError, "output_size is 0"),
            Rejected(Sample(Floats(4, 4, 2), (1, 2, 3)), ValueError, r"\[height, width\]"),
            Rejected(Sample(Floats(4, 4, 2), 2, channel_axis=1), ValueError, "must have rank 4"),
        ],
        linear_in=(0,),
    ),
]
