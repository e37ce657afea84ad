"""Single ops, forward plus backward."""

import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
import torch.nn.functional as F

import jprim
from benchmarks import timing
from jprim._demo import plain

SHAPES = {
    "small": [(16, 64)],
    "medium": [(256, 384)],
    "large": [(12288, 256), (4096, 768), (3001, 1021), (768, 4096)],
}


class Workload(NamedTuple):
    """`in_jax` takes the ops to use, a key, x and `vectors` arrays as long as a row."""

    in_jax: Callable[..., Any]
    in_torch: Callable[..., Any]
    # The arrays of x's size that forward and backward must read or write.
    arrays_moved: float
    vectors: int = 0
    is_random: bool = False
    # An add's gradient for x is the cotangent itself. PyTorch returns that array, and inside a
    # model so does JAX; but a result of jit is a new array, so returning it costs JAX a copy.
    returns_grad_x: bool = True


WORKLOADS = {
    "dropout": Workload(
        lambda ops, key, x: ops.dropout(x, key, 0.1),
        lambda x: F.dropout(x, 0.1),
        4.5,
        is_random=True,
    ),
    "layer_norm": Workload(
        lambda ops, key, *args: ops.layer_norm(*args),
        lambda x, scale, bias: F.layer_norm(x, scale.shape, scale, bias),
        5,
        vectors=2,
    ),
    "softmax": Workload(lambda ops, key, x: ops.softmax(x), lambda x: F.softmax(x, -1), 5),
    "log_softmax": Workload(
        lambda ops, key, x: ops.log_softmax(x), lambda x: F.log_softmax(x, -1), 5
    ),
    "gelu, tanh": Workload(
        lambda ops, key, x: ops.gelu(x), lambda x: F.gelu(x, approximate="tanh"), 5
    ),
    "gelu, exact": Workload(lambda ops, key, x: ops.gelu(x, approximate=False), F.gelu, 5),
    "add, bias": Workload(
        lambda ops, key, *args: ops.add(*args), torch.add, 3, vectors=1, returns_grad_x=False
    ),
    "add, bias, JAX copies dx": Workload(
        lambda ops, key, *args: ops.add(*args), torch.add, 5, vectors=1
    ),
}


def jax_call(
    workload: Workload, ops: ModuleType, grad: Any, inputs: Sequence[Any]
) -> Callable[[], Any]:
    def both_ways(key: Any, grad: Any, *inputs: Any) -> Any:
        y, pullback = jax.vjp(functools.partial(workload.in_jax, ops, key), *inputs)
        return y, *pullback(grad)[not workload.returns_grad_x :]

    return timing.compiled_call(both_ways, jax.random.key(0), grad, *inputs)


def _torch_call(workload: Workload, grad: Any, inputs: Sequence[Any]) -> Callable[[], Any]:
    grad, inputs = torch.tensor(grad), [torch.tensor(x, requires_grad=True) for x in inputs]

    def both_ways() -> Any:
        y = workload.in_torch(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, grad)[not workload.returns_grad_x :]

    return both_ways


def random_arrays(workload: Workload, shape: tuple[int, int]) -> list[Any]:
    """A cotangent, and then the workload's inputs."""
    rng, sizes = np.random.default_rng(0), [shape, shape, *[shape[1:]] * workload.vectors]
    return [rng.standard_normal(size, np.float32) for size in sizes]


def measure(name: str, shape: tuple[int, int], rounds: int) -> dict[str, float]:
    workload = WORKLOADS[name]
    grad, *inputs = random_arrays(workload, shape)
    calls = {
        "jprim": jax_call(workload, jprim, grad, inputs),
        "jax": jax_call(workload, plain, grad, inputs),
        "torch": _torch_call(workload, grad, inputs),
        "stream": timing.compiled_call(lambda x: x + 1, grad),
    }
    timing.check_agreement(name, calls["jprim"](), calls["jax"]())
    if not workload.is_random:
        timing.check_agreement(name, calls["jprim"](), [t.numpy() for t in calls["torch"]()])
    seconds = timing.race(calls, rounds)
    # `x + 1` moves two arrays.
    return seconds | {"stream": seconds["stream"] * workload.arrays_moved / 2}


def _rows(shapes: Sequence[tuple[int, int]], rounds: int) -> Iterator[list[str]]:
    for name in WORKLOADS:
        for shape in shapes:
            seconds = measure(name, shape, rounds)
            ratios = (timing.ratio(seconds[peer], seconds["jprim"]) for peer in ("jax", "torch"))
            yield [
                name,
                "x".join(map(str, shape)),
                *map(timing.milliseconds, seconds.values()),
                *ratios,
            ]


def run(rounds: int) -> None:
    timing.keep_freed_memory()
    columns = [
        "op",
        "shape",
        "jprim",
        "plain JAX",
        "PyTorch",
        "streaming",
        "over JAX",
        "over PyTorch",
    ]
    for size, shapes in SHAPES.items():
        timing.print_table(
            f"Ops, {size}: forward plus backward, ms", columns, _rows(shapes, rounds)
        )
