"""Classifies images with a ResNet-18 written with jprim's ops, with weights from the hub.

    python examples/resnet.py photo.jpg

It prints ImageNet-1k class numbers, in the usual order of their WordNet ids.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import jprim

REPOSITORY = "timm/resnet18.a1_in1k"
STAGES, BLOCKS_PER_STAGE = 4, 2

Weights = dict[str, Array]
Config = dict[str, Any]


def load(channel_axis: int = -1) -> tuple[Weights, Config]:
    """Downloads the model, or reads it from the hub's cache, and lays it out for `channel_axis`."""
    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    weights = {
        name: jnp.asarray(_laid_out(value, channel_axis))
        for name, value in stored.items()
        if not name.endswith("num_batches_tracked")
    }
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    return weights, config["pretrained_cfg"]


def _laid_out(value: np.ndarray, channel_axis: int) -> np.ndarray:
    # PyTorch stores a dense layer as [out, in], and a kernel as [out, in, height, width].
    if value.ndim == 4:
        return value if channel_axis == 1 else value.transpose(2, 3, 1, 0)
    return value.T


def prepare(image: Image.Image, config: Config, channel_axis: int = -1) -> np.ndarray:
    """The middle of `image`, scaled and normalized as the model expects."""
    image = ImageOps.exif_transpose(image).convert("RGB")
    side = min(image.size) * config["crop_pct"]
    left, top = (image.width - side) / 2, (image.height - side) / 2
    middle = (left, top, left + side, top + side)
    image = image.resize(config["input_size"][1:], Image.Resampling.BICUBIC, middle)
    pixels = np.float32((np.asarray(image) / 255 - config["mean"]) / config["std"])
    return pixels.transpose(2, 0, 1) if channel_axis == 1 else pixels


def classify(weights: Weights, images: Array, channel_axis: int = -1) -> Array:
    """The logits of each class, for a batch of prepared images."""

    def conv_and_norm(x: Array, conv: str, norm: str, stride: int = 1) -> Array:
        kernel = weights[f"{conv}.weight"]
        # Not "SAME", which pads unevenly where there is a stride.
        padding = kernel.shape[-1 if channel_axis == 1 else 0] // 2
        x = jprim.conv2d(x, kernel, stride=stride, padding=padding, channel_axis=channel_axis)
        parts = ("running_mean", "running_var", "weight", "bias")
        parameters = (weights[f"{norm}.{part}"] for part in parts)
        return jprim.batch_norm(x, *parameters, channel_axis=channel_axis)[0]

    def block(x: Array, name: str) -> Array:
        stride = 2 if f"{name}.downsample.0.weight" in weights else 1
        update = jprim.relu(conv_and_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        update = conv_and_norm(update, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = conv_and_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return jprim.relu(jprim.add(x, update))

    x = jprim.relu(conv_and_norm(images, "conv1", "bn1", stride=2))
    x = jprim.max_pool2d(x, 3, stride=2, padding=1, channel_axis=channel_axis)
    for stage in range(1, STAGES + 1):
        for number in range(BLOCKS_PER_STAGE):
            x = block(x, f"layer{stage}.{number}")
    features = jprim.adaptive_avg_pool2d(x, 1, channel_axis=channel_axis).reshape(x.shape[0], -1)
    return jprim.linear(features, weights["fc.weight"], weights["fc.bias"])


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
    weights, config = load(channel_axis)
    batch = np.stack([prepare(image, config, channel_axis) for image in images])
    logits = jax.jit(classify, static_argnums=2)(weights, batch, channel_axis)
    for path, shares in zip(args.images, np.asarray(jprim.softmax(logits)), strict=True):
        best = np.argsort(-shares)[: args.top]
        print(f"{path}: " + ", ".join(f"class {n} ({shares[n]:.1%})" for n in best))


if __name__ == "__main__":
    main()
