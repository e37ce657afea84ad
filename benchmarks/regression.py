"""The training and serving models in this checkout's jprim, against those in another's.

Each jprim has a process of its own, and the two take turns.
"""

import argparse
import functools
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import timing
from benchmarks.suites import Row, Rows

MODULES = {"training": "benchmarks.training.models", "serving": "benchmarks.serving"}
# A difference of a few percent shows only in a long race.
RACING = 6.0

_call: Any = None


def _start(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    import jprim

    sys.path.pop(0)
    if not Path(jprim.__file__).is_relative_to(checkout) or not jprim.load_kernels():
        raise RuntimeError(f"{checkout} has no jprim whose kernels are built")
    timing.keep_compiled_programs()


def _prepare(module: str, name: str) -> None:
    global _call
    _call = importlib.import_module(module).MODELS[name](False)["jprim"]
    _call()


def _turn() -> float:
    return timing.turn(_call)


def rows(options: argparse.Namespace) -> Rows:
    checkouts = {"jprim": Path(__file__).parents[1], "baseline": options.baseline}
    workers = {
        name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (x.resolve(),))
        for name, x in checkouts.items()
    }

    def measure(module: str, name: str) -> Row:
        for preparing in [worker.submit(_prepare, module, name) for worker in workers.values()]:
            preparing.result()
        turns = {who: lambda x=worker: x.submit(_turn).result() for who, worker in workers.items()}
        return {"seconds": timing.interleave(turns, options.rounds, RACING)}

    with workers["jprim"], workers["baseline"]:
        for kind, module in MODULES.items():
            for name in importlib.import_module(module).MODELS:
                yield f"{kind} {name}", functools.partial(measure, module, name)
