"""Trains the encoder under `recompose` and as it is, a step of each in turn, and compares them."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

import jprim
from jprim._demo import encoder

_LEARNING_RATE = 0.1


def _train_step(weights: encoder.Weights, *batch: Any) -> tuple[encoder.Weights, Array]:
    loss, gradients = jax.value_and_grad(encoder.loss)(weights, *batch)
    return jax.tree.map(lambda w, g: w - _LEARNING_RATE * g, weights, gradients), loss


class _Runner:
    """One copy of the training run."""

    def __init__(self, step: Callable[..., Any], weights: encoder.Weights, *batch: Any) -> None:
        self.weights = weights
        self.seconds: list[float] = []
        self._step = jax.jit(step).lower(weights, *batch).compile()

    def step(self, *batch: Any) -> float:
        start = time.perf_counter()
        self.weights, loss = jax.block_until_ready(self._step(self.weights, *batch))
        self.seconds.append(time.perf_counter() - start)
        self.loss = float(loss)
        return self.loss

    @property
    def milliseconds(self) -> float:
        return 1000 * statistics.median(self.seconds)


def run(steps: int) -> None:
    rng = np.random.default_rng(0)
    weights = encoder.initial_weights(rng)
    first_batch = (*encoder.random_batch(rng), jax.random.key(0))
    kernels = jprim.load_kernels() or "none"
    versions = f"jprim {jprim.__version__}, JAX {jax.__version__}"
    print(f"{versions} on {jax.default_backend()}, CPU kernels: {kernels}")
    print(
        "\nWhat recompose finds in a training step of a small encoder, written in plain JAX:\n",
        flush=True,
    )
    recomposed = jprim.recompose(_train_step)
    print(jprim.explain(recomposed, weights, *first_batch))

    print("\nCompiling the step with recompose and without...", flush=True)
    ours, theirs = (_Runner(fn, weights, *first_batch) for fn in (recomposed, _train_step))
    for step in range(1, steps + 1):
        batch = (*encoder.random_batch(rng), jax.random.key(step))
        losses = ours.step(*batch), theirs.step(*batch)
        if step == 1 or step % 5 == 0:
            print(
                f"step {step:3}/{steps}  loss {losses[0]:.4f}  (plain JAX {losses[1]:.4f})",
                flush=True,
            )

    print(f"\n{'':10} {'ms per step':>11} {'final loss':>11}")
    for name, runner in (("recompose", ours), ("plain JAX", theirs)):
        print(f"{name:10} {runner.milliseconds:11.1f} {runner.loss:11.4f}")
    print(f"\nUnder recompose it ran {theirs.milliseconds / ours.milliseconds:.2f}x as fast.")
