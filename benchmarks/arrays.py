"""Sorts, selections, running sums, draws and small matrices under `recompose`."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

import jprim
from benchmarks import checks, timing
from benchmarks.suites import Row, Rows
from models.simulations.by_hand import normal

KEY = np.uint32([0, 0])
SIZES = (2, 30, 1000, 30_000, 10**6, 10**7)


class Work(NamedTuple):
    """The peers take the arrays as their own types. Without any, the results are random."""

    arrays: Callable[[], tuple[np.ndarray, ...]]
    in_jax: Callable[..., Any]
    in_numpy: Callable[..., Any] | None = None
    in_torch: Callable[..., Any] | None = None


def floats(*shape: int) -> Callable[[], tuple[np.ndarray]]:
    return lambda: (normal(0, *shape),)


def matrices(count: int, size: int) -> np.ndarray:
    """Positive definite ones."""
    a = normal(0, count, size, size)
    return a @ a.mT + size * np.eye(size, dtype=np.float32)


def top_p(key: Array, logits: Array) -> Array:
    order = jnp.argsort(logits, descending=True)
    p = jax.nn.softmax(logits[order])
    is_kept = jnp.cumsum(p) - p < 0.9
    return order[jax.random.categorical(key, jnp.where(is_kept, logits[order], -jnp.inf))]


def bootstrap(key: Array, sample: Array) -> Array:
    def median(key: Array) -> Array:
        return jnp.median(jax.random.choice(key, sample, sample.shape))

    return jax.vmap(median)(jax.random.split(key, 500))


def by_columns(fn: Callable[..., Any]) -> Callable[..., Any]:
    return jax.vmap(functools.partial(fn, num_segments=1000), 1, 1)


def _sort(*shape: int) -> Work:
    return Work(floats(*shape), jnp.sort, np.sort, lambda x: x.sort().values)


def _cumsum(axis: int, *shape: int) -> Work:
    return Work(floats(*shape), *[lambda x: x.cumsum(axis)] * 3)


WORK = {
    "sort of 700,000": _sort(700_000),
    "sort of 3000 rows of 200": _sort(3000, 200),
    "stable argsort of 300,000": Work(floats(300_000), *[lambda x: x.argsort(stable=True)] * 3),
    "median of 500 rows of 1501": Work(
        floats(500, 1501),
        lambda x: jnp.median(x, 1),
        lambda x: np.median(x, 1),
        lambda x: x.median(1).values,
    ),
    "top 40 of 24 rows of 50,000": Work(
        floats(24, 50_000),
        lambda x: lax.top_k(x, 40)[0],
        lambda x: np.sort(np.partition(x, -40)[:, -40:])[:, ::-1],
        lambda x: x.topk(40).values,
    ),
    "argmax of 100 rows of 40,000": Work(floats(100, 40_000), *[lambda x: x.argmax(1)] * 3),
    "cumsum of 600x3000, along the rows": _cumsum(1, 600, 3000),
    "cumsum of 3000x600, down them": _cumsum(0, 3000, 600),
    "segment_sum of 100,000, mapped over 16 columns": Work(
        lambda: (normal(0, 100_000, 16), np.random.default_rng(0).integers(0, 1000, (100_000, 16))),
        by_columns(jax.ops.segment_sum),
        in_torch=lambda x, ids: torch.zeros(1000, 16).scatter_add_(0, ids, x),
    ),
    "30,000 solves of 4x4": Work(
        lambda: (matrices(30_000, 4), normal(1, 30_000, 4, 1)),
        jnp.linalg.solve,
        np.linalg.solve,
        torch.linalg.solve,
    ),
    "20,000 Cholesky factors of 6x6": Work(
        lambda: (matrices(20_000, 6),),
        jnp.linalg.cholesky,
        np.linalg.cholesky,
        torch.linalg.cholesky,
    ),
    "permutation of 200,000": Work(
        lambda: (KEY,), lambda key: jax.random.permutation(key, 200_000)
    ),
    "2,000,000 normal draws": Work(
        lambda: (KEY,), lambda key: jax.random.normal(key, (2 * 10**6,))
    ),
    "2,000,000 uniform draws": Work(
        lambda: (KEY,), lambda key: jax.random.uniform(key, (2 * 10**6,))
    ),
    "categorical, 32 rows of 50,000": Work(
        lambda: (KEY, normal(0, 32, 50_000)), jax.random.categorical
    ),
    "a top-p step over 50,000 tokens": Work(lambda: (KEY, normal(0, 50_000, scale=4)), top_p),
    "500 bootstraps of a median of 1000": Work(lambda: (KEY, normal(0, 1000)), bootstrap),
    "shuffle of 60,000 rows of 16": Work(
        lambda: (KEY, normal(0, 60_000, 16)), jax.random.permutation
    ),
}
BY_SIZE: dict[str, Callable[[Array], Any]] = {
    "sort": jnp.sort,
    "argsort": jnp.argsort,
    "median": jnp.median,
    "top_k": lambda x: lax.top_k(x, 2),
    "argmax": jnp.argmax,
    "cumsum": jnp.cumsum,
}


def measure(work: Work, rounds: int) -> Row:
    arrays = work.arrays()
    calls: dict[str, Callable[[], Any]] = {
        "jprim": timing.compiled_call(jprim.recompose(work.in_jax), *arrays),
        "plain JAX": timing.compiled_call(work.in_jax, *arrays),
    }
    if work.in_numpy:
        calls["NumPy"] = functools.partial(work.in_numpy, *arrays)
    if work.in_torch:
        calls["PyTorch"] = functools.partial(work.in_torch, *map(torch.from_numpy, arrays))
    ours = calls["jprim"]()
    is_exact = all(x.dtype.kind == "i" for x in jax.tree.leaves(ours))
    for who, call in calls.items():
        checks.check_agreement(who, ours, call(), 0 if is_exact else 1e-4)
    return {"seconds": timing.race(calls, rounds)}


def rows(options: argparse.Namespace) -> Rows:
    return ((name, functools.partial(measure, x, options.rounds)) for name, x in WORK.items())


def sizes(options: argparse.Namespace) -> Rows:
    """For each op, its speed over plain JAX's on one row of each size."""

    def at_each_size(fn: Callable[[Array], Any]) -> Row:
        def speed(size: int) -> str:
            # One turn of XLA's sort of ten million takes seconds.
            seconds = measure(Work(floats(size), fn), options.rounds if size < 10**6 else 1)[
                "seconds"
            ]
            return f"{seconds['plain JAX'] / seconds['jprim']:.2f}x"

        return {f"{size:,}": speed(size) for size in SIZES}

    return ((name, functools.partial(at_each_size, fn)) for name, fn in BY_SIZE.items())
