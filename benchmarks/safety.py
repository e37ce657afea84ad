"""What the safe formulas cost on ordinary inputs: each decomposition against plain JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jprim
from benchmarks import timing
from jprim._demo import plain
from models import plain_ops

SHAPE = (2048, 768)
LABELS = np.arange(SHAPE[0]) % SHAPE[1]
ONES = np.ones(SHAPE[1], np.float32)

IN_JAX_NN = [
    "relu",
    "relu6",
    "leaky_relu",
    "elu",
    "sigmoid",
    "hard_sigmoid",
    "hard_swish",
    "silu",
    "soft_sign",
    "gelu",
    "softmax",
    "log_softmax",
]


def _plain_group_norm(x: Any) -> Any:
    return jax.nn.standardize(x.reshape(8, -1, 32, 24), (1, 3)).reshape(x.shape)


PAIRS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    **{name: (getattr(jprim, name), getattr(jax.nn, name)) for name in IN_JAX_NN},
    "gelu, exact": (lambda x: jprim.gelu(x, False), lambda x: jax.nn.gelu(x, False)),
    "layer_norm": (jprim.layer_norm, jax.nn.standardize),
    "rms_norm": (jprim.rms_norm, plain_ops.rms_norm),
    "batch_norm": (
        lambda x: jprim.batch_norm(x, ONES, ONES, training=True)[0],
        functools.partial(jax.nn.standardize, axis=0),
    ),
    "group_norm": (
        lambda x: jprim.group_norm(x.reshape(8, -1, SHAPE[1]), 32).reshape(x.shape),
        _plain_group_norm,
    ),
    "p_norm": (lambda x: jprim.p_norm(x, 2.0, -1), lambda x: jnp.linalg.norm(x, axis=-1)),
    "cross_entropy": (
        lambda x: jprim.cross_entropy(x, LABELS),
        lambda x: plain.cross_entropy(x, LABELS),
    ),
}


def _both_ways(fn: Callable[..., Any], x: Any, grad: Any) -> Any:
    y, pullback = jax.vjp(fn, x)
    return y, pullback(grad)


def _rows(rounds: int) -> Iterator[list[str]]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal(SHAPE, np.float32)
    for name, pair in PAIRS.items():
        grad = rng.standard_normal(jax.eval_shape(pair[1], x).shape, np.float32)
        with jprim.implementation("decomposition"):
            forward = [timing.compiled_call(fn, x) for fn in pair]
            both = [timing.compiled_call(functools.partial(_both_ways, fn), x, grad) for fn in pair]
        row = [name]
        for calls in (forward, both):
            timing.check_agreement(name, *(call() for call in calls))
            ours, theirs = timing.race(
                dict(zip(("jprim", "jax"), calls, strict=True)), rounds
            ).values()
            row.append(timing.ratio(theirs, ours))
        yield row


def run(rounds: int) -> None:
    title = f"Decompositions, {SHAPE[0]}x{SHAPE[1]}: speed over plain JAX"
    timing.print_table(title, ["op", "forward", "forward plus backward"], _rows(rounds))
