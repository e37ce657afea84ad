"""Convolutions."""

from jax import Array, lax

from jprim.ops import convolution as convolutions
from jprim.passes.matching.layout import Layout, require
from jprim.passes.matching.pattern import either, parameter, replaces
from jprim.passes.matching.site import Site
from jprim.passes.patterns.layers import precision_of

_CONVOLUTIONS = {1: convolutions.conv1d, 2: convolutions.conv2d, 3: convolutions.conv3d}


def _convolution(x: Array, kernel: Array, bias: Array) -> Array:
    y = lax.conv(x, kernel, (1,), "SAME")
    return either(y + bias[:, None], y)


@replaces(_convolution, "conv_general_dilated", x="biw", kernel="oik", bias=parameter("o"))
def convolution(site: Site) -> tuple[Array, Layout]:
    (product,) = site.inner["conv_general_dilated"]
    params, rank = product.node.params, len(product.layout) - 2
    require(rank in _CONVOLUTIONS and params["batch_group_count"] == 1)
    require(set(params["lhs_dilation"]) <= {1})

    # Each of lax's three specs lists the batch or outputs, the channels, and then the space.
    data, weights, result = params["dimension_numbers"]
    channel_axis = 1 if data[1] == 1 else -1
    if channel_axis == -1:
        data, result = ((batch, *space, channel) for batch, channel, *space in (data, result))
        weights = (*weights[2:], weights[1], weights[0])
    layout = [product.layout[axis] for axis in result]
    operands = (
        site.as_input("x", product.node).transpose(data),
        site.as_input("kernel", product.node, 1).transpose(weights),
        site.whole("bias", [layout[channel_axis]]),
    )
    y = _CONVOLUTIONS[rank](
        *operands,
        stride=params["window_strides"],
        padding=params["padding"],
        dilation=params["rhs_dilation"],
        groups=params["feature_group_count"],
        channel_axis=channel_axis,
        precision=precision_of(product.node, *operands),
    )
    return y, layout
