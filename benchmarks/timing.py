"""The timing loop of every suite."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

# Long enough for the last library's idle threads to stop spinning.
PAUSE = 0.01
# A turn repeats its call for at least this long, so that a short call is timed with warm threads.
TURN = 0.015
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jprim", "benchmarks")

Contestants = Mapping[str, Callable[[], Any]]


def keep_compiled_programs() -> None:
    """Stores what XLA and Inductor compile under `CACHE`, for the next run."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(CACHE / "inductor")
    jax.config.update("jax_compilation_cache_dir", str(CACHE / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def seconds_of(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def turn(call: Callable[[], Any]) -> float:
    """The median time of the calls of one turn."""
    time.sleep(PAUSE)
    times, end = [], time.perf_counter() + TURN
    while not times or time.perf_counter() < end:
        times.append(seconds_of(call))
    return statistics.median(times)


def interleave(turns: Contestants, rounds: int, seconds: float = 0) -> dict[str, float]:
    """The median of each one's turns. Rounds are added until `seconds` have passed."""
    times: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(times) < rounds or time.perf_counter() < end:
        times.append([take() for take in turns.values()])
    medians = map(statistics.median, zip(*times, strict=True))
    return dict(zip(turns, map(rounded, medians), strict=True))


def race(contestants: Contestants, rounds: int, seconds: float = 0) -> dict[str, float]:
    """The seconds of a call of each contestant, after one call that does not count."""
    for call in contestants.values():
        call()
    turns = {name: functools.partial(turn, call) for name, call in contestants.items()}
    return interleave(turns, rounds, seconds)


def rounded(figure: float) -> float:
    return float(f"{figure:.4g}")


class CompiledCall(NamedTuple):
    compiled: Any
    arrays: Sequence[Any]

    def __call__(self) -> Any:
        return jax.block_until_ready(self.compiled(*self.arrays))


def compiled_call(fn: Callable[..., Any], *args: Any) -> CompiledCall:
    arrays = jax.device_put(args)
    return CompiledCall(jax.jit(fn).lower(*arrays).compile(), arrays)


def megabytes(contestants: Contestants) -> dict[str, float]:
    """For each that XLA compiled, what it plans to hold: arguments, results and temporaries."""

    def peak(memory: Any) -> float:
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return rounded((held - memory.alias_size_in_bytes + memory.temp_size_in_bytes) / 1e6)

    return {
        name: peak(call.compiled.memory_analysis())
        for name, call in contestants.items()
        if isinstance(getattr(call, "compiled", None), jax.stages.Compiled)
    }
