"""Whole random programs under `recompose` and `freeze`, held to plain JAX.

In the sample each program goes one way. `make test-programs` takes 1000 through every way, and so
does JPRIM_RANDOM_PROGRAMS, with a count ("1000") or with seeds ("7," or "7,100:200").
"""

import os

import jax
import pytest

from models import random_programs
from tests.passes.judge import comparison

CHOSEN = os.environ.get("JPRIM_RANDOM_PROGRAMS")
# Between them these have nearly every kind of loop, layer, type and special value.
QUICK = (43, 45, 63, 92, 95, 109, 119, 129, 138, 197)
SLOW = (0, 4, 10, 14, 29, 88, 96, 111, 116, 135, 206)
SAMPLE = [*QUICK, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW)]


def seeds_in(text):
    if text.isdigit():
        return range(int(text))
    spans = [part.split(":") for part in text.split(",") if part]
    return [n for a, *b in spans for n in range(int(a), int(b[0]) if b else int(a) + 1)]


@pytest.mark.parametrize("seed", seeds_in(CHOSEN) if CHOSEN else SAMPLE)
def test_a_random_program(seed):
    program = random_programs.program(seed)
    ways = comparison.ways_of(program)
    if not CHOSEN:
        ways = [way for way in ways if way == program.way or (way == "checkify" and seed % 4 == 0)]
    elif seed % 10 == 0:
        # Thousands of compiled programs would exhaust the process's memory maps.
        jax.clear_caches()
    comparison.assert_like_plain_jax(program, ways)


def test_a_deeper_program_repeats_the_same_layers():
    shallow, deep = (random_programs.program(6, depth) for depth in (1, 10))
    with deep.types():
        few, many = (len(jax.make_jaxpr(p.fn)(*p.specs()).eqns) for p in (shallow, deep))
    assert deep.text.startswith(shallow.text) and 9 * few <= many <= 11 * few
