"""Window options written out in full, for the references and oracles of convolution and pooling."""

import math


def per_axis(rank, value):
    return list(value) if isinstance(value, (tuple, list)) else [value] * rank


def padding_pairs(padding, sizes, spans, strides):
    """(before, after) for each spatial axis."""
    if padding == "SAME":
        axes = zip(sizes, spans, strides, strict=True)
        totals = [max((math.ceil(n / step) - 1) * step + span - n, 0) for n, span, step in axes]
        return [(total // 2, total - total // 2) for total in totals]
    entries = per_axis(len(sizes), 0 if padding == "VALID" else padding)
    return [tuple(per_axis(2, entry)) for entry in entries]


def cropping(padding, output_padding, sizes, spans, strides):
    """Where a transposed convolution's result starts along each spatial axis, and its size."""
    kept = [n * step for n, step in zip(sizes, strides, strict=True)]
    pairs = padding_pairs(padding, kept, spans, strides)
    if padding != "SAME":
        axes = zip(sizes, spans, strides, pairs, per_axis(len(kept), output_padding), strict=True)
        kept = [
            n and (n - 1) * step + span - sum(pair) + extra for n, span, step, pair, extra in axes
        ]
    return [before for before, _ in pairs], kept


def is_channels_last(x, channel_axis):
    return channel_axis % x.ndim == x.ndim - 1
