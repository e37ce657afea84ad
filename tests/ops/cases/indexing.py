import numpy as np

import jprim
from tests.ops.cases.records import Case, Floats, Ints, Rejected, Sample, at_least_float32


def embedding(ids, table, *, padding_idx=None):
    table = np.array(table)
    if padding_idx is not None:
        table[padding_idx] = 0
    return table[ids]


def one_hot(x, num_classes, *, dtype=None, axis=-1, strict=True):
    return np.moveaxis(np.equal.outer(x, np.arange(num_classes)), -1, axis).astype(np.float64)


CASES = [
    Case(
        jprim.embedding,
        embedding,
        [
            Sample(Ints("b", "m", below=6), Floats(6, "n")),
            Sample(Ints("b", "n", below=3), Floats(3, "k"), padding_idx=0),
            Sample(Ints("b", "n", below=3), Floats(3, "k"), padding_idx=-1),
            Sample(Ints(below=3), Floats(3, 2)),
            Sample(Ints(0, 2, below=3), Floats(3, 2)),
            Sample(Ints(0, below=1), Floats(0, 2)),
        ],
        [
            Rejected(Sample(np.array([0, 3]), Floats(3, 2)), IndexError, "ids holds 3"),
            Rejected(Sample(-1, Floats(3, 2)), IndexError, "ids holds -1"),
            Rejected(Sample(Floats(2), Floats(3, 2)), TypeError, "ids has dtype float32"),
            Rejected(Sample(0, Floats(3)), ValueError, r"table has shape \(3,\)"),
            Rejected(Sample(0, Floats(3, 2), padding_idx=3), ValueError, "padding_idx is 3"),
        ],
        linear_in=(1,),
    ),
    Case(
        jprim.index_select,
        lambda x, index, *, axis=0: np.take(x, index, axis),
        [
            Sample(Floats("b", 3, "m"), Ints("n", below=3), axis=1),
            Sample(Floats(4, "k"), Ints("b", "m", below=4)),
            Sample(Floats("m", 2), Ints(below=2), axis=-1),
            Sample(Floats(0, 3), Ints(2, below=3), axis=1),
            Sample(Floats(2, 0), Ints(0, below=1), axis=1),
        ],
        [
            Rejected(Sample(Floats(4, 3), np.array([3]), axis=1), IndexError, "index holds 3"),
            Rejected(Sample(Floats(3), -1), IndexError, "index holds -1"),
            Rejected(Sample(Floats(3), Floats(2)), TypeError, "index has dtype float32"),
            Rejected(Sample(Floats(3), [0, 1]), TypeError, "index is a list"),
            Rejected(Sample(Floats(), 0), ValueError, r"x has shape \(\)"),
            Rejected(Sample(Floats(3), 0, axis=1), ValueError, "axis is 1"),
            Rejected(Sample(Floats(3), 0, axis=None), ValueError, "axis is None"),
        ],
        linear_in=(0,),
    ),
    Case(
        jprim.index_sample,
        lambda x, index: np.take_along_axis(x, index, -1),
        [
            Sample(Floats("b", 3), Ints("b", "n", below=3)),
            Sample(Floats("b", "m", 2), Ints("b", "m", 1, below=2)),
            Sample(Floats(3), Ints("n", below=3)),
            Sample(Floats(0, 3), Ints(0, 2, below=3)),
            Sample(Floats(2, 3), Ints(2, 0, below=3)),
        ],
        [
            Rejected(Sample(Floats(1, 3), np.array([[3]])), IndexError, "index holds 3"),
            Rejected(Sample(Floats(1, 3), np.array([[-1]])), IndexError, "index holds -1"),
            Rejected(Sample(Floats(2, 3), Ints(1, 3, below=3)), ValueError, "index has shape"),
            Rejected(Sample(Floats(2, 3), Ints(2, below=3)), ValueError, "index has shape"),
            Rejected(Sample(Floats(3), 0), ValueError, r"index has shape \(\)"),
            Rejected(Sample(Floats(3), Floats(3)), TypeError, "index has dtype float32"),
        ],
        linear_in=(0,),
    ),
    Case(
        jprim.one_hot,
        one_hot,
        [
            Sample(Ints("b", "m", below=6), 6),
            Sample(Ints("b", "m", below=3), 3, axis=1),
            Sample(Ints("n", below=9, extra=-1), 4, axis=0, strict=False),
            Sample(Ints(below=3), 3),
            Sample(Ints(0, below=1), 0),
        ],
        [
            Rejected(Sample(np.array([0, 3]), 3), IndexError, "x holds 3"),
            Rejected(Sample(-1, 3), IndexError, "x holds -1"),
            Rejected(Sample(Floats(2), 3), TypeError, "x has dtype float32"),
            Rejected(Sample(0, -1), ValueError, "num_classes is -1"),
            Rejected(Sample(0, 3.0), ValueError, "num_classes is 3.0"),
            Rejected(Sample(0, 3, axis=1), ValueError, "axis is 1"),
            Rejected(Sample(0, 3, dtype="wide"), TypeError, "dtype is 'wide'"),
            Rejected(Sample(0, 3, strict=None), ValueError, "strict is None"),
        ],
        result_dtypes=lambda dtype: (at_least_float32(dtype),),
        differentiable=False,
    ),
]
