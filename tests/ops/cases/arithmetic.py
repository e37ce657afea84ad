import numpy as np

import jprim
from tests.ops.cases.records import Bools, Case, Floats, Rejected, Sample


def broadcasting(ufunc):
    def reference(x, y, *, axis=None):
        if axis not in (None, -1):
            rank = max(np.ndim(x), np.ndim(y))
            place = lambda a: a.reshape(((1,) * axis + a.shape + (1,) * rank)[:rank])
            x, y = (place(x), y) if x.ndim < y.ndim else (x, place(y))
        return ufunc(x, y)

    return reference


def binary(op, ufunc, *, linear_in, between=None, kernel=False, rejected=()):
    def pair(x_shape, y_shape, **options):
        return Sample(Floats(*x_shape), Floats(*y_shape, between=between), **options)

    samples = [
        pair(("b", "m", "n"), ("n",)),
        pair(("b", "n"), ("b", "n")),
        pair(("b", "m", "n"), ("m",), axis=1),
        pair(("b", "m"), ("b", "m", "n"), axis=0),
        pair(("b", "m", "n"), ("m", "n", 1), axis=1),
        pair(("b", "n"), ("n",), axis=-1),
        pair((), ("n",)),
        pair((), ()),
        pair((0, 5), (1, 5)),
        pair((2, 1, 3), (4, 1)).no_kernel(),
    ]
    wrong = [
        Rejected(pair((2, 3), (4,)), ValueError, r"x has shape \(2, 3\) and y has shape \(4,\)"),
        Rejected(pair((2, 3), (3,), axis=0), ValueError, "placed at axis 0"),
        Rejected(pair((2, 3), (3,), axis=-2), ValueError, "axis is -2"),
        Rejected(pair((2, 3), (3,), axis=2), ValueError, "does not fit"),
        Rejected(pair((2, 3), (3,), axis=1.0), ValueError, "axis is 1.0"),
        Rejected(Sample(Floats(2), None), TypeError, "y is None"),
        Rejected(Sample([1.0, 2.0], Floats(2)), TypeError, "x is a list"),
        *rejected,
    ]
    return Case(op, broadcasting(ufunc), samples, wrong, linear_in, kernel)


def root(op, reference):
    samples = [Sample(Floats(*shape, between=(0.2, 9))) for shape in [("b", "n"), (), (0, 3)]]
    return Case(op, reference, samples, [Rejected(Sample("4"), TypeError, "x holds '4'")])


CASES = [
    binary(jprim.add, np.add, linear_in=(0, 1), kernel=True),
    binary(
        jprim.subtract,
        np.subtract,
        linear_in=(0, 1),
        rejected=[Rejected(Sample(Bools(2), Bools(2)), TypeError, "dtype bool")],
    ),
    binary(jprim.multiply, np.multiply, linear_in=(1,)),
    binary(jprim.divide, np.divide, linear_in=(0,), between=(0.5, 3)),
    Case(
        jprim.add_n,
        lambda xs: np.sum(xs, axis=0) if isinstance(xs, (list, tuple)) else xs,
        [
            Sample([Floats("b", "n"), Floats("b", "n"), Floats("b", "n")]),
            Sample((Floats(), Floats())),
            Sample(Floats("n")),
            Sample([Floats(0, 2), Floats(0, 2)]),
        ],
        [
            Rejected(Sample([]), ValueError, "xs is empty"),
            Rejected(
                Sample([Floats(0, 2), Floats(3, 2)]), ValueError, r"xs\[1\] has shape \(3, 2\)"
            ),
            Rejected(Sample([Floats(3, 2), Floats(2)]), ValueError, "does not broadcast"),
            Rejected(Sample([Floats(2), None]), TypeError, r"xs\[1\] is None"),
        ],
        linear_in=(0, 1, 2),
    ),
    root(jprim.sqrt, np.sqrt),
    root(jprim.rsqrt, lambda x: x**-0.5),
]
