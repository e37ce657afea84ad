"""Draws the docs' figures from the published rows.

They fill a page from a line `<!-- figures: NAME ... -->` up to `<!-- end -->`. A name is a suite's,
or one of `_VIEWS`.
"""

import json
import re
import statistics
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path

from benchmarks import results, tables
from benchmarks.suites import GROUPS, SUITES, Row

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"(<!-- figures: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_NO_RUN = "No run is stored."
# Each headline model's rows in `training` and in `serving`.
_HEADLINES = {
    "U-Net": ("U-Net, 4x96x96", "U-Net, 128x128, batch 1"),
    "ResNet-50": ("ResNet-50, 4x128x128", "ResNet-50, 224x224, batch 1"),
    "MobileNetV2": ("MobileNetV2, 8x128x128", "MobileNetV2, 224x224, batch 1"),
    "MiniLM": ("MiniLM, 16x128", "MiniLM, 128 tokens, batch 1"),
    "LSTM": ("Flax LSTM, 32x100", "Flax LSTM, 100 steps, batch 1"),
}
_OTHER_WORK = {
    "[ODE solvers, samplers, filters and stencils](docs/simulations.md)": "simulations",
    "[sorts, running sums, random draws and small matrices](docs/sorting.md)": "arrays",
}
_COLORS = {
    "jprim": "#1b6ca8",
    "PyTorch": "#e8833a",
    "torch.compile": "#f3c29b",
    "plain JAX": "#9aa0a6",
}


def _rows(folder: Path, *suites: str) -> dict[str, Row]:
    runs = filter(None, (results.load(folder, suite) for suite in suites))
    return {name: row for run in runs for name, row in run["rows"].items()}


def _headline(folder: Path) -> str:
    rows = _rows(folder, "training", "serving")

    def over(name: str, *peers: str) -> str:
        seconds = rows.get(name, {}).get("seconds")
        return f"{tables.speed(seconds, *peers):.1f}x" if seconds else "-"

    figures = {
        model: {
            "training, over plain JAX": over(training, "plain JAX"),
            "over PyTorch or `torch.compile`": over(training, "PyTorch", "torch.compile"),
            "serving at batch 1, over plain JAX": over(serving, "plain JAX"),
            "over ONNX Runtime or OpenVINO": over(serving, "ONNX Runtime", "OpenVINO"),
        }
        for model, (training, serving) in _HEADLINES.items()
    }
    return tables.markdown(figures, "model") if rows else _NO_RUN


def _other_work(folder: Path) -> str:
    def spread(suite: str) -> str:
        rows = (row for row in _rows(folder, suite).values() if "seconds" in row)
        speeds = [tables.speed(row["seconds"], "plain JAX") for row in rows]
        if not speeds:
            return "-"
        return f"{statistics.geometric_mean(speeds):.1f}x ({min(speeds):.1f} to {max(speeds):.0f})"

    figures = {
        title: {"JAX 0.12.2": spread(suite), "JAX 0.10.2": spread(f"{suite}-oldest")}
        for title, suite in _OTHER_WORK.items()
    }
    return tables.markdown(figures, "over plain JAX: geometric mean (range)")


def _setting(folder: Path, suites: tuple[str, ...]) -> str:
    """Each machine that these suites ran on, with the commits and with all its peers."""
    machines: dict[str, tuple[dict, set]] = {}
    for run in filter(None, (results.load(folder, suite) for suite in suites)):
        peers, commits = machines.setdefault(
            json.dumps(run["setting"] | {"peers": {}}), ({}, set())
        )
        peers |= run["setting"]["peers"]
        commits |= {row["commit"] for row in run["rows"].values() if row["commit"]}
    texts = (
        "".join(f"Commit {commit}. " for commit in sorted(commits))
        + tables.describe(json.loads(machine) | {"peers": peers})
        for machine, (peers, commits) in machines.items()
    )
    return "\n\n".join(texts) or _NO_RUN


_VIEWS = {
    "headline": _headline,
    "other-work": _other_work,
    "cpu-setting": lambda folder: _setting(
        folder, GROUPS["cpu"] + GROUPS["untimed"] + GROUPS["oldest"]
    ),
    "accelerator-setting": lambda folder: _setting(folder, GROUPS["accelerator"]),
}


def _block(folder: Path, names: list[str]) -> str:
    if names[0] not in SUITES:
        return _VIEWS[names[0]](folder)
    rows = _rows(folder, *names)
    return tables.table(names[0], rows) if rows else _NO_RUN


def _chart(rows: Mapping[str, Row]) -> str:
    """A group of bars for each training step that all the contestants ran."""
    shapes, y = [], 0
    for name, row in rows.items():
        if _COLORS.keys() <= (seconds := tables.fastest(row.get("seconds", {}))).keys():
            shapes.append(f'<text y="{y + 20}" font-weight="bold">{escape(name)}</text>')
            for top, (who, color) in zip(range(y + 26, y + 90, 16), _COLORS.items(), strict=True):
                width = round(520 * seconds[who] / max(seconds.values()))
                label = f"{tables.milliseconds(seconds[who])} ms"
                shapes += [
                    f'<text x="94" y="{top + 11}" text-anchor="end">{who}</text>',
                    f'<rect x="100" y="{top}" width="{width}" height="13" fill="{color}"/>',
                    f'<text x="{width + 105}" y="{top + 11}">{label}</text>',
                ]
            y += 94
    size = f'width="700" height="{y + 6}" font-family="sans-serif" font-size="12"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size}>'
    return "\n".join(
        [start, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"]
    )


def drawn(folder: Path = results.PUBLISHED) -> Iterator[tuple[Path, str]]:
    """Each page and the chart, with the text that it should have."""

    def filled(match: re.Match[str]) -> str:
        return f"{match[1]}\n{_block(folder, match[2].split())}\n\n{match[3]}"

    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        yield page, _BLOCK.sub(filled, page.read_text("utf-8"))
    yield ROOT / "docs/performance.svg", _chart(_rows(folder, "training"))


def draw() -> None:
    for path, text in drawn():
        if not path.exists() or path.read_text("utf-8") != text:
            path.write_text(text, "utf-8")
            print(f"Drew {path.relative_to(ROOT)}")
