"""The programs that are compared with plain JAX, and their ratios."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.h100 import models, ops
from benchmarks.h100.plan import Plan, plan

DTYPES = ("float32", "bfloat16")
WAYS = ("recompose", "recompose outside grad", "interceptor", "ops")
# Temporaries below this share of the traffic are noise, such as a few numbers for each row.
_NEGLIGIBLE = 0.01


class Row(NamedTuple):
    subject: str
    dtype: str
    backward: bool
    way: str = "op"
    split: str | None = None

    def __str__(self) -> str:
        direction = "training" if self.backward else "forward"
        return ", ".join(filter(None, (self.subject, self.way, self.split, self.dtype, direction)))


class Ratios(NamedTuple):
    """Ours over plain JAX's."""

    traffic: float
    temporaries: float
    sent: float


def rows() -> Iterator[Row]:
    for dtype, backward in itertools.product(DTYPES, (False, True)):
        yield from (Row(name, dtype, backward) for name in ops.PAIRS)
        for name, way in itertools.product(models.WORKLOADS, WAYS):
            if backward or way != "recompose outside grad":
                yield Row(name, dtype, backward, way)
    for dtype in DTYPES:
        yield from (Row("decoding", dtype, False, way) for way in ("recompose", "interceptor"))
        for name in ("GPT", "ResNet", "MLP"):
            yield Row(name, dtype, True, "recompose", "data parallel")
        for name in ("GPT", "MLP"):
            yield Row(name, dtype, True, "recompose", "tensor parallel")


_plans: dict[Row, Plan] = {}


def baseline(row: Row) -> Row:
    """The ways into one Flax model share one."""
    return row._replace(way="plain ops" if row.way == "ops" else "plain")


def plans(row: Row) -> tuple[Plan, Plan]:
    """Ours and plain JAX's."""
    if row not in _plans:
        for key, program in zip((row, baseline(row)), programs(row), strict=True):
            if key not in _plans:
                _plans[key] = plan(*program)
    return _plans[row], _plans[baseline(row)]


def programs(row: Row) -> list[tuple[Any, ...]]:
    """Ours and plain JAX's, each as a function followed by the shapes of its arguments."""
    if row.way == "op":
        return ops.PAIRS[row.subject].programs(row.dtype, row.backward)
    if row.subject == "decoding":
        return models.decoding(row.way, row.dtype)
    return models.Training(row.subject, row.way, row.split).programs(row.dtype, row.backward)


def ratios(row: Row) -> Ratios:
    ours, plain = plans(row)
    least = _NEGLIGIBLE * plain.traffic
    temporaries = max(ours.temporaries, least) / max(plain.temporaries, least)
    return Ratios(ours.traffic / plain.traffic, temporaries, max(ours.sent, 1) / max(plain.sent, 1))
