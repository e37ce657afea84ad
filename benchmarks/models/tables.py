"""The whole models, side by side, and how jprim's time and memory grow with their inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jprim
from benchmarks import timing
from benchmarks.models import finetuning, networks, plain_ops
from benchmarks.models.steps import JaxStep, TorchStep, Work


def on_images(network: Any, batch: int, trains: bool = True) -> Work:
    rng = np.random.default_rng(0)
    images = rng.standard_normal((batch, 128, 128, 3), np.float32)
    return Work(
        network, images, rng.integers(0, networks.CLASSES, batch, np.int32) if trains else None
    )


def on_tokens(batch: int) -> Work:
    ids = np.random.default_rng(0).integers(0, networks.VOCABULARY, (batch, 513), np.int32)
    return Work(networks.decoder, ids[:, :-1], ids[:, 1:])


WORK = {
    "MobileNetV2, 8x128x128, training": on_images(networks.mobilenet_v2, 8),
    "MobileNetV2, 8x128x128, inference": on_images(networks.mobilenet_v2, 8, trains=False),
    "ResNet-18, 8x128x128, training": on_images(networks.resnet18, 8),
    "ResNet-18, 8x128x128, inference": on_images(networks.resnet18, 8, trains=False),
    "Llama-style decoder, 2x512, training": on_tokens(2),
}


def _check(name: str, steps: dict[str, Any]) -> None:
    # In training the second loss shows that the gradients agree too.
    for tolerance in (1e-4, 2e-2):
        ours, *others = (np.asarray(step()) for step in steps.values())
        timing.check_agreement(name, [ours] * len(others), others, tolerance)


def _contestants(name: str, work: Work, torch_compile: bool) -> dict[str, Any]:
    steps = {
        "jprim": JaxStep(work, jprim),
        "jax": JaxStep(work, plain_ops),
        "torch": TorchStep(work),
    }
    if torch_compile:
        steps["compiled"] = TorchStep(work, compiled=True)
    _check(name, steps)
    return steps


def _row(name: str, steps: dict[str, Any], rounds: int) -> list[str]:
    seconds = timing.race(steps, rounds)
    seconds["torch"] = min(time for who, time in seconds.items() if who.startswith("torch"))
    peers = [seconds.get(who) for who in ("jax", "torch", "compiled")]
    return [
        name,
        timing.milliseconds(seconds["jprim"]),
        *(timing.milliseconds(peer) if peer else "-" for peer in peers),
        *(timing.ratio(peer, seconds["jprim"]) if peer else "-" for peer in peers),
        *(timing.peak_megabytes(steps[who].compiled) for who in ("jprim", "jax")),
    ]


def run(rounds: int, torch_compile: bool = False) -> None:
    def rows() -> Iterator[Sequence[str]]:
        for name, work in WORK.items():
            yield _row(name, _contestants(name, work, torch_compile), rounds)
        for sentences, length in finetuning.BATCHES:
            steps = finetuning.contestants(sentences, length, torch_compile)
            yield _row(f"MiniLM, {2 * sentences}x{length}, fine-tuning", steps, rounds)

    peers = ["plain JAX", "PyTorch", "torch.compile"]
    columns = ["model", "jprim", *peers, *(f"over {peer}" for peer in peers)]
    timing.print_table("Whole models, ms a step", [*columns, "jprim, MB", "plain JAX, MB"], rows())


def run_layouts(rounds: int) -> None:
    def rows() -> Iterator[Sequence[str]]:
        for name, work in WORK.items():
            if work.inputs.ndim == 4:
                steps = {"last": JaxStep(work, jprim), "first": JaxStep(work, jprim, 1)}
                steps["jax"] = JaxStep(work, plain_ops, 1)
                _check(name, steps)
                last, first, plain = timing.race(steps, rounds).values()
                times = map(timing.milliseconds, (last, first, plain))
                yield name, *times, timing.ratio(first, last), timing.ratio(plain, first)

    columns = ["model", "jprim, last", "jprim, first", "plain JAX, first"]
    timing.print_table(
        "Channels first, ms a step", [*columns, "first / last", "over plain JAX"], rows()
    )


def _attention_step(length: int) -> timing.CompiledCall:
    def both_ways(query: Any, key: Any, value: Any) -> Any:
        attend = lambda *x: jprim.dot_product_attention(*x, is_causal=True).sum()  # noqa: E731
        return jax.value_and_grad(attend, (0, 1, 2))(query, key, value)

    operands = np.random.default_rng(0).standard_normal((3, 1, length, 4, 64), np.float32)
    return timing.compiled_call(both_ways, *operands)


def run_scaling(rounds: int) -> None:
    def step_of(network: Any) -> Any:
        return lambda batch: JaxStep(on_images(network, batch), jprim)

    def rows() -> Iterator[Sequence[str]]:
        for name, make_step, sizes in [
            ("MobileNetV2 training, batch", step_of(networks.mobilenet_v2), (8, 80)),
            ("ResNet-18 training, batch", step_of(networks.resnet18), (8, 80)),
            ("decoder training, batch", lambda batch: JaxStep(on_tokens(batch), jprim), (1, 10)),
            ("causal attention, 4 heads of 64, length", _attention_step, (1024, 8192)),
        ]:
            steps = {str(size): make_step(size) for size in sizes}
            small, large = timing.race(steps, min(rounds, 3)).values()
            yield (
                f"{name} {' and '.join(steps)}",
                *map(timing.milliseconds, (small, large)),
                timing.ratio(large, small),
                *(timing.peak_megabytes(step.compiled) for step in steps.values()),
            )

    columns = ["work", "small, ms", "large, ms", "growth", "small, MB", "large, MB"]
    timing.print_table("Larger inputs", columns, rows())
