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
MISSES = {
    "GPT, interceptor, bfloat16, training": {"traffic": 1.11},
    "GPT, recompose outside grad, bfloat16, training": {"traffic": 1.06},
    "GPT, recompose, bfloat16, training": {"traffic": 1.06},
    "GPT, recompose, float32, training": {"temporaries": 1.06},
    "ResNet, recompose, bfloat16, training": {"temporaries": 1.15},
    "ResNet, recompose, data parallel, bfloat16, training": {"extra rounds": 1},
    "U-Net, recompose, bfloat16, training": {"temporaries": 1.15},
    "embedding, op, bfloat16, training": {"traffic": 1.68, "temporaries": 22.32},
}


def is_quick(row):
    is_main_way = row.way in ("op", "recompose")
    return is_main_way and row.dtype == "bfloat16" and (row.backward or row.subject == "decoding")


def each(rows):
    marks = lambda row: () if is_quick(row) else pytest.mark.thorough
    return [pytest.param(row, id=str(row), marks=marks(row)) for row in rows]


@pytest.mark.parametrize("row", each(rows()))
def test_cost(row):
    ours, plain = plans(row)
    figures = ratios(row)._asdict() | {"extra rounds": ours.rounds - plain.rounds}
    names = ["sent"] if row.split else ["traffic", "temporaries"]
    limits = dict.fromkeys(names, LIMITS[row.way]) | {"extra rounds": 0} | MISSES.get(str(row), {})
    assert not {name: figures[name] for name, limit in limits.items() if figures[name] > limit}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["traffic", "temporaries"])
def test_recompose_costs_no_more_on_average(name):
    recomposed = [row for row in rows() if row.way.startswith("recompose") and not row.split]
    assert statistics.geometric_mean(getattr(ratios(row), name) for row in recomposed) <= 1
