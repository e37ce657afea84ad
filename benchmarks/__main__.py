"""Runs benchmark suites. Each row is printed and stored as soon as it is measured."""

import argparse
import math
import multiprocessing
import re
import sys
import time
from pathlib import Path

from benchmarks import pages, results, running, tables
from benchmarks.suites import GROUPS, SUITES

ACCELERATOR_MINUTES = 8


def parse() -> argparse.Namespace:
    listed = {name: suite.summary for name, suite in SUITES.items()}
    listed |= {name: " ".join(suites) for name, suites in GROUPS.items()}
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:18} {text}" for name, text in listed.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", default=["cpu", "untimed"], help="default: cpu untimed")
    add("--rows", metavar="REGEX", help="the rows to run (default: those that are published)")
    add("--rounds", type=int, default=5, help="least turns for each contestant (default: 5)")
    add("--minutes", type=float, help=f"time limit (default: {ACCELERATOR_MINUTES} on accelerator)")
    add("--output", type=Path, default=Path("build/results"), help="default: build/results")
    add("--baseline", type=Path, help="for `regression`: another checkout, with its kernels built")
    add("--draw", action="store_true", help="only redraw the docs from benchmarks/results")
    options = parser.parse_args()

    if unknown := [name for name in options.suites if name not in listed]:
        parser.error(f"there is no suite {unknown[0]!r}: choose from {', '.join(listed)}")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}, but must be at least 1")
    if options.minutes is None:
        options.minutes = ACCELERATOR_MINUTES if "accelerator" in options.suites else math.inf
    if not options.minutes > 0:
        parser.error(f"--minutes is {options.minutes}, but must be above 0")
    has_baseline = options.baseline and (options.baseline / "jprim").is_dir()
    if "regression" in options.suites and not has_baseline:
        parser.error("regression needs --baseline, a folder that holds another jprim/")
    try:
        re.compile(options.rows or "")
    except re.error as error:
        parser.error(f"--rows {options.rows!r} is no regular expression: {error}")
    options.suites = [suite for name in options.suites for suite in GROUPS.get(name, [name])]
    return options


def run(options: argparse.Namespace) -> bool:
    """Gives each suite a process, so that none inherits threads or a heap. Says if all passed."""
    deadline, has_passed = time.monotonic() + 60 * options.minutes, True
    for name in options.suites:
        start = time.monotonic()
        process = multiprocessing.get_context("spawn").Process(
            target=running.run_suite, args=(name, options)
        )
        process.start()
        process.join(None if math.isinf(deadline) else deadline - start)
        if process.is_alive():
            process.kill()
            process.join()
            print(f"\nStopped after {options.minutes:g} minutes. The rows are in {options.output}.")
            break
        if process.exitcode == 0 and (stored := results.load(options.output, name)):
            print(f"\n{tables.table(name, stored['rows'])}")
        outcome = f"failed with status {process.exitcode} after" if process.exitcode else "took"
        print(f"\n{name} {outcome} {time.monotonic() - start:.0f} s\n", flush=True)
        has_passed &= process.exitcode == 0
    return has_passed


if __name__ == "__main__":
    options = parse()
    if options.draw:
        pages.draw()
    else:
        sys.exit(not run(options))
