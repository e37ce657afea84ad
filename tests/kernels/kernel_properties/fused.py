"""The kernels of whole layers, with weights in every type and layout, and every epilogue."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jprim
from jprim.kernels.cpu import convolution, layers, library
from jprim.kernels.cpu.layers import Epilogue, Weights
from jprim.ops.convolution import BY_RANK, plan_of
from jprim.ops.fused import Activation, Affine, as_panels, fused_linear
from jprim.ops.quantization import GROUP
from tests.kernels.kernel_properties.draws import Property

ACTIVATIONS = {
    Activation(): lambda y: y,
    Activation(low=0): jprim.relu,
    Activation(low=0, high=6): jprim.relu6,
    Activation("tanh gelu"): jprim.gelu,
    Activation("exact gelu"): partial(jprim.gelu, approximate=False),
    Activation("silu"): jprim.silu,
    Activation("sigmoid"): jprim.sigmoid,
    Activation("tanh"): jnp.tanh,
}
# The bits of the weights, and the type that the inputs are rounded to.
QUANTIZED = [(8, "int8"), (8, "int8"), (8, "int16"), (4, "int16"), (4, None)]


def _ended(activation, y, scale, bias, second_scale, second_bias, residual):
    y = (y * scale + (0 if bias is None else bias)) * (1 if second_scale is None else second_scale)
    y += sum(term for term in (second_bias, residual) if term is not None)
    return ACTIVATIONS[activation](y)


def _operands(draw, x_shape, kernel_shape, y_shape):
    dtype = draw.choice(layers.WEIGHT_TYPES)
    kernel = (
        draw.integers(kernel_shape, -128, 128, dtype)
        if dtype == np.int8
        else draw.floats(*kernel_shape, dtype=dtype)
    )
    # The scale keeps the sums near 1, where an activation does not hide their errors.
    spread = (150 if dtype == np.int8 else 4) * np.sqrt(max(np.prod(kernel_shape[:-1]), 1))
    scale = draw.floats(y_shape[-1]) / np.float32(2 * spread)
    shapes = *[y_shape[-1:]] * 3, y_shape
    terms = (draw.choice([None, draw.floats(*shape)]) for shape in shapes)
    return draw.floats(*x_shape), kernel, scale, *terms


def _weights(matrix, layout):
    stored = {"rows": matrix, "columns": matrix.T, "panels": as_panels(matrix, library.panel())}
    return Weights(stored[layout], matrix.shape[1], layout)


def _dense(layout, activation, x, kernel, *epilogue, in_lax=False):
    if in_lax:
        return _ended(activation, x @ kernel.astype(np.float32), *epilogue)
    return layers.dense(x, _weights(kernel, layout), Epilogue(*epilogue, activation))


def dense(draw):
    rows, inputs, outputs = draw.shape(200, 700, 300, least=1)
    rows = draw.choice([rows, draw.randint(1, 4), draw.randint(5, 32)])
    fn = partial(_dense, draw.choice(["rows", "columns", "panels"]), draw.choice(list(ACTIVATIONS)))
    return fn, *_operands(draw, (rows, inputs), (inputs, outputs), (rows, outputs))


def _whole_numbers(draw, rows, inputs, compute):
    """Inputs that fill their bits in each piece of a row, so that both ways round them alike."""
    largest = 127 if compute == "int8" else 8191
    x = np.float32(draw.integers((rows, inputs), -largest, largest))
    if compute == "int8":
        x += np.float32(0.25)
        is_outlier = draw.integers(x.shape, 0, 100) == 0
        is_outlier[:, inputs // 128 * 128 :] = False
        x = np.where(is_outlier, 1e4 * draw.floats(rows, 1) ** 2 + 1e4, x)
    x[:, ::2048] = largest
    return x * np.float32(8192 // (largest + 1))


def quantized(draw):
    rows, inputs, outputs = draw.shape(200, 2500, 300, least=1)
    rows, (bits, compute) = draw.choice([rows, draw.randint(1, 4)]), draw.choice(QUANTIZED)
    inputs = draw.choice([inputs, -(-inputs // GROUP) * GROUP])
    x = _whole_numbers(draw, rows, inputs, compute)
    count = -(-inputs // GROUP)
    words = np.int32(draw.integers((count * bits, outputs), -(2**31), 2**31 - 1))
    groups = np.int8(draw.integers((count, outputs), -127, 127)) if bits == 4 else None
    options = {"layout": "words", "outputs": outputs, "precision": None, "dtype": np.float32}
    options |= {"activation": draw.choice(list(ACTIVATIONS)), "compute": compute}

    def layer(x, words, scales, groups, bias):
        # The width of a panel depends on the instruction set.
        panels, groups = jax.tree.map(lambda y: as_panels(y, library.panel()), (words, groups))
        return fused_linear(x, panels, Affine(scales, bias), None, groups, **options)

    scales = np.float32(draw.floats(outputs) / (2**20 * inputs**0.5))
    return layer, x, words, scales, groups, draw.floats(outputs)


def _conv(options, layout, activation, x, kernel, *epilogue, in_lax=False):
    wide = kernel.astype(np.float32)
    plan = plan_of(x.ndim - 2, x, kernel, **options)
    if in_lax:
        # XLA drops a tap that meets only padding, and any NaN in it. The kernel keeps them all.
        widths = [(0, 0), *((slide.before, slide.after) for slide in plan.slides), (0, 0)]
        x = jax.lax.optimization_barrier(jnp.pad(x, widths))
        y = BY_RANK[x.ndim - 2](x, wide, **options | {"padding": 0})
        return _ended(activation, y, *epilogue)
    conv = convolution.Convolution.of(wide, plan)
    weights = _weights(kernel.reshape(-1, kernel.shape[-1]), layout)
    y = conv.fused(convolution.as_images(x, plan), Epilogue(*epilogue, activation), weights)
    return y.reshape(len(x), *(slide.positions for slide in plan.slides), -1)


def conv(form, draw):
    rank = 2 if form == "winograd" else draw.choice([1, 2, 2, 3])
    sizes = [draw.size([300, 20, 7][rank - 1], 1) for _ in range(rank)]
    taps, stride, dilation = (
        [draw.choice(x) for _ in sizes] for x in ([2, 3, 3, 5, 7], [1, 2], [1, 1, 2])
    )
    inputs, outputs, groups = draw.size(70, 1), draw.size(100, 2), 1
    if form == "winograd":
        sizes, taps, stride, dilation = [n + 11 for n in sizes], [3, 3], [1, 1], [1, 1]
        inputs, outputs = inputs + 15, outputs + 15
    elif form == "depthwise":
        inputs, groups = 1, outputs
    options = {
        "stride": tuple(stride),
        "padding": "SAME",
        "dilation": tuple(dilation),
        "groups": groups,
        "channel_axis": -1,
    }
    batch = draw.randint(1, 3) * (4 if draw.is_large else 1)
    y_shape = batch, *(-(-n // step) for n, step in zip(sizes, stride, strict=True)), outputs
    fn = partial(_conv, options, draw.choice(["rows", "panels"]), draw.choice(list(ACTIVATIONS)))
    return fn, *_operands(draw, (batch, *sizes, inputs * groups), (*taps, inputs, outputs), y_shape)


def _activated_norm(name, x, scale, bias, grad, in_lax=False):
    def layer(x, scale, bias):
        return getattr(jax.nn, name)(
            jprim.batch_norm(x, bias, scale, scale, bias, training=True)[0]
        )

    def gradients(*operands):
        return jnp.concatenate([g.ravel() for g in jax.vjp(layer, *operands[:3])[1](operands[3])])

    with jprim.implementation("decomposition" if in_lax else "auto"):
        return (gradients if in_lax else jprim.recompose(gradients))(x, scale, bias, grad)


def activated_norm(draw):
    rows, channels = draw.shape(300, 70, least=1)
    shapes = (rows + 300, channels), (channels,), (channels,), (rows + 300, channels)
    return partial(_activated_norm, draw.choice(["relu", "relu6", "silu"])), *(
        draw.floats(*x) for x in shapes
    )


def _property(draw, kernel, **traits):
    formula = lambda fn: partial(fn, in_lax=True)
    return Property(draw, (kernel,), ("float32",), formula=formula, **traits)


PROPERTIES = {
    "fused integers": Property(
        quantized, ("linear_fused",), ("float32",), formula=lambda fn: fn, spoils=(4,)
    ),
    "fused linear": _property(dense, "linear_fused"),
    "activated batch norm": _property(
        activated_norm, "batch_norm_activation_grad", spoils=(3,), regroups=True
    ),
    "fused conv": _property(partial(conv, "direct"), "conv_fused"),
    "fused winograd": _property(
        partial(conv, "winograd"), "conv_winograd", spoils=(0, *range(2, 7))
    ),
    "fused depthwise": _property(
        partial(conv, "depthwise"), "conv_depthwise", spoils=(0, *range(2, 7))
    ),
}
