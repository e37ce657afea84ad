"""Classifies images with a ResNet-18 computed by jprim's ops, with weights from the hub.

    python examples/resnet.py photo.jpg

It prints ImageNet-1k class numbers, in the usual order of their WordNet ids. The network is in
models/networks/resnet.py.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from PIL import Image, ImageOps

import jprim
from models import pretrained
from models.networks.resnet import resnet18
from models.op_layers import OpLayers
from models.variables import Variables, channels_first

REPOSITORY = "timm/resnet18.a1_in1k"

Config = dict[str, Any]


def load(channel_axis: int = -1) -> tuple[Variables, Config]:
    """Downloads the model, or reads it from the hub's cache, and lays it out for `channel_axis`."""
    variables = pretrained.from_torch(pretrained.checkpoint(REPOSITORY))
    variables = channels_first(variables) if channel_axis == 1 else variables
    return jax.device_put(variables), pretrained.config(REPOSITORY)["pretrained_cfg"]


def prepare(image: Image.Image, config: Config, channel_axis: int = -1) -> np.ndarray:
    """The middle of `image`, scaled and normalized as the model expects."""
    image = ImageOps.exif_transpose(image).convert("RGB")
    side = min(image.size) * config["crop_pct"]
    left, top = (image.width - side) / 2, (image.height - side) / 2
    middle = (left, top, left + side, top + side)
    image = image.resize(config["input_size"][1:], Image.Resampling.BICUBIC, middle)
    pixels = np.float32((np.asarray(image) / 255 - config["mean"]) / config["std"])
    return pixels.transpose(2, 0, 1) if channel_axis == 1 else pixels


def classify(variables: Variables, images: Array, channel_axis: int = -1) -> Array:
    """The logits of each class, for a batch of prepared images."""
    return resnet18(OpLayers(jprim, variables, channel_axis=channel_axis), images)


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return image.copy()
    except OSError as error:
        sys.exit(f"cannot read {path} as an image: {error}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", nargs="+", type=Path, help="image files")
    parser.add_argument("--top", type=int, default=5, help="how many classes to print for each")
    parser.add_argument("--channels-first", action="store_true", help="use PyTorch's layout")
    args = parser.parse_args()
    if args.top < 1:
        parser.error(f"--top is {args.top}, but must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    images = [read_image(path) for path in args.images]
    channel_axis = 1 if args.channels_first else -1
    variables, config = load(channel_axis)
    batch = np.stack([prepare(image, config, channel_axis) for image in images])
    logits = jax.jit(classify, static_argnums=2)(variables, batch, channel_axis)
    for path, shares in zip(args.images, np.asarray(jprim.softmax(logits)), strict=True):
        best = np.argsort(-shares)[: args.top]
        print(f"{path}: " + ", ".join(f"class {n} ({shares[n]:.1%})" for n in best))


if __name__ == "__main__":
    main()
