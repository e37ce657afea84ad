"""Draws performance.svg from the table of whole models in performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parent
COLORS = {
    "jprim": "#1b6ca8",
    "PyTorch": "#e8833a",
    "torch.compile": "#f3c29b",
    "plain JAX, best form": "#5f6368",
    "plain JAX": "#9aa0a6",
}


def read_models() -> list[dict[str, str]]:
    page = (DOCS / "performance.md").read_text("utf-8")
    table = page[page.index("| model |") :].split("\n\n")[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    models = [model for model in read_models() if model["torch.compile"] != "-"]
    plt.rcParams |= {"svg.hashsalt": "jprim", "svg.fonttype": "none"}
    figure, panels = plt.subplots(len(models), figsize=(7.5, 1.3 * len(models)), layout="tight")
    for panel, model in zip(panels, models, strict=True):
        names = [name for name in COLORS if model[name] != "-"]
        times = np.array([float(model[name]) for name in names])
        bars = panel.barh(names, times, color=[COLORS[name] for name in names])
        panel.bar_label(bars, [f"{time:g} ms" for time in times], padding=3, fontsize=8)
        panel.set(xlim=(0, 1.15 * times.max()), xticks=[], frame_on=False)
        panel.set_title(model["model"], loc="left", fontsize=10)
        panel.tick_params(length=0, labelsize=8)
        panel.invert_yaxis()
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
