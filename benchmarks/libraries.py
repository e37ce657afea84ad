"""Unedited models of other libraries under `recompose`, against the same in plain JAX."""

import argparse
import functools

import jprim
from benchmarks import checks, timing
from benchmarks.suites import Row, Rows
from models import libraries
from models.libraries.model import Model


def compared(name: str, model: Model, training: bool) -> dict[str, timing.CompiledCall]:
    """Both programs, once their results and gradients have been found to agree."""
    fn, arguments = model.program(training)
    ours, plain = (timing.compiled_call(each, *arguments) for each in (jprim.recompose(fn), fn))
    found, wanted = ours(), plain()
    if training:
        tolerance = checks.SMOOTH if model.is_smooth else checks.PAST_RELUS
        checks.check_gradients(name, found[1], wanted[1], tolerance)
        found, wanted = found[0], wanted[0]
    checks.check_agreement(name, found, wanted)
    return {"jprim": ours, "plain JAX": plain}


def rows(options: argparse.Namespace) -> Rows:
    load = functools.lru_cache(1)(libraries.load)

    def measure(name: str, training: bool) -> Row:
        calls = compared(name, load(name), training)
        return {"seconds": timing.race(calls, options.rounds), "megabytes": timing.megabytes(calls)}

    for name in libraries.MODELS:
        yield f"{name}, training", functools.partial(measure, name, True)
        yield f"{name}, inference", functools.partial(measure, name, False)
