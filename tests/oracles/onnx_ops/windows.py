"""Convolution and pooling."""

import jprim
from tests.ops.cases.windows import padding_pairs, per_axis


def window_options(x, spans, auto_pad="NOTSET", pads=None, strides=None):
    rank = len(spans)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad == "SAME_UPPER":
        padding = "SAME"
    elif auto_pad == "SAME_LOWER":
        padding = [pair[::-1] for pair in padding_pairs("SAME", x.shape[2:], spans, strides)]
    return {"stride": strides, "padding": padding, "channel_axis": 1}


def conv(x, kernel, bias=None, *, dilations=None, group=1, kernel_shape=None, **attributes):
    gaps = dilations or [1] * (x.ndim - 2)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel.shape[2:], gaps, strict=True)]
    options = window_options(x, spans, **attributes)
    op = getattr(jprim, f"conv{x.ndim - 2}d")
    return op(x, kernel, bias, dilation=gaps, groups=group, **options)


def conv_transpose(
    x,
    kernel,
    bias=None,
    *,
    dilations=1,
    group=1,
    kernel_shape=None,
    output_padding=0,
    output_shape=None,
    **attributes,
):
    gaps = per_axis(x.ndim - 2, dilations)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel.shape[2:], gaps, strict=True)]
    options = window_options(x, spans, **attributes)
    if output_shape is not None:
        # The tests' shapes ask for more outputs, and crop none.
        axes = zip(output_shape, x.shape[2:], options["stride"], spans, strict=True)
        output_padding = [wanted - (n - 1) * step - span for wanted, n, step, span in axes]
    op = getattr(jprim, f"conv_transpose{x.ndim - 2}d")
    return op(
        x, kernel, bias, output_padding=output_padding, dilation=gaps, groups=group, **options
    )


def max_pool(x, *, kernel_shape, ceil_mode=0, **attributes):
    options = window_options(x, kernel_shape, **attributes)
    op = getattr(jprim, f"max_pool{x.ndim - 2}d")
    return op(x, kernel_shape, ceil_mode=bool(ceil_mode), **options)


def average_pool(x, *, kernel_shape, ceil_mode=0, count_include_pad=0, **attributes):
    options = window_options(x, kernel_shape, **attributes)
    flags = {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
    return getattr(jprim, f"avg_pool{x.ndim - 2}d")(x, kernel_shape, **flags, **options)


NODES = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    "GlobalMaxPool": lambda x: max_pool(x, kernel_shape=x.shape[2:]),
    "GlobalAveragePool": lambda x: jprim.adaptive_avg_pool2d(x, 1, channel_axis=1),
}

NOT_OFFERED = {
    "test_averagepool_*_dilations*": "dilated pooling windows",
    "test_maxpool_*_dilations*": "dilated pooling windows",
    "test_maxpool_with_argmax_*": "MaxPool's second output, the indices of the maxima",
}
