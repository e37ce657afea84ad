"""The timing loop of every benchmark, what makes it repeat, and Markdown tables of the results."""

import argparse
import math
import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

# Long enough for the last library's idle threads to stop spinning.
PAUSE = 0.01
# A turn repeats its call for about this long, so that a short call is timed with warm threads.
TURN = 0.015
# How far apart the gradients of a deep network with ReLUs may be, and those of a smooth one.
PAST_RELUS, SMOOTH = 0.05, 1e-3
STEADINESS = ("page faults", "spread")

Contestants = Mapping[str, Callable[[], Any]]

CACHE = Path(__file__).parents[1] / "build" / "benchmarks"

# glibc's variables, with the values that keep freed memory.
_KEEPING = {
    # No block has a mapping of its own, which freeing it would remove.
    "MALLOC_MMAP_MAX_": 0,
    # A thread's own arena would still map each block above 64 MB.
    "MALLOC_ARENA_MAX": 1,
    # The heap never shrinks: glibc reads -1 as the largest size.
    "MALLOC_TRIM_THRESHOLD_": -1,
    "MALLOC_TOP_PAD_": 2**26,
}
# NumPy and jprim ask for huge pages, so without this a contestant would get them by luck.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"


def add_allocator_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--default-allocator",
        action="store_true",
        help="let glibc hand freed memory back, as it does by default, and count the page faults",
    )


def choose_allocator(is_default: bool = False) -> str:
    """Says how memory is handled. Call it first: to keep freed memory it restarts the program.

    By default a call may spend three quarters of its time on page faults, or none of it, depending
    on what was allocated before. Otherwise all contestants share one heap, which only grows.
    """
    if is_default or platform.libc_ver()[0] != "glibc":
        return "default allocator"
    wanted = {name: str(value) for name, value in _KEEPING.items()}
    if _HUGE_PAGES not in (tunables := os.environ.get("GLIBC_TUNABLES", "")):
        wanted["GLIBC_TUNABLES"] = ":".join(filter(None, [tunables, _HUGE_PAGES]))
    if not wanted.items() <= os.environ.items():
        sys.stdout.flush()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | wanted)
    return "freed memory kept"


def keep_compiled_programs() -> None:
    """Stores what XLA and Inductor compile under `CACHE`, for the next run."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(CACHE / "inductor")
    jax.config.update("jax_compilation_cache_dir", str(CACHE / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def processor() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{os.cpu_count()} cores of {next(names, platform.machine())}"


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


class Timing(NamedTuple):
    # The median of the turns' median calls.
    seconds: float
    # The mean for a call, over all threads.
    page_faults: float
    # How far apart the figures of the run's two halves are, as a share of `seconds`.
    spread: float


def _timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    _wait_for_torch()
    return time.perf_counter() - start


def _page_faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def measure(contestants: Contestants, rounds: int, seconds: float = 0) -> dict[str, Timing]:
    """In a round each contestant takes one turn. Rounds are added until `seconds` have passed."""
    if rounds < 1:
        raise ValueError(f"rounds is {rounds}, but must be at least 1")
    # Two rounds that do not count let the heap grow to its size.
    first, second = ({name: _timed(call) for name, call in contestants.items()} for _ in range(2))
    calls = {name: math.ceil(TURN / min(first[name], second[name])) for name in contestants}
    turns: dict[str, list[float]] = {name: [] for name in contestants}
    faults = dict.fromkeys(contestants, 0)
    done, end = 0, time.perf_counter() + seconds
    while done < rounds or time.perf_counter() < end:
        done += 1
        for name, call in contestants.items():
            time.sleep(PAUSE)
            before = _page_faults()
            turns[name].append(statistics.median(_timed(call) for _ in range(calls[name])))
            faults[name] += _page_faults() - before
    return {
        name: Timing(statistics.median(times), faults[name] / (done * calls[name]), _spread(times))
        for name, times in turns.items()
    }


def _spread(times: Sequence[float]) -> float:
    if not (half := len(times) // 2):
        return math.nan
    early, late = statistics.median(times[:half]), statistics.median(times[half:])
    return abs(early - late) / statistics.median(times)


def race(contestants: Contestants, rounds: int) -> dict[str, float]:
    """The seconds per call of each contestant."""
    return {name: timing.seconds for name, timing in measure(contestants, rounds).items()}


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


def check_gradients(what: str, ours: Any, theirs: Any, tolerance: float) -> float:
    """Like `check_agreement`, by the norm of each array. Returns the largest relative error.

    Single elements can be far apart, since rounding moves some inputs of a ReLU across 0.
    """
    wanted = {
        jax.tree_util.keystr(path): np.float64(_on_host(x))
        for path, x in jax.tree.leaves_with_path(theirs)
    }
    if jax.tree.structure(ours) != jax.tree.structure(theirs):
        raise AssertionError(f"{what}: the gradients are not of the same weights")
    typical = statistics.median(np.sqrt(np.mean(x**2)) for x in wanted.values())
    worst = 0.0
    for found, (name, x) in zip(jax.tree.leaves(ours), wanted.items(), strict=True):
        # The gradient of a bias before a norm is 0, so all of it is rounding.
        scale = max(np.linalg.norm(x), 0.05 * typical * math.sqrt(x.size))
        error = float(np.linalg.norm(_on_host(found) - x) / scale)
        if not error <= tolerance:
            raise AssertionError(
                f"{what}: the gradient of {name} is off by {error:.2g} of its norm"
            )
        worst = max(worst, error)
    return worst


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.3g}" if seconds < 1 else f"{1000 * seconds:.0f}"


def ratio(theirs: float, ours: float) -> str:
    return f"{theirs / ours:.2f}x"


def steadiness(timings: Iterable[Timing]) -> list[str]:
    """The cells under `STEADINESS`, for the worst of the timings."""
    _, faults, spreads = zip(*timings, strict=True)
    return [f"{max(faults):.0f}", "-" if math.isnan(max(spreads)) else f"{max(spreads):.1%}"]


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints each row as soon as it has been measured."""
    print(f"\n### {title}\n\n| {' | '.join(columns)} |")
    print(f"| --- |{' ---: |' * (len(columns) - 1)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
