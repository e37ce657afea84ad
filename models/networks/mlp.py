"""A multilayer perceptron."""

from collections.abc import Sequence

from models.layers import Layers, Tensor

WIDTHS = (256, 256)


def mlp(net: Layers, x: Tensor, classes: int, widths: Sequence[int] = WIDTHS) -> Tensor:
    for number, features in enumerate(widths):
        x = net.ops.relu(net.dense(f"hidden{number}", x, features))
    return net.dense("head", x, classes)
