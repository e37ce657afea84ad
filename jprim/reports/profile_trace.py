"""Reads from JAX's profiler what share of a call each marked op takes."""

import collections
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

# A scope of this name and a number marks an op.
MARK = "jprim_mark_"

_MARKED = re.compile(MARK + r"(\d+)")
_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.$-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.$-]+) = (.*)$", re.MULTILINE)
_FUSED = re.compile(r" fusion\(.* calls=%?([\w.$-]+)")
_PRODUCT = re.compile(r"^.* (?:dot|convolution)\(.*$", re.MULTILINE)


def shares(hlo: str, timed_call: Callable[[], float], calls: int) -> dict[int, float]:
    """For each mark, its share of the time of `calls` runs of the program whose text is `hlo`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            total = sum(timed_call() for _ in range(calls))
        (path,) = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_serialized_xspace(path.read_bytes())
    marks = _marks(hlo)
    seconds = _seconds_by_mark([(*span, marks[name]) for name, *span in _spans(data, marks)])
    return {mark: x / total for mark, x in seconds.items() if mark is not None}


def _marks(hlo: str) -> dict[str, int | None]:
    """Each instruction's. XLA fuses neighbours: then it is that of a product, or of the last op."""
    computations = dict(_COMPUTATION.findall(hlo))
    marks = {}
    for name, text in _INSTRUCTION.findall(hlo):
        inside = computations.get(fused[1], "") if (fused := _FUSED.search(text)) else ""
        found = _MARKED.findall("".join([inside, text, *_PRODUCT.findall(inside)]))
        marks[name] = int(found[-1]) if found else None
    return marks


def _spans(data: Any, instructions: Any) -> Iterator[tuple[str, float, float]]:
    """When each instruction ran. One that goes on in other threads has an event at its end."""
    events = (event for plane in data.planes for line in plane.lines for event in line.events)
    started: dict[str, list[float]] = collections.defaultdict(list)
    for event in sorted(events, key=lambda event: event.start_ns):
        name = event.name.removeprefix("end: ")
        if name != event.name and started[name]:
            yield name, started[name].pop(), event.start_ns
        elif name in instructions:
            started[name].append(event.start_ns)
            yield name, event.start_ns, event.start_ns + event.duration_ns


def _seconds_by_mark(spans: list[tuple[Any, ...]]) -> dict[int | None, float]:
    """Ops that run side by side share that time. A loop's own span counts only between them."""
    changes = [
        (x, step, mark) for *ends, mark in spans for x, step in zip(ends, (1, -1), strict=True)
    ]
    running: collections.Counter[int | None] = collections.Counter()
    seconds: dict[int | None, float] = collections.defaultdict(float)
    for (now, step, mark), (later, _, _) in itertools.pairwise(sorted(changes, key=lambda x: x[0])):
        running[mark] += step
        if not running[mark]:
            del running[mark]
        active = [x for x in running if x is not None]
        for x in active:
            seconds[x] += (later - now) / len(active) / 1e9
    return seconds
