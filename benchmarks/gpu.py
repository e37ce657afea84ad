"""The models and ops of `benchmarks.h100` on JAX's default device, against plain JAX."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jprim
from benchmarks import checks, timing
from benchmarks.h100 import models, ops
from benchmarks.suites import Row, Rows
from models import flax_models
from models.variables import initialized

DTYPES = ("bfloat16", "float32")
# Calls are queued so many at a time, so that a short one is not timed by its dispatch.
QUEUED = 10
# How far apart two programs' results may be, over their norm. By default an accelerator multiplies
# float32 with as few bits as float16 has.
TOLERANCE = {"float32": 0.01, "bfloat16": 0.1}


def arrays_for(specs: Any) -> Any:
    """Random arrays. A vector is positive, since it may be a variance."""
    rng = np.random.default_rng(0)

    def array(spec: Any) -> Any:
        if not jnp.issubdtype(spec.dtype, jnp.floating):
            # Token ids, or a mask that hides a tenth.
            below = 10 if spec.dtype == bool else ops.VOCABULARY
            return rng.integers(below, size=spec.shape).astype(spec.dtype)
        # Drawn on the device and flat, so that few programs compile and no large array is copied.
        values = jax.random.normal(jax.random.key(rng.integers(2**31)), spec.size).reshape(
            spec.shape
        )
        return (0.05 * values if spec.ndim > 1 else 0.5 + 0.05 * abs(values)).astype(spec.dtype)

    return jax.tree.map(array, specs)


def race(calls: dict[str, timing.CompiledCall], dtype: str, rounds: int) -> Row:
    """Checks each call against the last one, and times them."""

    def queued(call: timing.CompiledCall) -> Any:
        for _ in range(QUEUED - 1):
            call.compiled(*call.arrays)
        return call()

    *others, last = calls
    wanted = calls[last]()
    error = max(checks.check_distance(x, calls[x](), wanted, TOLERANCE[dtype]) for x in others)
    times = timing.race({x: functools.partial(queued, call) for x, call in calls.items()}, rounds)
    return {
        "seconds": {name: timing.rounded(seconds / QUEUED) for name, seconds in times.items()},
        "megabytes": timing.megabytes(calls),
        "error": timing.rounded(error),
    }


def _against_plain(ours: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> Any:
    arrays = jax.device_put(args)
    programs = {"jprim": ours, "plain JAX": plain}
    return {name: timing.compiled_call(fn, *arrays) for name, fn in programs.items()}


def _training(model: str, dtype: str) -> Any:
    workload = models.WORKLOADS[model](dtype=dtype)
    loss, *variables = flax_models.linen_loss(workload.linen, workload.inputs)
    step = jax.value_and_grad(loss, has_aux=True)
    return _against_plain(jprim.recompose(step), step, *variables, workload.inputs, workload.labels)


def _inference(model: str, dtype: str) -> Any:
    workload = models.WORKLOADS[model](dtype=dtype)
    linen, inputs = workload.linen.clone(training=False), jax.device_put(workload.inputs)
    variables = initialized(jax.eval_shape(linen.init, jax.random.key(0), inputs))
    return {
        "jprim": timing.CompiledCall(jprim.freeze(linen.apply, variables), [inputs]),
        "plain JAX": timing.CompiledCall(jax.jit(linen.apply), [variables, inputs]),
    }


def _of_programs(programs: list[tuple[Any, ...]]) -> Any:
    (ours, *specs), (plain, *_) = programs
    return _against_plain(ours, plain, *arrays_for(specs))


def whole_models(options: argparse.Namespace) -> Rows:
    def measure(make: Callable[[str, str], Any], model: str, dtype: str) -> Row:
        return race(make(model, dtype), dtype, options.rounds)

    for dtype in DTYPES:
        for model in models.WORKLOADS:
            for way, make in {"training, recompose": _training, "freeze": _inference}.items():
                yield f"{model}, {way}, {dtype}", functools.partial(measure, make, model, dtype)


def single_ops(options: argparse.Namespace) -> Rows:
    def measure(pair: ops.Pair, dtype: str) -> Row:
        return race(_of_programs(pair.programs(dtype, backward=True)), dtype, options.rounds)

    for dtype in DTYPES:
        for name, pair in ops.PAIRS.items():
            yield f"{name}, {dtype}", functools.partial(measure, pair, dtype)
