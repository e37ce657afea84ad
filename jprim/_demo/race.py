"""Trains the encoder with jprim and with plain JAX, a step of each in turn, and compares them."""

import argparse
import functools
import statistics
import time
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax import Array

import jprim
from jprim._demo import encoder, plain

_LEARNING_RATE = 0.1


def _train_step(
    ops: ModuleType, weights: encoder.Weights, *batch: Any
) -> tuple[encoder.Weights, Array]:
    loss, gradients = jax.value_and_grad(encoder.loss, 1)(ops, weights, *batch)
    return jax.tree.map(lambda w, g: w - _LEARNING_RATE * g, weights, gradients), loss


class _Runner:
    """One library's copy of the training run."""

    def __init__(self, ops: ModuleType, weights: encoder.Weights, *batch: Any) -> None:
        self.weights = weights
        self.seconds: list[float] = []
        self._step = jax.jit(functools.partial(_train_step, ops)).lower(weights, *batch).compile()

    def step(self, *batch: Any) -> float:
        start = time.perf_counter()
        self.weights, loss = jax.block_until_ready(self._step(self.weights, *batch))
        self.seconds.append(time.perf_counter() - start)
        self.loss = float(loss)
        return self.loss

    @property
    def milliseconds(self) -> float:
        return 1000 * statistics.median(self.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jprim", description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="training steps (default: 30)")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps is {steps}, but must be at least 1")

    rng = np.random.default_rng(0)
    weights = encoder.initial_weights(rng)
    first_batch = (*encoder.random_batch(rng), jax.random.key(0))
    kernels = jprim.load_kernels() or "none"
    versions = f"jprim {jprim.__version__}, JAX {jax.__version__}"
    print(f"{versions} on {jax.default_backend()}, CPU kernels: {kernels}")
    print("\nThe ops in one training step of a small encoder:\n")
    print(jprim.explain(functools.partial(_train_step, jprim), weights, *first_batch))

    print("\nCompiling the step with jprim's ops and with plain JAX...", flush=True)
    ours, theirs = (_Runner(ops, weights, *first_batch) for ops in (jprim, plain))
    for step in range(1, steps + 1):
        batch = (*encoder.random_batch(rng), jax.random.key(step))
        losses = ours.step(*batch), theirs.step(*batch)
        if step == 1 or step % 5 == 0:
            print(
                f"step {step:3}/{steps}  loss {losses[0]:.4f}  (plain JAX {losses[1]:.4f})",
                flush=True,
            )

    print(f"\n{'':10} {'ms per step':>11} {'final loss':>11}")
    for name, runner in (("jprim", ours), ("plain JAX", theirs)):
        print(f"{name:10} {runner.milliseconds:11.1f} {runner.loss:11.4f}")
    print(f"\njprim ran at {theirs.milliseconds / ours.milliseconds:.2f}x the speed of plain JAX.")
