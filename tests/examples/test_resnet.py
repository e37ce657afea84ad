"""The ResNet example, with the real weights."""

import re
import sys

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image

from examples import resnet

# From timm's names for the weights to those of transformers, applied in order.
RENAMES = [
    (r"^conv1", "resnet.embedder.embedder.convolution"),
    (r"^bn1", "resnet.embedder.embedder.normalization"),
    (r"^layer(\d)", lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers"),
    (r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution"),
    (r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
    (r"^fc", "classifier.1"),
]


def renamed(name):
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


@pytest.fixture(scope="module")
def pytorch_logits():
    import torch
    import transformers
    from safetensors.torch import load_file

    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config).eval()
    stored = load_file(hf_hub_download(resnet.REPOSITORY, "model.safetensors"))
    model.load_state_dict({renamed(name): value for name, value in stored.items()})
    return lambda images: model(torch.tensor(images)).logits.detach().numpy()


def checkerboard(height, width):
    rows, columns = np.indices((height, width)) // 32
    return Image.fromarray(np.uint8((rows + columns) % 2 * 255))


@pytest.mark.torch
@pytest.mark.thorough
@pytest.mark.parametrize("channel_axis, size", [(-1, (224, 224)), (1, (224, 224)), (-1, (97, 130))])
def test_logits_match_pytorch(pytorch_logits, channel_axis, size):
    images = np.random.default_rng(0).normal(size=(2, 3, *size)).astype(np.float32)
    images[1] = np.asarray(checkerboard(*size)) / 64 - 2
    weights, _ = resnet.load(channel_axis)
    classify = jax.jit(resnet.classify, static_argnums=2)
    ours = classify(weights, np.moveaxis(images, 1, channel_axis), channel_axis)
    np.testing.assert_allclose(ours, pytorch_logits(images), rtol=1e-4, atol=0)


def run_example(monkeypatch, *args):
    monkeypatch.setattr(sys, "argv", ["resnet.py", *map(str, args)])
    resnet.main()


@pytest.mark.torch
@pytest.mark.thorough
@pytest.mark.parametrize("layout", [[], ["--channels-first"]], ids=["last", "first"])
def test_the_command_prints_the_best_classes(pytorch_logits, monkeypatch, capsys, tmp_path, layout):
    image, path = checkerboard(300, 400), tmp_path / "board.png"
    image.save(path)
    run_example(monkeypatch, path, "--top", 3, *layout)
    printed = [int(n) for n in re.findall(r"class (\d+) \(", capsys.readouterr().out)]
    (logits,) = pytorch_logits(resnet.prepare(image, resnet.load()[1], 1)[None])
    assert printed == np.argsort(-logits)[:3].tolist()


def test_an_image_is_cropped_to_its_middle_and_normalized():
    pixels = np.zeros((100, 300, 3), np.uint8)
    pixels[:, 100:200] = (255, 0, 51)
    config = {"crop_pct": 0.5, "input_size": [3, 8, 8], "mean": [0.5, 0.5, 0], "std": [0.5, 1, 2]}
    prepared = resnet.prepare(Image.fromarray(pixels), config)
    np.testing.assert_allclose(prepared, np.broadcast_to([1, -0.5, 0.1], (8, 8, 3)), rtol=1e-6)


@pytest.mark.parametrize("content", [None, b"not an image"])
def test_an_unreadable_image_is_named(monkeypatch, tmp_path, content):
    path = tmp_path / "photo.jpg"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=r"cannot read .*photo\.jpg"):
        run_example(monkeypatch, path)
