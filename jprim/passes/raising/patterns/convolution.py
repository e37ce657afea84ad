"""Convolutions, transposed convolutions, and kernel gradients that are far from their layer."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.ops import conv_transpose as transposed_convolutions
from jprim.ops import convolution as convolutions
from jprim.ops._correlation import move_groups
from jprim.passes.raising.layout import Layout, require
from jprim.passes.raising.match import Match, Placed
from jprim.passes.raising.pattern import either, parameter, replaces
from jprim.passes.raising.patterns.layers import keep_if_thin, precision_of
from jprim.shapes import Size


def _convolution(x: Array, kernel: Array, bias: Array) -> Array:
    y = lax.conv(x, kernel, (1,), "SAME")
    return either(y + bias[:, None], y)


@replaces(_convolution, "conv_general_dilated", x="biw", kernel="oik", bias=parameter("o"))
def convolution(match: Match) -> tuple[Array, Layout]:
    (product,) = match.inner["conv_general_dilated"]
    require(len(product.layout) - 2 in convolutions.BY_RANK)
    return (_kernel_gradient if _sums_over_a_batch(product) else _layer)(match, product)


# Each of lax's three specs lists the batch or outputs, the channels, and then the space.


def _sums_over_a_batch(product: Placed) -> bool:
    """Whether a convolution slides one batch of images over another, as a kernel gradient does."""
    data, weights, result = product.node.params["dimension_numbers"]
    if data[0] == 0:
        return False
    taps = math.prod(product.node.inputs[1].shape[axis] for axis in weights[2:])
    positions = math.prod(product.value.shape[axis] for axis in result[2:])
    return bool(data[1] == weights[1] == 0 or (data == weights and taps > positions))


def _layer(match: Match, product: Placed) -> tuple[Array, Layout]:
    params = product.node.params
    require(params["batch_group_count"] == 1)
    data, weights, result = params["dimension_numbers"]
    channel_axis = 1 if data[1] == 1 else -1
    layout = [product.layout[axis] for axis in _of_images(result, channel_axis)]
    x = match.as_input("x", product.node).transpose(_of_images(data, channel_axis))
    kernel = match.as_input("kernel", product.node, 1)
    bias = match.whole("bias", [layout[channel_axis]])
    if params["feature_group_count"] == 1 and all(kernel.shape[axis] == 1 for axis in weights[2:]):
        keep_if_thin(match, kernel.size)
    if set(params["lhs_dilation"]) == {1}:
        layer = convolutions.BY_RANK[x.ndim - 2]
        options = {"stride": params["window_strides"], "padding": params["padding"]}
    else:
        layer = transposed_convolutions.BY_RANK[x.ndim - 2]
        kernel, weights, options = _as_transposed(kernel, params)
    y = layer(
        x,
        kernel.transpose(_of_kernel(weights, channel_axis)),
        bias,
        dilation=params["rhs_dilation"],
        groups=params["feature_group_count"],
        channel_axis=channel_axis,
        precision=precision_of(product.node, x, kernel, bias),
        **options,
    )
    return y, layout


def _as_transposed(
    kernel: Array, params: dict[str, Any]
) -> tuple[Array, Sequence[int], dict[str, Any]]:
    """The kernel, its spec and the options of the convolution that this one is the transpose of."""
    require(set(params["window_strides"]) == {1})
    outputs, inputs, *taps = params["dimension_numbers"].rhs_spec
    strides, padding, output_padding = params["lhs_dilation"], [], []
    for axis, gap, stride, (low, high) in zip(
        taps, params["rhs_dilation"], strides, params["padding"], strict=True
    ):
        reach = (kernel.shape[axis] - 1) * gap
        before, after = _padding(reach - low, reach - high, stride)
        padding.append((before, after))
        output_padding.append(after - (reach - high))
    if (groups := params["feature_group_count"]) > 1:
        kernel = move_groups(kernel, groups, outputs, inputs)
    options = {"stride": strides, "padding": padding, "output_padding": output_padding}
    return lax.rev(kernel, taps), (inputs, outputs, *taps), options


def _kernel_gradient(match: Match, product: Placed) -> tuple[Array, Layout]:
    """The op's own gradient. The layer may be in another loop's body, or be hidden by vmap."""
    params = product.node.params
    require("bias" not in match.operands and set(params["lhs_dilation"]) == {1})
    data, cotangent, weights = ((b, a, *space) for a, b, *space in params["dimension_numbers"])
    channel_axis = 1 if data[1] == 1 else -1
    x = match.as_input("x", product.node).transpose(_of_images(data, channel_axis))
    grad = match.as_input("kernel", product.node, 1).transpose(_of_images(cotangent, channel_axis))
    order = _of_kernel(weights, channel_axis)
    shape = [product.value.shape[axis] for axis in order]

    # vmap has put the examples in the batch of `x`, and among the outputs of the others.
    examples, outputs_axis = params["feature_group_count"], 0 if channel_axis == 1 else -1
    shape[outputs_axis] //= examples
    layer = functools.partial(
        convolutions.BY_RANK[x.ndim - 2],
        stride=params["rhs_dilation"],
        padding=[
            _padding(before, needed, stride)
            for (before, needed), stride in zip(
                params["padding"], params["rhs_dilation"], strict=True
            )
        ],
        dilation=params["window_strides"],
        groups=params["batch_group_count"],
        channel_axis=channel_axis,
        precision=precision_of(product.node, x, grad),
    )

    def gradient(x: Array, grad: Array) -> Array:
        y, pullback = jax.vjp(functools.partial(layer, x), jnp.zeros_like(x, shape=shape))
        require(jax.typeof(y).to_ct_aval() == jax.typeof(grad))
        return pullback(grad)[0]

    layout = [product.layout[axis] for axis in order]
    if examples == 1:
        return gradient(x, grad), layout
    channel, outputs = channel_axis % x.ndim, outputs_axis % x.ndim
    each = jax.vmap(gradient, (0, channel), outputs)(
        _split(x, 0, examples), _split(grad, channel, examples)
    )
    return lax.collapse(each, outputs, outputs + 2), layout


def _padding(before: Size, needed: Size, stride: int) -> tuple[Size, Size]:
    """Padding for windows that end `needed` after the data: even, as cuDNN's is, if it can be."""
    return before, before if 0 <= before - needed < stride else max(needed, 0)


def _split(x: Array, axis: int, parts: int) -> Array:
    return x.reshape(*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])


def _of_images(spec: Sequence[int], channel_axis: int) -> Sequence[int]:
    """The axes of a spec in the order that the ops take them."""
    batch, channel, *space = spec
    return spec if channel_axis == 1 else (batch, *space, channel)


def _of_kernel(spec: Sequence[int], channel_axis: int) -> Sequence[int]:
    outputs, inputs, *taps = spec
    return spec if channel_axis == 1 else (*taps, inputs, outputs)
