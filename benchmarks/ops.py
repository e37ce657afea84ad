"""Single ops, forward plus backward."""

import argparse
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import checks, timing
from benchmarks.suites import Row, Rows
from benchmarks.workloads import WORKLOADS, Shape, Workload


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _cast(arrays: Iterable[Any], dtype: str) -> list[Any]:
    return [np.asarray(x).astype(jnp.dtype(dtype)) if _is_float(x) else x for x in arrays]


def random_arrays(workload: Workload, shape: Shape, dtype: str = "float32") -> list[Any]:
    """A cotangent, and then the workload's inputs."""
    inputs = _cast(workload.inputs(shape), dtype)
    result = jax.eval_shape(workload.in_jprim, *inputs)
    grad = np.random.default_rng(1).standard_normal(result.shape, np.float32)
    return [np.asarray(grad).astype(result.dtype), *inputs]


def jax_call(
    workload: Workload, fn: Callable[..., Any], grad: Any, *inputs: Any
) -> Callable[[], Any]:
    def both_ways(grad: Any, *inputs: Any) -> Any:
        y, pullback = jax.vjp(fn, *inputs)
        grads = [g for g, x in zip(pullback(grad), inputs, strict=True) if _is_float(x)]
        return y, *grads[not workload.returns_grad_x :]

    return timing.compiled_call(both_ways, grad, *inputs)


def _torch_call(workload: Workload, grad: Any, *inputs: Any) -> Callable[[], Any]:
    def tensor(x: Any) -> Any:
        if _is_float(x):
            return torch.tensor(x.astype(np.float32), dtype=getattr(torch, x.dtype.name))
        return torch.tensor(x.astype(np.int64))

    grad, tensors = tensor(grad), [tensor(x) for x in inputs]
    floats = [x.requires_grad_() for x in tensors if x.is_floating_point()]

    def both_ways() -> Any:
        y = workload.in_torch(*tensors)
        grads = torch.autograd.grad(y, floats, grad)
        return y.detach(), *grads[not workload.returns_grad_x :]

    return both_ways


def measure(name: str, shape: Shape, dtype: str, rounds: int) -> Row:
    workload = WORKLOADS[name]
    arrays = random_arrays(workload, shape, dtype)
    calls = {
        "jprim": jax_call(workload, workload.in_jprim, *arrays),
        "plain JAX": jax_call(workload, workload.in_jax, *arrays),
        "PyTorch": _torch_call(workload, *arrays),
    }
    ours = _cast(calls["jprim"](), "float32")
    if dtype == "float32":
        checks.check_agreement(name, ours, calls["plain JAX"]())
        if not workload.is_random:
            checks.check_agreement(name, ours, calls["PyTorch"]())
    else:
        # The peers round at every step, so they are no reference in a half type.
        wide = jax_call(workload, workload.in_jax, *_cast(arrays, "float32"))()
        checks.check_agreement(name, ours, wide, float(jnp.finfo(dtype).eps))
    return {"seconds": timing.race(calls, rounds, seconds=0.5)}


def rows(options: argparse.Namespace) -> Rows:
    for dtype in ("float32", "bfloat16", "float16"):
        for name, workload in WORKLOADS.items():
            for size, shape in workload.shapes._asdict().items():
                title = f"{name}, {'x'.join(map(str, shape))}, {size}, {dtype}"
                yield title, functools.partial(measure, name, shape, dtype, options.rounds)
