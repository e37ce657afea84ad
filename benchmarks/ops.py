"""Single ops, forward plus backward."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import timing
from benchmarks.workloads import WORKLOADS, Shape, Workload, matching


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


def measure(name: str, shape: Shape, rounds: int, dtype: str = "float32") -> dict[str, float]:
    """Seconds per call. "stream" is `x + 1`, scaled to the bytes that the op must move."""
    workload = WORKLOADS[name]
    arrays = random_arrays(workload, shape, dtype)
    calls = {
        "jprim": jax_call(workload, workload.in_jprim, *arrays),
        "jax": jax_call(workload, workload.in_jax, *arrays),
        "torch": _torch_call(workload, *arrays),
    }
    ours = _cast(calls["jprim"](), "float32")
    if dtype == "float32":
        timing.check_agreement(name, ours, calls["jax"]())
        if not workload.is_random:
            timing.check_agreement(name, ours, calls["torch"]())
    else:
        # The peers round at every step, so they are no reference in a half type.
        wide = jax_call(workload, workload.in_jax, *_cast(arrays, "float32"))()
        timing.check_agreement(name, ours, wide, float(jnp.finfo(dtype).eps))
    if workload.moved is None:
        return timing.race(calls, rounds)

    sizes = next(filter(_is_float, arrays[1:])).nbytes, arrays[0].nbytes
    streamed = np.ones(max(sizes) // 4, np.float32)
    seconds = timing.race(
        calls | {"stream": timing.compiled_call(lambda x: x + 1, streamed)}, rounds
    )
    # `x + 1` moves two arrays.
    seconds["stream"] *= np.dot(workload.moved, sizes) / (2 * streamed.nbytes)
    return seconds


def row(name: str, shape: Shape, rounds: int, dtype: str = "float32") -> list[str]:
    seconds = measure(name, shape, rounds, dtype)
    return [
        name,
        "x".join(map(str, shape)),
        *(timing.milliseconds(seconds[who]) for who in ("jprim", "jax", "torch")),
        timing.milliseconds(seconds["stream"]) if "stream" in seconds else "-",
        *(timing.ratio(seconds[peer], seconds["jprim"]) for peer in ("jax", "torch")),
    ]


def _rows(pattern: str, size: str, dtype: str, rounds: int) -> Iterator[Sequence[str]]:
    for name, workload in matching(pattern).items():
        shapes = getattr(workload.shapes, size)
        # Products are computed in float32 whatever their type.
        if dtype != "float32" and workload.moved is None:
            continue
        for shape in shapes if dtype == "float32" else shapes[:1]:
            yield row(name, shape, rounds, dtype)


def run(rounds: int, pattern: str) -> None:
    times = ["jprim", "plain JAX", "PyTorch", "streaming"]
    columns = ["op", "shape", *times, "over JAX", "over PyTorch"]
    tables = [(size, "float32") for size in ("small", "medium", "large")]
    for size, dtype in [*tables, ("large", "bfloat16"), ("large", "float16")]:
        title = f"Ops, {size}, {dtype}: forward plus backward, ms"
        timing.print_table(title, columns, _rows(pattern, size, dtype, rounds))
