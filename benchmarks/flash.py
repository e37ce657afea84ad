"""Causal attention with its gradient: the flash kernels, against `lax` and plain JAX."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax

import jprim
from benchmarks import gpu, timing
from benchmarks.suites import Row, Rows

HEADS, KEY_HEADS, TOKENS = 8, 2, 8192
# Types and widths of a head.
KINDS = (("bfloat16", 128), ("float32", 64), ("bfloat16", 64))
LENGTHS = (256, 1024, 4096)


def _both_ways(attention: Callable[..., Any]) -> Callable[..., Any]:
    def step(query: Any, key: Any, value: Any, grad: Any) -> Any:
        y, pullback = jax.vjp(functools.partial(attention, is_causal=True), query, key, value)
        return y, *pullback(grad)

    return step


def measure(dtype: str, dim: int, length: int, rounds: int) -> Row:
    arrays = [
        jax.random.normal(jax.random.key(seed), (TOKENS // length, length, heads, dim), dtype)
        for seed, heads in enumerate((HEADS, KEY_HEADS, KEY_HEADS, HEADS))
    ]
    with jprim.implementation("experimental"):
        step = _both_ways(jprim.dot_product_attention)
        for row in jprim.explain(step, *arrays).rows:
            if row.op.startswith("dot_product_attention") and row.implementation != "native":
                return {"no kernel": row.reason}
        calls = {"jprim": timing.compiled_call(step, *arrays)}
    calls["lax"] = timing.compiled_call(_both_ways(jprim.dot_product_attention), *arrays)
    calls["plain JAX"] = timing.compiled_call(_both_ways(jax.nn.dot_product_attention), *arrays)
    return gpu.race(calls, dtype, rounds)


def rows(options: argparse.Namespace) -> Rows:
    for (dtype, dim), length in itertools.product(KINDS, LENGTHS):
        title = f"{dtype}, heads of {dim}, length {length}"
        yield title, functools.partial(measure, dtype, dim, length, options.rounds)
