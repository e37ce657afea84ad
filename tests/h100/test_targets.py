"""What jprim may cost on an H100, over plain JAX. The compiler gives the same figures each run."""

import pytest

from benchmarks.h100.comparison import plans, ratios, rows

LIMITS = {
    "op": 1.25,
    "recompose": 1.01,
    "recompose outside grad": 1.01,
    "interceptor": 1.1,
    "ops": 1.1,
}
# The ops that miss their limit when they are called by name, and the figures that they are held to.
MISSES = {
    "GPT, interceptor, bfloat16, training": {"traffic": 1.12},
    "GPT, ops, bfloat16, forward": {"traffic": 1.27, "temporaries": 1.47},
    "GPT, ops, bfloat16, training": {"traffic": 1.13},
    "ResNet, interceptor, bfloat16, training": {"temporaries": 1.2},
    "ResNet, ops, bfloat16, training": {"temporaries": 1.17},
    "U-Net, ops, bfloat16, training": {"temporaries": 1.19},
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
    names = "traffic", "temporaries", "sent"
    limits = dict.fromkeys(names, LIMITS[row.way]) | {"extra rounds": 0} | MISSES.get(str(row), {})
    assert not {name: figures[name] for name, limit in limits.items() if figures[name] > limit}
