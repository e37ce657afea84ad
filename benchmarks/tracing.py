"""Tracing and lowering a deep model, with JAX's caches empty."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np

import jprim
from benchmarks import timing
from jprim._demo import plain

LAYERS = 100


def _loss(ops: ModuleType, layers: Sequence[Any], x: Any, key: Any) -> Any:
    for (kernel, bias), layer_key in zip(layers, jax.random.split(key, LAYERS), strict=True):
        x = ops.softmax(ops.gelu(ops.linear(x, kernel, bias)))
        x = ops.layer_norm(ops.add(x, ops.dropout(x, layer_key, 0.1)), bias, bias)
    return x.sum()


def _lowering(
    ops: ModuleType, transform: Callable[..., Any], widths: Sequence[int]
) -> Callable[[], Any]:
    spec = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    layers = [(spec((a, b)), spec((b,))) for a, b in itertools.pairwise(widths)]
    key = jax.random.key(0)

    def lower() -> Any:
        jax.clear_caches()
        return jax.jit(transform(functools.partial(_loss, ops))).lower(
            layers, spec((128, widths[0])), key
        )

    return lower


def _row(name: str, transform: Callable[..., Any], widths: Sequence[int], rounds: int) -> list[str]:
    calls = {ops.__name__: _lowering(ops, transform, widths) for ops in (jprim, plain)}
    ours, theirs = timing.race(calls, rounds).values()
    return [
        name,
        timing.milliseconds(ours),
        timing.milliseconds(theirs),
        timing.ratio(theirs, ours),
    ]


def run(rounds: int) -> None:
    same, distinct = [256] * (LAYERS + 1), range(256, 256 + LAYERS + 1)
    models = [
        ("forward, layers alike", lambda fn: fn, same),
        ("gradient, layers alike", jax.grad, same),
        ("forward, every layer another width", lambda fn: fn, distinct),
        ("gradient, every layer another width", jax.grad, distinct),
    ]
    timing.print_table(
        f"Tracing and lowering {LAYERS} layers, ms",
        ["model", "jprim", "plain JAX", "over JAX"],
        (_row(*model, min(rounds, 3)) for model in models),
    )
