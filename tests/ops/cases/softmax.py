import numpy as np

import jprim
from tests.ops.cases.records import Bools, Case, Floats, Rejected, Sample


def log_softmax(x, axis=-1, where=True):
    axis = axis if x.ndim else None
    x = np.where(where, x, -np.inf)
    x = x - np.max(x, axis, keepdims=True, initial=-np.inf)
    return np.where(where, x - np.log(np.sum(np.exp(x), axis, keepdims=True)), -np.inf)


def softmax(x, axis=-1, where=True):
    return np.exp(log_softmax(x, axis, where))


SAMPLES = [
    Sample(Floats("b", "m", "n")),
    Sample(Floats("b", "m", "n"), where=Bools("b", 1, "n")),
    Sample(Floats("b", "m", "n"), (1, 2), Bools("m", 1)),
    Sample(Floats("b", "n"), None),
    Sample(Floats(3, 4, 2), 1),
    Sample(Floats(3, 4, 2), (0, 2)).no_kernel(),
    Sample(Floats()),
    Sample(Floats(0, 3)),
    Sample(Floats(3, 0)),
]
REJECTED = [
    Rejected(Sample(Floats(2, 3), 2), ValueError, "axis is 2"),
    Rejected(Sample(Floats(2, 3), "last"), ValueError, "axis is 'last'"),
    Rejected(Sample(Floats(2, 3), where=Bools(4, 2, 3)), ValueError, "where has shape"),
    Rejected(Sample(Floats(2, 3), where=Floats(3)), TypeError, "where has dtype float32"),
]

CASES = [
    Case(jprim.softmax, softmax, SAMPLES, REJECTED, kernel=True),
    Case(jprim.log_softmax, log_softmax, SAMPLES, REJECTED, kernel=True),
]
