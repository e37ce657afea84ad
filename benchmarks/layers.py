"""Random layers under `recompose`, against the same in plain JAX."""

import argparse
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import jprim
from benchmarks import timing
from models import random_layers

# A layer that falls below this is timed again for longer, to tell a loss from noise.
LEAST = 0.9


class Result(NamedTuple):
    speed: float
    seed: int
    text: str
    seconds: float
    megabytes: list[float]


def measure(seed: int, rounds: int) -> Result:
    program = random_layers.program(seed)
    calls = {
        name: timing.compiled_call(program.build(rewrite), *program.arrays)
        for name, rewrite in (("jprim", jprim.recompose), ("jax", lambda fn: fn))
    }
    seconds = timing.race(calls, rounds)
    if seconds["jax"] < LEAST * seconds["jprim"]:
        seconds = timing.race(calls, 4 * rounds)
    sizes = [call.compiled.memory_analysis().temp_size_in_bytes / 1e6 for call in calls.values()]
    return Result(seconds["jax"] / seconds["jprim"], seed, program.text, seconds["jax"], sizes)


def cells(result: Result) -> list[str]:
    sizes = (f"{size:.1f}" for size in result.megabytes)
    return [
        f"{result.seed}: {result.text}",
        timing.milliseconds(result.seconds),
        f"{result.speed:.2f}x",
        *sizes,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("--count", type=int, default=300, help="how many layers (default: 300)")
    parser.add_argument("--seeds", type=int, nargs="+", help="these layers instead")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each (default: 3)")
    args = parser.parse_args()
    timing.choose_allocator()
    timing.keep_compiled_programs()
    results: list[Result] = []

    def rows() -> Iterator[list[str]]:
        for seed in args.seeds or range(args.count):
            results.append(measure(seed, args.rounds))
            yield cells(results[-1])

    columns = ["layer", "plain JAX, ms", "over plain JAX", "jprim, MB", "plain JAX, MB"]
    timing.print_table("Random layers", columns, rows())
    timing.print_table("The worst ten", columns, map(cells, sorted(results)[:10]))
    speeds = [result.speed for result in results]
    print(
        f"\n{len(speeds)} layers: geometric mean {statistics.geometric_mean(speeds):.2f}x, "
        f"median {statistics.median(speeds):.2f}x, {sum(x < LEAST for x in speeds)} below {LEAST}x"
    )


if __name__ == "__main__":
    main()
