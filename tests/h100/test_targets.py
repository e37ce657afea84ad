"""What jprim may cost on an H100, over plain JAX. The compiler gives the same figures each run."""

import statistics

import pytest

from benchmarks.h100.comparison import plans, ratios, rows

LIMITS = {
    "op": 1.25,
    "recompose": 1.05,
    "recompose outside grad": 1.05,
    "interceptor": 1.1,
    "ops": 1.1,
}
# The rows that miss their limit, and the figures that they are held to.
MISSES = {}


def is_quick(row):
    return (
        row.dtype == "bfloat16"
        and (row.way == "recompose" if row.way != "op" else row.backward)
        and (row.backward or row.subject == "decoding")
    )


def each(rows):
    marks = lambda row: () if is_quick(row) else pytest.mark.thorough
    return [pytest.param(row, id=str(row), marks=marks(row)) for row in rows]


@pytest.mark.parametrize("row", each(rows()))
def test_cost(row):
    limits = dict.fromkeys(["sent"] if row.split else ["traffic", "temporaries"], LIMITS[row.way])
    for name, limit in (limits | MISSES.get(str(row), {})).items():
        assert getattr(ratios(row), name) <= limit, name
    ours, plain = plans(row)
    assert ours.rounds <= plain.rounds


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["traffic", "temporaries"])
def test_recompose_costs_no_more_on_average(name):
    recomposed = [row for row in rows() if row.way.startswith("recompose") and not row.split]
    assert statistics.geometric_mean(getattr(ratios(row), name) for row in recomposed) <= 1
