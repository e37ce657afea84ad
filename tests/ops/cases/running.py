import numpy as np

import jprim
from tests.ops.cases.records import Case, Floats, Rejected, Sample, Twin


def samples(**values):
    return [
        Sample(Floats("b", "n", **values), 1),
        Sample(Floats(3, 4, 2, **values), -2),
        Sample(Floats(2, 3, **values)),
        Sample(Floats(2, 0), 1).no_kernel(),
    ]


def twins(name):
    twin = Twin(name, lambda fn, x, axis=None: fn(x.flatten(), 0) if axis is None else fn(x, axis))
    return {"torch": twin, "paddle": twin}


REJECTED = [
    Rejected(Sample(Floats(2, 3), 2), ValueError, "axis is 2"),
    Rejected(Sample(Floats(3), dtype="text"), TypeError, "dtype is 'text'"),
]
KERNEL = {"kernel": True, "gradient_kernel": False, "float64_kernel": True, "min_size": 1}

CASES = [
    Case(jprim.cumsum, np.cumsum, samples(), REJECTED, (0,), **KERNEL, **twins("cumsum")),
    Case(
        jprim.cumprod,
        np.cumprod,
        samples(between=(-1.5, 1.5)),
        REJECTED,
        **KERNEL,
        **twins("cumprod"),
    ),
    Case(
        jprim.logcumsumexp,
        # The samples are small enough for float64 to hold their exponentials.
        lambda x, axis=None: np.log(np.cumsum(np.exp(x), axis)),
        samples(),
        REJECTED,
        **twins("logcumsumexp"),
    ),
]
