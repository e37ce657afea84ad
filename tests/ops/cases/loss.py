import numpy as np
from scipy import special

import jprim
from tests.ops.cases.records import Bools, Case, Floats, Ints, Rejected, Sample, at_least_float32


def cross_entropy(
    logits, labels, *, axis=-1, ignore_index=-100, label_smoothing=0, reduction="mean"
):
    log_p = special.log_softmax(np.moveaxis(logits, axis, -1), -1)
    classes = log_p.shape[-1]
    if np.issubdtype(labels.dtype, np.integer):
        counted, targets = labels != ignore_index, labels[..., None] == np.arange(classes)
    else:
        counted, targets = np.ones(log_p.shape[:-1], bool), np.moveaxis(labels, axis, -1)
    targets = targets * (1 - label_smoothing) + label_smoothing / classes
    losses = -(targets * log_p).sum(-1) * counted
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / max(counted.sum(), 1)}[
        reduction
    ]


def soft(*shape):
    return Floats(*shape, between=(0, 0.5))


CASES = [
    Case(
        jprim.cross_entropy,
        cross_entropy,
        [
            Sample(Floats("b", "m", 6), Ints("b", "m", below=6, extra=-100)),
            Sample(
                Floats("b", 6, "m"), Ints("b", "m", below=6), axis=1, reduction="none"
            ).no_kernel(),
            Sample(
                Floats("b", 3), Ints("b", below=3, extra=1), ignore_index=1, label_smoothing=0.2
            ),
            Sample(Floats("b", 6), soft("b", 6)).no_kernel(),
            Sample(
                Floats(6, "b"), soft(6, "b"), axis=0, label_smoothing=0.1, reduction="sum"
            ).no_kernel(),
            Sample(Floats(6), Ints(below=6)),
            Sample(Floats("b", 6), Ints("b", below=6), label_smoothing=1, reduction="none"),
            Sample(Floats(1, 6), Ints(1, below=6, extra=-100)),
            Sample(Floats(0, 6), Ints(0, below=6)),
        ],
        [
            Rejected(Sample(Floats(1, 3), np.array([3])), IndexError, "labels holds 3"),
            Rejected(Sample(Floats(1, 3), np.array([-1])), IndexError, "labels holds -1"),
            Rejected(
                Sample(Floats(2, 3), Ints(3, below=3)), ValueError, r"labels has shape \(3,\)"
            ),
            Rejected(Sample(Floats(2, 3), Floats(2)), ValueError, "soft labels"),
            Rejected(Sample(Floats(2, 3), Bools(2)), TypeError, "labels has dtype bool"),
            Rejected(Sample(Ints(3, below=3), 0), TypeError, "logits has dtype int32"),
            Rejected(Sample(Floats(), 0), ValueError, r"logits has shape \(\)"),
            Rejected(Sample(Floats(3), 0, axis=1), ValueError, "axis is 1"),
            Rejected(Sample(Floats(3), 0, label_smoothing=2), ValueError, "label_smoothing is 2"),
            Rejected(Sample(Floats(3), 0, reduction="avg"), ValueError, "reduction is 'avg'"),
        ],
        kernel=True,
        result_dtypes=lambda dtype: (at_least_float32(dtype),),
    )
]
