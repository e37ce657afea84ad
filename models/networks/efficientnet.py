"""EfficientNet-B0 (Tan and Le, 2019), whose blocks have squeeze-and-excitation."""

from models.layers import Layers, Tensor, global_average

# The expansion, channels, repeats, first stride and window of each stage.
STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)


def efficientnet_b0(net: Layers, images: Tensor, classes: int = 1000) -> Tensor:
    silu = net.ops.silu

    def conv_and_norm(name: str, x: Tensor, *sizes: int, groups: int = 1) -> Tensor:
        return net.batch_norm(f"{name}.norm", net.conv(f"{name}.conv", x, *sizes, groups=groups))

    def excited(name: str, x: Tensor, features: int) -> Tensor:
        squeezed = silu(net.dense(f"{name}.squeeze", global_average(net, x), features))
        gate = net.ops.sigmoid(net.dense(f"{name}.excite", squeezed, x.shape[net.channel_axis]))
        return x * (gate[:, :, None, None] if net.channel_axis == 1 else gate[:, None, None])

    x = silu(conv_and_norm("stem", images, 32, 3, 2))
    for stage, (expansion, features, repeats, first_stride, size) in enumerate(STAGES):
        for block, stride in enumerate([first_stride] + [1] * (repeats - 1)):
            name, inputs = f"stage{stage}.{block}", x.shape[net.channel_axis]
            hidden = expansion * inputs
            y = silu(conv_and_norm(f"{name}.expand", x, hidden, 1)) if expansion > 1 else x
            y = silu(conv_and_norm(f"{name}.depthwise", y, hidden, size, stride, groups=hidden))
            y = conv_and_norm(f"{name}.project", excited(name, y, inputs // 4), features, 1)
            x = x + y if x.shape == y.shape else y
    return net.dense(
        "classifier", global_average(net, silu(conv_and_norm("head", x, 1280, 1))), classes
    )
