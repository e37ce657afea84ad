import contextlib

import numpy as np
import scipy.linalg

import jprim
from tests.ops.cases.records import Case, Floats, Rejected, Sample, Twin


class Matrices(Floats):
    """Far from singular, and positive definite unless their rows are `shuffled`."""

    def __init__(self, *shape, shuffled=False):
        super().__init__(*shape)
        self.shuffled = shuffled

    def draw(self, rng, sizes, dtype):
        shape = self.concrete_shape(sizes)
        values = rng.uniform(-0.5, 0.5, shape) / max(shape[-1], 1) + np.eye(shape[-1])
        return (values[..., ::-1, :] if self.shuffled else values).astype(dtype)


def general(*shape):
    return Matrices(*shape, shuffled=True)


def solve_triangular(a, b, trans=0, lower=False, unit_diagonal=False):
    x = np.empty_like(b)
    for i in np.ndindex(a.shape[:-2] if b.size else 0):
        x[i] = scipy.linalg.solve_triangular(a[i], b[i], trans, lower, unit_diagonal, False, False)
    return x


def cholesky(a, upper=False):
    factor = np.tril(np.full(a.shape, np.nan))
    for i in np.ndindex(a.shape[:-2]):
        with contextlib.suppress(np.linalg.LinAlgError):
            factor[i] = np.linalg.cholesky((a[i] + a[i].T) / 2)
    return factor.mT if upper else factor


def swapped(x):
    return x.swapaxes(-1, -2)


def triangular_twin(fn, a, b, trans=0, lower=False, unit_diagonal=False):
    a, is_upper = (swapped(a), lower) if trans else (a, not lower)
    columns = b if b.ndim == a.ndim else b[..., None]
    return fn(a, columns, upper=is_upper, unitriangular=unit_diagonal).reshape(b.shape)


def cholesky_twin(fn, a, upper=False):
    return fn((a + swapped(a)) / 2, upper=upper)


def solve_twin(fn, a, b):
    return fn(a, b) if b.ndim > 1 else fn(a, b[:, None])[..., 0]


def slogdet_twin(fn, a, method=None):
    result = fn(a)
    return result[0], result[1]


NOT_SQUARE = Rejected(Sample(Floats(2, 3)), ValueError, "must be square")
A_VECTOR = Rejected(Sample(Floats(3)), ValueError, "must have rank 2 or more")
ONE_MATRIX = [Sample(general("b", "n", "n")), Sample(general(4, 4)), Sample(general(1, 1))]
KERNEL = {
    "kernel": True,
    "gradient_kernel": False,
    "float64_kernel": True,
    "max_size": 16,
    "min_size": 1,
    "calls_lapack": True,
}

CASES = [
    Case(
        jprim.solve,
        np.linalg.solve,
        [
            Sample(general("b", "n", "n"), Floats("b", "n", "k")),
            Sample(general(3, 3), Floats(3)),
            Sample(general(2, 3, 3), Floats(3)),
            Sample(general(3, 3), Floats(2, 3, 2)).no_kernel(),
        ],
        [
            Rejected(Sample(Floats(2, 3), Floats(3)), ValueError, "must be square"),
            Rejected(Sample(Floats(3, 3), Floats(2, 3)), ValueError, "must have 3 rows"),
            Rejected(Sample(Floats(2, 3, 3), Floats(4, 3, 1)), ValueError, "a's batch has shape"),
        ],
        torch=Twin("linalg.solve", solve_twin),
        paddle=Twin("linalg.solve", solve_twin),
        **KERNEL,
    ),
    Case(
        jprim.solve_triangular,
        solve_triangular,
        [
            Sample(Matrices("b", "n", "n"), Floats("b", "n", "k")),
            Sample(Matrices(3, 3), Floats(3), lower=True),
            Sample(Matrices(2, 3, 3), Floats(2, 3), "T", True, True),
            Sample(Matrices(3, 3), Floats(3, 2), 1),
        ],
        [
            Rejected(Sample(Floats(3, 3), Floats(2)), ValueError, "must have 3 rows"),
            Rejected(Sample(Floats(2, 3, 3), Floats(4, 3)), ValueError, "with a's batch"),
            Rejected(Sample(Floats(3, 3), Floats(3), "X"), ValueError, "trans is 'X'"),
        ],
        torch=Twin("linalg.solve_triangular", triangular_twin),
        paddle=Twin("linalg.triangular_solve", triangular_twin),
        **KERNEL,
    ),
    Case(
        jprim.cholesky,
        cholesky,
        [
            Sample(Matrices("b", "n", "n")),
            Sample(Matrices(3, 3), upper=True),
        ],
        [NOT_SQUARE, A_VECTOR],
        torch=Twin("linalg.cholesky", cholesky_twin),
        paddle=Twin("linalg.cholesky", cholesky_twin),
        **KERNEL,
    ),
    Case(
        jprim.inv,
        np.linalg.inv,
        ONE_MATRIX,
        [NOT_SQUARE, A_VECTOR],
        torch=Twin("linalg.inv"),
        paddle=Twin("linalg.inv"),
        **KERNEL,
    ),
    Case(
        jprim.det,
        np.linalg.det,
        ONE_MATRIX,
        [NOT_SQUARE],
        torch=Twin("linalg.det"),
        paddle=Twin("linalg.det"),
        **KERNEL,
    ),
    Case(
        jprim.slogdet,
        lambda a, method=None: tuple(np.linalg.slogdet(a)),
        [*ONE_MATRIX, Sample(general(3, 3), method="qr").no_kernel()],
        [NOT_SQUARE, Rejected(Sample(Floats(2, 2), method="svd"), ValueError, "method is 'svd'")],
        detached=(0,),
        torch=Twin("linalg.slogdet", slogdet_twin),
        paddle=Twin("linalg.slogdet", slogdet_twin),
        **KERNEL,
    ),
]
