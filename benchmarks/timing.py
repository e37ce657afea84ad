"""Interleaved timing, and Markdown tables of the results."""

import ctypes
import math
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

# Long enough for the last library's idle threads to stop spinning.
PAUSE = 0.01
# A turn repeats its call for about this long, so that a short call is timed with warm threads.
TURN = 0.015

Contestants = Mapping[str, Callable[[], Any]]


def keep_freed_memory() -> None:
    """Stops glibc from handing large blocks back to the system, for every contestant alike.

    Otherwise a call may spend three quarters of its time on page faults, or none of it, depending
    on what was allocated before.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 2**25)
        mallopt(top_pad, 2**26)


def use_default_device() -> str:
    """Puts PyTorch's new tensors on JAX's default device, and says what each library runs on."""
    import torch

    if jax.default_backend() != "cpu":
        # Each library has its own defaults for when float32 products may take fewer bits.
        jax.config.update("jax_default_matmul_precision", "highest")
        torch.backends.fp32_precision = "ieee"
    is_shared = jax.default_backend() == "gpu" and torch.cuda.is_available()
    if is_shared:
        torch.set_default_device("cuda")
    return (
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, "
        f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if is_shared else 'cpu'}"
    )


def _wait_for_torch() -> None:
    """On a GPU, PyTorch returns before its work is done."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _on_host(x: Any) -> np.ndarray:
    """An array of JAX or a tensor of PyTorch, from any device."""
    return x.numpy(force=True) if hasattr(x, "numpy") else np.asarray(x)


def race(contestants: Contestants, rounds: int) -> dict[str, float]:
    """The median seconds per call of each contestant. In every round each takes one turn."""

    def timed(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        call()
        _wait_for_torch()
        return time.perf_counter() - start

    calls_per_turn = {
        name: math.ceil(TURN / min(timed(c), timed(c))) for name, c in contestants.items()
    }
    turns: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            time.sleep(PAUSE)
            turns[name].append(statistics.median(timed(call) for _ in range(calls_per_turn[name])))
    return {name: statistics.median(seconds) for name, seconds in turns.items()}


class CompiledCall(NamedTuple):
    compiled: Any
    arrays: Sequence[Any]

    def __call__(self) -> Any:
        return jax.block_until_ready(self.compiled(*self.arrays))


def compiled_call(fn: Callable[..., Any], *args: Any) -> CompiledCall:
    arrays = jax.device_put(args)
    return CompiledCall(jax.jit(fn).lower(*arrays).compile(), arrays)


def peak_megabytes(compiled: Any) -> str:
    """What XLA plans to hold at once: arguments, results and temporaries."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return f"{(held + memory.temp_size_in_bytes) / 1e6:.0f}"


def check_agreement(what: str, ours: Any, theirs: Any, tolerance: float = 1e-4) -> None:
    """Stops the run if two contestants do not compute the same thing."""
    for pair in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        a, b = map(_on_host, pair)
        scale = max(float(np.abs(b).max()), 1e-30)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, err_msg=what)


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.3g}" if seconds < 1 else f"{1000 * seconds:.0f}"


def ratio(theirs: float, ours: float) -> str:
    return f"{theirs / ours:.2f}x"


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints each row as soon as it has been measured."""
    print(f"\n### {title}\n\n| {' | '.join(columns)} |")
    print(f"| --- |{' ---: |' * (len(columns) - 1)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
