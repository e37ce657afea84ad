"""What `profile` returns, and how that is shown."""

import dataclasses
import html
import os

from jprim.reports.explanation import Row, aligned

_COLUMNS = ("op", "shapes", "count", "ms", "share", "runs as", "source")
_MOST_ROWS = 20
_BAR = '<div style="width:{:.1f}em;height:0.8em;background:#1b6ca8"></div>'


@dataclasses.dataclass(frozen=True)
class TimedRow(Row):
    """The uses of one op from one line. Ops that run as one are one row, such as "linear + gelu".

    Attributes:
        seconds: The time of all `count` runs in one call.
        source: The file and line, as "model.py:12". The user's own is preferred to a library's.
    """

    seconds: float = 0
    source: str = "unknown"


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """What `profile` measured. It prints as a table, which has bars in a notebook.

    Attributes:
        rows: The slowest first.
        seconds: The median time of a call.
    """

    rows: list[TimedRow]
    seconds: float

    @property
    def outside(self) -> float:
        """The share of the time that is in no row: other equations, copies and the dispatch."""
        return max(1 - sum(row.seconds for row in self.rows) / self.seconds, 0)

    def table(self) -> str:
        """Every row."""
        return aligned(_COLUMNS, [cells for _, cells in self._lines(len(self.rows))])

    def __repr__(self) -> str:
        return aligned(_COLUMNS, [cells for _, cells in self._lines(_MOST_ROWS)])

    def _repr_html_(self) -> str:
        def line(share: float, cells: tuple[str, ...]) -> str:
            texts = [*map(html.escape, cells), _BAR.format(12 * share)]
            return "<tr>" + "".join(f"<td>{text}</td>" for text in texts) + "</tr>"

        head = "".join(f"<th>{name}</th>" for name in (*_COLUMNS, ""))
        body = "".join(line(*x) for x in self._lines(len(self.rows)))
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"

    def _lines(self, most: int) -> list[tuple[float, tuple[str, ...]]]:
        """The share and the cells of each."""

        def line(
            name: str, seconds: float, row: TimedRow | None = None
        ) -> tuple[float, tuple[str, ...]]:
            share = seconds / self.seconds
            times = f"{1000 * seconds:.3f}", f"{share:.0%}"
            if row is None:
                return share, (name, "", "", *times, "", "")
            shapes = " ".join("x".join(map(str, shape)) or "()" for shape in row.shapes[:3])
            source = os.path.basename(row.source)
            return share, (name, shapes, str(row.count), *times, row.implementation, source)

        lines = [line(row.op, row.seconds, row) for row in self.rows[:most]]
        if rest := self.rows[most:]:
            lines.append(line(f"{len(rest)} more: see .table()", sum(x.seconds for x in rest)))
        return [
            *lines,
            line("outside ops", self.outside * self.seconds),
            line("total", self.seconds),
        ]
