"""The whole models, side by side, and how jprim's time and memory grow with their inputs."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

import jprim
from benchmarks import timing
from benchmarks.models import finetuning, loops
from benchmarks.models.steps import JaxStep, TorchStep, Work
from models import best_ops, plain_ops, recurrent
from models.networks import llama
from models.networks.efficientnet import efficientnet_b0
from models.networks.mobilenet import mobilenet_v2
from models.networks.resnet import resnet18, resnet50
from models.networks.unet import unet

CLASSES = 1000
# Two levels grow by transposed convolutions, and one by resizing.
UNET = functools.partial(unet, classes=10, resized=(1,))
# Four layers of SmolLM2-135M, under a smaller vocabulary.
DECODER = llama.Size(4, 576, 1536, num_attention_heads=9, num_key_value_heads=3, vocab_size=8192)
PEERS = ("plain JAX", "plain JAX, best form", "PyTorch", "torch.compile")
# The least time for which a model's steps are raced.
RACING = 3.0


def on_images(network: Any, batch: int) -> Work:
    rng = np.random.default_rng(0)
    images = rng.standard_normal((batch, 128, 128, 3), np.float32)
    return Work(network, images, rng.integers(0, CLASSES, batch, np.int32))


def on_tokens(batch: int) -> Work:
    ids = np.random.default_rng(0).integers(0, DECODER.vocab_size, (batch, 513), np.int32)
    return Work(functools.partial(llama.llama, size=DECODER), ids[:, :-1], ids[:, 1:])


def on_pixels(batch: int, side: int = 96) -> Work:
    rng = np.random.default_rng(0)
    images = rng.standard_normal((batch, side, side, 3), np.float32)
    return Work(UNET, images, rng.integers(0, 10, images.shape[:-1], np.int32))


WORK = {
    "ResNet-18, 8x128x128": on_images(resnet18, 8),
    "ResNet-50, 4x128x128": on_images(resnet50, 4),
    "MobileNetV2, 8x128x128": on_images(mobilenet_v2, 8),
    "EfficientNet-B0, 8x128x128": on_images(efficientnet_b0, 8),
    "U-Net, 4x96x96": on_pixels(4),
    "Llama-style decoder, 2x512": on_tokens(2),
}


def recomposed(work: Work, channel_axis: int = -1) -> JaxStep:
    return JaxStep(work, plain_ops, jprim.recompose, channel_axis)


def _check(work: Work, steps: dict[str, Any]) -> float | None:
    """Compares the first step with each of the others. Returns the largest error of a gradient."""
    (_, (result, grads)), *peers = ((who, step.first_results()) for who, step in steps.items())
    for who, (wanted, _) in peers:
        timing.check_agreement(who, result, wanted)
    if grads is None:
        return None
    tolerance = timing.PAST_RELUS if work.has_images else timing.SMOOTH
    return max(timing.check_gradients(who, grads, wanted, tolerance) for who, (_, wanted) in peers)


def contestants(work: Work, torch_compile: bool) -> tuple[dict[str, Any], float | None]:
    """The steps, compiled and checked, and the largest error of a gradient."""
    steps: dict[str, Any] = {"jprim": recomposed(work), "plain JAX": JaxStep(work, plain_ops)}
    if any("depthwise" in layer for layer in steps["jprim"].variables["params"]):
        steps["plain JAX, best form"] = JaxStep(work, best_ops)
    steps["PyTorch"] = TorchStep(work)
    if torch_compile:
        steps["torch.compile"] = TorchStep(work, compiled=True)
    return steps, _check(work, steps)


# Each makes a row's contestants, given `torch_compile`.
MODELS: dict[str, Callable[[bool], tuple[dict[str, Any], float | None]]] = {
    **{name: functools.partial(contestants, work) for name, work in WORK.items()},
    "the same, by scan under remat": functools.partial(
        loops.stacked_decoder, on_tokens(2), DECODER
    ),
    # Each of the 8 sentences is encoded twice.
    "MiniLM, 16x128, with AdamW": functools.partial(finetuning.contestants, 8, 128),
    **{f"{name}, 32x100": functools.partial(loops.recurrent, name) for name in recurrent.NETWORKS},
    "per-example gradients, 64x32x32": loops.per_example,
    "a 64-wide MLP in scan": loops.reinforcement,
}


def matching(pattern: str, names: Iterable[str] = MODELS) -> list[str]:
    return [name for name in names if re.search(pattern, name, re.IGNORECASE)]


def _prepared(pattern: str, torch_compile: bool) -> Iterator[tuple[str, dict[str, Any], str]]:
    for name in matching(pattern):
        # Dynamo compiles one function only so many times.
        torch.compiler.reset()
        steps, error = MODELS[name](torch_compile)
        yield name, steps, "-" if error is None else f"{error:.0e}"


def warm(pattern: str = "", torch_compile: bool = True) -> None:
    """Compiles and checks what `run` times. The machine need not be idle."""
    rows = ((name, error) for name, _, error in _prepared(pattern, torch_compile))
    timing.print_table("Compiled and checked", ["model", "gradient error"], rows)


def run(rounds: int, pattern: str = "", torch_compile: bool = True) -> None:
    everyone, trust = ("jprim", *PEERS), []

    def rows() -> Iterator[Sequence[str]]:
        for name, steps, error in _prepared(pattern, torch_compile):
            found = timing.measure(steps, rounds, RACING)
            if eager := [t for who, t in found.items() if who.startswith("PyTorch")]:
                found["PyTorch"] = min(eager)
            cells = (timing.steadiness([found[who]]) if who in found else ["-"] for who in everyone)
            trust.append([name, *map(", ".join, cells), error])
            seconds = {who: measured.seconds for who, measured in found.items()}
            yield [
                name,
                *(timing.milliseconds(seconds[who]) if who in found else "-" for who in everyone),
                *(timing.ratio(seconds[p], seconds["jprim"]) if p in found else "-" for p in PEERS),
                *(timing.peak_megabytes(steps[who].compiled) for who in ("jprim", "plain JAX")),
            ]

    columns = ["model", *everyone, *(f"over {peer}" for peer in PEERS)]
    timing.print_table("Whole models, ms a step", [*columns, "jprim, MB", "plain JAX, MB"], rows())
    title = "Page faults a step, and the spread between the halves of the run"
    timing.print_table(title, ["model", *everyone, "gradient error"], trust)


def run_layouts(rounds: int, pattern: str = "") -> None:
    def rows() -> Iterator[Sequence[str]]:
        for name in matching(pattern, WORK):
            if (work := WORK[name]).has_images:
                steps = {"last": recomposed(work), "first": recomposed(work, 1)}
                steps["plain JAX"] = JaxStep(work, plain_ops, channel_axis=1)
                _check(work, steps)
                found = timing.measure(steps, rounds, RACING).values()
                last, first, plain = (measured.seconds for measured in found)
                times = map(timing.milliseconds, (last, first, plain))
                ratios = timing.ratio(first, last), timing.ratio(plain, first)
                yield name, *times, *ratios, *timing.steadiness(found)

    columns = ["model", "jprim, last", "jprim, first", "plain JAX, first"]
    columns += ["first / last", "over plain JAX", *timing.STEADINESS]
    timing.print_table("Channels first, ms a step", columns, rows())


def run_bfloat16(rounds: int, pattern: str = "") -> None:
    def rows() -> Iterator[Sequence[str]]:
        for name in matching(pattern, WORK):
            half = WORK[name]._replace(dtype="bfloat16")
            steps = {"half": recomposed(half), "single": recomposed(WORK[name])}
            steps["plain JAX"] = JaxStep(half, plain_ops)
            losses = [step.first_results()[0] for step in steps.values()]
            timing.check_agreement(name, losses[:1] * 2, losses[1:], 0.05)
            ours, *others = timing.race(steps, rounds).values()
            yield name, timing.milliseconds(ours), *(timing.ratio(other, ours) for other in others)

    columns = ["model", "jprim, ms", "over its float32 step", "over plain JAX in bfloat16"]
    timing.print_table("Computing in bfloat16", columns, rows())


def run_compiling(pattern: str = "") -> None:
    jax.config.update("jax_enable_compilation_cache", False)

    def rows() -> Iterator[Sequence[str]]:
        for name in matching(pattern, WORK):
            ours, plain = (
                x.compile_seconds for x in (recomposed(WORK[name]), JaxStep(WORK[name], plain_ops))
            )
            yield name, f"{ours:.1f}", f"{plain:.1f}", timing.ratio(ours, plain)

    columns = ["model", "jprim", "plain JAX", "ratio"]
    timing.print_table("Tracing and compiling, processor seconds", columns, rows())


def _attention_step(length: int) -> timing.CompiledCall:
    def both_ways(query: Any, key: Any, value: Any) -> Any:
        attend = lambda *x: jprim.dot_product_attention(*x, is_causal=True).sum()  # noqa: E731
        return jax.value_and_grad(attend, (0, 1, 2))(query, key, value)

    operands = np.random.default_rng(0).standard_normal((3, 1, length, 4, 64), np.float32)
    return timing.compiled_call(both_ways, *operands)


def run_scaling(rounds: int, pattern: str = "") -> None:
    def step_of(network: Any) -> Any:
        return lambda batch: recomposed(on_images(network, batch))

    growing = {
        "MobileNetV2 training, batch": (step_of(mobilenet_v2), (8, 80)),
        "ResNet-18 training, batch": (step_of(resnet18), (8, 80)),
        "decoder training, batch": (lambda batch: recomposed(on_tokens(batch)), (1, 10)),
        "causal attention, 4 heads of 64, length": (_attention_step, (1024, 8192)),
    }

    def rows() -> Iterator[Sequence[str]]:
        for name in matching(pattern, growing):
            make_step, sizes = growing[name]
            steps = {str(size): make_step(size) for size in sizes}
            small, large = timing.measure(steps, min(rounds, 3)).values()
            yield (
                f"{name} {' and '.join(steps)}",
                *map(timing.milliseconds, (small.seconds, large.seconds)),
                timing.ratio(large.seconds, small.seconds),
                *(timing.peak_megabytes(step.compiled) for step in steps.values()),
                *timing.steadiness([small, large]),
            )

    columns = ["work", "small, ms", "large, ms", "growth", "small, MB", "large, MB"]
    timing.print_table("Larger inputs", [*columns, *timing.STEADINESS], rows())
