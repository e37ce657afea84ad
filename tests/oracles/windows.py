"""What the oracles of convolution and pooling share: random options, and a change of layout."""

import math

import numpy as np

from tests.ops.cases.records import Floats, Sample
from tests.ops.cases.windows import cropping, is_channels_last, padding_pairs, per_axis


def _integers(rng, low, high, count):
    return tuple(rng.integers(low, high, count, endpoint=True).tolist())


def _images(rng, rank, channels):
    """An input in either layout, and its channel_axis."""
    sizes = _integers(rng, 5, 8, rank)
    if rng.random() < 0.5:
        return Floats(2, channels, *sizes), 1
    return Floats(2, *sizes, channels), -1


def random_conv(rank, rng):
    groups, inputs, outputs = _integers(rng, 1, 3, 3)
    x, channel_axis = _images(rng, rank, groups * inputs)
    taps, outputs = _integers(rng, 1, 3, rank), groups * outputs
    return Sample(
        x,
        Floats(outputs, inputs, *taps) if channel_axis == 1 else Floats(*taps, inputs, outputs),
        Floats(outputs),
        stride=_integers(rng, 1, 3, rank),
        padding="SAME" if rng.random() < 0.3 else [_integers(rng, 0, 3, 2) for _ in range(rank)],
        dilation=_integers(rng, 1, 2, rank),
        groups=groups,
        channel_axis=channel_axis,
    )


def random_conv_transpose(rank, rng):
    groups, inputs, outputs = _integers(rng, 1, 3, 3)
    x, channel_axis = _images(rng, rank, groups * inputs)
    taps, inputs, strides = _integers(rng, 1, 3, rank), groups * inputs, _integers(rng, 1, 3, rank)
    padding = {
        "padding": [_integers(rng, 0, 2, 2) for _ in range(rank)],
        "output_padding": _integers(rng, 0, np.array(strides) - 1, rank),
    }
    return Sample(
        x,
        Floats(inputs, outputs, *taps) if channel_axis == 1 else Floats(*taps, outputs, inputs),
        Floats(groups * outputs),
        stride=strides,
        dilation=_integers(rng, 1, 2, rank),
        groups=groups,
        channel_axis=channel_axis,
        **({"padding": "SAME"} if rng.random() < 0.3 else padding),
    )


def random_pool(rank, flags, rng):
    x, channel_axis = _images(rng, rank, 2)
    window = _integers(rng, 1, 4, rank)
    return Sample(
        x,
        window,
        stride=_integers(rng, 1, 3, rank),
        padding=_integers(rng, 0, np.array(window) // 2, rank),
        channel_axis=channel_axis,
        **{flag: bool(rng.random() < 0.5) for flag in flags},
    )


def random_adaptive_pool(rng):
    x, channel_axis = _images(rng, 2, 2)
    return Sample(x, _integers(rng, 1, 10, 2), channel_axis=channel_axis)


def with_channels_first(library, rank, fn, x, channel_axis):
    """Applies `fn`, which takes [batch, channels, ...], to `x` in any of jprim's layouts."""
    x = library.moveaxis(x, channel_axis, -rank - 1)
    batch = list(x.shape[: -rank - 1])
    y = fn(x.reshape([math.prod(batch), *x.shape[-rank - 1 :]]))
    return library.moveaxis(y.reshape([*batch, *y.shape[1:]]), -rank - 1, channel_axis)


def conv_by(library, rank, convolve):
    """A convolution with jprim's signature, from one with channels first and explicit padding."""

    def conv(x, kernel, bias=None, *, stride=1, padding=0, dilation=1, groups=1, **others):
        channel_axis = others.get("channel_axis", -1)
        if is_channels_last(x, channel_axis):
            kernel = library.moveaxis(kernel, [-1, -2], [0, 1])
        strides, gaps = per_axis(rank, stride), per_axis(rank, dilation)
        spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel.shape[2:], gaps, strict=True)]

        def apply(images):
            pairs = padding_pairs(padding, images.shape[2:], spans, strides)
            return convolve(images, kernel, bias, strides, pairs, gaps, groups)

        return with_channels_first(library, rank, apply, x, channel_axis)

    return conv


def conv_transpose_by(library, rank, convolve):
    """Likewise, from one whose padding is the same on both sides. What is over is cropped."""

    def conv_transpose(
        x, kernel, bias=None, *, stride=1, padding=0, output_padding=0, dilation=1, **others
    ):
        channel_axis, groups = others.get("channel_axis", -1), others.get("groups", 1)
        if is_channels_last(x, channel_axis):
            kernel = library.moveaxis(kernel, [-1, -2], [0, 1])
        strides, gaps = per_axis(rank, stride), per_axis(rank, dilation)
        spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel.shape[2:], gaps, strict=True)]

        def apply(images):
            sizes = np.array(images.shape[2:])
            befores, kept = map(np.array, cropping(padding, output_padding, sizes, spans, strides))
            afters = (sizes - 1) * strides + spans - befores - kept
            given = np.array(per_axis(rank, output_padding))
            extras = np.maximum(given, -afters)
            even = np.minimum(befores, afters + extras)
            y = convolve(
                images, kernel, bias, strides, even.tolist(), extras.tolist(), gaps, groups
            )
            starts = befores - even
            return y[:, :, *map(slice, starts.tolist(), (starts + kept).tolist())]

        return with_channels_first(library, rank, apply, x, channel_axis)

    return conv_transpose


def pool_by(library, rank, reduce):
    """A pool with jprim's signature, from one with channels first and explicit padding."""

    def pool(x, window, *, stride=None, padding=0, ceil_mode=False, channel_axis=-1, **counting):
        spans, strides = per_axis(rank, window), per_axis(rank, stride or window)

        def apply(images):
            pairs = padding_pairs(padding, images.shape[2:], spans, strides)
            return reduce(images, spans, strides, pairs, ceil_mode, **counting)

        return with_channels_first(library, rank, apply, x, channel_axis)

    return pool


def adaptive_pool_by(library, reduce):
    def pool(x, output_size, *, channel_axis=-1):
        apply = lambda images: reduce(images, per_axis(2, output_size))
        return with_channels_first(library, 2, apply, x, channel_axis)

    return pool
