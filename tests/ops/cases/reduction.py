import numpy as np

import jprim
from tests.ops.cases.records import Bools, Case, Floats, Ints, Rejected, Sample


def mean(x, axis=None, *, keepdims=False, where=True):
    axis = tuple(axis) if isinstance(axis, list) else axis
    where = np.broadcast_to(where, x.shape)
    return np.sum(x, axis, keepdims=keepdims, where=where) / np.sum(where, axis, keepdims=keepdims)


def any_of(x, axis=None, *, keepdims=False, where=True):
    return np.any((x != 0) & where, axis, keepdims=keepdims)


def squared_l2_norm(x, axis=None, *, keepdims=False):
    return np.sum(x**2, axis, keepdims=keepdims)


def p_norm(x, p=2.0, axis=None, *, keepdims=False):
    if p == 0:
        return np.sum(x != 0, axis, float, keepdims=keepdims)
    if p == np.inf:
        return np.max(np.abs(x), axis, keepdims=keepdims, initial=0)
    if p == -np.inf:
        return np.min(np.abs(x), axis, keepdims=keepdims, initial=np.inf)
    return np.sum(np.abs(x) ** p, axis, keepdims=keepdims) ** (1 / p)


def boolean(dtype):
    return (np.bool_,)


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
    ),
    Case(
        jprim.any,
        any_of,
        [
            Sample(Ints("b", "m", "k", below=2), -1),
            Sample(Bools("b", "m", "k"), (0, 2), keepdims=True),
            Sample(Floats("b", "n"), (), where=Bools("n")),
            Sample(Floats()),
            Sample(Bools(0, 3), 0),
        ],
        [
            Rejected(Sample(Bools(2, 3), 2), ValueError, "axis is 2"),
            Rejected(Sample(Bools(2, 3), keepdims=None), ValueError, "keepdims is None"),
            Rejected(Sample(Bools(2, 3), where=Bools(2)), ValueError, r"where has shape \(2,\)"),
            Rejected(Sample(None), TypeError, "x is None"),
        ],
        result_dtypes=boolean,
        differentiable=False,
    ),
    Case(
        jprim.equal_all,
        lambda x, y: np.bool_(np.array_equal(x, y)),
        [
            Sample(Ints("b", "n", below=1), Ints("b", "n", below=1)),
            Sample(Ints("b", "n", below=1), Ints("b", "n", below=1, extra=1)),
            Sample(Floats("n"), Floats("n")),
            Sample(Ints(3, below=1), Ints(1, below=1)),
            Sample(Floats(0, 3), Floats(0, 3)),
        ],
        [Rejected(Sample(Floats(2), [1.0, 2.0]), TypeError, "y is a list")],
        result_dtypes=boolean,
        differentiable=False,
    ),
    Case(
        jprim.squared_l2_norm,
        squared_l2_norm,
        [
            Sample(Floats("b", "k", between=(-1, 1))),
            Sample(Floats("b", "m", "k"), (0, -1), keepdims=True),
            Sample(Floats()),
            Sample(Floats(0, 3), 0),
        ],
        [
            Rejected(Sample(Floats(2, 3), 2), ValueError, "axis is 2"),
            Rejected(Sample(np.ones(2, np.complex64)), TypeError, "x has dtype complex64"),
        ],
    ),
    Case(
        jprim.p_norm,
        p_norm,
        [
            Sample(Floats("b", "m", "n"), 2, -1),
            Sample(Floats("b", "m", "k"), 3, (0, 2), keepdims=True),
            *(Sample(Floats("k", "m"), p, 1) for p in (0, 0.5, 1, -1.5, np.inf, -np.inf)),
            Sample(Floats()),
            Sample(Floats(0, 3), 2, 0),
        ],
        [
            Rejected(Sample(Floats(3), "fro"), ValueError, "p is 'fro'"),
            Rejected(Sample(Floats(3), np.nan), ValueError, "p is nan"),
            Rejected(Sample(Floats(3), 2, 1), ValueError, "axis is 1"),
            Rejected(Sample(np.ones(2, np.complex64)), TypeError, "x has dtype complex64"),
        ],
    ),
]
