import numpy as np

import jprim
from tests.ops.cases.records import Bools, Case, Floats, Inexpressible, Rejected, Sample, Twin


def logsumexp(a, axis=None, b=1, keepdims=False, return_sign=False, where=True):
    # The samples are small enough for float64 to hold their exponentials.
    total = np.sum(np.where(where, b * np.exp(a), 0), axis, keepdims=keepdims)
    with np.errstate(divide="ignore"):
        return (np.log(abs(total)), np.sign(total)) if return_sign else np.log(total)


def without_extras(fn, a, axis=None, keepdims=False, **others):
    if others or not a.ndim:
        raise Inexpressible("it takes no factors, mask or sign")
    return fn(a, tuple(range(a.ndim)) if axis is None else axis, keepdims)


CASES = [
    Case(
        jprim.logsumexp,
        logsumexp,
        [
            Sample(Floats("b", "m", "n"), -1),
            Sample(Floats("b", "m", "n"), (1, 2), keepdims=True),
            Sample(Floats("b", "n")),
            Sample(Floats(3, 4, 2), 1),
            Sample(Floats(3, 9), 1, where=Bools(3, 9)),
            Sample(Floats(3, 4), 1, b=Floats(4, between=(0.5, 2))),
            Sample(Floats(3, 4), 0, b=Floats(3, 1, between=(-2, -1)), return_sign=True),
            Sample(Floats()),
            Sample(Floats(0, 3), 1),
        ],
        [
            Rejected(Sample(Floats(2, 3), 2), ValueError, "axis is 2"),
            Rejected(Sample(Floats(2, 3), b=Floats(2)), ValueError, "b has shape"),
            Rejected(Sample(Floats(2, 3), where=Floats(3)), TypeError, "where has dtype float32"),
            Rejected(Sample(1j), TypeError, "a has dtype complex64"),
        ],
        torch=Twin("logsumexp", without_extras),
        paddle=Twin("logsumexp", without_extras),
    )
]
