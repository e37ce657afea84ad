"""Stored rows as text and as Markdown tables."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from benchmarks.suites import Row

# A speed below this share of plain JAX's is a loss, in a call long enough to be timed that well.
LOSS, SHORTEST = 0.95, 50e-6
WORST = 5


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.3g}" if seconds < 0.1 else f"{1000 * seconds:.0f}"


def fastest(seconds: Mapping[str, float]) -> dict[str, float]:
    """Each contestant's time in its fastest form. "PyTorch, eager" is a form of "PyTorch"."""
    best: dict[str, float] = {}
    for form, time in seconds.items():
        name = form.partition(", ")[0]
        best[name] = min(time, best.get(name, time))
    return best


def speed(seconds: Mapping[str, float], *peers: str) -> float:
    """jprim's, over that of the fastest of the peers that took part."""
    best = fastest(seconds)
    return min(best[peer] for peer in peers if peer in best) / best["jprim"]


def _times(seconds: Mapping[str, float], prefix: str = "") -> dict[str, str]:
    best = fastest(seconds)
    ratios = {f"{prefix}over {x}": f"{speed(best, x):.2f}x" for x in best if x != "jprim"}
    return {f"{prefix}jprim, ms": milliseconds(best["jprim"])} | ratios


def cells(row: Row) -> dict[str, str]:
    """The row's text under each heading."""
    found = {}
    for key, value in row.items():
        if key == "seconds":
            found |= _times(value)
        elif key in ("prompt", "compiling"):
            found |= _times(value, f"{key}: ")
        elif key == "megabytes" and value:
            found["MB: jprim, plain JAX"] = f"{value['jprim']:.0f}, {value['plain JAX']:.0f}"
        elif isinstance(value, str) and key != "commit":
            found[key] = value
    return found


def line(row: Row) -> str:
    return "; ".join(f"{heading} = {text}" for heading, text in cells(row).items())


def markdown(rows: Mapping[str, Mapping[str, str]], corner: str = "") -> str:
    def joined(texts: Iterable[str]) -> str:
        return "| " + " | ".join(text.replace("|", r"\|") for text in texts) + " |"

    widest_first = sorted(rows.values(), key=len, reverse=True)
    headings = list(dict.fromkeys(heading for row in widest_first for heading in row))
    body = ([name, *(row.get(heading, "-") for heading in headings)] for name, row in rows.items())
    return "\n".join(map(joined, [[corner, *headings], ["---", *["---:"] * len(headings)], *body]))


def _summary(rows: list[Row]) -> dict[str, str]:
    timed = [row for row in rows if "failed" not in row]
    found = {"count": str(len(rows)), "failed": str(len(rows) - len(timed))}
    if not timed:
        return found
    speeds = [speed(row["seconds"], "plain JAX") for row in timed]
    long = [x for x, row in zip(speeds, timed, strict=True) if _is_long(row)]
    compiling = [1 / speed(row["compiling"], "plain JAX") for row in timed]
    return found | {
        "speed: geometric mean": f"{statistics.geometric_mean(speeds):.2f}x",
        f"calls over {SHORTEST * 1e6:.0f} µs": str(len(long)),
        f"of those, under {LOSS}x": str(sum(x < LOSS for x in long)),
        "time to compile: median": f"{statistics.median(compiling):.2f}x",
        "most": f"{max(compiling):.2f}x",
    }


def _is_long(row: Row) -> bool:
    return "seconds" in row and max(row["seconds"].values()) > SHORTEST


def random_programs(rows: Mapping[str, Row]) -> str:
    """A summary of each kind of program, and the slowest ones. A name is a kind and a seed."""
    kinds: dict[str, list[Row]] = {}
    for name, row in rows.items():
        kinds.setdefault(name.rpartition(" ")[0] + "s", []).append(row)
    long = (name for name, row in rows.items() if _is_long(row))
    worst = sorted(long, key=lambda name: speed(rows[name]["seconds"], "plain JAX"))[:WORST]
    summary = markdown({kind: _summary(each) for kind, each in kinds.items()})
    slowest = {f"{x}: {rows[x]['program']}": _times(rows[x]["seconds"]) for x in worst}
    return f"{summary}\n\n{markdown(slowest, 'the slowest')}" if worst else summary


def table(suite: str, rows: Mapping[str, Row]) -> str:
    if suite in ("programs", "layers"):
        return random_programs(rows)
    return markdown({name: cells(row) for name, row in rows.items()})


def describe(setting: Mapping[str, Any]) -> str:
    """The machine and the versions, and then a line for each peer."""
    kernels = f", {setting['kernels']} kernels" if setting["kernels"] else ""
    versions = ", ".join(map(" ".join, setting["versions"].items()))
    variables = "".join(f" `{name}={value}`." for name, value in setting["environment"].items())
    peers = (
        f"- {name} {peer['version']}: {peer['threads']} threads, {peer['instructions']}"
        for name, peer in setting["peers"].items()
    )
    return "\n".join([f"{setting['device']}{kernels}. {versions}.{variables}", *peers])
