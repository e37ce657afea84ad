"""A suite's stored run: a JSON file with its `setting` and its `rows`."""

import json
from pathlib import Path
from typing import Any

from benchmarks.suites import Row

PUBLISHED = Path(__file__).parent / "results"


def load(folder: Path, suite: str) -> dict[str, Any] | None:
    path = folder / f"{suite}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else None


def save(folder: Path, suite: str, setting: dict[str, Any], rows: dict[str, Row]) -> None:
    """Writes a line for each row. A run that is killed meanwhile leaves the last file whole."""
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{suite}.partial"
    partial.write_text(f'{{"setting": {json.dumps(setting)},\n"rows": {{\n{lines}\n}}}}\n', "utf-8")
    partial.replace(folder / f"{suite}.json")
