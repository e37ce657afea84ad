"""From what size each kernel beats XLA: a table for each instruction set, made by the benchmark."""

import functools
import importlib.resources
import tomllib
from typing import Any

from jprim.kernels.cpu import library
from jprim.lowering import target as targets
from jprim.lowering.target import Target

# For an instruction set without a table.
_STAND_IN = "avx2"
_FOLDER = importlib.resources.files(__name__)


def reached(target: Target, kernel: str, **amounts: Any) -> str | None:
    """A `wins` predicate's answer: None if each amount is at least the table's."""
    table = _table(target.timed_on or target.instruction_set)[kernel]
    for name, amount in amounts.items():
        if table[name] == float("inf"):
            return "XLA was as fast at every size"
        if amount < table[name]:
            return f"below {table[name]} {name.replace('_', ' ')}, XLA is as fast"
    return None


@functools.cache
def _table(instruction_set: str) -> dict[str, dict[str, float]]:
    return tomllib.loads((_FOLDER / f"{instruction_set}.toml").read_text("utf-8"))


@functools.cache
def _this_processor() -> Target:
    name = library.instruction_set()
    return Target("cpu", name, None if (_FOLDER / f"{name}.toml").is_file() else _STAND_IN)


targets.DESCRIBERS["cpu"] = _this_processor
