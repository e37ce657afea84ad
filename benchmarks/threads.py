"""The share of a training step's time that is in calls which can use 32 threads.

It needs no such machine. One process has a pool of 64 threads, and counts how many each call asks
for. Another has one thread, and times each call.
"""

import argparse
import bisect
import collections
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks import timing
from benchmarks.models import tables

POOL, WIDE = 64, 32


def _step(name: str) -> Any:
    if name in tables.WORK:
        return tables.recomposed(tables.WORK[name])
    return tables.MODELS[name](False)[0]["jprim"]


def _calls(step: Any) -> Iterator[tuple[str, float, int]]:
    """Each instruction's name, its nanoseconds, and the threads that it woke."""
    step()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            step()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for line in (line for plane in profile.planes for line in plane.lines):
        events = list(line.events)
        wakings = sorted(x.start_ns for x in events if x.name == "ThreadpoolListener::Record")
        for event in events:
            if "hlo_op" in dict(event.stats) and not re.match("end: |while|call|cond", event.name):
                first, last = (bisect.bisect(wakings, t) for t in (event.start_ns, event.end_ns))
                yield event.name, event.duration_ns, last - first


def _measured(name: str) -> dict[str, list[float]]:
    """For each instruction, its nanoseconds and its threads."""
    step, found = _step(name), collections.defaultdict(lambda: [0.0, 1])
    for instruction, nanoseconds, woken in _calls(step):
        found[instruction] = [found[instruction][0] + nanoseconds, woken + 1]
    # XLA's own loops wake their threads in a tree, but the program says into how many they are cut.
    cuts = r'%([\w.-]+) = .*"outer_dimension_partitions":(\[.+?\])'
    for instruction, parts in re.findall(cuts, step.compiled.as_text()):
        found[instruction][1] = math.prod(map(int, json.loads(parts)))
    return found


def _in_a_process(pattern: str, threads: int) -> Any:
    command = [sys.executable, "-m", __spec__.name, pattern, "--measure"]
    output = subprocess.check_output(command, env=os.environ | {"PJRT_NPROC": str(threads)})
    return json.loads(output.splitlines()[-1])


def _cells(times: Any, widths: Any) -> list[str]:
    def share(names: list[str]) -> str:
        wide = (name for name in names if widths.get(name, [0, 1])[1] >= WIDE)
        return f"{sum(times[name][0] for name in wide) / sum(times[name][0] for name in names):.0%}"

    return [share(list(times)), share([name for name in times if name.startswith("jprim")])]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads", description=__doc__)
    parser.add_argument("only", nargs="?", default="Net|Llama|MiniLM", metavar="REGEX")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    timing.choose_allocator()
    if args.measure:
        print(json.dumps({name: _measured(name) for name in tables.matching(args.only)}))
        return
    times, widths = (_in_a_process(args.only, threads) for threads in (1, POOL))
    rows = ([name, *_cells(times[name], widths[name])] for name in times)
    timing.print_table(
        f"Time in calls that can use {WIDE} threads",
        ["model", "of the step", "of its kernels"],
        rows,
    )


if __name__ == "__main__":
    main()
