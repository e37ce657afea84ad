import numpy as np

import jprim
from tests.cases.records import Case, Floats, Ints, Rejected, Sample, at_least_float32


def layer_norm(x, scale=None, bias=None, *, axis=-1, epsilon=1e-5, return_stats=False):
    axes = tuple(sorted(np.atleast_1d(axis) % x.ndim)) if x.ndim else ()
    shape = [size if a in axes else 1 for a, size in enumerate(x.shape)]
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    y = (x - mean) / np.sqrt(variance + epsilon)
    y = y * (1 if scale is None else scale.reshape(shape))
    y = y + (0 if bias is None else bias.reshape(shape))
    return (y, mean.squeeze(axes), variance.squeeze(axes)) if return_stats else y


CASES = [
    Case(
        jprim.layer_norm,
        layer_norm,
        [
            Sample(Floats("b", "m", "n"), Floats("n"), Floats("n")),
            Sample(Floats("b", "n"), Floats("n"), return_stats=True),
            Sample(Floats("b", "m", "n"), None, Floats("m", "n"), axis=(1, 2), epsilon=0.1),
            Sample(Floats("n")),
            Sample(Floats(3, 4, 2), Floats(3, 2), Floats(3, 2), axis=(0, -1)).no_kernel(),
            Sample(Floats()),
            Sample(Floats(0, 3), Floats(3), Floats(3)),
            Sample(Floats(3, 0), return_stats=True),
        ],
        [
            Rejected(
                Sample(Floats(2, 8), Floats(7)),
                ValueError,
                r"scale has shape \(7,\), but x has size 8 along axis -1\.",
            ),
            Rejected(
                Sample(Floats(2, 3), None, Floats(6), axis=(0, 1)), ValueError, "bias has shape"
            ),
            Rejected(Sample(Ints(2, 3, below=9)), TypeError, "x has dtype int32"),
            Rejected(Sample(Floats(2, 3), axis=-3), ValueError, "axis is -3"),
            Rejected(Sample(Floats(2, 3), epsilon=-1e-5), ValueError, "epsilon is -1e-05"),
            Rejected(Sample(Floats(2, 3), epsilon=Floats()), TypeError, "epsilon is"),
        ],
        kernel=True,
        result_dtypes=lambda dtype: (dtype, at_least_float32(dtype), at_least_float32(dtype)),
    )
]
