"""What `explain` returns, and how that is shown."""

import collections
import dataclasses
import html
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

import jax

from jprim.passes.raising.misses import Miss
from jprim.reports.loops import Loop
from jprim.serving.narrowing import StoredMatrix

PLAIN_JAX = "it is plain JAX"

Implementation: TypeAlias = Literal["native", "fused", "form", "decomposition", "as written"]
_KERNELS = ("native", "fused")

_WIDTH, _MOST_NOTES = 100, 8
_SUMMARY = ("op", "count", "dtypes", "flops", "bytes", "runs as")
_ROWS = ("op", "shapes", "count", "flops", "bytes", "implementation", "reason")
_RIGHT_ALIGNED = ("count", "flops", "bytes", "ms", "share")


@dataclasses.dataclass(frozen=True)
class Row:
    """The uses of one op that have the same operand shapes and run the same way.

    Attributes:
        op: The bare name, or that of a product in plain JAX: "dot_general", "conv_general_dilated".
        shapes: The shape of each array that the op takes.
        count: How often it runs, with the lengths of enclosing scans multiplied in.
        implementation: What runs: its kernel ("native"), a kernel that it shares with its
            neighbours ("fused"), cheaper `lax` ("form"), its body ("decomposition"), or the user's
            own equations ("as written").
        reason: Why it runs that way.
        flops: An estimate of the arithmetic in all `count` runs.
        bytes: The size of the operands and outputs of all `count` runs.
        product_flops: The part of `flops` that is in matrix products and convolutions.
        within: The op whose decomposition holds this one, if any. That op's row has the cost.
        dtypes: Those of the floats that it takes, or of all its arrays if it takes none.
    """

    op: str
    shapes: tuple[tuple[int, ...], ...]
    count: int
    implementation: Implementation
    reason: str
    flops: int
    bytes: int
    product_flops: int
    within: str | None = None
    dtypes: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. It prints as a summary by op, and shows as HTML in a notebook.

    Attributes:
        rows: Each op with each of its shapes. `table()` gives them as text.
        missed: What `recompose` nearly raised, and why it did not.
        weights: How a frozen function stores each matrix.
        loops: Each `scan` and `while_loop`: whether it is one kernel, and what prevents that.
    """

    rows: list[Row]
    missed: list[Miss] = dataclasses.field(default_factory=list)
    weights: list[StoredMatrix] = dataclasses.field(default_factory=list)
    loops: list[Loop] = dataclasses.field(default_factory=list)

    @property
    def flops(self) -> int:
        return sum(row.flops for row in self.rows)

    @property
    def product_flops(self) -> int:
        return sum(row.product_flops for row in self.rows)

    @property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    def table(self) -> str:
        """Every row, with its shapes and its reason."""
        return aligned(_ROWS, map(_cells, self.rows))

    def __repr__(self) -> str:
        parts = [aligned(_SUMMARY, self._summary()) if self.rows else "no jprim ops"]
        for title, notes in self._notes().items():
            lines = (
                textwrap.fill(x, _WIDTH, initial_indent="  ", subsequent_indent="    ")
                for x in notes
            )
            parts.append("\n".join([title, *lines]))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        parts = [_html_table(_SUMMARY, self._summary())]
        for title, notes in self._notes().items():
            items = "".join(f"<li>{html.escape(note)}</li>" for note in notes)
            parts.append(f"<p>{title}</p><ul>{items}</ul>")
        rows = _html_table(_ROWS, map(_cells, self.rows))
        return "".join([*parts, f"<details><summary>All rows</summary>{rows}</details>"])

    def _summary(self) -> list[tuple[str, ...]]:
        outer = [row for row in self.rows if row.within is None]
        lines = [
            _summed(op, rows, _runs_as(rows))
            for op, rows in _grouped(outer, lambda row: row.op).items()
        ]
        shares = (_share_on_kernels(outer, name) for name in ("flops", "bytes"))
        total = _summed("total", outer, "kernels: {} of flops, {} of bytes".format(*shares))
        return [*lines, (*total[:2], "", *total[3:])]

    def _notes(self) -> dict[str, list[str]]:
        refused = (
            row for row in self.rows if row.within is None and row.implementation not in _KERNELS
        )
        by_reason = _grouped(
            (row for row in refused if row.reason != PLAIN_JAX), lambda row: row.reason
        )
        reasons = [
            f"{', '.join(dict.fromkeys(row.op for row in rows))}: {reason}"
            for reason, rows in by_reason.items()
        ]
        missed = [
            f"{miss.op}: {miss.reason} ({miss.source}{f', {count} times' * (count > 1)})"
            for miss, count in collections.Counter(self.missed).most_common()
        ]
        stored = collections.defaultdict(list)
        for matrix in self.weights:
            stored[f"{matrix.stored}, and {matrix.reason}"].append(matrix.name)
        weights = [
            f"{x[0]}{f' and {len(x) - 1} more' * (len(x) > 1)}: {how}" for how, x in stored.items()
        ]
        notes = {
            "Weights:": _first(weights, ".weights"),
            "Loops:": _first(list(dict.fromkeys(map(str, self.loops))), ".loops"),
            "Not on a kernel:": _first(reasons, ".table()"),
            "Missed by recompose:": _first(missed, ".missed"),
        }
        return {title: lines for title, lines in notes.items() if lines}


def _grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _first(notes: list[str], rest: str) -> list[str]:
    left = len(notes) - _MOST_NOTES
    return notes[:_MOST_NOTES] + [f"and {left} more: see {rest}"] * (left > 0)


def _summed(name: str, rows: list[Row], runs_as: str) -> tuple[str, ...]:
    names = dict.fromkeys(dtype for row in rows for dtype in row.dtypes)
    dtypes = ",".join(name.replace("bfloat", "bf").replace("float", "f") for name in names)
    count, flops, size = (sum(getattr(row, x) for row in rows) for x in ("count", "flops", "bytes"))
    return name, str(count), dtypes, _abbreviated(flops), _abbreviated(size), runs_as


def _runs_as(rows: list[Row]) -> str:
    kinds = {_implementation(row) for row in rows}
    return (
        kinds.pop()
        if len(kinds) == 1
        else f"kernels for {_share_on_kernels(rows, 'bytes')} of bytes"
    )


def _implementation(row: Row) -> str:
    return "plain JAX" if row.reason == PLAIN_JAX else row.implementation


def _share_on_kernels(rows: list[Row], amount: str) -> str:
    total = sum(getattr(row, amount) for row in rows)
    native = sum(getattr(row, amount) for row in rows if row.implementation in _KERNELS)
    return "?" if jax.export.is_symbolic_dim(total) else f"{native / (total or 1):.0%}"


def _cells(row: Row) -> tuple[str, ...]:
    shapes = " ".join("x".join(map(str, shape)) or "()" for shape in row.shapes)
    amounts = ("", "") if row.within else (_abbreviated(row.flops), _abbreviated(row.bytes))
    name = f"{row.within} > {row.op}" if row.within else row.op
    reason = "" if row.reason == PLAIN_JAX else row.reason
    return (name, shapes, str(row.count), *amounts, _implementation(row), reason)


def _abbreviated(amount: Any) -> str:
    if not jax.export.is_symbolic_dim(amount):
        for unit, letter in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
            if amount >= unit:
                return f"{amount / unit:.1f}{letter}"
    return str(amount)


def aligned(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    table = [columns, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    pads = [str.rjust if name in _RIGHT_ALIGNED else str.ljust for name in columns]
    lines = ([pad(x, n) for pad, x, n in zip(pads, line, widths, strict=True)] for line in table)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _html_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", cells) for cells in rows)
    return f"<table><thead>{line('th', columns)}</thead><tbody>{body}</tbody></table>"
