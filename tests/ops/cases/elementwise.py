import numpy as np

import jprim
from tests.ops.cases.records import Bools, Case, Floats, Ints, Rejected, Sample


def power(op, exponent, between=None):
    samples = [Sample(Floats(*shape, between=between)) for shape in [("b", "n"), (), (0, 3)]]
    rejected = [Rejected(Sample("4"), TypeError, "x holds '4'")]
    return Case(op, lambda x: x**exponent, samples, rejected)


def clip(x, min=None, max=None):
    return np.minimum(
        np.maximum(x, -np.inf if min is None else min), np.inf if max is None else max
    )


CASES = [
    power(jprim.square, 2),
    power(jprim.reciprocal, -1, between=(0.5, 4)),
    Case(
        jprim.clip,
        clip,
        [
            Sample(Floats("b", "n"), Floats("n", between=(-2, 0)), Floats(between=(0.5, 2))),
            Sample(Floats("b", "n"), -1, 0.5),
            Sample(Floats("n"), max=Floats("m", 1)),
            Sample(Floats("n"), 1.0, -1.0),
            Sample(Floats()),
            Sample(Floats(0, 3), Floats(3)),
        ],
        [
            Rejected(Sample(Floats(2, 3), Floats(2)), ValueError, r"min has shape \(2,\)"),
            Rejected(Sample(Floats(3), max=1j), TypeError, "max has dtype complex64"),
            Rejected(Sample(Floats(3), (0, 1)), TypeError, "min is a tuple"),
            Rejected(Sample(None, 0, 1), TypeError, "x is None"),
        ],
    ),
    Case(
        jprim.heaviside,
        np.heaviside,
        [
            Sample(Floats("b", "n"), Floats("n")),
            Sample(0, Floats("n")),
            Sample(Floats(), 0.5),
            Sample(Floats(0, 3), Floats(3)),
        ],
        [
            Rejected(Sample(Floats(2, 3), Floats(2)), ValueError, r"y has shape \(2,\)"),
            Rejected(Sample(1j, 0.5), TypeError, "x has dtype complex64"),
            Rejected(Sample(Floats(3), None), TypeError, "y is None"),
        ],
    ),
    Case(
        jprim.masked_fill,
        lambda x, mask, value: np.where(mask, value, x),
        [
            Sample(Floats("b", "n"), Bools("n"), Floats()),
            Sample(Floats("b", "n"), Bools("b", "n"), -np.inf),
            Sample(Floats("n"), Bools("m", "n"), Floats("m", 1)),
            Sample(Floats(), Bools(), 2),
            Sample(Floats(0, 3), Bools(3), Floats()),
        ],
        [
            Rejected(Sample(Floats(2, 3), Bools(2), 0), ValueError, r"mask has shape \(2,\)"),
            Rejected(Sample(Floats(3), Floats(3), 0), TypeError, "mask has dtype float32"),
            Rejected(Sample(Floats(3), Bools(3), 1j), TypeError, "value has dtype complex64"),
            Rejected(Sample(Floats(3), Bools(3), None), TypeError, "value is None"),
            Rejected(Sample(Ints(3, below=5), Bools(3), -np.inf), ValueError, "value holds -inf"),
        ],
        linear_in=(0, 2),
    ),
    Case(
        jprim.lerp,
        lambda x, y, weight: x + weight * (y - x),
        [
            Sample(Floats("b", "n"), Floats("n"), Floats("b", 1, between=(-1, 2))),
            Sample(Floats("b", "n"), Floats("b", "n"), 0.25),
            Sample(Floats(), Floats(), Floats("n")),
            Sample(Floats(0, 3), Floats(3), 1),
        ],
        [
            Rejected(Sample(Floats(3), Floats(3), Floats(2)), ValueError, "weight has shape"),
            Rejected(Sample(Floats(3), Floats(3), None), TypeError, "weight is None"),
            Rejected(Sample(Floats(3), 1j, 0.5), TypeError, "y has dtype complex64"),
        ],
        linear_in=(0, 1),
    ),
]
