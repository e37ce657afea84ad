"""Each kernel and each decomposition against plain JAX, over many shapes.

The thresholds in the kernels' `wins` predicates are read from these tables.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

import jprim
from benchmarks import ops, timing
from jprim._demo import plain

SHAPES = [(2, 16), (16, 64), (32, 256), (128, 256), (256, 384), (1024, 384), (1024, 1024)]
SHAPES += [(65536, 2), (65536, 5), (32768, 10), (16384, 17), (8192, 32), (1, 300_000), (4, 100_000)]


def _forward_call(
    workload: ops.Workload, library: Any, grad: Any, inputs: Any
) -> Callable[[], Any]:
    return timing.compiled_call(
        functools.partial(workload.in_jax, library), jax.random.key(0), *inputs
    )


def _rows(workload: ops.Workload, rounds: int) -> Iterator[list[str]]:
    for shape in SHAPES:
        grad, *inputs = ops.random_arrays(workload, shape)
        row = ["x".join(map(str, shape))]
        for make_call in (_forward_call, ops.jax_call):
            calls = {"jax": make_call(workload, plain, grad, inputs)}
            for implementation in ("native", "decomposition", "auto"):
                with jprim.implementation(implementation):
                    calls[implementation] = make_call(workload, jprim, grad, inputs)
            theirs, *ours = timing.race(calls, rounds).values()
            row += [
                timing.milliseconds(theirs),
                *(timing.ratio(theirs, seconds) for seconds in ours),
            ]
        yield row


def run(rounds: int) -> None:
    timing.keep_freed_memory()
    ways = ["kernel", "decomposition", "auto"]
    columns = ["shape", "forward, plain JAX ms", *ways, "with backward, plain JAX ms", *ways]
    for name, workload in ops.WORKLOADS.items():
        timing.print_table(f"{name}: speed over plain JAX", columns, _rows(workload, rounds))
