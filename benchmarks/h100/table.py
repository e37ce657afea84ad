"""What jprim costs on an H100, over plain JAX: compiled, not run."""

import argparse
import functools

from benchmarks.h100 import comparison
from benchmarks.suites import Row, Rows


def _measure(row: comparison.Row) -> Row:
    (ours, plain), ratios = comparison.plans(row), comparison.ratios(row)
    figures = {
        "launches": f"{ours.launches} / {plain.launches}",
        "traffic": f"{ratios.traffic:.2f}",
        "temporaries": f"{ratios.temporaries:.2f}",
    }
    if row.split:
        figures["collectives"] = f"{ours.rounds} / {plain.rounds}"
        figures["their bytes"] = f"{ratios.sent:.2f}"
    return figures


def rows(options: argparse.Namespace) -> Rows:
    return ((str(row), functools.partial(_measure, row)) for row in comparison.rows())
