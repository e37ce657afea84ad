"""Finds from what size each CPU kernel is no slower than XLA, and writes the crossover table.

The table is that of the loaded instruction set, which JPRIM_CPU_ISA chooses. Once every row has run
it lies in the output folder, to be copied to jprim/kernels/cpu/crossovers/. Use an idle machine.
"""

import argparse
import functools
import math
import os
import sys
import tomllib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jprim
from benchmarks import machine, timing
from benchmarks.suites import Row, Rows
from benchmarks.sweeps import SWEEPS, Spec, Sweep
from jprim.kernels.cpu import crossovers

Table = dict[str, dict[str, float]]

# A kernel counts as slower if it takes this many times as long, in a short race and a longer one.
NOISE = 1.05
ROUNDS = (2, 7)
# A program repeats its call until it has read about this many elements, so dispatch hides nothing.
ELEMENTS, MOST_REPEATS = 2**19, 256
# When JPRIM_CPU_ISA narrows the kernels, XLA's own loops are narrowed to match.
XLA_NAMES = {"avx2": "AVX2", "baseline": "SSE4_2"}
# XLA's matrix library cannot be narrowed, so these then take the entries of a fair race.
PRODUCTS, FAIR_TABLE = ("linear", "linear_grad", "matmul"), "avx512.toml"


def _neighbour(x: Any) -> Any:
    """Cheap work that XLA can fuse into a decomposition, and not into a kernel."""
    return jnp.maximum(x, -4) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _random(spec: Spec, *leading: int) -> Any:
    shape, rng = (*leading, *spec.shape), np.random.default_rng(0)
    if jax.dtypes.issubdtype(spec.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(rng.integers(2**32, size=(*shape, 2), dtype=np.uint32))
    if jnp.issubdtype(spec.dtype, jnp.floating):
        return rng.standard_normal(shape, np.float32)
    # Masks, and ids and labels that are in range even for the smallest call.
    return rng.integers(min(256, max(2, spec.size)), size=shape).astype(spec.dtype)


def lowered(sweep: Sweep, amount: int, implementation: Any) -> tuple[Any, Any]:
    """The program that repeats the call, and its arguments."""
    with jprim.implementation(implementation):
        fn, varying, fixed = sweep.case(amount)
        size = sum(spec.size for spec in jax.tree.leaves((varying, fixed)))
        repeats = min(max(1, ELEMENTS // size), MOST_REPEATS)

        beside = _neighbour if sweep.has_neighbours else lambda x: x

        def program(varying: Any, fixed: Any) -> Any:
            def once(operands: Any) -> Any:
                return jax.tree.map(beside, fn(*jax.tree.map(beside, operands), *fixed))

            # A loop copies a kernel's result, which a call that is large enough can do without.
            return jax.lax.map(once, varying) if repeats > 1 else once(varying)

        stacked = jax.tree.map(lambda spec: _random(spec, *[repeats] * (repeats > 1)), varying)
        arrays = jax.device_put((stacked, jax.tree.map(_random, fixed)))
        return jax.jit(program).lower(*arrays), arrays


def _contestants(sweep: Sweep, amount: int) -> timing.Contestants:
    with ThreadPoolExecutor() as pool:
        started = {}
        # The decomposition takes longer to compile, so it starts first.
        for name in ("decomposition", "native"):
            program, arrays = lowered(sweep, amount, name)
            started[name] = pool.submit(program.compile), arrays
    return {
        name: timing.CompiledCall(compiling.result(), arrays)
        for name, (compiling, arrays) in started.items()
    }


def _kernel_keeps_up(sweep: Sweep, amount: int) -> bool:
    contestants = _contestants(sweep, amount)
    for rounds in ROUNDS:
        seconds = timing.race(contestants, rounds)
        speed = seconds["decomposition"] / seconds["native"]
        if speed >= NOISE:
            break
    print(f"  at {amount} the kernel has {speed:.2f}x of XLA's speed", flush=True)
    return speed * NOISE >= 1


def crossover(ladder: Sequence[int], keeps_up: Callable[[int], bool]) -> float:
    """The least amount from which the kernel keeps up: 1 if always, and infinity if never.

    It walks down every second rung, and after the first loss tries the one that it skipped.
    """
    least = math.inf
    for rung in [*range(len(ladder) - 1, 0, -2), 0]:
        if not keeps_up(ladder[rung]):
            has_skipped = least != math.inf and ladder[rung + 1] < least
            return ladder[rung + 1] if has_skipped and keeps_up(ladder[rung + 1]) else least
        least = ladder[rung]
    return 1


def as_toml(table: Table, is_narrowed: bool = False) -> str:
    header = (
        "# The least amounts from which each kernel is no slower than XLA.\n"
        f"# Made by `python -m benchmarks crossover` with JAX {jax.__version__},\n"
        f"# on {machine.device()}.\n"
    )
    if is_narrowed:
        header += f"# XLA was narrowed to match. The matrix products are those of {FAIR_TABLE}.\n"
    sections = (
        "".join([f"[{kernel}]\n", *(f"{key} = {amount}\n" for key, amount in amounts.items())])
        for kernel, amounts in table.items()
    )
    return "\n".join([header, *sections])


def _measure(kernel: str, key: str, table: Table, folder: Path, is_narrowed: bool) -> Row:
    sweep = SWEEPS[kernel][key]
    table[kernel][key] = crossover(sweep.ladder, functools.partial(_kernel_keeps_up, sweep))
    if all(table[name].keys() == sweeps.keys() for name, sweeps in SWEEPS.items()):
        (folder / f"{jprim.load_kernels()}.toml").write_text(as_toml(table, is_narrowed), "utf-8")
    return {"from": str(table[kernel][key])}


def rows(options: argparse.Namespace) -> Rows:
    table: Table = {kernel: {} for kernel in SWEEPS}
    if narrowed := XLA_NAMES.get(os.environ.get("JPRIM_CPU_ISA", "")):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa={narrowed}"
        fair = tomllib.loads(Path(crossovers.__file__).with_name(FAIR_TABLE).read_text("utf-8"))
        table |= {kernel: fair[kernel] for kernel in PRODUCTS}
    if jprim.load_kernels() is None:
        sys.exit("the CPU kernels are not built: run `make kernels`")
    unmeasured = [(kernel, key) for kernel in SWEEPS if not table[kernel] for key in SWEEPS[kernel]]
    measure = functools.partial(
        _measure, table=table, folder=options.output, is_narrowed=bool(narrowed)
    )
    return ((".".join(entry), functools.partial(measure, *entry)) for entry in unmeasured)
