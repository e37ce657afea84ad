"""Unedited models of other libraries under `recompose`, against the same in plain JAX."""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

import jprim
from benchmarks import timing
from models import libraries
from models.libraries.model import Model


class Comparison(NamedTuple):
    ours: timing.CompiledCall
    plain: timing.CompiledCall
    # The time to trace and lower, over plain JAX's.
    tracing: float


def _lowered(fn: Callable[..., Any], arrays: Any) -> tuple[Any, float]:
    jax.clear_caches()
    start = time.process_time()
    return jax.jit(fn).lower(*arrays), time.process_time() - start


def compared(name: str, model: Model, training: bool) -> Comparison:
    """Both programs, once their results and gradients have been found to agree."""
    fn, arguments = model.program(training)
    arrays = jax.device_put(arguments)
    lowered, seconds = zip(*(_lowered(f, arrays) for f in (jprim.recompose(fn), fn)), strict=True)
    with ThreadPoolExecutor() as pool:
        compiled = pool.map(lambda program: program.compile(), lowered)
    ours, plain = (timing.CompiledCall(program, arrays) for program in compiled)
    found, wanted = ours(), plain()
    if training:
        tolerance = timing.SMOOTH if model.is_smooth else timing.PAST_RELUS
        timing.check_gradients(name, found[1], wanted[1], tolerance)
        found, wanted = found[0], wanted[0]
    timing.check_agreement(name, found, wanted)
    return Comparison(ours, plain, seconds[0] / seconds[1])


def _rows(names: list[str], rounds: int) -> Iterator[list[str]]:
    for name in names:
        model = libraries.load(name)
        for training in (True, False):
            ours, plain, tracing = compared(name, model, training)
            seconds = timing.race({"jprim": ours, "plain": plain}, rounds)
            yield [
                f"{name}, {'training' if training else 'inference'}",
                *map(timing.milliseconds, seconds.values()),
                timing.ratio(seconds["plain"], seconds["jprim"]),
                *(timing.peak_megabytes(call.compiled) for call in (ours, plain)),
                f"{tracing:.1f}x",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.libraries", description=__doc__)
    parser.add_argument("only", nargs="?", default="", metavar="REGEX", help="default: all models")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each (default: 3)")
    args = parser.parse_args()
    if not (names := [name for name in libraries.MODELS if re.search(args.only, name)]):
        parser.error(f"{args.only!r} matches none of: {', '.join(libraries.MODELS)}")
    allocator = timing.choose_allocator()
    timing.keep_compiled_programs()
    print(f"JAX {jax.__version__}, {timing.processor()}, {jprim.load_kernels()}, {allocator}")
    columns = [
        "model",
        "jprim, ms",
        "plain JAX, ms",
        "over plain JAX",
        "jprim, MB",
        "plain JAX, MB",
    ]
    timing.print_table("Other libraries", [*columns, "tracing"], _rows(names, args.rounds))


if __name__ == "__main__":
    main()
