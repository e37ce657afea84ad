"""Each kernel and each decomposition against plain JAX, over many shapes.

The thresholds in the kernels' `wins` predicates are read from these tables.
"""

import functools
from collections.abc import Callable
from typing import Any

import jprim
from benchmarks import ops, timing
from benchmarks.workloads import Shape, Workload, matching

IMPLEMENTATIONS = ("native", "decomposition", "auto")


def _forward_call(fn: Callable[..., Any], grad: Any, *inputs: Any) -> Callable[[], Any]:
    return timing.compiled_call(lambda *arrays: fn(*arrays), *inputs)


def row(workload: Workload, shape: Shape, rounds: int, dtype: str = "float32") -> list[str]:
    arrays, cells = ops.random_arrays(workload, shape, dtype), ["x".join(map(str, shape))]
    for make_call in (_forward_call, functools.partial(ops.jax_call, workload)):
        calls = {"jax": make_call(workload.in_jax, *arrays)}
        for implementation in IMPLEMENTATIONS:
            with jprim.implementation(implementation):
                calls[implementation] = make_call(workload.in_jprim, *arrays)
        theirs, *ours = timing.race(calls, rounds).values()
        cells += [timing.milliseconds(theirs), *(timing.ratio(theirs, seconds) for seconds in ours)]
    return cells


def run(rounds: int, pattern: str) -> None:
    timing.keep_freed_memory()
    columns = ["shape", "forward, plain JAX ms", *IMPLEMENTATIONS]
    columns += ["with backward, plain JAX ms", *IMPLEMENTATIONS]
    for name, workload in matching(pattern).items():
        shapes = [*workload.shapes.small, *workload.shapes.medium, *workload.shapes.awkward]
        for dtype in ("float32", "bfloat16"):
            rows = (row(workload, shape, rounds, dtype) for shape in shapes)
            timing.print_table(f"{name}, {dtype}: speed over plain JAX", columns, rows)
