"""ConvNeXt-T (Liu et al., 2022), without its layer scale and stochastic depth."""

from collections.abc import Callable, Sequence

from models.layers import Layers, Tensor, global_average

# The channels and blocks of each stage.
STAGES = ((96, 3), (192, 3), (384, 9), (768, 3))


def convnext(
    net: Layers, images: Tensor, classes: int = 1000, stages: Sequence[tuple[int, int]] = STAGES
) -> Tensor:
    def along_channels(fn: Callable[[str, Tensor], Tensor], name: str, x: Tensor) -> Tensor:
        if net.channel_axis == -1:
            return fn(name, x)
        return fn(name, x.swapaxes(1, 2).swapaxes(2, 3)).swapaxes(2, 3).swapaxes(1, 2)

    def feed_forward(name: str, x: Tensor) -> Tensor:
        hidden = net.dense(f"{name}.expand", net.layer_norm(f"{name}.norm", x), 4 * x.shape[-1])
        return net.dense(f"{name}.project", net.ops.gelu(hidden, approximate=False), x.shape[-1])

    x = along_channels(net.layer_norm, "stem.norm", net.conv("stem", images, stages[0][0], 4, 4))
    for stage, (features, blocks) in enumerate(stages):
        if stage:
            x = along_channels(net.layer_norm, f"stage{stage}.norm", x)
            x = net.conv(f"stage{stage}.down", x, features, 2, 2)
        for name in (f"stage{stage}.{block}" for block in range(blocks)):
            mixed = net.conv(f"{name}.depthwise", x, features, 7, groups=features)
            x = x + along_channels(feed_forward, name, mixed)
    return net.dense("classifier", net.layer_norm("norm", global_average(net, x)), classes)
