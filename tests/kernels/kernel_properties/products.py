from functools import partial

import jprim
from tests.kernels.kernel_properties.draws import Property


def linear(draw, most_rows=None):
    rows, inputs, outputs = draw.shape(300, 500, 200)
    rows = draw.randint(0, most_rows) if most_rows else rows + 64
    x, kernel = draw.floats(rows, inputs), draw.floats(inputs, outputs)
    fn, kernel = draw.choice(
        [(jprim.linear, kernel), (partial(jprim.linear, transposed=True), kernel.T)]
    )
    return fn, x, kernel, draw.choice([None, draw.floats(outputs)])


def matmul(draw):
    outer, inner, m, k, n = draw.shape(3, 4, 40, 70, 60)
    a, b = (draw.choice([(outer, inner), (outer, 1), (inner,), ()]) for _ in "ab")
    return jprim.matmul, draw.floats(*a, m, k), draw.floats(*b, k, n)


def convolution(name, form, draw):
    rank = draw.choice([1, 2, 2, 3])
    batch, *spatial = (draw.size(n, least=1) for n in [3, *[[300, 20, 7][rank - 1]] * rank])
    batch *= 8 if draw.is_large else 1
    groups, inputs, outputs = draw.choice([1, 1, 2, 3]), draw.size(40, 2), draw.size(60, 1)
    if form == "depthwise":
        groups, inputs, outputs = draw.size(70, 2), 1, draw.choice([1, 1, 2, 3, 19])
    taps = [draw.randint(1, [7, 5, 3][rank - 1]) for _ in spatial]
    dilation = [draw.choice([1, 1, 2, 3]) for _ in spatial]
    padding = [(draw.randrange(4), draw.randrange(4)) for _ in spatial]
    fits = all(
        n + sum(pair) > (t - 1) * d
        for n, pair, t, d in zip(spatial, padding, taps, dilation, strict=True)
    )
    options = {
        "stride": [draw.choice([1, 1, 2, 3]) for _ in spatial],
        "padding": padding if fits else "SAME",
        "dilation": dilation,
    }
    if form == "pointwise":
        groups, taps, options = 1, [1] * rank, {}

    channels, biases = groups * inputs, groups * outputs
    if name == "conv_transpose":
        channels, biases = biases, channels
        spatial = [-(-n // step) for n, step in zip(spatial, options["stride"], strict=True)]
        axes = zip(spatial, options["stride"], taps, dilation, padding, strict=True)
        if all((n - 1) * s + (t - 1) * d >= sum(pair) for n, s, t, d, pair in axes):
            extras = [draw.randrange(limit) for limit in map(max, options["stride"], dilation)]
            options |= {"padding": padding, "output_padding": extras}
        else:
            options["padding"] = "SAME"

    channel_axis = draw.choice([-1, -1, 1])
    if channel_axis == 1:
        shapes = (batch, channels, *spatial), (groups * outputs, inputs, *taps)
    else:
        shapes = (batch, *spatial, channels), (*taps, inputs, groups * outputs)
    op = partial(getattr(jprim, f"{name}{rank}d"), groups=groups, channel_axis=channel_axis)
    bias = draw.choice([None, draw.floats(biases)])
    return partial(op, **options), *(draw.floats(*shape) for shape in shapes), bias


def transposed_convolution(draw):
    return convolution("conv_transpose", draw.choice(["dense", "dense", "depthwise"]), draw)


def winograd(draw):
    batch, height, width = (
        draw.randint(1, 12 if draw.is_large else 3),
        draw.randint(14, 30),
        draw.randint(14, 30),
    )
    inputs, outputs = (15 + draw.size(200, 1) for _ in "io")
    padding = [(draw.randrange(4), draw.randrange(4)) for _ in "hw"]
    x, kernel = draw.floats(batch, height, width, inputs), draw.floats(3, 3, inputs, outputs)
    if (channel_axis := draw.choice([-1, 1])) == 1:
        x, kernel = x.transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1)
    return (
        partial(jprim.conv2d, padding=padding, channel_axis=channel_axis),
        x,
        kernel,
        draw.choice([None, draw.floats(outputs)]),
    )


def _of_convolution(form, *kernels):
    return Property(partial(convolution, "conv", form), kernels, skips_zeros=form != "pointwise")


PROPERTIES = {
    "linear": Property(linear, ("linear", "linear_grad")),
    "linear of few rows": Property(partial(linear, most_rows=8), ("linear_fused",)),
    "winograd": Property(
        winograd,
        tuple(f"conv_winograd{x}" for x in ("", "_input_grad", "_kernel_grad")),
        skips_zeros=True,
    ),
    "matmul": Property(matmul, ("matmul", "matmul_grad")),
    "conv": _of_convolution("dense", "conv", "conv_input_grad", "conv_kernel_grad"),
    "depthwise conv": _of_convolution("depthwise", "conv_depthwise", "conv_depthwise_grad"),
    "pointwise conv": _of_convolution("pointwise", "conv_pointwise", "conv_pointwise_grad"),
    "transposed conv": Property(
        transposed_convolution,
        tuple(
            f"conv_transpose{kernel}"
            for kernel in ("", "_input_grad", "_kernel_grad", "_depthwise", "_depthwise_grad")
        ),
        skips_zeros=True,
    ),
}
