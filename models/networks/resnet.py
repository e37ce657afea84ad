"""ResNet-18 and ResNet-50 (He et al., 2015). The layers have timm's names."""

from collections.abc import Sequence

from models.layers import Layers, Tensor, global_average

WIDTHS = (64, 128, 256, 512)


def resnet18(
    net: Layers, images: Tensor, classes: int = 1000, widths: Sequence[int] = WIDTHS
) -> Tensor:
    """Logits. Each width is a stage of two blocks, and all but the first halve the image."""
    x = _stem(net, images, widths[0])
    for stage, features in enumerate(widths, 1):
        x = _block(net, f"layer{stage}.0", x, features, stride=1 if stage == 1 else 2)
        x = _block(net, f"layer{stage}.1", x, features, stride=1)
    return net.dense("fc", global_average(net, x), classes)


def resnet50(net: Layers, images: Tensor, classes: int = 1000) -> Tensor:
    x = _stem(net, images, WIDTHS[0])
    for stage, (features, blocks) in enumerate(zip(WIDTHS, (3, 4, 6, 3), strict=True), 1):
        for block in range(blocks):
            stride = 2 if block == 0 and stage > 1 else 1
            x = _bottleneck(net, f"layer{stage}.{block}", x, features, stride)
    return net.dense("fc", global_average(net, x), classes)


def _stem(net: Layers, images: Tensor, features: int) -> Tensor:
    x = net.ops.relu(net.batch_norm("bn1", net.conv("conv1", images, features, 7, stride=2)))
    return net.ops.max_pool2d(x, 3, stride=2, padding=1, channel_axis=net.channel_axis)


def _bottleneck(net: Layers, name: str, x: Tensor, features: int, stride: int) -> Tensor:
    relu = net.ops.relu
    y = net.batch_norm(f"{name}.bn1", net.conv(f"{name}.conv1", x, features, 1))
    y = net.batch_norm(f"{name}.bn2", net.conv(f"{name}.conv2", relu(y), features, 3, stride))
    y = net.batch_norm(f"{name}.bn3", net.conv(f"{name}.conv3", relu(y), 4 * features, 1))
    if x.shape != y.shape:
        x = net.conv(f"{name}.downsample.0", x, 4 * features, 1, stride)
        x = net.batch_norm(f"{name}.downsample.1", x)
    return relu(x + y)


def _block(net: Layers, name: str, x: Tensor, features: int, stride: int) -> Tensor:
    y = net.batch_norm(f"{name}.bn1", net.conv(f"{name}.conv1", x, features, 3, stride))
    y = net.batch_norm(f"{name}.bn2", net.conv(f"{name}.conv2", net.ops.relu(y), features, 3))
    if stride > 1:
        x = net.conv(f"{name}.downsample.0", x, features, 1, stride)
        x = net.batch_norm(f"{name}.downsample.1", x)
    return net.ops.relu(x + y)
