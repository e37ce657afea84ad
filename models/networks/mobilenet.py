"""MobileNetV2 (Sandler et al., 2018)."""

from collections.abc import Sequence
from typing import TypeAlias

from models.layers import Layers, Tensor, global_average

# The expansion, channels, repeats and first stride of each stage.
Stages: TypeAlias = Sequence[tuple[int, int, int, int]]
STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet_v2(
    net: Layers, images: Tensor, classes: int = 1000, stages: Stages = STAGES, dropout: float = 0
) -> Tensor:
    relu6 = net.ops.relu6

    def conv_and_norm(name: str, x: Tensor, *sizes: int, groups: int = 1) -> Tensor:
        return net.batch_norm(f"{name}.norm", net.conv(f"{name}.conv", x, *sizes, groups=groups))

    x = relu6(conv_and_norm("stem", images, 32, 3, 2))
    for stage, (expansion, features, repeats, first_stride) in enumerate(stages):
        for block, stride in enumerate([first_stride] + [1] * (repeats - 1)):
            name, hidden = f"stage{stage}.{block}", expansion * x.shape[net.channel_axis]
            y = relu6(conv_and_norm(f"{name}.expand", x, hidden, 1)) if expansion > 1 else x
            y = relu6(conv_and_norm(f"{name}.depthwise", y, hidden, 3, stride, groups=hidden))
            y = conv_and_norm(f"{name}.project", y, features, 1)
            x = x + y if x.shape == y.shape else y
    x = global_average(net, relu6(conv_and_norm("head", x, 1280, 1)))
    return net.dense("classifier", net.dropout("dropout", x, dropout), classes)
