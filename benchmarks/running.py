"""Runs one suite in this process."""

import argparse
import gc
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable

from benchmarks import results, tables
from benchmarks.suites import GROUPS, SUITES, Row


def run_suite(name: str, options: argparse.Namespace) -> None:
    """Prints and stores each row. One that fails is stored as such, and the others still run."""
    if name not in GROUPS["accelerator"]:
        os.environ["JAX_PLATFORMS"] = "cpu"
    # Late, since they import JAX, which reads that variable.
    from benchmarks import machine, timing

    timing.keep_compiled_programs()
    suite = SUITES[name]
    rows = pkgutil.resolve_name(f"benchmarks.{suite.source}")(options)
    if machine.is_cpu() and os.environ.get("JAX_PLATFORMS") != "cpu":
        sys.exit(f"JAX found no GPU or TPU. To run {name} on the CPU, set JAX_PLATFORMS=cpu")
    pattern = suite.rows if options.rows is None else options.rows
    setting, commit = machine.setting(suite.peers), machine.commit()
    print(f"## {name}\n\n{tables.describe(setting)}\n", flush=True)

    # A run of some rows adds to those of the same machine and versions.
    earlier = options.rows and results.load(options.output, name)
    stored = earlier["rows"] if earlier and earlier["setting"] == setting else {}
    measured = []
    for title, measure in rows:
        if re.search(pattern, title):
            stored[title] = _attempt(measure) | {"commit": commit}
            measured.append(stored[title])
            results.save(options.output, name, setting, stored)
            print(f"{title}: {tables.line(stored[title])}", flush=True)
            gc.collect()
    if not measured:
        sys.exit(f"--rows {pattern!r} matches no row of {name}")
    sys.exit(any("failed" in row for row in measured))


def _attempt(measure: Callable[[], Row]) -> Row:
    try:
        return measure()
    except Exception as error:
        traceback.print_exc()
        return {"failed": " ".join(f"{type(error).__name__}: {error}".split())[:200]}
