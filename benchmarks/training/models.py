"""The suite of training steps.

Each model is a function of `has_peers`. It gives jprim's step, and the peers' once their results
and gradients have been found to agree with it.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import jprim
from benchmarks import checks, timing
from benchmarks.suites import Row, Rows
from benchmarks.training import finetuning, loops, physics
from benchmarks.training.steps import JaxStep, TorchStep, Work
from models import best_ops, plain_ops, recurrent
from models.networks import bert, llama
from models.networks.convnext import convnext
from models.networks.efficientnet import efficientnet_b0
from models.networks.mobilenet import mobilenet_v2
from models.networks.resnet import resnet18, resnet50
from models.networks.unet import unet

CLASSES = 1000
# Two levels grow by transposed convolutions, and one by resizing.
UNET = functools.partial(unet, classes=10, resized=(1,))
# Four layers of SmolLM2-135M, under a smaller vocabulary.
DECODER = llama.Size(4, 576, 1536, num_attention_heads=9, num_key_value_heads=3, vocab_size=8192)
# Four layers of BERT-base, likewise, and without dropout.
ENCODER = bert.Size(4, 768, 3072, 12, 8192, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
# The least time for which a model's steps are raced.
RACING = 3.0


def on_images(network: Any, batch: int) -> Work:
    rng = np.random.default_rng(0)
    images = rng.standard_normal((batch, 128, 128, 3), np.float32)
    return Work(network, images, rng.integers(0, CLASSES, batch, np.int32))


def on_tokens(batch: int) -> Work:
    ids = np.random.default_rng(0).integers(0, DECODER.vocab_size, (batch, 513), np.int32)
    return Work(functools.partial(llama.llama, size=DECODER), ids[:, :-1], ids[:, 1:])


def on_tags(batch: int, classes: int = 16) -> Work:
    ids = np.random.default_rng(0).integers(0, ENCODER.vocab_size, (batch, 128), np.int32)
    return Work(functools.partial(bert.tagger, size=ENCODER, classes=classes), ids, ids % classes)


def on_pixels(batch: int, side: int = 96) -> Work:
    rng = np.random.default_rng(0)
    images = rng.standard_normal((batch, side, side, 3), np.float32)
    return Work(UNET, images, rng.integers(0, 10, images.shape[:-1], np.int32))


def with_sgd(work: Work, has_peers: bool, torch_compile: bool = True) -> timing.Contestants:
    ours = JaxStep(work, plain_ops, jprim.recompose)
    if not has_peers:
        return {"jprim": ours}
    peers: dict[str, Any] = {"plain JAX": JaxStep(work, plain_ops), "PyTorch": TorchStep(work)}
    if any("depthwise" in layer for layer in ours.variables["params"]):
        peers["plain JAX, best form"] = JaxStep(work, best_ops)
    if torch_compile:
        peers["torch.compile"] = TorchStep(work, compiled=True)
    loss, grads = ours.first_results()
    for name, step in peers.items():
        wanted_loss, wanted = step.first_results()
        checks.check_agreement(name, loss, wanted_loss)
        tolerance = checks.PAST_RELUS if work.has_images else checks.SMOOTH
        checks.check_gradients(name, grads, wanted, tolerance)
    return {"jprim": ours} | peers


MODELS: dict[str, Callable[[bool], timing.Contestants]] = {
    "U-Net, 4x96x96": functools.partial(with_sgd, on_pixels(4)),
    "ResNet-18, 8x128x128": functools.partial(with_sgd, on_images(resnet18, 8)),
    "ResNet-50, 4x128x128": functools.partial(with_sgd, on_images(resnet50, 4)),
    "MobileNetV2, 8x128x128": functools.partial(with_sgd, on_images(mobilenet_v2, 8)),
    "EfficientNet-B0, 8x128x128": functools.partial(with_sgd, on_images(efficientnet_b0, 8)),
    "ConvNeXt-T, 4x128x128": functools.partial(with_sgd, on_images(convnext, 4)),
    "four BERT layers, 8x128": functools.partial(with_sgd, on_tags(8)),
    # Each of the 8 sentences is encoded twice.
    "MiniLM, 16x128": functools.partial(finetuning.contestants, 8, 128),
    "Llama, 2x512": functools.partial(with_sgd, on_tokens(2)),
    "Llama by scan under remat, 2x512": functools.partial(
        loops.stacked_decoder, on_tokens(2), DECODER
    ),
    **{f"{name}, 32x100": functools.partial(loops.recurrent, name) for name in recurrent.NETWORKS},
    "per-example gradients, 64x32x32": loops.per_example,
    "a 64-wide MLP in scan": loops.reinforcement,
    "second derivatives in float64, 2048x64": functools.partial(physics.poisson, 2048, 64),
}


def rows(options: argparse.Namespace) -> Rows:
    def measure(name: str) -> Row:
        # Dynamo compiles one function only so many times.
        torch.compiler.reset()
        steps = MODELS[name](True)
        seconds = timing.race(steps, options.rounds, RACING)
        return {"seconds": seconds, "megabytes": timing.megabytes(steps)}

    return ((name, functools.partial(measure, name)) for name in MODELS)
