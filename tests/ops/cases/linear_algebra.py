import numpy as np

import jprim
from tests.ops.cases.records import Bools, Case, Floats, Ints, Rejected, Sample


def addmm(bias, x, y, *, beta=1.0, alpha=1.0):
    return beta * bias + alpha * (x @ y)


def vecdot(x1, x2, *, axis=-1):
    return np.sum(np.moveaxis(x1, axis, -1) * np.moveaxis(x2, axis, -1), -1)


CASES = [
    Case(
        jprim.linear,
        lambda x, kernel, bias=0, *, precision=None, transposed=False: (
            x @ (kernel.T if transposed else kernel) + bias
        ),
        [
            Sample(Floats("b", "m", "n"), Floats("n", "k"), Floats("k")),
            Sample(Floats("n"), Floats("n", "k"), precision="highest"),
            Sample(Floats("m", "n"), Floats("k", "n"), Floats("k"), transposed=True),
            Sample(Floats(0, 3), Floats(3, 2), Floats(2)),
            Sample(Floats(3, 0), Floats(0, 2), Floats(2)),
        ],
        [
            Rejected(Sample(Floats(2, 3), Floats(4, 3)), ValueError, "x has 3 features"),
            Rejected(Sample(Floats(2, 3), Floats(3)), ValueError, r"kernel has shape \(3,\)"),
            Rejected(Sample(Floats(2, 3), Floats(3, 4), transposed=True), ValueError, "out, in"),
            Rejected(Sample(Floats(), Floats(1, 3)), ValueError, r"x has shape \(\)"),
            Rejected(
                Sample(Floats(3), Floats(3, 2), Floats(3)), ValueError, "kernel has 2 outputs"
            ),
            Rejected(
                Sample(Floats(3), Floats(3, 2), precision="best"), ValueError, "precision is 'best'"
            ),
        ],
        kernel=True,
        float64_kernel=True,
    ),
    Case(
        jprim.matmul,
        lambda a, b, *, precision=None: a @ b,
        [
            Sample(Floats("b", "m", "n"), Floats("b", "n", "k")),
            Sample(Floats(2, 1, 1, "n"), Floats("m", "n", "k"), precision="highest"),
            Sample(Floats("n"), Floats("b", "n", "k")).no_kernel(),
            Sample(Floats("b", "m", "n"), Floats("n")).no_kernel(),
            Sample(Floats("n"), Floats("n")).no_kernel(),
            Sample(Floats(1, 3, 0), Floats(2, 0, 2)),
            Sample(Floats(0, 3, 2), Floats(1, 2, 2)),
        ],
        [
            Rejected(Sample(Floats(2, 3), Floats(4, 3)), ValueError, "size 3 along axis -2"),
            Rejected(Sample(Floats(2, 3), Floats(1)), ValueError, "size 3 along axis -1"),
            Rejected(Sample(Floats(), Floats(3)), ValueError, r"a has shape \(\)"),
            Rejected(Sample(Floats(2, 1, 1), Floats(3, 1, 1)), ValueError, "do not broadcast"),
            Rejected(Sample(Floats(3), Floats(3), precision=1.5), ValueError, "precision is 1.5"),
            Rejected(
                Sample(Floats(3), Floats(3), out_sharding="data"), ValueError, "out_sharding is"
            ),
            Rejected(
                Sample(Floats(3), Floats(3), preferred_element_type="int32"),
                TypeError,
                "preferred_element_type is int32",
            ),
        ],
        linear_in=(0,),
        kernel=True,
        float64_kernel=True,
    ),
    Case(
        jprim.addmm,
        addmm,
        [
            Sample(
                Floats("m", 1), Floats("b", "m", "n"), Floats("b", "n", "k"), beta=0.5, alpha=-1.5
            ),
            Sample(Floats("k"), Floats("m", "n"), Floats("n", "k")),
            Sample(Floats(), Floats("b", "m", "n"), Floats("n"), alpha=2),
            Sample(Floats("m", "k"), Floats("m", "n"), Floats("n", "k"), beta=0),
            Sample(Floats(1, 2), Floats(3, 0), Floats(0, 2)),
        ],
        [
            Rejected(Sample(Floats(3), Floats(2, 3), Floats(3, 2)), ValueError, "bias has shape"),
            Rejected(Sample(Floats(2), Floats(2, 3), Floats(2, 2)), ValueError, "y has shape"),
            Rejected(Sample(None, Floats(2, 3), Floats(3, 2)), TypeError, "bias is None"),
            Rejected(Sample(Floats(), Floats(3), Floats(3), beta="1"), ValueError, "beta is '1'"),
            Rejected(
                Sample(1, Ints(3, below=9), Ints(3, below=9), alpha=0.5), ValueError, "alpha is 0.5"
            ),
        ],
        linear_in=(0, 1),
    ),
    Case(
        jprim.vecdot,
        vecdot,
        [
            Sample(Floats("b", "m", "n"), Floats("m", "n")),
            Sample(Floats("n"), Floats("n")),
            Sample(Floats("b", "n", 1), Floats(1, "n", "k"), axis=1),
            Sample(Floats("n"), Floats("n", "k"), axis=0),
            Sample(Floats(3, 0), Floats(3, 0)),
        ],
        [
            Rejected(Sample(Floats(2, 3), Floats(2, 1)), ValueError, "x1's size along axis -1"),
            Rejected(Sample(Floats(2, 3), Floats(4, 3)), ValueError, "do not broadcast"),
            Rejected(Sample(Floats(2, 3), Floats(3), axis=1), ValueError, "axis is 1"),
            Rejected(Sample(Floats(3), Floats(3), axis=None), ValueError, "axis is None"),
            Rejected(Sample(Floats(), Floats()), ValueError, r"x1 has shape \(\)"),
        ],
        linear_in=(1,),
    ),
    Case(
        jprim.cross,
        np.cross,
        [
            Sample(Floats("b", "m", 3), Floats("m", 3)),
            Sample(Floats(3), Floats(3)),
            Sample(Floats("b", 3, 1), Floats(1, 3, "k"), axis=1),
            Sample(Floats(3, "n"), Floats("k", 1, 3), 0, -1, 1),
            Sample(Floats(0, 3), Floats(3)),
        ],
        [
            Rejected(Sample(Floats(3, 2), Floats(3, 2)), ValueError, "size 3 along axis 1"),
            Rejected(Sample(Floats(2, 3), Floats(4, 3)), ValueError, "do not broadcast"),
            Rejected(Sample(Floats(3), Floats(3), axisc=1), ValueError, "axisc is 1"),
            Rejected(Sample(Floats(3), Floats(3), axis=0.0), ValueError, "axis is 0.0"),
            Rejected(Sample(Bools(3), Bools(3)), TypeError, "dtype bool"),
        ],
        linear_in=(0,),
    ),
]
