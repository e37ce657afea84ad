import math

import numpy as np

import jprim
from tests.ops.cases.records import Case, Floats, Rejected, Sample


def flatten(x, *, start_axis=0, stop_axis=-1):
    x = np.atleast_1d(x)
    start, stop = start_axis % x.ndim, stop_axis % x.ndim + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


def squeeze(x, axis=None):
    return np.squeeze(x, tuple(axis) if isinstance(axis, list) else axis)


def unsqueeze(x, axis):
    for place in np.atleast_1d(axis):
        x = np.expand_dims(x, int(place))
    return x


CASES = [
    Case(
        jprim.flatten,
        flatten,
        [
            Sample(Floats("b", "m", "k"), start_axis=1),
            Sample(Floats("b", "m", "k"), stop_axis=-2),
            Sample(Floats("m", "k")),
            Sample(Floats()),
            Sample(Floats(0, 2, 3), start_axis=1),
        ],
        [
            Rejected(Sample(Floats(2, 3), start_axis=2), ValueError, "start_axis is 2"),
            Rejected(Sample(Floats(2, 3), stop_axis=None), ValueError, "stop_axis is None"),
            Rejected(Sample(Floats(2, 3), start_axis=-1, stop_axis=0), ValueError, "comes before"),
            Rejected(Sample([1.0, 2.0]), TypeError, "x is a list"),
        ],
        linear_in=(0,),
    ),
    Case(
        jprim.squeeze,
        squeeze,
        [
            Sample(Floats("b", 1, "n", 1), 1),
            Sample(Floats(1, "n", 1), [-1, 0]),
            Sample(Floats(1, "m", 1, "k")),
            Sample(Floats(1, 2), ()),
            Sample(Floats()),
            Sample(Floats(0, 1)),
        ],
        [
            Rejected(Sample(Floats(2, 1), 0), ValueError, "only axes of size 1"),
            Rejected(Sample(Floats(2, 1), 2), ValueError, "axis is 2"),
            Rejected(Sample(Floats(2, 1), (1, -1)), ValueError, "repeats an axis"),
        ],
        linear_in=(0,),
    ),
    Case(
        jprim.unsqueeze,
        unsqueeze,
        [
            Sample(Floats("b", "n"), 1),
            Sample(Floats("m", "k"), [2, 0]),
            Sample(Floats("m"), (-1, -1)),
            Sample(Floats(), 0),
            Sample(Floats(0, 2), -2),
        ],
        [
            Rejected(Sample(Floats(2), 2), ValueError, "axis is 2, but must be from -2 to 1"),
            Rejected(Sample(Floats(2), (0, -4)), ValueError, "axis is -4"),
            Rejected(Sample(Floats(2), None), ValueError, "axis is None"),
        ],
        linear_in=(0,),
    ),
    Case(
        jprim.stack,
        np.stack,
        [
            Sample([Floats("b", "n"), Floats("b", "n")], 1),
            Sample((Floats(), Floats(), Floats())),
            Sample([Floats("m")], axis=-1),
            Sample(Floats(2, "m", "k"), -1),
            Sample([Floats(0, 2), Floats(0, 2)]),
        ],
        [
            Rejected(Sample([]), ValueError, "arrays is empty"),
            Rejected(Sample([Floats(0, 2), Floats(3, 2)]), ValueError, r"arrays\[1\] has shape"),
            Rejected(Sample([Floats(2), None]), TypeError, r"arrays\[1\] is None"),
            Rejected(Sample(Floats()), ValueError, r"arrays has shape \(\)"),
            Rejected(Sample([Floats(2)], 2), ValueError, "axis is 2"),
            Rejected(Sample([Floats(2)], dtype=str), TypeError, "dtype is <class 'str'>"),
        ],
        linear_in=(0, 1),
    ),
    Case(
        jprim.unstack,
        lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)),
        [
            Sample(Floats("b", 3, "k"), axis=1),
            Sample(Floats("m", "k"), axis=-1),
            Sample(Floats(2)),
            Sample(Floats(2, 0)),
            Sample(Floats(0, 2)),
        ],
        [
            Rejected(Sample(Floats()), ValueError, r"x has shape \(\)"),
            Rejected(Sample(Floats(2), axis=1), ValueError, "axis is 1"),
            Rejected(Sample(Floats(2), axis=[0]), ValueError, r"axis is \(0,\)"),
        ],
        linear_in=(0,),
    ),
]
