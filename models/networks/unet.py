"""A U-Net (Ronneberger et al., 2015), with padding and batch norms."""

from collections.abc import Sequence

import jax.numpy as jnp

from models.layers import Layers, Tensor

WIDTHS = (32, 64, 128, 256)


def unet(
    net: Layers,
    images: Tensor,
    classes: int,
    widths: Sequence[int] = WIDTHS,
    up_size: int = 2,
    resized: Sequence[int] = (),
) -> Tensor:
    """Logits for each pixel. `up_size` is the window of the transposed convolutions.

    The `resized` levels grow by linear interpolation instead.
    """

    def two_convs(name: str, x: Tensor, features: int) -> Tensor:
        for part in (f"{name}.0", f"{name}.1"):
            x = net.conv(f"{part}.conv", x, features, 3)
            x = net.ops.relu(net.batch_norm(f"{part}.norm", x))
        return x

    x, skipped = images, []
    for level, features in enumerate(widths[:-1]):
        skipped.append(two_convs(f"down{level}", x, features))
        x = net.ops.max_pool2d(skipped[-1], 2, stride=2, padding=0, channel_axis=net.channel_axis)
    x = two_convs("middle", x, widths[-1])
    for level in reversed(range(len(skipped))):
        if level in resized:
            x = net.conv(f"up{level}.narrow", x, widths[level], 1)
            x = net.ops.resize(x, skipped[level].shape, "linear")
        else:
            x = net.conv_transpose(f"up{level}.grow", x, widths[level], up_size)
        concatenate = getattr(net.ops, "concatenate", jnp.concatenate)
        x = concatenate([skipped[level], x], net.channel_axis)
        x = two_convs(f"up{level}", x, widths[level])
    return net.conv("head", x, classes, 1)
