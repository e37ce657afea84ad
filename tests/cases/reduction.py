import numpy as np

import jprim
from tests.cases.records import Bools, Case, Floats, Ints, Rejected, Sample


def mean(x, axis=None, *, keepdims=False, where=True):
    axis = tuple(axis) if isinstance(axis, list) else axis
    where = np.broadcast_to(where, x.shape)
    return np.sum(x, axis, keepdims=keepdims, where=where) / np.sum(where, axis, keepdims=keepdims)


CASES = [
    Case(
        jprim.mean,
        mean,
        [
            Sample(Floats("b", "m", "n"), -1),
            Sample(Floats("b", "m", "n")),
            Sample(Floats("b", "m", "n"), [0, 2], keepdims=True),
            Sample(Floats("b", "n"), ()),
            Sample(Floats("b", 16), 1, where=Bools(16)),
            Sample(Floats()),
            Sample(Floats(0, 3), 0),
        ],
        [
            Rejected(Sample(Floats(2, 3), 2), ValueError, "axis is 2, but must be from -2 to 1"),
            Rejected(Sample(Floats(2, 3), (1, -1)), ValueError, "repeats an axis"),
            Rejected(Sample(Floats(2, 3), dtype="text"), TypeError, "dtype is 'text'"),
            Rejected(Sample(Floats(2, 3), keepdims="no"), ValueError, "keepdims is 'no'"),
            Rejected(Sample(Floats(2, 3), where=Bools(2)), ValueError, r"where has shape \(2,\)"),
            Rejected(Sample(Floats(3), where=Ints(3, below=2)), TypeError, "where has dtype int32"),
        ],
        linear_in=(0,),
    )
]
